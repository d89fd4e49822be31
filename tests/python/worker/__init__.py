"""Standbys, and the guard that keeps a replay from the outside world."""
