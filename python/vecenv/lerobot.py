"""The drop-in for LeRobot's LocalVectorEnv."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from vecenv._common.api_adapters import LeRobotEnv
from vecenv._common.errors import FaultError
from vecenv._learner import compatibility
from vecenv._learner.install import KEYWORDS, installed
from vecenv._learner.stats import Stats

compatibility.require_release("lerobot", "0.7")

from lerobot.sim import local_vector_env  # noqa: E402

__all__ = ["LocalVectorEnv"]


class _Workers(compatibility.CompatibilityBase):
    """LeRobot sends each env its command and then takes each result, so commands are gathered
    until the first result is asked for."""

    _SAVED_SPACES = ()
    _SAVED_COLUMNS = ("progress",)

    def __init__(self, env_fns: list[Callable[[], Any]], options: dict[str, Any]) -> None:
        options = dict(options)
        context = options.pop("context", None) or installed.get("context") or "forkserver"
        # A fresh env would give the evaluation a wrong score.
        if {**installed, **options}.get("on_fault", "restart") == "restart":
            options["on_fault"] = "replay_or_raise"
        fixed = {"copy": True, "context": context, "autoreset_mode": "Disabled", "device": None}
        self._open(LeRobotEnv, env_fns, options, **fixed)
        self.progress: list[Any] = [None] * len(env_fns)
        self.commands: dict[int, tuple[str, Any]] = {}
        self.results: dict[int, Any] = {}
        try:
            spaces = zip(self._spaces("observation_space"), self._spaces("action_space"))
            self.each = [_Env(self, env, *own) for env, own in enumerate(spaces)]
            self.read_labels()
        except BaseException:
            self._envs.close()
            raise

    def read_labels(self) -> None:
        for env, labels in zip(self.each, self._envs.call("labels:")):
            vars(env).update(labels)

    def run_commands(self) -> None:
        commands, self.commands = self.commands, {}
        envs = list(commands)
        names, values = zip(*commands.values())
        if names[0] == "reset":
            observations, infos = self._reset_some(envs, list(values), None)
            self.read_labels()
        else:
            observations, _, _, _, infos = self._step_some(envs, np.stack(values))
        rows: Any = zip(envs, observations, compatibility.own_values(infos, len(envs)))
        self.results = {env: (seen, *outcome, info) for env, seen, (info, *outcome) in rows}


class _Env:
    """Takes the place of LeRobot's handle on one env's process."""

    def __init__(self, workers: _Workers, env: int, observations: Any, actions: Any) -> None:
        self._workers, self._env = workers, env
        self.observation_space, self.action_space = observations, actions

    def ready(self) -> None:
        """The pool has waited for all of its envs."""

    def send(self, command: str, argument: Any = None) -> None:
        self._workers.commands[self._env] = command, argument

    def receive(self, refresh: bool = False) -> Any:
        if self._workers.commands:
            self._workers.run_commands()
        return self._workers.results.pop(self._env)

    def reset(self, seed: Any = None) -> Any:
        self.send("reset", seed)
        return self.receive()

    def step(self, action: Any) -> Any:
        self.send("step", action)
        return self.receive()

    def request_close(self) -> None:
        """The first `close` closes all at once."""

    def close(self) -> None:
        self._workers._envs.close()


class LocalVectorEnv(local_vector_env.LocalVectorEnv):  # type: ignore[misc,unused-ignore]
    """Steps a simulator's envs in worker processes, and replaces any worker that dies.

    It is a subclass of LeRobot's, and is tested step for step against that of LeRobot 0.7. Without
    `use_async_envs` it has no workers, and is the original. It refuses `copy`, `autoreset_mode`,
    `observation_mode`, `batch_size` and `device`.

    **After a fault**, the episodes are replayed exactly, or the fault is raised: "restart" means
    "replay_or_raise". No score ever counts an episode that was cut short.

    **It differs from the original** in raising an env's exception with its own type.

    Args:
        *args: Those of the original.
        **options: The original's keywords, and those of `vecenv.AsyncVectorEnv`, such as
            `num_workers`. The default `context` is "forkserver", as in LeRobot.
    """

    _workers: _Workers | None = None
    _envs: list[Any]
    _env_fns: list[Callable[[], Any]]

    def __init__(self, *args: Any, **options: Any) -> None:
        self._options = {name: options.pop(name) for name in KEYWORDS.keys() & options.keys()}
        super().__init__(*args, **options)

    def _build_envs(self) -> None:
        if not self.use_async_envs:
            super()._build_envs()
            return
        self._workers = _Workers(self._env_fns, self._options)
        self._envs = list(self._workers.each)
        # Left with no envs to start, the original goes on to check ours and read their limits.
        env_fns, self._env_fns = self._env_fns, []
        try:
            super()._build_envs()
        finally:
            self._env_fns = env_fns

    def _started(self) -> _Workers:
        if not self.use_async_envs:
            raise RuntimeError("There are no workers without `use_async_envs=True`.")
        if self._workers is None:
            self._build()
        assert self._workers
        return self._workers

    @property
    def worker_pids(self) -> list[int | None]:
        """The pid of each env's worker."""
        return self._started().worker_pids

    @property
    def faults(self) -> list[FaultError]:
        """The latest faults, oldest first."""
        return self._workers.faults if self._workers else []

    def stats(self, since: Stats | None = None) -> Stats:
        """Where the time and the memory go."""
        return self._started().stats(since)

    def state_dict(self) -> dict[str, Any]:
        """Saves the envs, as in `vecenv.AsyncVectorEnv`, and how far each episode has come."""
        workers = self._started()
        workers.progress[0] = self._last, self._elapsed_steps
        return workers.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> tuple[Any, Any] | None:
        """Loads the envs, as in `vecenv.AsyncVectorEnv`.

        Returns:
            The latest observations and infos, or None for a state from before the first reset.
        """
        workers = self._started()
        workers.load_state_dict(state)
        workers.read_labels()
        self._last, self._elapsed_steps = workers.progress[0]
        if not self._last:
            return None
        result = self._snapshot()
        return result.obs, result.info()
