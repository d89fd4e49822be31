"""One sentence that names a pool's bottleneck, and the remedy. A `span` is what the pool's
counters gained between two readings."""

from __future__ import annotations

from typing import Any

Counters = dict[str, Any]
Verdict = tuple[str, str]

# A worker is stuck after this long, and after several of its pool's usual batches.
_STUCK_SECONDS = 5
_STUCK_BATCHES = 10
# A learner may learn for this long between two rollouts, and still be taken to be at work.
_LEARNING_SECONDS = 60
_LARGE_SHARE = 0.25
# With steps this short, the cold caches after a context switch inflate the env's own time.
_SHORT_STEP = 250e-6


def _named(span: Counters, index: int) -> str:
    own = span["workers"][index]
    first, last = own["first_env"], own["first_env"] + own["env_count"] - 1
    return f"worker {index} ({f'env {first}' if first == last else f'envs {first} to {last}'})"


def _held_for(span: Counters, own: Counters) -> float:
    """A client cannot see its workers' clocks, only its own wait."""
    is_timed = span["role"] != "client" and own["pid"]
    return float(own["state_seconds"] if is_timed else span["waiting_seconds"])


def _stuck_worker(span: Counters, stuck_after: float) -> Verdict | None:
    workers = span["workers"]
    # While the others go on, a long reset or start is what first-ready stepping is there for.
    is_still = span["quiet_seconds"] > stuck_after or span["seconds"] == 0
    held = {
        index: seconds
        for index, own in enumerate(workers)
        if own["state"] in ("step", "stopped") or (is_still and own["state"] != "idle")
        if (seconds := _held_for(span, own)) > stuck_after
    }
    if not held:
        return None
    index = max(held, key=held.__getitem__)
    state, name = workers[index]["state"], _named(span, index).capitalize()
    if state == "stopped":
        return "stuck", f"{name} is stopped by a signal or a debugger; let it continue."
    if state not in ("step", "reset", "call"):
        return None
    if state == "call":
        advice = "look at that method"
    elif span["role"] == "local":
        advice = f"set {state}_timeout to replace it"
    else:
        advice = f"the server's --{state}-timeout would replace it"
    return "stuck", f"{name} has been in a {state} for {held[index]:.0f} s; {advice}."


def _no_progress(span: Counters) -> Verdict:
    states = [own["state"] for own in span["workers"]]
    if "gone" in states:
        name = _named(span, states.index("gone")).capitalize()
        return "stuck", f"{name} is gone for good; the log says why."
    for index, state in enumerate(states):
        if state in ("down", "start", "replay"):
            name = _named(span, index)
            return "start", f"It is waiting for {name} to start; if that goes on, see the log."
    if set(states) != {"idle"}:
        return "unknown", "The envs are at work, but no step has finished in this time."
    if span["seconds"] == 0:
        return "idle", "Nothing has been stepped yet."
    caller, quiet = "client" if span["role"] == "served" else "learner", span["quiet_seconds"]
    return "idle", f"The envs are idle, and for {quiet:.0f} s it has been the {caller}'s turn."


def _learner(span: Counters, share: float) -> str:
    if span["role"] == "served":
        return (
            f"The client and the network take {share:.0%} of the time, so more envs a batch will "
            "help, and more workers will not."
        )
    if span["quiet_seconds"] > _LEARNING_SECONDS:
        return (
            f"The learner takes {share:.0%} of the time, and has not stepped for "
            f"{span['quiet_seconds']:.0f} s; if that is unusual, look at its stack."
        )
    if span["batch_size"] < span["num_envs"]:
        advice = "or raise batch_size"
    else:
        advice = "or overlap it with the envs through step_async or batch_size"
    return f"The learner takes {share:.0%} of the time; speed it up, {advice}."


def _lost_to_others(span: Counters) -> float:
    """The share of the time that the average worker waited for a core that others held."""
    queued = sum(own.get("queued_seconds", 0) for own in span["workers"])
    return float((queued - span["learner_cpu_seconds"]) / span["num_workers"] / span["seconds"])


def _straggler(span: Counters, share: float) -> str:
    delays = [own["delay_seconds"] for own in span["workers"]]
    index = delays.index(max(delays))
    is_one = delays[index] > max(0.6, 1.5 / len(delays)) * sum(delays)
    return (
        f"Waiting for {_named(span, index) if is_one else 'the slowest env of each batch'} takes "
        f"{share:.0%} of the time; set batch_size and use send and recv, so that the rest go on."
    )


def _asleep(span: Counters) -> float:
    """The share of the envs' time in which they neither ran nor wanted a core."""
    known = [own for own in span["workers"] if "cpu_seconds" in own]
    busy = sum(own["busy_seconds"] for own in known)
    awake = sum(own["cpu_seconds"] + own["queued_seconds"] for own in known)
    return float(1 - awake / busy) if busy > 0 else 0


def _envs(span: Counters, share: float) -> str:
    if (asleep := _asleep(span)) >= 0.5:
        if span["num_workers"] < span["num_envs"]:
            advice = "raise num_workers, up to one for each env, so that they wait at the same time"
        else:
            advice = "more envs will help, and more cores for the workers will not"
        return (
            f"The envs take {share:.0%} of the time, and spend {asleep:.0%} of that waiting for a "
            f"timer, a device or another process; {advice}."
        )
    if span["role"] != "client" and span["num_workers"] < min(span["cores"], span["num_envs"]):
        advice = f"raise num_workers, as there are {span['cores']} cores"
    else:
        advice = "only faster envs or more cores will help"
    return f"The envs' own work takes {share:.0%} of the time; {advice}."


def _transport(span: Counters, share: float) -> str:
    if span["role"] == "client":
        return (
            f"The network, and any wait for a server's cores, take {share:.0%} of the time; use "
            "more envs on no more workers than cores, or make observations and infos smaller."
        )
    return (
        f"Transport takes {share:.0%} of the time; give each worker more envs, or make "
        "observations and infos smaller."
    )


def judge(span: Counters, shares: dict[str, float]) -> Verdict:
    """Returns the bottleneck's name, and the sentence."""
    quiet = span["quiet_seconds"]
    batches = span["steps"] / span["num_envs"]
    usual = (span["seconds"] - quiet) / max(batches, 1) if batches else 0
    stuck_after = max(_STUCK_SECONDS, _STUCK_BATCHES * usual)
    if span["is_learner_stopped"]:
        program = "server" if span["role"] == "served" else "learner"
        return "idle", f"The {program} is stopped by a signal or a debugger; let it continue."
    if stuck := _stuck_worker(span, stuck_after):
        return stuck
    is_idle = all(own["state"] == "idle" for own in span["workers"])
    if batches == 0 or (span["waiting_seconds"] > stuck_after and not is_idle):
        return _no_progress(span)
    if shares["learner"] >= 0.5:
        return "learner", _learner(span, shares["learner"])
    if is_idle and quiet > max(stuck_after, _LEARNING_SECONDS):
        return _no_progress(span)
    resets = min(span["reset_seconds"] / span["seconds"], 1)
    if resets >= max(_LARGE_SHARE, (shares["env"] + shares["slowest"]) / 2):
        is_lock_step = span["batch_size"] == span["num_envs"] and span["num_workers"] > 1
        advice = ", or set batch_size so that the other envs go on" if is_lock_step else ""
        return "resets", f"Resets take {resets:.0%} of the time; make them cheaper{advice}."
    is_crowded = span["role"] != "client" and span["num_workers"] > span["cores"]
    if is_crowded and shares["transport"] >= _LARGE_SHARE:
        return "workers", (
            f"{span['num_workers']} workers take turns on {span['cores']} cores, which costs "
            f'{shares["transport"]:.0%} of the time; pack the envs with num_workers="auto".'
        )
    lost = min(_lost_to_others(span), shares["env"] + shares["slowest"] + shares["transport"])
    if not is_crowded and lost >= _LARGE_SHARE:
        return "cores", (
            f"The workers wait for a core {lost:.0%} of the time; other programs or threads are "
            "using their cores, so stop those, or move them with taskset."
        )
    largest = max(shares, key=shares.__getitem__)
    if shares["slowest"] >= _LARGE_SHARE and largest in ("slowest", "env"):
        return "straggler", _straggler(span, shares["slowest"])
    if largest == "learner":
        return "learner", _learner(span, shares["learner"])
    if largest == "transport":
        return "transport", _transport(span, shares["transport"])
    busy = sum(own["busy_seconds"] for own in span["workers"])
    is_short = busy < _SHORT_STEP * batches * span["num_workers"]
    if is_crowded and is_short and span["batch_size"] == span["num_envs"]:
        return "workers", (
            f"{span['num_workers']} workers take turns on {span['cores']} cores, which slows steps "
            'as short as these; pack the envs with num_workers="auto".'
        )
    return "envs", _envs(span, shares["env"])
