"""Runs in the user's own process: the vector envs."""
