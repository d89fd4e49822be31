"""The env host under a vecenv-server, where values cross the network as plain data."""

from typing import Any

from vecenv._common import named_envs, wire_values
from vecenv._common.spaces import Description, describe_in_full
from vecenv._worker.host import EnvHost


def _exception_type(name: str) -> type[BaseException]:
    kind = named_envs.find(name if ":" in name else f"builtins:{name}")
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        raise TypeError(f"--restart-on takes an exception type, which {name} is not.")
    return kind


class ServedHost(EnvHost):
    takes_pickles = False
    dumps = staticmethod(wire_values.dumps)
    _description_of = staticmethod(wire_values.describe_error)

    def _load_restart_on(self) -> tuple[type[BaseException], ...]:
        return tuple(map(_exception_type, self._plan.restart_on))

    def _describe(self, env_in_pool: int, made: Any) -> Description:
        """In full for every env, since the server compares their spaces."""
        self._load_restart_on()
        rewards = self._reward_traits(made)
        if rewards:
            rewards["reward_space"] = describe_in_full(rewards["reward_space"], is_action=False)
        return {
            **rewards,
            "observation_space": describe_in_full(made.observation_space, is_action=False),
            "action_space": describe_in_full(made.action_space, is_action=True),
            "metadata": self._portable_metadata(made),
            "render_mode": made.render_mode,
        }
