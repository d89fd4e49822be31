"""Takes nested values apart into the leaves that C stores, and puts them together again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vecenv._common.bridge import DTYPES
from vecenv._common.spaces import Description

Path = tuple[Any, ...]

_LEAF = "leaf"
_OBJECT = "object"


class Leaf(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def name_of(subject: str, path: Path) -> str:
    return subject + "".join(f"[{key!r}]" for key in path)


class Layout:
    """The leaves and objects of a space, in the order that C has them."""

    def __init__(self, description: Description) -> None:
        self.leaves: list[Leaf] = []
        self.object_paths: list[Path] = []
        self._tree = self._read(description, ())
        self.is_one_leaf = self._tree is _LEAF

    def _read(self, node: Description, path: Path) -> Any:
        parts = node.get("spaces")
        if isinstance(parts, dict):
            return {key: self._read(part, (*path, key)) for key, part in parts.items()}
        if parts is not None:
            return tuple(self._read(part, (*path, index)) for index, part in enumerate(parts))
        if "dtype" in node:
            self.leaves.append(Leaf(path, DTYPES[node["dtype"]], tuple(node["shape"])))
            return _LEAF
        self.object_paths.append(path)
        return _OBJECT

    def split(self, value: Any, subject: str) -> tuple[list[Any], list[Any]]:
        """Returns the leaves and the objects. `subject` names the value in an error."""
        found: dict[str, list[Any]] = {_LEAF: [], _OBJECT: []}
        _split(self._tree, value, found, subject, ())
        return found[_LEAF], found[_OBJECT]

    def join(self, leaves: Any, objects: Any = ()) -> Any:
        return _join(self._tree, {_LEAF: iter(leaves), _OBJECT: iter(objects)})


def _split(node: Any, value: Any, found: dict[str, list[Any]], subject: str, path: Path) -> None:
    if type(node) is str:
        found[node].append(value)
        return
    is_tuple = type(node) is tuple
    if is_tuple and hasattr(value, "__len__") and len(value) != len(node):
        raise ValueError(
            f"{name_of(subject, path)} has {len(value)} parts, but its space has {len(node)}"
        )
    for key, child in enumerate(node) if is_tuple else node.items():
        try:
            part = value[key]
        except (KeyError, IndexError, TypeError) as error:
            raise type(error)(
                f"{name_of(subject, path)}, of type {type(value).__name__}, has no [{key!r}] "
                "as its space says"
            ) from None
        _split(child, part, found, subject, (*path, key))


def _join(node: Any, parts: dict[str, Iterator[Any]]) -> Any:
    if type(node) is str:
        return next(parts[node])
    if type(node) is tuple:
        return tuple([_join(child, parts) for child in node])
    return {key: _join(child, parts) for key, child in node.items()}
