/* The CartPole plug-in in a bare loop, with none of the runtime: the limit for native envs. */
#include <stdlib.h>

#include "envs/builtin.h"

enum { LARGEST_BLOCK = 4096, OBSERVATION_SIZE = 4 };

typedef struct bare_block {
    vecenv_host host;
    void *envs;
    float observations[LARGEST_BLOCK][OBSERVATION_SIZE];
    double rewards[LARGEST_BLOCK];
    int64_t seeds[LARGEST_BLOCK];
    uint8_t terminated[LARGEST_BLOCK];
    uint8_t truncated[LARGEST_BLOCK];
    uint8_t ended[LARGEST_BLOCK];
    uint8_t running[LARGEST_BLOCK];
} bare_block;

static bool no_option(vecenv_host *host, const char *name, vecenv_value *value)
{
    (void)host, (void)name, (void)value;
    return false;
}

static void ignore_space(vecenv_host *host, const vecenv_space *space)
{
    (void)host, (void)space;
}

/* As in a vector env, a reset takes the place of the step that follows an episode's end. */
static void advance(bare_block *self, const void *actions)
{
    void *observations = self->observations;
    vecenv_io io = {.size = sizeof io,
                    .active = self->ended,
                    .observations = &observations,
                    .seeds = self->seeds,
                    .actions = &actions,
                    .rewards = self->rewards,
                    .terminated = self->terminated,
                    .truncated = self->truncated};
    cartpole_plugin.reset(self->envs, &io);
    io.active = self->running;
    cartpole_plugin.step(self->envs, &io);
    for (size_t row = 0, count = self->host.num_envs; row < count; row++) {
        self->ended[row] = self->running[row] & (self->terminated[row] | self->truncated[row]);
        self->running[row] = self->ended[row] ^ 1;
    }
}

/* The block lasts as long as the process. */
bare_block *bare_create(uint32_t first_seed, uint32_t num_envs)
{
    static const int64_t no_actions[LARGEST_BLOCK];
    bare_block *self = num_envs <= LARGEST_BLOCK ? calloc(1, sizeof *self) : NULL;
    if (!self) {
        return NULL;
    }
    self->host = (vecenv_host){.size = sizeof self->host,
                               .num_envs = num_envs,
                               .option = no_option,
                               .add_observation = ignore_space,
                               .add_action = ignore_space};
    self->envs = cartpole_plugin.create(&self->host);
    if (!self->envs) {
        free(self);
        return NULL;
    }
    for (uint32_t row = 0; row < num_envs; row++) {
        self->seeds[row] = first_seed + row;
        self->ended[row] = 1;
    }
    advance(self, no_actions);
    for (uint32_t row = 0; row < num_envs; row++) {
        self->seeds[row] = -1;
    }
    return self;
}

void bare_run(bare_block *self, const int64_t *actions, uint32_t batches)
{
    for (size_t batch = 0; batch < batches; batch++) {
        advance(self, actions + batch * self->host.num_envs);
    }
}
