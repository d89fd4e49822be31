"""The constructor's options as command-line flags, derived from its signature and docstring."""

from __future__ import annotations

import argparse
import contextlib
import functools
import inspect
import re
from typing import Any

from vecenv._learner.install import OPTIONS
from vecenv._learner.vector_env import AsyncVectorEnv

# Those of Gymnasium's options that get a flag, and ours that are written differently in a shell.
_HELP = {
    "context": "How workers start: fork, forkserver or spawn.",
    "autoreset_mode": "NextStep, SameStep or Disabled.",
    "max_concurrency": "The most workers that may step or reset at once.",
    "restart_on": "An exception type that counts as a crash of the env. May be repeated.",
    "worker_env": "An environment variable for the workers. May be repeated.",
}


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def _help_for(name: str) -> str:
    entry = re.search(
        rf"^    {name}: (.*(\n {{8}}.*)*)", inspect.getdoc(AsyncVectorEnv) or "", re.M
    )
    text = _HELP.get(name) or (" ".join(entry[1].split()) if entry else "")
    default = OPTIONS[name].default
    return text.replace("%", "%%") + ("" if default in (None, ()) else f" Default: {default}.")


def _value(annotation: str, text: str) -> Any:
    """What cannot be read stays text, for the constructor to refuse in its own words."""
    words = re.findall(r"\w+", annotation)
    if "None" in words and text.lower() == "none":
        return None
    with contextlib.suppress(ValueError):
        if "Sequence[int]" in annotation:
            return [int(part) for part in text.split(",")] if text else []
        if "int" in words or "float" in words:
            return int(text) if re.fullmatch(r"[-+]?[\d_]+", text) else float(text)
    return text


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, not {text!r}")
    return name, value


def _how_to_read(parameter: inspect.Parameter) -> dict[str, Any]:
    if isinstance(parameter.default, bool):
        return {"action": argparse.BooleanOptionalAction}
    if parameter.name == "restart_on":
        return {"action": "append", "metavar": "MODULE.CLASS"}
    if parameter.name == "worker_env":
        return {"action": "append", "metavar": "NAME=VALUE", "type": _variable}
    return {"type": functools.partial(_value, parameter.annotation), "metavar": "VALUE"}


def add_to(parser: argparse.ArgumentParser) -> set[str]:
    """Returns the flags that take a value. A flag that is not given sets no attribute."""
    with_values = set()
    for name, parameter in OPTIONS.items():
        if parameter.kind is parameter.KEYWORD_ONLY or name in _HELP:
            action = parser.add_argument(flag_for(name), **_how_to_read(parameter))
            action.default, action.help = argparse.SUPPRESS, _help_for(name)
            if action.nargs != 0:
                with_values.add(flag_for(name))
    return with_values


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Plain values only: `restart_on` holds names."""
    options = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    if "worker_env" in options:
        options["worker_env"] = dict(options["worker_env"])
    return options
