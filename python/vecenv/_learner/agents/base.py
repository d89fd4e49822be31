"""What the two vector envs for PettingZoo share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from vecenv._common import arguments
from vecenv._common.agents import AGENTS, STATUS, places_of
from vecenv._learner.dlpack import to_host
from vecenv._learner.front import Front
from vecenv._learner.pool import interruptible
from vecenv._learner.vector_env import AsyncVectorEnv, Infos, Options, Step

_Self = TypeVar("_Self", bound="AgentVectorEnv")
_CLASSES = {"parallel": "ParallelVectorEnv", "AEC": "AECVectorEnv"}


class AgentVectorEnv(Front):
    """It keeps each env's latest status, which tells the agents that must act."""

    _API: str
    _status: Any

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]] | AsyncVectorEnv, **options: Any
    ) -> None:
        if isinstance(env_fns, AsyncVectorEnv):
            if options:
                raise TypeError(f"Give {', '.join(options)} to the vector env that you pass.")
            self._adopt(env_fns)
            return
        envs = AsyncVectorEnv(env_fns, **options)
        try:
            self._adopt(envs)
        except BaseException:
            envs.close()
            raise

    def _adopt(self, envs: AsyncVectorEnv) -> None:
        self.metadata = dict(envs.metadata)
        api, agents, *details = self.metadata.pop(AGENTS, (None, ()))
        if api != self._API:
            found = f"have PettingZoo's {api} API" if api else "are not PettingZoo's"
            use = f"pettingzoo.{_CLASSES[api]}" if api else "AsyncVectorEnv"
            raise TypeError(f"These envs {found}, so they need vecenv.{use}.")
        self._envs = envs
        self.num_envs: int = envs.num_envs
        self.render_mode = envs.render_mode
        self.possible_agents: list[Any] = list(agents)
        self._places = places_of(agents)
        self._all_envs = np.arange(self.num_envs)
        envs._outcomes.shapes.update(terminated=(len(agents),), truncated=(len(agents),))
        self._set_up(*details)

    def _set_up(self, *details: Any) -> None:
        raise NotImplementedError

    def _checked(self, actions: Any, envs: Any) -> Any:
        """The actions of these envs, as the pool takes them."""
        raise NotImplementedError

    def _present(self, observations: Any, infos: Infos, status: Any) -> Any:
        """Completes `infos`, and returns the caller's observations."""
        raise NotImplementedError

    def _outcomes(self, step: Step, before: Any) -> tuple[Any, Any, Any]:
        raise NotImplementedError

    def _status_of_cut(self, before: Any) -> Any:
        raise NotImplementedError

    def _space_of(self, agent: Any, space: Any, is_shared: bool = False) -> Space[Any]:
        if agent not in self._places:
            raise KeyError(f"There is no agent {agent!r}. The envs have {self.possible_agents}.")
        own: Space[Any] = space if is_shared else space[str(agent)]
        return own

    def _by_agent(self, batches: Mapping[str, Any]) -> dict[Any, Any]:
        return {agent: batches[str(agent)] for agent in self._places}

    def _take_status(self, infos: Infos, envs: Any, keeps_others: bool = False) -> Any:
        """A row has none if a reset left it out, or if its game is over or was cut short."""
        status, has_status = infos.pop(STATUS, None), infos.pop(f"_{STATUS}", None)
        if status is None or not has_status.all():
            whole = self._status[envs] if keeps_others else self._status_of_cut(self._status[envs])
            if status is not None:
                whole[has_status] = status[has_status]
            status = whole
        self._status[envs] = status
        return status

    def _present_reset(self, result: tuple[Any, Infos], keeps_others: bool) -> tuple[Any, Infos]:
        observations, infos = result
        status = self._take_status(infos, self._all_envs, keeps_others)
        return self._present(observations, infos, status), infos

    def _present_step(self, step: Step, is_recv: bool = False) -> Step:
        infos = step[4]
        envs = infos["env_id"] if is_recv else self._all_envs
        outcomes = self._outcomes(step, self._status[envs])
        status = self._take_status(infos, envs)
        return self._present(step[0], infos, status), *outcomes, infos

    @interruptible
    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Any, Infos]:
        """Resets the envs, as `vecenv.AsyncVectorEnv` does."""
        return self._present_reset(self._envs.reset(seed=seed, options=options), keeps_others=True)

    @interruptible
    def step(self, actions: Any) -> Step:
        """Steps every env.

        Raises:
            ValueError: An action is for an unknown agent, or one that is needed is missing. No env
                was stepped.
        """
        return self._present_step(self._envs.step(self._checked(to_host(actions), self._all_envs)))

    def step_async(self, actions: Any) -> None:
        """Starts a step."""
        self._envs.step_async(self._checked(to_host(actions), self._all_envs))

    @interruptible
    def step_wait(self, timeout: float | None = None) -> Step:
        """Waits for the step. After a timeout it is still pending."""
        return self._present_step(self._envs.step_wait(timeout))

    def async_reset(self, seed: Any = None, options: Options = None, env_ids: Any = None) -> None:
        """Starts a reset whose results come from `recv`."""
        self._envs.async_reset(seed, options, env_ids)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Starts a step of the envs in `env_ids`, or of all."""
        envs = self._all_envs
        if env_ids is not None:
            envs = arguments.env_ids(to_host(env_ids), self.num_envs)
            for env in envs[envs >= self.num_envs].tolist():
                raise ValueError(f"There is no env {env}: the ids end at {self.num_envs - 1}.")
        if len(envs):
            self._envs.send(self._checked(to_host(actions), envs), envs)

    @interruptible
    def recv(self, timeout: float | None = None) -> Step:
        """Returns the first `batch_size` envs that are ready, named by `infos["env_id"]`."""
        return self._present_step(self._envs.recv(timeout), is_recv=True)

    def state(self) -> Any:
        """Every env's global `state()`, as a batch. A server needs `--allow-call state`."""
        return _stacked(self._envs.call("state"))

    def state_dict(self, env_ids: Any = None) -> dict[str, Any]:
        """Saves the envs, as `vecenv.AsyncVectorEnv` does."""
        return self._envs.state_dict(env_ids)

    @interruptible
    def load_state_dict(
        self, state: Mapping[str, Any], env_ids: Any = None, strict: bool = True
    ) -> tuple[Any, Infos]:
        """Loads envs, and returns every env's latest observations and infos."""
        result = self._envs.load_state_dict(state, env_ids, strict)
        return self._present_reset(result, keeps_others=False)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, or reads an attribute."""
        return self._envs.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute."""
        return self._envs.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute, from a list or tuple with a value for each env, or one for all."""
        self._envs.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self._envs.render()

    def close(self, **options: Any) -> None:
        """Closes the envs and ends the workers."""
        self._envs.close(**options)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def has_a_game_in_each_row(envs: Any) -> bool:
    """Then a row's flags tell when an agent ends, which is not when its episode does."""
    is_bare_pool = isinstance(envs, VectorEnv) and AGENTS in envs.unwrapped.metadata
    return is_bare_pool or isinstance(envs, AgentVectorEnv)


def _stacked(states: Sequence[Any]) -> Any:
    first = states[0]
    if isinstance(first, Mapping):
        return {key: _stacked([own[key] for own in states]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_stacked, zip(*states)))
    return np.stack(states)
