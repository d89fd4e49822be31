/* Whatever a worker writes to its shared memory, the learner neither crashes nor hangs. */
#include <stdio.h>

#include "runtime/learner/pool.h"
#include "tests/c/support.h"

TestSuite(scribbling, .timeout = 600);

Test(scribbling, the_learner_goes_on)
{
    int descriptors = begin_leak_check();
    int scribbled = 0;
    for (int seed = 0; seed < 60; seed++) {
        char options[32];
        snprintf(options, sizeof options, "seed=%d", seed);
        vecenv_config config = synthetic(4, 2, options);
        config.env = built("scribbler.so");
        config.autoreset = (vecenv_autoreset)(seed % 3);
        vecenv_pool *pool = open_pool(config);
        const int64_t actions[4] = {0};
        EXPECT_OK(pool, vecenv_reset(pool, 0));
        for (int step = 0; step < 8; step++) {
            EXPECT_OK(pool, vecenv_step(pool, actions));
        }
        EXPECT_OK(pool, vecenv_reset(pool, 0));
        scribbled +=
            vecenv_fault_count(pool) > 0 || pool_segment_header(pool->segment)->num_envs != 4;
        vecenv_close(pool);
    }
    /* Four of the five styles change every word, unless the worker is caught and killed first. */
    cr_assert_geq(scribbled, 48);
    end_leak_check(descriptors);
}
