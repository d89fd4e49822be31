/* Follows every thread of a replacement and of its descendants, from one system call to the next.
 */
#include "runtime/worker/guard/tracer.h"

#include <errno.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/os/title.h"

/* In seconds. Other threads and children may still be busy with what the replay handed them. */
static const double settled_after = 0.02;
static const double longest_settling = 0.5;

enum { SYSCALL_STOP = SIGTRAP | 0x80 };

/* If the tracer dies, so does all that it traces, rather than go on unguarded. */
static const long trace_options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK |
                                  PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL;

static long trace_request(long request, pid_t thread, long data)
{
    return syscall(SYS_ptrace, request, thread, 0, data);
}

static task *task_of(tracer *self, pid_t thread)
{
    if (!find_task(self, thread)) {
        buffer_append(&self->tasks, &(task){.id = thread}, sizeof(task));
        if (self->is_replaying) {
            buffer_append(&self->replay_tasks, &thread, sizeof thread);
        }
    }
    if (self->tasks.failed || self->files.failed || self->outside.failed) {
        tracer_give_up(self);
    }
    return find_task(self, thread);
}

static void forget_task(tracer *self, pid_t thread)
{
    task *own = find_task(self, thread);
    if (own) {
        self->tasks.size -= sizeof *own;
        memmove(own, self->tasks.data + self->tasks.size, sizeof *own);
    }
}

/* Before Linux 4.7, waitid refuses __WALL, and sees only processes. Threads need no peeking, so
 * waitpid takes those, and leaves one in `*thread`. SIGCHLD is blocked, and comes for both. */
static int peek_on_old_kernel(int flags, siginfo_t *info, pid_t *thread, int *status)
{
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    while (waitid(P_ALL, 0, info, flags | WNOHANG) == 0) {
        *thread = info->si_pid == 0 ? waitpid(-1, status, (int)__WCLONE | WNOHANG) : 0;
        if (info->si_pid != 0 || *thread > 0 || (flags & WNOHANG)) {
            return 0;
        }
        sigwaitinfo(&child, NULL);
    }
    return -1;
}

/* Older releases of gVisor report a stop as a death by the number that marks a stop in a status. */
static bool is_stop(const siginfo_t *info)
{
    return info->si_code == CLD_TRAPPED ||
           (info->si_code == CLD_KILLED && WIFSTOPPED(info->si_status));
}

/* Returns a thread that has stopped, or 0 if none has and `waits` is false. */
static pid_t next_stop(tracer *self, bool waits, int *status)
{
    for (;;) {
        /* Peek first. The supervisor hears of the worker's death only once it is reaped here, which
         * leaves time to clean up. */
        siginfo_t info = {0};
        pid_t thread = 0;
        int flags = WEXITED | WSTOPPED | WNOWAIT | (waits ? 0 : WNOHANG);
        if ((waitid(P_ALL, 0, &info, flags | __WALL) != 0 &&
             (errno != EINVAL || peek_on_old_kernel(flags, &info, &thread, status) != 0)) ||
            (info.si_pid == self->worker && !is_stop(&info))) {
            tracer_give_up(self);
        }
        bool has_status = thread > 0;
        thread = has_status ? thread : info.si_pid;
        if (thread == 0) {
            return 0;
        }
        if ((has_status || waitpid(thread, status, __WALL) > 0) && WIFSTOPPED(*status)) {
            return thread;
        }
        if (thread == self->worker) {
            tracer_give_up(self);
        }
        forget_task(self, thread);
    }
}

static void leave_call(tracer *self, task *own)
{
    calls_exit(self, own);
    if (own->is_rewritten) {
        tracee_set_result(own->id, &own->call,
                          own->has_result ? own->result : tracee_get_result(own->id));
    }
    *own = (task){.id = own->id, .is_interrupted = own->is_interrupted};
}

/* Does what the stop calls for, and returns the signal to pass on. */
static int take_stop(tracer *self, pid_t thread, int status)
{
    int event = status >> 16;
    unsigned long other = 0;
    if (event != 0 && event != PTRACE_EVENT_STOP) {
        trace_request(PTRACE_GETEVENTMSG, thread, (long)&other);
    }
    if (event == PTRACE_EVENT_EXEC) {
        /* Whichever thread called it goes on under the process's id. */
        forget_task(self, (pid_t)other);
        task_of(self, thread)->is_inside = true;
    } else if (other > 0 && kill((pid_t)other, 0) == 0) {
        task_of(self, (pid_t)other);
    }
    task *own = task_of(self, thread);
    if (WSTOPSIG(status) != SYSCALL_STOP) {
        return event == 0 ? WSTOPSIG(status) : 0;
    }
    if (own->is_inside) {
        leave_call(self, own);
    } else if (!own->is_interrupted && tracee_get_call(thread, &own->call)) {
        own->is_inside = true;
        self->is_replaying |= self->page->mode == GUARD_REPLAYING;
        if (!self->is_settling) {
            calls_enter(self, own);
        }
    }
    return 0;
}

static void resume(pid_t thread, int status, int signal_number)
{
    bool is_job_stopped = status >> 16 == PTRACE_EVENT_STOP && WSTOPSIG(status) != SIGTRAP;
    trace_request(is_job_stopped ? PTRACE_LISTEN : PTRACE_SYSCALL, thread, signal_number);
}

/* Until the worker's own thread is stopped in guard_end. */
static void follow(tracer *self)
{
    for (int status = 0;;) {
        pid_t thread = next_stop(self, true, &status);
        if (thread == self->worker && WSTOPSIG(status) == SYSCALL_STOP &&
            self->page->mode == GUARD_ENDING && !task_of(self, thread)->is_inside) {
            return;
        }
        resume(thread, status, take_stop(self, thread, status));
    }
}

static void let_others_settle(tracer *self)
{
    double began = clock_now();
    double last = began;
    while (self->tasks.size > sizeof(task) &&
           clock_now() < sooner(last + settled_after, began + longest_settling)) {
        int status = 0;
        pid_t thread = next_stop(self, false, &status);
        if (thread) {
            resume(thread, status, take_stop(self, thread, status));
            last = clock_now();
        } else {
            clock_sleep(settled_after / 100);
        }
    }
}

/* ptrace can detach from a thread only while that is stopped. */
static void detach_others(tracer *self)
{
    for (;;) {
        bool any = false;
        FOR_EACH (task, own, &self->tasks) {
            if (own->id != self->worker) {
                own->is_interrupted = true;
                any |= trace_request(PTRACE_INTERRUPT, own->id, 0) == 0;
            }
        }
        if (!any) {
            return;
        }
        int status = 0;
        pid_t thread = next_stop(self, false, &status);
        if (!thread) {
            clock_sleep(settled_after / 100);
            continue;
        }
        task_of(self, thread)->is_interrupted = true;
        int signal_number = take_stop(self, thread, status);
        if (find_task(self, thread)->is_rewritten) {
            resume(thread, status, signal_number);
        } else {
            trace_request(PTRACE_DETACH, thread, signal_number);
            forget_task(self, thread);
        }
    }
}

/* The tracer must not hold the worker's descriptors open, or its peers would not see them close. */
static void close_copies(const tracer *self, int socket)
{
    FOR_EACH (const descriptor, own, &self->open_at_start) {
        if (own->number != socket && own->number != self->stack_file) {
            close(own->number);
        }
    }
}

static bool attach(pid_t thread)
{
    return trace_request(PTRACE_SEIZE, thread, trace_options) == 0 &&
           trace_request(PTRACE_INTERRUPT, thread, 0) == 0;
}

/* Returns an errno. What the threads have in hand, such as rows to write, is let through. */
static int attach_live_threads(tracer *self)
{
    task_of(self, self->worker);
    for (pid_t thread; (thread = live_next_thread(self));) {
        if (attach(thread)) {
            task_of(self, thread);
            continue;
        }
        /* It may just have ended, or have been attached as the child of one that is traced. */
        int error = errno;
        if (error != ESRCH && live_next_thread(self) == thread) {
            return error;
        }
    }
    self->is_settling = true;
    let_others_settle(self);
    self->is_settling = false;
    live_take_stock(self);
    return self->outside.failed ? ENOMEM : 0;
}

/* Returns an errno. */
static int attach_all(tracer *self, int socket)
{
    char go;
    if (read(socket, &go, 1) != 1) {
        return ESRCH;
    }
    int error = self->is_live ? attach_live_threads(self) : 0;
    if (!error && !attach(self->worker)) {
        error = errno;
    }
    if (error) {
        detach_others(self);
    }
    return error;
}

void tracer_run(tracer *self, int socket)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    title_set("vecenv-guard", "of pid %d", (int)self->worker);
    int error = list_descriptors(getpid(), &self->open_at_start) ? 0 : ENOMEM;
    close_copies(self, socket);
    error = error ? error : attach_all(self, socket);
    (void)!write(socket, &error, sizeof error);
    if (!error) {
        follow(self);
        if (self->is_replaying) {
            let_others_settle(self);
        }
        kill_background_jobs(self);
        files_finish(self, false);
        detach_others(self);
        trace_request(PTRACE_DETACH, self->worker, 0);
    }
    _exit(0);
}
