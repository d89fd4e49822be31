"""Python's view of the table of options, which is in runtime/protocol/options.c."""

from __future__ import annotations

import enum
import inspect
import json
import math
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vecenv._common import arguments, bridge, placement

_Class = TypeVar("_Class", bound=type)

# Checked values by option name: numbers as C takes them, with 0 for an optional one that is None.
Settings = dict[str, Any]


class Kind(enum.IntEnum):
    """option_kind."""

    SWITCH = 0
    COUNT = 1
    CHOICE = 2
    SIZE = 3
    SECONDS = 4
    TEXT = 5
    PATH = 6
    OTHER = 7


class Option(NamedTuple):
    """A row of the table. See option_spec."""

    name: str
    kind: int
    least: int
    most: int
    is_optional: bool
    is_server_flag: bool
    choices: Sequence[str]
    help: str
    field: str | None = None
    c_default: Any = None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def server_flag(self) -> str:
        """A switch has only the flag that changes its default."""
        return f"--no{self.flag[1:]}" if self.c_default is True else self.flag

    @property
    def description(self) -> str:
        is_limit = self.is_optional and self.kind in (Kind.SECONDS, Kind.SIZE)
        return f"{self.help} None turns it off." if is_limit else self.help


OPTIONS = {row["name"]: Option(**row) for row in bridge.option_table()}


def _num_workers(name: str, value: Any) -> int | str | None:
    if value is None or (isinstance(value, str) and value == "auto"):
        return value
    if not (isinstance(value, (int, np.integer)) and value >= 0) or value is False:
        raise ValueError(f'`{name}` must be None, "auto" or a count, not {value!r}.')
    return int(value)


def _endpoints(name: str, value: Any) -> str:
    each = [value] if isinstance(value, str) else list(value)
    if not each or not all(isinstance(own, str) and own and "," not in own for own in each):
        raise ValueError(
            f'`{name}` must be one such as "tcp://127.0.0.1:5555", or a list of them, not '
            f"{value!r}."
        )
    return ",".join(each)


def _exception_types(name: str, value: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, (tuple, list, set)) else (value,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError(f"`{name}` must hold exception types, not {kind!r}.")
    return kinds


# For options that take more than their kind says. One of kind OTHER that is not here is checked by
# the code that uses it.
_OWN_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "num_workers": _num_workers,
    "endpoints": _endpoints,
    "restart_on": _exception_types,
    "gpus": lambda _, value: placement.checked(value),
    "crash_dir": lambda name, value: arguments.folder(name, value) or None,
    "replay_seconds": lambda name, value: arguments.seconds(name, value) or math.inf,
}


def _choice(option: Option, value: Any) -> int:
    word = value.value if isinstance(value, enum.Enum) else value
    if word not in option.choices:
        *others, last = map(json.dumps, option.choices)
        raise ValueError(f"`{option.name}` must be {', '.join(others)} or {last}, not {value!r}.")
    return option.choices.index(word)


def _text(option: Option, value: Any) -> str | None:
    if option.kind == Kind.PATH and isinstance(value, (str, os.PathLike)):
        return os.fsdecode(os.path.expanduser(value))
    if value is None or isinstance(value, str):
        return value
    wanted = "a path" if option.kind == Kind.PATH else "a str"
    raise TypeError(f"`{option.name}` must be {wanted} or None, not {value!r}.")


def _checked(option: Option, value: Any) -> Any:
    name, kind = option.name, option.kind
    if name in _OWN_CHECKS:
        return _OWN_CHECKS[name](name, value)
    if value is None and option.is_optional:
        return 0
    if kind == Kind.SWITCH:
        return arguments.flag(name, value)
    if kind == Kind.COUNT:
        return arguments.count(name, value, option.least, option.most)
    if kind == Kind.CHOICE:
        return _choice(option, value)
    if kind == Kind.SIZE:
        return arguments.size(name, value)
    if kind == Kind.SECONDS:
        return arguments.seconds(name, value, option.is_optional)
    return value if kind == Kind.OTHER else _text(option, value)


def check_options(given: Mapping[str, Any]) -> Settings:
    """Leaves out names that are not in the table, so a constructor can pass its `locals()`."""
    settings = {name: _checked(OPTIONS[name], given[name]) for name in given if name in OPTIONS}
    if settings.get("num_workers") == 0 and "context" not in settings:
        raise ValueError("num_workers=0 runs envs in the learner, so it is not for remote envs.")
    return settings


def config_fields(settings: Settings) -> dict[str, Any]:
    """Those that vecenv_config has, as vecenv_config_read takes them."""
    fields = {name: value for name, value in settings.items() if OPTIONS[name].field}
    for name, value in fields.items():
        if isinstance(value, (str, bytes)):
            if b"\0" in os.fsencode(value):
                raise ValueError(f"`{name}` cannot hold a null character, as {value!r} does.")
            fields[name] = os.fsencode(value) + b"\0"
    return fields


def options_of(cls: Any) -> list[tuple[Option, Any]]:
    """The rows that a class's constructor names, each with its default."""
    parameters = inspect.signature(cls.__init__).parameters
    return [(OPTIONS[name], own.default) for name, own in parameters.items() if name in OPTIONS]


def documents_options(cls: _Class) -> _Class:
    """Ends a class's docstring with its options, for `help()`."""
    entries = [
        textwrap.fill(
            f"{option.name}: {option.description}",
            width=96,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for option, _ in options_of(cls)
    ]
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Args:", *entries])
    return cls


def markdown(cls: type) -> str:
    """The reference table of a class's options."""
    lines = ["| Option | Default | Meaning | Flag of `vecenv-server` |", "|---|---|---|---|"]
    for option, default in options_of(cls):
        shown = json.dumps(default) if isinstance(default, str) else repr(default)
        cells = (
            f"`{option.name}`",
            "" if default is inspect.Parameter.empty else f"`{shown}`",
            option.description,
            f"`{option.server_flag}`" if option.is_server_flag else "",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
