"""Adapters for MuJoCo's `MjModel` and `MjData`, wherever an env keeps them.

Their fields differ between releases, so they are found by name. A checkpoint sets no index and no
size, since one from the network could then make MuJoCo write anywhere.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv._worker.checkpoint import plain_data
from vecenv._worker.checkpoint.adapters import Adapter, require
from vecenv._worker.checkpoint.nodes import Branch, Known

_CALLBACKS = ("control", "passive", "sensor", "contactfilter", "act_dyn", "act_gain", "act_bias")
# The model's integers that are neither an index nor a size.
_FREE_INTEGERS = ("_contype", "_conaffinity", "_group", "_priority", "_sameframe", "tex_data")
# A larger array of the model, such as a texture or a mesh, has a checksum and no spare copy.
_SPARE_BYTES = 16 << 10
# It is prime, so that moving rows or columns of an image changes the sums.
_CHECKSUM_WORDS = 509


def is_from_mujoco(kind: type, name: str) -> bool:
    return kind is getattr(sys.modules.get("mujoco"), name, None)


def has_callbacks() -> bool:
    mujoco = sys.modules.get("mujoco")
    return any(getattr(mujoco, f"get_mjcb_{name}", bool)() for name in _CALLBACKS)


@functools.lru_cache(maxsize=8)
def _shared(value: Any) -> Any:
    """An equal value that the worker's other envs hold too."""
    return value


def _emptying_with(owner: Any, *containers: Any) -> Any:
    """A reference to hold, so that they do not keep the memory of an owner that is dropped."""
    return weakref.ref(owner, lambda _: [own.clear() for own in containers])


def _fields_of(struct: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each name, its value, and whether it can be assigned to."""
    for name, member in vars(type(struct)).items():
        if isinstance(member, property) and not name.startswith("_"):
            yield name, getattr(struct, name), member.fset is not None


def _bytes_of(array: Any) -> memoryview:
    return memoryview(array).cast("B")


def _checksum(array: Any) -> int:
    """Sums of columns, which take a tenth of the time of a CRC. Most models have a large skybox."""
    data = _bytes_of(array)
    words = len(data) // (8 * _CHECKSUM_WORDS) * _CHECKSUM_WORDS
    sums = np.frombuffer(data, np.uint64, words).reshape(-1, _CHECKSUM_WORDS).sum(axis=0)
    return zlib.crc32(data[8 * words :], zlib.crc32(sums))


def _digest_of(model: Any) -> int:
    mujoco = sys.modules["mujoco"]
    saved = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, saved)
    return zlib.crc32(saved.data)


class Model(Adapter):
    """Saves the fields that differ from the factory's: (name, bytes or number) for each."""

    is_restored_first = True

    def __init__(self, model: Any) -> None:
        self._arrays: dict[str, Any] = {}
        self._small: list[Any] = []
        # For each struct with numbers in it: its name, their names, and a reader of them all.
        self._structs: list[tuple[str, list[str], Any]] = []
        self._model = _emptying_with(model, self._arrays, self._small)
        self.digest = _digest_of(model)
        # Gymnasium's steps and resets never write to the model. So until other code may run, there
        # is no need to note its fields, which takes 0.7 MiB, or to look, which costs eight steps.
        self._is_watching = False
        self._knows_fields = True

    def watch(self, is_late: bool) -> None:
        if self._is_watching:
            return
        self._is_watching, self._knows_fields = True, False
        with contextlib.suppress(Exception):
            model = self._model()
            if not is_late or _digest_of(model) == self.digest:
                self._note_fields(model)
                self._knows_fields = True

    def _note_fields(self, model: Any) -> None:
        self._add_fields(model, "")
        self._small += [own for own in self._arrays.values() if own.nbytes <= _SPARE_BYTES]
        self._spare: bytes = _shared(b"".join(self._small))
        self._numbers = self._numbers_of(model)
        large = {name: own for name, own in self._arrays.items() if own.nbytes > _SPARE_BYTES}
        self._checksums = {name: _checksum(own) for name, own in large.items()}
        self._blank = {name for name, own in large.items() if not own.any()}

    def _add_fields(self, struct: Any, prefix: str) -> None:
        numbers = []
        for name, value, is_assignable in _fields_of(struct):
            if type(value) is np.ndarray:
                if value.size and value.flags.writeable:
                    self._arrays[sys.intern(prefix + name)] = value
            elif type(value) in (bool, int, float):
                numbers += [name] * (is_assignable and bool(prefix or name.startswith("flg_")))
            elif prefix or name in ("opt", "stat", "vis"):
                self._add_fields(value, f"{prefix}{name}.")
        if numbers:
            # The first is repeated, since a getter of one name returns no tuple.
            self._structs.append((prefix, numbers, operator.attrgetter(*numbers, numbers[0])))

    @staticmethod
    def _struct_at(model: Any, prefix: str) -> Any:
        return functools.reduce(getattr, prefix.split(".")[:-1], model)

    def _numbers_of(self, model: Any) -> list[tuple[Any, ...]]:
        return [read(self._struct_at(model, prefix)) for prefix, _, read in self._structs]

    def _changes(self, model: Any) -> Iterator[tuple[str, Any, Any]]:
        """Each changed field's name, its value, and the factory's, which is None if it is lost."""
        if not (self._is_watching and self._knows_fields):
            return
        if (now := b"".join(self._small)) != self._spare:
            end = 0
            for name, array in self._arrays.items():
                if name not in self._checksums:
                    start, end = end, end + array.nbytes
                    if now[start:end] != (first := self._spare[start:end]):
                        yield name, array, first
        for name, checksum in self._checksums.items():
            if _checksum(array := self._arrays[name]) != checksum:
                yield name, array, bytes(array.nbytes) if name in self._blank else None
        if (numbers := self._numbers_of(model)) != self._numbers:
            for (prefix, names, _), values, firsts in zip(self._structs, numbers, self._numbers):
                fields = zip(names, values, firsts)
                yield from ((prefix + name, new, old) for name, new, old in fields if new != old)

    def _may_carry(self, name: str) -> bool:
        array = self._arrays[name]
        is_free = array.dtype.kind in "fb" or name.endswith(_FREE_INTEGERS)
        return is_free and array.nbytes <= plain_data.ATTRIBUTE_BYTES

    def save(self, owner: Any, is_mid_episode: bool) -> tuple[Any, bool]:
        changes, is_whole = [], self._knows_fields
        for name, value, _ in self._changes(owner):
            if name not in self._arrays:
                changes.append((name, value))
            elif self._may_carry(name):
                changes.append((name, value.tobytes()))
            else:
                is_whole = False
        return changes, is_whole

    def _fits(self, name: str, value: Any) -> bool:
        if name in self._arrays:
            is_sized = type(value) is bytes and len(value) == self._arrays[name].nbytes
            return is_sized and self._may_carry(name)
        return any(
            prefix + own == name and type(value) is type(first)
            for (prefix, names, _), firsts in zip(self._structs, self._numbers)
            for own, first in zip(names, firsts)
        ) and (type(value) is not int or -(1 << 31) <= value < 1 << 31)

    def read(self, owner: Any, state: Any) -> Any:
        """None for the changes of another model."""
        changes = dict(state or ())
        if changes:
            self.watch(is_late=True)
        fits = self._knows_fields and all(itertools.starmap(self._fits, changes.items()))
        return changes if fits else None

    def restore(self, owner: Any, state: Any) -> bool:
        if state is None:
            return False
        values = {**{name: first for name, _, first in self._changes(owner)}, **state}
        for name, value in values.items():
            if name not in self._arrays:
                setattr(self._struct_at(owner, name), name.rpartition(".")[2], value)
            elif value is not None:
                _bytes_of(self._arrays[name])[:] = value
        return None not in values.values()


def _contact_forces(data: Any) -> Any:
    first_kind = sys.modules["mujoco"].mjtConstraint.mjCNSTR_CONTACT_FRICTIONLESS.value
    return data.efc_force[np.count_nonzero(data.efc_type < first_kind) :]


def _has_hidden_state(model: Any) -> bool:
    sleep = getattr(sys.modules["mujoco"].mjtEnableBit, "mjENBL_SLEEP", 0)
    has_extras = getattr(model, "nplugin", 0) or getattr(model, "nflex", 0)
    return bool(has_extras or model.opt.enableflags & int(sleep) or has_callbacks())


def _shapes_in(data: Any) -> dict[str, Any]:
    """An array in the arena moves at every step, and is a new object at each access."""
    return {
        name: value.shape
        for name, value, _ in _fields_of(data)
        if type(value) is np.ndarray and value.size and value is getattr(data, name)
    }


def model_of(data: Any, known: Known) -> Any:
    """In older releases the data cannot say. It is then the env's only model of those sizes, or
    the only one of them that is kept beside the data."""
    if hasattr(data, "model"):
        return data.model
    shapes, node = _shapes_in(data), known[id(data)][0]
    models = {
        own: value
        for own, value in known.values()
        if is_from_mujoco(own.kind, "MjModel") and _shapes_in(type(data)(value)) == shapes
    }
    if len(models) > 1:
        groups = (own.content.values() for own, _ in known.values() if isinstance(own, Branch))
        beside = {id(own) for group in groups if id(node) in map(id, group) for own in group}
        models = {own: value for own, value in models.items() if id(own) in beside}
    if len(models) != 1:
        raise LookupError("the data's model is not known")
    return models.popitem()[1]


class Data(Adapter):
    """Saves (layout, the arrays' bytes, time, contact forces). The layout is "name:bytes,...".

    The arrays are all those of numbers, not only the state that is integrated. After a step, the
    derived ones describe the moment before its last substep, so `mj_forward` cannot give them, and
    envs read them: Ant's and Humanoid's rewards start from the old `xpos` and `xipos`."""

    is_simulator = True

    def __init__(self, data: Any, model: Any) -> None:
        require(sys.modules["mujoco"], "mj_forward", "mj_collision", "mj_makeConstraint")
        require(sys.modules["mujoco"], "FatalError")
        require(data, "geom_xpos", "geom_xmat")
        self._model = weakref.ref(model)
        fields = ((name, getattr(data, name)) for name in _shapes_in(data))
        arrays = {name: value for name, value in fields if value.dtype.kind in "fb"}
        self._layout = _shared(",".join(f"{name}:{own.nbytes}" for name, own in arrays.items()))
        self._views = list(map(_bytes_of, arrays.values()))
        self._watcher = _emptying_with(data, self._views)
        _, first, *rest = self.save(data, True)[0]
        self._first = _shared(zlib.compress(first, 1)), *rest

    def save(self, owner: Any, is_mid_episode: bool) -> tuple[Any, bool]:
        state = self._layout, b"".join(self._views), owner.time, _contact_forces(owner).tobytes()
        model = self._model()
        return state, model is not None and not (is_mid_episode and _has_hidden_state(model))

    def read(self, owner: Any, state: Any) -> Any:
        if state is None:
            state = self._layout, zlib.decompress(self._first[0]), *self._first[1:]
        layout, arrays, time, forces = state
        saved, places = _places_in(layout), _places_in(self._layout)
        if type(arrays) is not bytes or len(arrays) != max(own.stop for own in saved.values()):
            raise ValueError("MuJoCo's arrays do not match their layout")
        whole = memoryview(arrays)
        if layout == self._layout:
            copies = list(zip(self._views, map(whole.__getitem__, places.values())))
        else:
            # Another release has other arrays. The state that is integrated keeps its names.
            parts = (whole[saved.get(name, slice(0))] for name in places)
            copies = [pair for pair in zip(self._views, parts) if len(pair[0]) == len(pair[1])]
        return copies, float(time), np.frombuffer(forces), layout == self._layout

    def restore(self, owner: Any, state: Any) -> bool:
        copies, time, forces, is_same_layout = state
        mujoco, model = sys.modules["mujoco"], self._model()
        if model is None:
            return False

        def write() -> None:
            owner.time = time
            for view, part in copies:
                view[:] = part

        write()
        placed = owner.geom_xpos.tobytes()
        try:
            # It fills the arena, and the arrays of indices.
            mujoco.mj_forward(model, owner)
            is_from_earlier = owner.geom_xpos.tobytes() != placed
            write()
            if is_from_earlier and owner.geom_xmat.any():
                # The last step's contacts, from the positions that it found them in.
                mujoco.mj_collision(model, owner)
                mujoco.mj_makeConstraint(model, owner)
        except mujoco.FatalError:
            return False
        if len(own := _contact_forces(owner)) == len(forces):
            own[:] = forces
        return bool(is_same_layout)


@functools.lru_cache(maxsize=8)
def _places_in(layout: str) -> dict[str, slice]:
    places, end = {}, 0
    for name, size in (field.split(":") for field in layout.split(",")):
        places[name] = slice(end, end := end + int(size))
    return places
