#include "envs/builtin.h"

const builtin_env builtin_envs[] = {
    {"native/Acrobot-v1", &acrobot_plugin, true},
    {"native/CartPole-v1", &cartpole_plugin, true},
    {"native/MountainCar-v0", &mountain_car_plugin, true},
    {"native/MountainCarContinuous-v0", &mountain_car_continuous_plugin, true},
    {"native/Pendulum-v1", &pendulum_plugin, true},
    {"native/Synthetic-v0", &synthetic_plugin, false},
    {NULL, NULL, false},
};
