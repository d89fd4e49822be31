/* A plug-in whose first process writes over all the shared memory that it can reach. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vecenv/plugin.h>

#include "envs/generator.h"

enum style { NOISE, ZEROS, ONES, SMALL_CHANGES, NOISE_THEN_EXIT, STYLE_COUNT };

typedef struct block {
    vecenv_host *host;
    generator random;
    int style;
    int steps;
} block;

static void *create(vecenv_host *host)
{
    vecenv_value seed = {0};
    host->option(host, "seed", &seed);
    host->add_observation(host, &(vecenv_space){.size = sizeof(vecenv_space), .choices = 2});
    host->add_action(host, &(vecenv_space){.size = sizeof(vecenv_space), .choices = 2});
    block *self = calloc(1, sizeof *self);
    self->host = host;
    self->random = generator_seeded((uint64_t)seed.real);
    self->style = (int)seed.real % STYLE_COUNT;
    return self;
}

static void scribble(block *self, uint64_t *word, const uint64_t *end)
{
    for (; word < end; word++) {
        uint64_t noise = generator_next(&self->random);
        if (self->style == SMALL_CHANGES) {
            /* Positions that are wrong but possible are the hardest to notice. */
            *word += noise % 3 ? 0 : noise % 61 - 30;
        } else {
            *word = self->style == ZEROS ? 0 : self->style == ONES ? UINT64_MAX : noise;
        }
    }
}

static void scribble_everywhere(block *self)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    while (fgets(line, sizeof line, maps)) {
        void *start;
        void *end;
        if (strstr(line, "/memfd:vecenv ") && sscanf(line, "%p-%p", &start, &end) == 2) {
            scribble(self, start, end);
        }
    }
    fclose(maps);
    if (self->style == NOISE_THEN_EXIT) {
        _exit(1);
    }
}

static void step(void *argument, const vecenv_io *io)
{
    block *self = argument;
    for (uint32_t env = 0; env < self->host->num_envs; env++) {
        io->terminated[env] = io->truncated[env] = 0;
        self->host->info(self->host, env, "n", &(vecenv_value){.type = VECENV_INTEGER});
    }
    if (self->host->restarts == 0 && self->host->first_env == 0 && ++self->steps == 3) {
        scribble_everywhere(self);
    }
}

static void reset(void *argument, const vecenv_io *io)
{
    (void)argument;
    (void)io;
}

const vecenv_plugin *vecenv_plugin_entry(void)
{
    static const vecenv_plugin plugin = {.size = sizeof plugin,
                                         .abi = VECENV_PLUGIN_ABI,
                                         .create = create,
                                         .destroy = free,
                                         .reset = reset,
                                         .step = step};
    return &plugin;
}
