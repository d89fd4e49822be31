"""Applies a checkpoint to an env, and undoes each change of the env's own that it does not hold."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from vecenv._worker.checkpoint import data_form, format_1
from vecenv._worker.checkpoint.adapters import Adapter, Hooks
from vecenv._worker.checkpoint.attributes import attributes_of, can_have
from vecenv._worker.checkpoint.baseline import Baseline
from vecenv._worker.checkpoint.contents import content_of, fill
from vecenv._worker.checkpoint.data_form import Reader
from vecenv._worker.checkpoint.generators import generators_in, source_of
from vecenv._worker.checkpoint.nodes import (
    ABSENT,
    Array,
    Changes,
    Container,
    Generator,
    Node,
    Object,
    Path,
    Table,
    is_empty,
)
from vecenv._worker.checkpoint.originals import Lost, Originals
from vecenv._worker.checkpoint.writer import write_nearest, write_states

# The path, whether to fill the object there in place, and the value.
Change = tuple[Path, bool, Any]
# The owner's path, whether it is the factory's object, its adapter, and what that restores.
State = tuple[Path, bool, Adapter, Any]

_NO_CHANGES: list[Any] = [(data_form.VERSION, []), [], [], None, False, b""]


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"The checkpoint was refused: {error!r}") from error


def _position_of(generator: Any) -> Any:
    return write_states(content_of(generator), pickles=False)


def _plain_kind(node: Node) -> type:
    return dict if issubclass(node.kind, dict) else list


class Restoration:
    """One restore. All is read and checked before anything is applied."""

    def __init__(
        self, env: Any, baseline: Baseline, adapters: dict[Node, Adapter], pickles: bool
    ) -> None:
        self._env, self._baseline, self._adapters, self._pickles = env, baseline, adapters, pickles
        self._nodes = baseline.nodes
        self._originals = Originals(env, baseline)
        # The layers that are left as they are.
        self._without: set[Path] = set()
        self._missing: list[Path] = []
        self.restored_paths: set[Path] = set()
        self.restored_sources: list[Any] = []
        self.restored_layers: list[Any] = []

    def hold_originals(self) -> None:
        self._originals.hold()

    def _object_at(self, path: Path) -> Any:
        """None for what is lost, which is noted as missing."""
        try:
            return self._originals.object_of(self._nodes[path])
        except Lost:
            self._missing.append(path)
            return None

    def _attribute_at(self, path: Path) -> Any:
        owner, value = (self._originals.found(self._nodes.get(own)) for own in (path[:-1], path))
        return attributes_of(owner).get(path[-1], value)

    def _layer_of(self, path: Path) -> Path:
        owners = (layer for layer in self._baseline.layers if path[: len(layer)] == layer)
        return max(owners, key=len, default=())

    def _is_wanted(self, owner: Path) -> bool:
        return not self._without or self._layer_of(owner) not in self._without

    def _lacking(self, built: list[Path]) -> set[Path]:
        """The layers that had built a resource, such as a simulator, which they lack here."""
        return {self._layer_of(path[:-1]) for path in built if is_empty(self._attribute_at(path))}

    def _warm_up(self, built: list[Path]) -> None:
        """Many envs build their simulator in their first reset or step, and note in a flag that
        they have. The flag is about to be restored."""
        with contextlib.suppress(Exception):
            path = min(self._lacking(built), key=len, default=self._baseline.stack()[-1].path)
            layer = self._originals.found(self._nodes[path])
            layer.reset()
            if self._lacking(built):
                layer.step(copy.deepcopy(layer.action_space).sample())

    def _undoing(self, own: Changes, kept: set[tuple[Path, bool]]) -> Iterator[Change]:
        """The changes that return every place outside `kept` to its value from the factory."""
        for path, _, old, is_in_place in own.found:
            if (path, is_in_place) in kept or not self._is_wanted(path[:-1]):
                continue
            try:
                if is_in_place:
                    yield path, True, self._originals.content_of(old)
                else:
                    yield path, False, self._originals.object_of(old)
            except Lost:
                self._missing.append(path)

    def _can_take(self, path: Path, is_in_place: bool, value: Any) -> bool:
        """A checkpoint from the network must not place anything where restoring would call it."""
        if not is_in_place:
            owner, name = self._nodes[path[:-1]], path[-1]
            has_place = isinstance(owner, Object) and can_have(owner.kind, name)
            return has_place and name != "vecenv_restore"
        node = self._nodes[path]
        if type(node) in (Table, Container):
            return type(value) is (node.kind if node.kind is bytearray else _plain_kind(node))
        if not (self._pickles or data_form.is_inert(value)):
            return False
        if type(node) is Array:
            return type(value) is node.kind and value.shape == node.content[0][0]
        return type(node) is Generator and type(value) is type(content_of(self._object_at(path)))

    def _left_out(self, checkpoint: Any) -> list[tuple[Path, bool]]:
        if format_1.is_pickled(checkpoint):
            if not self._pickles:
                raise ValueError("it is a pickle, and this process takes only data")
            return list(checkpoint[2])
        if (version := checkpoint[0][0]) not in range(1, data_form.VERSION + 1):
            raise ValueError(f"its version is {version!r}, not 1 to {data_form.VERSION}")
        if version > 1 and [type(own) for own in checkpoint[4:]] != [bool, bytes]:
            raise ValueError("it lacks its last parts")
        # In version 1, a path that has no form is None.
        return [
            (Reader(self._pickles).path(form) if form else (), bool(is_built))
            for form, is_built in checkpoint[2]
        ]

    def _read_changes(self, checkpoint: Any) -> tuple[list[Change], Any]:
        """Also returns the states of hooks and adapters."""
        if format_1.is_pickled(checkpoint):
            changes, deleted, states = format_1.read(checkpoint, self._object_at)
        else:
            forms, reader, changes = checkpoint[0][1], Reader(self._pickles, self._object_at), []
            filled = [form[2] for form in forms if form[3] is True]
            self._originals.will_be_filled = lambda at: write_nearest(at, self._pickles) in filled
            for form in forms:
                lost, change = len(self._missing), reader.read(form)
                if len(self._missing) == lost:
                    changes.append(change)
                else:
                    self._missing.append(change[0])
            deleted = [Reader(self._pickles).path(form) for form in checkpoint[1]]
            states = Reader(self._pickles).read(checkpoint[3]) or ()
            self.restored_sources = [source_of(own) for own in reader.generators]
        return [*changes, *((path, False, ABSENT) for path in deleted)], states

    def _applicable(self, changes: list[Change]) -> Iterator[Change]:
        for path, is_in_place, value in changes:
            target = path if is_in_place else path[:-1]
            if self._is_wanted(path[:-1]) and self._object_at(target) is not None:
                if not self._can_take(path, is_in_place, value):
                    raise TypeError(f"{path} cannot take a {type(value).__name__}")
                yield path, is_in_place, value

    def _read_states(self, states: Any) -> Iterator[State]:
        for keys, is_original, state in states:
            if not self._is_wanted(path := tuple(keys)):
                continue
            if not is_original:
                yield path, False, Hooks(), state
            # An older checkpoint may have the state of an adapter that there no longer is.
            elif (adapter := self._adapters.get(self._nodes[path])) and (
                (owner := self._object_at(path)) is not None
            ):
                yield path, True, adapter, adapter.read(owner, state)

    def _states_from_factory(self) -> list[Any]:
        """A user's hook did not run when the factory returned, so its state is missing."""
        nodes = [node for node in reversed(self._adapters) if self._is_wanted(node.path)]
        self._missing += [node.path for node in nodes if type(self._adapters[node]) is Hooks]
        return [(own.path, True, None) for own in nodes if type(self._adapters[own]) is not Hooks]

    def _apply(self, path: Path, is_in_place: bool, value: Any) -> None:
        if is_in_place:
            fill(target := self._object_at(path), value)
            if type(self._nodes[path]) is Generator:
                self.restored_sources.append(source_of(target))
        elif value is ABSENT:
            attributes_of(self._object_at(path[:-1])).pop(path[-1], None)
        else:
            attributes_of(self._object_at(path[:-1]))[path[-1]] = value

    def _apply_states(self, states: list[State]) -> None:
        for path, is_original, adapter, state in states:
            owner = self._object_at(path) if is_original else self._attribute_at(path)
            if not adapter.restore(owner, state):
                self._missing.append(path)

    def _run_hooks(self, states: list[State]) -> None:
        # A generator that a hook makes or moves counts as restored.
        before = {id(own): (own, _position_of(own)) for own in generators_in(self._env)}
        self._apply_states(states)
        # So does a value that a hook has set.
        self.restored_paths.update(path for path, *_ in self._baseline.changes(self._env).found)
        self.restored_sources += [
            source_of(own)
            for own in generators_in(self._env)
            if id(own) not in before or before[id(own)][1] != _position_of(own)
        ]

    def _choose_layers(self, built: list[Path], only_wrappers: bool, may_warm_up: bool) -> None:
        if built:
            self._originals.hold()
        # Skip a layer that lacks its resource, or a restored flag would claim that it has one.
        without = self._lacking(built)
        if without and may_warm_up:
            self._warm_up([] if only_wrappers else built)
            without = without if only_wrappers else set()
        self._without = without | {self._baseline.stack()[-1].path} if only_wrappers else without

    def restore(self, checkpoint: Any, only_wrappers: bool, may_warm_up: bool) -> list[Path]:
        """Returns the paths that were not restored: skipped layers, unsaved changes, and the
        factory's values that could not be put back."""
        saved = _NO_CHANGES if checkpoint is None else checkpoint
        with _refusing():
            left = self._left_out(saved)
        built = [path for path, is_built in left if is_built and path]
        self._choose_layers(built, only_wrappers, may_warm_up)
        own = self._originals.find()
        with _refusing():
            changes, states = self._read_changes(saved)
            changes = list(self._applicable(changes))
            states = self._states_from_factory() if checkpoint is None else states
            states = sorted(self._read_states(states), key=lambda own: not own[2].is_restored_first)
        self.restored_paths = {path for path, _, _ in changes}
        kept = {change[:2] for change in changes}
        kept.update((path, is_in_place) for path, _ in left for is_in_place in (False, True))
        undone = list(self._undoing(own, kept))
        for change in undone + changes:
            self._apply(*change)
        if any(type(state[2]) is Hooks for state in states):
            self._run_hooks(states)
        else:
            self._apply_states(states)
        layers = (node for path, node in self._baseline.layers.items() if path not in self._without)
        self.restored_layers = [
            layer for layer in map(self._originals.found, layers) if layer is not ABSENT
        ]
        missing = [path for path, _ in left] + self._missing + own.unreadable
        return sorted(self._without, key=len) + missing
