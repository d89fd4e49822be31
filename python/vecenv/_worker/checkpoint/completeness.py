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

from vecenv._common import api_adapters
from vecenv._worker.checkpoint import builtin_envs, plain_data
from vecenv._worker.checkpoint.adapters import Adapter, allows_mid_episode, has_hooks, is_emulator
from vecenv._worker.checkpoint.baseline import Baseline
from vecenv._worker.checkpoint.fingerprint import fingerprint
from vecenv._worker.checkpoint.nodes import (
    Array,
    Branch,
    Function,
    Known,
    Node,
    Object,
    Path,
    Table,
)

_MAX_NAMES = 20
_STATELESS = (EnvSpec, types.ModuleType, np.ufunc)
_TRANSPARENT = (
    api_adapters.OldGymEnv,
    api_adapters.EvaluatedOldGymEnv,
    api_adapters.StableBaselinesEnv,
)
# They may differ between two envs that behave alike. The last is AtariPreprocessing's, which
# starts as uninitialised memory.
_INCIDENTAL = ("_np_random_seed", "fullpath", "obs_buffer")


def _is_opaque(node: Node) -> bool:
    """Whether it may hold state where the baseline does not look."""
    if node.kind is types.FunctionType:
        return type(node) is not Function or bool(node.content)
    if node.kind in (types.MethodType, types.BuiltinMethodType):
        owner = getattr(node.reference(), "__self__", None)
        return not isinstance(owner, (type(None), type, types.ModuleType, gymnasium.Env))
    if node.kind in _STATELESS or has_hooks(node.kind) or is_emulator(node.kind):
        return False
    return type(node) is Node or (type(node) is Object and plain_data.has_hidden_fields(node.kind))


class Completeness:
    """Sorts an env's layers into built-in, `declared` by `vecenv_complete`, and unknown."""

    def __init__(self, baseline: Baseline, known: Known, adapters: dict[Node, Adapter]) -> None:
        self._baseline, self._adapters = baseline, adapters
        self.builtin: list[Object] = []
        self.declared: list[Object] = []
        self.unknown: list[Object] = []
        for node in baseline.layers.values():
            layer = known[node.id][1]
            claim = vars(layer).get("vecenv_complete", vars(node.kind).get("vecenv_complete"))
            if node.kind in _TRANSPARENT:
                continue
            if claim is not False and builtin_envs.is_builtin(layer, self._parts_of(node)):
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

    def _parts_of(self, start: Any) -> Iterator[Any]:
        """The constants and nodes under `start`, but not inside other layers or hooked objects."""
        queue, seen = [start], set()
        for part in queue:
            if not isinstance(part, Node):
                yield part
            elif part not in seen and (part is start or part.path not in self._baseline.layers):
                seen.add(part)
                yield part
                if isinstance(part, Branch) and (part is start or not has_hooks(part.kind)):
                    queue += part.content.values()

    def _opaque_in(self, layers: Iterable[Node]) -> list[Node]:
        parts = (part for layer in layers for part in self._parts_of(layer))
        nodes = (part for part in parts if isinstance(part, Node) and part not in self._adapters)
        return list(filter(_is_opaque, nodes))

    def _is_vouched_for(self, layer: Object) -> bool:
        """A wrapper's state is taken to be in its attributes, but an env's may be anywhere."""
        wrapped = layer.content.get("env")
        if layer not in self.unknown or (type(wrapped) is Object and self._is_layer(wrapped)):
            return True
        return any(
            adapter.is_simulator and node.path[: len(layer.path)] == layer.path
            for node, adapter in self._adapters.items()
        )

    def _is_layer(self, node: Node) -> bool:
        return node.path in self._baseline.layers

    @functools.cached_property
    def can_hold_episode(self) -> bool:
        """Whether an episode can go on from a checkpoint that leaves no change out."""
        unhooked = (layer for layer in self.unknown if not has_hooks(layer.kind))
        return (
            all(adapter.holds_episode for adapter in self._adapters.values())
            and all(allows_mid_episode(own.kind) for own in self._baseline.nodes.values())
            and all(map(self._is_vouched_for, self._baseline.layers.values()))
            and not self.unsaved
            and not any(own.kind.__name__ == "MjData" for own in self._baseline.nodes.values())
            and not self._opaque_in(unhooked)
        )

    @functools.cached_property
    def opaque_paths(self) -> list[Path]:
        """Where state may hide. That includes a built-in layer's MuJoCo simulator, which another
        layer may have changed."""
        simulators = [own for own in self._opaque_in(self.builtin) if "Mj" in own.kind.__name__]
        return [node.path for node in self._opaque_in(self.unknown + self.declared) + simulators]

    def _digest_of(self, attribute: Any) -> int:
        values = []
        for part in self._parts_of(attribute):
            if not isinstance(part, Node):
                values.append(part)
            elif isinstance(part, Table):
                values.append(part.content.digest)
            elif isinstance(part, Array):
                values.append(part.content[1])
            elif part.kind.__name__ == "MjModel" and (model := part.reference()):
                values.append(builtin_envs.digest_of_model(model))
        return zlib.crc32(fingerprint(values)[0])

    def _settings(self) -> Iterator[tuple[Path, Any]]:
        for layer in self.builtin:
            for key, part in layer.content.items():
                is_layer = isinstance(part, Node) and part.path in self._baseline.layers
                if key not in _INCIDENTAL and not is_layer:
                    yield (*layer.path, key), part

    @functools.cached_property
    def digests(self) -> bytes:
        """A checksum of each attribute that the factory gave a built-in layer. A checkpoint holds
        only changes, so it is incomplete if the next factory draws another map or gravity."""
        return b"".join(self._digest_of(part).to_bytes(4, "big") for _, part in self._settings())

    def differing_paths(self, digests: bytes) -> list[Path]:
        if digests == self.digests:
            return []
        if len(digests) != len(self.digests):
            return [()]
        return [
            path
            for index, (path, _) in enumerate(self._settings())
            if digests[4 * index : 4 * index + 4] != self.digests[4 * index : 4 * index + 4]
        ]

    def names_of(self, paths: Iterable[Path]) -> list[str]:
        distinct = list(dict.fromkeys(paths))
        names = [self._name_of(path) for path in distinct[:_MAX_NAMES]]
        return names + [f"{len(distinct) - _MAX_NAMES} more"] * (len(distinct) > _MAX_NAMES)

    def _name_of(self, path: Path) -> str:
        layers = self._baseline.layers
        node: Any = layers[()]
        if node.kind in _TRANSPARENT and ("env",) in layers and path[:1] in ((), ("env",)):
            node, path = layers["env",], path[1:]
        name: str = node.kind.__name__
        for key in path:
            name += f".{key}" if isinstance(node, Object) else f"[{key!r}]"
            node = node.content.get(key) if isinstance(node, Branch) else None
        return name
