/* CartPole's kernels, called directly: through a pool, what they do to inactive rows is hidden. */
#include <string.h>

#include "envs/builtin.h"
#include "envs/control.h"
#include "tests/c/support.h"

TestSuite(kernels, .timeout = TIME_LIMIT);

enum { COUNT = 83, STEPS = 200, UNTOUCHED = 0xa5 };

typedef struct outputs {
    float observations[COUNT][4];
    double rewards[COUNT];
    uint8_t terminated[COUNT];
    uint8_t truncated[COUNT];
} outputs;

typedef struct inputs {
    uint8_t active[COUNT];
    int64_t seeds[COUNT];
    int64_t actions[COUNT];
} inputs;

typedef struct test_host {
    vecenv_host host;
    const char *simd;
    int failures;
} test_host;

static bool option(vecenv_host *host, const char *name, vecenv_value *value)
{
    const char *simd = ((test_host *)host)->simd;
    if (strcmp(name, "simd") == 0) {
        *value = (vecenv_value){.type = VECENV_STRING, .data = simd, .size = strlen(simd)};
        return true;
    }
    *value = (vecenv_value){.type = VECENV_INTEGER, .integer = 20};
    return strcmp(name, "max_episode_steps") == 0;
}

static void ignore_space(vecenv_host *host, const vecenv_space *space)
{
    (void)host;
    (void)space;
}

static void count_failure(vecenv_host *host, uint32_t env, const char *message)
{
    (void)env;
    (void)message;
    ((test_host *)host)->failures++;
}

static void step_singly(void *block, const vecenv_io *io)
{
    control_step_rows(block, io, 0, COUNT);
}

static void call(void (*function)(void *, const vecenv_io *), void *block, const inputs *in,
                 outputs *out)
{
    memset(out, UNTOUCHED, sizeof *out);
    function(block, &(vecenv_io){.size = sizeof(vecenv_io),
                                 .active = in->active,
                                 .observations = (void *[]){out->observations},
                                 .seeds = in->seeds,
                                 .actions = (const void *[]){in->actions},
                                 .rewards = out->rewards,
                                 .terminated = out->terminated,
                                 .truncated = out->truncated});
}

static bool same_bytes(const void *first, const void *second, size_t size)
{
    return memcmp(first, second, size) == 0;
}

static void compare_with_single_steps(const char *simd)
{
    test_host host = {.host = {.num_envs = COUNT,
                               .option = option,
                               .add_observation = ignore_space,
                               .add_action = ignore_space,
                               .fail = count_failure},
                      .simd = simd};
    void *fast = cartpole_plugin.create(&host.host);
    if (!fast) {
        cr_assert_str_neq(simd, "portable");
        cr_skip_test("this processor has no %s", simd);
    }
    void *slow = cartpole_plugin.create(&host.host);
    generator random = generator_seeded(0);
    inputs in;
    outputs ours;
    outputs expected;
    for (int step = 0; step < STEPS; step++) {
        /* Resets ignore the flags, so some poles go on falling, to angles that need libm. */
        for (int env = 0; env < COUNT; env++) {
            in.active[env] = step == 0 || generator_next(&random) % 12 == 0;
            in.seeds[env] = step == 0 ? env : -1;
        }
        call(cartpole_plugin.reset, fast, &in, &ours);
        call(cartpole_plugin.reset, slow, &in, &expected);
        for (int env = 0; env < COUNT; env++) {
            in.active[env] = generator_next(&random) % 4 != 0;
            uint64_t choices = in.active[env] || step % 8 != 0 ? 2 : 1000;
            in.actions[env] = (int64_t)(generator_next(&random) % choices);
        }
        call(cartpole_plugin.step, fast, &in, &ours);
        call(step_singly, slow, &in, &expected);
        cr_assert(same_bytes(&ours, &expected, sizeof ours), "outputs differ in step %d", step);
        for (uint32_t env = 0; env < COUNT; env++) {
            control_env saved[2];
            cartpole_plugin.save(fast, env, &saved[0], sizeof saved[0]);
            cartpole_plugin.save(slow, env, &saved[1], sizeof saved[1]);
            cr_assert(same_bytes(&saved[0], &saved[1], sizeof saved[0]));
            cr_assert(in.active[env] || ours.terminated[env] == UNTOUCHED);
        }
    }
    cr_assert_eq(host.failures, 0, "an inactive env's action was checked");
    cartpole_plugin.destroy(fast);
    cartpole_plugin.destroy(slow);
}

Test(kernels, portable_matches_single_steps)
{
    compare_with_single_steps("portable");
}

Test(kernels, avx2_matches_single_steps)
{
    compare_with_single_steps("avx2");
}

Test(kernels, avx512_matches_single_steps)
{
    compare_with_single_steps("avx512");
}
