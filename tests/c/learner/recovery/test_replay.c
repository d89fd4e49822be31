/* A replacement is brought to its predecessor's state, or says why it was not. */
#include <stdio.h>

#include "runtime/protocol/digest.h"
#include "tests/c/support.h"

TestSuite(replay, .timeout = TIME_LIMIT);

static void expect_truncated(model *run, int episodes, const char *why)
{
    const vecenv_fault *fault = last_fault(run->pool);
    cr_assert_eq(fault->recovery, VECENV_RECOVERY_TRUNCATED, "%s", fault->message);
    EXPECT_TEXT(fault->message, why);
    cr_assert(run->truncations == episodes && fault->truncated_count == (uint32_t)episodes, "%s",
              fault->message);
    run_steps(run, 3);
    cr_assert_eq(run->truncations, episodes);
    vecenv_close(run->pool);
}

Test(replay, a_failure_that_does_not_repeat_loses_nothing)
{
    const char *const failures[] = {"segfault fail_at=4", "exit fail_in=reset fail_at=2",
                                    "hang fail_at=2"};
    for (int kind = 0; kind < 3; kind++) {
        for (int mode = 0; mode < 3; mode++) {
            char options[96];
            snprintf(options, sizeof options, "episode_length=5 fail_env=3 failure=%s",
                     failures[kind]);
            vecenv_config config = synthetic(4, 2, options);
            config.autoreset = (vecenv_autoreset)mode;
            config.step_timeout = kind == 2 ? 1 : 0;
            model run = start_model(config, 5);
            run_steps(&run, 8);
            EXPECT_OK(run.pool, model_reset(&run, VECENV_NO_SEED));
            cr_assert(run.truncations == 0 && vecenv_fault_count(run.pool) == 1);
            cr_assert_eq(last_fault(run.pool)->recovery, VECENV_RECOVERY_REPLAYED);
            vecenv_close(run.pool);
        }
    }
}

Test(replay, an_unseeded_run_and_its_attributes_come_back)
{
    model run = model_of(open_pool(synthetic(2, 1, "")), VECENV_AUTORESET_NEXT_STEP, 100);
    EXPECT_OK(run.pool, model_reset(&run, VECENV_NO_SEED));
    for (int reward = 2; reward < 5; reward++) {
        run_steps(&run, 2);
        EXPECT_OK(run.pool, set_reward(run.pool, run.reward = reward));
    }
    kill_worker(run.pool, 0, SIGKILL);
    EXPECT_OK(run.pool, get_attribute(run.pool, "reward"));
    cr_assert_eq(value_of(run.pool, 1), 4);
    run_steps(&run, 1);
    cr_assert(run.truncations == 0 && vecenv_get_result(run.pool)->fault_ids[1] == 1);
    vecenv_close(run.pool);
}

Test(replay, a_fault_is_settled_while_the_caller_only_polls)
{
    model run = start_model(synthetic(1, 1, ""), 100);
    kill_worker(run.pool, 0, SIGKILL);
    WAIT_UNTIL(last_fault(run.pool)->recovery == VECENV_RECOVERY_REPLAYED);
    EXPECT_TEXT(last_fault(run.pool)->message, "episode replayed");
    vecenv_close(run.pool);
}

Test(replay, a_crash_that_repeats_costs_only_the_env_that_crashed)
{
    for (int mode = 0; mode < 3; mode++) {
        vecenv_config config = synthetic(3, 1, "failure=abort fail_env=1 fail_times=2");
        config.autoreset = (vecenv_autoreset)mode;
        model run = start_model(config, 100);
        run_steps(&run, 1);
        cr_assert_eq(vecenv_fault_count(run.pool), 2);
        cr_assert_eq(vecenv_get_fault(run.pool, 1)->recovery, VECENV_RECOVERY_TRUNCATED);
        cr_assert_eq(last_fault(run.pool)->truncated_envs[0], 1);
        expect_truncated(&run, 1, "env 1 was given up, since its worker died again");
    }
}

Test(replay, envs_that_all_crash_are_given_up_within_the_restart_budget)
{
    model run = start_model(synthetic(8, 1, "failure=abort fail_env=-1 fail_times=3"), 100);
    run_steps(&run, 1);
    cr_assert_eq(vecenv_fault_count(run.pool), 3);
    expect_truncated(&run, 8, "died again");
}

/* A snapshot may have been taken at any step, and leave nothing to compare. */
static void kill_until_truncated(model *run)
{
    for (int round = 0; run->truncations == 0; round++) {
        cr_assert_lt(round, 20);
        run_steps(run, 2);
        kill_worker(run->pool, 0, SIGKILL);
        run_steps(run, 1);
    }
}

Test(replay, any_difference_is_a_truncation)
{
    const char *const ways[][2] = {{"replay_is=other_observation", "gave another observation"},
                                   {"replay_is=other_reward", "gave another reward"},
                                   {"replay_is=forbidden", "does not allow replay"}};
    for (int way = 0; way < 3; way++) {
        model run = start_model(synthetic(2, 1, ways[way][0]), 100);
        kill_until_truncated(&run);
        expect_truncated(&run, 2, ways[way][1]);
    }
}

Test(replay, snapshots_keep_the_journal_within_a_small_limit)
{
    vecenv_config config = synthetic(2, 1, "episode_length=100000");
    config.replay_bytes = 1000;
    model run = start_model(config, 100000);
    run_steps(&run, 5000);
    kill_worker(run.pool, 0, SIGKILL);
    run_steps(&run, 1);
    cr_assert(run.truncations == 0 && last_fault(run.pool)->steps_compared < 20);
    vecenv_close(run.pool);
}

Test(replay, a_replacement_that_started_afresh_can_be_replayed_in_turn)
{
    model run = start_model(synthetic(2, 1, "failure=abort fail_times=2"), 100);
    run_steps(&run, 4);
    kill_worker(run.pool, 0, SIGKILL);
    run_steps(&run, 4);
    cr_assert_eq(run.truncations, 1);
    cr_assert_eq(last_fault(run.pool)->recovery, VECENV_RECOVERY_REPLAYED);
    vecenv_close(run.pool);
}

Test(replay, bad_limits_are_refused)
{
    vecenv_pool *pool;
    vecenv_config config = synthetic(1, 1, "");
    config.replay_bytes = 0;
    EXPECT_STATUS(pool, vecenv_open(&config, &pool), VECENV_E_INVALID);
    vecenv_close(pool);
    config = synthetic(1, 1, "");
    config.crash_dir = "/dev/null/crashes";
    EXPECT_STATUS(pool, vecenv_open(&config, &pool), VECENV_E_SYSTEM);
    EXPECT_TEXT(vecenv_error_message(pool), "cannot write to crash_dir");
    vecenv_close(pool);
}

Test(replay, the_digest_tells_apart_every_place_of_a_sprite_and_is_the_same_when_it_copies)
{
    enum { SIDE = 84, PLACES = (SIDE - 2) * SIDE };
    static uint32_t digests[PLACES];
    static uint8_t frame[SIDE * SIDE + 1];
    static uint8_t copy[sizeof frame];
    size_t repeats = 0;
    for (size_t place = 0; place < PLACES; place++) {
        memset(frame, 87, sizeof frame);
        frame[place] = frame[place + 1] = frame[place + SIDE] = 236;
        digest_lanes lanes;
        digest_copy(copy, frame, sizeof frame, &lanes);
        digests[place] = digest_bytes(7, frame, sizeof frame);
        repeats += memcmp(copy, frame, sizeof frame) != 0 ||
                   digests[place] != digest_copied(7, copy, sizeof copy, &lanes);
        for (size_t other = 0; other < place; other++) {
            repeats += digests[other] == digests[place];
        }
    }
    cr_assert_eq(repeats, 0);
    /* Crash records store digests. */
    cr_assert_eq(digests[0], 93321109);
}

Test(replay, the_digest_sees_every_bit_and_every_pair_of_signs)
{
    static uint8_t data[1300];
    const size_t sizes[] = {1, 8, 15, 511, 512, sizeof data};
    for (size_t i = 0; i < sizeof sizes / sizeof sizes[0]; i++) {
        uint32_t plain = digest_bytes(0, data, sizes[i]);
        size_t unseen = digest_bytes(0, data, sizes[i] - 1) == plain;
        for (size_t bit = 0; bit < 8 * sizes[i]; bit++) {
            data[bit / 8] ^= (uint8_t)(1 << bit % 8);
            unseen += digest_bytes(0, data, sizes[i]) == plain;
            for (size_t sign = bit / 8 + 4; bit % 32 == 31 && sign < sizes[i]; sign += 4) {
                data[sign] ^= 0x80;
                unseen += digest_bytes(0, data, sizes[i]) == plain;
                data[sign] ^= 0x80;
            }
            data[bit / 8] = 0;
        }
        cr_assert_eq(unseen, 0, "%zu changes to %zu bytes", unseen, sizes[i]);
    }
}
