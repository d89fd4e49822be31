/* A C learner: balances CartPoles by a fixed rule, and kills a worker on the way.
 *
 *     cc learner.c $(pkg-config --cflags --libs vecenv) -o learner && ./learner
 */
#include <signal.h>
#include <stdio.h>
#include <vecenv/vecenv.h>

enum { NUM_ENVS = 64, STEPS = 2000, OBSERVATION_SIZE = 4 };

static void kill_a_worker(vecenv_pool *pool)
{
    int32_t pids[NUM_ENVS];
    vecenv_worker_pids(pool, pids);
    if (pids[0] > 0) {
        kill(pids[0], SIGKILL);
    }
}

static vecenv_status run(vecenv_pool *pool)
{
    const vecenv_result *result = vecenv_get_result(pool);
    double total_reward = 0;
    vecenv_status status = vecenv_reset(pool, 0);
    for (int step = 0; step < STEPS && status == VECENV_OK; step++) {
        const float(*observations)[OBSERVATION_SIZE] = result->observations[0];
        int64_t actions[NUM_ENVS];
        for (int env = 0; env < NUM_ENVS; env++) {
            total_reward += result->rewards[env];
            actions[env] = observations[env][2] + observations[env][3] > 0;
        }
        if (step == STEPS / 2) {
            kill_a_worker(pool);
        }
        status = vecenv_step(pool, actions);
        if (status == VECENV_OK && result->fault_ids && result->fault_ids[0]) {
            puts(vecenv_get_fault(pool, result->fault_ids[0])->message);
        }
    }
    printf("total reward: %.0f\n", total_reward);
    return status;
}

int main(void)
{
    vecenv_config config = vecenv_default_config();
    config.env = "native/CartPole-v1";
    config.num_envs = NUM_ENVS;

    vecenv_pool *pool;
    vecenv_status status = vecenv_open(&config, &pool);
    if (status == VECENV_OK) {
        status = run(pool);
    }
    if (status != VECENV_OK) {
        fprintf(stderr, "learner: %s\n", vecenv_error_message(pool));
    }
    vecenv_close(pool);
    return status != VECENV_OK;
}
