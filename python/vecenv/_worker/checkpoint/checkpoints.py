"""Saves one env's state, and gives it to the env that replaces it. It is this package's way in.

A layer is the env or one of its wrappers. A path is the attribute names and keys that lead from the
outermost layer to a value. The baseline describes what the factory made, as a tree of nodes.

A checkpoint is a list, which crash records store. Changes, paths and states are in the form that
data_form.py gives.

1. (version, changes), where a change is (path, whether to fill the object in place, value).
2. The paths of attributes that were deleted.
3. The paths of changes that were left out, each with whether it is a resource that the env built
   after its construction.
4. What hooks and adapters saved: (path, whether it is the factory's object, state), or None.
5. From version 2: whether it is complete.
6. From version 2: digests of what the factory gave the built-in layers. From version 3, those of
   the other layers follow, and from version 4 they cover slots.
"""

from __future__ import annotations

import contextlib
from typing import Any

from gymnasium.wrappers import RecordVideo

from vecenv._common.api_adapters import EvaluatedOldGymEnv
from vecenv._worker.checkpoint import atari, data_form, generators, mujoco_state, plain_data
from vecenv._worker.checkpoint.adapters import (
    Adapter,
    Hooks,
    Unsupported,
    Video,
    allows_mid_episode,
    excluded_names,
    has_hooks,
)
from vecenv._worker.checkpoint.attributes import attributes_of
from vecenv._worker.checkpoint.baseline import Baseline
from vecenv._worker.checkpoint.builtin_envs import is_for_drawing
from vecenv._worker.checkpoint.class_spaces import ClassSpaces
from vecenv._worker.checkpoint.completeness import Completeness
from vecenv._worker.checkpoint.nodes import ABSENT, Changes, Known, Node, Object, Path, is_empty
from vecenv._worker.checkpoint.plain_data import NotPlain, TooLarge
from vecenv._worker.checkpoint.restoration import Restoration
from vecenv._worker.checkpoint.writer import Whole, Writer, write_nearest, write_states


def _hooks_for(kind: type) -> Hooks:
    if not hasattr(kind, "vecenv_restore"):
        raise TypeError(f"{kind.__name__} has `vecenv_save`, but no `vecenv_restore`.")
    return Hooks()


def _simulator_for(node: Node, owner: Any, known: Known) -> Adapter | None:
    kind = node.kind
    if mujoco_state.is_from_mujoco(kind, "MjModel"):
        return mujoco_state.Model(owner)
    if mujoco_state.is_from_mujoco(kind, "MjData"):
        return mujoco_state.Data(owner, mujoco_state.model_of(owner, known))
    attributes = attributes_of(owner) if type(node) is Object else {}
    if atari.is_emulator(type(attributes.get("ale"))) and "env" not in attributes:
        return atari.Atari(owner)
    return None


def _adapter_for(node: Node, owner: Any, known: Known) -> Adapter | None:
    if has_hooks(node.kind):
        return _hooks_for(node.kind)
    if issubclass(node.kind, RecordVideo):
        return Video()
    try:
        return _simulator_for(node, owner, known)
    except Exception:
        # Each adapter tries all that it will need as it is made.
        return Unsupported()


class Checkpoints:
    """Make it right after the factory. Without `pickles`, it neither writes nor loads any. Unless
    it `watches` from the start, call `watch` before any code but Gymnasium's may run."""

    def __init__(self, env: Any, pickles: bool, watches: bool = True) -> None:
        self._env, self._pickles = env, pickles
        atari.start_recording(env)
        self._baseline = Baseline(env)
        known = self._baseline.changes(env).known
        self._adapters: dict[Node, Adapter] = {
            node: adapter
            for node, value in known.values()
            if (adapter := _adapter_for(node, value, known))
        }
        self._has_atari = any(type(own) is atari.Atari for own in self._adapters.values())
        self.saves_every_reset = isinstance(env, EvaluatedOldGymEnv) or any(
            adapter.saves_every_reset for adapter in self._adapters.values()
        )

        # Only the layers, since the check for a shared generator counts references.
        known = {node.id: known[node.id] for node in self._baseline.layers.values()}
        self._completeness = own = Completeness(self._baseline, known, self._adapters)
        self.unknown_layers = [node.kind.__name__ for node in own.unknown]
        self.is_declared = not own.unknown
        self.is_builtin = self.is_declared and not own.declared
        self._builtin_paths = {node.path for node in own.builtin}
        self._class_spaces = ClassSpaces(own.declared + own.unknown)

        self._overgrown: dict[int, int] = {}
        self._restoration: Restoration | None = None
        self._restored_sources: list[Any] = []
        self._restored_layers: list[Any] = []
        if watches:
            self.watch(is_late=False)

    def watch(self, is_late: bool) -> None:
        for adapter in self._adapters.values():
            adapter.watch(is_late)

    def _adapted(self, changes: Changes) -> list[tuple[Path, bool, Any, Adapter]]:
        """The objects that have an adapter, innermost first."""
        found: list[tuple[Path, bool, Any, Adapter]] = [
            (path, False, value, _hooks_for(type(value)))
            for path, value, _, is_in_place in changes.found
            if has_hooks(type(value)) and not is_in_place and id(value) not in changes.known
        ]
        return found + [
            (node.path, True, changes.known[node.id][1], adapter)
            for node, adapter in reversed(self._adapters.items())
            if changes.known.get(node.id, (None,))[0] is node
        ]

    def save(self) -> tuple[list[Any], bool]:
        """Just before a reset: the checkpoint, and whether it is known to be complete."""
        return self._save(is_mid_episode=False)[:2]

    def save_mid_episode(self, only_if_enough: bool = True) -> tuple[list[Any], bool, bool] | None:
        """Between any two steps: the checkpoint, whether it is known to be complete, and whether it
        is enough for the episode to go on from. With `only_if_enough`, it is None if it is not.

        A hook that may run only before a reset is not run, and its owner counts as left out."""
        if only_if_enough and not self._completeness.can_hold_episode:
            return None
        checkpoint, is_complete, is_enough = self._save(is_mid_episode=True)
        return (checkpoint, is_complete, is_enough) if is_enough or not only_if_enough else None

    def _save(self, is_mid_episode: bool) -> tuple[list[Any], bool, bool]:
        changes = self._baseline.changes(self._env)
        writer = Writer(self._pickles, changes.known, self._overgrown, self._has_atari)
        saved, deleted = [], []
        left = [(path, False) for path in (*changes.unreadable, *self._class_spaces.drawn_from())]
        left += [(own.path, False) for own in self._completeness.unsaved if own.id in changes.known]
        is_patched = False
        for path, value, old, is_in_place in changes.found:
            try:
                if value is ABSENT:
                    deleted.append(writer.write_path(path))
                else:
                    saved.append(writer.write_change(path, is_in_place, value))
                    is_patched |= callable(value) and path[:-1] in self._builtin_paths
            except (NotPlain, TooLarge) as reason:
                if not (path[:-1] in self._builtin_paths and is_for_drawing(value)):
                    left.append((path, type(reason) is NotPlain and is_empty(old)))
        self._overgrown = writer.overgrown
        states = []
        for path, is_original, owner, adapter in self._adapted(changes):
            is_hook = type(adapter) is Hooks
            if is_hook and is_mid_episode and not allows_mid_episode(type(owner)):
                left.append((path, False))
                continue
            state, is_whole = adapter.save(owner, is_mid_episode)
            states.append((path, is_original, Whole(state) if is_hook and self._pickles else state))
            left += [(path, False)] * (not is_whole)
        is_enough = not (left or is_patched)
        is_enough &= not is_mid_episode or self._completeness.can_hold_episode
        is_complete = self.is_declared and is_enough
        checkpoint = [
            (data_form.VERSION, saved),
            deleted,
            [(write_nearest(path, self._pickles), is_built) for path, is_built in left],
            write_states(states, self._pickles) if states else None,
            is_complete,
            self._completeness.digests,
        ]
        return checkpoint, is_complete, is_enough

    def _new_restoration(self) -> Restoration:
        return Restoration(self._env, self._baseline, self._adapters, self._pickles)

    def begin_restore(self) -> None:
        """Notes the factory's values before a replayed `set_attr` or call changes them, so that
        `restore` can put back even those that have no spare copy."""
        if not self._restoration:
            self._restoration = self._new_restoration()
            self._restoration.hold_originals()

    def restore(
        self, checkpoint: Any, only_wrappers: bool = False, may_warm_up: bool = False
    ) -> list[str]:
        """Gives the env a checkpoint's state, or with None its factory's, whatever it has done.

        Returns the names of what is known to be missing. It raises ValueError for a checkpoint that
        it cannot read, and has then applied none of it."""
        own, self._restoration = self._restoration or self._new_restoration(), None
        missing = own.restore(checkpoint, only_wrappers, may_warm_up)
        self._restored_sources, self._restored_layers = own.restored_sources, own.restored_layers
        if checkpoint is None:
            is_complete, digests = self.is_declared and not self._completeness.unsaved, None
        else:
            is_complete, digests = checkpoint[4:] if len(checkpoint) == 6 else (False, None)
        if type(digests) is bytes:
            others = self._completeness.differing_paths(digests, checkpoint[0][0])
            missing += [path for path in others if path not in own.restored_paths]
        if not is_complete:
            missing += self._completeness.opaque_paths
        return self._completeness.names_of(missing)

    def is_complete(self, checkpoint: Any) -> bool:
        """Whether one that `restore` took is known to hold all of the env's state."""
        is_whole = checkpoint is None or (len(checkpoint) > 5 and checkpoint[4] is True)
        return is_whole and self.is_declared

    def reseed(self, seed: int, only_unrestored: bool) -> None:
        # A generator in a restored layer's attribute is right even if the replay made it, as
        # `reset(seed=...)` does: had it been there before, the checkpoint would have held it.
        held = [
            generators.source_of(value)
            for layer in self._restored_layers
            for name, value in attributes_of(layer).items()
            if issubclass(type(value), plain_data.GENERATORS) and name not in excluded_names(layer)
        ]
        spared = set(map(id, self._restored_sources + held)) if only_unrestored else set()
        generators.reseed(self._env, seed, spared)

    def end_replay(self, is_lost: bool) -> None:
        self._restoration = None
        if is_lost and self._adapters:
            for *_, owner, adapter in self._adapted(self._baseline.changes(self._env)):
                # Tidying a video recorder must not end the worker.
                with contextlib.suppress(Exception):
                    adapter.forget_episode(owner)
