#include "envs/control.h"

#include <endian.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "envs/options.h"

enum { NO_TIME_LIMIT = -1, ROWS_IN_A_WORD = 64 };

_Static_assert(sizeof(control_env) == 80, "crash records store this layout");

static void declare_spaces(vecenv_host *host, const control_task *task)
{
    host->add_observation(host, &(vecenv_space){.size = sizeof(vecenv_space),
                                                .dtype = VECENV_FLOAT32,
                                                .ndim = 1,
                                                .shape = {task->observation_size},
                                                .low = task->low,
                                                .high = task->high,
                                                .bound_count = task->observation_size});
    if (task->choices > 0) {
        host->add_action(host,
                         &(vecenv_space){.size = sizeof(vecenv_space), .choices = task->choices});
        return;
    }
    host->add_action(host, &(vecenv_space){.size = sizeof(vecenv_space),
                                           .dtype = VECENV_FLOAT32,
                                           .ndim = 1,
                                           .shape = {1},
                                           .low = &(double){-task->largest_action},
                                           .high = &task->largest_action,
                                           .bound_count = 1});
}

static bool read_time_limit(vecenv_host *host, int64_t *steps)
{
    if (!option_integer(host, "max_episode_steps", NO_TIME_LIMIT, INT32_MAX, steps)) {
        return false;
    }
    if (*steps == 0) {
        host->fail(host, 0, "max_episode_steps must be positive, or -1 for no limit");
        return false;
    }
    *steps = *steps == NO_TIME_LIMIT ? INT64_MAX : *steps;
    return true;
}

void *control_create(vecenv_host *host, const control_task *task, double setting,
                     control_kernel *kernel)
{
    int64_t max_episode_steps = task->max_episode_steps;
    if (!read_time_limit(host, &max_episode_steps)) {
        return NULL;
    }
    declare_spaces(host, task);
    size_t groups = ((size_t)host->num_envs + CONTROL_GROUP_SIZE - 1) / CONTROL_GROUP_SIZE;
    size_t size = sizeof(control_block) + groups * sizeof(control_group);
    control_block *self = aligned_alloc(_Alignof(control_block), size);
    if (self) {
        *self = (control_block){host, task, kernel, setting, max_episode_steps};
        memset(self->groups, 0, groups * sizeof(control_group));
    }
    return self;
}

static inline control_env load_env(const control_block *self, size_t row)
{
    const control_group *group = &self->groups[row / CONTROL_GROUP_SIZE];
    size_t lane = row % CONTROL_GROUP_SIZE;
    control_env env = {.generator = group->generators[lane],
                       .steps = group->steps[lane],
                       .has_terminated = group->has_terminated[lane]};
    for (int i = 0; i < CONTROL_STATE_SIZE; i++) {
        env.state[i] = group->state[i][lane];
    }
    return env;
}

static inline void store_env(control_block *self, size_t row, const control_env *env)
{
    control_group *group = &self->groups[row / CONTROL_GROUP_SIZE];
    size_t lane = row % CONTROL_GROUP_SIZE;
    group->generators[lane] = env->generator;
    group->steps[lane] = env->steps;
    group->has_terminated[lane] = env->has_terminated;
    for (int i = 0; i < CONTROL_STATE_SIZE; i++) {
        group->state[i][lane] = env->state[i];
    }
}

static inline void observe(const control_task *task, const vecenv_io *io, size_t row,
                           const double *state)
{
    float *observation = (float *)io->observations[0] + row * task->observation_size;
    if (task->observe) {
        task->observe(state, observation);
        return;
    }
    for (uint32_t i = 0; i < CONTROL_STATE_SIZE && i < task->observation_size; i++) {
        observation[i] = (float)state[i];
    }
}

bool control_read_bounds(vecenv_host *host, control_range usual, control_range *ranges)
{
    if (!option_real(host, "low", -CONTROL_LARGEST_OPTION, CONTROL_LARGEST_OPTION, &usual.low) ||
        !option_real(host, "high", -CONTROL_LARGEST_OPTION, CONTROL_LARGEST_OPTION, &usual.high)) {
        return false;
    }
    if (usual.low > usual.high) {
        host->fail(host, 0, "low must not be above high");
        return false;
    }
    for (int i = 0; i < CONTROL_STATE_SIZE; i++) {
        ranges[i] = usual;
    }
    return true;
}

static void reset_row(control_block *self, const vecenv_io *io, size_t row,
                      const control_range *ranges)
{
    const control_task *task = self->task;
    control_group *group = &self->groups[row / CONTROL_GROUP_SIZE];
    size_t lane = row % CONTROL_GROUP_SIZE;
    if (__builtin_expect(io->seeds[row] >= 0, false)) {
        group->generators[lane] = generator_seeded((uint64_t)io->seeds[row]);
    }
    generator draws = group->generators[lane];
    double state[CONTROL_STATE_SIZE] = {0};
    for (int i = 0; i < CONTROL_STATE_SIZE && i < task->drawn_size; i++) {
        state[i] = generator_uniform(&draws, ranges[i].low, ranges[i].high);
    }
    for (int i = 0; task->starts_in_float32 && i < CONTROL_STATE_SIZE; i++) {
        state[i] = (float)state[i];
    }
    for (int i = 0; i < CONTROL_STATE_SIZE; i++) {
        group->state[i][lane] = state[i];
    }
    group->generators[lane].state = draws.state;
    group->steps[lane] = group->has_terminated[lane] = 0;
    observe(task, io, row, state);
}

/* Packs up to 64 flags into a word. Few envs reset at once, and a branch for each is slow. */
static uint64_t flags_as_bits(const uint8_t *flags, size_t count)
{
    uint64_t bits = 0;
    size_t at = 0;
    for (uint64_t eight; at + sizeof eight <= count; at += sizeof eight) {
        memcpy(&eight, flags + at, sizeof eight);
        /* The product's top byte collects the lowest bit of each byte. */
        bits |= (le64toh(eight) * 0x0102040810204080U >> 56) << at;
    }
    for (; at < count; at++) {
        bits |= (uint64_t)flags[at] << at;
    }
    return bits;
}

void control_reset(void *block, const vecenv_io *io)
{
    control_block *self = block;
    control_range ranges[CONTROL_STATE_SIZE];
    if (!self->task->read_start(self->host, ranges)) {
        return;
    }
    for (size_t first = 0, count = self->host->num_envs; first < count; first += ROWS_IN_A_WORD) {
        uint64_t bits = count - first < ROWS_IN_A_WORD
                            ? flags_as_bits(io->active + first, count - first)
                            : flags_as_bits(io->active + first, ROWS_IN_A_WORD);
        for (; bits; bits &= bits - 1) {
            reset_row(self, io, first + (size_t)__builtin_ctzll(bits), ranges);
        }
    }
}

/* A bad action fails the request. Its env still steps, with a good one, so that its row is written
 * and its state stays finite. */
static double read_action(const control_block *self, const vecenv_io *io, size_t row)
{
    const control_task *task = self->task;
    char message[160];
    if (task->choices == 0) {
        float amount = ((const float *)io->actions[0])[row];
        if (!isnan(amount)) {
            return amount;
        }
        snprintf(message, sizeof message, "an action for %s must be a number, not NaN", task->name);
        self->host->fail(self->host, (uint32_t)row, message);
        return 0;
    }
    int64_t choice = ((const int64_t *)io->actions[0])[row];
    if (choice >= 0 && choice < task->choices) {
        return (double)choice;
    }
    snprintf(message, sizeof message,
             "an action for %s must be from 0 to %" PRId64 ", not %" PRId64, task->name,
             task->choices - 1, choice);
    self->host->fail(self->host, (uint32_t)row, message);
    return (double)((uint64_t)choice % (uint64_t)task->choices);
}

void control_step_rows(control_block *self, const vecenv_io *io, size_t first, size_t end)
{
    for (size_t row = first; row < end; row++) {
        if (!io->active[row]) {
            continue;
        }
        control_env env = load_env(self, row);
        control_outcome outcome = self->task->step(&env, read_action(self, io, row), self->setting);
        env.steps++;
        env.has_terminated |= outcome.is_terminal;
        store_env(self, row, &env);
        observe(self->task, io, row, env.state);
        io->rewards[row] = outcome.reward;
        io->terminated[row] = outcome.is_terminal;
        io->truncated[row] = env.steps >= self->max_episode_steps;
    }
}

void control_step(void *block, const vecenv_io *io)
{
    control_block *self = block;
    if (self->kernel) {
        self->kernel(self, io);
    } else {
        control_step_rows(self, io, 0, self->host->num_envs);
    }
}

size_t control_save(void *block, uint32_t row, void *snapshot, size_t capacity)
{
    control_env env = load_env(block, row);
    if (capacity >= sizeof env) {
        memcpy(snapshot, &env, sizeof env);
    }
    return sizeof env;
}

bool control_restore(void *block, uint32_t row, const void *snapshot, size_t size)
{
    control_env env;
    if (size != sizeof env) {
        return false;
    }
    memcpy(&env, snapshot, size);
    if (env.steps < 0 || env.steps > INT64_MAX / 2 || (uint64_t)env.has_terminated > 1) {
        return false;
    }
    store_env(block, row, &env);
    return true;
}
