"""`Rollout`: storage for the transitions of a vector env, and minibatches from it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from vecenv._common import arguments, bridge
from vecenv._common.arguments import AutoresetMode
from vecenv._common.coerce import coerce
from vecenv._common.layout import Layout, Leaf, name_of
from vecenv._common.outcomes import any_in_rows
from vecenv._common.spaces import describe
from vecenv._learner import storage
from vecenv._learner.agents.base import has_a_game_in_each_row
from vecenv._learner.agents.flattened import FlattenedVectorEnv
from vecenv._learner.dlpack import to_host
from vecenv._learner.rollout_directory import RolloutDirectory, holds_rollout, new_stamp
from vecenv._learner.vector_env import AsyncVectorEnv, Options

_OUTCOMES = {"rewards": np.float64, "terminated": np.bool_, "truncated": np.bool_}
_OWN_NAMES = ("observations", "actions", *_OUTCOMES, "skip")
# What shuffling takes for each transition: an 8-byte index, and two masks.
_INDEX_BYTES = 10
_OUT_OF_STEP = -1
# The version of what `state_dict` returns.
_STATE_FORMAT = 1
_STATE_TYPES = {"layout": str, "length": int, "stamps": str, "data": bytes}


def _digest(description: Any, data: bytes = b"") -> str:
    text = json.dumps(description, default=lambda array: array.tolist())
    digest = hashlib.sha256(text.encode())
    digest.update(data)
    return digest.hexdigest()


def _checksum_of(state: Mapping[str, Any]) -> str:
    return _digest([state["layout"], state["length"], state["stamps"]], state["data"])


def _check_state(state: Any) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("rollout_format"), int):
        raise ValueError("`state` is not what a Rollout's `state_dict()` returns.")
    if state["rollout_format"] > _STATE_FORMAT:
        raise ValueError(
            f"The rollout's state has format {state['rollout_format']}, which needs a newer vecenv."
        )
    has_fields = all(isinstance(state.get(name), kind) for name, kind in _STATE_TYPES.items())
    if not has_fields or state.get("checksum") != _checksum_of(state):
        raise ValueError("The rollout's state is damaged: its checksum does not match.")


def _layout_of(space: Any, name: str) -> Layout:
    layout = Layout(describe(space, is_action=False))
    if layout.object_paths:
        raise TypeError(
            f"{name_of(name, layout.object_paths[0])} has no fixed size, so a Rollout cannot "
            "reserve room for it."
        )
    return layout


def _plain_layout(name: str, kind: Any) -> Layout:
    with contextlib.suppress(TypeError, ValueError):
        dtype = np.dtype(kind)
        if kind is not None and dtype.base in bridge.DTYPES:
            return Layout({"dtype": bridge.DTYPES.index(dtype.base), "shape": dtype.shape})
    raise TypeError(
        f"`extras[{name!r}]` must be a NumPy dtype of booleans, integers or floats, or a "
        f"`(dtype, shape)`, not {kind!r}."
    )


def _autoreset_mode_of(envs: Any) -> AutoresetMode:
    # Gymnasium 1.1's vector envs of one env class share their metadata, and the last made wins.
    fallback = envs.metadata.get("autoreset_mode", "NextStep")
    return AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", fallback))


def _flags_in(infos: Any, key: str) -> Any:
    if isinstance(infos, list):  # from Gymnasium's DictInfoToList
        return np.array([bool(info.get(key)) for info in infos])
    return to_host(infos.get(key, np.False_))


class Rollout:
    """Steps a vector env, and keeps `steps` transitions of each of its envs on the host.

    All of its memory is reserved when it is made. Reset and step the envs through it.

    The envs' spaces must have a fixed size. The arrays' first two axes are the step and the env,
    actions have their space's dtype, and you may write to all of them. After a same-step autoreset
    or a `reset`, the next row of `observations` begins the new episode, and the old one's last is
    not kept. `skip` marks a step that only reset its env or found it finished, one that a fault
    truncated, an absent agent's, and one that is not recorded. `len(rollout)` counts the recorded
    steps.

    If the envs have a GPU, the memory is pinned, each batch is copied back to be recorded, and
    `device_buffers` minibatches are reserved there.

    With `directory`, each leaf is a file such as `observations.image.npy`, which is not pinned and
    stays afterwards. Its disk space is taken at the start, and one that exists is a
    `FileExistsError`, unless you pass `resume=True`. `rollout.json` has `"format"`, which is 1, and
    `"files"`, a map from each file's name to its path of keys, such as `["observations", "image"]`.
    `np.load` reads them. Rows that `skip.npy` marks may hold old values. The directory is locked
    with `flock` until the `Rollout` is deleted or its process ends.

    Args:
        envs: A vector env, which may be wrapped.
        steps: How many steps it holds.
        minibatch_size: The most transitions in a minibatch; by default, `num_envs`.
        extras: Further columns, each with a dtype or a `(dtype, shape)`.
        directory: Keep the arrays there, in new `.npy` files that `rollout.json` lists.
        resume: Open the rollout in `directory`, if there is one, with each step that was recorded
            whole. Then call `load_state_dict`, or `reset` to go on with new episodes.
        reward_shape: That of one env's reward. By default it is that of the envs' `reward_space`,
            if no wrapper may have changed it. Of flags with a shape, it keeps whether any is set.

    Attributes:
        observations: What each action was chosen from, with axes for the step and the env. It has
            one more step than the others, so row `len(rollout)` is the latest.
        actions: Like the observations, nested as their space is.
        rewards: What each step returned, as are `terminated` and `truncated`.
        skip: True where there is no transition to learn from.
        extras: A dict of the further columns.

    Raises:
        MemoryBudgetError: It will not fit in memory, or in the directory.
        DeviceError: Its minibatches will not fit on the envs' device.
        ValueError: The rollout to resume is damaged, or has other spaces, sizes or extras.
        BlockingIOError: Another `Rollout` is using the one to resume.
    """

    def __init__(
        self,
        envs: Any,
        steps: int,
        *,
        minibatch_size: int | None = None,
        extras: Mapping[str, Any] | None = None,
        directory: str | os.PathLike[str] | None = None,
        resume: bool = False,
        reward_shape: Sequence[int] | None = None,
    ) -> None:
        if has_a_game_in_each_row(envs):
            raise TypeError("For PettingZoo's games, pass `ParallelVectorEnv(...).flattened()`.")
        if not isinstance(envs, gymnasium.vector.VectorEnv):
            raise TypeError(f"`envs` must be a vector env, not {envs!r}.")
        self._envs: Any = envs
        self._core = envs.unwrapped if isinstance(envs.unwrapped, AsyncVectorEnv) else None
        self._has_agents = isinstance(envs.unwrapped, FlattenedVectorEnv)
        self._device = self._core._device if self._core else None
        self._mode = _autoreset_mode_of(envs)
        self.steps = arguments.count("steps", steps, 1)
        wanted = envs.num_envs if minibatch_size is None else minibatch_size
        self._minibatch_size = min(
            arguments.count("minibatch_size", wanted, 1), self.steps * envs.num_envs
        )
        extras = {} if extras is None else extras
        if not isinstance(extras, Mapping):
            raise TypeError(f"`extras` must be a dict from names to dtypes, not {extras!r}.")
        for name in extras:
            if not isinstance(name, str) or name in _OWN_NAMES:
                raise ValueError(f"`extras` cannot have a column named {name!r}.")
        if reward_shape is None:
            core = self._core if envs.unwrapped is envs else None
            reward_shape = core._outcomes.shapes.get("reward", ()) if core else ()
        columns = {**_OUTCOMES, "rewards": (np.float64, tuple(reward_shape)), **extras}
        self._layouts = {
            "observations": _layout_of(envs.single_observation_space, "observations"),
            "actions": _layout_of(envs.single_action_space, "actions"),
            **{name: _plain_layout(name, kind) for name, kind in columns.items()},
        }
        self._leaves = [
            leaf._replace(path=(name, *leaf.path))
            for name, layout in self._layouts.items()
            for leaf in layout.leaves
        ]
        folder = arguments.folder("directory", directory)
        if arguments.flag("resume", resume) and not folder:
            raise ValueError("`resume=True` needs the `directory` that the rollout is in.")
        if folder:
            os.makedirs(folder, exist_ok=True)
        spaces = envs.single_observation_space, envs.single_action_space
        self._spaces = _digest([describe(space, is_action=False) for space in spaces])
        self._directory: RolloutDirectory | None = None
        path = Path(os.fsdecode(folder)) if folder else None
        *self._columns, self.skip = self._reserve(path, resume)
        self._length = int(self._directory.progress[0]) if self._directory else 0
        self.skip[self._length :] = True
        self._columns_of = self._group(self._columns)
        whole = self._nest(self._columns)
        self.observations, self.actions = whole["observations"], whole["actions"]
        self.rewards, self.terminated, self.truncated = (whole[name] for name in _OUTCOMES)
        self.extras = {name: whole[name] for name in extras}

        self._clears, self._stamp = 0, new_stamp()
        self._is_finished = np.zeros(envs.num_envs, bool)
        self._latest = _OUT_OF_STEP

    def _reserve(self, folder: Path | None, resume: bool) -> list[Any]:
        count, device = self._envs.num_envs, self._device
        subject = f"A rollout of {self.steps:,} steps of {count:,} envs"
        stored = [
            leaf._replace(shape=(self.steps + (leaf.path[0] == "observations"), count, *leaf.shape))
            for leaf in [*self._leaves, Leaf(("skip",), np.dtype(bool), ())]
        ]
        staged = [leaf._replace(shape=(self._minibatch_size, *leaf.shape)) for leaf in self._leaves]
        size = storage.size_of(staged) + _INDEX_BYTES * self.steps * count
        if folder is None or (storage.is_in_memory(folder) and not holds_rollout(folder)):
            size += storage.size_of(stored)
        storage.require_memory(size, subject, "Use fewer steps, or a `directory` on a disk.")
        self._device_pool = None
        if device and device.is_gpu:
            self._staging = storage.in_memory(staged, device, subject)
            self._addresses = np.array(
                [own.ctypes.data for own in self._staging], np.uintp
            ).tobytes()
            self._device_pool = bridge.device_pool_open((device.gpu, self._staging, device.buffers))
        if folder is None:
            return storage.in_memory(stored, device, subject)
        self._directory = RolloutDirectory(folder, stored, self._spaces, subject, resume)
        return self._directory.arrays

    def _group(self, columns: list[Any]) -> dict[str, list[Any]]:
        rest = iter(columns)
        return {name: [next(rest) for _ in own.leaves] for name, own in self._layouts.items()}

    def _nest(self, columns: list[Any]) -> dict[str, Any]:
        return {name: self._layouts[name].join(own) for name, own in self._group(columns).items()}

    def __len__(self) -> int:
        """How many steps are recorded."""
        return self._length

    def _set_length(self, length: int) -> None:
        """The process may be killed anywhere, so this counts a step only while it is whole."""
        if self._directory:
            self._directory.progress[0] = length
        self._length = length

    def _restamp(self, steps: int | slice) -> None:
        """Comes before their rows change, so that no state that was saved with those is loaded."""
        if self._directory:
            self._directory.progress[2:][steps] = self._stamp

    @property
    def is_full(self) -> bool:
        """Whether `clear` must come before the next step."""
        return self._length == self.steps

    def _record(self, name: str, step: int, value: Any) -> None:
        layout = self._layouts[name]
        parts = layout.split(value, name)[0]
        for part, leaf, column in zip(parts, layout.leaves, self._columns_of[name]):
            row = column[step]
            part = to_host(part, out=row)
            if part is row:
                continue
            if not (
                type(part) is np.ndarray and (part.shape, part.dtype) == (row.shape, row.dtype)
            ):
                part = coerce(part, row.dtype, row.shape, name_of(name, leaf.path))
            row[...] = part

    def _latest_batch(self) -> int:
        """How many batches the envs have returned; always 0 for another library's vector env."""
        return int(bridge.batch_count(self._core._pool.handle)) if self._core else 0

    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Any, Any]:
        """Calls the envs' `reset`, and returns its result. An episode that it cuts short is
        marked as truncated."""
        mask = options.get("reset_mask", np.True_) if isinstance(options, Mapping) else np.True_
        if mask is not np.True_:
            self._check_in_step()
        observations, infos = self._envs.reset(seed=seed, options=options)
        self._latest = _OUT_OF_STEP
        # First, or after a kill the old episode could lead to the new one's observation.
        if self._length > 0:
            self.truncated[self._length - 1] |= mask & ~self.terminated[self._length - 1]
        self._record("observations", self._length, observations)
        self._is_finished &= ~mask
        self._latest = self._latest_batch()
        return observations, infos

    def _check_in_step(self) -> None:
        if self._latest != self._latest_batch():
            raise gymnasium.error.ResetNeeded(
                "The rollout has not seen the envs' latest observations. Call `rollout.reset()`, "
                "or `rollout.load_state_dict()` after the envs' own, and step the envs only "
                "through the rollout."
            )

    def step(self, actions: Any, /, **extras: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Calls the envs' `step`, records the transition, and returns the step's result.

        It raises `IndexError` when full, and `ResetNeeded` if the envs were stepped without it.

        Args:
            actions: As for the envs' `step`.
            **extras: This step's values for the extra columns. One that is left out is 0.
        """
        self._check_in_step()
        if self.is_full:
            raise IndexError(f"The rollout holds its {self.steps} steps. Call `clear()` to go on.")
        for name in extras.keys() - self.extras.keys():
            raise TypeError(f"There is no column {name!r} in the rollout's `extras`.")
        step = self._length
        self._restamp(step)
        self._record("actions", step, actions)
        for name, column in self.extras.items():
            self._record(name, step, extras.get(name, np.zeros_like(column[step])))

        observations, *outcomes, infos = self._envs.step(actions)
        self._latest = _OUT_OF_STEP
        self._record("observations", step + 1, observations)
        self._record_rewards(step, to_host(outcomes[0]))
        for name, flags in zip(("terminated", "truncated"), outcomes[1:]):
            flags = any_in_rows(to_host(flags))
            if self._has_agents:
                flags = flags | _flags_in(infos, f"agent_{name}")
            self._record(name, step, flags)
        self._mark(step, infos)
        self._set_length(step + 1)
        self._latest = self._latest_batch()
        return (observations, *outcomes, infos)

    def _record_rewards(self, step: int, rewards: Any) -> None:
        if np.size(rewards) != self.rewards[step].size:
            raise ValueError(
                f"The rewards have shape {np.shape(rewards)}, not {self.rewards[step].shape}. Make "
                f"the rollout with `reward_shape={np.shape(rewards)[1:]}`."
            )
        self._record("rewards", step, rewards)

    def _mark(self, step: int, infos: Any) -> None:
        skip = self._is_finished.copy()
        has_ended = self.terminated[step] | self.truncated[step]
        if self._mode == AutoresetMode.NEXT_STEP:
            self._is_finished = has_ended
        elif self._mode == AutoresetMode.DISABLED:
            self._is_finished |= has_ended
        if self._has_agents:
            skip = ~_flags_in(infos, "agent_acted")
        self.skip[step] = skip | _flags_in(infos, "fault_truncated")

    def clear(self) -> None:
        """Forgets the recorded steps. The episodes go on, from the latest observations."""
        length = self._length
        # First, so that files never hold a wrong transition, wherever the process is ended.
        self._forget_from(0)
        for column in self._columns_of["observations"]:
            column[0] = column[length]

    def _forget_from(self, step: int) -> None:
        self._clears, self._stamp = self._clears + 1, new_stamp()
        self._set_length(min(step, self._length))
        self.skip[self._length :] = True

    def state_dict(self) -> dict[str, Any]:
        """Returns where the rollout stands, as plain values, to save beside the envs' own state.

        In memory, the state holds the recorded steps. With a `directory`, they stay there, and are
        flushed to the disk. That state can be loaded until its steps are overwritten, which the
        first step after a `clear` does.
        """
        self._check_in_step()
        if self._directory:
            self._directory.flush()
        state = {
            "rollout_format": _STATE_FORMAT,
            "layout": self._layout_digest(),
            "length": self._length,
            "stamps": self._stamps_digest(self._length),
            "data": b"".join(part.tobytes() for part in self._saved_parts(self._length)),
        }
        return {**state, "checksum": _checksum_of(state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes back to the step at which `state` was taken, and forgets all later steps and states.

        Load the envs' own state first. Row `len(rollout)` of `observations` is then the latest.
        With a `directory`, what you wrote to the earlier rows yourself is not undone.

        Raises:
            ValueError: The state is damaged or another rollout's, or its steps were overwritten.
                Nothing has changed.
        """
        _check_state(state)
        length = state["length"]
        if state["layout"] != self._layout_digest():
            raise ValueError(
                "The state is of a rollout with other steps, envs, spaces, extras or autoreset "
                "mode, or only one of the two has a `directory`."
            )
        if (length or self._length) and state["stamps"] != self._stamps_digest(length):
            raise ValueError(
                "The `directory` does not hold the steps that this state was saved with. It is "
                "another rollout's, or they were overwritten after a `clear()` or after loading an "
                "earlier state. Save after each `clear()`, before the next step."
            )
        self._latest, self._stamp = _OUT_OF_STEP, new_stamp()
        self._restamp(slice(length, None))
        self._forget_from(length)
        offset = 0
        for part in self._saved_parts(length):
            values = np.frombuffer(state["data"], part.dtype, part.size, offset)
            part[...] = values.reshape(part.shape)
            offset += part.nbytes
        self._set_length(length)
        self._latest = self._latest_batch()

    def _layout_digest(self) -> str:
        leaves = [(leaf.path, leaf.dtype.str, leaf.shape) for leaf in self._leaves]
        is_on_disk = self._directory is not None
        return _digest([self._spaces, leaves, self.skip.shape, self._mode.value, is_on_disk])

    def _stamps_digest(self, length: int) -> str:
        stamps = self._directory.progress[1 : 2 + length].tobytes() if self._directory else b""
        return _digest(None, stamps)

    def _saved_parts(self, length: int) -> list[Any]:
        """Views of what a state holds, in an order in which it is safe to put them back."""
        observations = self._columns_of["observations"]
        parts = [column[length] for column in observations]
        if self._directory:
            # All that `reset` and `clear` change in the steps that are recorded.
            parts += [*(column[0] for column in observations), self.truncated[:length][-1:]]
        else:
            parts += [column[:length] for column in self._columns]
        return [*parts, self.skip[:length], self._is_finished]

    def minibatches(self, seed: Any = None) -> Iterator[dict[str, Any]]:
        """Yields each transition that is not skipped, once, in a random order.

        A minibatch is a dict of "observations", "actions", "rewards", "terminated", "truncated" and
        the extras, on the envs' device. The last may be smaller.

        After a `clear` or a `load_state_dict`, an older iterator raises.

        Args:
            seed: Anything that `np.random.default_rng` takes.
        """
        order = np.flatnonzero(~self.skip[: self._length])
        np.random.default_rng(seed).shuffle(order)
        return self._walk(order, self._clears)

    def _walk(self, order: np.ndarray[Any, Any], clears: int) -> Iterator[dict[str, Any]]:
        for start in range(0, len(order), self._minibatch_size):
            if clears != self._clears:
                raise RuntimeError("The rollout was cleared before its minibatches were all taken.")
            yield self._nest(self._gather(order[start : start + self._minibatch_size]))

    def _gather(self, rows: np.ndarray[Any, Any]) -> list[Any]:
        device = self._device
        columns = [own.reshape(len(own) * own.shape[1], *own.shape[2:]) for own in self._columns]
        if device is None or self._device_pool is None:
            columns = [column[rows] for column in columns]
            return device.wrap(columns, self._leaves, len(rows)) if device else columns
        device.require_room(self._device_pool, "minibatches")
        bridge.device_pool_drain(self._device_pool)
        for column, staging in zip(columns, self._staging):
            # In its default mode, `take` writes to a temporary array first.
            np.take(column, rows, axis=0, out=staging[: len(rows)], mode="clip")
        batch = bridge.device_pool_send(self._device_pool, self._addresses, len(rows))
        return device.wrap(batch, self._leaves, len(rows))

    def __reduce__(self) -> Any:
        raise TypeError("A rollout holds its envs, so it cannot be pickled. Save its arrays.")
