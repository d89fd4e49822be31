/* native/CartPole-v1: a pole on a cart, integrated by Euler's method, with Gymnasium's constants.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "envs/builtin.h"
#include "envs/generator.h"
#include "envs/options.h"

#define GRAVITY 9.8
#define POLE_MASS 0.1
#define TOTAL_MASS (POLE_MASS + 1.0)
#define HALF_LENGTH 0.5
#define POLE_MOMENT (POLE_MASS * HALF_LENGTH)
#define FORCE 10.0
#define TIME_STEP 0.02
#define LARGEST_X 2.4
#define LARGEST_ANGLE (12 * 2 * M_PI / 360)

enum { X, SPEED, ANGLE, SPIN, STATE_SIZE };

typedef struct cart {
    double state[STATE_SIZE];
    int64_t steps;
    int64_t has_fallen;
    generator generator;
} cart;

typedef struct block {
    vecenv_host *host;
    int64_t max_episode_steps;
    cart carts[];
} block;

static void *create(vecenv_host *host)
{
    static const double high[] = {2 * LARGEST_X, INFINITY, 2 * LARGEST_ANGLE, INFINITY};
    static const double low[] = {-2 * LARGEST_X, -INFINITY, -2 * LARGEST_ANGLE, -INFINITY};
    host->add_observation(host, &(vecenv_space){.size = sizeof(vecenv_space),
                                                .dtype = VECENV_FLOAT32,
                                                .ndim = 1,
                                                .shape = {STATE_SIZE},
                                                .low = low,
                                                .high = high,
                                                .bound_count = STATE_SIZE});
    host->add_action(host, &(vecenv_space){.size = sizeof(vecenv_space), .choices = 2});
    int64_t max_episode_steps = 500;
    if (!option_integer(host, "max_episode_steps", 1, INT32_MAX, &max_episode_steps)) {
        return NULL;
    }
    block *self = calloc(1, sizeof *self + host->num_envs * sizeof(cart));
    if (self) {
        self->host = host;
        self->max_episode_steps = max_episode_steps;
    }
    return self;
}

static void observe(const cart *env, const vecenv_io *io, size_t row)
{
    float *observation = (float *)io->observations[0] + row * STATE_SIZE;
    for (int i = 0; i < STATE_SIZE; i++) {
        observation[i] = (float)env->state[i];
    }
}

static void reset(void *argument, const vecenv_io *io)
{
    block *self = argument;
    double low = -0.05;
    double high = 0.05;
    if (!option_real(self->host, "low", -1e9, 1e9, &low) ||
        !option_real(self->host, "high", -1e9, 1e9, &high)) {
        return;
    }
    if (low > high) {
        self->host->fail(self->host, 0, "low must not be above high");
        return;
    }
    const uint8_t *end = io->active + self->host->num_envs;
    for (const uint8_t *at = io->active; (at = memchr(at, 1, (size_t)(end - at))); at++) {
        size_t row = (size_t)(at - io->active);
        cart *env = &self->carts[row];
        if (io->seeds[row] >= 0) {
            env->generator = generator_seeded((uint64_t)io->seeds[row]);
        }
        for (int i = 0; i < STATE_SIZE; i++) {
            env->state[i] = generator_uniform(&env->generator, low, high);
        }
        env->steps = env->has_fallen = 0;
        observe(env, io, row);
    }
}

static void advance(double *state, double force)
{
    double sine = sin(state[ANGLE]);
    double cosine = cos(state[ANGLE]);
    double push = (force + POLE_MOMENT * (state[SPIN] * state[SPIN]) * sine) / TOTAL_MASS;
    double spin_rate = (GRAVITY * sine - cosine * push) /
                       (HALF_LENGTH * (4.0 / 3.0 - POLE_MASS * (cosine * cosine) / TOTAL_MASS));
    double acceleration = push - POLE_MOMENT * spin_rate * cosine / TOTAL_MASS;
    state[X] += TIME_STEP * state[SPEED];
    state[SPEED] += TIME_STEP * acceleration;
    state[ANGLE] += TIME_STEP * state[SPIN];
    state[SPIN] += TIME_STEP * spin_rate;
}

static void step(void *argument, const vecenv_io *io)
{
    block *self = argument;
    const int64_t *actions = io->actions[0];
    for (uint32_t row = 0; row < self->host->num_envs; row++) {
        cart *env = &self->carts[row];
        if (!io->active[row]) {
            continue;
        }
        if ((uint64_t)actions[row] > 1) {
            self->host->fail(self->host, row, "a CartPole action must be 0 or 1");
            return;
        }
        advance(env->state, (double)(2 * actions[row] - 1) * FORCE);
        bool is_down =
            (fabs(env->state[X]) > LARGEST_X) | (fabs(env->state[ANGLE]) > LARGEST_ANGLE);
        /* The step that topples the pole still earns its reward. */
        io->rewards[row] = !(is_down & env->has_fallen);
        io->terminated[row] = is_down;
        io->truncated[row] = ++env->steps >= self->max_episode_steps;
        env->has_fallen |= is_down;
        observe(env, io, row);
    }
}

static size_t save(void *argument, uint32_t row, void *snapshot, size_t capacity)
{
    const block *self = argument;
    if (capacity >= sizeof(cart)) {
        memcpy(snapshot, &self->carts[row], sizeof(cart));
    }
    return sizeof(cart);
}

static bool restore(void *argument, uint32_t row, const void *snapshot, size_t size)
{
    block *self = argument;
    if (size == sizeof(cart)) {
        memcpy(&self->carts[row], snapshot, size);
    }
    return size == sizeof(cart);
}

const vecenv_plugin cartpole_plugin = {.size = sizeof(vecenv_plugin),
                                       .abi = VECENV_PLUGIN_ABI,
                                       .create = create,
                                       .destroy = free,
                                       .reset = reset,
                                       .step = step,
                                       .save = save,
                                       .restore = restore};
