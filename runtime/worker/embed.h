/* For language bindings: run envs under the worker loop. `env` counts from 0 within the worker. */
#ifndef RUNTIME_WORKER_EMBED_H
#define RUNTIME_WORKER_EMBED_H

#include "runtime/protocol/embed.h"

typedef struct vecenv_worker vecenv_worker;

typedef struct vecenv_work {
    const uint8_t *active;
    const uint32_t *resets; /* in a reset, the active envs as a list */
    size_t reset_count;
    const vecenv_bytes *arguments; /* each env's seed or action; NULL with action columns */
    const vecenv_bytes *options;   /* each env's; NULL in an autoreset */
    const vecenv_value *actions;
    size_t action_count;
    bool keep_final; /* an env that finishes reports the two final parts in place of its info */
    void *const *observations;
    double *rewards;
    uint8_t *terminated;
    uint8_t *truncated;
} vecenv_work;

/* The memory of a random generator that all envs of a process share. Any draw must change its first
 * or its last 16 bytes, since only those are polled. */
typedef struct vecenv_generator {
    uint8_t *state;
    size_t size;
} vecenv_generator;

typedef enum vecenv_saved {
    VECENV_SAVED_NOTHING,
    VECENV_SAVED_PART, /* it may lack some of the env's state */
    VECENV_SAVED_ALL,
} vecenv_saved;

typedef enum vecenv_saving {
    VECENV_SAVE_BEFORE_RESET,
    VECENV_SAVE_IF_ENOUGH, /* between two steps, if the episode can go on from what is saved */
    VECENV_SAVE_ANYHOW,    /* between two steps, whatever can be saved */
} vecenv_saving;

typedef enum vecenv_restoring {
    VECENV_RESTORE_FOR_REPLAY, /* the env may be reset and stepped first, to build its simulator */
    VECENV_RESTORE_ALL,
    VECENV_RESTORE_WRAPPERS, /* the env's own state is suspected of making it crash */
} vecenv_restoring;

typedef struct vecenv_driver {
    void *self;
    /* True if its envs are saved and replayed all together, and can be saved between any two steps.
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
    vecenv_saved (*save)(void *self, uint32_t env, vecenv_saving when, vecenv_buffer *out);
    /* The env may have run. A state of none is that of a new env. True if the env now has all of
     * the state that it was saved with. */
    bool (*restore)(void *self, uint32_t env, vecenv_bytes state, vecenv_restoring how);
    /* Called when a replay or a load begins, and when it ends. */
    void (*set_replaying)(void *self, bool is_replaying);
    /* A standby has become the worker, after so many restarts. */
    void (*resume)(void *self, uint32_t restarts);
    /* Optional. Keeps the env from repeating its random numbers: reseeds all of its generators if
     * its episode `is_lost`, and otherwise those that its checkpoint did not hold. */
    void (*reseed)(void *self, uint32_t env, int64_t seed, bool is_lost);
    /* Optional. Puts the generators that all envs share on the stream of this number. */
    void (*reseed_shared)(void *self, uint32_t stream);
    /* Optional. Whether a shared generator that is not among the worker's has been drawn from. */
    bool (*has_unrecorded_draws)(void *self);
    /* Optional. Writes out what the language's own file objects have buffered. */
    void (*flush_files)(void *self);
} vecenv_driver;

/* Maps the worker's part of the segment and starts its heartbeat. NULL on failure. */
vecenv_worker *vecenv_worker_attach(const vecenv_worker_spec *spec);

/* Serves the learner until the pool closes, and returns the exit code for the process. */
int vecenv_worker_run(vecenv_worker *worker, const vecenv_driver *driver);

/* It differs for each command that the worker receives. */
uint64_t vecenv_worker_command_number(const vecenv_worker *worker);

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
void vecenv_worker_report_method(vecenv_worker *worker, uint32_t env);

/* For the counters: what the binding runs in C, and what it does not. Long text is cut. */
void vecenv_worker_report_acceleration(vecenv_worker *worker, const char *lines);

/* In restore: the checkpoint lacks the state of this name. */
void vecenv_worker_report_missing(vecenv_worker *worker, uint32_t env, const char *name);

/* The rest of this group are for open and configure. An env that allows replay is replayed even if
 * it talks to other processes, or cannot be guarded. A built-in env draws from no shared generator,
 * and does nothing outside its process. A known env is one of which the tests prove that it is
 * deterministic, and that its factory and its checkpoints bring it back. */
void vecenv_worker_mark_builtin(vecenv_worker *worker, uint32_t env);
void vecenv_worker_mark_known(vecenv_worker *worker, uint32_t env);
void vecenv_worker_allow_replay(vecenv_worker *worker, uint32_t env);
void vecenv_worker_forbid_replay(vecenv_worker *worker, uint32_t env);
void vecenv_worker_save_every_reset(vecenv_worker *worker, uint32_t env);
void vecenv_worker_add_generator(vecenv_worker *worker, vecenv_generator generator);

/* Ends the process over an exception that counts as a crash, once its stack has been written. */
_Noreturn void vecenv_worker_crash(vecenv_worker *worker);

/* What is written to this descriptor becomes the `stack` of the worker's fault. */
int vecenv_worker_stack_file(const vecenv_worker *worker);

/* The worker's end of vecenv_open_reports. Any of its threads may call the last three functions. */
typedef struct vecenv_reporter {
    void *self;
    /* They may be torn, and then they are given again. They are also given after the factories. */
    void (*take_settings)(void *self, vecenv_bytes settings);
    void (*before_reply)(void *self); /* optional */
} vecenv_reporter;

typedef struct vecenv_activity {
    int32_t env; /* negative for none */
    vecenv_phase phase;
    uint32_t restarts;
} vecenv_activity;

void vecenv_worker_set_reporter(vecenv_worker *worker, vecenv_reporter reporter);
bool vecenv_worker_report(vecenv_worker *worker, int file, vecenv_bytes report);
vecenv_activity vecenv_worker_activity(const vecenv_worker *worker);

/* While it waits for a person, no deadline runs and no stall is reported. Then they start over. */
void vecenv_worker_pause(vecenv_worker *worker, bool is_paused);

/* A worker in the learner's own process, from vecenv_launch_in_learner. It has no heartbeat, no
 * standby and no guard, and changes nothing about the process. NULL on failure. */
vecenv_worker *vecenv_worker_in_learner(const vecenv_worker_spec *spec);

/* Does all that it can without waiting for the learner. The first call builds the envs. */
void vecenv_worker_serve(vecenv_worker *worker, const vecenv_driver *driver);

/* It does not close the envs. */
void vecenv_worker_free(vecenv_worker *worker);

/* A worker with no pool, for vecenv_worker_reproduce. */
vecenv_worker *vecenv_worker_alone(const vecenv_worker_spec *spec);

/* Builds the envs and repeats the record. If the process survives that, `problem` says what
 * happened instead, and the result is true unless it was an error or a difference. */
bool vecenv_worker_reproduce(vecenv_worker *worker, const vecenv_driver *driver,
                             vecenv_record *record);

#endif
