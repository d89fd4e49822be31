"""`vecenv top` shows your own pools, even if you are root. In a container, run it inside.

It holds none of a pool's memory between readings, and lists a pool of another release without
figures. Into a pipe it prints as with `--once`. The rate is that of the last `--interval`. Other
figures cover the last 30 s, or the pool's whole life under `--once` and for the first 10 s. `KIND`
is `local`, `client` (a `RemoteVectorEnv`) or `served` (a server's pool for one client). From 110
columns on, it also shows each worker's envs, reset time and GPU memory.

| Mark | The worker |
|---|---|
| `X` | has no process |
| `!` | is stopped, or has been in one step, reset or call for 5 s and three times its p99 |
| `+` | is starting or replaying |
| `F` | had one of the last 16 faults, within 5 minutes |
| `S` | takes three times as long for an env's step as the median worker |
| `M` | grows by over 100 KiB a second |

Up, Down, Page Up, Page Down, Home and End scroll, as do `k`, `j`, `b`, Space, `g` and `G`. Tab,
Left and Right show another pool, `s` sorts by mark, index, p99 or memory, and `q` quits.

**`--json`** prints a list of pools, oldest first, with `null` for what is unknown. Later releases
may add keys and bottlenecks, and reword a verdict. A pool has the fields of `Stats` since its first
reset, with those of `WorkerStats` in `workers`, and these:

- `pid` and `command`, a list of words, are the learner's or the server's.
- `supervisor_pid` differs for each pool of a learner.
- `release` is its release of vecenv, `role` its `KIND`, and `env` a native or served env's name.
- `num_envs`, `num_workers`, `batch_size` and `cores` give its size.
- `recent_steps_per_second` covers one `--interval`.
- `quiet_seconds` have passed since the last batch or call finished.
- `private_bytes`, `memory_growth` and `gpu_bytes` are the workers' sums.
- `recent_faults` has the last 16, oldest first, each with `error` (the name of its class),
  `seconds_ago`, `worker`, `pid`, `phase`, `signal` and `exit_code`.
"""
