"""Imports every module of the installed vecenv, but for those that need an absent package."""

import importlib.util
import pkgutil

import vecenv

for module in pkgutil.walk_packages(vecenv.__path__, "vecenv."):
    if not module.name.endswith(("__main__", "sitecustomize")):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            # An adapter's own refusal has no name.
            if error.name and importlib.util.find_spec(error.name.partition(".")[0]):
                raise
