"""Saves one env's state, and gives it to the env that replaces it.

A checkpoint is a list of encoded values, which crash records store:

1. A pickle of the changes: (path, whether to fill the object in place, value). The factory's
   objects appear in it as persistent ids, which are their paths.
2. The paths of attributes that were deleted.
3. The paths of changes that could not be saved, each with whether it is a resource that the env
   built after its construction.
4. A pickle of what hooks and adapters saved: (path, whether it is the factory's object, state).

After `use_data_only`, 1 is (version, changes) instead, and each change, each path and 4 are in the
form that `_data_form.py` gives.
"""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any

from vecenv import _baseline, _data_form
from vecenv import _plain_data as plain
from vecenv._adapters import Adapter, adapter_for, has_hooks
from vecenv._baseline import ABSENT, Baseline, Changes, Node, Path
from vecenv._contents import content_of, fill
from vecenv._pickling import dumps_for_worker, dumps_quickly, pickler_for_worker

ENV_BYTES = 16 << 20

_is_data_only = False


def use_data_only() -> None:
    """From now on this process, and those that it forks, neither save nor restore pickles."""
    global _is_data_only
    _is_data_only = True


def _is_empty(value: Any) -> bool:
    if type(value) is _baseline.Table:
        return not value.content
    return value is None or value is ABSENT or (isinstance(value, (dict, list)) and not value)


def _dumps_with_paths(value: Any, changes: Changes) -> bytes:
    def path_of(obj: Any) -> Path | None:
        return changes.known[id(obj)][0].path if id(obj) in changes.known else None

    file = io.BytesIO()
    pickler_for_worker(file, path_of).dump(value)
    return file.getvalue()


def _has_pickles(checkpoint: list[Any]) -> bool:
    has_pickles = type(checkpoint[0]) is bytes
    if has_pickles and _is_data_only:
        raise ValueError("it is a pickle, and this process takes only data")
    return has_pickles


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"The checkpoint was refused: {error!r}") from error


def _as_data(
    saved: list[Any], deleted: list[Path], skipped: list[Any], hooks: list[Any]
) -> list[Any]:
    def write(path: Path) -> Any:
        with contextlib.suppress(plain.NotPlain, plain.TooLarge):
            return _data_form.Writer().write(path)
        return None

    try:
        states = _data_form.Writer().write(hooks) if hooks else None
    except (plain.NotPlain, plain.TooLarge):
        # As for a state that cannot be pickled: without it, its owner would be half saved.
        raise TypeError("What `vecenv_save` returned cannot be saved as data alone.") from None
    # A path that has no form still shows that the checkpoint is partial.
    gone = [write(path) for path in deleted]
    left = [(write(path), is_built) for path, is_built in skipped]
    left += [(None, False)] * (None in gone)
    return [(_data_form.VERSION, saved), list(filter(None, gone)), left, states]


def _skipped_in(checkpoint: list[Any]) -> list[tuple[Path, bool]]:
    with _refusing():
        if _has_pickles(checkpoint):
            return list(checkpoint[2])
        return [(_path_in(form), bool(is_built)) for form, is_built in checkpoint[2] if form]


def _path_in(form: Any) -> Path:
    path = _data_form.Reader().read(form)
    if type(path) is not tuple:
        raise TypeError("a path is not a tuple")
    hash(path)
    return path


def generators_in(env: Any) -> Iterator[Any]:
    known = Baseline(env).changes(env).known.values()
    return (value for node, value in known if type(node) is _baseline.Generator)


class Checkpoints:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.baseline = Baseline(env)
        known = self.baseline.changes(env).known.values()
        owners = [
            (node, value)
            for node, value in known
            if type(node) is _baseline.Object or has_hooks(node.kind)
        ]
        self.adapters: dict[Node, Adapter] = {
            node: own for node, value in owners if (own := adapter_for(value))
        }
        layers = set(self.baseline.layers)
        self.forbids_replay = any(
            not vars(value).get("vecenv_replay", getattr(type(value), "vecenv_replay", True))
            for node, value in owners
            if node.path in layers
        )

    def adapted(self, changes: Changes) -> list[tuple[Path, bool, Any, Adapter]]:
        """Inner objects come first."""
        found = [
            (path, False, value, adapter)
            for path, value, _, is_in_place in changes.found
            if has_hooks(type(value))
            and not is_in_place
            and id(value) not in changes.known
            and (adapter := adapter_for(value))
        ]
        return found + [
            (node.path, True, changes.known[node.id][1], adapter)
            for node, adapter in reversed(self.adapters.items())
            if changes.known.get(node.id, (None,))[0] is node
        ]

    def save(self) -> list[Any]:
        changes = self.baseline.changes(self.env)
        scales = plain.Scales(changes.known)
        writer = _data_form.Writer(changes.known) if _is_data_only else None
        saved, deleted, skipped = [], [], []
        room = ENV_BYTES
        for path, value, old, is_in_place in changes.found:
            if value is ABSENT:
                deleted.append(path)
                continue
            try:
                content = content_of(value) if is_in_place else value
                size = 0 if type(content) in plain.SCALARS else scales.weigh(content)
                if size > room:
                    raise plain.TooLarge
                change = path, is_in_place, content
                saved.append(writer.write(change) if writer else change)
                room -= size
            except (plain.NotPlain, plain.TooLarge) as reason:
                skipped.append((path, type(reason) is plain.NotPlain and _is_empty(old)))
        if writer:
            adapted = self.adapted(changes)
            states = [(*place, own.save_as_data(owner)) for *place, owner, own in adapted]
            return _as_data(saved, deleted, skipped, states)
        try:
            pickled = dumps_quickly(saved) if scales.is_simple else None
        except (AttributeError, pickle.PicklingError):
            # A key in a path is of a class that cannot be imported.
            pickled = None
        pickled = pickled or _dumps_with_paths(saved, changes)
        hooks = [(*place, own.save(owner)) for *place, owner, own in self.adapted(changes)]
        return [pickled, deleted, skipped, dumps_for_worker(hooks) if hooks else None]


class Restoration:
    """Made while the env is as its factory left it, before the calls of its past change it."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._baseline = checkpoints.baseline
        self._nodes: dict[Path, Node] = {}
        self._objects: dict[Path, Any] = {}
        self._contents: dict[Path, Any] = {}
        for node, value in self._baseline.changes(checkpoints.env).known.values():
            self._nodes[node.path] = node
            # What is not plain may be a resource, which must be freed if a call replaces it.
            if type(node) is not Node or not node.reference:
                self._objects[node.path] = value
            if type(node) is _baseline.Table:
                self._contents[node.path] = content_of(copy.deepcopy(node.content))
            elif type(node) in (_baseline.Array, _baseline.Container):
                self._contents[node.path] = content_of(value)

    def _object_at(self, path: Path) -> Any:
        return self._objects[path] if path in self._objects else self._nodes[path].reference()

    def _attribute_at(self, path: Path) -> Any:
        owner = self._objects.get(path[:-1])
        return getattr(owner, "__dict__", {}).get(path[-1], self._objects.get(path, ABSENT))

    def _layer_of(self, path: Path) -> Path:
        owners = (layer for layer in self._baseline.layers if path[: len(layer)] == layer)
        return max(owners, key=len, default=())

    def innermost(self) -> Path:
        path: Path = ()
        while (*path, "env") in self._baseline.layers:
            path = (*path, "env")
        return path

    def lacking_resources(self, checkpoint: list[Any]) -> set[Path]:
        """The layers that had built something which is not plain data, and have yet to here."""
        built = [path for path, is_built in _skipped_in(checkpoint) if is_built]
        return {self._layer_of(path[:-1]) for path in built if _is_empty(self._attribute_at(path))}

    def warm_up(self, checkpoint: list[Any] | None) -> None:
        """Many envs build their simulator in their first reset or step, and note in a flag that
        they have. The flag is about to be restored."""
        lacking = self.lacking_resources(checkpoint) if checkpoint else set()
        with contextlib.suppress(Exception):
            layer = self._objects[min(lacking, key=len, default=self.innermost())]
            layer.reset()
            if checkpoint and self.lacking_resources(checkpoint):
                layer.step(copy.deepcopy(layer.action_space).sample())

    def _assign(self, path: Path, value: Any) -> None:
        attributes = vars(self._objects[path[:-1]])
        if value is ABSENT:
            attributes.pop(path[-1], None)
        else:
            attributes[path[-1]] = value

    def _undoing(self, kept: set[Path]) -> Iterator[tuple[Path, bool, Any]]:
        """Undoes what calls and the warm-up did to values that the lost env had as they were."""
        for path, _, old, is_in_place in self._baseline.changes(self._checkpoints.env).found:
            if path in kept:
                continue
            if is_in_place:
                if path in self._contents:
                    yield path, True, self._contents[path]
            elif not isinstance(old, Node):
                yield path, False, old
            elif type(old) is not Node:
                yield path, False, self._objects[old.path]
                if old.path in self._contents and old.path not in kept:
                    yield old.path, True, self._contents[old.path]

    def _can_take(self, path: Path, is_in_place: bool, value: Any) -> bool:
        """Restoring must not be led to call what a checkpoint put there."""
        if not is_in_place:
            return isinstance(self._nodes[path[:-1]], _baseline.Object) and (
                path[-1] != "vecenv_restore"
            )
        return type(value) is type(content_of(self._objects[path])) and (
            type(self._nodes[path]) in (_baseline.Table, _baseline.Container)
            or _data_form.is_inert(value)
        )

    def _read_data(self, checkpoint: list[Any], without: set[Path]) -> tuple[Any, Any]:
        """The changes and the hooks' states. The env is not touched until all have been read."""
        (version, forms), deleted, _, hooks = checkpoint[:4]
        if version != _data_form.VERSION:
            raise ValueError(f"its version is {version!r}, not {_data_form.VERSION}")
        saved = list(map(_data_form.Reader(self._object_at).read, forms))
        saved += [(_path_in(form), False, ABSENT) for form in deleted]
        for path, is_in_place, value in saved:
            is_left = without and self._layer_of(path[:-1]) in without
            if not (is_left or self._can_take(path, is_in_place, value)):
                raise TypeError(f"{path} cannot take a {type(value).__name__}")
        states = _data_form.Reader().read(hooks) or ()
        return saved, [(tuple(path), is_original, state) for path, is_original, state in states]

    def restore(self, checkpoint: list[Any], without: set[Path]) -> None:
        """Leaves the layers in `without` as they are."""
        skipped = _skipped_in(checkpoint)
        if has_pickles := _has_pickles(checkpoint):
            pickled, deleted, _, hooks = checkpoint[:4]
            unpickler = _Unpickler(io.BytesIO(pickled))
            unpickler.object_at = self._object_at
            saved = [*unpickler.load(), *((path, False, ABSENT) for path in deleted)]
        else:
            with _refusing():
                saved, hooks = self._read_data(checkpoint, without)
        undone = list(self._undoing({entry[0] for entry in (*saved, *skipped)}))
        for path, is_in_place, value in (*undone, *saved):
            if without and self._layer_of(path[:-1]) in without:
                continue
            if is_in_place:
                fill(self._objects[path], value)
            else:
                self._assign(path, value)
        for path, is_original, state in (
            pickle.loads(hooks) if hooks and has_pickles else hooks or ()
        ):
            owner = self._object_at(path) if is_original else self._attribute_at(path)
            if self._layer_of(path) not in without:
                own = self._checkpoints.adapters[self._nodes[path]] if is_original else None
                (own.restore if own else type(owner).vecenv_restore)(owner, state)


class _Unpickler(pickle.Unpickler):
    object_at: Any

    def persistent_load(self, path: Path) -> Any:
        return self.object_at(path)
