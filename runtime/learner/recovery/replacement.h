/* Brings a worker's new process up to date: chooses where its envs come from, sends it the replay
 * log, and takes in what the replay found. */
#ifndef RUNTIME_LEARNER_RECOVERY_REPLACEMENT_H
#define RUNTIME_LEARNER_RECOVERY_REPLACEMENT_H

#include "runtime/learner/recovery/recovery.h"

/* Sends a process that has greeted its replay log. For a pool's first workers that is empty. */
void replacement_configure(recovery *self);

/* Takes its greeting, or its answer to the log. It may be killed, if another kind of replacement
 * would do better. */
void replacement_take_reply(recovery *self, const worker_reply *reply);

#endif
