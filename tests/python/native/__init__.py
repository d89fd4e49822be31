"""Envs that are written in C."""
