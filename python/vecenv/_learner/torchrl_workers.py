"""The pool behind `vecenv.torchrl.ParallelEnv`. Importing it imports TorchRL.

TorchRL's class sends each env a command on its channel, and then waits. The commands are gathered
here, and run as one request. With buffers, inputs are read from them and results written to them.
Without, each command holds a tensordict, and so does its reply.
"""

from __future__ import annotations

import functools
from typing import Any

import gymnasium
import numpy as np
import torch

from vecenv._common.bridge import Op
from vecenv._common.torchrl_adapters import Columns, adapted, from_plain, to_plain
from vecenv._learner import compatibility

# For each of some envs. torchrl_adapters.py describes them.
Requests = dict[int, list[Any]]


def columns_of(env: Any) -> Columns:
    """For a batched env that has made its buffers."""
    outputs = [*env._env_obs_keys, *env.reward_keys, *sorted(env.done_keys, key=str)]
    states = [key for key in env.state_spec.keys(True, True) if key not in outputs]
    first = env.shared_tensordicts[0]
    tensors = [*map(first["next"].get, outputs), *map(first.get, states)]
    arrays = [tensor.numpy(force=True) for tensor in tensors]
    boxes = [gymnasium.spaces.Box(0, 1, array.shape, array.dtype.type) for array in arrays]
    return Columns(list(env._env_input_keys), outputs, states, gymnasium.spaces.Tuple(boxes))


def _last(key: Any) -> str:
    return str(key if isinstance(key, str) else key[-1])


def _write(buffers: list[Any], envs: Any, columns: Any) -> None:
    for buffer, column in zip(buffers, columns):
        if isinstance(buffer, np.ndarray):
            buffer[envs] = column
        elif buffer is not None:
            buffer[envs] = torch.as_tensor(column, device=buffer.device)


def _writable(tensor: Any) -> Any:
    """NumPy assigns several times faster."""
    return tensor.numpy() if tensor is not None and tensor.is_cpu else tensor


class Channel:
    """Takes the place of the pipe to one env's process."""

    def __init__(self, workers: Workers, env: int) -> None:
        self._workers, self._env = workers, env

    def send(self, message: tuple[Any, Any]) -> None:
        self._workers.commands[self._env] = message

    def recv(self) -> Any:
        self._workers.run_commands()
        return self._workers.replies.pop(self._env)


class Workers(compatibility.CompatibilityBase):
    _SAVED_SPACES = ()

    def __init__(
        self,
        env: Any,
        factories: list[Any],
        options: dict[str, Any],
        accelerate: bool,
        **fixed: Any,
    ) -> None:
        self._columns = columns = columns_of(env) if env._use_buffers else None
        self.commands: dict[int, tuple[Any, Any]] = {}
        self.replies: dict[int, Any] = {}
        if columns:
            self._buffers = buffers = env.shared_tensordict_parent
            keys = [*columns.outputs, *columns.states]
            self._next = [_writable(buffers["next"].get(key)) for key in columns.outputs]
            self._root = [
                None if key in env.reward_keys else _writable(buffers.get(key)) for key in keys
            ]
            self._only_input = buffers.get(columns.inputs[0]) if len(columns.inputs) == 1 else None
        adapter = functools.partial(
            adapted, columns=columns, threads=env.num_sub_threads, accelerate=accelerate
        )
        self._open(adapter, factories, options, autoreset_mode="Disabled", device=None, **fixed)
        self._resets_itself = self._envs.call("is_resetting_itself:")

    def adopt_specs(self, env: Any) -> None:
        metadata = env.meta_data if isinstance(env.meta_data, list) else None
        self._devices = [own.device for own in metadata or [env.meta_data] * env.num_workers]
        self._rewards, self._dones = env.full_reward_spec, env.full_done_spec
        self._reset_keys = env.reset_keys

    def run_commands(self) -> None:
        commands, self.commands = self.commands, {}
        if not commands:
            return
        envs = list(commands)
        names, data = zip(*commands.values())
        if names[0] == "reset":
            self._reset(envs, data)
        elif names[0] not in ("step", "step_and_maybe_reset"):
            values = self._ask(Op.CALL, "dispatch:", envs, [[names[0], data[0]], {}])
            reply = "seeded" if names[0] == "seed" else "done"
            self.replies = {env: (reply, value) for env, value in zip(envs, values)}
        elif self._columns:
            self._step_buffers(envs, data, then_resets=names[0] != "step")
        else:
            self._step_tensordicts(envs, data)

    def _rows(self, envs: list[int]) -> Any:
        return slice(None) if self._is_everyone(envs) else envs

    def _cut_values(self, env: int) -> Any:
        """The rewards and flags of an episode that a fault has cut short."""
        values = self._dones[env].zero()
        for key in self._dones[env].keys(True, True):
            values[key].fill_(_last(key) != "terminated")
        return values.update(self._rewards[env].zero())

    def _step_tensordicts(self, envs: list[int], data: Any) -> None:
        requests = [["step", to_plain(own), {}] for own in data]
        results, _, _, is_cut, _ = self._step_some(envs, requests)
        self._reply(envs, results)
        for row in np.flatnonzero(is_cut).tolist():
            self.replies[envs[row]].update(self._cut_values(envs[row]))

    def _reply(self, envs: list[int], results: Any) -> None:
        for env, plain in zip(envs, results):
            self.replies[env] = from_plain(plain, self._devices[env])

    def _request(self, env: int, data: dict[str, Any], then_resets: bool) -> list[Any]:
        assert self._columns
        own = self._buffers[env]
        given = own.select(*self._columns.inputs)
        if passed := data.get("next_td_passthrough_keys"):
            given["next"] = own["next"].select(*passed, strict=False)
        is_whole = then_resets and self._resets_itself[env]
        return ["step_and_maybe_reset" if is_whole else "step", to_plain(given), {}]

    def _step_buffers(self, envs: list[int], data: Any, then_resets: bool) -> None:
        rows = self._rows(envs)
        if self._only_input is None or any(data) or (then_resets and any(self._resets_itself)):
            actions: Any = [self._request(env, own, then_resets) for env, own in zip(envs, data)]
        else:
            actions = self._only_input.numpy(force=True)[rows]
        columns, _, is_done, is_cut, infos = self._step_some(envs, actions)
        _write(self._next, rows, columns)
        _write(self._root, rows, columns)
        if infos:
            for env, own in zip(envs, compatibility.own_values(infos, len(envs))):
                _write(self._root, env, own[0] if own else ())
        resets: Requests = {}
        for row in np.flatnonzero(is_done | is_cut).tolist():
            env = envs[row]
            resets[env] = ["reset" if is_cut[row] else "maybe_reset", None, {}]
            if is_cut[row]:
                self._buffers["next"][env].update_(self._cut_values(env))
        if then_resets:
            self._run_resets(resets)

    def _reset(self, envs: list[int], data: Any) -> None:
        whole: Requests = {}
        partial: Requests = {}
        for env, (given, keywords) in zip(envs, data):
            if self._columns:
                given = self._buffers[env].select(*given, strict=False) if given else None
            keys = [] if given is None else ["_reset"] if "_reset" in given else self._reset_keys
            is_whole = all(given.get(key, torch.tensor(True)).all() for key in keys)
            (whole if is_whole else partial)[env] = ["reset", to_plain(given), keywords]
        self._run_resets(whole)
        if partial:
            # To the pool it is a step: some episodes go on, and a fault must not end them unseen.
            self._adopt(list(partial), self._step_some(list(partial), list(partial.values()))[0])

    def _run_resets(self, requests: Requests) -> None:
        if requests:
            options = [{"request": request} for request in requests.values()]
            self._adopt(list(requests), self._reset_some(list(requests), None, options)[0])

    def _adopt(self, envs: list[int], results: Any) -> None:
        if self._columns:
            _write(self._root, self._rows(envs), results)
        else:
            self._reply(envs, results)

    def load_episodes(self, state: Any, envs: list[int]) -> list[Any]:
        """Returns the latest tensordict of each of `envs`."""
        results, _ = self.load_state_dict(state, envs)
        if not self._columns:
            return [from_plain(results[env], self._devices[env]) for env in envs]
        for buffers in (self._root, self._next):
            _write(buffers, envs, [column[envs] for column in results])
        return [self._buffers[env].exclude("next").clone() for env in envs]
