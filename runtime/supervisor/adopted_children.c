/* Processes that workers started, and that left their worker's process group.
 *
 * The supervisor adopts each when its parent dies, but is not told whose it was. One that turns up
 * while all workers live is some env's daemon, and stays until the pool closes. One that turns up
 * with a worker's death was that worker's.
 */
#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double census_period = 0.1;
static const double census_rarity = 1000; /* a census takes at most one part in so many of time */
static const double teardown_patience = 10;

static bool has_unreaped_child(void)
{
    siginfo_t info = {0};
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

void strays_take_census(supervisor *self)
{
    double began = clock_now();
    /* What a leftover starts or orphans is a leftover too, not a daemon. */
    if (began < self->next_census || leftovers_remain(self)) {
        return;
    }
    list_children(&self->children);
    if (has_unreaped_child()) {
        return;
    }
    vecenv_buffer older = self->strays;
    self->strays = self->children;
    self->children = older;
    double rest = usual_duration(&self->census_duration, clock_now() - began) * census_rarity;
    self->next_census = began + (rest > census_period ? sooner(rest, 2) : census_period);
}

bool strays_may_end(const supervisor *self, pid_t pid)
{
    return !seat_of(self, pid) && !seat_of(self, getpgid(pid)) && !keeper_holds(self, pid);
}

void strays_end_new(supervisor *self)
{
    list_children(&self->children);
    for (size_t i = 0; i < pid_count(&self->children); i++) {
        pid_t pid = pid_at(&self->children, i);
        if (!has_pid(&self->strays, pid) && !has_pid(&self->leftovers.pids, pid) &&
            strays_may_end(self, pid)) {
            kill(pid, SIGKILL);
        }
    }
}

void strays_end_all(supervisor *self)
{
    for (uint32_t i = 0; self->seats && i < self->settings.num_workers; i++) {
        if (seat_has_process(&self->seats[i])) {
            kill(-self->seats[i].pid, SIGKILL);
            kill(self->seats[i].pid, SIGKILL);
        }
    }
    /* Each round orphans the next generation. The bound is for a process stuck in the kernel. */
    for (double end = clock_now() + teardown_patience; clock_now() < end; clock_sleep(0.001)) {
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
