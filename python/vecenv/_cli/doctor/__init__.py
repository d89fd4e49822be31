"""`vecenv doctor` gives each finding a status: `ok`, `warning`, `problem` or `unknown`.

Its exit code is 0 whatever it finds, 1 if the env cannot be built, and 2 for bad arguments. A slow
env may take 45 s more than `--seconds`, and longer checks are skipped. It keeps to an `action_mask`
in the info, and shows what envs print only after a failure.

**The machine** gets a warning for a CPU quota below its cores, under a quarter of its memory left,
a `/dev/shm` under 1 GiB with no memfd, under 1,024 descriptors, an OOM kill that would take the
learner too, a refused `ptrace`, or a CUDA driver with which `device=` would fail.

**The env** is checked over up to 1,000 steps, so what happens rarely or late can be missed:

- Runs: A crash, a hang or an exception is shown with its stack, and later checks stop short of it.
- Leaks: Memory or descriptors grow in each third of the time after a warm-up. A filling cache looks
  the same, under 200 KiB is missed, and a fast leak is stopped at about 256 MiB.
- Determinism: Two pools of three envs get the same seed, actions and four resets. Observations,
  rewards and flags must have the same bits.
- Packing: The same holds with all three in one worker.
- Replay: A worker is killed in mid-episode, and the rest of the run is compared with an undisturbed
  one. That also shows a `vecenv_complete = True` that is not true.
- Standby: It names whatever rules one out, such as a thread, a child or a socket.
- Long run: A small journal is overfilled before the kill.
- Recycling: The standby is killed too, which leaves only a checkpoint.

A kill is a `problem` if the episode was truncated or the data differed, and a `warning` if it was
not exact, the env opts out of replay, or only recycling loses something.

**The recommendation** is the smallest pool that is about as fast as any, with an idle learner. If
packing is safe, it tries 4, 16 and 64 envs a worker (8 to 4,096 native ones) while each is 1.2
times as fast as the last. It then doubles the workers, up to 8 a core, while that is 1.6 times as
fast. A pool that falls short is timed again, and none gets over half of free memory. A busy machine
skews the times. With another `num_envs`, `num_workers` still holds.

**`--json`** prints `release`, `machine`, `env`, `recommendation` and `error`. A finding has a
`status`, a `summary`, `advice` and its figures. The three kills have `is_exact`, `recovery`,
`source`, `lost_state` and `steps_compared`, and Standby has `obstacle`.
"""
