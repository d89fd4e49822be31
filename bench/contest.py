"""Runs one workload's contenders in turn, and records what each did in every round."""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from entrant import ContenderError, Entrant
from summary import speed
from workloads import CORES, Contender, Settings, Workload

Record = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    rounds: int
    turn_seconds: float = 0.15
    warm_up_seconds: float = 0.05
    first_warm_up_seconds: float = 0.3
    trial_rounds: int = 5
    idle_seconds: float = 1.0


class Contest:
    def __init__(self, workload: Workload, plan: Plan, peers: Path | None) -> None:
        self._workload = workload
        self._plan = plan
        self._peers = peers
        self._records: dict[str, Record] = {
            contender.name: {
                "name": contender.name,
                "library": contender.library,
                "is_peer": contender.venv is not None,
                "note": contender.note,
                "task": asdict(contender.task or workload.task),
                "settings": contender.candidates[0],
                "failure": None,
                "rounds": [],
            }
            for contender in workload.contenders
        }

    def run(self) -> list[Record]:
        if self._workload.group == "start-up":
            self._start_in_turn()
        else:
            self._step_in_turn()
        if self._workload.is_weighed and self._workload.group not in ("start-up", "scaling"):
            self._weigh_alone()
        return list(self._records.values())

    def _remaining(self) -> list[Contender]:
        return [c for c in self._workload.contenders if not self._records[c.name]["failure"]]

    @contextlib.contextmanager
    def _recording(self, contender: Contender) -> Iterator[Record]:
        record = self._records[contender.name]
        try:
            yield record
        except ContenderError as error:
            record["failure"] = str(error)

    def _enter(self, contender: Contender, settings: Settings) -> contextlib.closing[Entrant]:
        return contextlib.closing(Entrant(contender, settings, self._peers))

    def _take_turn(self, entrant: Entrant) -> Record:
        return entrant.take_turn(self._plan.warm_up_seconds, self._plan.turn_seconds)

    def _warm_up(self, entrant: Entrant) -> None:
        entrant.take_turn(self._plan.first_warm_up_seconds, self._plan.warm_up_seconds)

    def _start_candidates(self, stack: contextlib.ExitStack) -> dict[str, list[Entrant]]:
        """Several at once, since these starts are not timed and imports take most of them."""
        candidates: dict[str, list[Entrant]] = {}
        for contender in self._remaining():
            with self._recording(contender):
                candidates[contender.name] = [
                    stack.enter_context(self._enter(contender, settings))
                    for settings in contender.candidates
                ]

        def start(entrant: Entrant) -> None:
            with self._recording(entrant.contender):
                entrant.start(self._workload.task)

        threads = ThreadPoolExecutor(CORES)
        try:
            list(threads.map(start, itertools.chain(*candidates.values())))
        finally:
            # After Ctrl-C, the starts under way end when the stack kills their processes.
            threads.shutdown(wait=False, cancel_futures=True)
        return candidates

    def _keep_fastest(self, candidates: list[Entrant], record: Record) -> Entrant:
        for entrant in candidates:
            self._warm_up(entrant)
        if len(candidates) == 1:
            return candidates[0]
        speeds: dict[Entrant, list[float]] = {entrant: [] for entrant in candidates}
        for entrant in candidates * self._plan.trial_rounds:
            speeds[entrant].append(speed(self._take_turn(entrant)))
        record["trials"] = [
            {"settings": entrant.settings, "steps_per_second": figures}
            for entrant, figures in speeds.items()
        ]
        *slower, fastest = sorted(speeds, key=lambda entrant: statistics.median(speeds[entrant]))
        for entrant in slower:
            entrant.close()
        return fastest

    def _step_in_turn(self) -> None:
        with contextlib.ExitStack() as stack:
            candidates = self._start_candidates(stack)
            entrants = {}
            for contender in self._remaining():
                with self._recording(contender) as record:
                    entrant = self._keep_fastest(candidates[contender.name], record)
                    entrant.ask("forget_latencies")
                    record.update(settings=entrant.settings, versions=entrant.ask("versions"))
                    entrants[contender.name] = entrant
            # A new order in each round, so that nobody always inherits the same one's caches.
            draws = random.Random(0)
            for _ in range(self._plan.rounds):
                remaining = self._remaining()
                for contender in draws.sample(remaining, len(remaining)):
                    with self._recording(contender) as record:
                        record["rounds"].append(self._take_turn(entrants[contender.name]))
            for contender in self._remaining():
                with self._recording(contender) as record:
                    record["p99_seconds"] = entrants[contender.name].ask("p99_seconds")

    def _run_alone(self, contender: Contender, idles: bool) -> Record:
        """In a new process with no other contender alive, since PSS divides what they share."""
        with self._enter(contender, self._records[contender.name]["settings"]) as entrant:
            figures: Record = {"start_seconds": entrant.start(self._workload.task)}
            self._warm_up(entrant)
            figures["pss_bytes"] = entrant.pss_bytes()
            if idles:
                figures["idle_cores"] = entrant.idle_cores(self._plan.idle_seconds)
            self._records[contender.name]["versions"] = entrant.ask("versions")
            return figures

    def _weigh_alone(self) -> None:
        for contender in self._remaining():
            if contender.library != "limit":
                with self._recording(contender) as record:
                    record["alone"] = self._run_alone(contender, idles=False)

    def _start_in_turn(self) -> None:
        for _ in range(min(self._plan.rounds, self._workload.most_starts)):
            for contender in self._remaining():
                with self._recording(contender) as record:
                    idles = contender.library == "vecenv"
                    record["rounds"].append(self._run_alone(contender, idles))
