/* Reads limits from copies of /proc and /sys, as they look in each kind of container. */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "runtime/os/cores.h"
#include "runtime/os/memory.h"
#include "tests/c/support.h"

TestSuite(cgroups, .timeout = TIME_LIMIT);

static char root[] = "/tmp/vecenv-test-XXXXXX";

static void put(const char *path, const char *content)
{
    char whole[PATH_MAX];
    snprintf(whole, sizeof whole, "%s%s", root, path);
    for (char *slash = whole + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(whole, 0700);
        *slash = '/';
    }
    FILE *file = fopen(whole, "w");
    cr_assert(file && fputs(content, file) >= 0 && fclose(file) == 0);
}

static void make_machine(void)
{
    cr_assert(mkdtemp(root));
    put("/proc/meminfo", "MemTotal: 900 kB\nMemFree: 1 kB\nMemAvailable: 500 kB\n"
                         "SwapTotal: 100 kB\nSwapFree: 50 kB\n");
    put("/proc/vmstat", "pgfault 3\nallocstall_dma 2\nallocstall_normal 10\noom_kill 7\n");
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk)
{
    (void)facts, (void)kind, (void)walk;
    return remove(path);
}

static void remove_machine(void)
{
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void expect_readings(uint64_t left, uint64_t total, uint64_t kills, bool are_own)
{
    memory_scope scope;
    memory_scope_find(&scope, root);
    memory_facts room = memory_headroom(&scope);
    oom_counts counts = memory_oom_counts(&scope);
    cr_assert(room.left == left && room.total == total, "%zu of %zu", room.left, room.total);
    cr_assert_eq(room.is_container, total < 1000 << 10);
    cr_assert(counts.kills == kills && counts.are_own == are_own);
    cr_assert_eq(counts.stalls, are_own ? 0 : 12);
}

Test(cgroups, with_no_cgroup_the_machine_counts, .init = make_machine, .fini = remove_machine)
{
    expect_readings(550 << 10, 1000 << 10, 7, false);
}

Test(cgroups, under_v2_the_tightest_ancestor_counts, .init = make_machine, .fini = remove_machine)
{
    put("/proc/self/cgroup", "0::/pod/job/leaf\n");
    put("/proc/self/mountinfo", "1 0 0:1 / / rw - ext4 /dev/a rw\n"
                                "2 1 0:2 / /cg rw shared:9 - cgroup2 cgroup2 rw\n");
    put("/cg/pod/job/leaf/cgroup.procs", "1\n");
    put("/cg/pod/job/memory.max", "max\n");
    put("/cg/pod/job/memory.events", "oom 9\noom_kill 2\noom_group_kill 5\n");
    expect_readings(550 << 10, 1000 << 10, 2, true);
    put("/cg/pod/memory.max", "10000\n");
    put("/cg/pod/memory.current", "9900\n");
    put("/cg/pod/memory.stat",
        "shmem 4000\ninactive_file 300\nactive_file 20\nslab_reclaimable 1\n");
    put("/cg/pod/job/memory.max", "5000\n");
    put("/cg/pod/job/memory.current", "100\n");
    expect_readings(421, 10000, 2, true);
}

Test(cgroups, under_v1_a_container_sees_its_own_part, .init = make_machine, .fini = remove_machine)
{
    put("/proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n");
    put("/proc/self/mountinfo", "2 1 0:2 / /cg/unified rw - cgroup2 cgroup2 rw\n"
                                "3 1 0:3 /docker/a /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                                "4 1 0:4 /docker/a /cg/memory rw - cgroup cgroup rw,memory\n");
    put("/cg/memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n");
    put("/cg/memory/memory.limit_in_bytes", "9223372036854771712\n");
    put("/cg/memory/memory.usage_in_bytes", "8000\n");
    expect_readings(550 << 10, 1000 << 10, 3, true);
    put("/cg/memory/memory.limit_in_bytes", "8192\n");
    put("/cg/memory/memory.stat",
        "inactive_file 1\ntotal_inactive_file 1000\ntotal_active_file 8\n");
    expect_readings(1200, 8192, 3, true);
}

Test(cgroups, under_v1_a_hidden_parents_limit_counts, .init = make_machine, .fini = remove_machine)
{
    put("/proc/self/cgroup", "4:memory:/job/box/leaf\n");
    put("/proc/self/mountinfo", "4 1 0:4 /job/box /cg rw - cgroup cgroup rw,memory\n");
    put("/cg/memory.limit_in_bytes", "9223372036854771712\n");
    put("/cg/memory.usage_in_bytes", "3000\n");
    put("/cg/leaf/memory.usage_in_bytes", "1000\n");
    put("/cg/leaf/memory.stat", "cache 0\nhierarchical_memory_limit 8192\n");
    expect_readings(5192, 8192, 7, false);
    /* Now the limit is the leaf's own, and its siblings' use does not count against it. */
    put("/cg/leaf/memory.limit_in_bytes", "8192\n");
    expect_readings(7192, 8192, 7, false);
}

Test(cgroups, under_v2_high_is_a_limit_with_no_swap, .init = make_machine, .fini = remove_machine)
{
    put("/proc/self/cgroup", "0::/pod/job\n");
    put("/proc/self/mountinfo", "2 1 0:2 / /cg rw - cgroup2 cgroup2 rw\n");
    put("/cg/pod/memory.max", "10000\n");
    put("/cg/pod/memory.high", "6000\n");
    put("/cg/pod/memory.current", "1000\n");
    expect_readings(9000, 10000, 7, false);
    put("/cg/pod/job/memory.swap.max", "0\n");
    expect_readings(5000, 6000, 7, false);
}

Test(cgroups, under_v2_the_tightest_quota_counts, .init = make_machine, .fini = remove_machine)
{
    put("/proc/self/cgroup", "0::/pod/job\n");
    put("/proc/self/mountinfo", "2 1 0:2 / /cg rw - cgroup2 cgroup2 rw\n");
    put("/cg/pod/job/cpu.max", "max 100000\n");
    cr_assert(cores_find(root).quota == 0);
    put("/cg/pod/cpu.max", "125000 50000\n");
    cr_assert(cores_find(root).quota == 2.5);
    put("/cg/pod/job/cpu.max", "300000 100000\n");
    cr_assert(cores_find(root).quota == 2.5);
}

Test(cgroups, under_v1_the_quota_has_its_own_tree, .init = make_machine, .fini = remove_machine)
{
    put("/proc/self/cgroup", "6:cpuset:/\n5:cpu,cpuacct:/job\n4:memory:/other\n0::/\n");
    put("/proc/self/mountinfo", "2 1 0:2 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
                                "3 1 0:3 / /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n");
    put("/cg/cpu/job/cpu.cfs_period_us", "100000\n");
    put("/cg/cpu/job/cpu.cfs_quota_us", "-1\n");
    cr_assert(cores_find(root).quota == 0);
    put("/cg/cpu/job/cpu.cfs_quota_us", "50000\n");
    cr_assert(cores_find(root).quota == 0.5);
}

Test(cgroups, workers_and_the_spin_follow_both_affinity_and_quota)
{
    static const struct {
        cores machine;
        uint32_t usable;
        uint32_t processes;
        spin_style style;
    } cases[] = {
        {{64, 0}, 64, 64, {false, false}}, {{64, 0}, 64, 65, {true, false}},
        {{64, 4}, 4, 4, {false, false}},   {{64, 4}, 4, 5, {false, true}},
        {{64, 2.5}, 3, 65, {true, true}},  {{64, 0.1}, 1, 2, {false, true}},
        {{2, 8}, 2, 9, {true, false}},
    };
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        spin_style style = cores_spin_style(cases[i].machine, cases[i].processes);
        cr_assert_eq(cores_usable(cases[i].machine), cases[i].usable, "case %zu", i);
        cr_assert_arr_eq(&style, &cases[i].style, sizeof style, "case %zu", i);
    }
}
