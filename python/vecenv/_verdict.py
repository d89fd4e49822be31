"""One sentence that names a pool's bottleneck, and the remedy."""

from __future__ import annotations

from typing import Any

Counters = dict[str, Any]
Verdict = tuple[str, str]

# Quiet for this long, and for several of its usual batches, a pool has stopped.
_QUIET_SECONDS = 5
_QUIET_BATCHES = 10
_MUCH = 0.25


def _named(span: Counters, index: int) -> str:
    own = span["workers"][index]
    first, last = own["first_env"], own["first_env"] + own["env_count"] - 1
    return f"worker {index} ({f'env {first}' if first == last else f'envs {first} to {last}'})"


def _most(span: Counters, name: str) -> int:
    workers = span["workers"]
    return max(range(len(workers)), key=lambda index: workers[index][name])


def _standstill(span: Counters) -> Verdict:
    workers, quiet = span["workers"], span["quiet_seconds"]
    busy = [index for index, own in enumerate(workers) if own["state"] != "idle"]
    if busy:
        index = max(busy, key=lambda index: workers[index]["state_seconds"])
        state, name = workers[index]["state"], _named(span, index)
        if state in ("down", "gone", "start", "replay"):
            return "start", f"It is waiting for {name} to start; if that goes on, see the log."
        advice = "look at that method" if state == "call" else f"set {state}_timeout to replace it"
        return "stuck", f"Nothing has finished for {quiet:.0f} s: {name} is in a {state}; {advice}."
    if span["seconds"] == 0:
        return "idle", "Nothing has been stepped yet."
    caller = "client" if span["role"] == "served" else "learner"
    return "idle", f"The envs are idle, and for {quiet:.0f} s it has been the {caller}'s turn."


def _learner(span: Counters, share: float) -> str:
    if span["role"] == "served":
        return (
            f"The client and the network take {share:.0%} of the time, so more envs a batch will "
            "help, and more workers will not."
        )
    return (
        f"The learner takes {share:.0%} of the time, so faster envs will gain little; speed it up, "
        "or overlap it with the envs through step_async or batch_size."
    )


def _straggler(span: Counters, share: float) -> str:
    index = _most(span, "delay_seconds")
    delays = [own["delay_seconds"] for own in span["workers"]]
    is_one = delays[index] > max(0.6, 1.5 / len(delays)) * sum(delays)
    return (
        f"Waiting for {_named(span, index) if is_one else 'the slowest env of each batch'} takes "
        f"{share:.0%} of the time; set batch_size and use send and recv, so that the rest go on."
    )


def _envs(span: Counters, share: float) -> str:
    if span["role"] != "client" and span["num_workers"] < min(span["cores"], span["num_envs"]):
        advice = f"raise num_workers, as there are {span['cores']} cores"
    else:
        advice = "only faster envs or more cores will help"
    return f"The envs' own work takes {share:.0%} of the time; {advice}."


def _transport(span: Counters, share: float) -> str:
    subject = "The network and transport take" if span["role"] == "client" else "Transport takes"
    return (
        f"{subject} {share:.0%} of the time; give each worker more envs, or make observations and "
        "infos smaller."
    )


def judge(span: Counters, shares: dict[str, float]) -> Verdict:
    """Returns the bottleneck's name, and the sentence."""
    quiet = span["quiet_seconds"]
    batches = span["steps"] / span["num_envs"]
    if batches == 0 or quiet > max(
        _QUIET_SECONDS, _QUIET_BATCHES * (span["seconds"] - quiet) / batches
    ):
        return _standstill(span)
    if shares["learner"] >= 0.5:
        return "learner", _learner(span, shares["learner"])
    resets = min(span["reset_seconds"] / span["seconds"], 1)
    if resets >= max(_MUCH, (shares["env"] + shares["slowest"]) / 2):
        is_lock_step = span["batch_size"] == span["num_envs"] and span["num_workers"] > 1
        advice = ", or set batch_size so that the other envs go on" if is_lock_step else ""
        return "resets", f"Resets take {resets:.0%} of the time; make them cheaper{advice}."
    is_crowded = span["role"] != "client" and span["num_workers"] > span["cores"]
    if is_crowded and shares["transport"] >= _MUCH:
        return "workers", (
            f"{span['num_workers']} workers take turns on {span['cores']} cores, which costs "
            f'{shares["transport"]:.0%} of the time; pack the envs with num_workers="auto".'
        )
    largest = max(shares, key=shares.__getitem__)
    if shares["slowest"] >= _MUCH and largest in ("slowest", "env"):
        return "straggler", _straggler(span, shares["slowest"])
    if largest == "learner":
        return "learner", _learner(span, shares["learner"])
    if largest == "transport":
        return "transport", _transport(span, shares["transport"])
    return "envs", _envs(span, shares["env"])
