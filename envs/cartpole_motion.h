/* CartPole's equations, for one env or a vector of them. Crash records depend on their last bits.
 *
 * Before including this, define the type `reals`, and INLINE as the functions' attributes. */
#ifndef ENVS_CARTPOLE_MOTION_H
#define ENVS_CARTPOLE_MOTION_H

#include "envs/cartpole_constants.h"

/* Taylor series, which are exact to rounding up to SMALL_ANGLE and, unlike libm, vectorize. */
INLINE reals small_sine(reals x)
{
    reals xx = x * x;
    reals sum = 1.0 / 6227020800 - xx * (1.0 / 1307674368000);
    sum = 1.0 / 362880 - xx * (1.0 / 39916800 - xx * sum);
    sum = 1.0 / 120 - xx * (1.0 / 5040 - xx * sum);
    return x - x * xx * (1.0 / 6 - xx * sum);
}

INLINE reals small_cosine(reals x)
{
    reals xx = x * x;
    reals sum = 1.0 / 479001600 - xx * (1.0 / 87178291200);
    sum = 1.0 / 40320 - xx * (1.0 / 3628800 - xx * sum);
    sum = 1.0 / 24 - xx * (1.0 / 720 - xx * sum);
    return 1.0 - xx * (0.5 - xx * sum);
}

typedef struct accelerations {
    reals cart;
    reals pole;
} accelerations;

INLINE accelerations accelerate(reals force, reals sine, reals cosine, reals spin)
{
    reals push = (force + POLE_MOMENT * (spin * spin) * sine) * (1 / TOTAL_MASS);
    reals inertia = HALF_LENGTH * (4.0 / 3.0 - POLE_MASS / TOTAL_MASS * (cosine * cosine));
    reals pole = (GRAVITY * sine - cosine * push) / inertia;
    return (accelerations){.cart = push - POLE_MOMENT / TOTAL_MASS * pole * cosine, .pole = pole};
}

/* One step of Euler's method. */
INLINE void integrate(reals *state, accelerations of)
{
    state[X] += TIME_STEP * state[SPEED];
    state[SPEED] += TIME_STEP * of.cart;
    state[ANGLE] += TIME_STEP * state[SPIN];
    state[SPIN] += TIME_STEP * of.pole;
}

#endif
