/* How many of a built-in env it takes to be worth a worker: about 10 microseconds of stepping.
 * With fewer, one more worker costs the learner more than it saves. */
#ifndef ENVS_MIN_ENVS_PER_WORKER_H
#define ENVS_MIN_ENVS_PER_WORKER_H

#include <stdint.h>

static const struct worker_minimum {
    const char *name;
    uint32_t envs;
} min_envs_per_worker[] = {
    {"native/Acrobot-v1", 16},      {"native/CartPole-v1", 2048},
    {"native/MountainCar-v0", 256}, {"native/MountainCarContinuous-v0", 256},
    {"native/Pendulum-v1", 64},
};

#endif
