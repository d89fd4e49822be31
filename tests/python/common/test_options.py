"""The table of options agrees with all that is written out beside it, and with what follows."""

import ast
import inspect
import re
import subprocess
from pathlib import Path

import pytest

import vecenv
from support import ROOT
from vecenv._common.options import OPTIONS, check_options, markdown, options_of
from vecenv._learner import server_program

PACKAGE = Path(vecenv.__file__).parent
HEADER = ROOT / "include/vecenv/vecenv.h"
CLASSES = [vecenv.AsyncVectorEnv, vecenv.RemoteVectorEnv]
GYMNASIUMS = {"env_fns", "shared_memory", "copy", "daemon", "worker", "observation_mode"}
SERVER_OPTIONS = [option for option in OPTIONS.values() if option.is_server_flag]


def ray_keywords():
    """From the source, since Ray may not be installed."""
    nodes = ast.walk(ast.parse((PACKAGE / "ray.py").read_text()))
    init = next(node for node in nodes if getattr(node, "name", "") == "__init__")
    return {argument.arg for argument in init.args.args[1:] + init.args.kwonlyargs}


def test_the_table_has_the_constructors_keywords_and_no_others():
    keywords = ray_keywords().union(*(inspect.signature(cls).parameters for cls in CLASSES))
    assert keywords - GYMNASIUMS == set(OPTIONS)


def test_the_table_has_the_configs_fields_with_their_types():
    body = re.search(r"struct vecenv_config \{(.*?)\}", HEADER.read_text(), re.S)[1]
    declared = {name: kind for kind, name in re.findall(r"^    (\w[\w *]*?) ?(\w+);", body, re.M)}
    for only_for_c in ("size", "options", "worker_program", "event_context"):
        del declared[only_for_c]
    types = ("bool", "uint32_t", "vecenv_{}", "uint64_t", "double", "const char *", "const char *")
    rows = [option for option in OPTIONS.values() if option.field]
    assert declared == {option.field: types[option.kind].format(option.field) for option in rows}


@pytest.mark.parametrize("cls", CLASSES)
def test_the_signatures_defaults_are_those_of_c(cls):
    # `num_workers` is the one whose default differs: None locally, "auto" for servers and in C.
    defaults = {
        option.name: default
        for option, default in options_of(cls)
        if option.field and option.name not in ("num_workers", "endpoints")
    }
    assert len(defaults) > 10
    assert check_options(defaults) == {name: OPTIONS[name].c_default for name in defaults}


def test_the_client_or_the_server_sets_an_option_but_never_both():
    assert not [own.name for own, _ in options_of(vecenv.RemoteVectorEnv) if own.is_server_flag]


@pytest.mark.parametrize("cls", CLASSES)
def test_the_docstring_and_the_reference_describe_each_option(cls):
    docstring, table = " ".join(cls.__doc__.split()), markdown(cls)
    for option, _ in options_of(cls):
        assert f"{option.name}: {option.help}" in docstring
        assert re.search(rf"^\| `{option.name}` \| .* \| {re.escape(option.help)}", table, re.M)


def test_a_row_of_the_reference():
    rows = markdown(vecenv.AsyncVectorEnv).splitlines()
    assert (
        "| `heartbeat_timeout` | `60` | Seconds that a worker may be frozen. None turns it off. "
        "| `--heartbeat-timeout` |"
    ) in rows


def run_server(*flags):
    command = [*server_program.command(), *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_server_has_the_flags_that_the_table_marks():
    listed = re.findall(r"^  (--\S+)", run_server("--help"), re.M)
    assert {option.server_flag for option in SERVER_OPTIONS} <= set(listed)
    assert len(listed) == len(set(listed))


def test_the_server_takes_the_flags_that_ray_gives_it():
    options = {
        "pin_workers": True,
        "memory_check": False,
        "memory_limit": "1KiB",
        "max_restarts": 10**12,
        "idle_timeout": None,
        "step_timeout": 0.5,
        "heartbeat_timeout": 60,
        "restart_on": [OSError],
        "gpus": (1, 2),
    }
    flags = server_program.flags_for(options)
    assert flags == [
        *("--pin-workers", "--no-memory-check", "--memory-limit=1024", "--max-restarts=2147483647"),
        *("--idle-timeout=0", "--step-timeout=0.5", "--restart-on=builtins:OSError", "--gpus=1,2"),
    ]
    assert run_server(*flags, "--version").startswith("vecenv-server")
    with pytest.raises(TypeError, match="`context` is not an option"):
        server_program.flags_for({"context": "fork"})


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("replay", 1, TypeError),
        ("device_buffers", 1, ValueError),
        ("autoreset_mode", "Never", ValueError),
        ("replay_bytes", None, ValueError),
        ("server_timeout", None, ValueError),
        ("env", 5, TypeError),
        ("env", "a\0b", ValueError),
        ("key", 5, TypeError),
        ("endpoints", "a,b", ValueError),
    ],
)
def test_an_error_names_the_option_and_the_value(name, value, kind):
    with pytest.raises(kind, match=f"`{name}`.*{re.escape(repr(value))}"):
        vecenv.RemoteVectorEnv(**{"endpoints": "tcp://127.0.0.1:1", name: value})


def test_a_count_has_an_upper_limit():
    assert check_options({"device_buffers": 2**16}) == {"device_buffers": 2**16}
    with pytest.raises(ValueError, match="`device_buffers` can be 65,536 at most, not 65,537"):
        check_options({"device_buffers": 2**16 + 1})
