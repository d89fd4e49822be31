"""What the tests do under the oldest and the newest versions, which lack some things."""

from importlib.util import find_spec

import gymnasium
import pytest

HAS_MODES = hasattr(gymnasium.vector, "AutoresetMode")  # from 1.1
REFERENCE_MODES = ["NextStep", "SameStep", "Disabled"] if HAS_MODES else ["NextStep"]


def in_mode(mode):
    """The arguments that put a vector env of Gymnasium's in this autoreset mode."""
    if mode not in REFERENCE_MODES:
        pytest.skip(f"this Gymnasium has no {mode} mode")
    return {"autoreset_mode": mode} if HAS_MODES else {}


def needs(module):
    return pytest.mark.skipif(module is not None and not find_spec(module), reason=f"no {module}")
