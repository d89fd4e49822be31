"""Runs in a worker: hosts the envs."""
