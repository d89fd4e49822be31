"""State that attributes do not show: a user's hooks, Atari's emulator, videos and monitor logs."""

from __future__ import annotations

import builtins
import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from gymnasium.wrappers import RecordVideo

_MONITOR_SUFFIX = "monitor.csv"


class Adapter:
    """Stands for one object of one env."""

    saves_every_reset = False

    def save(self, owner: Any) -> Any:
        return None

    def restore(self, owner: Any, state: Any) -> None:
        pass

    def end_replay(self, owner: Any, is_lost: bool) -> None:
        pass


class _Hooks(Adapter):
    def save(self, owner: Any) -> Any:
        return owner.vecenv_save()

    def restore(self, owner: Any, state: Any) -> None:
        owner.vecenv_restore(state)


class _Atari(Adapter):
    def save(self, owner: Any) -> Any:
        return owner.ale.cloneState(include_rng=True)

    def restore(self, owner: Any, state: Any) -> None:
        owner.ale.restoreState(state)


class _Video(Adapter):
    """With a checkpoint at every reset, a replay never writes an earlier episode's file."""

    saves_every_reset = True
    excluded = ("recording", "recorded_frames", "render_history", "_video_name")

    def end_replay(self, owner: Any, is_lost: bool) -> None:
        if is_lost:
            owner.recording, owner.recorded_frames = False, []


class _Monitor(Adapter):
    """Stable-Baselines3's. Its log is muted meanwhile, by `MutedLogs`."""

    saves_every_reset = True
    _saved: tuple[int, int] | None = None

    def save(self, owner: Any) -> Any:
        return os.fstat(owner.results_writer.file_handler.fileno()).st_size

    def restore(self, owner: Any, state: Any) -> None:
        self._saved = state, len(owner.episode_lengths)

    def end_replay(self, owner: Any, is_lost: bool) -> None:
        path = owner.results_writer.file_handler.name
        with contextlib.suppress(OSError, ValueError, KeyError), open(path, "rb+") as log:
            # Readers sort the rows by their time since this.
            owner.t_start = json.loads(log.readline()[1:])["t_start"]
            if self._saved and not is_lost:
                size, episodes = self._saved
                log.seek(size)
                # The interrupted step may have logged its episode, and is about to do so again.
                rows = log.readlines()
                if len(rows) == len(owner.episode_lengths) - episodes + 1:
                    log.truncate(log.tell() - len(rows[-1]))


def adapter_for(owner: Any) -> Adapter | None:
    attributes = vars(owner)
    if hasattr(type(owner), "vecenv_save"):
        if not hasattr(type(owner), "vecenv_restore"):
            raise TypeError(f"{type(owner).__name__} has `vecenv_save`, but no `vecenv_restore`.")
        return _Hooks()
    if hasattr(attributes.get("ale"), "cloneState") and "env" not in attributes:
        return _Atari()
    if isinstance(owner, RecordVideo):
        return _Video()
    if (
        hasattr(attributes.get("results_writer"), "file_handler")
        and "episode_lengths" in attributes
    ):
        return _Monitor()
    return None


def excluded_names(owner: Any) -> tuple[str, ...]:
    own = getattr(type(owner), "vecenv_exclude", ())
    # A wrapper makes a copy of its spec when it is first asked for it.
    names = ("_cached_spec", *((own,) if isinstance(own, str) else own))
    return names + _Video.excluded if isinstance(owner, RecordVideo) else names


class MutedLogs:
    """A monitor empties its log when it is built, and would log a replayed episode twice. So a
    replacement appends to the log instead, and writes nothing to it until the replay is over."""

    def __init__(self, is_writable: bool) -> None:
        self._is_writable = is_writable
        self._muted: list[tuple[Any, int]] = []
        self._open = builtins.open

    def _open_muted(self, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_log = isinstance(path, str) and path.endswith(_MONITOR_SUFFIX) and mode[:1] in "wa"
        if not (is_log and os.path.isfile(path) and os.path.getsize(path) > 0):
            return self._open(path, mode, *args, **kwargs)
        log = self._open(path, "a" + mode[1:], *args, **kwargs)
        self._muted.append((log, os.dup(log.fileno())))
        with self._open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), log.fileno(), inheritable=False)
        return log

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        builtins.open = self._open_muted  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.open = self._open

    def unmute(self) -> None:
        while self._muted and self._is_writable:
            log, descriptor = self._muted.pop()
            if not log.closed:
                log.flush()
                os.dup2(descriptor, log.fileno(), inheritable=False)
            os.close(descriptor)
