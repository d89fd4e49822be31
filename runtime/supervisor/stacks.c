/* Asks a worker for its stack, and reads it from the file that all workers write their stacks to.
 */
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/supervisor/supervisor.h"

static const double fork_stack_timeout = 3;

static size_t read_stack(const supervisor *self, const worker_entry *worker, size_t from,
                         char text[STACK_KEPT])
{
    off_t start = (off_t)worker->death.worker * STACK_STRIDE + (off_t)from;
    ssize_t size =
        from + STACK_KEPT <= STACK_STRIDE ? pread(self->stacks, text, STACK_KEPT, start) : 0;
    return size > 0 ? strnlen(text, (size_t)size) : 0;
}

size_t take_stack(const supervisor *self, worker_entry *worker, char text[STACK_KEPT])
{
    size_t start = worker->stack_start;
    for (size_t size; (size = read_stack(self, worker, worker->stack_start, text)) > 0;) {
        worker->stack_start += size;
    }
    return read_stack(self, worker, start, text);
}

void erase_stacks(const supervisor *self, const worker_entry *worker)
{
    size_t start = (size_t)worker->death.worker * STACK_STRIDE;
    segment_release(self->stacks, start, STACK_STRIDE);
    /* gVisor cannot release a part of a file, and the next worker would be given these stacks. */
    char text[STACK_KEPT];
    for (size_t at = 0, size; (size = read_stack(self, worker, at, text)) > 0; at += size) {
        (void)!pwrite(self->stacks, memset(text, 0, size), size, (off_t)(start + at));
    }
}

bool ask_for_stack(worker_entry *worker, pid_t thread, int signal_number, double timeout)
{
    worker->stack_size = 0;
    worker->stack_due = clock_now() + timeout;
    return worker->stack_start < STACK_STRIDE / 2 && thread > 0 &&
           syscall(SYS_tgkill, worker->pid, thread, signal_number) == 0;
}

bool stack_is_complete(const supervisor *self, worker_entry *worker)
{
    char text[STACK_KEPT];
    size_t before = worker->stack_size;
    worker->stack_size = read_stack(self, worker, worker->stack_start, text);
    /* A line is written in pieces, and a writer that is short of a core pauses between them. */
    return (before > 0 && worker->stack_size == before && text[before - 1] == '\n') ||
           clock_now() >= worker->stack_due;
}

/* A debugger would stop at the signal, and copying the worker takes memory. */
bool ask_for_stack_from_fork(supervisor *self, worker_entry *worker)
{
    memory_facts room = memory_headroom(&self->scope);
    pid_t thread = atomic_load(&status_of(self, worker)->beat_thread);
    return !process_is_stopped(worker->pid) && !headroom_is_short(&room) &&
           ask_for_stack(worker, thread, stall_signal(), fork_stack_timeout);
}
