"""Saves one env's state, and gives it to the env that replaces it.

A checkpoint is a list of encoded values, which crash records store:

1. A pickle of the changes: (path, whether to fill the object in place, value). Objects that are
   still where the factory left them appear in it as persistent ids, which are their paths.
2. The paths of attributes that were deleted.
3. The paths of changes that could not be saved, each with whether it is a resource that the env
   built after its construction.
4. A pickle of what hooks and adapters saved, by path; or None.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any

from vecenv import _plain_data as plain
from vecenv._adapters import Adapter, adapter_for
from vecenv._baseline import ABSENT, Baseline, Changes, Node, Path, Table, content_of, fill, find
from vecenv._baseline import members as members_of
from vecenv._pickling import dumps_for_worker, dumps_quickly, pickler_for_worker

ENV_BYTES = 16 << 20


def _was_empty(old: Any) -> bool:
    return old is None or old is ABSENT or (type(old) is Table and not old.content)


def _assign(env: Any, path: Path, value: Any) -> None:
    attributes = members_of(find(env, path[:-1]))
    if value is ABSENT:
        attributes.pop(path[-1], None)
    else:
        attributes[path[-1]] = value


def _dumps_with_paths(value: Any, in_place: dict[int, Node]) -> bytes:
    file = io.BytesIO()
    pickler = pickler_for_worker(file, lambda obj: getattr(in_place.get(id(obj)), "path", None))
    pickler.dump(value)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    env: Any

    def persistent_load(self, path: Path) -> Any:
        return find(self.env, path)


class Checkpoints:
    def __init__(self, env: Any) -> None:
        self._env = env
        self._baseline = Baseline(env)
        candidates = ((path, adapter_for(find(env, path))) for path in self._baseline.objects)
        self.adapters: dict[Path, Adapter] = {path: own for path, own in candidates if own}

    def layers(self) -> list[Any]:
        return [find(self._env, path) for path in self._baseline.layers]

    def adapted(self) -> list[tuple[Any, Adapter]]:
        return [(find(self._env, path), adapter) for path, adapter in self.adapters.items()]

    def save(self) -> list[Any]:
        changes = self._baseline.changes(self._env)
        scales = plain.Scales(changes.in_place)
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
                room -= size
                saved.append((path, is_in_place, content))
            except (plain.NotPlain, plain.TooLarge) as reason:
                skipped.append((path, type(reason) is plain.NotPlain and _was_empty(old)))
        if scales.is_simple:
            pickled = dumps_quickly(saved)
        else:
            pickled = _dumps_with_paths(saved, changes.in_place)
        hooks = {path: own.save(find(self._env, path)) for path, own in self.adapters.items()}
        return [pickled, deleted, skipped, dumps_for_worker(hooks) if hooks else None]

    def _layer_of(self, path: Path) -> Path:
        owners = (layer for layer in self._baseline.layers if path[: len(layer)] == layer)
        return max(owners, key=len, default=())

    def _lacks(self, path: Path) -> bool:
        try:
            value = find(self._env, path)
        except (KeyError, AttributeError):
            return True
        return value is None or (isinstance(value, (dict, *plain.SEQUENCES)) and not value)

    def lacking_resources(self, checkpoint: list[Any]) -> set[Path]:
        """The layers that had built something which is not plain data, and have yet to here."""
        lacking = [path for path, is_built in checkpoint[2] if is_built and self._lacks(path)]
        return {self._layer_of(path[:-1]) for path in lacking}

    def warm_up(self, layer: Path | None) -> None:
        """Many envs build their simulator in their first reset, and note in a flag that they have.
        The flag is about to be restored."""
        with contextlib.suppress(Exception):
            find(self._env, self._baseline.layers[-1] if layer is None else layer).reset()

    def innermost(self) -> set[Path]:
        return set(self._baseline.layers[-1:])

    def _revert(self, changes: Changes, kept: set[Path]) -> None:
        """Undoes what calls and the warm-up did to values that the lost env had as they were."""
        for path, value, old, is_in_place in changes.found:
            original = old.original() if isinstance(old, Node) else old
            if path in kept or (original is ABSENT and old is not ABSENT):
                continue
            if is_in_place:
                fill(value, original)
            else:
                _assign(self._env, path, original)

    def restore(self, checkpoint: list[Any], without: set[Path]) -> None:
        """Leaves the layers in `without` as they are."""
        pickled, deleted, skipped, hooks = checkpoint[:4]
        unpickler = _Unpickler(io.BytesIO(pickled))
        unpickler.env = self._env
        saved = unpickler.load()

        def is_wanted(path: Path) -> bool:
            return self._layer_of(path) not in without

        # Each target is found first, since a change may move it.
        fills = [
            (find(self._env, p), value)
            for p, is_in_place, value in saved
            if is_in_place and is_wanted(p)
        ]
        changes = self._baseline.changes(self._env)
        changes.found = [change for change in changes.found if is_wanted(change[0][:-1])]
        self._revert(changes, {entry[0] for entry in (*saved, *skipped)})
        for path, is_in_place, value in [*saved, *((path, False, ABSENT) for path in deleted)]:
            if not is_in_place and is_wanted(path[:-1]):
                _assign(self._env, path, value)
        for target, content in fills:
            fill(target, content)
        for path, state in reversed(pickle.loads(hooks).items() if hooks else ()):
            if is_wanted(path) and path in self.adapters:
                self.adapters[path].restore(find(self._env, path), state)
