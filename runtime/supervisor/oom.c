/* Ranks processes for the kernel's OOM killer, and tells its kills from other SIGKILLs, which look
 * the same to a parent.
 *
 * The kernel counts its kills, and raises the count just before it sends the signal. A rise is put
 * down to a process that is dying when it is seen, or at the next look; after that it was someone
 * else's.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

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

static int score_of(pid_t pid)
{
    char content[16];
    read_text(content, sizeof content, "/proc/%d/oom_score_adj", (int)pid);
    return (int)strtol(content, NULL, 10);
}

int oom_second_rank(const supervisor *self)
{
    int learners = score_of(self->launch.learner);
    return learners > OOM_SECOND ? learners : OOM_SECOND;
}

/* The kernel kills the process for which this is highest. */
static double badness(pid_t pid, const memory_facts *room)
{
    return (double)memory_anonymous(pid) / (double)room->total + score_of(pid) / 1000.0;
}

bool oom_would_take(const supervisor *self, const worker_entry *worker, const memory_facts *room)
{
    /* Memory that is taken before the next look may be the learner's. */
    static const double clear_lead = 0.1;
    return !memory_oom_takes_group(&self->scope) && !memory_is_throttled(&self->scope) &&
           badness(worker->pid, room) > badness(self->launch.learner, room) + clear_lead;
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

static void claim(oom_evidence *evidence, bool *is_victim)
{
    if (evidence->unclaimed > 0 && !*is_victim) {
        evidence->unclaimed--;
        *is_victim = true;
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
        worker_entry *worker = &self->workers[i];
        if (worker->state == WORKER_RUNNING && process_is_being_killed(worker->pid)) {
            claim(evidence, &worker->is_oom_victim);
        }
        /* Or one that is slow to die would claim a later kill, which was its worker's. */
        if (worker->standby.pid > 0 && process_is_being_killed(worker->standby.pid)) {
            claim(evidence, &worker->standby.is_oom_victim);
        }
    }
    if (clock_now() >= evidence->expiry) {
        evidence->unclaimed = 0;
    }
}

void oom_discount_standby(supervisor *self, worker_standby *standby)
{
    count_kills(self);
    claim(&self->oom, &standby->is_oom_victim);
}

void oom_examine(supervisor *self, worker_entry *worker)
{
    count_kills(self);
    claim(&self->oom, &worker->is_oom_victim);
    if (worker->is_oom_victim) {
        memory_facts room = memory_headroom(&self->scope);
        room.growth = worker->death.memory.growth;
        worker->death.cause = CAUSE_KERNEL_OOM;
        worker->death.memory = room;
    }
}
