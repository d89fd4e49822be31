"""An env as its factory left it, and how it has changed since.

A replacement's factory makes the same env again, but with a pid, a port or a folder of its own.
So only what has changed is carried over, and the factory's objects are named by the paths that led
to them then. Small values also get a spare copy, for a restore into an env that has changed them.
"""

from __future__ import annotations

import collections
import sys
import types
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import gymnasium

from vecenv._worker.checkpoint import plain_data
from vecenv._worker.checkpoint.attributes import WRAPPED_NAMES, dict_of
from vecenv._worker.checkpoint.contents import content_of, copy_of_table
from vecenv._worker.checkpoint.fingerprint import fingerprint
from vecenv._worker.checkpoint.generators import source_of
from vecenv._worker.checkpoint.nodes import (
    ABSENT,
    Array,
    Changes,
    Container,
    Function,
    Generator,
    Node,
    Object,
    Path,
    Space,
    Summary,
    Table,
    bound_values,
    items_of,
    option_of,
)
from vecenv._worker.checkpoint.plain_data import NotPlain, TooLarge
from vecenv._worker.checkpoint.shared_work import once

# How much of one env is examined, counting what is then left out for its size.
_WORK_BYTES = 64 << 20
_NODE_BYTES = 200
_MAX_DEPTH = 16
# The largest spare copy, and all of one env's together.
_SPARE_BYTES = 16 << 10
_ENV_SPARE_BYTES = 128 << 10
_GENERATOR_BYTES = 2500  # the largest state, a Mersenne Twister's
# In a smaller table, each inner container gets its own node, so that references to it survive.
_MIN_NESTED_TABLE_ITEMS = 256
_CONTAINERS = (dict, list, tuple, collections.deque)
_TABLES = frozenset({dict, bytearray, *plain_data.SEQUENCES})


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


def _summary_of(array: Any) -> tuple[int, bytes | None]:
    """Its checksum, and the one item that it repeats, if any. Most large arrays start as zeros."""
    data = array.tobytes()
    is_uniform = data.startswith(memoryview(data)[array.itemsize :])
    return zlib.crc32(data), data[: array.itemsize] if is_uniform else None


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
        self._spare_left = _ENV_SPARE_BYTES
        self._arrays: list[tuple[Array, int]] = []  # each with the id of what owns its memory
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
        self.nodes = {node.path: node for node in self._seen.values()}
        users = collections.Counter(owner for _, owner in self._arrays)
        for array, owner in self._arrays:
            array.shares_memory = users[owner] > 1
        del self._seen, self._arrays

    def changes(self, env: Any, held: Iterable[tuple[Node, Any]] = ()) -> Changes:
        """`held` are objects of the factory's to look into even if the env has dropped them."""
        changes = Changes()
        changes.add_known(self._root, env)
        for node, value in held:
            if node.is_same(value):
                changes.add_known(node, value)
        changes.visit_all()
        for node in self._weakly_held:
            if node.id not in changes.known and (value := node.reference()) is not None:
                changes.add_known(node, value)
        changes.visit_all()
        return changes

    def stack(self) -> list[Object]:
        """The outermost layer, the one that it wraps, and so on."""
        stack = [self.layers[()]]
        for layer in stack:
            paths = [(*layer.path, name) for name in WRAPPED_NAMES]
            stack += [self.layers[path] for path in paths if path in self.layers][:1]
        return stack

    def _charge(self, size: int, depth: int) -> None:
        if size > min(self._budget.left, self._work_left) or depth > _MAX_DEPTH:
            raise TooLarge
        self._budget.left -= size
        self._work_left -= size

    def _has_room_for_spare(self, size: int) -> bool:
        has_room = size <= min(_SPARE_BYTES, self._spare_left)
        self._spare_left -= size * has_room
        return has_room

    def _describe_attributes(
        self, node: Object, attributes: dict[str, Any], budget: _Budget | None
    ) -> None:
        # The wrapped env comes first, so that its path is the plain one.
        for key, item in sorted(attributes.items(), key=lambda pair: pair[0] not in WRAPPED_NAMES):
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
        is_object = isinstance(node, Object) or type(node) in (Node, Function)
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
        digest, size = once(fingerprint, value, limit)
        if not digest:
            self._work_left -= size
            return ABSENT
        # A tuple of constants is one itself, and other objects may be the very same tuple.
        if once(_is_immutable, value):
            return value
        if _is_small_and_nested(value):
            return ABSENT
        self._charge(size, depth)
        is_flat = size < 1024 and all(map(_is_immutable, items_of(value)))
        items = items_of(value) if is_flat else None
        content = Summary(len(value), digest, size, getattr(value, "maxlen", None), items)
        node = Table(value, path, content)
        if not value or self._has_room_for_spare(size):
            node.spare = copy_of_table(value)
        return self._remember(node, value)

    def _describe_array(self, value: Any, path: Path, depth: int) -> Array:
        self._charge(value.nbytes, depth)
        checksum, only_item = once(_summary_of, value)
        node = Array(value, path, (Array.form_of(value), checksum))
        node.spare = only_item
        if only_item is None and self._has_room_for_spare(value.nbytes):
            node.spare = value.tobytes()
        self._arrays.append((node, id(value if value.base is None else value.base)))
        return node

    def _describe_function(self, value: Any, path: Path) -> Node:
        def is_stateless(own: Any) -> bool:
            node = self._seen.get(id(own))
            is_layer = node is not None and node.path in self.layers
            return is_layer or type(own) is types.ModuleType or _is_immutable(own)

        kept = bound_values(value)
        return Function(value, path, kept) if all(map(is_stateless, kept)) else Node(value, path)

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
            node = self._describe_array(value, path, depth)
        elif plain_data.is_own_generator(value):
            node = Generator(value, path, source_of(value))
            if self._has_room_for_spare(_GENERATOR_BYTES):
                node.spare = content_of(value)
        elif type(value) is types.FunctionType:
            node = self._describe_function(value, path)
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
        is_in_wrapper = path[-1] in WRAPPED_NAMES and path[:-1] in self.layers
        return is_in_wrapper and hasattr(type(value), "step")

    def _describe_container(self, value: Any, path: Path, depth: int) -> Any:
        self._charge(_NODE_BYTES * len(value), depth)
        node = self._remember(Container(value, path, {}), value)
        node.spare = option_of(value)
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
        if is_space:
            # So that it stays alive: its node knows too little to build it again.
            node.spare = value
        else:
            _keep_attributes_fast(dict_of(value))
        self._pending.append((node, attributes, None if is_layer else self._budget))
        return node
