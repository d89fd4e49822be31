/* native/CartPole-v1: balance a pole on a cart. This file steps one env, and picks the kernel that
 * steps many at once. */
#include "envs/cartpole_constants.h"

#include "envs/builtin.h"
#include "envs/options.h"

typedef double reals;
#define INLINE static inline
#include "envs/cartpole_motion.h"

static control_outcome move(control_env *env, accelerations of, double sutton_barto_reward)
{
    integrate(env->state, of);
    cartpole_rewards rewards = cartpole_rewards_for(sutton_barto_reward);
    if (fabs(env->state[X]) > LARGEST_X || fabs(env->state[ANGLE]) > LARGEST_ANGLE) {
        return (control_outcome){env->has_terminated ? rewards.fallen : rewards.falling, true};
    }
    return (control_outcome){rewards.standing, false};
}

static control_outcome step(control_env *env, double action, double sutton_barto_reward)
{
    double angle = env->state[ANGLE];
    bool is_tilted = fabs(angle) > SMALL_ANGLE;
    double sine = is_tilted ? sin(angle) : small_sine(angle);
    double cosine = is_tilted ? cos(angle) : small_cosine(angle);
    return move(env, accelerate((2 * action - 1) * FORCE, sine, cosine, env->state[SPIN]),
                sutton_barto_reward);
}

/* Rounds wherever Gymnasium does, which takes libm and three more divisions. */
static control_outcome step_exactly(control_env *env, double action, double sutton_barto_reward)
{
    double sine = sin(env->state[ANGLE]);
    double cosine = cos(env->state[ANGLE]);
    double spin = env->state[SPIN];
    double push = ((2 * action - 1) * FORCE + POLE_MOMENT * (spin * spin) * sine) / TOTAL_MASS;
    double inertia = HALF_LENGTH * (4.0 / 3.0 - POLE_MASS * (cosine * cosine) / TOTAL_MASS);
    double pole = (GRAVITY * sine - cosine * push) / inertia;
    double cart = push - POLE_MOMENT * pole * cosine / TOTAL_MASS;
    return move(env, (accelerations){.cart = cart, .pole = pole}, sutton_barto_reward);
}

static bool read_start(vecenv_host *host, control_range *ranges)
{
    return control_read_bounds(host, (control_range){-0.05, 0.05}, ranges);
}

static const control_task task = {.name = "CartPole",
                                  .max_episode_steps = 500,
                                  .observation_size = STATE_SIZE,
                                  .low = {-2 * LARGEST_X, -INFINITY, -2 * LARGEST_ANGLE, -INFINITY},
                                  .high = {2 * LARGEST_X, INFINITY, 2 * LARGEST_ANGLE, INFINITY},
                                  .choices = 2,
                                  .drawn_size = STATE_SIZE,
                                  .read_start = read_start,
                                  .step = step};

enum simd { AUTO, AVX512, AVX2, PORTABLE };
static const char *const simd_names[] = {"auto", "avx512", "avx2", "portable", NULL};

/* NULL if this processor cannot run what is wanted. */
static control_kernel *kernel_for(int wanted)
{
#ifdef __x86_64__
    if ((wanted == AUTO || wanted == AVX512) && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        return cartpole_step_avx512;
    }
    if ((wanted == AUTO || wanted == AVX2) && __builtin_cpu_supports("avx2")) {
        return cartpole_step_avx2;
    }
#endif
    return wanted == AUTO || wanted == PORTABLE ? cartpole_step_portable : NULL;
}

static void *create(vecenv_host *host)
{
    bool sutton_barto_reward = false;
    bool is_exact = false;
    int simd = AUTO;
    if (!option_flag(host, "exact", &is_exact) ||
        !option_flag(host, "sutton_barto_reward", &sutton_barto_reward) ||
        !option_choice(host, "simd", simd_names, &simd)) {
        return NULL;
    }
    if (is_exact) {
        static control_task exact_task;
        exact_task = task;
        exact_task.step = step_exactly;
        return control_create(host, &exact_task, sutton_barto_reward, NULL);
    }
    control_kernel *kernel = kernel_for(simd);
    if (!kernel) {
        host->fail(host, 0, "this processor lacks the instructions that simd names; try \"auto\"");
        return NULL;
    }
    return control_create(host, &task, sutton_barto_reward, kernel);
}

const vecenv_plugin cartpole_plugin = CONTROL_PLUGIN(create);
