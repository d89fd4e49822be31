/* The worker's side of the guard. */
#include "runtime/worker/guard/guard.h"

#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/os/job_signals.h"
#include "runtime/worker/guard/shared_memory.h"
#include "runtime/worker/guard/tracer.h"

static void release(guard *self)
{
    while (self->tracer > 0 && waitpid(self->tracer, NULL, __WALL) < 0 && errno == EINTR) {
    }
    if (self->page) {
        munmap(self->page, sizeof *self->page);
    }
    *self = (guard){.error = self->error};
}

/* Returns the tracer's errno. */
static int handshake(pid_t tracer_pid, int socket)
{
    /* Under Yama, a child may trace its parent only if asked. */
    prctl(PR_SET_PTRACER, tracer_pid);
    int error = ESRCH;
    (void)send(socket, "", 1, MSG_NOSIGNAL);
    while (recv(socket, &error, sizeof error, 0) < 0 && errno == EINTR) {
    }
    prctl(PR_SET_PTRACER, 0);
    return error;
}

bool guard_begin(guard *self, const inheritance *inherited, shared_channel *channel, int stack_file,
                 bool is_live)
{
    int ends[2];
    void *page =
        mmap(NULL, sizeof *self->page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *self = (guard){.page = page == MAP_FAILED ? NULL : page};
    if (!self->page || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        self->error = errno;
        release(self);
        return false;
    }
    pid_t worker = getpid();
    sigset_t mask = job_signals_mask(SIG_BLOCK);
    /* With clone, no handler runs, no SIGCHLD comes, and an env's wait() does not see this child.
     * But only fork frees the locks that an env's thread may hold, such as malloc's. */
    self->tracer = is_live ? fork() : (pid_t)syscall(SYS_clone, 0, 0, 0, 0, 0);
    if (self->tracer == 0) {
        tracer_run(&(tracer){.page = self->page,
                             .worker = worker,
                             .inherited = inherited,
                             .channel = channel,
                             .stack_file = stack_file,
                             .is_live = is_live},
                   ends[1]);
    }
    self->error = errno;
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    close(ends[1]);
    self->error = self->tracer < 0 ? self->error : handshake(self->tracer, ends[0]);
    close(ends[0]);
    if (self->error) {
        release(self);
    }
    return self->page != NULL;
}

static bool is_outside(const guard_page *page, const inheritance *inherited,
                       const shared_range *range)
{
    for (size_t i = 0; i < page->mapped_count; i++) {
        /* By inode alone: on a layered file system, stat and the list of mappings give different
         * devices. */
        if (page->mapped[i].inode == range->id.inode) {
            return true;
        }
    }
    return inherits_range(inherited, range);
}

bool guard_enter_replay(guard *self, const inheritance *inherited, struct timespec since)
{
    guard_page *page = self->page;
    vecenv_buffer all = {0};
    bool is_listed = list_shared_ranges(&all) && page->mapped_count < MAX_OUTSIDE_RANGES;
    size_t count = 0;
    FOR_EACH (const shared_range, range, &all) {
        if (is_listed && is_outside(page, inherited, range)) {
            page->ranges[count++] = *range;
            is_listed = count < MAX_OUTSIDE_RANGES;
        }
    }
    vecenv_buffer_free(&all);
    if (!is_listed || !ranges_make_private(page->ranges, count)) {
        self->error = ENOMEM;
        return false;
    }
    page->range_count = count;
    page->since = since;
    page->mode = GUARD_REPLAYING;
    return true;
}

name_list guard_end(guard *self)
{
    name_list changed = {0};
    if (self->page) {
        /* The tracer holds this thread at its next system call, until it has detached from all
         * others. */
        self->page->mode = GUARD_ENDING;
        syscall(SYS_getpid);
        ranges_share_again();
        changed = self->page->changed;
        release(self);
    }
    return changed;
}
