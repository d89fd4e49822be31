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

void oom_rank(pid_t pid, int rank)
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
    oom_evidence *counters = &self->oom;
    oom_counts counts = memory_oom_counts(&self->scope);
    bool is_first = counters->next_count == 0;
    bool is_stalling = !is_first && counts.stalls > counters->counts.stalls;
    /* The machine's count also rises for a kill in any container, which causes no such stall. */
    if (!is_first && counts.kills > counters->counts.kills &&
        (counts.are_own || is_stalling || counters->was_stalling)) {
        counters->unclaimed += counts.kills - counters->counts.kills;
        counters->expiry = clock_now() + count_period;
    }
    counters->counts = counts;
    counters->was_stalling = is_stalling;
    counters->next_count = clock_now() + count_period;
}

static void claim(oom_evidence *counters, seat *place)
{
    if (counters->unclaimed > 0 && !place->is_oom_victim) {
        counters->unclaimed--;
        place->is_oom_victim = true;
    }
}

void oom_watch(supervisor *self)
{
    oom_evidence *counters = &self->oom;
    if (clock_now() < counters->next_count) {
        return;
    }
    count_kills(self);
    for (uint32_t i = 0; counters->unclaimed > 0 && i < self->settings.num_workers; i++) {
        if (self->seats[i].state == SEAT_RUNNING && process_is_being_killed(self->seats[i].pid)) {
            claim(counters, &self->seats[i]);
        }
    }
    if (clock_now() >= counters->expiry) {
        counters->unclaimed = 0;
    }
}

void oom_excuse(supervisor *self)
{
    count_kills(self);
    self->oom.unclaimed -= self->oom.unclaimed > 0;
}

void oom_examine(supervisor *self, seat *place)
{
    count_kills(self);
    claim(&self->oom, place);
    if (place->is_oom_victim) {
        memory_facts room = memory_headroom(&self->scope);
        room.growth = place->death.memory.growth;
        place->death.cause = CAUSE_KERNEL_OOM;
        place->death.memory = room;
    }
}
