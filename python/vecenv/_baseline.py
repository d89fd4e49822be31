"""An env as its factory left it, and how it has changed since.

A replacement's factory makes the same env again, but with a pid, a port or a folder of its own.
So only what has changed is carried over. A baseline holds copies and ids, never the env's own
objects, which must be freed when the env drops them.
"""

from __future__ import annotations

import collections
import copy
import enum
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from vecenv import _plain_data as plain
from vecenv._adapters import excluded_names

Path = tuple[Any, ...]

_NODE_BYTES = 200
_CONTAINERS = (dict, list, tuple, collections.deque)
_LARGEST_COPIED_ARRAY = 64 << 10
_TABLES = frozenset({dict, *plain.SEQUENCES})


class Absent(enum.Enum):
    ABSENT = None


ABSENT = Absent.ABSENT


class Changes:
    def __init__(self) -> None:
        # The path, the value there now, what was there, and whether it is still the same object.
        self.found: list[tuple[Path, Any, Any, bool]] = []
        # The objects that are still where they were, by id.
        self.in_place: dict[int, Node] = {}


class Node:
    """Something whose insides are not looked at."""

    __slots__ = ("content", "id", "kind", "path")

    def __init__(self, value: Any, path: Path, content: Any = None) -> None:
        self.id, self.kind, self.path, self.content = id(value), type(value), path, content

    def compare(self, value: Any, changes: Changes) -> None:
        if not self.matches(value):
            changes.found.append((self.path, value, self, True))

    def matches(self, value: Any) -> bool:
        return True

    def original(self) -> Any:
        """A copy of what it was, or ABSENT if none was kept."""
        return ABSENT


class Table(Node):
    """Containers that hold nothing but constants and each other."""

    __slots__ = ()

    def matches(self, value: Any) -> bool:
        try:
            return bool(value == self.content)
        except Exception:
            return False

    def original(self) -> Any:
        return copy.deepcopy(self.content)


class Array(Node):
    __slots__ = ()

    @staticmethod
    def print_of(array: Any) -> tuple[Any, ...]:
        is_small = array.nbytes <= _LARGEST_COPIED_ARRAY
        data = array.tobytes()
        return array.shape, array.dtype, data if is_small else zlib.crc32(data)

    def matches(self, value: Any) -> bool:
        return bool(value.nbytes <= plain.ATTRIBUTE_BYTES and self.print_of(value) == self.content)

    def original(self) -> Any:
        shape, dtype, data = self.content
        is_kept = isinstance(data, bytes)
        return np.frombuffer(data, dtype).reshape(shape).copy() if is_kept else ABSENT


class Generator(Node):
    """It is taken to have moved, since looking would cost as much as saving it."""

    __slots__ = ()

    def matches(self, value: Any) -> bool:
        return False


class Branch(Node):
    """An object, or a container with more than constants in it. Its content maps keys to constants
    and nodes."""

    __slots__ = ("excluded", "is_object")

    def __init__(self, value: Any, path: Path, is_object: bool) -> None:
        super().__init__(value, path, {})
        self.is_object = is_object
        self.excluded = excluded_names(value) if is_object else ()

    def members_of(self, value: Any) -> dict[Any, Any]:
        return value.__dict__ if self.is_object else members(value)

    def compare(self, value: Any, changes: Changes) -> None:
        before = self.content
        now = self.members_of(value)
        differing = []
        for key, item in list(now.items()):
            old = before.get(key, ABSENT)
            if old is item:
                continue
            if isinstance(old, Node) and old.id == id(item) and old.kind is type(item):
                changes.in_place.setdefault(old.id, old)
                old.compare(item, changes)
            elif key not in self.excluded:
                differing.append(((*self.path, key), item, old, False))
        if not before.keys() <= now.keys():
            gone = before.keys() - now.keys()
            differing += [((*self.path, key), ABSENT, before[key], False) for key in gone]
        if self.is_object:
            changes.found += differing
        elif differing or list(before) != list(now):
            changes.found.append((self.path, value, self, True))


class SpaceBranch(Branch):
    """Of a space, only its generator and its parts are followed. Bounds can be large."""

    __slots__ = ()
    KEYS = ("_np_random", "spaces")

    def members_of(self, value: Any) -> dict[Any, Any]:
        return {key: getattr(value, key) for key in self.KEYS if hasattr(value, key)}


def members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict) and not plain.is_layer(type(value)):
        return value
    if isinstance(value, (list, tuple, collections.deque)):
        return dict(enumerate(value))
    attributes: dict[str, Any] = value.__dict__
    return attributes


def find(root: Any, path: Path) -> Any:
    for key in path:
        root = members(root)[key]
    return root


def _keep_attributes_fast(attributes: dict[str, Any]) -> None:
    """Once an instance's dict has been asked for, Python 3.11 and 3.12 read its attributes the slow
    way for as long as the dict shares its keys with the class."""
    if sys.version_info[:2] in ((3, 11), (3, 12)):
        # popitem unshares them. The env's threads may be running, so no attribute is ever missing.
        attributes["_vecenv"] = None
        attributes.update([attributes.popitem()])
        del attributes["_vecenv"]


class Baseline:
    def __init__(self, env: Any) -> None:
        self.layers: list[Path] = []
        self.objects: list[Path] = []
        self.generators: list[Path] = []
        self._seen: dict[int, None] = {}
        self._left = plain.ATTRIBUTE_BYTES
        self._root = self._describe_attribute(env, (), 0)
        del self._seen

    def changes(self, env: Any) -> Changes:
        changes = Changes()
        changes.in_place[id(env)] = self._root
        self._root.compare(env, changes)
        return changes

    def _charge(self, size: int, depth: int) -> None:
        self._left -= size
        if self._left < 0 or depth > plain.DEEPEST:
            raise plain.TooLarge

    def _describe_attribute(self, value: Any, path: Path, depth: int) -> Any:
        """A data set, or anything that objects to being looked at, is left as a bare node."""
        lists = (self.layers, self.objects, self.generators)
        sizes, seen, left = [len(paths) for paths in lists], len(self._seen), self._left
        try:
            return self._describe(value, path, depth)
        except Exception:
            for paths, size in zip(lists, sizes):
                del paths[size:]
            while len(self._seen) > seen:
                self._seen.popitem()
            self._left = left - _NODE_BYTES
            return Node(value, path)

    def _copy_table(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind not in _TABLES:
            if plain.is_constant(value):
                return value
            raise plain.NotPlain
        self._charge(plain.ITEM_BYTES * len(value), depth)
        if kind is dict:
            pairs = value.items()
            return {
                self._copy_table(k, depth + 1): self._copy_table(v, depth + 1) for k, v in pairs
            }
        items = [self._copy_table(item, depth + 1) for item in value]
        if kind is collections.deque:
            return collections.deque(items, value.maxlen)
        is_shared = kind is tuple and all(new is old for new, old in zip(items, value))
        return value if is_shared else kind(items)

    def _describe(self, value: Any, path: Path, depth: int) -> Any:
        if plain.is_constant(value):
            return value
        if plain.is_own_array(value):
            self._charge(value.nbytes, depth)
            return Array(value, path, Array.print_of(value))
        if type(value) is bytearray:
            self._charge(len(value), depth)
            return Table(value, path, bytearray(value))
        if plain.is_own_generator(value):
            self.generators.append(path)
            return Generator(value, path)
        left = self._left
        try:
            table = self._copy_table(value, depth)
            # A tuple of constants is one itself, and other objects may be the very same tuple.
            return value if table is value else Table(value, path, table)
        except plain.NotPlain:
            self._left = left
        if id(value) in self._seen:
            return Node(value, path)
        if not plain.is_layer(type(value)) and isinstance(value, _CONTAINERS):
            return self._describe_container(value, path, depth)
        if plain.has_plain_attributes(type(value)):
            return self._describe_object(value, path, depth)
        return Node(value, path)

    def _describe_container(self, value: Any, path: Path, depth: int) -> Node:
        self._charge(_NODE_BYTES * len(value), depth)
        self._seen[id(value)] = None
        branch = Branch(value, path, is_object=False)
        for key, item in list(members(value).items()):
            # The key becomes part of a path, which must mean the same in a replacement.
            self._copy_table(key, depth)
            branch.content[key] = self._describe(item, (*path, key), depth + 1)
        return branch

    def _describe_object(self, value: Any, path: Path, depth: int) -> Node:
        is_layer, is_space = plain.is_layer(type(value)), isinstance(value, gymnasium.Space)
        branch = (SpaceBranch if is_space else Branch)(value, path, is_object=True)
        items = branch.members_of(value)
        self._seen[id(value)] = None
        if is_layer:
            self.layers.append(path)
        else:
            self._charge(_NODE_BYTES * len(items), depth)
        if not is_space:
            self.objects.append(path)
            _keep_attributes_fast(items)
        left = self._left
        for key, item in list(items.items()):
            if key in branch.excluded:
                continue
            if type(item) in plain.SCALARS:
                branch.content[key] = item
            elif is_layer:
                self._left = plain.ATTRIBUTE_BYTES
                branch.content[key] = self._describe_attribute(item, (*path, key), 0)
                self._left = left
            else:
                branch.content[key] = self._describe_attribute(item, (*path, key), depth + 1)
        return branch


def generators_in(env: Any) -> Iterator[Any]:
    return (find(env, path) for path in Baseline(env).generators)


def fill(target: Any, content: Any) -> None:
    """Changes an object in place, so that all who refer to it see the change."""
    if isinstance(target, np.ndarray):
        target[...] = content
    elif isinstance(target, random.Random):
        target.setstate(content)
    elif isinstance(target, np.random.RandomState):
        target.set_state(content)
    elif isinstance(target, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(target, "bit_generator", target)
        bits.state, spawned = content
        if spawned:
            bits._seed_seq.spawn(max(0, spawned - bits._seed_seq.n_children_spawned))
    elif isinstance(target, tuple):
        for part, new in zip(target, content):
            if part is not new and not plain.is_constant(part):
                fill(part, new)
    else:
        target.clear()
        if isinstance(target, dict):
            for key, item in content.items():
                target[key] = item
        else:
            (target.update if isinstance(target, set) else target.extend)(content)


def content_of(value: Any) -> Any:
    """What `fill` takes."""
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(value, "bit_generator", value)
        return bits.state, getattr(bits._seed_seq, "n_children_spawned", 0)
    if isinstance(value, np.ndarray):
        return value.view()
    if isinstance(value, bytearray):
        return bytes(value)
    return dict(value) if isinstance(value, dict) else list(value)
