"""Saving and restoring a Python env."""
