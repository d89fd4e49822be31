/* A pool, as the learner has it: one of each module. Each keeps its own state to itself.
 *
 * A step goes down through submit.c (check it), dispatch.c (drive it to its end) and
 * transport/link.c (one worker's rings), and comes back through wait.c. The folders are layers:
 *
 *   transport/   the processes and the memory that they share
 *   batch/       what each env is to do, and the result
 *   recovery/    the journal, and the way back from a death
 *   state/       saving and loading */
#ifndef RUNTIME_LEARNER_POOL_H
#define RUNTIME_LEARNER_POOL_H

#include "runtime/learner/batch/ready_queue.h"
#include "runtime/learner/embed.h"
#include "runtime/learner/recovery/recovery.h"
#include "runtime/learner/state/loader.h"
#include "runtime/learner/state/saver.h"
#include "runtime/learner/transport/step_timing.h"

struct vecenv_pool {
    pool_context context;
    pool_segment *segment;
    supervisor_process *supervisor;
    slot_set *slots;
    step_timing *timing;
    crash_saver *crash_saver; /* NULL without crash_dir */

    /* These need the number of workers, so a remote pool lacks them until a server has answered. */
    link_set *links;
    job_set *jobs;
    result_builder *result;
    episode_table *episodes;
    ready_queue *ready;
    fault_log *faults;
    recovery **recoveries; /* one for each worker */
    state_parts state_parts;
    saver *saver;
    bool has_workers; /* all of those were made, and the workers have not been shut down */

    /* Made when they are first asked for */
    struct delivery *delivery;
    vecenv_stats_reader *stats;
    loader *loader; /* of the latest load */

    vecenv_result shown;
    uint32_t remote_seed;
    uint32_t reports_seen;

    /* dispatch.c's */
    uint32_t next_turn; /* the worker that is served first */
    double next_start_warning;

    /* For a caller that was interrupted. `finished` is the request whose result is shown, if any.
     * Once that is put back, the request counts as pending again. */
    bool is_abandoned; /* a wait has run out, so a reset may discard the request */
    vecenv_op finished;
    bool is_put_back;
};

/* vecenv_create, for a pool whose first workers have this generation. */
vecenv_status pool_create(const vecenv_config *config, uint32_t first_generation, bool may_fork,
                          vecenv_pool **out);

/* Makes the modules that need the number of workers. It breaks the pool if it fails. */
vecenv_status pool_add_workers(vecenv_pool *pool);

/* Its processes must be gone, and its delivery closed. */
void pool_free(vecenv_pool *pool);

/* Copies a struct that begins with its size, which was `first_size` in its first release. Fields
 * that `given` lacks keep their values. False if it sets fields that this release lacks. */
bool copy_sized(void *known, size_t known_size, size_t first_size, const void *given);

#endif
