/* What the kernel says about memory: of the cgroup or the machine, and of a process. */
#ifndef RUNTIME_OS_MEMORY_H
#define RUNTIME_OS_MEMORY_H

#include <sys/types.h>

#include "ipc/buffer.h"
#include "runtime/os/cgroup.h"

/* Bytes, or 0 where unknown. */
typedef struct memory_facts {
    uint64_t held;
    double growth; /* a second */
    uint64_t left;
    uint64_t total;
    uint64_t is_container;
} memory_facts;

/* Where this process's memory is accounted. */
typedef cgroup memory_scope;

void memory_scope_find(memory_scope *scope, const char *root);

/* Fills in `left`, `total` and `is_container` for the tightest of the limits that apply. Cache that
 * the kernel can reclaim counts as left. */
memory_facts memory_headroom(const memory_scope *scope);

typedef struct oom_counts {
    uint64_t kills;
    bool are_own;    /* they were in this cgroup; otherwise anywhere on the machine */
    uint64_t stalls; /* otherwise, how often the machine itself has had no page to give */
} oom_counts;

oom_counts memory_oom_counts(const memory_scope *scope);

/* Whether an OOM kill takes every process of this cgroup, or of one above it. */
bool memory_oom_takes_group(const memory_scope *scope);

/* Cheap, but it counts the pages that came through a fork. */
uint64_t memory_anonymous(pid_t pid);

/* What ending the process would free. It costs about 8 ms for each GiB that is mapped. `inherited`
 * is the anonymous memory that it was forked with. */
uint64_t memory_held(pid_t pid, uint64_t inherited);

/* A process with its descendants. Between two weighings, what they hold is taken to move with their
 * anonymous memory. */
typedef struct weighing {
    uint64_t held;
    uint64_t anonymous;
    double duration;
    double due; /* the next one */
} weighing;

uint64_t memory_anonymous_of_all(const vecenv_buffer *pids);

/* Updates `last`. Weighed only when due, `peers` such processes take a small share of the time. */
void memory_weigh(weighing *last, pid_t pid, uint64_t inherited, const vecenv_buffer *descendants,
                  uint64_t anonymous, uint32_t peers);
uint64_t memory_estimate(weighing last, uint64_t anonymous);

/* Gives the heap's free pages back to the kernel, but for up to 64 MiB that glibc keeps at the top
 * of each arena after the first. */
void vecenv_trim_heap(void);

#endif
