/* memory_limit, stalls, and reading cgroups. Real OOM kills are in tests/oom. */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "runtime/children.h"
#include "runtime/memory.h"
#include "tests/c/support.h"

TestSuite(memory, .timeout = TIME_LIMIT);

typedef struct heard {
    int counts[3];
    char message[2048];
} heard;

static void hear(void *context, const vecenv_event *event)
{
    heard *events = context;
    events->counts[event->kind]++;
    snprintf(events->message, sizeof events->message, "%s", event->message);
}

static vecenv_pool *open_heard(vecenv_config config, heard *events)
{
    config.on_event = hear;
    config.event_context = events;
    return open_pool(config);
}

Test(memory, a_leak_is_recycled_and_nothing_is_lost)
{
    for (int mode = 0; mode < 3; mode++) {
        heard events = {0};
        vecenv_config config =
            synthetic(3, 1, "failure=leak fail_times=-1 episode_length=7 step_cost=0.001");
        config.autoreset = (vecenv_autoreset)mode;
        config.memory_limit = 128 << 20;
        config.max_restarts = 0;
        model run = model_of(open_heard(config, &events), config.autoreset, 7);
        EXPECT_OK(run.pool, model_reset(&run, 1));
        run_steps(&run, 500);
        cr_assert(run.truncations == 0 && vecenv_fault_count(run.pool) == 0);
        cr_assert_geq(events.counts[VECENV_EVENT_RECYCLED], 3);
        EXPECT_TEXT(events.message, "memory_limit is 128.0 MiB");
        vecenv_close(run.pool);
    }
}

Test(memory, a_worker_volunteers_and_a_plain_kill_is_no_oom)
{
    vecenv_pool *pool = open_pool(synthetic(1, 1, ""));
    char score[16];
    read_text(score, sizeof score, "/proc/%d/oom_score_adj", (int)pid_of(pool, 0));
    cr_assert_str_eq(score, "1000\n");
    kill_worker(pool, 0, SIGKILL);
    cr_assert_eq(last_fault(pool)->status, VECENV_E_WORKER_KILLED);
    vecenv_close(pool);
}

Test(memory, a_stall_is_reported_again_and_again_and_nothing_is_killed)
{
    heard events = {0};
    vecenv_config config = synthetic(2, 1, "step_cost=1000");
    config.stall_warning = 0.2;
    vecenv_pool *pool = open_heard(config, &events);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    EXPECT_OK(pool, submit_step(pool));
    WAIT_UNTIL(vecenv_wait(pool, 0) == VECENV_PENDING && events.counts[VECENV_EVENT_STALL] >= 3 &&
               strstr(events.message, "in step 1, at env 0"));
    cr_assert_eq(vecenv_fault_count(pool), 0);
    submit_and_wait(pool, (vecenv_request){.op = VECENV_OP_SHUTDOWN, .grace = -1});
    vecenv_close(pool);
}

/* Copies of /proc and /sys as they look in each kind of container. */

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

Test(memory, with_no_cgroup_the_machine_counts, .init = make_machine, .fini = remove_machine)
{
    expect_readings(550 << 10, 1000 << 10, 7, false);
}

Test(memory, under_v2_the_tightest_ancestor_counts, .init = make_machine, .fini = remove_machine)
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

Test(memory, under_v1_a_container_sees_its_own_part, .init = make_machine, .fini = remove_machine)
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
