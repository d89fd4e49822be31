"""Finds num_envs and num_workers by timing ever larger pools, until more gains little."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import Callable, NamedTuple

from vecenv._cli.doctor.failures import cause_of
from vecenv._cli.doctor.findings import Finding
from vecenv._cli.doctor.subject import RandomAgent, Subject
from vecenv._common import bridge
from vecenv._common.amounts import counted, size

# A larger pool must be this much faster: with more envs a worker, and with twice the workers.
_PACKING_GAIN = 1.2
_CROWDING_GAIN = 1.6
_MAX_WORKERS_A_CORE = 8
# Envs for each core. Beyond these, a batch only takes longer.
_PYTHON_PACKINGS = (4, 16, 64)
_NATIVE_PACKINGS = (8, 64, 512, 4096)
MIN_STEPS = 3


class Shape(NamedTuple):
    num_envs: int
    num_workers: int


class Trial(NamedTuple):
    rate: float  # steps a second, over all envs
    held: int | None  # by all workers


class MemoryModel(NamedTuple):
    """Bytes. The first worker also holds the imports that the others share."""

    first_worker: int
    other_worker: int
    packed_env: int
    batch_row: int

    def of(self, shape: Shape) -> int:
        others = self.other_worker * (shape.num_workers - 1)
        packed = self.packed_env * (shape.num_envs - shape.num_workers)
        return self.first_worker + others + packed + self.batch_row * shape.num_envs

    def fitted_to(self, shape: Shape, held: int) -> MemoryModel:
        """Corrects the model with the memory that a pool of this shape really held."""
        excess = held - self._replace(batch_row=0).of(shape)
        if packed := shape.num_envs - shape.num_workers:
            return self._replace(packed_env=max(0, self.packed_env + excess // packed))
        if others := shape.num_workers - 1:
            return self._replace(other_worker=max(0, self.other_worker + excess // others))
        return self._replace(first_worker=held)


def time_pool(subject: Subject, shape: Shape, seconds: float) -> Trial:
    with subject.pool(*shape) as envs:
        agent = RandomAgent(envs, batches=max(4, min(64, 4096 // shape.num_envs)))
        agent.reset(0)
        agent.step()
        most = subject.steps_allowed(shape.num_envs) - 1
        steps, began = 0, time.monotonic()
        while steps < MIN_STEPS or (steps < most and time.monotonic() < began + seconds):
            agent.step()
            steps += 1
        rate = steps * shape.num_envs / (time.monotonic() - began)
        held = [worker.private_bytes or 0 for worker in envs.stats().workers]
        return Trial(rate, sum(held) if all(held) else None)


@dataclasses.dataclass
class Search:
    cores: int
    memory_left: int  # 0: unknown
    memory_model: MemoryModel
    native_name: str | None
    against_packing: str | None
    measure: Callable[[Shape], Trial | str]  # or why the shape was not tried
    sizes: dict[Shape, int] = dataclasses.field(default_factory=dict)
    rates: dict[Shape, float] = dataclasses.field(default_factory=dict)

    def _fits(self, shape: Shape) -> bool:
        """Whether it takes at most half of the memory that is left. The rest is the learner's."""
        return self.memory_model.of(shape) <= (self.memory_left / 2 or math.inf)

    def _try(self, shape: Shape) -> str | None:
        """Times the shape, or says what stood in the way."""
        if shape.num_envs > 1 and not self._fits(shape):
            return "would take over half of the memory that is left"
        try:
            trial = self.measure(shape)
        except Exception as error:
            return f"failed ({cause_of(error)})"
        if isinstance(trial, str):
            return trial
        if trial.held:
            self.memory_model = self.memory_model.fitted_to(shape, trial.held)
        self.rates[shape] = max(trial.rate, self.rates.get(shape, 0))
        self.sizes[shape] = self.memory_model.of(shape)
        return None

    def _climb(self, best: Shape, larger: list[Shape], gain: float) -> tuple[Shape, str]:
        """The last shape that gained enough, and why the next is not it."""
        for shape in larger:
            name = f"{shape.num_envs:,} envs in {counted(shape.num_workers, 'worker')}"
            if obstacle := self._try(shape):
                return best, f"{name} {obstacle}."
            # One hiccup of the machine must not end the climb, so the better of two counts.
            if self.rates[shape] < gain * self.rates[best]:
                self._try(shape)
            ratio = self.rates[shape] / self.rates[best]
            if ratio < gain:
                return best, f"{name} were {ratio:.2f} times as fast."
            best = shape
        return best, ""

    def _packed(self, first: Shape) -> list[Shape]:
        workers = first.num_workers
        if not self.native_name:
            return [Shape(workers * each, workers) for each in _PYTHON_PACKINGS]
        counts = [workers * each for each in _NATIVE_PACKINGS]
        # The cheapest envs are not worth a worker for each core until there are many.
        return [
            Shape(count, min(workers, bridge.auto_workers((self.native_name, count))))
            for count in counts
        ]

    def _crowded(self, shape: Shape) -> list[Shape]:
        factors = (2**power for power in range(1, _MAX_WORKERS_A_CORE.bit_length()))
        return [Shape(shape.num_envs * factor, shape.num_workers * factor) for factor in factors]

    def _choose(self) -> tuple[Shape, list[str]]:
        workers = next((n for n in range(self.cores, 1, -1) if self._fits(Shape(n, n))), 1)
        best = Shape(workers, workers)
        basis = (
            f"A worker for each usable core ({self.cores})."
            if workers == self.cores
            else f"Half of the {size(self.memory_left)} that is left has room for no more "
            f"workers, though there are {self.cores} cores."
        )
        reasons = [basis]
        if obstacle := self._try(best):
            return best, [*reasons, f"This rests on cores and memory alone: the pool {obstacle}."]
        if self.against_packing:
            reasons.append(f"An env to a worker, since {self.against_packing}.")
        else:
            best, limit = self._climb(best, self._packed(best), _PACKING_GAIN)
            is_packed = best.num_envs > best.num_workers
            gain = self.rates[best] / self.rates[Shape(workers, workers)]
            reasons += [f"Packing made it {gain:.1f} times as fast." * is_packed, limit]
        if best.num_workers == self.cores:
            best, limit = self._climb(best, self._crowded(best), _CROWDING_GAIN)
            reasons.append(limit)
        if best.num_workers > self.cores:
            reasons[0] = (
                f"More workers than cores ({self.cores}), since each doubling was at least "
                f"{_CROWDING_GAIN} times as fast, as when an env waits for something."
            )
        elif best.num_workers < workers:
            reasons[0] = "So few of this env are not worth a worker for each core."
        return best, reasons

    def recommend(self) -> Finding:
        best, reasons = self._choose()
        rate, memory = self.rates.get(best), self.sizes.get(best, self.memory_model.of(best))
        speed = f"{rate:,.{0 if rate >= 100 else 1}f} steps a second, in " if rate else ""
        return Finding(
            "ok" if rate else "unknown",
            f"num_envs={best.num_envs}, num_workers={best.num_workers}: {speed}about "
            f"{size(memory)}.",
            " ".join(filter(None, reasons)),
            **best._asdict(),
            steps_per_second=rate,
            memory_bytes=memory,
            trials=[
                {**shape._asdict(), "steps_per_second": own} for shape, own in self.rates.items()
            ],
        )
