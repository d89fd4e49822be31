/* For language bindings: run another language's envs under the supervisor and the worker loop.
 *
 * A binding is built together with the library. This header is not installed, and unlike the
 * others it may change in any release.
 */
#ifndef VECENV_EMBED_H
#define VECENV_EMBED_H

#include <sys/types.h>
#include <vecenv/vecenv.h>

/* The learner */

/* The two descriptors that a supervisor is started with. */
typedef struct vecenv_tether {
    int socket;
    int segment;
} vecenv_tether;

/* Where a supervisor started by vecenv_launch_program finds them. */
#define VECENV_PROGRAM_TETHER ((vecenv_tether){.socket = 3, .segment = 4})

/* vecenv_open is these steps: create, one launch, and vecenv_wait. With config->env NULL, the
 * options are whatever the binding wants to send to its supervisor, and a step may give each env
 * an encoded action in `arguments`, or columns of any dtype and shape. */
vecenv_status vecenv_create(const vecenv_config *config, vecenv_pool **out);
vecenv_status vecenv_launch_program(vecenv_pool *pool, char *const *argv, char *const *envp);

/* Starts vecenv-worker; or for a pool with servers, vecenv-gateway. */
vecenv_status vecenv_launch_native(vecenv_pool *pool, const char *program, char *const *envp);

/* Returns twice. In the child `tether` is filled in, and the pool must not be used again; in the
 * learner its descriptors are -1. */
vecenv_status vecenv_launch_fork(vecenv_pool *pool, pid_t (*fork_process)(void),
                                 vecenv_tether *tether);

/* What a crash record needs to build the binding's envs again: one encoded value. */
void vecenv_set_recipe(vecenv_pool *pool, vecenv_bytes recipe);

/* What num_workers = 0 stands for. */
uint32_t vecenv_auto_workers(const char *env, uint32_t num_envs);

/* Before the first wait: what the global generators of remote Python workers follow from. */
void vecenv_set_remote_seed(vecenv_pool *pool, uint32_t seed);

/* For a pool with servers: `gone` is lost at once, and `added` may take envs. Either may be "". */
void vecenv_replace_server(vecenv_pool *pool, const char *gone, const char *added);

/* The caller was interrupted: a reset may discard the request that is under way. If that has just
 * finished, it is pending again, and the next wait or recv gives the same result. */
void vecenv_abandon(vecenv_pool *pool);

/* The last wait's result can never be delivered, so the envs that it moved need a reset. */
void vecenv_forfeit(vecenv_pool *pool);

/* vecenv_recv with no observations in the result. vecenv_gather then copies a leaf's rows. */
vecenv_status vecenv_recv_in_place(vecenv_pool *pool, double timeout);
void vecenv_gather(const vecenv_pool *pool, size_t leaf, void *out);

/* The binding has finished with the latest batch: until now was not the learner's own time. */
void vecenv_note_delivery(vecenv_pool *pool);

/* Reads a pool's counters. */
typedef struct vecenv_watcher vecenv_watcher;

/* It belongs to the pool. NULL while that has no shared memory. */
vecenv_watcher *vecenv_own_watcher(vecenv_pool *pool);

enum { VECENV_RELEASE_SIZE = 16 };

/* Read-only, and holds nothing of the pool between readings. NULL unless that process is a
 * supervisor or a gateway of this user and release. `release` gets the pool's, or "" if there is
 * none. */
vecenv_watcher *vecenv_watch(pid_t supervisor, char release[VECENV_RELEASE_SIZE]);
void vecenv_unwatch(vecenv_watcher *self);

/* Writes a map; see runtime/watcher.c. The costs are the workers' memory and CPU time. False once
 * another process's pool has ended. */
bool vecenv_read_counters(vecenv_watcher *self, bool with_costs, vecenv_buffer *out);

/* A loan is a batch's observations, in memory that stays as it is until the loan is returned. The
 * borrower may write to it, fork, and close the pool. */
typedef struct vecenv_loan vecenv_loan;

/* Before the first wait: reserves spare slots, if the observations are large and memory is ample.
 */
void vecenv_want_loans(vecenv_pool *pool);

/* Once for a reset's or a step's result. NULL if it must be copied. */
vecenv_loan *vecenv_borrow(vecenv_pool *pool);

vecenv_bytes vecenv_loan_memory(const vecenv_loan *loan);

/* Where a leaf's column is in a loan's memory. False for one that is better copied. */
bool vecenv_loan_offset(const vecenv_pool *pool, size_t leaf, size_t *offset);

/* From any thread. */
void vecenv_loan_return(vecenv_loan *loan);

/* The machine */

typedef struct vecenv_machine {
    uint32_t allowed_cores;
    uint32_t usable_cores; /* under the quota too */
    double cpu_quota;      /* in cores; 0: none */
    uint64_t memory_total; /* 0: unknown */
    uint64_t memory_left;
    bool memory_is_limited; /* by a cgroup; otherwise the two are the machine's, with its swap */
    bool oom_takes_group;
    bool has_memfd; /* otherwise segments are in /dev/shm */
} vecenv_machine;

/* What a pool would find. `root` goes before each path in /proc and /sys; it is "" but in tests. */
vecenv_machine vecenv_survey(const char *root);

/* Gives the heap's free pages back to the kernel, but for up to 64 MiB that glibc keeps at the top
 * of each arena after the first. */
void vecenv_trim_heap(void);

/* The supervisor */

typedef struct vecenv_supervisor_hooks {
    void *self;
    pid_t (*fork_process)(void);
    /* Optional. Runs once, before any worker. The arguments last as long as the process. */
    bool (*prepare)(void *self, const char *env, vecenv_bytes options);
    /* Optional. Polled while only the first worker exists; the others start once it is true. */
    bool (*may_start_rest)(void *self);
} vecenv_supervisor_hooks;

/* All that a new worker needs. It holds no pointer, so it can be carried across exec. */
typedef struct vecenv_seat {
    int segment;
    int stacks;
    uint32_t worker;
    uint32_t num_workers;
    uint32_t first_env;
    uint32_t env_count;
    uint32_t restarts;
    double beat_period;
    uint32_t has_standbys;
    uint32_t builds_late; /* it replaces a worker of the same supervisor */
} vecenv_seat;

/* Supervises until the pool is shut down or the learner dies, and then returns false. Like fork,
 * it also returns in each new worker: with true, and `seat` filled in. */
bool vecenv_supervise(vecenv_tether tether, const vecenv_supervisor_hooks *hooks,
                      vecenv_seat *seat);

/* The worker. `env` counts from 0 within it. */

typedef struct vecenv_worker vecenv_worker;

/* What a driver can say about an env. */
typedef enum vecenv_part {
    VECENV_PART_OBJECTS,
    VECENV_PART_INFO,
    VECENV_PART_FINAL_OBSERVATION,
    VECENV_PART_FINAL_INFO,
    VECENV_PART_VALUE,
    VECENV_PART_ERROR,
    VECENV_PART_COUNT,
} vecenv_part;

typedef struct vecenv_work {
    const uint8_t *active;
    const uint32_t *resets; /* in a reset, the active envs as a list */
    size_t reset_count;
    const vecenv_bytes *arguments; /* each env's seed or action; NULL with action columns */
    vecenv_bytes options;
    const vecenv_value *actions;
    size_t action_count;
    bool keep_final; /* an env that finishes reports the two final parts in place of its info */
    void *const *observations;
    double *rewards;
    uint8_t *terminated;
    uint8_t *truncated;
} vecenv_work;

/* The memory of a random generator that all envs of a process share. Any draw must change its
 * first or its last 16 bytes. */
typedef struct vecenv_generator {
    uint8_t *state;
    size_t size;
} vecenv_generator;

typedef enum vecenv_saved {
    VECENV_SAVED_NOTHING,
    VECENV_SAVED_PART, /* as far as anyone knows */
    VECENV_SAVED_ALL,
} vecenv_saved;

typedef enum vecenv_restoring {
    VECENV_RESTORE_FOR_REPLAY, /* the env may be reset and stepped first, to build its simulator */
    VECENV_RESTORE_ALL,
    VECENV_RESTORE_WRAPPERS, /* the env's own state is suspected of making it crash */
} vecenv_restoring;

typedef struct vecenv_driver {
    void *self;
    /* Its envs are saved and replayed all together, and can be saved between any two steps.
     * Otherwise each is saved by itself, just before a reset. */
    bool is_block;
    /* Builds the envs. Env 0 must give its description as its value; the others may. Given the same
     * `entropy`, factories must draw the same random numbers, and given another, others. */
    void (*open)(void *self, uint32_t entropy);
    /* Gives the pool's description, which is that of its first env. */
    void (*configure)(void *self, vecenv_bytes description, const vecenv_leaf *observation_leaves,
                      size_t leaf_count);
    void (*reset)(void *self, const vecenv_work *work);
    void (*step)(void *self, const vecenv_work *work);
    void (*call)(void *self, uint32_t env, const char *name, vecenv_bytes arguments);
    void (*set_attr)(void *self, uint32_t env, const char *name, vecenv_bytes value);
    void (*close)(void *self);

    /* Writes one value, unless the env cannot be saved. */
    vecenv_saved (*save)(void *self, uint32_t env, vecenv_buffer *out);
    void (*restore)(void *self, uint32_t env, vecenv_bytes state, vecenv_restoring how);
    /* Told when a replacement begins and ends repeating the past. */
    void (*set_replaying)(void *self, bool is_replaying);
    /* A standby has become the worker, after so many restarts. */
    void (*resume)(void *self, uint32_t restarts);
    /* Optional. The env must not repeat its random numbers: any if its episode `is_lost`, and else
     * those of the generators that its checkpoint did not hold. */
    void (*reseed)(void *self, uint32_t env, int64_t seed, bool is_lost);
    /* Optional. Writes out what the language's own file objects have buffered. */
    void (*flush_files)(void *self);
} vecenv_driver;

/* Maps the worker's part of the segment and starts its heartbeat. NULL on failure. */
vecenv_worker *vecenv_worker_attach(const vecenv_seat *seat);

/* Serves the learner until the pool closes, and returns the exit code for the process. */
int vecenv_worker_run(vecenv_worker *worker, const vecenv_driver *driver);

/* Names the env that the driver is about to work on, and restarts the deadline. */
void vecenv_worker_enter(vecenv_worker *worker, uint32_t env);

/* Begin a part, write one value to the buffer, and end it. A part that is not ended is dropped. */
vecenv_buffer *vecenv_worker_begin(vecenv_worker *worker, uint32_t env, vecenv_part part);
void vecenv_worker_end(vecenv_worker *worker);

/* Optional, and not for a block: a memcpy to an env's row of a leaf, which spares the digest a
 * second pass. The row must not change again in the same command. */
void vecenv_worker_copy_row(vecenv_worker *worker, uint32_t env, size_t leaf, void *row,
                            const void *from);

/* In a call: it runs a method, as opposed to reading an attribute. */
void vecenv_worker_note_method(vecenv_worker *worker, uint32_t env);

/* In restore: the checkpoint lacks the state of this name. */
void vecenv_worker_note_missing(vecenv_worker *worker, uint32_t env, const char *name);

/* These five are for open and configure. An env that allows replay is replayed even if it talks to
 * other processes, or cannot be guarded. A known env is one of which the tests prove that it is
 * deterministic and that its checkpoints are complete. */
void vecenv_worker_mark_known(vecenv_worker *worker, uint32_t env);
void vecenv_worker_allow_replay(vecenv_worker *worker, uint32_t env);
void vecenv_worker_forbid_replay(vecenv_worker *worker, uint32_t env);
void vecenv_worker_save_every_reset(vecenv_worker *worker, uint32_t env);
void vecenv_worker_add_generator(vecenv_worker *worker, vecenv_generator generator);

/* Ends the process over an exception that counts as a crash, once its stack has been written. */
_Noreturn void vecenv_worker_crash(vecenv_worker *worker);

/* What is written to this descriptor becomes the `stack` of the worker's fault. The supervisor
 * sends the signal before it kills a late worker; the driver may answer by writing its stack. */
int vecenv_worker_stack_file(const vecenv_worker *worker);
int vecenv_stack_signal(void);

/* Crash records */

/* It points into `file`, but for the problem. */
typedef struct vecenv_record {
    vecenv_buffer file;
    const char *env;     /* a native env's name, or "" */
    const char *message; /* the fault's */
    vecenv_bytes recipe; /* a native env's options, or the binding's recipe */
    vecenv_seat seat;
    vecenv_bytes description;
    vecenv_bytes past;
    char problem[512];
} vecenv_record;

/* False, with a problem, if the file is not a whole record. Free `file` either way. */
bool vecenv_record_open(const char *path, vecenv_record *record);

/* A worker with no pool, for vecenv_worker_reproduce. */
vecenv_worker *vecenv_worker_alone(const vecenv_seat *seat);

/* Builds the envs and repeats the record. If the process survives that, `problem` says what
 * happened instead, and the result is true unless it was an error or a difference. */
bool vecenv_worker_reproduce(vecenv_worker *worker, const vecenv_driver *driver,
                             vecenv_record *record);

#endif
