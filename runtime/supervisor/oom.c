/* Tells the kernel's OOM kills from other SIGKILLs, which look the same to a parent.
 *
 * The kernel counts its kills, and raises the count just before it sends the signal. A rise is put
 * down to a worker that is dying when it is seen, or at the next look; after that it was someone
 * else's.
 */
#include <fcntl.h>
#include <stdio.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double count_period = 0.25;

void oom_set_score(pid_t pid, int rank)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/oom_score_adj", (int)pid);
    int file = open(path, O_WRONLY | O_CLOEXEC);
    if (file >= 0) {
        (void)!write(file, path, (size_t)snprintf(path, sizeof path, "%d", rank));
        close(file);
    }
}

static void count_kills(supervisor *self)
{
    oom_evidence *evidence = &self->oom;
    oom_counts counts = memory_oom_counts(&self->scope);
    bool is_first = evidence->next_count == 0;
    bool is_stalling = !is_first && counts.stalls > evidence->counts.stalls;
    /* The machine's count also rises for a kill in any container, which causes no such stall. */
    if (!is_first && counts.kills > evidence->counts.kills &&
        (counts.are_own || is_stalling || evidence->was_stalling)) {
        evidence->unclaimed += counts.kills - evidence->counts.kills;
        evidence->expiry = clock_now() + count_period;
    }
    evidence->counts = counts;
    evidence->was_stalling = is_stalling;
    evidence->next_count = clock_now() + count_period;
}

static void claim(oom_evidence *evidence, worker_entry *worker)
{
    if (evidence->unclaimed > 0 && !worker->is_oom_victim) {
        evidence->unclaimed--;
        worker->is_oom_victim = true;
    }
}

void oom_watch(supervisor *self)
{
    oom_evidence *evidence = &self->oom;
    if (clock_now() < evidence->next_count) {
        return;
    }
    count_kills(self);
    for (uint32_t i = 0; evidence->unclaimed > 0 && i < self->settings.num_workers; i++) {
        if (self->workers[i].state == WORKER_RUNNING &&
            process_is_being_killed(self->workers[i].pid)) {
            claim(evidence, &self->workers[i]);
        }
    }
    if (clock_now() >= evidence->expiry) {
        evidence->unclaimed = 0;
    }
}

void oom_discount_standby(supervisor *self)
{
    count_kills(self);
    self->oom.unclaimed -= self->oom.unclaimed > 0;
}

void oom_examine(supervisor *self, worker_entry *worker)
{
    count_kills(self);
    claim(&self->oom, worker);
    if (worker->is_oom_victim) {
        memory_facts room = memory_headroom(&self->scope);
        room.growth = worker->death.memory.growth;
        worker->death.cause = CAUSE_KERNEL_OOM;
        worker->death.memory = room;
    }
}
