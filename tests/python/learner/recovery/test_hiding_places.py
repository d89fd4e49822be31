"""Random envs, with state in random places and random effects, killed at random moments."""

import random

import numpy as np
import pytest

from support import Levels, kill_with_standby, kill_worker, standbys_of
from support.hiding_places import EFFECTS, IN_MEMORY, PLACES, TO_FILES, Collector, rows_in
from support.matrices import some_of


class Generated(Levels):
    """Each row is a number that the learner gave for that step alone."""

    def __init__(self, places, effects, name, length):
        draws = [PLACES[place]() for place in places]
        self.writers = [EFFECTS[effect](f"{name}-{effect}") for effect in effects]
        super().__init__(lambda: sum(draw() for draw in draws), length=length)

    def step(self, action):
        for write, _ in self.writers:
            write(int(action))
        return super().step(action)

    def skip_a_level(self):
        return self.draw()

    def close(self):
        for _, close in self.writers:
            close()


def every_row(name, effect, collected):
    if effect == "socket":
        return collected[f"{name}-{effect}"]
    return rows_in(f"{name}-{effect}", effect)


@pytest.mark.mostly_long
@pytest.mark.parametrize("seed", some_of(range(400), 40))
def test_exact_means_the_twins_results_and_nothing_happens_twice(make, seed):
    chance = random.Random(seed)
    places = chance.sample(sorted(PLACES if seed % 2 else IN_MEMORY), chance.randint(1, 3))
    usable = sorted(set(EFFECTS) - {"shell"})
    effects = chance.sample(usable, chance.randint(0, 2))
    lengths = [chance.randint(2, 9) for _ in range(2)]
    options = {
        "num_workers": chance.choice([1, 2]),
        "autoreset_mode": chance.choice(["NextStep", "SameStep"]),
        "replay_bytes": chance.choice([4000, 2**28]),
        "max_restarts": 20,
    }

    def pool(name):
        return make(
            [lambda i=i: Generated(places, effects, f"{name}{i}", lengths[i]) for i in range(2)],
            **options,
        )

    collector = Collector()
    disturbed, calm = pool("killed"), pool("calm")
    disturbed.reset(seed=0), calm.reset(seed=0)
    kills = chance.sample(range(80), 3)
    faults, has_lost_a_standby = [], False
    for step in range(110):
        ours, theirs = (envs.step(np.full(2, step))[:4] for envs in (disturbed, calm))
        if chance.random() < 0.05:
            ours, theirs = (
                (*results, envs.call("skip_a_level"))
                for results, envs in ((ours, disturbed), (theirs, calm))
            )
        if all(fault.exact for fault in faults):
            np.testing.assert_equal(ours, theirs)
        if step in kills:
            env = chance.randrange(2)
            both = chance.random() < 0.25 and bool(standbys_of(disturbed, env))
            has_lost_a_standby |= both
            faults.append((kill_with_standby if both else kill_worker)(disturbed, env))
    disturbed.close(), calm.close()
    collected = collector.finish()

    is_exact = all(fault.exact for fault in faults)
    if {*places} <= {*IN_MEMORY} and {*effects} <= {*TO_FILES} and not has_lost_a_standby:
        assert is_exact, faults
    for effect in effects:
        for env in range(2):
            rows = every_row(f"killed{env}", effect, collected)
            assert rows == sorted(set(rows)), effect
            assert not is_exact or rows == every_row(f"calm{env}", effect, collected), effect
