/* The plug-in ABI for native envs.
 *
 * A plug-in is a shared library that exports vecenv_plugin_entry. It links to nothing of vecenv,
 * and may still call the functions of value.h, which the worker provides.
 * A worker creates one block of envs and steps the whole block in one call. Autoreset is the
 * runtime's job; time limits are the plug-in's. See docs/guides/native-envs.md for an example.
 *
 * The structs below grow at their end without a new ABI version, and begin with their size.
 */
#ifndef VECENV_PLUGIN_H
#define VECENV_PLUGIN_H

#include <vecenv/value.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VECENV_PLUGIN_ABI 1

/* A Discrete space if `choices` is set (one int64 from 0 up), else a Box. */
typedef struct vecenv_space {
    size_t size;
    const char *name; /* NULL for a plain space; named spaces make up a Dict */
    int64_t choices;
    vecenv_dtype dtype;
    uint32_t ndim;
    uint32_t shape[VECENV_MAX_DIMS];
    const double *low;
    const double *high;
    size_t bound_count; /* 0: unbounded; 1: one bound for all; else one for each element */
} vecenv_space;

/* What the worker offers a block. It outlives the block. `env` counts from 0 within the block. */
typedef struct vecenv_host vecenv_host;
struct vecenv_host {
    size_t size;
    uint32_t num_envs;
    uint32_t first_env; /* the block's place in the pool */
    uint32_t restarts;  /* how many processes held this block before */

    /* In create: an option of the pool; one that create never asks for is an error.
     * In reset: an option of that reset. False if it was not given. */
    bool (*option)(vecenv_host *host, const char *name, vecenv_value *value);

    /* In create: declare the leaves, in the order of vecenv_io's columns. */
    void (*add_observation)(vecenv_host *host, const vecenv_space *space);
    void (*add_action)(vecenv_host *host, const vecenv_space *space);

    /* In reset and step: add a number, a string or an array to an env's info. */
    void (*info)(vecenv_host *host, uint32_t env, const char *key, const vecenv_value *value);

    /* Fail the request with this message, and then return as usual. The worker lives on. */
    void (*fail)(vecenv_host *host, uint32_t env, const char *message);

    /* Optional: name the env being worked on, for fault messages, and give it a fresh deadline. */
    void (*enter)(vecenv_host *host, uint32_t env);

    /* True while a replacement repeats what its predecessor did: skip logs and the like. */
    bool (*is_replaying)(vecenv_host *host);

    /* In create: never repeat this block's steps, since they act on the outside world. */
    void (*forbid_replay)(vecenv_host *host);

    /* In create: repeat them even though they talk to another process. */
    void (*allow_replay)(vecenv_host *host);
};

/* The items of a list, tuple or map that came from host->option or to set_attr, for vecenv_read. */
static inline vecenv_bytes vecenv_items(const vecenv_value *container)
{
    vecenv_bytes items = {(const uint8_t *)container->data, (size_t)container->integer};
    return items;
}

/* Borrowed for one call. Each array has a row for each env of the block. Touch active rows only,
 * and write each in full: the memory does not hold what was last written to it. */
typedef struct vecenv_io {
    size_t size;
    const uint8_t *active; /* 0 or 1 */
    void *const *observations;
    const int64_t *seeds;       /* reset: negative means "carry on", and is never an env's first */
    const void *const *actions; /* step, like the three below */
    double *rewards;
    uint8_t *terminated;
    uint8_t *truncated;
} vecenv_io;

typedef struct vecenv_plugin {
    size_t size;
    uint32_t abi; /* VECENV_PLUGIN_ABI */

    /* Returns the block, or NULL after host->fail. */
    void *(*create)(vecenv_host *host);
    void (*destroy)(void *block);
    void (*reset)(void *block, const vecenv_io *io);
    void (*step)(void *block, const vecenv_io *io);

    /* The rest may be NULL. */

    /* False if there is no such attribute. What `value` points to must last until the next call. */
    bool (*get_attr)(void *block, uint32_t env, const char *name, vecenv_value *value);
    bool (*set_attr)(void *block, uint32_t env, const char *name, const vecenv_value *value);

    /* One env's whole state, its generator included: the attribute "snapshot", and the checkpoint
     * for replay. save returns the size that it needs, and writes only if that fits. restore
     * refuses with false. The bytes may be unaligned. */
    size_t (*save)(void *block, uint32_t env, void *snapshot, size_t capacity);
    bool (*restore)(void *block, uint32_t env, const void *snapshot, size_t size);
} vecenv_plugin;

__attribute__((visibility("default"))) const vecenv_plugin *vecenv_plugin_entry(void);

#ifdef __cplusplus
}
#endif

#endif
