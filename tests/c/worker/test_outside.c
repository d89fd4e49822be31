/* The world outside sees each thing once. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "tests/c/support.h"

TestSuite(outside, .timeout = TIME_LIMIT, .fini = remove_scratch);

static void expect_each_row_once(bool has_standby)
{
    enum { DEATHS = 3, STEPS = 17 };
    for (int i = 0; i < 4; i++) {
        const char *path = scratch_file("log");
        unlink(path);
        model run = start_model(
            worldly("log=%s log_mode=%s flush=%d", path, i / 2 ? "a" : "w", i % 2), 100);
        for (int death = 0; death < DEATHS; death++) {
            run_steps(&run, STEPS);
            if (!has_standby) {
                kill_standbys(run.pool);
            }
            const vecenv_fault *fault = kill_and_settle(run.pool);
            cr_assert(fault->exact, "%s", fault->message);
            cr_assert_str_eq(fault->source, has_standby ? "standby" : "repeat");
        }
        run_steps(&run, STEPS);
        vecenv_close(run.pool);
        cr_assert_eq(count_rows(path), (DEATHS + 1) * STEPS, "case %d: %d", i, count_rows(path));
    }
}

Test(outside, a_log_has_each_row_once_after_a_standby_has_caught_up)
{
    expect_each_row_once(true);
}

Test(outside, a_log_has_each_row_once_after_every_command_was_repeated)
{
    expect_each_row_once(false);
}

static int open_peer(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int peer = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    cr_assert(peer >= 0 && bind(peer, (struct sockaddr *)&address, sizeof address) == 0);
    return peer;
}

static int count_messages(int peer)
{
    int count = 0;
    for (long number; recv(peer, &number, sizeof number, 0) > 0;) {
        count++;
    }
    return count;
}

Test(outside, what_was_sent_is_not_sent_again_and_the_episode_is_truncated)
{
    int peer = open_peer(scratch_file("peer"));
    model run = start_model(worldly("peer=%s", scratch_file("peer")), 100);
    run_steps(&run, 5);
    cr_assert_eq(count_messages(peer), 5);
    const vecenv_fault *fault = kill_and_settle(run.pool);
    cr_assert(!fault->exact && fault->recovery == VECENV_RECOVERY_TRUNCATED, "%s", fault->message);
    EXPECT_TEXT(fault->message, "host->allow_replay");
    cr_assert_eq(count_messages(peer), 0);
    /* The truncation, the reset, and two steps. */
    run_steps(&run, 4);
    cr_assert(run.truncations == 2 && vecenv_fault_count(run.pool) == 1);
    cr_assert_eq(count_messages(peer), 2);
    vecenv_close(run.pool);
}

Test(outside, allow_replay_lets_it_be_sent_again)
{
    int peer = open_peer(scratch_file("peer"));
    model run = start_model(worldly("peer=%s allow=1", scratch_file("peer")), 100);
    run_steps(&run, 5);
    cr_assert_eq(count_messages(peer), 5);
    const vecenv_fault *fault = kill_and_settle(run.pool);
    cr_assert(fault->exact, "%s", fault->message);
    cr_assert_str_eq(fault->source, "repeat", "a fork would have kept the socket open");
    cr_assert_eq(count_messages(peer), 5);
    run_steps(&run, 2);
    cr_assert(run.truncations == 0 && count_messages(peer) == 2);
    vecenv_close(run.pool);
}
