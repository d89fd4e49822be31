/* libvecenv: steps many environments in worker processes, and survives their death.
 *
 * The library prints nothing, never exits its caller and installs no signal handler in it. Use a
 * pool from one thread at a time, and only in the process that opened it.
 *
 * The structs below only ever grow at their end. Those that you fill begin with their own size;
 * those that the library fills are handed to you by pointer.
 *
 * A result points into shared memory, which is not mapped in a forked child. With glibc 2.34 or
 * later, a pool inherits no descriptor but the standard streams. The library finds `vecenv-worker`
 * and `vecenv-gateway` beside itself, in the neighbouring `bin`, or on the `PATH`.
 */
#ifndef VECENV_H
#define VECENV_H

#include <vecenv/value.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VECENV_VERSION "0.1.0"
#define VECENV_MAX_ENVS (1U << 24)
#define VECENV_MAX_WORKERS (1U << 14)
#define VECENV_FOREVER (-1.0)
#define VECENV_NO_SEED (-1)

typedef struct vecenv_pool vecenv_pool;

typedef enum vecenv_status {
    VECENV_OK = 0,
    VECENV_PENDING = 1,        /* the wait ran out; the request is still under way */
    VECENV_E_INVALID = 2,      /* a bad argument; nothing was sent */
    VECENV_E_BUSY = 3,         /* another request is under way */
    VECENV_E_NO_REQUEST = 4,   /* there is nothing to wait for */
    VECENV_E_RESET_NEEDED = 5, /* the last results were never delivered; reset first */
    VECENV_E_ENV = 6,          /* env code reported an error; its worker lives on */
    VECENV_E_CLOSED = 7,
    VECENV_E_NO_MEMORY = 8,
    VECENV_E_SYSTEM = 9,
    VECENV_E_MEMORY_BUDGET = 10,   /* the batch or the workers will not fit in memory */
    VECENV_E_SUPERVISOR_LOST = 11, /* the pool can only be closed */
    VECENV_E_RESTART_LIMIT = 12,   /* the pool can only be closed */
    VECENV_E_REFUSED = 13,         /* by a server; the pool can only be closed */
    VECENV_E_DEVICE = 14,          /* CUDA or the GPU failed, or every device buffer is held */
    VECENV_E_RESTORE = 15,         /* an env of a saved state cannot be brought back */
    VECENV_E_WORKER_CRASH = 32,    /* a fatal signal of its own, or an exit */
    VECENV_E_WORKER_KILLED = 33,   /* killed from outside */
    VECENV_E_WORKER_OOM = 34,      /* the kernel's OOM killer, or memory_limit */
    VECENV_E_WORKER_TIMEOUT = 35,  /* alive, but past a deadline or idle_timeout */
    VECENV_E_WORKER_FROZEN = 36,   /* no heartbeat */
    VECENV_E_SERVER_LOST = 37,     /* a worker's server is gone, or could not be reached */
} vecenv_status;

/* Opening and closing */

typedef enum vecenv_autoreset {
    VECENV_AUTORESET_NEXT_STEP = 0, /* the step after an episode's last one is a reset */
    VECENV_AUTORESET_SAME_STEP = 1, /* the last step resets too; see final_observations */
    VECENV_AUTORESET_DISABLED = 2,  /* a finished env goes on being stepped until it is reset */
} vecenv_autoreset;

typedef enum vecenv_on_fault {
    VECENV_FAULT_RESTART = 0, /* the request succeeds; episodes are replayed or truncated */
    VECENV_FAULT_RAISE = 1,   /* the request fails with the fault's status; reset to go on */
    VECENV_FAULT_REPLAY_OR_RAISE = 2, /* the first if every env is replayed, else the second */
} vecenv_on_fault;

typedef enum vecenv_event_kind {
    VECENV_EVENT_STALL = 0,      /* an operation is taking far too long; nothing is killed */
    VECENV_EVENT_MEMORY_LOW = 1, /* memory will run out at this rate; once for a pool */
    VECENV_EVENT_RECYCLED = 2,   /* a worker that grew was replaced, and nothing was lost */
    VECENV_EVENT_FILE_KEPT = 3,  /* after a fault was raised: where a file's old content now is */
    VECENV_EVENT_STATE_INCOMPLETE = 4, /* an env was saved or loaded without something */
} vecenv_event_kind;

/* Something to log that is not a fault. Later releases may add kinds. */
typedef struct vecenv_event {
    vecenv_event_kind kind;
    const char *message;
    const char *stack; /* "" if there is none */
} vecenv_event;

typedef struct vecenv_config {
    size_t size;
    const char *env;      /* "native/CartPole-v1", or the path of a plug-in */
    vecenv_bytes options; /* an encoded map for the env, or nothing */
    uint32_t num_envs;
    uint32_t num_workers; /* 0: one a usable core, if the envs are worth it; never above num_envs */
    vecenv_autoreset autoreset;
    vecenv_on_fault on_fault;
    uint32_t max_restarts;    /* per worker, in a row with no finished episode or 100 steps */
    uint32_t max_concurrency; /* workers that may step or reset at once; 0: all */
    double start_timeout;     /* all four in seconds; 0: none */
    double reset_timeout;
    double step_timeout;
    double heartbeat_timeout;
    const char *worker_program; /* NULL: the vecenv-worker that came with this library */

    uint64_t replay_bytes; /* of journal, shared out equally among the workers */
    double replay_seconds; /* of work that one replacement may have to repeat */
    const char *crash_dir; /* where to save a crash that repeats; NULL: nowhere */
    uint64_t memory_limit; /* bytes that a worker and its children may hold; 0: none */
    double stall_warning;  /* seconds before an operation with no deadline is reported; 0: never */
    bool replay;           /* bring a replacement to the state of the envs that were lost */
    bool memory_check;     /* watch the headroom of the container or the machine */
    /* Optional. Runs inside your calls on the pool, and must not make one itself. */
    void (*on_event)(void *context, const vecenv_event *event);
    void *event_context;

    uint32_t batch_size; /* how many envs vecenv_recv waits for; 0: all that were sent */
    bool pin_workers;    /* keep each worker on its own share of the caller's cores */

    /* Endpoints of vecenv-server, with commas between; NULL for local workers. `env` is then one
     * that they offer, or NULL for their first. The servers' flags stand in for max_restarts, the
     * four timeouts, idle_timeout, stall_warning, pin_workers, accelerate and the two memory
     * fields. */
    const char *servers;
    const char *key_file;        /* this client's secret key; NULL for no CURVE */
    const char *server_key_file; /* the servers' public key */
    double server_timeout;       /* seconds of silence after which a server is lost */
    double reconnect_timeout;    /* seconds more in which some server must take its envs */

    /* Seconds for which an operation with no deadline may use no processor time; 0: no limit. */
    double idle_timeout;

    bool accelerate; /* for Python envs: run what Gymnasium's classes do in C */
} vecenv_config;

static inline vecenv_config vecenv_default_config(void)
{
#ifdef __cplusplus
    vecenv_config config = {};
#else
    vecenv_config config = {0};
#endif
    config.size = sizeof config;
    config.num_envs = 1;
    config.max_restarts = 5;
    config.heartbeat_timeout = 60;
    config.replay_bytes = (uint64_t)256 << 20;
    config.replay_seconds = 300;
    config.stall_warning = 30;
    config.replay = true;
    config.memory_check = true;
    config.server_timeout = 10;
    config.reconnect_timeout = 60;
    config.idle_timeout = 600;
    config.accelerate = true;
    return config;
}

/* Starts the workers and waits until their envs are built. After a failure nothing is left
 * running, but *pool still holds the message and must be given to vecenv_close. */
vecenv_status vecenv_open(const vecenv_config *config, vecenv_pool **pool);

/* Closes the envs, ends every process of the pool, and frees it. Accepts NULL. */
void vecenv_close(vecenv_pool *pool);

/* Why the last call failed. Valid until the next call on the pool. */
const char *vecenv_error_message(const vecenv_pool *pool);

const char *vecenv_version(void);

/* What a pool holds */

/* One fixed-size part of an observation or action. A batch has one column for each. */
typedef struct vecenv_leaf {
    const char *name; /* "" for a plain space, else a path such as "arm.0" */
    size_t row_size;  /* bytes for one env */
    vecenv_dtype dtype;
    uint32_t ndim;
    uint32_t shape[VECENV_MAX_DIMS];
} vecenv_leaf;

uint32_t vecenv_num_envs(const vecenv_pool *pool);
uint32_t vecenv_num_workers(const vecenv_pool *pool);

/* NULL past the last leaf. */
const vecenv_leaf *vecenv_observation_leaf(const vecenv_pool *pool, size_t index);
const vecenv_leaf *vecenv_action_leaf(const vecenv_pool *pool, size_t index);

/* An encoded map whose "observation_space" and "action_space" give one env's spaces in full.
 * Each is a map with a "type". A "Box" has "dtype", "shape", "low" and "high", each bound being one
 * number or an array. A "Discrete" has "dtype", "shape", "n" and "start". A "Dict" has "spaces", a
 * map of spaces. Each space with a "dtype" is a leaf, and the columns follow their order here.
 * "name" names the env. Ignore keys that you do not know. */
vecenv_bytes vecenv_description(const vecenv_pool *pool);

/* Fills in the pid of each env's worker, waiting for any replacement that is about to start.
 * A worker that is gone for good has pid 0, which must not be passed to kill(). Nor must a remote
 * worker's, which is a pid on its server. */
void vecenv_worker_pids(vecenv_pool *pool, int32_t *pid_of_env);

/* Faults */

typedef enum vecenv_phase {
    VECENV_PHASE_START = 0,
    VECENV_PHASE_IDLE = 1,
    VECENV_PHASE_RESET = 2,
    VECENV_PHASE_STEP = 3,
    VECENV_PHASE_CALL = 4,
    VECENV_PHASE_CLOSE = 5,
    VECENV_PHASE_REPLAY = 6,
} vecenv_phase;

typedef enum vecenv_recovery {
    VECENV_RECOVERY_NONE = 0,      /* the fault was raised, or the worker was given up */
    VECENV_RECOVERY_PENDING = 1,   /* not yet known; the fault's message will change with it */
    VECENV_RECOVERY_REPLAYED = 2,  /* every env gave its recorded outputs again, and went on */
    VECENV_RECOVERY_TRUNCATED = 3, /* at least one env had to start afresh */
} vecenv_recovery;

/* It appears as soon as the death is known, with VECENV_RECOVERY_PENDING. It is final by the time
 * that a result names it in fault_ids. */
typedef struct vecenv_fault {
    uint64_t id; /* counts from 1 */
    vecenv_status status;
    vecenv_phase phase;
    uint32_t worker;
    uint32_t first_env; /* the worker held env_count envs, from this one on */
    uint32_t env_count;
    int32_t pid;
    int32_t signal;     /* 0 if it exited */
    int32_t exit_code;  /* -1 if a signal ended it */
    uint64_t rss_bytes; /* its peak resident memory */
    bool restarted;
    const char *message;
    const char *stack; /* "" if there is none */
    vecenv_recovery recovery;
    uint32_t truncated_count; /* the envs whose episodes it cut short */
    const uint32_t *truncated_envs;
    uint64_t steps_compared; /* on replay, summed over the envs */
    const char *record;      /* the path of its crash record, or "" */
    bool exact;              /* the run goes on as if the worker had lived */
    const char *lost_state;  /* what is known to be missing: names, each ended by a newline */
    const char *source;      /* "standby", "repeat" or "checkpoint"; "" until an env is back */
} vecenv_fault;

/* Takes in the supervisor's latest reports, moves replacements along without waiting for them, and
 * returns the id of the newest fault, or 0. */
uint64_t vecenv_fault_count(vecenv_pool *pool);

/* NULL once newer faults have pushed it out: a pool keeps 64, and 8 more for each worker.
 * Valid until the next call that is given the pool without const. */
const vecenv_fault *vecenv_get_fault(const vecenv_pool *pool, uint64_t id);

const char *vecenv_phase_name(vecenv_phase phase);

/* Requests */

typedef enum vecenv_op {
    VECENV_OP_NONE = 0,
    VECENV_OP_RESET = 1,
    VECENV_OP_STEP = 2,
    VECENV_OP_CALL = 3,        /* reads an attribute, or calls a method */
    VECENV_OP_SET_ATTR = 4,    /* the value is given to every later replacement too */
    VECENV_OP_SHUTDOWN = 5,    /* what vecenv_close does, without blocking or freeing */
    VECENV_OP_START = 6,       /* vecenv_open's own; it cannot be submitted */
    VECENV_OP_SEND = 7,        /* a step whose results come from vecenv_recv */
    VECENV_OP_ASYNC_RESET = 8, /* likewise, a reset */
    VECENV_OP_LOAD = 9,        /* see vecenv_load */
} vecenv_op;

/* The library copies what it needs before vecenv_submit returns. */
typedef struct vecenv_request {
    size_t size;
    vecenv_op op;
    const uint8_t *mask; /* reset, call, set_attr: the envs to include; NULL for all */
    const char *name;    /* call, set_attr */
    /* One encoded value for all envs, or one for each. Reset: the seed, or a map of "seed" and the
     * env's own "options". Call: a list of the positional arguments and a map of the named ones, in
     * a list. Set_attr: the value. */
    const vecenv_bytes *arguments;
    size_t argument_count;
    vecenv_bytes options; /* reset: an encoded map */
    /* Step: one array for each action leaf, with the envs along its first axis. */
    const vecenv_value *actions;
    size_t action_count;
    /* Shutdown: seconds for a busy env to finish, and for each env to close. 0 gives each 60,
     * but a busy env 3 if the last wait ran out; a negative grace kills the workers at once. */
    double grace;
    /* Send, async reset, load: the envs, or NULL for all. Actions and arguments follow their
     * order. */
    const uint32_t *env_ids;
    size_t env_count;
    /* Load: what vecenv_save wrote, and whether to truncate an episode that cannot be brought back
     * where that would be VECENV_E_RESTORE. */
    vecenv_bytes state;
    bool allows_loss;
} vecenv_request;

/* A Python env's reward or flags may have a shape. The columns of a result then hold the reward's
 * sum and whether any flag is set, and the step's info has the arrays in a map under this key:
 * "reward", "terminated" and "truncated". */
#define VECENV_SHAPED_KEY "vecenv.shaped"

/* Valid until the next request or vecenv_recv. Every array has `count` rows. An array of
 * vecenv_bytes is NULL when no env has such a value. */
typedef struct vecenv_result {
    /* Reset, step and load. Envs that a reset left out keep their observations. */
    const void *const *observations; /* one column for each observation leaf */
    const double *rewards;
    const uint8_t *terminated;
    const uint8_t *truncated;
    const vecenv_bytes *objects; /* a list of the observation's parts that have no fixed size */
    const vecenv_bytes *infos;
    const vecenv_bytes *final_observations; /* same-step autoreset */
    const vecenv_bytes *final_infos;
    const uint64_t *fault_ids; /* the fault that touched each env, or 0; NULL if none did */
    /* Call */
    const vecenv_bytes *values;
    /* With VECENV_E_ENV: maps of "type" and "message", and perhaps "traceback" */
    const vecenv_bytes *errors;
    /* The fault behind a failure, or 0 */
    uint64_t failed_by;
    /* After a good vecenv_recv, each row's env. Otherwise NULL, and there is a row for each env. */
    const uint32_t *env_ids;
    size_t count;
    /* Load: whether each env is known to have all of its saved state; 1 for those left alone. */
    const uint8_t *exact;
    /* Step: whether a row's truncation is a fault's, and not the env's own; NULL if none is. */
    const uint8_t *fault_truncated;
} vecenv_result;

/* Sends a request and returns at once. One request is under way at a time, but a shutdown overrides
 * any request, a reset discards one whose wait has run out, and sends overlap (see below). */
vecenv_status vecenv_submit(vecenv_pool *pool, const vecenv_request *request);

/* Waits for the request for at most `timeout` seconds, or VECENV_FOREVER. Signals do not end it. */
vecenv_status vecenv_wait(vecenv_pool *pool, double timeout);

/* The request that is under way. */
vecenv_op vecenv_pending(const vecenv_pool *pool);

/* The outcome of the last request. The pointer itself is the same for the life of the pool. */
const vecenv_result *vecenv_get_result(const vecenv_pool *pool);

/* Resets every env and waits. Env i gets seed + i, unless seed is VECENV_NO_SEED. */
vecenv_status vecenv_reset(vecenv_pool *pool, int64_t seed);

/* Steps every env and waits. `actions` is the column of the pool's only action leaf. */
vecenv_status vecenv_step(vecenv_pool *pool, const void *actions);

/* First-ready stepping
 *
 * An env is out from a send or an async reset until vecenv_recv returns it. While any is out, a
 * step or a masked reset is VECENV_E_BUSY, and a reset of all envs discards their results. While
 * any is at work, VECENV_OP_SEND is pending; vecenv_wait then waits for them all, and keeps their
 * results for vecenv_recv. After an env's error or a raised fault, all that were out need a reset.
 */

/* Starts a reset of every env, with seeds as in vecenv_reset. */
vecenv_status vecenv_async_reset(vecenv_pool *pool, int64_t seed);

/* Starts a step of the given envs; or with NULL and a count of num_envs, of all. If one is unknown,
 * repeated or out, nothing is sent. */
vecenv_status vecenv_send(vecenv_pool *pool, const void *actions, const uint32_t *env_ids,
                          size_t env_count);

/* Waits for batch_size envs, or for all that are out if those are fewer, and makes the result of
 * those that were ready first. With no batch_size, the rows are in the order of sending. */
vecenv_status vecenv_recv(vecenv_pool *pool, double timeout);

/* Saving and loading. `env_ids` may be NULL for all envs. */

/* Appends the envs' state to `out`, and changes nothing. It first waits for any envs that are at
 * work, whose results stay for vecenv_wait or vecenv_recv. */
vecenv_status vecenv_save(vecenv_pool *pool, const uint32_t *env_ids, size_t env_count,
                          vecenv_buffer *out);

/* Gives the state's envs to these in order, or its only env to all of them, and waits. The result
 * has every env's latest observation and info. Envs that were out are out again.
 *
 * A state that is damaged, newer, or of other envs is VECENV_E_INVALID, and changes nothing. After
 * VECENV_E_RESTORE, the envs may need a reset. */
vecenv_status vecenv_load(vecenv_pool *pool, vecenv_bytes state, const uint32_t *env_ids,
                          size_t env_count);

#ifdef __cplusplus
}
#endif

#endif
