"""Imports every module of the installed vecenv, but for those that need an absent extra."""

import importlib
import pkgutil

import vecenv

OPTIONAL = {"ray", "stable_baselines3", "tensordict", "torch", "torchrl"}

for module in pkgutil.walk_packages(vecenv.__path__, "vecenv."):
    if not module.name.endswith(("__main__", "sitecustomize")):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            missing = error.name or getattr(error.__cause__, "name", None) or ""
            if missing.partition(".")[0] not in OPTIONAL:
                raise
