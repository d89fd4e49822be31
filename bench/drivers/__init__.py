"""A module for each library, so that a contender imports only its own."""

import importlib
import sys
from pathlib import Path
from typing import Any


def import_front(name: str) -> Any:
    """vecenv's module for another stack, in that stack's virtual environment."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))
    return importlib.import_module(f"vecenv.{name}")
