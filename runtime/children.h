/* What /proc says about a process and its children. */
#ifndef RUNTIME_CHILDREN_H
#define RUNTIME_CHILDREN_H

#include <sys/types.h>

#include "ipc/buffer.h"

/* Reads as much as fits of the file whose path is formatted. False if that is nothing. */
__attribute__((format(printf, 3, 4))) bool read_text(char *content, size_t size, const char *format,
                                                     ...);

/* getpid, but with no system call after the first in each process. */
pid_t own_pid(void);

/* The state letter, such as 'T' for stopped and 't' for traced; 0 if it cannot be read. */
char process_state(pid_t pid);
double process_cpu_seconds(pid_t pid);

/* Seconds that its main thread has been on a core, and waiting for one. 0 where unknown. */
typedef struct turns {
    double running;
    double queued;
} turns;
turns process_turns(pid_t pid);

/* The bytes that this process, and the children that it has reaped, have written to files, pipes
 * and terminals. 0 where the kernel does not count them. */
uint64_t own_bytes_written(void);

/* The number of its first descriptor whose path contains `part`, or -1. */
int process_descriptor(pid_t pid, const char *part);
bool process_is_being_killed(pid_t pid);

/* Replaces `pids` with an array of the caller's children. */
void list_children(vecenv_buffer *pids);
void list_descendants(pid_t pid, vecenv_buffer *pids);

static inline size_t pid_count(const vecenv_buffer *pids)
{
    return pids->size / sizeof(pid_t);
}

static inline pid_t pid_at(const vecenv_buffer *pids, size_t index)
{
    pid_t pid;
    memcpy(&pid, pids->data + index * sizeof pid, sizeof pid);
    return pid;
}

#endif
