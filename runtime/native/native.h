/* A block of native envs. driver.c calls the plug-in, and host.c is what the plug-in calls. */
#ifndef RUNTIME_NATIVE_NATIVE_H
#define RUNTIME_NATIVE_NATIVE_H

#include <vecenv/plugin.h>

#include "runtime/protocol/space.h"
#include "runtime/worker/embed.h"

/* Encoded entries that will become a map once they are counted. */
typedef struct entries {
    vecenv_buffer bytes;
    size_t count;
} entries;

typedef struct declared_spaces {
    entries named;
    vecenv_buffer plain;
} declared_spaces;

typedef struct native {
    vecenv_host host; /* first, so that a pointer to it can be cast to a native */
    vecenv_worker *worker;
    const char *name;
    const vecenv_plugin *plugin;
    void *block;
    bool failed;
    bool is_replaying;

    vecenv_bytes options;
    vecenv_buffer options_asked; /* names, while the block is being created */
    declared_spaces declared_observation;
    declared_spaces declared_action;
    space observation;
    space action;

    entries *infos;
    bool has_infos;
    uint8_t *started;
    uint32_t unstarted;
    vecenv_buffer snapshot;
    int64_t *seeds;
    uint8_t *only_active; /* zeros, but for the env that is being reset by itself */
    void **actions;       /* aligned copies of the columns */
} native;

/* `type` is the name of the exception that Python raises for it. */
__attribute__((format(printf, 4, 5))) void native_fail(native *self, uint32_t env, const char *type,
                                                       const char *format, ...);

/* Reads a value for the plug-in, such that vecenv_items works on it. */
bool native_read(vecenv_bytes encoded, vecenv_value *value);

vecenv_host native_host(const vecenv_worker_spec *spec);

/* After the plug-in's create: fail env 0 if an option was unknown, or a space is missing. */
void native_check_options(native *self);
void native_describe(native *self);

/* Reports an env's info, if it has one, as the given part. */
void native_flush_info(native *self, uint32_t env, vecenv_part part);

/* In a new worker, before it has a thread: takes its own environment variables. */
void native_adopt_variables(uint32_t worker);

/* Runs a worker for a built-in env or a plug-in, and returns the exit code for the process. */
int native_run(vecenv_worker *worker, const vecenv_worker_spec *spec, const char *name,
               vecenv_bytes options);
bool native_reproduce(vecenv_record *saved);

#endif
