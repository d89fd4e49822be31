"""The flags of `vecenv run`, from the table of options."""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
from typing import Any

from vecenv._common.options import Kind, Option, options_of
from vecenv._learner.vector_env import AsyncVectorEnv


def _value(option: Option, text: str) -> Any:
    """What cannot be read stays text, for the constructor to refuse in its own words."""
    if text.lower() == "none":
        return None
    with contextlib.suppress(ValueError):
        if option.name == "gpus":
            return [int(part) for part in text.split(",")] if text else []
        if option.kind in (Kind.COUNT, Kind.SIZE, Kind.SECONDS):
            return int(text) if re.fullmatch(r"[-+]?[\d_]+", text) else float(text)
    return text


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, not {text!r}")
    return name, value


def _how_to_read(option: Option) -> dict[str, Any]:
    if option.kind == Kind.SWITCH:
        return {"action": argparse.BooleanOptionalAction}
    if option.name == "restart_on":
        return {"action": "append", "metavar": "MODULE.CLASS"}
    if option.name == "worker_env":
        return {"action": "append", "metavar": "NAME=VALUE", "type": _variable}
    return {"type": functools.partial(_value, option), "metavar": "VALUE"}


def add_to(parser: argparse.ArgumentParser) -> set[str]:
    """Returns the flags that take a value. A flag that is not given sets no attribute."""
    with_values = set()
    for option, default in options_of(AsyncVectorEnv):
        reading = _how_to_read(option)
        words = [option.description.replace("%", "%%")]
        if reading.get("action") == "append":
            words.append("May be repeated.")
        elif default is not None:
            words.append(f"Default: {default}.")
        action = parser.add_argument(option.flag, **reading)
        action.default, action.help = argparse.SUPPRESS, " ".join(words)
        if action.nargs != 0:
            with_values.add(option.flag)
    return with_values


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Plain values only: `restart_on` holds names."""
    options = dict(vars(arguments))
    if "worker_env" in options:
        options["worker_env"] = dict(options["worker_env"])
    return options
