/* Processes that workers started, and that left their worker's process group.
 *
 * The supervisor adopts each when its parent dies, but is not told whose it was. One that appears
 * while all workers live is some env's daemon, and stays until the pool closes. One that appears
 * with a worker's death was that worker's, and is killed.
 */
#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double scan_period = 0.1;
static const double scan_rarity = 1000; /* a scan takes at most one part in so many of the time */
static const double teardown_timeout = 10;

static bool has_unreaped_child(void)
{
    siginfo_t info = {0};
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

void adopted_scan(supervisor *self)
{
    double began = clock_now();
    /* What a lingering child starts or orphans must be ended with it, and not taken for a
     * daemon. */
    if (began < self->next_scan || lingering_remain(self)) {
        return;
    }
    list_children(&self->children);
    if (has_unreaped_child()) {
        return;
    }
    vecenv_buffer older = self->daemons;
    self->daemons = self->children;
    self->children = older;
    double rest = usual_duration(&self->scan_duration, clock_now() - began) * scan_rarity;
    self->next_scan = began + (rest > scan_period ? sooner(rest, 2) : scan_period);
}

bool adopted_may_be_killed(const supervisor *self, pid_t pid)
{
    return !worker_with_pid(self, pid) && !worker_with_pid(self, getpgid(pid)) &&
           !standbys_include(self, pid);
}

void adopted_kill_new(supervisor *self)
{
    list_children(&self->children);
    for (size_t i = 0; i < pid_count(&self->children); i++) {
        pid_t pid = pid_at(&self->children, i);
        if (!has_pid(&self->daemons, pid) && !has_pid(&self->lingering.pids, pid) &&
            adopted_may_be_killed(self, pid)) {
            kill(pid, SIGKILL);
        }
    }
}

void kill_all_children(supervisor *self)
{
    for (uint32_t i = 0; self->workers && i < self->settings.num_workers; i++) {
        if (worker_has_process(&self->workers[i])) {
            kill(-self->workers[i].pid, SIGKILL);
            kill(self->workers[i].pid, SIGKILL);
        }
    }
    /* Each round orphans the next generation. The bound is for a process stuck in the kernel. */
    for (double end = clock_now() + teardown_timeout; clock_now() < end; clock_sleep(0.001)) {
        pid_t reaped;
        while ((reaped = waitpid(-1, NULL, WNOHANG)) > 0) {
        }
        if (reaped < 0 && errno == ECHILD) {
            return;
        }
        list_children(&self->children);
        for (size_t i = 0; i < pid_count(&self->children); i++) {
            kill(pid_at(&self->children, i), SIGKILL);
        }
    }
}
