"""Saves an env's state, and restores it in another process."""
