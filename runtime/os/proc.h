/* What /proc says about a process and its children. */
#ifndef RUNTIME_OS_PROC_H
#define RUNTIME_OS_PROC_H

#include <sys/types.h>

#include "ipc/buffer.h"

/* Reads as much as fits of the file whose path is formatted. False if that is nothing. */
__attribute__((format(printf, 3, 4))) bool read_text(char *content, size_t size, const char *format,
                                                     ...);

/* The number after `key` at the start of a line. number_in gives 0 if there is none. */
bool find_number(const char *content, const char *key, uint64_t *number);
uint64_t number_in(const char *content, const char *key);

/* True in a sandbox such as gVisor, whose /proc only imitates Linux's. There, processor time is
 * sampled, so a brief run leaves no trace, and no page is known to be shared. */
bool proc_is_emulated(void);

/* getpid, but with no system call after the first in each process. */
pid_t own_pid(void);

/* The state letter, such as 'T' for stopped and 't' for traced; 0 if it cannot be read. */
char process_state(pid_t pid);

/* By a signal or by a tracer. */
bool process_is_stopped(pid_t pid);

/* 0 if it is not traced. */
pid_t process_tracer(pid_t pid);

/* True if a debugger traces it. A tracer in the process's own group is the replay guard. */
bool process_is_debugged(pid_t pid);
double process_cpu_seconds(pid_t pid);
double thread_cpu_seconds(pid_t pid, pid_t thread);

typedef struct resource_use {
    double cpu_seconds;
    double io_bytes;
} resource_use;

/* Adds what a process and its descendants have used so far, those that they reaped included. */
void add_family_use(resource_use *total, pid_t pid, vecenv_buffer *scratch);

/* Seconds that its main thread has been on a core, and waiting for one. 0 where unknown. */
typedef struct sched_times {
    double running;
    double queued;
} sched_times;
sched_times process_sched_times(pid_t pid);

/* The bytes that this process, and the children that it has reaped, have written to files, pipes
 * and terminals. 0 where the kernel does not count them. */
uint64_t own_bytes_written(void);

/* A write that own_bytes_written leaves out. */
ssize_t write_uncounted(int file, const void *data, size_t size);

/* The number of its first descriptor whose path contains `part`, or -1. */
int process_descriptor(pid_t pid, const char *part);
bool process_is_being_killed(pid_t pid);

/* Replaces `pids` with an array of the caller's children. */
void list_children(vecenv_buffer *pids);
void list_descendants(pid_t pid, vecenv_buffer *pids);
/* A child that is not wanted is left out together with its own descendants. */
void list_descendants_if(pid_t pid, bool (*is_wanted)(pid_t parent, pid_t child),
                         vecenv_buffer *pids);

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

static inline bool has_pid(const vecenv_buffer *pids, pid_t pid)
{
    for (size_t i = 0; i < pid_count(pids); i++) {
        if (pid_at(pids, i) == pid) {
            return true;
        }
    }
    return false;
}

#endif
