"""A worker's global generators behave as they do in any process."""

import copy
import random

from support import Counter


def test_a_copy_of_the_global_generator_draws_on_its_own(make):
    def draw():
        random.seed(1)
        first, other = random.gauss(0, 1), copy.deepcopy(random.gauss)
        return [first, other(0, 1), random.gauss(0, 1), other(0, 1), random.gauss(0, 1)]

    class Drawing(Counter):
        def draws(self):
            return draw()

    assert make(Drawing, 1).call("draws") == (draw(),)
