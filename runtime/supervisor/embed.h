/* For language bindings: be the supervisor of a pool. */
#ifndef RUNTIME_SUPERVISOR_EMBED_H
#define RUNTIME_SUPERVISOR_EMBED_H

#include "runtime/protocol/embed.h"

typedef struct vecenv_supervisor_hooks {
    void *self;
    pid_t (*fork_process)(void);
    /* Optional. Runs once, before any worker. The arguments last as long as the process. */
    bool (*prepare)(void *self, const char *env, vecenv_bytes options);
    /* Optional. Polled while only the first worker exists; the others start once it is true. */
    bool (*may_start_rest)(void *self);
} vecenv_supervisor_hooks;

/* Supervises until the pool is shut down or the learner dies, and then returns false. Like fork, it
 * also returns in each new worker: with true, and `spec` filled in. */
bool vecenv_supervise(vecenv_supervisor_fds fds, const vecenv_supervisor_hooks *hooks,
                      vecenv_worker_spec *spec);

#endif
