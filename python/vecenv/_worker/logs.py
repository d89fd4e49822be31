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

import gymnasium

from vecenv._common import reports
from vecenv._common.pickling import dumps_without
from vecenv._common.reports import CONSOLE, ROOT, LogSettings
from vecenv._worker.reporter import Reporter

_PLAIN = (str, int, float, bool, type(None))
# To load one may be to start a simulator in the learner.
_ENVS = (gymnasium.Env, gymnasium.utils.EzPickle)


def _is_importing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)


def _pack(value: Any) -> tuple[bytes, str]:
    """Its pickle, and a text for when there is none or it does not load."""
    with contextlib.suppress(Exception):
        return dumps_without(value, _ENVS), repr(value)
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
        self._filters = {logger: logging.Filterer() for logger in loggers if logger.filters}
        for logger, inherited in self._filters.items():
            inherited.filters, logger.filters = logger.filters, []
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
            if self._reporter.has_learner and is_shared(logger) and self._send(logger, record):
                return
            if self._passes_inherited_filters(logger, record):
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
            if options or not (self._reporter.has_learner and ROOT in self._learners.handlers):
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

    def _passes_inherited_filters(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        """For a record that is handled here. They may add what a formatter needs."""
        return logger not in self._filters or bool(self._filters[logger].filter(record))

    def _own_handlers(self, logger: logging.Logger) -> list[logging.Handler]:
        return [
            own
            for own in logger.handlers
            if id(own) not in self._inherited and not isinstance(own, logging.NullHandler)
        ]

    def _in_learners_place(self, logger: logging.Logger) -> list[logging.Handler]:
        """The envs' handlers, if the logger has none from the learner."""
        is_shared = any(id(own) in self._inherited for own in logger.handlers)
        return [] if is_shared else self._own_handlers(logger)

    def _has_own_root(self) -> bool:
        """Whether the envs send their log elsewhere than the learner does. That may be a queue
        that leads to the learner's handlers, or a file for what would flood its console."""
        # Any library may call `basicConfig`, so a handler for the console shows no such wish.
        usual = {CONSOLE, *(place for place, _ in self._learners.handlers.get(ROOT, ()) if place)}
        handlers = self._in_learners_place(logging.root)
        return any(reports.destination_of(own) not in usual for own in handlers)

    def _send(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        """Also gives it to the handlers that the envs have added. False if it did neither."""
        loggers = [logger]
        while loggers[-1].propagate and loggers[-1].parent:
            loggers.append(loggers[-1].parent)
        names = list(reports.lineage(logger.name))
        names = names[: names.index(loggers[-1].name) + 1] if loggers[-1].name in names else names
        if self._has_own_root():
            names = [name for name in names if name != ROOT]
        taken = {
            place
            for name in names
            for place, level in self._learners.handlers.get(name, ())
            if place and record.levelno >= level
        }
        handlers = [
            own
            for each in loggers
            for own in self._own_handlers(each)
            if reports.destination_of(own) not in taken
        ]
        # A module that both processes have imported has given each of them such a handler.
        twins = {
            (each.name, reports.class_name(type(own)))
            for each in loggers
            for own in self._in_learners_place(each)
            if not reports.destination_of(own)
        }
        record.env_id = getattr(record, "env_id", self._reporter.draft("log").env_id)
        if names and not self._reporter.is_replaying():
            try:
                content = (*_fields_of(record), names, twins, bool(handlers))
            except Exception:
                return False  # a handler will say what is wrong with its arguments
            if not self._reporter.send("log", content):
                return False
        if handlers and self._passes_inherited_filters(logger, record):
            for handler in handlers:
                if record.levelno >= handler.level:
                    handler.handle(record)
        return True
