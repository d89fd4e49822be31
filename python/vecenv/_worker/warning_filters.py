"""Puts a worker's warnings through the learner's filters, and has the learner show them.

The filters apply here, so that "error" raises inside the env, and what is ignored costs little.
"""

from __future__ import annotations

import builtins
import contextlib
import warnings
from typing import Any

from vecenv._common import reports
from vecenv._common.pickling import dumps_for_learner
from vecenv._common.reports import LogSettings
from vecenv._worker.reporter import Reporter


class _ByName(type):
    """A category that stands for the learner's, which this process may never import."""

    names: tuple[tuple[str, str], ...]

    def __subclasscheck__(cls, other: type) -> bool:
        return any(reports.class_name(base) in cls.names for base in other.__mro__)


def _filter_from(plain: tuple[Any, ...]) -> tuple[Any, ...]:
    action, message, names, module, line = plain
    is_builtin = len(names) == 1 and names[0][0] == "builtins"
    category = getattr(builtins, names[0][1], None) if is_builtin else None
    category = category or _ByName("Category", (Warning,), {"names": names})
    return action, message, category, module, line


class WarningForwarder:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._learners: list[tuple[Any, ...]] = []
        self._installed: list[Any] = list(warnings.filters)
        self._show_here, warnings.showwarning = warnings.showwarning, self._show

    def follow(self, settings: LogSettings) -> None:
        before = self._installed
        if settings.filters != self._learners:
            self._learners = settings.filters
            self._installed = list(map(_filter_from, settings.filters))
        self._install(before)

    def reassert(self) -> None:
        if warnings.filters != self._installed:
            self._install(self._installed)

    def _install(self, before: list[Any]) -> None:
        """The envs' own filters come first, but for those that the learner has too."""
        filters: Any = warnings.filters
        own = [
            item
            for item in filters
            if item not in before and reports.plain_filter(item) not in self._learners
        ]
        if filters != own + self._installed:
            filters[:] = own + self._installed
            # The public way to make `warnings` forget what it has shown under the old filters.
            with warnings.catch_warnings():
                pass

    def _show(
        self,
        message: Any,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: Any = None,
        line: str | None = None,
    ) -> None:
        if self._reporter.has_learner and file is None:
            if self._reporter.is_replaying():
                return
            pickled = b""
            with contextlib.suppress(Exception):
                pickled = dumps_for_learner(message)
            builtin = next(base for base in category.__mro__ if base.__module__ == "builtins")
            if self._reporter.send("warning", (str(message), filename, lineno, builtin, pickled)):
                return
        self._show_here(message, category, filename, lineno, file, line)
