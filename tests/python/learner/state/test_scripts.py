"""A script that defines its own env goes on when it is run again."""

import pytest

from support import Counter, run_script

SCRIPT = """
import dataclasses, enum, pickle, sys
from pathlib import Path
import vecenv
from support import Counter

class Mode(enum.Enum):
    EASY, HARD = 1, 2

@dataclasses.dataclass
class Unit:
    mode: Mode

def bonus(unit):
    return unit.mode is Mode.HARD

class Game(Counter):
    vecenv_complete, vecenv_mid_episode = True, {is_direct}
    mode = None

    def reset(self, **arguments):
        self.unit, self.rule = Unit(Mode.HARD), bonus
        return super().reset(**arguments)

    def step(self, action):
        checks = [
            isinstance(self.unit, Unit),
            self.unit.mode is Mode.HARD,
            self.rule(Unit(Mode.HARD)),
            self.mode is Mode.EASY,
            self.options["mode"] is Mode.EASY,
        ]
        observation, _, *rest = super().step(action)
        return observation, float("".join("01"[own] for own in checks)), *rest

if __name__ == "__main__":
    envs = vecenv.AsyncVectorEnv([Game] * 2, context="{context}", num_workers=1)
    if Path("state").exists():
        assert envs.load_state_dict(pickle.loads(Path("state").read_bytes()))[1]["exact"].all()
    else:
        envs.set_attr("mode", Mode.EASY)
        envs.reset(seed=0, options=dict(mode=Mode.EASY))
    print(*envs.step([0, 0])[1])
    Path("state").write_bytes(pickle.dumps(envs.state_dict()))
"""


@pytest.mark.parametrize("is_direct", [False, True])
@pytest.mark.parametrize("contexts", [("fork", "fork", "spawn"), ("forkserver", "forkserver")])
def test_loaded_values_are_of_the_new_scripts_own_classes(contexts, is_direct):
    for context in contexts:
        output = run_script(SCRIPT.format(context=context, is_direct=is_direct))
        assert output.split() == ["11111.0"] * 2


def test_a_subclass_that_is_sent_as_a_copy_keeps_its_declaration(make):
    class Base(Counter):
        vecenv_complete = True

    class Heir(Base):
        vecenv_complete = True

    class Silent(Base):
        pass

    envs = make([Heir, Silent], context="forkserver")
    assert envs.load_state_dict(envs.state_dict())[1]["exact"].tolist() == [True, False]
