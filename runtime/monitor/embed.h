/* For language bindings: a pool's counters, and the machine's limits. */
#ifndef RUNTIME_MONITOR_EMBED_H
#define RUNTIME_MONITOR_EMBED_H

#include "runtime/protocol/embed.h"

/* Reads a pool's counters. */
typedef struct vecenv_stats_reader vecenv_stats_reader;

/* Read-only, and holds nothing of the pool between readings. NULL unless that process is a
 * supervisor or a gateway of this user and release. `release` gets the pool's, or "" if there is
 * none. */
vecenv_stats_reader *vecenv_stats_open(pid_t supervisor, char release[VECENV_RELEASE_SIZE]);
void vecenv_stats_close(vecenv_stats_reader *self);

/* Writes a map; see runtime/monitor/stats_reader.c. The costs are the workers' memory and CPU time.
 * False once another process's pool has ended. */
bool vecenv_read_counters(vecenv_stats_reader *self, bool with_costs, vecenv_buffer *out);

typedef struct vecenv_machine {
    uint32_t allowed_cores;
    uint32_t usable_cores; /* under the quota too */
    double cpu_quota;      /* in cores; 0: none */
    uint64_t memory_total; /* 0: unknown */
    uint64_t memory_left;
    bool memory_is_limited; /* by a cgroup; otherwise the two are the machine's, with its swap */
    bool oom_takes_group;
    bool has_memfd; /* otherwise segments are in /dev/shm */
    bool proc_is_emulated;
} vecenv_machine;

/* What a pool would find. `root` goes before each path in /proc and /sys; it is "" but in tests. */
vecenv_machine vecenv_survey(const char *root);

#endif
