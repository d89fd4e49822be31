#include "envs/builtin.h"

const builtin_env builtin_envs[] = {
    {"native/CartPole-v1", &cartpole_plugin},
    {"native/Synthetic-v0", &synthetic_plugin},
    {NULL, NULL},
};
