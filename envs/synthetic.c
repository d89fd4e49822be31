/* native/Synthetic-v0 is a predictable env of any size and cost, which fails on request.
 *
 * Each element of its `float32` observation is a random whole number, drawn for the episode, plus
 * the steps taken. Its action is 0 or 1, its reward is the attribute `reward` (1) plus the action,
 * and `info["step"]` counts its steps. Its options, with their defaults, are:
 *
 * - `obs_size` (4): Elements in the observation.
 * - `episode_length` (100): Steps until it terminates.
 * - `step_cost` (0): Seconds of CPU that each step burns.
 * - `failure` ("none"): "segfault", "abort", "exit" (code 3), "hang", "leak", or "error", which
 *   leaves the worker alive. It comes halfway through writing the observation.
 * - `fail_in` ("step"): Or "reset", "start", "call" or "close".
 * - `fail_at` (1): It fails the n-th time that it gets there, and a replay repeats that count. A
 *   leak goes on from then.
 * - `fail_env` (0): The env that fails, or -1 for all.
 * - `fail_times` (1): How many processes in turn fail, or -1 for all. It takes 2 to truncate.
 * - `leak_bytes` (1 MiB): What a leak keeps each time.
 * - `replay_is` ("exact"): "forbidden", "other_observation" or "other_reward" make a replay fail.
 */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "envs/builtin.h"
#include "envs/generator.h"
#include "envs/options.h"

enum failure { NONE, SEGFAULT, ABORT, EXIT, HANG, LEAK, ERROR };
static const char *const failures[] = {"none", "segfault", "abort", "exit",
                                       "hang", "leak",     "error", NULL};

enum place { IN_STEP, IN_RESET, IN_START, IN_CALL, IN_CLOSE, PLACE_COUNT };
static const char *const places[] = {"step", "reset", "start", "call", "close", NULL};

enum replay { EXACT, FORBIDDEN, OTHER_OBSERVATION, OTHER_REWARD };
static const char *const replays[] = {"exact", "forbidden", "other_observation", "other_reward",
                                      NULL};

/* Small enough that a float32 holds the tag plus the step exactly. */
enum { TAG_COUNT = 1 << 20, EXIT_CODE = 3, EVERY = -1 };

typedef struct state {
    generator generator;
    int64_t tag;
    int64_t step;
    double reward;
    /* Saved with the rest, so that a failure comes at the same point wherever a replay begins. */
    int64_t entries[PLACE_COUNT];
} state;

typedef struct synthetic {
    state state;
    bool was_restored;
} synthetic;

typedef struct settings {
    int64_t obs_size;
    int64_t episode_length;
    double step_cost;
    int failure;
    int fail_in;
    int64_t fail_at;
    int64_t fail_env;
    int64_t fail_times;
    int64_t leak_bytes;
    int replay;
} settings;

typedef struct block {
    vecenv_host *host;
    settings settings;
    void *leaked; /* a chain, so that no compiler can drop the allocations */
    synthetic envs[];
} block;

static void leak(block *self)
{
    void **piece = malloc((size_t)self->settings.leak_bytes);
    if (piece) {
        memset(piece, 1, (size_t)self->settings.leak_bytes);
        *piece = self->leaked;
        self->leaked = piece;
    }
}

static void misbehave(block *self, uint32_t row)
{
    switch (self->settings.failure) {
    case SEGFAULT:
        raise(SIGSEGV);
        break;
    case ABORT:
        abort();
    case EXIT:
        _exit(EXIT_CODE);
    case HANG:
        for (;;) {
            pause();
        }
    case LEAK:
        leak(self);
        break;
    case ERROR:
        self->host->fail(self->host, row, "the synthetic env failed on request");
        break;
    default:
        break;
    }
}

static void enter_place(block *self, uint32_t row, enum place place)
{
    const settings *wanted = &self->settings;
    vecenv_host *host = self->host;
    host->enter(host, row);
    int64_t entries = ++self->envs[row].state.entries[place];
    bool is_due = wanted->failure == LEAK ? entries >= wanted->fail_at : entries == wanted->fail_at;
    if (is_due && (int)place == wanted->fail_in &&
        (wanted->fail_env == EVERY || wanted->fail_env == host->first_env + row) &&
        (wanted->fail_times == EVERY || host->restarts < wanted->fail_times)) {
        misbehave(self, row);
    }
}

static bool read_settings(vecenv_host *host, settings *out)
{
    *out = (settings){
        .obs_size = 4, .episode_length = 100, .fail_at = 1, .fail_times = 1, .leak_bytes = 1 << 20};
    return option_integer(host, "obs_size", 1, INT32_MAX, &out->obs_size) &&
           option_integer(host, "episode_length", 1, INT32_MAX, &out->episode_length) &&
           option_real(host, "step_cost", 0, 1e6, &out->step_cost) &&
           option_choice(host, "failure", failures, &out->failure) &&
           option_choice(host, "fail_in", places, &out->fail_in) &&
           option_integer(host, "fail_at", 1, INT32_MAX, &out->fail_at) &&
           option_integer(host, "fail_env", EVERY, INT32_MAX, &out->fail_env) &&
           option_integer(host, "fail_times", EVERY, INT32_MAX, &out->fail_times) &&
           option_choice(host, "replay_is", replays, &out->replay) &&
           option_integer(host, "leak_bytes", sizeof(void *), INT32_MAX, &out->leak_bytes);
}

static void *create(vecenv_host *host)
{
    block *self = calloc(1, sizeof *self + host->num_envs * sizeof(synthetic));
    if (!self || !read_settings(host, &self->settings)) {
        free(self);
        return NULL;
    }
    self->host = host;
    if (self->settings.replay == FORBIDDEN) {
        host->forbid_replay(host);
    }
    host->add_observation(host, &(vecenv_space){.size = sizeof(vecenv_space),
                                                .dtype = VECENV_FLOAT32,
                                                .ndim = 1,
                                                .shape = {(uint32_t)self->settings.obs_size}});
    host->add_action(host, &(vecenv_space){.size = sizeof(vecenv_space), .choices = 2});
    for (uint32_t row = 0; row < host->num_envs; row++) {
        self->envs[row].state.reward = 1;
        enter_place(self, row, IN_START);
    }
    return self;
}

static void destroy(void *argument)
{
    block *self = argument;
    for (uint32_t row = 0; row < self->host->num_envs; row++) {
        enter_place(self, row, IN_CLOSE);
    }
    while (self->leaked) {
        void *piece = self->leaked;
        self->leaked = *(void **)piece;
        free(piece);
    }
    free(self);
}

static bool diverges(const block *self, enum replay how)
{
    return self->settings.replay == (int)how && self->host->is_replaying(self->host);
}

/* The failure comes halfway through the observation, so that it tears the write. */
static void observe(block *self, const vecenv_io *io, uint32_t row, enum place place)
{
    const state *env = &self->envs[row].state;
    size_t size = (size_t)self->settings.obs_size;
    float *observation = (float *)io->observations[0] + row * size;
    float value = (float)(env->tag + env->step + diverges(self, OTHER_OBSERVATION));
    for (size_t i = 0; i < size / 2; i++) {
        observation[i] = value;
    }
    enter_place(self, row, place);
    for (size_t i = size / 2; i < size; i++) {
        observation[i] = value;
    }
    self->host->info(self->host, row, "step",
                     &(vecenv_value){.type = VECENV_INTEGER, .integer = env->step});
}

static void reset(void *argument, const vecenv_io *io)
{
    block *self = argument;
    for (uint32_t row = 0; row < self->host->num_envs; row++) {
        state *env = &self->envs[row].state;
        if (!io->active[row]) {
            continue;
        }
        if (io->seeds[row] >= 0) {
            env->generator = generator_seeded((uint64_t)io->seeds[row]);
            /* A fresh start counts its steps as a new process would. */
            if (self->envs[row].was_restored && !self->host->is_replaying(self->host)) {
                env->entries[IN_STEP] = 0;
                self->envs[row].was_restored = false;
            }
        }
        env->tag = (int64_t)(generator_next(&env->generator) % TAG_COUNT);
        env->step = 0;
        observe(self, io, row, IN_RESET);
    }
}

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void burn(double seconds)
{
    for (double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
    }
}

static void step(void *argument, const vecenv_io *io)
{
    block *self = argument;
    const int64_t *actions = io->actions[0];
    for (uint32_t row = 0; row < self->host->num_envs; row++) {
        state *env = &self->envs[row].state;
        if (!io->active[row]) {
            continue;
        }
        env->step++;
        io->rewards[row] = env->reward + (double)(actions[row] + diverges(self, OTHER_REWARD));
        io->terminated[row] = env->step >= self->settings.episode_length;
        io->truncated[row] = 0;
        observe(self, io, row, IN_STEP);
        if (self->settings.step_cost > 0) {
            burn(self->settings.step_cost);
        }
    }
}

static bool get_attr(void *argument, uint32_t row, const char *name, vecenv_value *value)
{
    block *self = argument;
    enter_place(self, row, IN_CALL);
    *value = (vecenv_value){.type = VECENV_REAL, .real = self->envs[row].state.reward};
    return strcmp(name, "reward") == 0;
}

static bool set_attr(void *argument, uint32_t row, const char *name, const vecenv_value *value)
{
    block *self = argument;
    enter_place(self, row, IN_CALL);
    if (strcmp(name, "reward") != 0) {
        return false;
    }
    if (!value_as_number(value, &self->envs[row].state.reward)) {
        self->host->fail(self->host, row, "reward must be a number");
    }
    return true;
}

static size_t save(void *argument, uint32_t row, void *snapshot, size_t capacity)
{
    const block *self = argument;
    if (capacity >= sizeof(state)) {
        memcpy(snapshot, &self->envs[row].state, sizeof(state));
    }
    return sizeof(state);
}

static bool restore(void *argument, uint32_t row, const void *snapshot, size_t size)
{
    block *self = argument;
    if (size == sizeof(state)) {
        memcpy(&self->envs[row].state, snapshot, size);
        self->envs[row].was_restored = self->host->is_replaying(self->host);
    }
    return size == sizeof(state);
}

const vecenv_plugin synthetic_plugin = {.size = sizeof(vecenv_plugin),
                                        .abi = VECENV_PLUGIN_ABI,
                                        .create = create,
                                        .destroy = destroy,
                                        .reset = reset,
                                        .step = step,
                                        .get_attr = get_attr,
                                        .set_attr = set_attr,
                                        .save = save,
                                        .restore = restore};
