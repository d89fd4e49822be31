/* For a process that has the pool's segment mapped already. */
#ifndef RUNTIME_MONITOR_STATS_READER_H
#define RUNTIME_MONITOR_STATS_READER_H

#include "ipc/segment.h"
#include "runtime/monitor/embed.h"

/* `control` maps the header and the channels. NULL without memory. */
vecenv_stats_reader *stats_reader_new(mapping control, pid_t supervisor, uint32_t num_envs,
                                      uint32_t num_workers);

#endif
