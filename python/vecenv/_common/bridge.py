"""Loads the C libraries. Each function here is `bridge_<name>` in python/bridge, but for `step`,
`send` and `recv`, which are built-in functions from python/bridge/requests.c."""

from __future__ import annotations

import ctypes
import enum
import pickle
import sys
import sysconfig
from pathlib import Path
from typing import Any, Callable

import numpy as np

PACKAGE = Path(__file__).parent.parent
BUILT = PACKAGE / "_lib"

# Indexed by vecenv_dtype.
DTYPES = tuple(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
)


class Status(enum.IntEnum):
    """The C enum vecenv_status."""

    OK = 0
    PENDING = 1
    INVALID = 2
    BUSY = 3
    NO_REQUEST = 4
    RESET_NEEDED = 5
    ENV = 6
    CLOSED = 7
    NO_MEMORY = 8
    SYSTEM = 9
    MEMORY_BUDGET = 10
    SUPERVISOR_LOST = 11
    RESTART_LIMIT = 12
    REFUSED = 13
    DEVICE = 14
    RESTORE = 15
    WORKER_CRASH = 32
    WORKER_KILLED = 33
    WORKER_OOM = 34
    WORKER_TIMEOUT = 35
    WORKER_FROZEN = 36
    SERVER_LOST = 37


class Recovery(enum.IntEnum):
    """The C enum vecenv_recovery."""

    NONE = 0
    PENDING = 1
    REPLAYED = 2
    TRUNCATED = 3


class Op(enum.IntEnum):
    """The C enum vecenv_op."""

    NONE = 0
    RESET = 1
    STEP = 2
    CALL = 3
    SET_ATTR = 4
    SEND = 7
    ASYNC_RESET = 8
    LOAD = 9


def get_include() -> str:
    """Returns the folder of vecenv's C headers. Pass it with -I to build a plug-in."""
    return str(BUILT / "include")


def _load() -> ctypes.PyDLL:
    if sys.platform != "linux" or sys.implementation.name != "cpython":
        raise ImportError("vecenv needs CPython on Linux")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ImportError("vecenv does not support free-threaded Python; use the default build")
    path = BUILT / "libvecenv-bridge.so"
    if not path.exists():
        raise ImportError(f"{path} is missing: install vecenv with pip, or run `make` in its clone")
    return ctypes.PyDLL(str(path))


_library = _load()


def _function(name: str, argument_count: int) -> Callable[..., Any]:
    function = _library[f"bridge_{name}"]
    function.argtypes = [ctypes.py_object] * argument_count
    function.restype = ctypes.py_object
    return function


option_table = _function("option_table", 0)
create = _function("create", 5)
launch_program = _function("launch_program", 3)
launch_fork = _function("launch_fork", 1)
launch_in_learner = _function("launch_in_learner", 4)
lend_thread = _function("lend_thread", 1)
serve = _function("serve", 1)
end_own_worker = _function("end_own_worker", 2)
want_views = _function("want_views", 1)
set_remote_seed = _function("set_remote_seed", 2)
adopt_remote = _function("adopt_remote", 2)
replace_server = _function("replace_server", 3)
set_targets = _function("set_targets", 2)
submit = _function("submit", 2)
step, send, recv = _function("hot_functions", 0)()
wait = _function("wait", 2)
save = _function("save", 4)
load = _function("load", 4)
set_evaluating = _function("set_evaluating", 2)
abandon = _function("abandon", 1)
shut_down = _function("shut_down", 2)
auto_workers = _function("auto_workers", 1)
inspect_machine = _function("inspect_machine", 1)
trim_heap = _function("trim_heap", 0)
describe_address_space = _function("describe_address_space", 0)
inspect_gpus = _function("inspect_gpus", 1)
state = _function("state", 1)
errors = _function("errors", 1)
worker_pids = _function("worker_pids", 1)
faults = _function("faults", 2)
events = _function("events", 1)
open_reports = _function("open_reports", 1)
mark_reports_seen = _function("mark_reports_seen", 1)
watch_settings = _function("watch_settings", 2)
own_counters = _function("own_counters", 2)
open_stats_reader = _function("open_stats_reader", 1)
read_counters = _function("read_counters", 1)
supervise = _function("supervise", 2)
catch_job_signals = _function("catch_job_signals", 0)
attach = _function("attach", 1)
work = _function("work", 2)
set_reporter = _function("set_reporter", 2)
report = _function("report", 2)
activity = _function("activity", 0)
pause = _function("pause", 1)
accelerated_method = _function("accelerated_method", 1)
report_acceleration = _function("report_acceleration", 1)
open_record = _function("open_record", 1)
reproduce = _function("reproduce", 2)
batch_count = _function("batch_count", 1)
gpu_start = _function("gpu_start", 1)
cuda_is_started = _function("cuda_is_started", 0)
memory_left = _function("memory_left", 0)
download = _function("download", 1)
pinned = _function("pinned", 2)
use_device = _function("use_device", 2)
has_room = _function("has_room", 1)
device_pool_open = _function("device_pool_open", 1)
device_pool_send = _function("device_pool_send", 3)
device_pool_drain = _function("device_pool_drain", 1)
export = _function("export", 2)
inspect_tensor = _function("inspect_tensor", 1)
set_info_merger = _function("set_info_merger", 1)

VERSION: str = _function("init", 1)(pickle.loads)
