"""Replaces the entropy that NumPy takes from the kernel with a stream that a replay can repeat.

A factory that calls `default_rng()` with no seed must draw the same numbers when it runs again.
NumPy has no hook for that, so this patches the function that its SeedSequence calls.
"""

import ctypes
import os
import random

import numpy as np

# The stream's whole state, in memory that C can copy along with the global generators.
state = ctypes.create_string_buffer(16)
_owner_pid = 0


def _next_bits(bits: int) -> int:
    # A process that the env forks must not draw the same seeds.
    if os.getpid() != _owner_pid:
        return random.SystemRandom().getrandbits(bits)
    source = random.Random(int.from_bytes(state.raw, "little"))
    state.raw = source.randbytes(16)
    return source.getrandbits(bits)


def install() -> None:
    """In a new worker, and again in a standby that takes a worker's place."""
    global _owner_pid
    _owner_pid = os.getpid()
    np.random.bit_generator.randbits = _next_bits  # type: ignore[attr-defined]
