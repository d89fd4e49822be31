"""The factory's objects and their first contents, as one restore needs them.

An object that the env has dropped is built again from its node, and takes the node over, so that
later checkpoints know it as the factory's.
"""

from __future__ import annotations

import collections
import types
from typing import Any, Callable

import numpy as np

from vecenv._worker.checkpoint import data_form, plain_data
from vecenv._worker.checkpoint.adapters import has_hooks
from vecenv._worker.checkpoint.attributes import attributes_of
from vecenv._worker.checkpoint.baseline import Baseline
from vecenv._worker.checkpoint.contents import copy_of_table, fill
from vecenv._worker.checkpoint.nodes import (
    ABSENT,
    Array,
    Branch,
    Changes,
    Container,
    Generator,
    Node,
    Object,
    Path,
    Table,
)

_LEAVES = (Table, Array, Generator)


class Lost(Exception):
    """The env has changed or dropped something of its factory's that cannot be put back."""


def _empty_container(kind: Any, option: Any) -> Any:
    if kind is collections.deque:
        return kind((), option)
    return kind(option) if kind is collections.defaultdict else kind()


def _empty_array(form: tuple[Any, ...]) -> Any:
    shape, dtype, strides = form[:3]
    return np.empty(shape, dtype, order="F" if strides[:1] < strides[-1:] else "C")


class Originals:
    # Whether the checkpoint replaces all that is in the object at a path.
    will_be_filled: Callable[[Path], bool] = staticmethod(lambda path: False)

    def __init__(self, env: Any, baseline: Baseline) -> None:
        self._env, self._baseline = env, baseline
        self._objects: dict[Node, Any] = {}
        self._contents: dict[Node, Any] = {}

    def hold(self) -> None:
        """Call it before code runs that may change the env. It keeps what has no spare."""
        changes = self._baseline.changes(self._env, self._objects.items())
        changed = {old for _, _, old, is_in_place in changes.found if is_in_place}
        for node, value in changes.known.values():
            # What is not plain may be a resource, which must be freed if it is replaced.
            if type(node) is not Node or not node.reference:
                self._objects[node] = value
            if type(node) in (Table, Array) and node.spare is None and node not in changed:
                self._contents[node] = copy_of_table(value) if type(node) is Table else value.copy()

    def find(self) -> Changes:
        """Finds the objects that the env still has, and returns how it has changed."""
        changes = self._baseline.changes(self._env, self._objects.items())
        self._objects = dict(changes.known.values())
        if len(self._objects) < len(self._baseline.nodes):
            for node in self._baseline.nodes.values():
                if node not in self._objects:
                    # An object that is built for another node may get this one's address.
                    node.id = 0
        return changes

    def found(self, node: Node | None) -> Any:
        """The object, or ABSENT. It builds nothing."""
        return self._objects.get(node, ABSENT) if node else ABSENT

    def object_of(self, part: Any) -> Any:
        """Takes a node, or a constant, which stands for itself."""
        if not isinstance(part, Node):
            return part
        if part not in self._objects:
            self._rebuild(part)
        return self._objects[part]

    def content_of(self, node: Node) -> Any:
        """What `fill` takes to give the object its first content. The env cannot change it."""
        if type(node) is Container:
            items = list(map(self.object_of, node.content.values()))
            return dict(zip(node.content, items)) if issubclass(node.kind, dict) else items
        if not self._has_content(node):
            raise Lost
        spare = self._contents.get(node, node.spare)
        if type(node) is Table:
            return copy_of_table(spare)
        if type(spare) is bytes:
            shape, dtype = node.content[0][:2]
            numbers = np.frombuffer(spare, dtype)
            return numbers.reshape(() if len(numbers) == 1 else shape)
        return spare

    def _has_content(self, node: Node) -> bool:
        return type(node) in _LEAVES and (node.spare is not None or node in self._contents)

    def _can_rebuild(self, node: Node) -> bool:
        if type(node) is Container:
            return issubclass(node.kind, tuple) or node.kind in data_form.MUTABLE.values()
        if type(node) is Object:
            has_more = has_hooks(node.kind) or hasattr(node.kind, "vecenv_exclude")
            return plain_data.is_only_attributes(node.kind) and not has_more
        if type(node) not in _LEAVES or (isinstance(node, Array) and node.shares_memory):
            return False
        return self._has_content(node) or self.will_be_filled(node.path)

    def _rebuild(self, start: Node) -> None:
        dropped, seen = [start], {start}
        for node in dropped:
            if not self._can_rebuild(node):
                raise Lost
            for part in node.content.values() if isinstance(node, Branch) else ():
                if isinstance(part, Node) and part not in self._objects and part not in seen:
                    seen.add(part)
                    dropped.append(part)
        # All are made before any is filled, since they may refer to each other.
        for node in dropped:
            self._make(node)
        for node in dropped:
            made = self._objects[node]
            if type(node) is Object:
                values = map(self.object_of, node.content.values())
                attributes_of(made).update(zip(node.content, values))
            elif (type(node) is Container and not isinstance(made, tuple)) or (
                type(node) in (Array, Generator) and self._has_content(node)
            ):
                fill(made, self.content_of(node))
            if type(node) is Array:
                made.flags.writeable = node.content[0][4]
            node.adopt(made)

    def _make(self, node: Any) -> Any:
        if not isinstance(node, Node) or node in self._objects:
            return self.object_of(node)
        kind: Any = node.kind
        if type(node) is Table:
            has_content = self._has_content(node)
            made = self.content_of(node) if has_content else _empty_container(kind, node.content[3])
        elif type(node) is Array:
            made = _empty_array(node.content[0])
        elif type(node) is Generator:
            made = node.content if type(node.content) is kind else kind(node.content)
        elif type(node) is Object:
            made = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        elif issubclass(kind, tuple):
            made = tuple.__new__(kind, map(self._make, node.content.values()))
        else:
            made = _empty_container(kind, node.spare)
        self._objects[node] = made
        return made
