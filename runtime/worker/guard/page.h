/* The page of memory that a guarded worker and its tracer share. */
#ifndef RUNTIME_WORKER_GUARD_PAGE_H
#define RUNTIME_WORKER_GUARD_PAGE_H

#include <time.h>

#include <sys/stat.h>

#include "runtime/os/names.h"
#include "runtime/os/resources.h"

typedef enum guard_mode { GUARD_BUILDING, GUARD_REPLAYING, GUARD_ENDING } guard_mode;

enum { MAX_OUTSIDE_RANGES = 256 };

typedef struct guard_page {
    /* Written by the worker */
    _Atomic guard_mode mode;
    _Atomic bool may_talk; /* every replayed env may talk to other processes */
    struct timespec since; /* when the replayed commands first began to run */
    bool repeats_all;      /* all commands since the factory, so its files will be whole again */
    size_t range_count;
    shared_range ranges[MAX_OUTSIDE_RANGES]; /* shared mappings, private during the replay */

    /* Written by the tracer */
    size_t mapped_count;
    file_id mapped[MAX_OUTSIDE_RANGES]; /* files of others that a factory mapped */
    name_list changed; /* files that were read and had changed, or that now have a second copy */
} guard_page;

static inline bool guard_counts_as_changed(const guard_page *page, const struct stat *file)
{
    struct timespec since = page->since;
    return file->st_mtim.tv_sec != since.tv_sec ? file->st_mtim.tv_sec > since.tv_sec
                                                : file->st_mtim.tv_nsec >= since.tv_nsec;
}

#endif
