"""A run whose workers are killed gives the same data as one that was left alone."""

import contextlib
import random
import subprocess

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import vecenv
from support import (
    ROOT,
    Counter,
    Curriculum,
    Dial,
    assert_same_step,
    be_killed,
    kill_worker,
    make_from,
    step_both,
)
from support.conformance import case, over_the_network
from support.versions import needs

with contextlib.suppress(ModuleNotFoundError):
    import ale_py

    gymnasium.register_envs(ale_py)

PHASES = ("start", "idle", "reset", "step", "call", "replay")
NUM_ENVS = 3
pytestmark = pytest.mark.filterwarnings("ignore")


class Trigger:
    """Once armed for a phase, it kills the first worker to get there."""

    def __init__(self):
        self.dials = {phase: Dial(f"trigger-{phase}") for phase in PHASES}

    def arm(self, phase):
        self.dials[phase].set(1)

    def is_armed(self):
        return any(dial.get() for dial in self.dials.values())

    def fire(self, phase):
        dial = self.dials["replay" if vecenv.is_replaying() else phase]
        if dial.get():
            dial.set(0)
            be_killed()


class Victim(gymnasium.Wrapper):
    """Dies once the env under it has done its work."""

    def __init__(self, env, fire):
        super().__init__(env)
        self.fire = fire
        fire("start")

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.fire("reset")
        return result

    def step(self, action):
        result = self.env.step(action)
        self.fire("step")
        return result

    def draw(self):
        number = self.unwrapped.np_random.random()
        self.fire("call")
        return number


class Average:
    def __init__(self):
        self.values = np.zeros(3)
        self.count = 0


class Curiosity(gymnasium.Wrapper):
    """A user's own wrapper, with state of many kinds."""

    def __init__(self, env):
        super().__init__(env)
        self.visits = {}
        self.seen = set()
        self.average = Average()
        self.view = self.average.values

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        cell = tuple(np.round(observation, 1).tolist())
        self.visits[cell] = self.visits.get(cell, 0) + 1
        self.seen.add(cell[0])
        self.view[self.average.count % 3] += observation[0]
        self.average.count += 1
        reward += 1 / self.visits[cell] + len(self.seen) + self.average.values.sum()
        return observation, reward, terminated, truncated, {**info, "count": self.average.count}


def short(name, **kwargs):
    return lambda: gymnasium.make(name, max_episode_steps=9, **kwargs)


def normalized_cheetah():
    env = wrappers.RecordEpisodeStatistics(short("HalfCheetah-v5")())
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def preprocessed_breakout():
    env = gymnasium.make("ALE/Breakout-v5", frameskip=1)
    env = wrappers.AtariPreprocessing(env, terminal_on_life_loss=True)
    return wrappers.TimeLimit(wrappers.FrameStackObservation(env, 4), 9)


FACTORIES = {
    "CartPole": short("CartPole-v1"),
    "Pendulum": short("Pendulum-v1"),
    "FrozenLake": short("FrozenLake-v1"),
    "Blackjack": short("Blackjack-v1"),
    "LunarLander": short("LunarLander-v3", enable_wind=True),
    "Ant": short("Ant-v5"),
    "normalized HalfCheetah": normalized_cheetah,
    "Pong": lambda: gymnasium.make("ALE/Pong-v5", max_episode_steps=30),
    "Curriculum": Curriculum,
    "Curiosity": lambda: Curiosity(short("CartPole-v1")()),
}
OTHER_FACTORIES = {
    "Acrobot": short("Acrobot-v1"),
    "MountainCar": short("MountainCarContinuous-v0"),
    "Taxi": short(next(name for name in gymnasium.registry if name.startswith("Taxi"))),
    "Hopper": short("Hopper-v5"),
    "Reacher": short("Reacher-v5"),
    "preprocessed Breakout": preprocessed_breakout,
}
# A new Python has no builds of these for a while.
SIMULATORS = {"LunarLander": "Box2D", "Pong": "ale_py", "preprocessed Breakout": "ale_py"}


def each_of(factories):
    cases = [pytest.param(name, marks=needs(SIMULATORS.get(name))) for name in factories]
    return pytest.mark.parametrize("name", cases)


def run_with_kills(make, factory, source, **options):
    trigger = Trigger()

    def victims(fire):
        return [lambda own=own: Victim(factory(), own) for own in (str, fire, str)]

    disturbed = make_from(source, make, victims(trigger.fire), max_restarts=10, **options)
    calm = make(victims(str), **options)
    calm.action_space.seed(0)
    assert_same_step(disturbed.reset(seed=1), calm.reset(seed=1))
    # A standby runs no factory.
    in_recovery = ["replay"] if source == "standby" else ["start", "replay"]
    for phases in (["step"], ["reset"], ["call"], in_recovery):
        for _ in range(11):
            step_both(disturbed, calm)
        for phase in phases:
            trigger.arm(phase)
        # A standby that was taken just now has nothing to replay.
        while phases is in_recovery and trigger.is_armed():
            step_both(disturbed, calm)
            kill_worker(disturbed, 1)
        assert disturbed.call("draw") == calm.call("draw")
        while trigger.is_armed():
            step_both(disturbed, calm)
    for _ in range(40):
        step_both(disturbed, calm)
    faults = disturbed.faults
    phases = [fault.phase for fault in faults if fault.phase != "idle"]
    assert phases == ["step", "reset", "call", *in_recovery]
    # Victim does not declare its checkpoints complete.
    assert {(type(fault), fault.recovery, fault.source, fault.exact) for fault in faults} == {
        (vecenv.WorkerKilledError, "replayed", source, source != "checkpoint")
    }
    assert max(fault.steps_compared for fault in faults) > 0


@pytest.mark.mostly_long
@pytest.mark.parametrize("num_workers", [None, 1])
@each_of(FACTORIES)
def test_kills_in_every_phase_change_nothing(make, mode, name, num_workers, source):
    run_with_kills(make, FACTORIES[name], source, autoreset_mode=mode, num_workers=num_workers)


@pytest.mark.mostly_long
@each_of(OTHER_FACTORIES)
def test_more_envs(make, name):
    run_with_kills(make, OTHER_FACTORIES[name], "checkpoint", num_workers=1)


@pytest.mark.parametrize("num_workers", [1, NUM_ENVS])
@pytest.mark.parametrize("name", ["native/CartPole-v1", "native/Synthetic-v0"])
def test_native_envs(closing, mode, name, num_workers):
    """The C tests' sweeps kill a native worker at every function call of every phase."""
    disturbed, calm = (
        closing(vecenv.make_vec(name, NUM_ENVS, autoreset_mode=mode, num_workers=num_workers))
        for _ in range(2)
    )
    assert_same_step(disturbed.reset(seed=1), calm.reset(seed=1))
    for _ in range(5):
        kill_worker(disturbed, 1)
        for _ in range(210):
            step_both(disturbed, calm)
    assert [(fault.recovery, fault.exact) for fault in disturbed.faults] == [("replayed", True)] * 5


def test_a_plug_in_that_cannot_be_saved_is_replayed_from_a_seeded_reset(closing, mode):
    build = ["cc", "-shared", "-fPIC", f"-I{ROOT}/include", f"{ROOT}/examples/corridor.c"]
    subprocess.check_call([*build, "-o", "corridor.so"])
    disturbed, calm = (
        closing(vecenv.make_vec("corridor.so", 4, length=2, autoreset_mode=mode)) for _ in range(2)
    )
    for seed in range(2):
        assert_same_step(disturbed.reset(seed=seed), calm.reset(seed=seed))
        for _ in range(50):
            step_both(disturbed, calm)
        fault = kill_worker(disturbed, 0)
        assert fault.recovery == "replayed" and 25 <= fault.steps_compared <= 200
        step_both(disturbed, calm)


class Unseeded(Counter):
    def __init__(self):
        super().__init__(length=4)
        generator = np.random.default_rng()
        self.hidden = lambda: generator.integers(2**30)
        self.constant = np.random.randint(2**30) + random.randrange(2**30) + self.hidden()

    def step(self, action):
        observation, _, *rest = super().step(action)
        draws = np.random.default_rng().random(), np.random.random(), random.random()
        return observation, self.constant + sum(draws), *rest


@pytest.mark.mostly_long
@pytest.mark.parametrize("num_workers", [None, 1])
def test_an_env_that_nobody_seeded(make, context, num_workers, source):
    envs = make_from(source, make, Unseeded, 3, context=context, num_workers=num_workers)
    envs.reset()
    rewards = []
    for _ in range(3):
        rewards += [envs.step([0] * 3)[1] for _ in range(6)]
        # Before a checkpoint that may be partial, the factory draws afresh: another constant.
        fault = kill_worker(envs, 1)
        assert fault.exact == (source != "checkpoint")
        assert fault.recovery == "replayed" or not fault.exact
    rewards = np.concatenate([*rewards, make(Unseeded, 3).reset()[0][:, 0]])
    assert len(set(rewards[rewards != 0])) == np.count_nonzero(rewards)


def test_variable_size_observations_and_discarded_steps(make, source):
    class Words(Counter):
        observation_space = spaces.Text(99)

        def reset(self, **kwargs):
            self.text = str(super().reset(**kwargs)[0][0])
            return self.text, {}

        def step(self, action):
            self.total = getattr(self, "total", 0) + 1
            return f"{self.text}{self.total}", 0, False, False, {}

    disturbed, calm = make_from(source, make, Words), make(Words)
    for envs in (disturbed, calm):
        envs.reset(seed=0)
        envs.step_async([0] * 4)
        envs._pool.abandon()
        envs.reset()
        envs.step([0] * 4)
    assert kill_worker(disturbed, 0).recovery == "replayed"
    assert_same_step(disturbed.step([0] * 4), calm.step([0] * 4))


@pytest.mark.parametrize("largest", [255, 256, -1])
def test_actions_of_any_size_come_back_in_a_large_worker(make, largest):
    class Sum(Counter):
        def step(self, action):
            self.state[1] += action
            return self.state, 0, False, False, {}

    envs = make_from("repeat", make, Sum, 20, num_workers=1)
    envs.reset()
    actions = np.array([*range(19), largest])
    envs.step(actions)
    assert kill_worker(envs, 0).steps_compared == 20
    assert (envs.step(actions)[0][:, 1] == 2 * actions).all()


test_over_the_network = over_the_network(
    *(
        case(
            test_kills_in_every_phase_change_nothing,
            name=name,
            mode=mode,
            num_workers=None,
            source=source,
        )
        for name, mode, source in [
            ("normalized HalfCheetah", "SameStep", "checkpoint"),
            ("Curriculum", "NextStep", "standby"),
            ("Curriculum", "SameStep", "repeat"),
        ]
    ),
    case(test_an_env_that_nobody_seeded, context=None, num_workers=None, source="repeat"),
)
