"""State that attributes do not show: a user's hooks, Atari's emulator, videos and monitor logs."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from gymnasium.wrappers import RecordVideo

from vecenv._plain_data import once_for_each_class


class Adapter:
    """Stands for one object of one env."""

    saves_every_reset = False

    def save(self, owner: Any) -> Any:
        return None

    def save_as_data(self, owner: Any) -> Any:
        """For a checkpoint without pickles. `restore` takes either."""
        return self.save(owner)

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

    def save_as_data(self, owner: Any) -> Any:
        return self.save(owner).__getstate__()

    def restore(self, owner: Any, state: Any) -> None:
        # Through the class, since a checkpoint may have set attributes.
        emulator = type(owner.ale)
        if isinstance(state, (bytes, tuple)):  # It depends on the version of ale-py.
            kind: Any = type(emulator.cloneState(owner.ale))
            data, state = state, kind.__new__(kind)
            state.__setstate__(data)
        emulator.restoreState(owner.ale, state)


class _Video(Adapter):
    """With a checkpoint at every reset, a replay never writes an earlier episode's file."""

    saves_every_reset = True
    excluded = ("recording", "recorded_frames", "render_history", "_video_name")

    def end_replay(self, owner: Any, is_lost: bool) -> None:
        if is_lost:
            owner.recording, owner.recorded_frames = False, []


class _Monitor(Adapter):
    """Stable-Baselines3's. Its log is muted meanwhile, by `MutedFiles`."""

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


@once_for_each_class
def has_hooks(kind: type) -> bool:
    return hasattr(kind, "vecenv_save")


def adapter_for(owner: Any) -> Adapter | None:
    if hasattr(type(owner), "vecenv_save"):
        if not hasattr(type(owner), "vecenv_restore"):
            raise TypeError(f"{type(owner).__name__} has `vecenv_save`, but no `vecenv_restore`.")
        return _Hooks()
    attributes = vars(owner)
    if hasattr(type(attributes.get("ale")), "cloneState") and "env" not in attributes:
        return _Atari()
    if isinstance(owner, RecordVideo):
        return _Video()
    if type(attributes.get("results_writer")).__name__ == "ResultsWriter":
        return _Monitor() if "episode_lengths" in attributes else None
    return None


def excluded_names(owner: Any) -> tuple[str, ...]:
    own = getattr(type(owner), "vecenv_exclude", ())
    # A wrapper makes a copy of its spec when it is first asked for it.
    names = ("_cached_spec", *((own,) if isinstance(own, str) else own))
    return names + _Video.excluded if isinstance(owner, RecordVideo) else names
