"""Sends a worker's log records to the learner's handlers, under the learner's levels.

A handler on the root logger would not do. It would miss loggers that do not propagate, and would
turn an env's own `basicConfig` off. So the methods of `logging.Logger` are replaced.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import traceback
from typing import Any

from vecenv._common import reports
from vecenv._common.pickling import dumps_for_learner
from vecenv._common.reports import ROOT, LogSettings
from vecenv._worker.reporter import Reporter

_PLAIN = (str, int, float, bool, type(None))


def _is_importing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)


def _pack(value: Any) -> tuple[bytes, str]:
    """Its pickle, and a text for when there is none or it does not load."""
    with contextlib.suppress(Exception):
        return dumps_for_learner(value), repr(value)
    return b"", repr(value)


def _fields_of(record: logging.LogRecord) -> tuple[dict[str, Any], dict[str, tuple[bytes, str]]]:
    """Its plain attributes, and the others packed."""
    # A formatter for structured logs wants its dict.
    message = record.msg if type(record.msg) is dict else record.getMessage()
    fields = {**vars(record), "msg": message, "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    others = [name for name, value in fields.items() if type(value) not in _PLAIN]
    return fields, {name: _pack(fields.pop(name)) for name in others}


class LogForwarder:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        loggers = reports.all_loggers()
        # Under fork these are copies of the learner's, whose originals are to run in their place.
        self._inherited = {id(own): own for logger in loggers for own in logger.handlers}
        for logger in loggers:
            logger.filters = []
        self._learners = LogSettings({}, logging.root.manager.disable, {}, [])
        # The loggers whose level the envs have set, more lately than the learner has.
        self._own_levels: set[str] = set()
        self._has_settings = False
        self._replace_methods()

    def _replace_methods(self) -> None:
        kind: Any = logging.Logger
        call_handlers, set_level, level_of = (
            kind.callHandlers,
            kind.setLevel,
            kind.getEffectiveLevel,
        )
        basic_config = logging.basicConfig

        def is_shared(logger: logging.Logger) -> bool:
            return reports.find_logger(logger.name) is logger

        def forward(logger: logging.Logger, record: logging.LogRecord) -> None:
            if not (
                self._reporter.has_learner and is_shared(logger) and self._send(logger, record)
            ):
                call_handlers(logger, record)

        def note_level(logger: logging.Logger, level: Any) -> None:
            # The learner's copy of the module has set it too, and the learner may have since.
            is_default = logger.name in self._learners.levels.keys() - {ROOT} and _is_importing()
            if is_shared(logger) and not is_default:
                self._own_levels.add(logger.name)
            set_level(logger, level)

        def find_level(logger: logging.Logger) -> int:
            return self._level_for(logger.name) if is_shared(logger) else level_of(logger)

        def configure(**options: Any) -> None:
            # `logging.info` and its kin call this with none, if the root has no handler.
            if options or not (self._reporter.has_learner and ROOT in self._learners.destinations):
                basic_config(**options)

        kind.callHandlers, kind.setLevel, kind.getEffectiveLevel = forward, note_level, find_level
        logging.basicConfig = configure

    def follow(self, settings: LogSettings) -> None:
        before, self._learners = self._learners, settings
        for name in {*before.levels, *settings.levels} if self._has_settings else ():
            if before.levels.get(name) != settings.levels.get(name):
                self._own_levels.discard(name)
                if logger := reports.find_logger(name):
                    logger.level = settings.levels.get(name, logging.NOTSET)
        self._has_settings = True
        has_changed = settings.disabled_level != before.disabled_level
        # It also empties each logger's cache of what is enabled.
        logging.disable(settings.disabled_level if has_changed else logging.root.manager.disable)

    def reassert(self) -> None:
        """A level that an import sets is known as it is set."""

    def _level_for(self, name: str) -> int:
        for own in reports.lineage(name):
            logger = reports.find_logger(own)
            level = logger.level if logger else logging.NOTSET
            if own not in self._own_levels:
                level = self._learners.levels.get(own, level)
            if level:
                return level
        return logging.NOTSET

    def _send(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        """Also gives it to the handlers that the envs have added. False if it did neither."""
        loggers = [logger]
        while loggers[-1].propagate and loggers[-1].parent:
            loggers.append(loggers[-1].parent)
        names = list(reports.lineage(logger.name))
        names = names[: names.index(loggers[-1].name) + 1] if loggers[-1].name in names else names
        taken = set().union(*(self._learners.destinations.get(name, ()) for name in names)) - {None}
        handlers = [
            own
            for each in loggers
            for own in each.handlers
            if id(own) not in self._inherited and reports.destination_of(own) not in taken
        ]
        record.env_id = getattr(record, "env_id", self._reporter.draft("log").env_id)
        if not self._reporter.is_replaying():
            try:
                content = (*_fields_of(record), names, bool(handlers))
            except Exception:
                return False  # a handler will say what is wrong with its arguments
            if not self._reporter.send("log", content):
                return False
        for handler in handlers:
            if record.levelno >= handler.level:
                handler.handle(record)
        return True
