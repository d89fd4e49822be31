/* Keeps a replacement from doing again to the world what its predecessor has done.
 *
 * A second process traces the system calls of the replacement, its threads and its children, so it
 * makes no difference which library makes them, and a healthy worker pays nothing. While factories
 * run, what they would destroy is kept. While commands are replayed, nothing that was there before
 * is changed; where that cannot be had by pretending, the replacement is killed.
 */
#ifndef RUNTIME_WORKER_GUARD_GUARD_H
#define RUNTIME_WORKER_GUARD_GUARD_H

#include <stdatomic.h>

#include "runtime/os/resources.h"
#include "runtime/protocol/segment_layout.h"

typedef enum guard_mode { GUARD_BUILDING, GUARD_REPLAYING, GUARD_ENDING } guard_mode;

enum { MAX_OUTSIDE_RANGES = 256 };

/* Shared by the worker and its tracer. */
typedef struct guard_page {
    /* The worker's */
    _Atomic guard_mode mode;
    _Atomic bool may_talk; /* every env that is replayed has opted in */
    struct timespec since; /* when the commands that are replayed first began */
    bool repeats_all;      /* since the factory, so that its files will be made whole again */
    size_t range_count;
    shared_range ranges[MAX_OUTSIDE_RANGES]; /* those that are private for now */

    /* The tracer's */
    size_t mapped_count;
    file_id mapped[MAX_OUTSIDE_RANGES]; /* others' files that a factory mapped */
    name_list changed;                  /* files that the replay read, and that had changed */
} guard_page;

typedef struct guard {
    guard_page *page; /* NULL while nothing is traced */
    pid_t tracer;
    int error; /* why the last guard_begin failed */
} guard;

/* The caller must have no thread but its heartbeat, and a child must inherit the channel. The
 * tracer lists there the files that it has kept, and says there and in `stack_file` why it killed.
 */
bool guard_begin(guard *self, const inheritance *inherited, shared_channel *channel,
                 int stack_file);

/* False if the memory that is shared with others could not be made private. */
bool guard_enter_replay(guard *self, const inheritance *inherited, struct timespec since);

/* Returns the page's `changed`. */
name_list guard_end(guard *self);

/* guard_memory.c: writes to these ranges go to private copies, until they are shared again. */
bool ranges_make_private(const shared_range *ranges, size_t count);
void ranges_share_again(void);

#endif
