"""Gives Gymnasium's API, in a worker, to TorchRL's envs. Importing it imports TorchRL.

A request is a list: the name of a TorchRL method, a tensordict in plain form or None, and keywords.
It arrives as a step's action or in a reset's options. An action that is an array is the only input.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from multiprocessing.synchronize import Lock
from typing import Any, Callable, NamedTuple

import gymnasium
import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict
from tensordict.utils import is_non_tensor
from torch.nn.parameter import is_lazy
from torchrl.data import OneHot
from torchrl.envs import (
    Compose,
    EnvBase,
    EnvMetaData,
    GymEnv,
    GymWrapper,
    ParallelEnv,
    Transform,
    TransformedEnv,
)

from vecenv._common.api_adapters import ACTION_STAND_IN, ANYTHING, OWN, ApiAdapter

Step = tuple[Any, float, bool, bool, dict[str, Any]]

# What a plain Gymnasium env is stepped without, unless someone has patched it.
_SKIPPED = (
    *("step", "_step", "_output_transform", "read_action", "read_obs", "read_reward", "read_done"),
    *("reset", "_reset", "_reset_output_transform"),
)
_FLAGS = (np.array([False]), np.array([True]))


class Columns(NamedTuple):
    """Keys of a tensordict whose tensors all have fixed shapes."""

    inputs: list[Any]
    outputs: list[Any]  # what a step puts under "next"
    states: list[Any]  # the inputs, other than actions, that are not among those
    space: Any  # a Tuple, with a Box for each of the outputs and then the states


def to_plain(value: Any) -> Any:
    """A tensor's pickle holds its address, so a replay could not be compared with the first run."""
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    if value is None:
        return None
    if isinstance(value, LazyStackedTensorDict):
        return ["stack", value.stack_dim, [to_plain(part) for part in value.tensordicts]]
    if is_non_tensor(value):
        return ["object", list(value.batch_size), value.data]
    return ["dict", list(value.batch_size), {key: to_plain(part) for key, part in value.items()}]


def from_plain(plain: Any, device: Any = None) -> Any:
    if plain is None:
        return None
    if isinstance(plain, np.ndarray):
        return torch.as_tensor(plain, device=device)
    kind, size, content = plain
    if kind == "stack":
        return LazyStackedTensorDict.lazy_stack([from_plain(own, device) for own in content], size)
    if kind == "object":
        return NonTensorData(content, batch_size=size, device=device)
    return TensorDict({key: from_plain(own, device) for key, own in content.items()}, size, device)


def _without_locks(state: Any) -> Any:
    if isinstance(state, OrderedDict):
        return OrderedDict((key, _without_locks(value)) for key, value in state.items())
    return None if isinstance(state, Lock) else state


def _base_of(env: EnvBase) -> Any:
    """Where a checkpoint finds the simulator."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env._env if isinstance(env, GymWrapper) else env


def _is_torchrls(method: Any) -> bool:
    return str(getattr(getattr(method, "func", method), "__module__", "")).startswith("torchrl.")


def _has_hook_after_steps(module: Any) -> bool:
    hook = getattr(type(module), "_post_step_mdp_hooks", None)
    kinds = (EnvBase, TransformedEnv, Transform, Compose)
    return hook is not None and all(hook is not kind._post_step_mdp_hooks for kind in kinds)


class _TorchRLAdapter(ApiAdapter):
    def __init__(self, env: EnvBase, columns: Columns | None) -> None:
        self.torchrl = env
        self.env = _base_of(env)
        self.columns = columns
        self.observation_space = columns.space if columns else ANYTHING
        self.action_space = ACTION_STAND_IN

    @property
    def metadata(self) -> dict[str, Any]:
        return {}

    @property
    def unwrapped(self) -> Any:
        return self.env

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        """`load_state_dict` comes this way, so that a replacement is given the same."""
        env = self.torchrl
        # A fresh env's buffers may have yet to get their shapes, and could not be loaded.
        for key, own in (env.transform if isinstance(env, TransformedEnv) else env).named_buffers():
            if is_lazy(own) and key in value:
                own.materialize(value[key].shape, dtype=value[key].dtype)
        env.load_state_dict(value)

    def _state(self, _: str) -> Any:
        return _without_locks(self.torchrl.state_dict())

    def _specs(self, _: str) -> list[Any]:
        ParallelEnv._validate_worker_env(self.torchrl)
        return [EnvMetaData.metadata_from_env(self.torchrl)]

    def _is_resetting_itself(self, _: str) -> bool:
        return False

    def _dispatch(self, _: str) -> Callable[..., Any]:
        return self._run

    def _run(self, name: Any, data: Any) -> Any:
        if name == "seed":
            if data[0] is not None:
                torch.manual_seed(data[0])
            return self.torchrl.set_seed(data[0], static_seed=data[1])
        path = name if isinstance(name, (tuple, list)) else [name]
        found = functools.reduce(getattr, path, self.torchrl)
        if not callable(found):
            return found
        args = [own for own in data[0] if not (isinstance(own, str) and own == "_self")]
        result = found(*args, **data[1])
        return None if name == "to" else result

    def close(self) -> None:
        self.torchrl.close(raise_if_closed=False)


class TorchRLEnv(_TorchRLAdapter):
    """Any env. With columns, it keeps the tensordict that the next step starts from."""

    is_transparent = False
    vecenv_exclude = ("torchrl", "root", "columns")
    root: Any = None

    def vecenv_save(self) -> Any:
        """The buffers of its transforms, but not those that it shares with other processes, and the
        env's generators."""
        buffers = {
            name: buffer.clone()
            for name, buffer in self.torchrl.named_buffers()
            if not (is_lazy(buffer) or buffer.is_shared())
        }
        own = vars(self.env).items()
        return buffers, {k: v.get_state() for k, v in own if isinstance(v, torch.Generator)}

    def vecenv_restore(self, state: Any) -> None:
        buffers, generators = state
        # Not `load_state_dict`, which cannot fill a buffer that has yet to get its shape.
        for path, saved in buffers.items():
            owner, _, name = path.rpartition(".")
            self.torchrl.get_submodule(owner)._buffers[name] = saved.clone()
        for name, saved in generators.items():
            if not isinstance(vars(self.env).get(name), torch.Generator):
                setattr(self.env, name, torch.Generator(self.torchrl.device or "cpu"))
            getattr(self.env, name).set_state(saved)

    def _is_resetting_itself(self, _: str) -> bool:
        """Whether its `step_and_maybe_reset` may be more than a step and then a whole reset."""
        env = self.torchrl
        return bool(
            env.batch_size.numel() > 1
            or "done" not in env.done_keys
            or any(map(_has_hook_after_steps, env.modules()))
            or vars(env).get("_torchrl_native_autoreset")
            or type(env).step_and_maybe_reset is not EnvBase.step_and_maybe_reset
        )

    def _adopt(self, root: Any) -> None:
        assert self.columns
        if self.root is None:
            self.root = self.torchrl.fake_tensordict().exclude("next")
        keys = [*self.columns.outputs, *self.columns.states]
        self.root = self.root.copy().update(root.select(*keys, strict=False))

    def _row(self, latest: Any) -> tuple[Any, ...]:
        assert self.columns
        found = [latest.get(key, None) for key in self.columns.outputs]
        found += [self.root.get(key) for key in self.columns.states]
        return tuple(
            np.zeros(box.shape, box.dtype) if value is None else value.numpy(force=True)
            for value, box in zip(found, self.columns.space)
        )

    def _reset(self, method: str, plain: Any, keywords: Any) -> Any:
        env = self.torchrl
        if method == "maybe_reset" and self.root is not None:
            result = env.maybe_reset(self.root.copy())
        else:
            result = env.reset(tensordict=from_plain(plain, env.device), **keywords)
        if not self.columns:
            return to_plain(result)
        self._adopt(result)
        return self._row(self.root)

    @torch.no_grad()  # type: ignore[misc,unused-ignore]
    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._reset(*(options["request"] if options else ("reset", None, {}))), {}

    @torch.no_grad()  # type: ignore[misc,unused-ignore]
    def step(self, action: Any) -> Step:
        """It is `terminated` if it needs a reset. Only a fault truncates."""
        env, columns = self.torchrl, self.columns
        if type(action) is list:
            method, given = action[0], from_plain(action[1], env.device)
        else:
            assert columns
            method, given = "step", {columns.inputs[0]: from_plain(np.asarray(action), env.device)}
        if method == "reset":
            return self._reset(*action), 0.0, False, False, {}
        if not columns:
            return to_plain(env._step(given)), 0.0, False, False, {}
        tensordict = self.root.copy().update(given)
        if method == "step_and_maybe_reset":
            tensordict, root = env.step_and_maybe_reset(tensordict)
            self._adopt(root)
            return self._row(tensordict["next"]), 0.0, False, False, {OWN: [self._row(self.root)]}
        tensordict = env.step(tensordict)
        root = env._step_mdp(tensordict)
        self._adopt(root)
        return self._row(tensordict["next"]), 0.0, bool(env.any_done(root)), False, {}


class PlainGymEnv(_TorchRLAdapter):
    """For TorchRL's wrapper of a Gymnasium env, where that only converts arrays. It steps the env
    itself, since tensordicts cost ten times as much as a step of MuJoCo."""

    vecenv_exclude = ("torchrl", "columns")

    def __init__(self, env: EnvBase, columns: Columns) -> None:
        super().__init__(env, columns)
        self._is_discrete = isinstance(self.env.action_space, gymnasium.spaces.Discrete)
        self._is_one_hot = isinstance(env.action_spec, OneHot)

    @staticmethod
    def fits(env: EnvBase, columns: Columns) -> bool:
        spaces = gymnasium.spaces
        return (
            type(env) in (GymEnv, GymWrapper)
            and isinstance(env._env, gymnasium.Env)
            and type(env._env.observation_space) is spaces.Box
            and type(env._env.action_space) in (spaces.Box, spaces.Discrete)
            and columns.inputs == ["action"]
            and columns.outputs[1:] == ["reward", "done", "terminated", "truncated"]
            and (columns.space[1].shape, columns.space[1].dtype) == ((1,), np.float32)
            and env.wrapper_frame_skip == 1
            and env._convert_actions_to_numpy
            and not env.info_dict_reader
            and all(_is_torchrls(getattr(env, name)) for name in _SKIPPED)
        )

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, _ = self.env.reset(**(options["request"][2] if options else {}))
        return (observation, np.zeros(1, np.float32), *[_FLAGS[False]] * 3), {}

    def step(self, action: Any) -> Step:
        if type(action) is list:
            action = action[1][2]["action"]
        if self._is_discrete:
            action = int(action.argmax() if self._is_one_hot else action)
        observation, reward, terminated, truncated, _ = self.env.step(action)
        terminated, truncated = bool(terminated), bool(truncated)
        is_done = terminated or truncated
        flags = _FLAGS[is_done], _FLAGS[terminated], _FLAGS[truncated]
        return (observation, np.array([reward], np.float32), *flags), 0.0, is_done, False, {}


def adapted(
    factory: Callable[[], Any], *, columns: Columns | None, threads: int, accelerate: bool
) -> ApiAdapter:
    torch.set_num_threads(threads)
    env = factory()
    if not isinstance(env, EnvBase):
        raise TypeError(f"A factory must return a TorchRL env, not {env!r}.")
    env.set_spec_lock_()
    if accelerate and columns and PlainGymEnv.fits(env, columns):
        return PlainGymEnv(env, columns)
    return TorchRLEnv(env, columns)
