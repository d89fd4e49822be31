/* How many of a built-in env it takes to be worth a worker: about 10 microseconds of stepping.
 * With fewer, one more worker costs the learner more than it saves. */
#ifndef ENVS_GRAINS_H
#define ENVS_GRAINS_H

#include <stdint.h>

static const struct builtin_grain {
    const char *name;
    uint32_t envs;
} builtin_grains[] = {
    {"native/Acrobot-v1", 16},      {"native/CartPole-v1", 2048},
    {"native/MountainCar-v0", 256}, {"native/MountainCarContinuous-v0", 256},
    {"native/Pendulum-v1", 64},
};

#endif
