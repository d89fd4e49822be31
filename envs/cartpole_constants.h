/* CartPole's constants, which are Gymnasium's, and its kernels. */
#ifndef ENVS_CARTPOLE_CONSTANTS_H
#define ENVS_CARTPOLE_CONSTANTS_H

#include <math.h>

#include "envs/control.h"

#define GRAVITY 9.8
#define POLE_MASS 0.1
#define TOTAL_MASS (POLE_MASS + 1.0)
#define HALF_LENGTH 0.5
#define POLE_MOMENT (POLE_MASS * HALF_LENGTH)
#define FORCE 10.0
#define TIME_STEP 0.02
#define LARGEST_X 2.4
#define LARGEST_ANGLE (12 * 2 * M_PI / 360)
#define SMALL_ANGLE 0.5

enum { X, SPEED, ANGLE, SPIN, STATE_SIZE };

typedef struct cartpole_rewards {
    double standing;
    double falling; /* the step that ends the episode */
    double fallen;  /* any later one that finds it down */
} cartpole_rewards;

static inline cartpole_rewards cartpole_rewards_for(double sutton_barto_reward)
{
    return sutton_barto_reward != 0 ? (cartpole_rewards){0, -1, -1} : (cartpole_rewards){1, 1, 0};
}

control_kernel cartpole_step_portable;
#ifdef __x86_64__
control_kernel cartpole_step_avx2;
control_kernel cartpole_step_avx512;
#endif

#endif
