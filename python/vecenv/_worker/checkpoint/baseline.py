"""An env as its factory left it, and how it has changed since.

A replacement's factory makes the same env again, but with a pid, a port or a folder of its own.
So only what has changed is carried over, and the factory's objects are named by the paths that led
to them then. A baseline holds digests, ids and weak references, never the env's own objects, which
must be freed when the env drops them.
"""

from __future__ import annotations

import collections
import enum
import operator
import sys
import weakref
import zlib
from typing import Any, NamedTuple

import gymnasium

from vecenv._worker.checkpoint import plain_data
from vecenv._worker.checkpoint.adapters import excluded_names
from vecenv._worker.checkpoint.fingerprint import fingerprint
from vecenv._worker.checkpoint.plain_data import NotPlain, TooLarge

Path = tuple[Any, ...]
# The factory's objects, by id, each with its node.
Known = dict[int, tuple["Node", Any]]

# How much of one env is examined, counting what is then left out for its size.
_WORK_BYTES = 64 << 20
_NODE_BYTES = 200
_MAX_DEPTH = 16
# In a smaller table, each inner container gets its own node, so that references to it survive.
_MIN_NESTED_TABLE_ITEMS = 256
_CONTAINERS = (dict, list, tuple, collections.deque)
_TABLES = frozenset({dict, bytearray, *plain_data.SEQUENCES})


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
    """One of the factory's objects. This base class is for those that are opaque."""

    __slots__ = ("content", "id", "kind", "path", "reference")

    def __init__(self, value: Any, path: Path, content: Any = None) -> None:
        self.id, self.kind, self.path, self.content = id(value), type(value), path, content
        self.reference: Any = None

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


class _Summary(NamedTuple):
    length: int
    digest: bytes
    size: int
    maxlen: int | None
    # The items of a small, flat table. Comparing their identities is quicker than a digest.
    items: tuple[Any, ...] | None


def _items_of(table: Any) -> tuple[Any, ...]:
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
        if items is not None and all(map(operator.is_, _items_of(value), items)):
            return True
        return bool(fingerprint(value, size)[0] == digest)


class Array(Node):
    """An array. The node holds no weak reference, since NumPy would then refuse to resize it."""

    __slots__ = ()

    @staticmethod
    def form_of(array: Any) -> tuple[Any, ...]:
        return array.shape, array.dtype, array.strides, id(array.base), array.flags.writeable

    def could_be(self, value: Any) -> bool:
        return bool(self.form_of(value) == self.content[0])

    def matches(self, value: Any) -> bool:
        return bool(not value.flags.writeable or zlib.crc32(value.tobytes()) == self.content[1])


class Generator(Node):
    """A random generator. It always counts as changed: comparing costs as much as saving."""

    __slots__ = ()

    @staticmethod
    def origin_of(generator: Any) -> Any:
        bits = getattr(generator, "bit_generator", generator)
        return type(bits), str(getattr(getattr(bits, "_seed_seq", None), "entropy", None))

    def could_be(self, value: Any) -> bool:
        return bool(self.origin_of(value) == self.content)

    def matches(self, value: Any) -> bool:
        return False


class Branch(Node):
    """A node with children: its content maps keys to constants and nodes."""

    __slots__ = ()


class Container(Branch):
    """A container with more than constants in it."""

    __slots__ = ()

    def could_be(self, value: Any) -> bool:
        if not isinstance(value, tuple):
            return True
        return len(value) == len(self.content) and all(
            old.is_same(item) if isinstance(old, Node) else old is item
            for old, item in zip(self.content.values(), value)
        )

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
        attributes: dict[str, Any] = value.__dict__
        return attributes

    def compare(self, value: Any, changes: Changes) -> None:
        before, now = self.content, self.attributes_of(value).copy()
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


def _is_immutable(value: Any) -> bool:
    return (
        all(map(_is_immutable, value))
        if isinstance(value, tuple)
        else plain_data.is_constant(value)
    )


def _is_small_and_nested(table: Any) -> bool:
    items, containers = 0, [table]
    for container in containers:
        items += len(container)
        if items >= _MIN_NESTED_TABLE_ITEMS:
            return False
        parts = container.values() if type(container) is dict else container
        containers += [own for own in parts if type(own) in _TABLES or isinstance(own, tuple)]
    return isinstance(table, _CONTAINERS) and not all(map(_is_immutable, containers[1:]))


def _keep_attributes_fast(attributes: dict[str, Any]) -> None:
    """Once an instance's dict has been asked for, Python 3.11 and 3.12 read its attributes the slow
    way for as long as the dict shares its keys with the class."""
    if sys.version_info[:2] in ((3, 11), (3, 12)):
        # popitem unshares them. The env's threads may be running, so no attribute is ever missing.
        attributes["_vecenv"] = None
        attributes.update([attributes.popitem()])
        del attributes["_vecenv"]


class _Budget:
    """The bytes left for everything that one attribute of a layer leads to."""

    def __init__(self) -> None:
        self.left = plain_data.ATTRIBUTE_BYTES


class Baseline:
    """Objects are described breadth first, so that what is near the env is never crowded out."""

    def __init__(self, env: Any) -> None:
        self.layers: dict[Path, Object] = {}  # envs and wrappers
        self._seen: dict[int, Node] = {}
        self._budget = _Budget()
        self._work_left = _WORK_BYTES
        # Objects whose attributes are yet to be described. A layer has no budget of its own.
        self._pending: list[tuple[Object, dict[str, Any], _Budget | None]] = []
        self._root = self._describe_attribute(env, ())
        queue: collections.deque[Any] = collections.deque()
        while self._pending or queue:
            for entry in self._pending:
                (queue.append if entry[2] else queue.appendleft)(entry)
            self._pending.clear()
            self._describe_attributes(*queue.popleft())
        self._weakly_held = [node for node in self._seen.values() if node.reference]
        del self._seen

    def changes(self, env: Any) -> Changes:
        changes = Changes()
        changes.add_known(self._root, env)
        changes.visit_all()
        for node in self._weakly_held:
            if node.id not in changes.known and (value := node.reference()) is not None:
                changes.add_known(node, value)
        changes.visit_all()
        return changes

    def _charge(self, size: int, depth: int) -> None:
        if size > min(self._budget.left, self._work_left) or depth > _MAX_DEPTH:
            raise TooLarge
        self._budget.left -= size
        self._work_left -= size

    def _describe_attributes(
        self, node: Object, attributes: dict[str, Any], budget: _Budget | None
    ) -> None:
        # The wrapped env comes first, so that its path is the plain one.
        for key, item in sorted(attributes.items(), key=lambda pair: pair[0] != "env"):
            if key in node.excluded:
                continue
            if type(item) in plain_data.SCALARS:
                node.content[key] = item
            else:
                self._budget = budget or _Budget()
                node.content[key] = self._describe_attribute(item, (*node.path, key))

    def _describe_attribute(self, value: Any, path: Path) -> Any:
        """A value that is too large, or that raises when it is read, becomes an opaque node."""
        layers, seen, pending = len(self.layers), len(self._seen), len(self._pending)
        left = self._budget.left
        try:
            return self._describe(value, path, 0)
        except Exception:
            del self._pending[pending:]
            while len(self.layers) > layers:
                self.layers.popitem()
            while len(self._seen) > seen:
                self._seen.popitem()
            self._budget.left = left
            return self._remember(Node(value, path), value)

    def _remember(self, node: Node, value: Any) -> Any:
        is_object = isinstance(node, Object) or type(node) is Node
        if is_object and node.kind.__weakrefoffset__ and not hasattr(node.kind, "resize"):
            node.reference = weakref.ref(value)
        self._seen[node.id] = node
        return node

    def _describe_table(self, value: Any, path: Path, depth: int) -> Any:
        if type(value) not in _TABLES and not isinstance(value, tuple):
            return ABSENT
        limit = min(self._budget.left, self._work_left)
        if len(value) * (1 if type(value) is bytearray else plain_data.ITEM_BYTES) > limit:
            raise TooLarge
        digest, size = fingerprint(value, limit)
        if not digest:
            self._work_left -= size
            return ABSENT
        # A tuple of constants is one itself, and other objects may be the very same tuple.
        if _is_immutable(value):
            return value
        if _is_small_and_nested(value):
            return ABSENT
        self._charge(size, depth)
        is_flat = size < 1024 and all(map(_is_immutable, _items_of(value)))
        items = _items_of(value) if is_flat else None
        content = _Summary(len(value), digest, size, getattr(value, "maxlen", None), items)
        return self._remember(Table(value, path, content), value)

    def _describe(self, value: Any, path: Path, depth: int) -> Any:
        if plain_data.is_constant(value) or plain_data.is_jax_array(value):
            return value
        if id(value) in self._seen:
            return self._seen[id(value)]
        if not path or issubclass(type(value), gymnasium.Env) or self._is_wrapped(value, path):
            self.layers[path] = self._describe_object(value, path, depth, is_layer=True)
            return self.layers[path]
        node: Node
        if plain_data.is_own_array(value):
            self._charge(value.nbytes, depth)
            node = Array(value, path, (Array.form_of(value), zlib.crc32(value.tobytes())))
        elif plain_data.is_own_generator(value):
            node = Generator(value, path, Generator.origin_of(value))
        elif (table := self._describe_table(value, path, depth)) is not ABSENT:
            return table
        elif issubclass(type(value), _CONTAINERS):
            return self._describe_container(value, path, depth)
        elif plain_data.has_plain_attributes(type(value)):
            return self._describe_object(value, path, depth, is_layer=False)
        else:
            node = Node(value, path)
        return self._remember(node, value)

    def _is_wrapped(self, value: Any, path: Path) -> bool:
        """For envs that do not derive from Gymnasium's class."""
        return path[-1] == "env" and path[:-1] in self.layers and hasattr(type(value), "step")

    def _describe_container(self, value: Any, path: Path, depth: int) -> Any:
        self._charge(_NODE_BYTES * len(value), depth)
        node = self._remember(Container(value, path, {}), value)
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            # The key becomes part of a path, which must mean the same in a replacement.
            if type(key) not in (int, str) and not fingerprint(key)[0]:
                raise NotPlain
            node.content[key] = self._describe(item, (*path, key), depth + 1)
        return node

    def _describe_object(self, value: Any, path: Path, depth: int, is_layer: bool) -> Any:
        is_space = issubclass(type(value), gymnasium.Space)
        node = self._remember((Space if is_space else Object)(value, path), value)
        attributes = node.attributes_of(value)
        if not is_layer:
            # Each attribute's path is as long as the chain of objects that led here.
            self._charge((_NODE_BYTES + 8 * len(path)) * len(attributes), depth)
        if not is_space:
            _keep_attributes_fast(attributes)
        self._pending.append((node, dict(attributes), None if is_layer else self._budget))
        return node
