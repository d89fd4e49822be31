"""Adds the lines that workers run to the learner's own measurement by coverage.py.

Its public way is a data file for each process, which plain `coverage run` never combines and a
killed worker never writes. So this copies between the collectors, which are private.
"""

from __future__ import annotations

import copy
import pickle
import sys
from typing import Any

# For each file: its lines or arcs, in the collector's own form, and the plug-in that traces it.
Lines = dict[str, tuple[set[Any], Any]]


def current() -> Any:
    """The measurement that is running in this process, or None."""
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind and kind.current()


def worker_config() -> bytes | None:
    if not current():
        return None
    config = copy.deepcopy(current().config)
    # These would have it write files of its own.
    config.concurrency = [name for name in config.concurrency if name != "multiprocessing"]
    config.patch, config.sigterm, config.parallel = [], False, False
    return pickle.dumps(config)


def merge(measurement: Any, lines: Lines) -> None:
    for file, (own, plugin) in lines.items():
        measurement._collector.data.setdefault(file, set()).update(own)
        if plugin:
            measurement._collector.file_tracers[file] = plugin


class WorkerMeasurement:
    def __init__(self, config: bytes) -> None:
        # A fork goes on with the learner's.
        if not current():
            loaded = pickle.loads(config)
            own = sys.modules["coverage"].Coverage(data_file=None, config_file=False)
            own.config = loaded
            own.start()
        self._collector = current()._collector
        self._counts: dict[str, int] = {}
        self.take_news()

    def take_news(self) -> Lines:
        """The files in which more has run since the last call."""
        news = {
            file: (own.copy(), self._collector.file_tracers.get(file))
            for file, own in list(self._collector.data.items())
            if len(own) != self._counts.get(file, 0)
        }
        self._counts.update({file: len(own) for file, (own, _) in news.items()})
        return news
