"""Gymnasium's envs and wrappers in C."""
