/* What the kernel says about memory: of the cgroup or the machine, and of a process. */
#ifndef RUNTIME_OS_MEMORY_H
#define RUNTIME_OS_MEMORY_H

#include <sys/types.h>

#include "ipc/buffer.h"
#include "runtime/os/cgroup.h"
#include "runtime/os/embed.h"

/* Bytes, or 0 where unknown. */
typedef struct memory_facts {
    uint64_t held;
    double growth; /* bytes a second */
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

/* Whether this cgroup can go on in swap at its limit. Version 1's cap on swap is not read. */
bool memory_can_swap(const memory_scope *scope);

/* Whether its limit is a memory.high, at which the kernel stalls it and kills nothing. */
bool memory_is_throttled(const memory_scope *scope);

typedef struct oom_counts {
    uint64_t kills;
    bool are_own;    /* they were in this cgroup; otherwise anywhere on the machine */
    uint64_t stalls; /* if not are_own: how often an allocation on the machine has had to wait */
} oom_counts;

oom_counts memory_oom_counts(const memory_scope *scope);

/* Whether an OOM kill takes every process of this cgroup, or of one above it. */
bool memory_oom_takes_group(const memory_scope *scope);

/* Resident anonymous bytes. Cheap to read, but it includes pages shared through a fork. */
uint64_t memory_anonymous(pid_t pid);

/* What ending the process would free. It costs about 8 ms for each GiB that is mapped. `inherited`
 * is the anonymous memory that it was forked with. */
uint64_t memory_held(pid_t pid, uint64_t inherited);

/* The same for a fork that allocates nothing. Where the kernel does not say which pages are shared
 * (gVisor, and Linux before 4.14), all count. */
uint64_t memory_held_at_most(pid_t pid);

/* The latest measurement of a process and its descendants. Measuring is slow, so between two
 * measurements `held` is assumed to change as the anonymous memory does. */
typedef struct memory_measurement {
    uint64_t held;
    uint64_t anonymous;
    size_t descendant_count;
    double duration;
    double due; /* when to measure again */
} memory_measurement;

/* Also lists those that have memory of their own, for the functions below. */
uint64_t memory_anonymous_of_descendants(pid_t pid, vecenv_buffer *descendants);

bool memory_is_due(const memory_measurement *last, const vecenv_buffer *descendants);

/* Updates `last`, and sets its `due` so that measuring `peers` such processes takes a small share
 * of the time. */
void memory_measure(memory_measurement *last, pid_t pid, uint64_t inherited,
                    const vecenv_buffer *descendants, uint64_t anonymous, uint32_t peers);
uint64_t memory_estimate(memory_measurement last, uint64_t anonymous);

#endif
