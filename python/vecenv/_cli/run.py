"""`vecenv run` checks its flags, and then becomes a plain `python` with the same pid.

So `sys.argv`, `sys.path`, `__main__`, tracebacks, signals and exit codes are Python's own. A bad
flag ends it with exit code 2. Flags for the interpreter go in front: `python -u -m vecenv run
train.py`.

Write None as `none`, and lists as `--gpus 1,2` or `--gpus ""`. To check a class such as
`--restart-on mujoco.FatalError`, its module is imported one extra time. A class in the script is
written `__main__.Name`, and is checked only when a vector env is made.

The switch happens when the script first imports Gymnasium or another stack, so it may begin by
setting `OMP_NUM_THREADS`. A `sitecustomize` module does it, and then runs yours. `VECENV_RUN`
carries the options and `PYTHONPATH` gains a folder, so `-E`, `-I` and `-S` are refused, as is a
script with its own module called `vecenv`. Every child Python that inherits both variables is
switched too, and one that lacks vecenv says so and goes on. To leave a child alone, remove
`VECENV_RUN`.

`VECENV_RUN_USES` names an open file with no name, in which any of them notes that it made a vector
env. If none has when the script exits, it says so.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.machinery
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from vecenv._cli import flags, switches
from vecenv._common import memfd
from vecenv._common.bridge import PACKAGE
from vecenv._common.options import OPTIONS
from vecenv._common.processes import flush_streams
from vecenv._learner import install

SUMMARY = "run a Python script, with its vector envs replaced by vecenv's"

_VARIABLE = "VECENV_RUN"
_USES_VARIABLE = "VECENV_RUN_USES"
_USES_FILE = "vecenv-run"
_STARTUP = str(Path(os.path.abspath(__file__)).with_name("startup"))


class _NamedExceptions(list[Any]):
    """Names of exception types, each imported only when a constructor reads the list. Any earlier,
    its module might be half loaded, in the middle of importing Gymnasium."""

    def __iter__(self) -> Iterator[Any]:
        for name in super().__iter__():
            try:
                yield pkgutil.resolve_name(name if "." in name else f"builtins.{name}")
            except Exception as error:
                raise ValueError(f"{name} cannot be imported: {error}") from error


def _inherited_options() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(_VARIABLE) or "{}"))


def _with_exception_types(options: dict[str, Any]) -> dict[str, Any]:
    if "restart_on" not in options:
        return options
    return {**options, "restart_on": _NamedExceptions(options["restart_on"])}


def adopt_options() -> None:
    """Makes the switch. It runs in the script's process, and in each of its Python children."""
    options = _inherited_options()
    options.pop("sync", None)
    install.switch(_with_exception_types(options))
    install.on_use.append(_note_use)
    switch_stack("gymnasium.vector.sync_vector_env")


def switch_stack(module: str) -> None:
    switches.switch(module, with_sync=_inherited_options().get("sync", False))


def _note_use() -> None:
    """There is a file for each `vecenv run` that this process is under."""
    for path in os.environ.get(_USES_VARIABLE, "").split():
        with contextlib.suppress(OSError):
            # A script may have closed ours, and opened a file of its own with the same number.
            if os.readlink(path).startswith(f"/memfd:{_USES_FILE} "):
                os.truncate(path, 1)


def _split(words: list[str], flags_with_values: set[str]) -> tuple[list[str], list[str]]:
    """Our flags, and Python's command line. argparse would take `--` out of the script's."""
    at = 0
    while at < len(words):
        word = words[at]
        if word in ("-", "--") or word.startswith(("-m", "-c")) or not word.startswith("-"):
            break
        at += 2 if word in flags_with_values else 1
    return words[:at], words[at:]


def _locate(command: list[str]) -> tuple[str, str | None]:
    """What Python will make `sys.path[0]`, and the name by which the script could be imported."""
    if command[0].startswith("-m"):
        return os.getcwd(), command[0][2:] or command[1]
    if command[0] == "-" or command[0].startswith("-c"):
        return os.getcwd(), None
    script = Path(os.path.realpath(command[1] if command[0] == "--" else command[0]))
    return (str(script), None) if os.path.isdir(script) else (str(script.parent), script.stem)


def _importable(exception_names: list[str], script: str | None) -> list[str]:
    """Those that can be checked without running the script."""
    for name in exception_names:
        module, _, kind = name.rpartition(".")
        if module == script:
            raise ValueError(f"the script's own class is called __main__.{kind}, not {name}")
    return [name for name in exception_names if not name.startswith("__main__.")]


def _obstacle(folder: str) -> str | None:
    """Why the switch would not reach a script in this folder, if it would not."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        return "it works through PYTHONPATH and `site`, which -E, -I and -S turn off"
    if os.pathsep in _STARTUP:
        return f"PYTHONPATH cannot hold {_STARTUP}, because of the {os.pathsep!r} in it"
    namesake = importlib.machinery.PathFinder.find_spec("vecenv", [folder])
    if namesake and namesake.origin and not Path(namesake.origin).parent.samefile(PACKAGE):
        return f"{namesake.origin} would hide the vecenv package from the script; rename it"
    return None


def _environment(options: dict[str, Any]) -> dict[str, str]:
    # As this process got it, since importing Gymnasium sets variables.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    environment = dict(entry.split("=", 1) for entry in entries if entry.find("=") > 0)
    path = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP, *path]))
    environment[_VARIABLE] = json.dumps({**_inherited_options(), **options})
    # A file that stays open through exec, and that nobody has to remove.
    with contextlib.suppress(OSError):
        uses = f"/proc/{os.getpid()}/fd/{memfd.create(_USES_FILE, inheritable=True)}"
        environment[_USES_VARIABLE] = f"{environment.get(_USES_VARIABLE, '')} {uses}".strip()
    return environment


def _interpreter() -> list[str]:
    switches = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    is_unbuffered = getattr(sys.stdout, "write_through", False)
    return [sys.executable, *switches, *(["-u"] if is_unbuffered else [])]


def main(words: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="vecenv run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGS ...]",
        description="Runs a script as `python` would, with vecenv in the place of Gymnasium's "
        "AsyncVectorEnv, MO-Gymnasium's MOAsyncVectorEnv, Stable-Baselines3's SubprocVecEnv, "
        "Tianshou's SubprocVectorEnv and ShmemVectorEnv, TorchRL's ParallelEnv and LeRobot's "
        "LocalVectorEnv. Each option is a default: a value that the script gives wins. All that "
        "follows the script's name is the script's.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--sync",
        action="store_true",
        default=argparse.SUPPRESS,
        help="Also replace SyncVectorEnv, DummyVecEnv and DummyVectorEnv, whose envs then leave "
        "the script's process.",
    )
    our_words, command = _split(words, flags.add_to(parser))
    options = flags.options_from(parser.parse_args(our_words))
    if command in ([], ["--"], ["-m"], ["-c"]):
        parser.error("give a script, -m MODULE or -c CODE")
    folder, script = _locate(command)
    if obstacle := _obstacle(folder):
        parser.error(obstacle)
    sys.path.insert(0, folder)
    for name, value in options.items():
        if name == "sync":
            continue
        try:
            if name == "restart_on":
                value = _importable(value, script)
            install.check(_with_exception_types({name: value}))
        except (OSError, TypeError, ValueError) as error:
            parser.error(f"argument {OPTIONS[name].flag}: {error}")
    flush_streams()
    os.execve(
        sys.executable,
        [*_interpreter(), *command],
        _environment(install.with_absolute_paths(options)),
    )
