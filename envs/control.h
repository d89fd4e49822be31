/* What Gymnasium's classic-control tasks share: a block of envs with their generators, the time
 * limit, the check of actions, and snapshots. A task adds its spaces and its equations. */
#ifndef ENVS_CONTROL_H
#define ENVS_CONTROL_H

#include <stdlib.h>
#include <vecenv/plugin.h>

#include "envs/generator.h"

enum { CONTROL_STATE_SIZE = 4, CONTROL_MAX_OBSERVATION_SIZE = 6, CONTROL_GROUP_SIZE = 8 };

/* The largest magnitude of a real option. */
#define CONTROL_LARGEST_OPTION 1e9

/* One env. This is also its snapshot, which crash records store, so the layout is fixed. */
typedef struct control_env {
    double state[CONTROL_STATE_SIZE];
    generator generator;
    int64_t steps;
    int64_t has_terminated;
} control_env;

typedef struct control_range {
    double low;
    double high;
} control_range;

typedef struct control_outcome {
    double reward;
    bool is_terminal;
} control_outcome;

typedef struct control_task {
    const char *name;
    int64_t max_episode_steps;

    uint32_t observation_size;
    double low[CONTROL_MAX_OBSERVATION_SIZE];
    double high[CONTROL_MAX_OBSERVATION_SIZE];

    /* Actions are Discrete if `choices` is set, and else one float32 within ±largest_action. */
    int64_t choices;
    double largest_action;

    /* An episode starts with this many values drawn uniformly, and the rest of the state at 0. */
    int drawn_size;
    bool starts_in_float32;
    /* Gives each drawn value its range, by the reset's options. False after host->fail. */
    bool (*read_start)(vecenv_host *host, control_range *ranges);

    /* Changes env->state alone. `setting` is the task's own option, from control_create. */
    control_outcome (*step)(control_env *env, double action, double setting);
    /* NULL if the observation is the state. */
    void (*observe)(const double *state, float *observation);
} control_task;

/* Each quantity of neighbouring envs fills a cache line, for vector instructions. */
typedef struct control_group {
    _Alignas(64) double state[CONTROL_STATE_SIZE][CONTROL_GROUP_SIZE];
    int64_t steps[CONTROL_GROUP_SIZE];
    int64_t has_terminated[CONTROL_GROUP_SIZE];
    generator generators[CONTROL_GROUP_SIZE];
} control_group;

typedef struct control_block control_block;

/* Steps a whole block faster than task->step would, with the same results. */
typedef void control_kernel(control_block *block, const vecenv_io *io);

struct control_block {
    vecenv_host *host;
    const control_task *task;
    control_kernel *kernel;
    double setting;
    int64_t max_episode_steps;
    control_group groups[];
};

/* `kernel` may be NULL. */
void *control_create(vecenv_host *host, const control_task *task, double setting,
                     control_kernel *kernel);
void control_reset(void *block, const vecenv_io *io);
void control_step(void *block, const vecenv_io *io);
size_t control_save(void *block, uint32_t row, void *snapshot, size_t capacity);
bool control_restore(void *block, uint32_t row, const void *snapshot, size_t size);

#define CONTROL_PLUGIN(create_block)                                                               \
    {.size = sizeof(vecenv_plugin),                                                                \
     .abi = VECENV_PLUGIN_ABI,                                                                     \
     .create = (create_block),                                                                     \
     .destroy = free,                                                                              \
     .reset = control_reset,                                                                       \
     .step = control_step,                                                                         \
     .save = control_save,                                                                         \
     .restore = control_restore}

/* Steps the active envs from `first` to before `end`, one at a time. */
void control_step_rows(control_block *self, const vecenv_io *io, size_t first, size_t end);

/* A read_start for the options "low" and "high", which bound every drawn value alike. */
bool control_read_bounds(vecenv_host *host, control_range usual, control_range *ranges);

static inline double control_clip(double value, double low, double high)
{
    return value < low ? low : value > high ? high : value;
}

#endif
