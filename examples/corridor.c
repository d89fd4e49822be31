/* A native env: walk left or right along a corridor, and earn 1 at its far end.
 *
 *     cc -shared -fPIC corridor.c $(pkg-config --cflags vecenv) -o corridor.so
 *     python -c 'import vecenv; print(vecenv.make_vec("corridor.so", 4, length=5).reset())'
 *
 * corridor_check.py tests it.
 */
#include <stdlib.h>
#include <string.h>
#include <vecenv/plugin.h>

enum { LEFT, RIGHT, TIME_LIMIT = 100 };

typedef struct walker {
    int64_t position;
    int64_t steps;
} walker;

typedef struct block {
    vecenv_host *host;
    int64_t length;
    walker walkers[];
} block;

static void *create(vecenv_host *host)
{
    vecenv_value length = {.type = VECENV_INTEGER, .integer = 10};
    host->option(host, "length", &length);
    if (length.type != VECENV_INTEGER || length.integer < 1) {
        host->fail(host, 0, "length must be a positive integer");
        return NULL;
    }
    host->add_observation(
        host, &(vecenv_space){.size = sizeof(vecenv_space), .choices = length.integer + 1});
    host->add_action(host, &(vecenv_space){.size = sizeof(vecenv_space), .choices = 2});
    block *self = calloc(1, sizeof *self + host->num_envs * sizeof(walker));
    if (self) {
        self->host = host;
        self->length = length.integer;
    }
    return self;
}

static void reset(void *argument, const vecenv_io *io)
{
    block *self = argument;
    int64_t *observations = io->observations[0];
    for (uint32_t env = 0; env < self->host->num_envs; env++) {
        if (io->active[env]) {
            self->walkers[env] = (walker){0};
            observations[env] = 0;
        }
    }
}

static void step(void *argument, const vecenv_io *io)
{
    block *self = argument;
    const int64_t *actions = io->actions[0];
    int64_t *observations = io->observations[0];
    for (uint32_t env = 0; env < self->host->num_envs; env++) {
        walker *own = &self->walkers[env];
        if (!io->active[env]) {
            continue;
        }
        if (actions[env] != LEFT && actions[env] != RIGHT) {
            self->host->fail(self->host, env, "an action must be 0 or 1");
        }
        if (actions[env] == RIGHT && own->position < self->length) {
            own->position++;
        } else if (actions[env] == LEFT && own->position > 0) {
            own->position--;
        }
        observations[env] = own->position;
        io->terminated[env] = own->position == self->length;
        io->truncated[env] = ++own->steps >= TIME_LIMIT;
        io->rewards[env] = io->terminated[env];
        self->host->info(self->host, env, "steps",
                         &(vecenv_value){.type = VECENV_INTEGER, .integer = own->steps});
    }
}

static size_t save(void *argument, uint32_t env, void *snapshot, size_t capacity)
{
    const block *self = argument;
    if (capacity >= sizeof(walker)) {
        memcpy(snapshot, &self->walkers[env], sizeof(walker));
    }
    return sizeof(walker);
}

static bool restore(void *argument, uint32_t env, const void *snapshot, size_t size)
{
    block *self = argument;
    if (size != sizeof(walker)) {
        return false;
    }
    memcpy(&self->walkers[env], snapshot, size);
    return true;
}

const vecenv_plugin *vecenv_plugin_entry(void)
{
    static const vecenv_plugin plugin = {.size = sizeof plugin,
                                         .abi = VECENV_PLUGIN_ABI,
                                         .create = create,
                                         .destroy = free,
                                         .reset = reset,
                                         .step = step,
                                         .save = save,
                                         .restore = restore};
    return &plugin;
}
