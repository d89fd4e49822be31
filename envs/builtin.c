#include "envs/builtin.h"

const builtin_env builtin_envs[] = {
    {"native/Acrobot-v1", &acrobot_plugin},
    {"native/CartPole-v1", &cartpole_plugin},
    {"native/MountainCar-v0", &mountain_car_plugin},
    {"native/MountainCarContinuous-v0", &mountain_car_continuous_plugin},
    {"native/Pendulum-v1", &pendulum_plugin},
    {"native/Synthetic-v0", &synthetic_plugin},
    {NULL, NULL},
};
