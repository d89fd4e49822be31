/* The threads that are traced, and how their system calls are changed. */
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/os/proc.h"
#include "runtime/worker/guard/tracer.h"

task *find_task(const tracer *self, pid_t thread)
{
    FOR_EACH (task, own, &self->tasks) {
        if (own->id == thread) {
            return own;
        }
    }
    return NULL;
}

bool tracer_sees_open(const tracer *self, file_id id)
{
    bool is_open = false;
    vecenv_buffer all = {0};
    FOR_EACH (const task, own, &self->tasks) {
        /* Threads share their process's descriptors. */
        if (!is_open && syscall(SYS_tgkill, own->id, own->id, 0) == 0) {
            list_descriptors(own->id, &all);
            FOR_EACH (const descriptor, open, &all) {
                is_open |= open->id.inode == id.inode && (!id.device || is_same_file(open->id, id));
            }
        }
    }
    vecenv_buffer_free(&all);
    return is_open;
}

void task_rewrite(task *own, const system_call *call)
{
    own->is_rewritten = true;
    tracee_set_call(own->id, call);
}

void task_fake_result(task *own, int64_t result)
{
    task_rewrite(own, &(system_call){.number = SYS_getpid});
    own->has_result = true;
    own->result = result;
}

/* A simulator or an encoder has a pipe, a socket, a device or shared memory to be told things by.
 */
static bool has_own_connection(const tracer *self, pid_t process)
{
    vecenv_buffer all = {0};
    bool any = !list_descriptors(process, &all);
    FOR_EACH (const descriptor, own, &all) {
        char path[sizeof "/dev/shm/"];
        descriptor_path(process, own->number, path, sizeof path);
        bool is_plain = (S_ISREG(own->type) && strcmp(path, "/dev/shm/") != 0) ||
                        S_ISDIR(own->type) || is_stateless_device(own->type, own->special);
        FOR_EACH (const descriptor, old, &self->open_at_start) {
            is_plain |= is_same_file(old->id, own->id);
        }
        any |= !is_plain;
    }
    vecenv_buffer_free(&all);
    return any;
}

/* A shell that waits for a simulator has no connection itself, and must stay too. */
static bool is_background_job(const tracer *self, pid_t process)
{
    vecenv_buffer family = {0};
    list_descendants(process, &family);
    bool is_connected = has_own_connection(self, process);
    FOR_EACH (const pid_t, member, &family) {
        is_connected |= has_own_connection(self, *member);
    }
    vecenv_buffer_free(&family);
    return !is_connected;
}

void kill_background_jobs(const tracer *self)
{
    FOR_EACH (const pid_t, id, &self->replay_tasks) {
        /* The second is true for a process, and not for a thread. */
        if (find_task(self, *id) && syscall(SYS_tgkill, *id, *id, 0) == 0 &&
            is_background_job(self, *id)) {
            kill(*id, SIGKILL);
        }
    }
}
