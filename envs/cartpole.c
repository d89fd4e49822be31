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
#define SMALL_ANGLE 0.5
#define LARGEST_ANGLE (12 * 2 * M_PI / 360)

enum { X, SPEED, ANGLE, SPIN, STATE_SIZE };

/* Envs are stepped a group at a time, each quantity side by side, for the vector unit's sake. */
enum { LANES = 32 };

typedef struct episode {
    generator generator;
    int64_t steps;
    int64_t has_fallen;
} episode;

typedef struct group {
    double state[STATE_SIZE][LANES];
    episode episodes[LANES];
} group;

typedef struct block {
    vecenv_host *host;
    int64_t max_episode_steps;
    group groups[];
} block;

typedef struct snapshot {
    double state[STATE_SIZE];
    episode episode;
} snapshot;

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
    block *self = calloc(1, sizeof *self + (host->num_envs + LANES - 1) / LANES * sizeof(group));
    if (self) {
        self->host = host;
        self->max_episode_steps = max_episode_steps;
    }
    return self;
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
    float(*observations)[STATE_SIZE] = io->observations[0];
    const uint8_t *end = io->active + self->host->num_envs;
    for (const uint8_t *at = io->active; (at = memchr(at, 1, (size_t)(end - at))); at++) {
        size_t row = (size_t)(at - io->active);
        group *carts = &self->groups[row / LANES];
        episode *own = &carts->episodes[row % LANES];
        if (io->seeds[row] >= 0) {
            own->generator = generator_seeded((uint64_t)io->seeds[row]);
        }
        own->steps = own->has_fallen = 0;
        for (int i = 0; i < STATE_SIZE; i++) {
            carts->state[i][row % LANES] = generator_uniform(&own->generator, low, high);
            observations[row][i] = (float)carts->state[i][row % LANES];
        }
    }
}

/* Taylor series, which are exact to rounding up to SMALL_ANGLE and, unlike libm, vectorize. */
static inline double small_sine(double x)
{
    double xx = x * x;
    double sum = 1.0 / 6227020800 - xx * (1.0 / 1307674368000);
    sum = 1.0 / 362880 - xx * (1.0 / 39916800 - xx * sum);
    sum = 1.0 / 120 - xx * (1.0 / 5040 - xx * sum);
    return x - x * xx * (1.0 / 6 - xx * sum);
}

static inline double small_cosine(double x)
{
    double xx = x * x;
    double sum = 1.0 / 479001600 - xx * (1.0 / 87178291200);
    sum = 1.0 / 40320 - xx * (1.0 / 3628800 - xx * sum);
    sum = 1.0 / 24 - xx * (1.0 / 720 - xx * sum);
    return 1 - xx * (0.5 - xx * sum);
}

/* Works out every lane's next state, whether or not it is to be used. */
static void advance(const group *carts, const double *forces, double (*restrict next)[LANES])
{
    const double(*state)[LANES] = carts->state;
    double sines[LANES];
    double cosines[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        sines[lane] = small_sine(state[ANGLE][lane]);
        cosines[lane] = small_cosine(state[ANGLE][lane]);
    }
    for (int lane = 0; lane < LANES; lane++) {
        if (fabs(state[ANGLE][lane]) > SMALL_ANGLE) {
            sines[lane] = sin(state[ANGLE][lane]);
            cosines[lane] = cos(state[ANGLE][lane]);
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        double sine = sines[lane];
        double cosine = cosines[lane];
        double spin = state[SPIN][lane];
        double push = (forces[lane] + POLE_MOMENT * (spin * spin) * sine) * (1 / TOTAL_MASS);
        double inertia = HALF_LENGTH * (4.0 / 3.0 - POLE_MASS / TOTAL_MASS * (cosine * cosine));
        double spin_rate = (GRAVITY * sine - cosine * push) / inertia;
        double acceleration = push - POLE_MOMENT / TOTAL_MASS * spin_rate * cosine;
        next[X][lane] = state[X][lane] + TIME_STEP * state[SPEED][lane];
        next[SPEED][lane] = state[SPEED][lane] + TIME_STEP * acceleration;
        next[ANGLE][lane] = state[ANGLE][lane] + TIME_STEP * spin;
        next[SPIN][lane] = spin + TIME_STEP * spin_rate;
    }
}

static void step_group(block *self, vecenv_io io, size_t first_row, size_t lanes)
{
    group *carts = &self->groups[first_row / LANES];
    const int64_t *actions = (const int64_t *)io.actions[0] + first_row;
    float(*observations)[STATE_SIZE] = io.observations[0];
    double forces[LANES] = {0};
    double next[STATE_SIZE][LANES];
    for (size_t lane = 0; lane < lanes; lane++) {
        forces[lane] = (2 * (int)(actions[lane] & 1) - 1) * FORCE;
    }
    advance(carts, forces, next);
    for (size_t lane = 0, row = first_row; lane < lanes; lane++, row++) {
        if (!io.active[row]) {
            continue;
        }
        if ((uint64_t)actions[lane] > 1) {
            self->host->fail(self->host, (uint32_t)row, "a CartPole action must be 0 or 1");
        }
        for (int i = 0; i < STATE_SIZE; i++) {
            carts->state[i][lane] = next[i][lane];
            observations[row][i] = (float)next[i][lane];
        }
        episode *own = &carts->episodes[lane];
        int is_down = (fabs(next[X][lane]) > LARGEST_X) | (fabs(next[ANGLE][lane]) > LARGEST_ANGLE);
        /* The step that topples the pole still earns its reward. */
        io.rewards[row] = (double)(1 - (is_down & own->has_fallen));
        own->has_fallen |= is_down;
        io.terminated[row] = (uint8_t)is_down;
        io.truncated[row] = ++own->steps >= self->max_episode_steps;
    }
}

static void step(void *argument, const vecenv_io *io)
{
    block *self = argument;
    for (size_t row = 0, count = self->host->num_envs; row < count; row += LANES) {
        step_group(self, *io, row, count - row < LANES ? count - row : LANES);
    }
}

static size_t save(void *argument, uint32_t row, void *bytes, size_t capacity)
{
    const group *carts = &((const block *)argument)->groups[row / LANES];
    snapshot saved = {.episode = carts->episodes[row % LANES]};
    for (int i = 0; i < STATE_SIZE; i++) {
        saved.state[i] = carts->state[i][row % LANES];
    }
    if (capacity >= sizeof saved) {
        memcpy(bytes, &saved, sizeof saved);
    }
    return sizeof saved;
}

static bool restore(void *argument, uint32_t row, const void *bytes, size_t size)
{
    group *carts = &((block *)argument)->groups[row / LANES];
    snapshot saved;
    if (size != sizeof saved) {
        return false;
    }
    memcpy(&saved, bytes, size);
    carts->episodes[row % LANES] = saved.episode;
    for (int i = 0; i < STATE_SIZE; i++) {
        carts->state[i][row % LANES] = saved.state[i];
    }
    return true;
}

const vecenv_plugin cartpole_plugin = {.size = sizeof(vecenv_plugin),
                                       .abi = VECENV_PLUGIN_ABI,
                                       .create = create,
                                       .destroy = free,
                                       .reset = reset,
                                       .step = step,
                                       .save = save,
                                       .restore = restore};
