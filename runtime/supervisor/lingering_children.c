/* The processes that envs leave running after an orderly close, such as a video's encoder.
 *
 * They get time to end, then SIGTERM, then SIGKILL. All are the supervisor's children, since it
 * adopted them, so no other process can have their pids until it has reaped them.
 */
#include <signal.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

/* In seconds. The wait before SIGTERM is the shortest, or up to the longest while they compute. */
static const double shortest_wait = 3;
static const double longest_wait = 10;
static const double wait_after_sigterm = 2;
static const double sample_period = 1;
static const double computing_share = 0.1;

bool exit_is_orderly(const supervisor *self, const worker_entry *worker, bool has_exited)
{
    if (!self->closing) {
        return has_exited && worker->state == WORKER_RECYCLING;
    }
    /* After its envs have closed, a Python worker waits for its children, and may be killed for
     * taking too long. That is still an orderly end. */
    return has_exited || atomic_load(&status_of(self, worker)->phase) == VECENV_PHASE_IDLE;
}

/* Updates the list of lingering children, and returns true if any is new. `group` is that of a
 * worker that has just ended, or 0. A daemon that is in no worker's group could be anyone's, so it
 * is included only with `takes_daemons`, as the pool closes. */
static bool update_list(supervisor *self, pid_t group, bool takes_daemons)
{
    lingering_children *own = &self->lingering;
    vecenv_buffer found = {0};
    bool has_new = false;
    list_children(&self->children);
    for (size_t i = 0; i < pid_count(&self->children); i++) {
        pid_t pid = pid_at(&self->children, i);
        if (adopted_may_be_killed(self, pid) &&
            (takes_daemons || getpgid(pid) == group || has_pid(&own->pids, pid) ||
             !has_pid(&self->daemons, pid))) {
            has_new |= !has_pid(&own->pids, pid);
            buffer_append(&found, &pid, sizeof pid);
        }
    }
    vecenv_buffer_free(&own->pids);
    own->pids = found;
    return has_new;
}

void lingering_adopt(supervisor *self, worker_entry *worker)
{
    worker->awaits_lingering = update_list(self, worker->pid, false);
    if (worker->awaits_lingering) {
        self->lingering = (lingering_children){.pids = self->lingering.pids};
    }
}

static void signal_all(supervisor *self, int signal_number)
{
    const vecenv_buffer *pids = &self->lingering.pids;
    for (size_t i = 0; i < pid_count(pids); i++) {
        list_descendants(pid_at(pids, i), &self->descendants);
        kill(pid_at(pids, i), signal_number);
        for (size_t k = 0; k < pid_count(&self->descendants); k++) {
            kill(pid_at(&self->descendants, k), signal_number);
        }
    }
}

static void sample(supervisor *self)
{
    lingering_children *own = &self->lingering;
    resource_use total = {0};
    for (size_t i = 0; i < pid_count(&own->pids); i++) {
        add_family_use(&total, pid_at(&own->pids, i), &self->descendants);
    }
    /* A total that has fallen means that one has ended, and another may have been waiting for it.
     */
    double used = total.cpu_seconds - own->cpu_seconds;
    own->are_computing = used < 0 || used > computing_share * sample_period;
    own->cpu_seconds = total.cpu_seconds;
    own->sampled_at = own->waited;
}

static void escalate(supervisor *self, double elapsed)
{
    lingering_children *own = &self->lingering;
    own->waited += elapsed;
    if (own->are_terminated) {
        if (own->waited >= sooner(wait_after_sigterm, self->close_grace)) {
            signal_all(self, SIGKILL);
            buffer_clear(&own->pids);
        }
        return;
    }
    if (own->waited >= own->sampled_at + sample_period) {
        sample(self);
    }
    if (own->waited >=
        sooner(own->are_computing ? longest_wait : shortest_wait, self->close_grace)) {
        signal_all(self, SIGTERM);
        signal_all(self, SIGCONT);
        own->are_terminated = true;
        own->waited = 0;
    }
}

bool lingering_tick(supervisor *self, double elapsed)
{
    lingering_children *own = &self->lingering;
    /* While the pool closes, an env that is still at work may need a process that another began. */
    if (self->closing && any_worker_has_process(self)) {
        *own = (lingering_children){.pids = own->pids};
        return false;
    }
    if (self->closing || lingering_remain(self)) {
        update_list(self, 0, self->closing);
        escalate(self, elapsed);
    }
    if (lingering_remain(self)) {
        return false;
    }
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        self->workers[i].awaits_lingering = false;
    }
    return self->closing;
}
