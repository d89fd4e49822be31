"""Runs in the supervisor: prepares for forking, and starts workers."""
