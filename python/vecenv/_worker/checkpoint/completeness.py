"""Whether checkpoints are known to hold all of an env's state, and names for what they lack."""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecenv._common.api_adapters import ApiAdapter
from vecenv._worker.checkpoint import atari, builtin_envs, plain_data
from vecenv._worker.checkpoint.adapters import Adapter, Unsupported, allows_mid_episode, has_hooks
from vecenv._worker.checkpoint.attributes import (
    attributes_of,
    has_fields_in_c,
    slots_of,
    wrapped_in,
)
from vecenv._worker.checkpoint.baseline import Baseline
from vecenv._worker.checkpoint.data_form import VERSION
from vecenv._worker.checkpoint.fingerprint import fingerprint
from vecenv._worker.checkpoint.nodes import (
    Array,
    Branch,
    Container,
    Function,
    Known,
    Node,
    Object,
    Path,
    Table,
    bound_values,
)
from vecenv._worker.checkpoint.shared_work import LARGE_BYTES, once

_MAX_NAMES = 20
_STATELESS = (EnvSpec, types.ModuleType, np.ufunc)
# They may differ between two envs that behave alike. The last is AtariPreprocessing's, which
# starts as uninitialised memory.
_INCIDENTAL = ("_np_random_seed", "fullpath", "obs_buffer")
# Gymnasium's. It draws the model and the data that it was given.
_RENDERER = "MujocoRenderer"


def _is_transparent(kind: type) -> bool:
    return issubclass(kind, ApiAdapter) and kind.is_transparent


def _is_opaque(node: Node) -> bool:
    """Whether it may hold state where the baseline does not look."""
    if node.kind is types.FunctionType:
        return type(node) is not Function or bool(node.content)
    if node.kind in (types.MethodType, types.BuiltinMethodType):
        owner = getattr(node.reference(), "__self__", None)
        return not isinstance(owner, (type(None), type, types.ModuleType, gymnasium.Env))
    if node.kind in _STATELESS or has_hooks(node.kind) or atari.is_emulator(node.kind):
        return False
    if node.kind.__name__ == _RENDERER:
        return False
    return type(node) is Node or (type(node) is Object and has_fields_in_c(node.kind))


def _digest_of(root: Any) -> bytes:
    """The same in every process, though a set of strings is ordered differently in each. It is
    empty for a large value, such as a data set in a closure, which is never copied or walked."""
    left = plain_data.ATTRIBUTE_BYTES

    def in_one_order(value: Any) -> Any:
        nonlocal left
        is_array = plain_data.is_own_array(value) or plain_data.is_jax_array(value)
        left -= value.nbytes if is_array else plain_data.ITEM_BYTES
        if left < 0:
            raise plain_data.TooLarge
        if type(value) in (set, frozenset):
            return sorted(fingerprint(in_one_order(item))[0] for item in value)
        if type(value) is dict:
            return list(map(in_one_order, value.items()))
        if type(value) in plain_data.SEQUENCES:
            return list(map(in_one_order, value))
        return np.asarray(value).tobytes() if is_array else value

    try:
        return fingerprint(in_one_order(root))[0]
    except plain_data.TooLarge:
        return b""


def _digest_of_constant(value: Any, path: Path) -> bytes:
    return _digest_of([path, value])


def _settings_in(function: Node) -> list[Any]:
    """Digests of the values that a function keeps, such as the factor in a scaled reward."""
    try:
        kept = function.content or bound_values(function.reference())
        return list(map(_digest_of, kept))
    except Exception:
        return []


def _content_of(node: Branch, version: int) -> dict[Any, Any]:
    """What checkpoints of that version see of it."""
    unseen = slots_of(node.kind) if version < 4 and isinstance(node, Object) else {}
    return {key: part for key, part in node.content.items() if key not in unseen}


class Completeness:
    """Sorts an env's layers into built-in, `declared` by `vecenv_complete`, and unknown."""

    def __init__(self, baseline: Baseline, known: Known, adapters: dict[Node, Adapter]) -> None:
        self._baseline, self._adapters = baseline, adapters
        self.builtin: list[Object] = []
        self.declared: list[Object] = []
        self.unknown: list[Object] = []
        for node in baseline.layers.values():
            layer = known[node.id][1]
            of_class = vars(node.kind).get("vecenv_complete")
            claim = attributes_of(layer).get("vecenv_complete", of_class)
            if _is_transparent(node.kind):
                continue
            if claim is not False and self._is_builtin(node, layer):
                self.builtin.append(node)
            else:
                (self.declared if claim is True else self.unknown).append(node)
        # `vecenv_complete` promises that closures hold no state. Any other opaque object in such a
        # layer goes unsaved unless the layer has a `vecenv_save`.
        self.unsaved = [
            node
            for node in self._opaque_in(own for own in self.declared if not has_hooks(own.kind))
            if node.kind is not types.FunctionType
        ]

    def _is_builtin(self, node: Object, layer: Any) -> bool:
        nodes = (part for part in self._parts_of(node) if isinstance(part, Node))
        is_supported = all(type(self._adapters.get(own)) is not Unsupported for own in nodes)
        return is_supported and builtin_envs.is_builtin(layer, self._parts_of(node))

    def _parts_of(
        self, start: Any, seen: set[Node] | None = None, version: int = VERSION
    ) -> Iterator[Any]:
        """The constants and nodes under `start`, but not inside other layers or hooked objects."""
        queue, seen = [start], set() if seen is None else seen
        for part in queue:
            if not isinstance(part, Node):
                yield part
            elif part not in seen and (part is start or part.path not in self._baseline.layers):
                seen.add(part)
                yield part
                if isinstance(part, Branch) and (part is start or not has_hooks(part.kind)):
                    queue += _content_of(part, version).values()

    def _opaque_in(self, layers: Iterable[Node]) -> list[Node]:
        parts = (part for layer in layers for part in self._parts_of(layer))
        nodes = (part for part in parts if isinstance(part, Node) and part not in self._adapters)
        return list(filter(_is_opaque, nodes))

    def _is_layer(self, part: Any) -> bool:
        return isinstance(part, Node) and part.path in self._baseline.layers

    def _shows_its_episode(self, layer: Object) -> bool:
        """A wrapper's state is taken to be in its attributes, and so is what an env adds to a known
        simulator. Any other env may hold an episode anywhere, such as behind a client's id."""
        return (
            self._is_layer(wrapped_in(layer.content))
            or getattr(layer.kind, "vecenv_mid_episode", None) is True
            or any(
                isinstance(part, Node) and self._adapters.get(part, Adapter).is_simulator
                for part in self._parts_of(layer)
            )
        )

    @functools.cached_property
    def can_hold_episode(self) -> bool:
        """Whether an episode can go on from a checkpoint that leaves no change out."""
        kinds = {node.kind for node in self._baseline.nodes.values()}
        opaque = self._opaque_in(layer for layer in self.unknown if not has_hooks(layer.kind))
        return (
            all(adapter.holds_episode for adapter in self._adapters.values())
            and all(map(allows_mid_episode, kinds))
            and all(map(self._shows_its_episode, self.unknown + self.declared))
            and not self.unsaved
            and all(type(node) is Function for node in opaque)
            # Calls that go around the recorder would be missed.
            and not any(map(atari.is_emulator, kinds - {atari.Recorder}))
        )

    @functools.cached_property
    def opaque_paths(self) -> list[Path]:
        """Where state may hide."""
        return [node.path for node in self._opaque_in(self.unknown + self.declared)]

    def _values_in(self, parts: Iterable[Any], is_builtin: bool) -> Iterator[Any]:
        """What it yields for a built-in layer is fixed, since stored checkpoints depend on it."""
        for part in parts:
            if not isinstance(part, Node):
                yield part
            elif isinstance(part, Table):
                yield part.content.digest if is_builtin or part.spare is None else part.spare
            elif isinstance(part, Array):
                yield part.content[1]
            elif part in self._adapters and self._adapters[part].digest is not None:
                yield self._adapters[part].digest
            elif part.kind is types.FunctionType and not is_builtin:
                yield _settings_in(part)
            elif isinstance(part, Container) and not is_builtin:
                yield list(part.content)

    def _settings(self, layers: list[Object], version: int) -> list[tuple[Path, Any]]:
        return [
            ((*layer.path, key), part)
            for layer in layers
            for key, part in _content_of(layer, version).items()
            if key not in _INCIDENTAL and not self._is_layer(part)
        ]

    @functools.cached_property
    def digests(self) -> bytes:
        """A checksum of each attribute that the factory gave a layer. A checkpoint holds only
        changes, so it is incomplete if the next factory draws another map or gravity."""
        return self._digests_in(VERSION)

    def _digests_in(self, version: int) -> bytes:
        digests = [
            fingerprint(list(self._values_in(self._parts_of(part), is_builtin=True)))[0]
            for _, part in self._settings(self.builtin, version)
        ]
        # An object that many attributes lead to counts for the first.
        seen: set[Node] = set()
        for path, part in self._settings(self.declared + self.unknown, version):
            if (
                type(part) in (tuple, str, bytes)
                and len(part) > LARGE_BYTES // plain_data.ITEM_BYTES
            ):
                digests.append(once(_digest_of_constant, part, path))
                continue
            parts = self._parts_of(part, seen, version)
            digests.append(_digest_of([path, *self._values_in(parts, is_builtin=False)]))
        return b"".join(zlib.crc32(own).to_bytes(4, "big") for own in digests)

    def differing_paths(self, digests: bytes, version: int) -> list[Path]:
        own = self.digests if version == VERSION else self._digests_in(version)
        if digests == own:
            return []
        layers = self.builtin + (self.declared + self.unknown) * (version > 2)
        settings = self._settings(layers, version)
        if len(digests) != 4 * len(settings):
            return [()]
        return [
            path
            for index, (path, _) in enumerate(settings)
            if digests[4 * index : 4 * index + 4] != own[4 * index : 4 * index + 4]
        ]

    def names_of(self, paths: Iterable[Path]) -> list[str]:
        distinct = list(dict.fromkeys(paths))
        names = [self._name_of(path) for path in distinct[:_MAX_NAMES]]
        return names + [f"{len(distinct) - _MAX_NAMES} more"] * (len(distinct) > _MAX_NAMES)

    def _name_of(self, path: Path) -> str:
        layers = self._baseline.layers
        node: Any = layers[()]
        if _is_transparent(node.kind) and ("env",) in layers and path[:1] in ((), ("env",)):
            node, path = layers["env",], path[1:]
        name: str = node.kind.__name__
        for key in path:
            name += f".{key}" if isinstance(node, Object) else f"[{key!r}]"
            node = node.content.get(key) if isinstance(node, Branch) else None
        return name
