/* native/Pendulum-v1: swing up a rod of unit mass and length, by a torque at its pivot. */
#include "envs/builtin.h"
#include "envs/control.h"
#include "envs/exact_math.h"
#include "envs/options.h"

#define LARGEST_SPIN 8.0
#define LARGEST_TORQUE 2.0
#define TIME_STEP 0.05

/* The angle is 0 when upright, and is never wrapped. */
enum { ANGLE, SPIN, STATE_SIZE };

static bool read_start(vecenv_host *host, control_range *ranges)
{
    double angle = M_PI;
    double spin = 1;
    bool is_good = option_real(host, "x_init", 0, CONTROL_LARGEST_OPTION, &angle) &&
                   option_real(host, "y_init", 0, CONTROL_LARGEST_OPTION, &spin);
    ranges[ANGLE] = (control_range){-angle, angle};
    ranges[SPIN] = (control_range){-spin, spin};
    return is_good;
}

static double angle_from_upright(double angle)
{
    double turned = fmod(angle + M_PI, 2 * M_PI);
    return (turned < 0 ? turned + 2 * M_PI : turned) - M_PI;
}

static control_outcome step(control_env *env, double action, double gravity)
{
    double angle = env->state[ANGLE];
    double spin = env->state[SPIN];
    /* Gymnasium works out the torque's terms in the action's float32. */
    float torque = (float)control_clip(action, -LARGEST_TORQUE, LARGEST_TORQUE);
    float effort = 0.001F * exact_square_float32(torque);
    float drive = 3 * torque;

    double cost = exact_square(angle_from_upright(angle)) + 0.1 * exact_square(spin) + effort;
    spin += (3 * gravity / 2 * exact_sine(angle) + drive) * TIME_STEP;
    env->state[SPIN] = control_clip(spin, -LARGEST_SPIN, LARGEST_SPIN);
    env->state[ANGLE] += env->state[SPIN] * TIME_STEP;
    return (control_outcome){.reward = -cost};
}

static void observe(const double *state, float *observation)
{
    observation[0] = (float)cos(state[ANGLE]);
    observation[1] = (float)exact_sine(state[ANGLE]);
    observation[2] = (float)state[SPIN];
}

static const control_task task = {.name = "Pendulum",
                                  .max_episode_steps = 200,
                                  .observation_size = 3,
                                  .low = {-1, -1, -LARGEST_SPIN},
                                  .high = {1, 1, LARGEST_SPIN},
                                  .largest_action = LARGEST_TORQUE,
                                  .drawn_size = STATE_SIZE,
                                  .read_start = read_start,
                                  .step = step,
                                  .observe = observe};

static void *create(vecenv_host *host)
{
    double gravity = 10;
    if (!option_real(host, "g", -CONTROL_LARGEST_OPTION, CONTROL_LARGEST_OPTION, &gravity)) {
        return NULL;
    }
    return control_create(host, &task, gravity, NULL);
}

const vecenv_plugin pendulum_plugin = CONTROL_PLUGIN(create);
