#include "runtime/os/cores.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/os/cgroup.h"
#include "runtime/os/proc.h"

enum { MAX_CORES = 8192 };

typedef cpu_set_t core_set[MAX_CORES / CPU_SETSIZE];

/* Returns how many there are, or 0. A pid of 0 is the caller. */
static uint32_t read_allowed(pid_t pid, core_set allowed)
{
    return sched_getaffinity(pid, sizeof(core_set), allowed) == 0
               ? (uint32_t)CPU_COUNT_S(sizeof(core_set), allowed)
               : 0;
}

/* Version 2 has "max 100000" or "50000 100000" in one file; version 1 has -1 for no quota. */
static double quota_at(const cgroup *scope, size_t level)
{
    char content[64];
    char *rest;
    read_text(content, sizeof content, "%.*s/cpu.%s", (int)level, scope->folder,
              scope->version == 1 ? "cfs_quota_us" : "max");
    long long quota = strtoll(content, &rest, 10);
    if (scope->version == 1) {
        read_text(content, sizeof content, "%.*s/cpu.cfs_period_us", (int)level, scope->folder);
        rest = content;
    }
    long long period = strtoll(rest, NULL, 10);
    return quota > 0 && period > 0 ? (double)quota / (double)period : 0;
}

/* torchrun starts LOCAL_WORLD_SIZE learners on this machine. It is the launcher's cores that they
 * share, so a rank that it has bound to cores of its own keeps them all. */
static cores share_of_rank(cores self)
{
    const char *text = getenv("LOCAL_WORLD_SIZE");
    long ranks = text ? strtol(text, NULL, 10) : 1;
    if (ranks <= 1) {
        return self;
    }
    core_set launchers;
    uint32_t count = read_allowed(getppid(), launchers);
    long share = (long)(count > self.allowed ? count : self.allowed) / ranks;
    if (share < (long)self.allowed) {
        self.allowed = share > 0 ? (uint32_t)share : 1;
    }
    self.quota /= (double)ranks;
    return self;
}

cores cores_find(const char *root)
{
    core_set allowed;
    uint32_t count = read_allowed(0, allowed);
    cores self = {.allowed = count ? count : 1};
    cgroup scope;
    cgroup_find(&scope, root, "cpu");
    for (size_t level = cgroup_own_level(&scope); level > 0;
         level = cgroup_level_above(&scope, level)) {
        double quota = quota_at(&scope, level);
        if (quota > 0 && (self.quota == 0 || quota < self.quota)) {
            self.quota = quota;
        }
    }
    return share_of_rank(self);
}

static bool is_rationed(cores self)
{
    return self.quota > 0 && self.quota < self.allowed;
}

uint32_t cores_usable(cores self)
{
    uint32_t whole = is_rationed(self) ? (uint32_t)self.quota : self.allowed;
    /* Rounded up, or the rest of the quota would go unused. */
    return whole + (is_rationed(self) && whole < self.quota);
}

spin_style cores_spin_style(cores self, uint32_t processes)
{
    return (spin_style){.yields = processes > self.allowed,
                        .is_brief = is_rationed(self) && processes > self.quota};
}

void cores_pin(uint32_t worker, uint32_t num_workers)
{
    core_set own;
    uint32_t count = read_allowed(0, own);
    uint32_t shares = count < num_workers ? count : num_workers;
    for (size_t core = 0, rank = 0; shares > 0 && core < MAX_CORES; core++) {
        if (CPU_ISSET_S(core, sizeof own, own) && rank++ % shares != worker % shares) {
            CPU_CLR_S(core, sizeof own, own);
        }
    }
    if (shares > 0) {
        sched_setaffinity(0, sizeof own, own);
    }
}
