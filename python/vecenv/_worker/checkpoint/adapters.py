"""State that attributes do not show: a user's hooks and videos. Simulators have their own files."""

from __future__ import annotations

from typing import Any

from gymnasium.wrappers import RecordVideo

from vecenv._worker.checkpoint import shared_work
from vecenv._worker.checkpoint.attributes import cached_by_class


class Adapter:
    """Saves and restores the hidden state of one object, its `owner`."""

    saves_every_reset = False
    # Whether what it saves between two steps lets the episode go on.
    holds_episode = True
    # Whether an env that has one can be taken to keep the rest of its state in attributes.
    is_simulator = False
    is_restored_first = False
    # A checksum of what the factory gave the owner, if a state holds only the changes to that.
    digest: int | None = None

    def watch(self, is_late: bool) -> None:
        """Called before any code but Gymnasium's may run. If `is_late`, the env has run already."""

    def save(self, owner: Any, is_mid_episode: bool) -> tuple[Any, bool]:
        """The state, and whether nothing was left out of it."""
        return None, True

    def read(self, owner: Any, state: Any) -> Any:
        """Checks a saved state, or None for the factory's, and gives what `restore` takes."""
        return state

    def restore(self, owner: Any, state: Any) -> bool:
        """Returns whether all of it was restored."""
        return True

    def forget_episode(self, owner: Any) -> None:
        """Called after a replay that lost the episode."""


class Unsupported(Adapter):
    """For a simulator whose release lacks something that its own adapter needs."""

    holds_episode = False

    def save(self, owner: Any, is_mid_episode: bool) -> tuple[Any, bool]:
        return None, False

    def restore(self, owner: Any, state: Any) -> bool:
        return False


def require(owner: Any, *names: str) -> None:
    """For what only a restore uses, which would be too late to find it missing."""
    for name in names:
        getattr(owner, name)


class Hooks(Adapter):
    def save(self, owner: Any, is_mid_episode: bool) -> tuple[Any, bool]:
        shared_work.forget()
        return owner.vecenv_save(), True

    def restore(self, owner: Any, state: Any) -> bool:
        type(owner).vecenv_restore(owner, state)
        return True


class Video(Adapter):
    """With a checkpoint at every reset, a replay never writes an earlier episode's file."""

    saves_every_reset = True
    holds_episode = False
    excluded = ("recording", "recorded_frames", "render_history", "_video_name")

    def forget_episode(self, owner: Any) -> None:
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


def excluded_names(owner: Any) -> tuple[str, ...]:
    own = getattr(type(owner), "vecenv_exclude", ())
    # A wrapper makes a copy of its spec when it is first asked for it.
    names = ("_cached_spec", *((own,) if isinstance(own, str) else own))
    return names + Video.excluded if isinstance(owner, RecordVideo) else names
