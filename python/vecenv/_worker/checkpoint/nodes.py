"""The nodes that describe a factory's objects, each of which can tell how its object has changed.

A node holds digests, ids and weak references, since the env's objects must be freed when the env
drops them. Spaces and generators are the exception: they own nothing, and do not grow.
"""

from __future__ import annotations

import collections
import enum
import operator
import weakref
import zlib
from typing import Any, NamedTuple

from vecenv._worker.checkpoint.adapters import excluded_names
from vecenv._worker.checkpoint.attributes import attributes_of
from vecenv._worker.checkpoint.fingerprint import fingerprint
from vecenv._worker.checkpoint.generators import source_of
from vecenv._worker.checkpoint.shared_work import LARGE_BYTES, once

Path = tuple[Any, ...]
# The factory's objects, by id, each with its node.
Known = dict[int, tuple["Node", Any]]


class Absent(enum.Enum):
    ABSENT = None


ABSENT = Absent.ABSENT


class Changes:
    def __init__(self) -> None:
        # The path, the value there now, what was there, and whether it is still the same object.
        self.found: list[tuple[Path, Any, Any, bool]] = []
        self.known: Known = {}
        self.unreadable: list[Path] = []
        self.unvisited: list[tuple[Node, Any]] = []

    def add_known(self, node: Node, value: Any) -> None:
        if node.id not in self.known:
            self.known[node.id] = node, value
            self.unvisited.append((node, value))

    def visit_all(self) -> None:
        # `compare` appends to the list during the loop.
        for node, value in self.unvisited:
            try:
                node.compare(value, self)
            except Exception:
                # It raises when it is read, so it is not plain data after all.
                self.unreadable.append(node.path)
        self.unvisited.clear()


class Node:
    """One of the factory's objects. This base class is for those that are opaque.

    `spare` is what originals.py needs, beside the content, to put the object back."""

    __slots__ = ("content", "id", "kind", "path", "reference", "spare")

    def __init__(self, value: Any, path: Path, content: Any = None) -> None:
        self.id, self.kind, self.path, self.content = id(value), type(value), path, content
        self.reference: Any = None
        self.spare: Any = None

    def adopt(self, value: Any) -> None:
        """From now on, `value` counts as the factory's object."""
        self.id = id(value)
        if self.reference:
            self.reference = weakref.ref(value)

    def is_same(self, value: Any) -> bool:
        """Whether `value` is the object that the node was made for. A new object often reuses a
        freed one's id, so without a weak reference it must at least be possible to fill one from
        the other."""
        if self.reference:
            return value is not None and self.reference() is value
        return self.id == id(value) and self.kind is type(value) and self.could_be(value)

    def could_be(self, value: Any) -> bool:
        return True

    def compare(self, value: Any, changes: Changes) -> None:
        if not self.matches(value):
            changes.found.append((self.path, value, self, True))

    def matches(self, value: Any) -> bool:
        return True


def bound_values(function: Any) -> tuple[Any, ...]:
    """What a function keeps between calls."""
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return *cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()


class Function(Node):
    """A function whose content, the values that it keeps, holds no state unless one is rebound."""

    __slots__ = ()

    def matches(self, value: Any) -> bool:
        return not self.content or all(map(operator.is_, bound_values(value), self.content))


class Summary(NamedTuple):
    length: int
    digest: bytes
    size: int
    maxlen: int | None
    # The items of a small, flat table. Comparing their identities is quicker than a digest.
    items: tuple[Any, ...] | None


def items_of(table: Any) -> tuple[Any, ...]:
    return (*table, *table.values()) if type(table) is dict else tuple(table)


class Table(Node):
    """Containers that hold nothing but constants and each other. Its content is a summary."""

    __slots__ = ()

    def could_be(self, value: Any) -> bool:
        if self.kind is collections.deque:
            return bool(value.maxlen == self.content.maxlen)
        return not issubclass(self.kind, (tuple, frozenset)) or self.matches(value)

    def matches(self, value: Any) -> bool:
        length, digest, size, _, items = self.content
        if len(value) != length:
            return False
        if items is not None and all(map(operator.is_, items_of(value), items)):
            return True
        now = once(fingerprint, value, size) if size > LARGE_BYTES else fingerprint(value, size)
        return bool(now[0] == digest)


def _checksum(array: Any) -> int:
    return zlib.crc32(array.tobytes())


class Array(Node):
    """An array. The node holds no weak reference, since NumPy would then refuse to resize it."""

    __slots__ = ("shares_memory",)
    shares_memory: bool  # with another of the factory's arrays

    @staticmethod
    def form_of(array: Any) -> tuple[Any, ...]:
        return array.shape, array.dtype, array.strides, id(array.base), array.flags.writeable

    def adopt(self, value: Any) -> None:
        super().adopt(value)
        self.content = self.form_of(value), self.content[1]

    def could_be(self, value: Any) -> bool:
        return bool(self.form_of(value) == self.content[0])

    def matches(self, value: Any) -> bool:
        if not value.flags.writeable:
            return True
        now = once(_checksum, value) if value.nbytes > LARGE_BYTES else _checksum(value)
        return bool(now == self.content[1])


class Generator(Node):
    """A random generator, whose content is its `source_of`. It always counts as changed: comparing
    costs as much as saving."""

    __slots__ = ()

    def could_be(self, value: Any) -> bool:
        return source_of(value) is self.content

    def matches(self, value: Any) -> bool:
        return False


class Branch(Node):
    """A node with children: its content maps keys to constants and nodes."""

    __slots__ = ()


def _is_still(old: Any, item: Any) -> bool:
    return old.is_same(item) if isinstance(old, Node) else old is item


def option_of(container: Any) -> Any:
    """What a deque or a defaultdict was made with."""
    if isinstance(container, collections.deque):
        return container.maxlen
    return container.default_factory if isinstance(container, collections.defaultdict) else None


class Container(Branch):
    """A container with more than constants in it. Its spare is its `option_of`."""

    __slots__ = ()

    def could_be(self, value: Any) -> bool:
        if not isinstance(value, tuple):
            return bool(option_of(value) == self.spare)
        return len(value) == len(self.content) and all(map(_is_still, self.content.values(), value))

    def compare(self, value: Any, changes: Changes) -> None:
        before = self.content
        is_same = len(value) == len(before)
        # The work is bounded by what the factory put in it, however much it has grown.
        if isinstance(value, dict):
            is_same = is_same and all(map(operator.is_, value, before))
            items: Any = [value.get(key, ABSENT) for key in before]
        else:
            items = value
        for old, item in zip(before.values(), items):
            if isinstance(old, Node) and old.is_same(item):
                changes.add_known(old, item)
            elif old is not item:
                is_same = False
        if not is_same:
            changes.found.append((self.path, value, self, True))


class Object(Branch):
    __slots__ = ("excluded",)

    def __init__(self, value: Any, path: Path) -> None:
        super().__init__(value, path, {})
        self.excluded = excluded_names(value)

    def attributes_of(self, value: Any) -> dict[str, Any]:
        """A copy, since the env's threads may be running."""
        return attributes_of(value).copy()

    def could_be(self, value: Any) -> bool:
        """One that is hashed by value may be a key, which filling it would misplace."""
        kind: Any = self.kind
        if kind.__hash__ in (None, object.__hash__):
            return True
        now = self.attributes_of(value)
        return all(_is_still(old, now.get(key, ABSENT)) for key, old in self.content.items())

    def compare(self, value: Any, changes: Changes) -> None:
        before, now = self.content, self.attributes_of(value)
        for key, item in now.items():
            if (old := before.get(key, ABSENT)) is item:
                continue
            if isinstance(old, Node) and old.is_same(item):
                changes.add_known(old, item)
            elif key not in self.excluded:
                changes.found.append(((*self.path, key), item, old, False))
        if not before.keys() <= now.keys():
            gone = before.keys() - now.keys()
            changes.found += [((*self.path, key), ABSENT, before[key], False) for key in gone]


class Space(Object):
    """A Gymnasium space. Only its generator and subspaces are followed: bounds can be large."""

    __slots__ = ()

    def attributes_of(self, value: Any) -> dict[str, Any]:
        own = value.__dict__
        return {key: own[key] for key in ("_np_random", "spaces") if key in own}


def is_empty(value: Any) -> bool:
    """Takes a value, or the node for one."""
    if type(value) is Table:
        return not value.content.length
    return value is None or value is ABSENT or (isinstance(value, (dict, list)) and not value)
