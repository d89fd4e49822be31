"""Other stacks' vector envs. `make venv` installs their packages without torch, of which those
classes use nothing."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

HAS_TORCH = importlib.util.find_spec("torch") is not None
_TORCH = ("torch", "torch.nn", "torch.utils", "torch.utils.tensorboard")
# For each package: a module that imports all that the tests need, and what it must do without.
_PACKAGES = {
    "stable_baselines3": ("common.env_util", (*_TORCH, "pandas")),
    "tianshou": ("env", (*_TORCH, "tianshou.utils", "tianshou.env.pettingzoo_env")),
}


def import_without_torch(name):
    """Where there is torch, it leaves the package to be imported as usual."""
    root = Path(sys.prefix, "peers", name)
    if name in sys.modules or importlib.util.find_spec(name):
        return
    if not root.exists():
        pytest.skip(f"needs {name}", allow_module_level=True)
    package = sys.modules[name] = types.ModuleType(name)
    package.__path__ = [str(root)]
    module, absent = _PACKAGES[name]
    stubs = {own: mock.MagicMock() for own in absent}
    stubs["tianshou.env.pettingzoo_env"] = mock.MagicMock(
        PettingZooEnv=type("PettingZooEnv", (), {})
    )
    stubs["torch"].Tensor = type("Tensor", (), {})
    sys.modules.update({own: stubs[own] for own in absent})
    try:
        importlib.import_module(f"{name}.{module}")
    finally:
        for own in absent:
            del sys.modules[own]
