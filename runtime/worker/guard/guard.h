/* The guard keeps a replacement from repeating its predecessor's side effects, and likewise a
 * worker that loads a saved state.
 *
 * A second process traces the system calls of the replacement, its threads and its children, so it
 * makes no difference which library makes them, and a healthy worker pays nothing. While factories
 * run, files that they would destroy are backed up. While commands are replayed, nothing that
 * existed before is changed; where a call cannot be faked, the replacement is killed.
 */
#ifndef RUNTIME_WORKER_GUARD_GUARD_H
#define RUNTIME_WORKER_GUARD_GUARD_H

#include <stdatomic.h>

#include "runtime/protocol/segment_layout.h"
#include "runtime/worker/guard/page.h"

typedef struct guard {
    guard_page *page; /* NULL while nothing is traced */
    pid_t tracer;
    int error; /* why the last guard_begin failed */
} guard;

/* The caller must have no thread but its heartbeat, unless its envs are live: then their threads
 * and children are traced too. A child must inherit the channel. The tracer lists its backup files
 * there. If it kills the worker, it says why there and in `stack_file`. */
bool guard_begin(guard *self, const inheritance *inherited, shared_channel *channel, int stack_file,
                 bool is_live);

/* False if the memory that is shared with others could not be made private. */
bool guard_enter_replay(guard *self, const inheritance *inherited, struct timespec since);

/* Stops tracing. Returns the files that the replay read and that had changed. */
name_list guard_end(guard *self);

#endif
