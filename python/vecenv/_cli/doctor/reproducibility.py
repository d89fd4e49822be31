"""Whether an env gives the same results again: in a new pool, and packed."""

from __future__ import annotations

from vecenv._cli.doctor.failures import cause_of
from vecenv._cli.doctor.findings import Finding
from vecenv._cli.doctor.runs import Run, Script, difference
from vecenv._common.amounts import counted

_USE_OWN_GENERATOR = "Draw every random number from self.np_random."


def determinism(script: Script, reference: Run) -> Finding:
    """`is_repeatable` says whether other runs can be compared with the reference."""
    differs = difference(reference, script.run(script.num_envs, numpy_seed=1))
    if not differs:
        summary = f"Two runs of {counted(script.steps, 'step')} from one seed were the same."
        return Finding("ok", summary, is_repeatable=True)
    still_differs = difference(reference, script.run(script.num_envs))
    if not still_differs:
        return Finding(
            "warning",
            f"It draws from NumPy's global generator: from one reset seed, {differs}, unless "
            "np.random.seed is the same too.",
            f"{_USE_OWN_GENERATOR} Or call np.random.seed before you make the vector env.",
            is_repeatable=True,
        )
    return Finding(
        "warning",
        f"It is not deterministic: in two runs with the same seeds and actions, {still_differs}.",
        f"{_USE_OWN_GENERATOR} Look also for clocks, threads and files.",
        is_repeatable=False,
    )


def packing(script: Script, reference: Run, is_repeatable: bool) -> tuple[Finding, Run | None]:
    """Also gives the packed run."""
    together = f"{script.num_envs} envs in one worker"
    keep_apart = "Leave num_workers at None, for a process each"
    try:
        packed = script.run(1)
        differs = difference(reference, packed)
        # A rare coin toss can pass the first check, and would then be blamed on packing.
        if is_repeatable and differs:
            is_repeatable = not difference(reference, script.run(script.num_envs))
    except Exception as error:
        summary = f"{together} failed, though they ran in a process each. {cause_of(error)}"
        finding = Finding(
            "problem", summary, f"{keep_apart}.", is_same=False, **script.subject.evidence(error)
        )
        return finding, None
    if not is_repeatable:
        summary = f"{together} ran, but an env that differs from run to run cannot be compared."
        return Finding("unknown", summary, is_same=None), packed
    if differs:
        summary = f"It changes results: between {together} and a process each, {differs}."
        advice = f"Its instances share something, such as a global or a generator. {keep_apart}."
        return Finding("problem", summary, advice, is_same=False), packed
    return Finding("ok", f"{together} gave the same as a process each.", is_same=True), packed
