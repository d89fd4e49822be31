"""Puts an env's checks in order, and shares the time out among them."""

from __future__ import annotations

import math
import time
from typing import Callable

from vecenv._cli.doctor import leaks, machine, recovery, reproducibility, sizing
from vecenv._cli.doctor.costs import cost_findings, measure_costs, memory_finding
from vecenv._cli.doctor.failures import NoActionsError, advice_for, cause_of
from vecenv._cli.doctor.findings import Finding, Findings
from vecenv._cli.doctor.runs import PARTS, Run, Script
from vecenv._cli.doctor.sizing import MemoryModel, Shape
from vecenv._cli.doctor.subject import Subject
from vecenv._common.amounts import counted

# Shares of --seconds
_COSTS_SHARE = 0.3
_SCRIPTS_SHARE = 0.25
_SIZING_SHARE = 0.35
_TRIAL_SHARE = 0.04
_LOAD_SHARE = 0.02
# What a slow env may take beyond --seconds, so that its results are still compared.
_OVERTIME = 45
# The fewest with which workers share their imports, as those of a real pool do.
_SCRIPT_ENVS = 3
# The comparisons take about as long as one env takes to be built and run this often.
_SCRIPT_RUNS = 18
_MIN_PART_STEPS = 2
_MAX_PART_STEPS = 250
_CONTENTION_HINT = "One ran alone, so look for a port, a file or a lock that they compete for. "
_COMPARISONS = ("determinism", "packing", *recovery.NAMES)


class Examination:
    def __init__(self, subject: Subject, seconds: float, announce: Callable[[str], None]) -> None:
        self.findings: Findings = {}
        self.recommendation: Finding | None = None
        self._subject = subject
        self._seconds = seconds
        self._announce = announce
        self._deadline = time.monotonic() + seconds
        self._machine = machine.inspect()
        self._apart: Run | None = None
        self._packed: Run | None = None

    def run(self) -> None:
        """Raises NotBuiltError. Any other failure of the env is a finding."""
        self._announce("Timing one env, and watching its memory")
        self._costs = costs = measure_costs(self._subject, self._seconds * _COSTS_SHARE)
        if isinstance(costs.error, NoActionsError):
            advice = "The doctor takes random actions, so give that space a sample method."
            self.findings["runs"] = Finding("unknown", str(costs.error), advice, steps=0)
            return
        self.findings["runs"] = Finding(
            "ok",
            f"{counted(costs.steps, 'step')} with random actions, and no failure.",
            steps=costs.steps,
        )
        if costs.error:
            self._fail(costs.error, f"after {counted(costs.steps, 'step')}")
            self._subject.max_steps = costs.steps // 2
        self.findings.update(cost_findings(costs))
        self.findings["leaks"] = leak = leaks.check(costs.samples, self._machine.memory_left)
        if leak.facts["bytes_per_step"]:
            room = leaks.max_growth(self._machine.memory_left)
            self._subject.max_total_steps = room / leak.facts["bytes_per_step"]
        if self._subject.max_steps < PARTS * _MIN_PART_STEPS:
            self._skip_comparisons("it fails too soon")
            return
        script = self._script()
        if script:
            try:
                self._compare(script)
            except Exception as error:
                self._fail(
                    error, f"in a pool of {counted(script.num_envs, 'env')}", _CONTENTION_HINT
                )
                self._skip_comparisons("it failed")
                return
        self._recommend(self._memory_model(script))

    def _fail(self, error: Exception, when: str, hint: str = "") -> None:
        if self.findings["runs"].status == "ok":
            self.findings["runs"] = Finding(
                "problem",
                f"It failed {when}. {cause_of(error)}",
                hint + advice_for(error),
                steps=self._costs.steps,
                **self._subject.evidence(error),
            )

    def _skip_comparisons(self, reason: str, advice: str = "") -> None:
        for name in _COMPARISONS:
            self.findings.setdefault(name, Finding("unknown", f"Not checked: {reason}.", advice))
            advice = ""

    def _script(self) -> Script | None:
        costs, subject = self._costs, self._subject
        room = self._machine.memory_left * 0.8 or math.inf
        num_envs = max(1, int(min(_SCRIPT_ENVS, room / max(costs.held or 0, 1))))
        a_part = self._seconds * _SCRIPTS_SHARE / _SCRIPT_RUNS / PARTS
        most = min(_MAX_PART_STEPS, subject.steps_allowed(num_envs) / PARTS)
        part_steps = max(_MIN_PART_STEPS, int(min(a_part / costs.seconds_a_step, most)))
        a_run = costs.start + PARTS * (costs.reset + part_steps * costs.seconds_a_step)
        excess = time.monotonic() + _SCRIPT_RUNS * a_run - self._deadline - _OVERTIME
        if excess > 0:
            enough = math.ceil(self._seconds + excess / (1 - _COSTS_SHARE - _SCRIPTS_SHARE))
            self._skip_comparisons("it is too slow for the time", f"Give --seconds {enough}.")
            return None
        return Script(subject, num_envs, part_steps)

    def _compare(self, script: Script) -> None:
        self._announce("Comparing two runs")
        self._apart = apart = script.run(script.num_envs)
        self.findings["determinism"] = determinism = reproducibility.determinism(script, apart)
        is_repeatable = determinism.facts["is_repeatable"]
        packing = Finding("unknown", "Not checked: two envs would not fit.", is_same=None)
        if script.num_envs > 1:
            self._announce("Comparing with packed envs")
            packing, self._packed = reproducibility.packing(script, apart, is_repeatable)
            is_repeatable &= packing.status != "unknown"
        self.findings["packing"] = packing
        self._announce("Killing workers")
        # Packed envs are the harder case, but only if packing itself changes nothing.
        num_workers = 1 if packing.facts["is_same"] else script.num_envs
        undisturbed = apart if is_repeatable else None
        self.findings.update(recovery.check(script, num_workers, undisturbed))
        self._skip_comparisons("it failed")

    def _memory_model(self, script: Script | None) -> MemoryModel:
        """What was not measured is taken to cost as much as the first worker."""
        first = other = packed = self._costs.held or 0
        if script and self._apart and self._packed:
            alone = self._costs.held_after(script.steps)
            last, together = self._apart.held[-1], self._packed.held[0]
            if alone and last and together:
                leaked = int((self.findings["leaks"].facts["bytes_per_step"] or 0) * script.steps)
                first, other = first if leaked else alone, max(0, last - leaked)
                packed = max(
                    0, (together - first - script.num_envs * leaked) // (script.num_envs - 1)
                )
                self.findings["memory"] = memory_finding(first, other, packed)
        # An observation is held in up to five shared slots, and in the learner's copy.
        return MemoryModel(first, other, packed, 6 * self._costs.observation_bytes)

    def _time_pool(self, shape: Shape) -> sizing.Trial | str:
        costs = self._costs
        seconds = self._seconds * _TRIAL_SHARE
        turns = shape.num_envs / shape.num_workers
        # A block of native envs is built at once.
        builds = 0 if self._subject.native_name else turns - 1
        build = max(0, self._packed.start - costs.start) / (_SCRIPT_ENVS - 1) if self._packed else 0
        stepping = max(seconds, (1 + sizing.MIN_STEPS) * turns * costs.step)
        needed = costs.start + builds * build + turns * costs.reset + stepping
        if time.monotonic() + needed > self._deadline + seconds:
            return "went untimed, for lack of --seconds"
        if self._subject.steps_allowed(shape.num_envs) < sizing.MIN_STEPS:
            return "went untimed, since the env leaks so fast"
        self._announce(f"Timing {shape.num_envs:,} envs in {counted(shape.num_workers, 'worker')}")
        return sizing.time_pool(self._subject, shape, seconds)

    def _recommend(self, memory_model: MemoryModel) -> None:
        against_packing = {
            "ok": None,
            "problem": "packing is not safe for this env",
        }.get(self.findings["packing"].status, "packing is not known to be safe for this env")
        # Sizing gets its share of the time, even if slow starts have used that up.
        self._deadline = max(self._deadline, time.monotonic() + self._seconds * _SIZING_SHARE)
        idle = machine.idle_cores(self._seconds * _LOAD_SHARE)
        self.recommendation = found = sizing.Search(
            self._machine.usable_cores,
            self._machine.memory_left,
            memory_model,
            self._subject.native_name,
            against_packing,
            self._time_pool,
        ).recommend()
        found.facts["idle_cores"] = idle
        if found.facts["trials"] and idle is not None and idle < 0.75 * self._machine.usable_cores:
            found.status = "warning"
            found.advice += (
                f" Other programs left only {idle:.1f} cores idle, which skews all of these times: "
                "ask again when the machine is quiet."
            )
