/* The threads that are traced, and how their system calls are changed. */
#include <sys/syscall.h>
#include <unistd.h>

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
