/* The classic-control envs have the spaces, rewards and time limits of Gymnasium's envs of the same
 * names, and a seed gives exactly Gymnasium's initial states.
 *
 * | Env | Time limit | Options | Options of reset |
 * |---|---|---|---|
 * | `native/Acrobot-v1` | 500 | | `low`, `high` |
 * | `native/CartPole-v1` | 500 | `sutton_barto_reward`, `exact`, `simd` | `low`, `high` |
 * | `native/MountainCar-v0` | 200 | `goal_velocity` | `low`, `high` |
 * | `native/MountainCarContinuous-v0` | 999 | `goal_velocity` | `low`, `high` |
 * | `native/Pendulum-v1` | 200 | `g` | `x_init`, `y_init` |
 *
 * Each also takes `max_episode_steps`, where -1 means no limit. A reset ignores unknown options. A
 * discrete action out of range or a NaN is an error, and a continuous one is clipped.
 *
 * They give the same bits as Gymnasium 1.4 with NumPy 2 on the same machine, given `float32`
 * actions and Python numbers for options. They call libm, so machines may differ. Two envs differ:
 *
 * - Acrobot is off by up to 1.2e-7, in an episode's first observation only.
 * - CartPole is off by up to 1e-6 in the first 200 observations. A balanced pole magnifies that
 *   tenfold every 30 steps or so, and an episode of over 400 may end at another step. `exact=True`
 *   rounds as Gymnasium does, and is slower. `simd` forces "avx512", "avx2" or "portable" in place
 *   of "auto", and all give the same bits.
 *
 * By default there is a worker for each core, but at most one for every 16 Acrobots, 64 Pendulums,
 * 256 MountainCars or 2,048 CartPoles. For a plug-in that is as cheap, set `num_workers`.
 */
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
