#include "runtime/os/memory.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"

enum { FILE_SIZE = 16 << 10, KIB = 1024 };

/* Measuring takes at most one part in so many of the time. */
static const double measuring_rarity = 200;

static uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

void memory_scope_find(memory_scope *scope, const char *root)
{
    cgroup_find(scope, root, "memory");
}

static bool read_at(const memory_scope *scope, size_t level, const char *name,
                    char content[FILE_SIZE])
{
    return read_text(content, FILE_SIZE, "%.*s/memory.%s", (int)level, scope->folder, name);
}

/* UINT64_MAX if the file is missing, or says "max". */
static uint64_t limit_at(const memory_scope *scope, size_t level, const char *name)
{
    char content[FILE_SIZE];
    char *end;
    read_at(scope, level, name, content);
    uint64_t limit = strtoull(content, &end, 10);
    return end > content ? limit : UINT64_MAX;
}

static uint64_t lowest_limit(const memory_scope *scope, const char *name)
{
    uint64_t lowest = UINT64_MAX;
    for (size_t level = cgroup_own_level(scope); level > 0;
         level = cgroup_level_above(scope, level)) {
        lowest = smaller(lowest, limit_at(scope, level, name));
    }
    return lowest;
}

bool memory_can_swap(const memory_scope *scope)
{
    char content[FILE_SIZE];
    read_text(content, sizeof content, "%s/proc/meminfo", scope->root);
    return number_in(content, "SwapFree:") > 0 && lowest_limit(scope, "swap.max") > 0;
}

bool memory_is_throttled(const memory_scope *scope)
{
    return lowest_limit(scope, "high") < lowest_limit(scope, "max") && !memory_can_swap(scope);
}

static void tighten(const memory_scope *scope, size_t level, uint64_t limit, uint64_t machine,
                    memory_facts *room)
{
    char content[FILE_SIZE];
    bool is_old = scope->version == 1;
    if (limit == 0 || limit >= (machine > 0 ? machine : UINT64_MAX) ||
        !read_at(scope, level, is_old ? "usage_in_bytes" : "current", content)) {
        return;
    }
    uint64_t used = strtoull(content, NULL, 10);
    read_at(scope, level, "stat", content);
    uint64_t cache = number_in(content, is_old ? "total_inactive_file" : "inactive_file") +
                     number_in(content, is_old ? "total_active_file" : "active_file") +
                     number_in(content, "slab_reclaimable");
    used -= smaller(cache, used);
    uint64_t left = limit > used ? limit - used : 0;
    if (room->total == 0 || left < room->left) {
        *room = (memory_facts){.left = left, .total = limit, .is_container = true};
    }
}

/* Version 1 tells a cgroup the lowest limit above it, even one that a container hides. The use of
 * that ancestor stays hidden, but is at least that of the highest one in view. */
static void tighten_by_hidden(const memory_scope *scope, uint64_t machine, memory_facts *room)
{
    char content[FILE_SIZE];
    read_at(scope, cgroup_own_level(scope), "stat", content);
    uint64_t limit = number_in(content, "hierarchical_memory_limit");
    if (limit < lowest_limit(scope, "limit_in_bytes")) {
        tighten(scope, scope->mount_size, limit, machine, room);
    }
}

memory_facts memory_headroom(const memory_scope *scope)
{
    char content[FILE_SIZE];
    memory_facts room = {0};
    read_text(content, sizeof content, "%s/proc/meminfo", scope->root);
    if (find_number(content, "MemAvailable:", &room.left)) {
        room.left = (room.left + number_in(content, "SwapFree:")) * KIB;
        room.total = (number_in(content, "MemTotal:") + number_in(content, "SwapTotal:")) * KIB;
    }
    uint64_t machine = room.total;
    for (size_t level = cgroup_own_level(scope); level > 0;
         level = cgroup_level_above(scope, level)) {
        uint64_t limit = limit_at(scope, level, scope->version == 1 ? "limit_in_bytes" : "max");
        /* Past this one a job goes on in swap, or with none is throttled almost to a stop. */
        uint64_t high = limit_at(scope, level, "high");
        tighten(scope, level, high < limit && !memory_can_swap(scope) ? high : limit, machine,
                &room);
    }
    if (scope->version == 1) {
        tighten_by_hidden(scope, machine, &room);
    }
    return room;
}

oom_counts memory_oom_counts(const memory_scope *scope)
{
    char content[FILE_SIZE];
    oom_counts counts = {0};
    for (size_t level = cgroup_own_level(scope); level > 0;
         level = cgroup_level_above(scope, level)) {
        read_at(scope, level, scope->version == 1 ? "oom_control" : "events", content);
        counts.are_own = find_number(content, "oom_kill", &counts.kills);
        if (counts.are_own) {
            return counts;
        }
    }
    read_text(content, sizeof content, "%s/proc/vmstat", scope->root);
    counts.kills = number_in(content, "oom_kill");
    for (const char *at = content; (at = strstr(at, "\nallocstall")) && (at = strchr(at, ' '));) {
        counts.stalls += strtoull(at, NULL, 10);
    }
    return counts;
}

bool memory_oom_takes_group(const memory_scope *scope)
{
    char content[FILE_SIZE];
    for (size_t level = cgroup_own_level(scope); level > 0;
         level = cgroup_level_above(scope, level)) {
        if (read_at(scope, level, "oom.group", content) && content[0] == '1') {
            return true;
        }
    }
    return false;
}

void vecenv_trim_heap(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

/* gVisor's statm does not set files and shared memory apart. Its smaps does, but is slow, so it is
 * read again only when the resident size has changed. */
static uint64_t anonymous_by_mapping(pid_t pid, uint64_t resident)
{
    static _Thread_local struct {
        pid_t pid;
        uint64_t resident;
        uint64_t anonymous;
    } last;
    if (last.pid == pid && last.resident == resident) {
        return last.anonymous;
    }
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/smaps", (int)pid);
    FILE *mappings = fopen(line, "re");
    if (!mappings) {
        return 0;
    }
    last.pid = pid;
    last.resident = resident;
    for (last.anonymous = 0; fgets(line, sizeof line, mappings);) {
        last.anonymous += number_in(line, "Anonymous:") * KIB;
    }
    fclose(mappings);
    return last.anonymous;
}

uint64_t memory_anonymous(pid_t pid)
{
    /* In pages: size, resident, and those of them that are of files or shared. */
    char content[128];
    char *at = content;
    read_text(content, sizeof content, "/proc/%d/statm", (int)pid);
    strtoull(at, &at, 10);
    uint64_t resident = strtoull(at, &at, 10);
    uint64_t shared = strtoull(at, &at, 10);
    if (proc_is_emulated()) {
        return anonymous_by_mapping(pid, resident);
    }
    return resident > shared ? (resident - shared) * (uint64_t)sysconf(_SC_PAGESIZE) : 0;
}

uint64_t memory_held(pid_t pid, uint64_t inherited)
{
    char content[4096];
    bool is_exact = read_text(content, sizeof content, "/proc/%d/smaps_rollup", (int)pid);
    /* A file or shared memory counts as private while no other process maps it. */
    uint64_t mapped = number_in(content, "Pss_File:") + number_in(content, "Pss_Shmem:");
    uint64_t dirty = number_in(content, "Private_Dirty:");
    uint64_t private = dirty + number_in(content, "Private_Clean:");
    uint64_t own = smaller(smaller(dirty, number_in(content, "Anonymous:")),
                           private - smaller(mapped, private));
    own = (own + number_in(content, "SwapPss:")) * KIB;
    /* Pages that it has allocated stop counting as private once it forks a child of its own. */
    uint64_t anonymous = is_exact ? number_in(content, "Anonymous:") * KIB : memory_anonymous(pid);
    return anonymous > inherited && anonymous - inherited > own ? anonymous - inherited : own;
}

uint64_t memory_held_at_most(pid_t pid)
{
    bool shows_sharing = access("/proc/self/smaps_rollup", R_OK) == 0;
    return shows_sharing ? memory_held(pid, UINT64_MAX) : memory_anonymous(pid);
}

/* A child of vfork runs in its parent's memory, so the kernel gives the same figures for both. One
 * that is exiting has none. Each standby is forked by such a child, and so is many a subprocess. */
static bool has_own_memory(pid_t parent, pid_t child)
{
    char own[128];
    char parents[128];
    read_text(parents, sizeof parents, "/proc/%d/statm", (int)parent);
    read_text(own, sizeof own, "/proc/%d/statm", (int)child);
    return strtoull(own, NULL, 10) > 0 && strcmp(own, parents) != 0;
}

uint64_t memory_anonymous_of_descendants(pid_t pid, vecenv_buffer *descendants)
{
    list_descendants_if(pid, has_own_memory, descendants);
    uint64_t sum = 0;
    for (size_t i = 0; i < pid_count(descendants); i++) {
        sum += memory_anonymous(pid_at(descendants, i));
    }
    return sum;
}

bool memory_is_due(const memory_measurement *last, const vecenv_buffer *descendants)
{
    /* A new fork's anonymous memory is mostly its parent's, so no estimate spans its birth. */
    return clock_now() >= last->due || pid_count(descendants) != last->descendant_count;
}

void memory_measure(memory_measurement *last, pid_t pid, uint64_t inherited,
                    const vecenv_buffer *descendants, uint64_t anonymous, uint32_t peers)
{
    double began = clock_now();
    last->anonymous = anonymous;
    last->descendant_count = pid_count(descendants);
    last->held = memory_held(pid, inherited);
    for (size_t i = 0; i < pid_count(descendants); i++) {
        last->held += memory_held(pid_at(descendants, i), UINT64_MAX);
    }
    double duration = usual_duration(&last->duration, clock_now() - began);
    last->due = began + duration * peers * measuring_rarity;
}

uint64_t memory_estimate(memory_measurement last, uint64_t anonymous)
{
    return last.held + anonymous - smaller(last.held + anonymous, last.anonymous);
}
