#include "runtime/protocol/options.h"

#define FIELD_AS(keyword, member)                                                                  \
    .name = #keyword, .field = #member, .offset = offsetof(vecenv_config, member)
#define FIELD(member) FIELD_AS(member, member)
#define PYTHON_ONLY(keyword) .name = #keyword
#define ONE_OF(...) .kind = OPTION_CHOICE, .choices = ((const char *const[]){__VA_ARGS__, NULL})

const option_spec option_table[] = {
    /* The batch */
    {FIELD(env), .kind = OPTION_TEXT,
     .help = "An env that all the servers offer. By default, the first server's first."},
    {FIELD(num_envs), .kind = OPTION_COUNT, .least = 1, .most = VECENV_MAX_ENVS,
     .help = "How many envs, on all servers together."},
    {FIELD(batch_size), .kind = OPTION_COUNT, .least = 1, .is_optional = true,
     .help = "How many envs `recv` returns: the first that are ready. By default, all."},
    {FIELD_AS(autoreset_mode, autoreset), ONE_OF("NextStep", "SameStep", "Disabled"),
     .help = "When an env whose episode has ended is reset: \"NextStep\", \"SameStep\" or "
             "\"Disabled\", as in Gymnasium."},
    {PYTHON_ONLY(device), .kind = OPTION_OTHER,
     .help = "\"cuda:1\" delivers the observations in that GPU's memory, for `from_dlpack`. A "
             "`torch.device` delivers them as tensors."},
    {PYTHON_ONLY(device_buffers), .kind = OPTION_COUNT, .least = 2, .most = 1 << 16,
     .help = "How many batches on the device can be held at once."},

    /* Workers */
    {FIELD(num_workers), .kind = OPTION_COUNT, .least = 1, .is_optional = true,
     .help = "How many processes the envs are packed into. None is one for each env. \"auto\" is "
             "one for each core that the affinity mask and the CPU quota allow, divided among "
             "torchrun's LOCAL_WORLD_SIZE ranks, or for a remote pool, what its servers offer "
             "together. 0 runs local Python envs in the calling thread, for a debugger or a "
             "profiler, with no recovery."},
    {PYTHON_ONLY(context), .kind = OPTION_OTHER,
     .help = "How workers start: \"fork\", \"forkserver\" or \"spawn\"."},
    {FIELD(max_concurrency), .kind = OPTION_COUNT, .least = 1, .is_optional = true,
     .help = "The most workers that may step or reset at once."},
    {FIELD(pin_workers), .kind = OPTION_SWITCH, .is_server_flag = true,
     .help = "Keep each worker on its own share of the usable cores, or with more workers than "
             "cores, on one each in turn."},
    {FIELD(accelerate), .kind = OPTION_SWITCH, .is_server_flag = true,
     .help = "Run Gymnasium's MuJoCo envs and its costly wrappers in C, with the same bits."},
    {PYTHON_ONLY(worker_env), .kind = OPTION_OTHER,
     .help = "Environment variables for the workers: a dict, or a function from a worker's index "
             "to one. A value of None removes a variable."},
    {PYTHON_ONLY(gpus), .kind = OPTION_OTHER, .is_server_flag = true,
     .help = "Worker i sees only GPU `gpus[i % len(gpus)]`. With an empty list, workers see none."},

    /* Faults */
    {FIELD(on_fault), ONE_OF("restart", "raise", "replay_or_raise"),
     .help = "\"restart\" replaces a dead worker and goes on; \"raise\" raises its `WorkerError`, "
             "after which `reset` works; \"replay_or_raise\" raises it only if an env is not "
             "replayed."},
    {PYTHON_ONLY(restart_on), .kind = OPTION_OTHER, .is_server_flag = true,
     .help = "Exception types that count as a crash of the env."},
    {FIELD(max_restarts), .kind = OPTION_COUNT, .is_server_flag = true, .is_in_hello = true,
     .help = "How often in a row a worker may be replaced without finishing an episode or 100 new "
             "steps."},
    {FIELD(start_timeout), .kind = OPTION_SECONDS, .is_optional = true, .is_server_flag = true,
     .help = "Seconds for building one env, before its worker is killed."},
    {FIELD(reset_timeout), .kind = OPTION_SECONDS, .is_optional = true, .is_server_flag = true,
     .is_in_hello = true, .help = "Seconds for one env's reset, before its worker is killed."},
    {FIELD(step_timeout), .kind = OPTION_SECONDS, .is_optional = true, .is_server_flag = true,
     .is_in_hello = true, .help = "Seconds for one env's step, before its worker is killed."},
    {FIELD(idle_timeout), .kind = OPTION_SECONDS, .is_optional = true, .is_server_flag = true,
     .help = "Seconds for which an operation with no deadline may use no processor time, before "
             "it counts as a deadlock and its worker is killed."},
    {FIELD(heartbeat_timeout), .kind = OPTION_SECONDS, .is_optional = true, .is_server_flag = true,
     .help = "Seconds that a worker may be frozen."},
    {FIELD(stall_warning), .kind = OPTION_SECONDS, .is_optional = true, .is_server_flag = true,
     .help = "Seconds before an operation with no deadline is logged, with its stack."},

    /* Replay */
    {FIELD(replay), .kind = OPTION_SWITCH,
     .help = "Bring a replacement to the lost envs' state. Otherwise their episodes are "
             "truncated."},
    {FIELD(replay_bytes), .kind = OPTION_SIZE,
     .help = "The most that the journal may hold, for all workers together."},
    {FIELD(replay_seconds), .kind = OPTION_SECONDS,
     .help = "The most work that one replacement may repeat."},
    {FIELD(crash_dir), .kind = OPTION_PATH,
     .help = "A folder in which to save a crash that repeats, for `vecenv replay`."},

    /* Memory */
    {FIELD(memory_limit), .kind = OPTION_SIZE, .is_optional = true, .is_server_flag = true,
     .is_in_hello = true,
     .help = "What a worker and its children may hold: bytes, or a size such as \"2GiB\"."},
    {FIELD(memory_check), .kind = OPTION_SWITCH, .is_server_flag = true,
     .help = "Refuse envs that will not fit, warn when memory will run out, and recycle the "
             "workers that are using it up."},

    /* Remote pools */
    {FIELD_AS(endpoints, servers), .kind = OPTION_TEXT,
     .help = "A server's address, such as \"tcp://127.0.0.1:5555\", or a list of them. The envs "
             "are divided in order, by the workers that each server offers."},
    {FIELD_AS(key, key_file), .kind = OPTION_PATH,
     .help = "The file of this client's secret key, from `vecenv-server --keygen`."},
    {FIELD_AS(server_key, server_key_file), .kind = OPTION_PATH,
     .help = "The file of the servers' public key."},
    {FIELD(server_timeout), .kind = OPTION_SECONDS,
     .help = "Seconds of silence after which a server is lost."},
    {FIELD(reconnect_timeout), .kind = OPTION_SECONDS,
     .help = "Seconds in which some server must take over the envs of one that is lost."},

    /* Ray */
    {PYTHON_ONLY(num_servers), .kind = OPTION_COUNT, .least = 1, .is_optional = true,
     .help = "How many servers Ray places. By default, one on each node that has CPUs."},
    {PYTHON_ONLY(actor_options), .kind = OPTION_OTHER,
     .help = "For Ray's `.options()`. With `num_cpus`, a server has that many workers."},
    {PYTHON_ONLY(placement_timeout), .kind = OPTION_SECONDS, .is_optional = true,
     .help = "Seconds for Ray to start the first servers."},
    {0},
};
