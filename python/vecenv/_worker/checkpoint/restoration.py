"""Applies a checkpoint to an env that its factory has just made."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from vecenv._worker.checkpoint import data_form, format_1, plain_data
from vecenv._worker.checkpoint.adapters import Adapter, Hooks
from vecenv._worker.checkpoint.baseline import (
    ABSENT,
    Array,
    Baseline,
    Container,
    Node,
    Object,
    Path,
    Table,
    is_empty,
)
from vecenv._worker.checkpoint.contents import content_of, copy_of_table, fill
from vecenv._worker.checkpoint.data_form import Reader
from vecenv._worker.checkpoint.generators import generators_in, source_of
from vecenv._worker.checkpoint.writer import write_states

Change = tuple[Path, bool, Any]


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"The checkpoint was refused: {error!r}") from error


def _position_of(generator: Any) -> Any:
    return write_states(content_of(generator), pickles=False)


class Restoration:
    """Holds the factory's objects and their contents, which `set_attr` or a warm-up may change."""

    def __init__(
        self, env: Any, baseline: Baseline, adapters: dict[Node, Adapter], pickles: bool
    ) -> None:
        self._env, self._baseline, self._adapters, self._pickles = env, baseline, adapters, pickles
        self._nodes: dict[Path, Node] = {}
        self._objects: dict[Path, Any] = {}
        self._contents: dict[Path, Any] = {}
        for node, value in baseline.changes(env).known.values():
            self._nodes[node.path] = node
            # What is not plain may be a resource, which must be freed if it is replaced.
            if type(node) is not Node or not node.reference:
                self._objects[node.path] = value
            if type(node) in (Table, Array, Container):
                is_table = type(node) is Table
                self._contents[node.path] = content_of(copy_of_table(value) if is_table else value)
        self.restored_paths: set[Path] = set()
        self.restored_sources: list[Any] = []
        self.restored_layers: list[Any] = []

    def _object_at(self, path: Path) -> Any:
        return self._objects[path] if path in self._objects else self._nodes[path].reference()

    def _attribute_at(self, path: Path) -> Any:
        owner = self._objects.get(path[:-1])
        return getattr(owner, "__dict__", {}).get(path[-1], self._objects.get(path, ABSENT))

    def _layer_of(self, path: Path) -> Path:
        owners = (layer for layer in self._baseline.layers if path[: len(layer)] == layer)
        return max(owners, key=len, default=())

    def _innermost(self) -> Path:
        path: Path = ()
        while (*path, "env") in self._baseline.layers:
            path = (*path, "env")
        return path

    def _lacking(self, built: list[Path]) -> set[Path]:
        """The layers that had built a resource, such as a simulator, which they lack here."""
        return {self._layer_of(path[:-1]) for path in built if is_empty(self._attribute_at(path))}

    def _warm_up(self, built: list[Path]) -> None:
        """Many envs build their simulator in their first reset or step, and note in a flag that
        they have. The flag is about to be restored."""
        with contextlib.suppress(Exception):
            layer = self._objects[min(self._lacking(built), key=len, default=self._innermost())]
            layer.reset()
            if self._lacking(built):
                layer.step(copy.deepcopy(layer.action_space).sample())

    def _undoing(self, kept: set[Path]) -> Iterator[Change]:
        """The changes that return every path outside `kept` to its value from the factory."""
        for path, _, old, is_in_place in self._baseline.changes(self._env).found:
            if path in kept:
                continue
            if not isinstance(old, Node):
                yield path, False, old
                continue
            if not is_in_place and type(old) is not Node and old.path in self._objects:
                yield path, False, self._objects[old.path]
            if old.path in self._contents and old.path not in kept:
                yield old.path, True, self._contents[old.path]

    def _can_take(self, path: Path, is_in_place: bool, value: Any) -> bool:
        """A checkpoint from the network must not place anything where restoring would call it."""
        if not is_in_place:
            return isinstance(self._nodes[path[:-1]], Object) and path[-1] != "vecenv_restore"
        return type(value) is type(content_of(self._objects[path])) and (
            self._pickles
            or type(self._nodes[path]) in (Table, Container)
            or data_form.is_inert(value)
        )

    def _left_out(self, checkpoint: Any) -> list[tuple[Path, bool]]:
        if format_1.is_pickled(checkpoint):
            if not self._pickles:
                raise ValueError("it is a pickle, and this process takes only data")
            return list(checkpoint[2])
        if (version := checkpoint[0][0]) not in range(1, data_form.VERSION + 1):
            raise ValueError(f"its version is {version!r}, not 1 to {data_form.VERSION}")
        # In version 1, a path that has no form is None.
        return [
            (Reader(self._pickles).path(form) if form else (), bool(is_built))
            for form, is_built in checkpoint[2]
        ]

    def _read(self, checkpoint: Any, without: set[Path]) -> tuple[list[Change], list[Change]]:
        """The changes and the hooks' states, for the layers that are not in `without`."""
        if format_1.is_pickled(checkpoint):
            changes, deleted, states = format_1.read(checkpoint, self._object_at)
        else:
            reader = Reader(self._pickles, self._object_at)
            changes = list(map(reader.read, checkpoint[0][1]))
            deleted = [Reader(self._pickles).path(form) for form in checkpoint[1]]
            states = Reader(self._pickles).read(checkpoint[3]) or ()
            self.restored_sources = [source_of(own) for own in reader.generators]
        changes = [*changes, *((path, False, ABSENT) for path in deleted)]
        changes = [own for own in changes if self._layer_of(own[0][:-1]) not in without]
        for path, is_in_place, value in changes:
            if not self._can_take(path, is_in_place, value):
                raise TypeError(f"{path} cannot take a {type(value).__name__}")
        states = [(tuple(path), is_original, state) for path, is_original, state in states]
        return changes, [own for own in states if self._layer_of(own[0]) not in without]

    def _apply(self, path: Path, is_in_place: bool, value: Any) -> None:
        if is_in_place:
            fill(target := self._objects[path], value)
            self.restored_sources += [source_of(target)] * plain_data.is_own_generator(target)
        elif value is ABSENT:
            vars(self._objects[path[:-1]]).pop(path[-1], None)
        else:
            vars(self._objects[path[:-1]])[path[-1]] = value

    def _run_hooks(self, states: list[Change]) -> None:
        # A generator that a hook makes or moves counts as restored.
        before = {id(own): (own, _position_of(own)) for own in generators_in(self._env)}
        for path, is_original, state in states:
            # An older checkpoint may have the state of an adapter that there no longer is.
            if adapter := self._adapters.get(self._nodes[path]) if is_original else Hooks():
                owner = self._object_at(path) if is_original else self._attribute_at(path)
                adapter.restore(owner, state)
        self.restored_sources += [
            source_of(own)
            for own in generators_in(self._env)
            if id(own) not in before or before[id(own)][1] != _position_of(own)
        ]

    def restore(self, checkpoint: Any, only_wrappers: bool, may_warm_up: bool) -> list[Path]:
        """Returns the paths that were not restored: skipped layers, and unsaved changes."""
        with _refusing():
            left = self._left_out(checkpoint)
        built = [path for path, is_built in left if is_built and path]
        # Skip a layer that lacks its resource, or a restored flag would claim that it has one.
        without = self._lacking(built)
        if without and may_warm_up:
            self._warm_up([] if only_wrappers else built)
            without = without if only_wrappers else set()
        if only_wrappers:
            without.add(self._innermost())
        layers = (self._baseline.layers.keys() & self._objects.keys()) - without
        self.restored_layers = [self._objects[path] for path in layers]
        with _refusing():
            changes, states = self._read(checkpoint, without)
        self.restored_paths = {path for path, _, _ in changes}
        kept = self.restored_paths | {path for path, _ in left}
        undone = [own for own in self._undoing(kept) if self._layer_of(own[0][:-1]) not in without]
        for change in undone + changes:
            self._apply(*change)
        if states:
            self._run_hooks(states)
        return sorted(without, key=len) + [path for path, _ in left]
