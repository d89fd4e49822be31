"""State that attributes do not show: a user's hooks, Atari's emulator, and videos."""

from __future__ import annotations

from typing import Any

from gymnasium.wrappers import RecordVideo

from vecenv._worker.checkpoint.plain_data import cached_by_class


class Adapter:
    """Saves and restores the hidden state of one object, its `owner`."""

    saves_every_reset = False
    # Whether what it saves between two steps lets the episode go on.
    holds_episode = True
    # Whether an env that has one can be taken to keep the rest of its state in attributes.
    is_simulator = False

    def save(self, owner: Any, is_mid_episode: bool) -> Any:
        return None

    def read(self, owner: Any, state: Any) -> Any:
        """Checks a saved state, or None for the factory's, and gives what `restore` takes."""
        return state

    def restore(self, owner: Any, state: Any) -> bool:
        """Returns whether all of it was restored."""
        return True

    def end_replay(self, owner: Any, is_lost: bool) -> None:
        pass


class Hooks(Adapter):
    def save(self, owner: Any, is_mid_episode: bool) -> Any:
        return owner.vecenv_save()

    def restore(self, owner: Any, state: Any) -> bool:
        type(owner).vecenv_restore(owner, state)
        return True


class Atari(Adapter):
    holds_episode = False

    def __init__(self, owner: Any) -> None:
        self._first = self.save(owner, False)

    def read(self, owner: Any, state: Any) -> Any:
        return self._first if state is None else state

    def save(self, owner: Any, is_mid_episode: bool) -> Any:
        return owner.ale.cloneState(include_rng=True).__getstate__()

    def restore(self, owner: Any, state: Any) -> bool:
        # Methods are looked up on the class, since a checkpoint may have set instance attributes.
        emulator = type(owner.ale)
        # Which of the two depends on ale-py's version. A record of format 1 has an ALEState.
        if isinstance(state, (bytes, tuple)):
            kind: Any = type(emulator.cloneState(owner.ale))
            data, state = state, kind.__new__(kind)
            state.__setstate__(data)
        emulator.restoreState(owner.ale, state)
        return True


class _Video(Adapter):
    """With a checkpoint at every reset, a replay never writes an earlier episode's file."""

    saves_every_reset = True
    holds_episode = False
    excluded = ("recording", "recorded_frames", "render_history", "_video_name")

    def end_replay(self, owner: Any, is_lost: bool) -> None:
        if is_lost:
            owner.recording, owner.recorded_frames = False, []


@cached_by_class
def has_hooks(kind: type) -> bool:
    return hasattr(kind, "vecenv_save")


@cached_by_class
def allows_mid_episode(kind: type) -> bool:
    """False if it has hooks or exclusions that `vecenv_mid_episode` does not speak for."""
    for members in map(vars, kind.__mro__):
        if "vecenv_mid_episode" in members:
            return members["vecenv_mid_episode"] is True
        if "vecenv_save" in members or members.get("vecenv_exclude"):
            return False
    return True


def is_emulator(kind: type) -> bool:
    return hasattr(kind, "cloneState")


def adapter_for(owner: Any) -> Adapter | None:
    if hasattr(type(owner), "vecenv_save"):
        if not hasattr(type(owner), "vecenv_restore"):
            raise TypeError(f"{type(owner).__name__} has `vecenv_save`, but no `vecenv_restore`.")
        return Hooks()
    attributes = vars(owner)
    if is_emulator(type(attributes.get("ale"))) and "env" not in attributes:
        return Atari(owner)
    return _Video() if isinstance(owner, RecordVideo) else None


def excluded_names(owner: Any) -> tuple[str, ...]:
    own = getattr(type(owner), "vecenv_exclude", ())
    # A wrapper makes a copy of its spec when it is first asked for it.
    names = ("_cached_spec", *((own,) if isinstance(own, str) else own))
    return names + _Video.excluded if isinstance(owner, RecordVideo) else names
