/* Drives a plug-in from the worker loop. */
#include "runtime/native/native.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "envs/builtin.h"
#include "runtime/protocol/messages.h"

#define BUILTIN_PREFIX "native/"
#define SNAPSHOT_ATTRIBUTE "snapshot"

static const vecenv_plugin *find_builtin(native *self)
{
    vecenv_buffer names = {0};
    for (const builtin_env *env = builtin_envs; env->name; env++) {
        if (strcmp(env->name, self->name) == 0) {
            vecenv_buffer_free(&names);
            vecenv_worker_allow_replay(self->worker, 0);
            vecenv_worker_mark_builtin(self->worker, 0);
            if (env->is_known) {
                vecenv_worker_mark_known(self->worker, 0);
            }
            return env->plugin;
        }
        buffer_append(&names, " ", 1);
        buffer_append(&names, env->name, strlen(env->name));
    }
    native_fail(self, 0, "ValueError", "there is no %s; the built-in envs are:%.*s", self->name,
                (int)names.size, names.data ? (const char *)names.data : "");
    vecenv_buffer_free(&names);
    return NULL;
}

static const vecenv_plugin *load_plugin(native *self)
{
    /* dlopen would search the system's folders for a bare file name. */
    char *path = realpath(self->name, NULL);
    void *library = dlopen(path ? path : self->name, RTLD_NOW | RTLD_LOCAL);
    free(path);
    void *symbol = library ? dlsym(library, "vecenv_plugin_entry") : NULL;
    if (!symbol) {
        native_fail(self, 0, "ImportError", "cannot load the plug-in: %s", dlerror());
        return NULL;
    }
    const vecenv_plugin *(*entry)(void);
    memcpy(&entry, &symbol, sizeof entry);
    const vecenv_plugin *plugin = entry();
    if (plugin && plugin->abi != VECENV_PLUGIN_ABI) {
        native_fail(self, 0, "ImportError",
                    "%s was built for plug-in ABI %u, but this vecenv has ABI %d; rebuild it",
                    self->name, plugin->abi, VECENV_PLUGIN_ABI);
    } else if (!plugin || plugin->size < sizeof *plugin || !plugin->create || !plugin->destroy ||
               !plugin->reset || !plugin->step) {
        native_fail(self, 0, "ImportError",
                    "%s must give a vecenv_plugin with its size, create, destroy, reset and step",
                    self->name);
    }
    return self->failed ? NULL : plugin;
}

static void *allocate(native *self, size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory) {
        native_fail(self, 0, "MemoryError", "no memory for %u envs", self->host.num_envs);
    }
    return memory;
}

static void open_block(void *argument, uint32_t entropy)
{
    native *self = argument;
    (void)entropy;
    uint32_t count = self->host.num_envs;
    bool is_builtin = strncmp(self->name, BUILTIN_PREFIX, strlen(BUILTIN_PREFIX)) == 0 &&
                      !strstr(self->name, ".so");
    self->plugin = is_builtin ? find_builtin(self) : load_plugin(self);
    self->infos = allocate(self, count, sizeof *self->infos);
    self->started = allocate(self, count, sizeof *self->started);
    self->only_active = allocate(self, count, sizeof *self->only_active);
    self->seeds = allocate(self, count, sizeof *self->seeds);
    self->unstarted = count;
    if (self->failed) {
        return;
    }
    self->block = self->plugin->create(&self->host);
    if (!self->block && !self->failed) {
        native_fail(self, 0, "RuntimeError", "%s could not create its envs", self->name);
    }
    if (!self->failed) {
        native_check_options(self);
    }
    if (!self->failed) {
        native_describe(self);
    }
    self->actions = allocate(self, self->action.leaf_count, sizeof *self->actions);
    for (size_t i = 0; self->actions && i < self->action.leaf_count; i++) {
        self->actions[i] = allocate(self, count * self->action.leaves[i].row_size, 1);
    }
}

static void configure(void *argument, vecenv_bytes description, const vecenv_leaf *leaves,
                      size_t leaf_count)
{
    native *self = argument;
    space action = {0};
    if (space_parse(&action, description, "action_space") != VECENV_OK ||
        !space_same_leaves(&self->action, action.leaves, action.leaf_count) ||
        !space_same_leaves(&self->observation, leaves, leaf_count)) {
        native_fail(self, 0, "RuntimeError", "its spaces could not be matched with env 0's");
    }
    space_free(&action);
}

static vecenv_io io_for(const native *self, const vecenv_work *work)
{
    return (vecenv_io){.size = sizeof(vecenv_io),
                       .active = work->active,
                       .observations = work->observations,
                       .seeds = self->seeds,
                       .actions = (const void *const *)self->actions,
                       .rewards = work->rewards,
                       .terminated = work->terminated,
                       .truncated = work->truncated};
}

static void flush_infos(native *self)
{
    for (uint32_t env = 0; self->has_infos && env < self->host.num_envs; env++) {
        native_flush_info(self, env, VECENV_PART_INFO);
    }
    self->has_infos = false;
}

static int64_t seed_for(native *self, uint32_t env, vecenv_bytes encoded)
{
    vecenv_value seed;
    if (encoded.size == 0 || !vecenv_read(&encoded, &seed) || seed.type == VECENV_NONE) {
        return VECENV_NO_SEED;
    }
    if (seed.type != VECENV_INTEGER || seed.integer < 0) {
        native_fail(self, env, "ValueError", "a seed must be an integer from 0 to 2^63 - 1");
        return VECENV_NO_SEED;
    }
    return seed.integer;
}

static void mark_started(native *self, uint32_t env)
{
    self->unstarted -= !self->started[env];
    self->started[env] = 1;
}

static void check_reset_options(native *self, uint32_t env, vecenv_bytes options)
{
    vecenv_value header;
    if (vecenv_read(&options, &header) && header.type != VECENV_NONE && header.type != VECENV_MAP) {
        native_fail(self, env, "TypeError",
                    "a native env's options must be a dict of plain values");
    }
}

/* A plug-in sees one set of options in a call. */
static void reset_one_by_one(native *self, const vecenv_work *work)
{
    vecenv_io io = io_for(self, work);
    io.active = self->only_active;
    for (size_t i = 0; i < work->reset_count && !self->failed; i++) {
        uint32_t env = work->resets[i];
        self->options = work->options[env];
        self->only_active[env] = 1;
        self->plugin->reset(self->block, &io);
        self->only_active[env] = 0;
    }
}

static void reset(void *argument, const vecenv_work *work)
{
    native *self = argument;
    self->failed = false;
    vecenv_bytes shared = work->options ? work->options[work->resets[0]] : (vecenv_bytes){0};
    bool is_shared = true;
    for (size_t i = 0; i < work->reset_count; i++) {
        uint32_t env = work->resets[i];
        self->seeds[env] = seed_for(self, env, work->arguments[env]);
        if (work->options) {
            check_reset_options(self, env, work->options[env]);
            is_shared &= work->options[env].data == shared.data;
        }
    }
    if (self->failed) {
        return;
    }
    if (is_shared) {
        vecenv_io io = io_for(self, work);
        self->options = shared;
        self->plugin->reset(self->block, &io);
    } else {
        reset_one_by_one(self, work);
    }
    self->options = (vecenv_bytes){0};
    flush_infos(self);
    for (size_t i = 0; self->unstarted > 0 && !self->failed && i < work->reset_count; i++) {
        mark_started(self, work->resets[i]);
    }
}

static void report_finished(native *self, const vecenv_work *work)
{
    for (uint32_t env = 0; env < self->host.num_envs; env++) {
        if ((work->terminated[env] || work->truncated[env]) && work->active[env]) {
            space_write_row(&self->observation, work->observations, env, (vecenv_bytes){0},
                            vecenv_worker_begin(self->worker, env, VECENV_PART_FINAL_OBSERVATION));
            vecenv_worker_end(self->worker);
            native_flush_info(self, env, VECENV_PART_FINAL_INFO);
        }
    }
}

static void step(void *argument, const vecenv_work *work)
{
    native *self = argument;
    for (uint32_t env = 0; self->unstarted > 0 && env < self->host.num_envs; env++) {
        if (work->active[env] && !self->started[env]) {
            native_fail(self, env, "ResetNeeded", "an env must be reset before it steps");
            return;
        }
    }
    for (size_t i = 0; i < self->action.leaf_count; i++) {
        size_t size = self->host.num_envs * self->action.leaves[i].row_size;
        if (i >= work->action_count || work->actions[i].size != size) {
            native_fail(self, 0, "ValueError", "action column %zu has the wrong size", i);
            return;
        }
        memcpy(self->actions[i], work->actions[i].data, size);
    }
    vecenv_io io = io_for(self, work);
    self->plugin->step(self->block, &io);
    if (work->keep_final) {
        report_finished(self, work);
    }
    flush_infos(self);
}

static void answer(native *self, uint32_t env, const vecenv_value *value)
{
    vecenv_write(vecenv_worker_begin(self->worker, env, VECENV_PART_VALUE), value);
    vecenv_worker_end(self->worker);
}

static vecenv_bytes take_snapshot(native *self, uint32_t env)
{
    vecenv_buffer *out = &self->snapshot;
    size_t size = self->plugin->save(self->block, env, out->data, out->capacity);
    if (size > out->capacity) {
        if (!buffer_grow(out, size)) {
            _exit(EXIT_NO_RESOURCES);
        }
        self->plugin->save(self->block, env, out->data, out->capacity);
    }
    return (vecenv_bytes){out->data, size};
}

static vecenv_saved save(void *argument, uint32_t env, vecenv_saving when, vecenv_buffer *out)
{
    native *self = argument;
    (void)when;
    if (!self->plugin->save || !self->plugin->restore) {
        return VECENV_SAVED_NOTHING;
    }
    if (self->started[env]) {
        write_binary(out, take_snapshot(self, env));
    } else {
        write_none(out);
    }
    return VECENV_SAVED_ALL;
}

static bool load_snapshot(native *self, uint32_t env, vecenv_bytes encoded)
{
    vecenv_value value;
    bool is_loaded = self->plugin->restore && read_typed(&encoded, VECENV_BINARY, &value) &&
                     self->plugin->restore(self->block, env, value.data, value.size);
    if (!is_loaded) {
        native_fail(self, env, "ValueError", "that is not a snapshot of %s", self->name);
    }
    return is_loaded;
}

static bool restore(void *argument, uint32_t env, vecenv_bytes state, vecenv_restoring how)
{
    native *self = argument;
    if (is_none(state)) {
        self->unstarted += self->started[env];
        self->started[env] = 0;
        return true;
    }
    bool is_loaded = how != VECENV_RESTORE_WRAPPERS && load_snapshot(self, env, state);
    if (is_loaded) {
        mark_started(self, env);
    }
    return is_loaded;
}

static void set_replaying(void *argument, bool is_replaying)
{
    ((native *)argument)->is_replaying = is_replaying;
}

static void resume(void *argument, uint32_t restarts)
{
    ((native *)argument)->host.restarts = restarts;
}

static void call(void *argument, uint32_t env, const char *name, vecenv_bytes arguments)
{
    native *self = argument;
    vecenv_value value = {0};
    (void)arguments;
    if (self->plugin->save && strcmp(name, SNAPSHOT_ATTRIBUTE) == 0) {
        vecenv_bytes bytes = take_snapshot(self, env);
        answer(self, env,
               &(vecenv_value){.type = VECENV_BINARY, .data = bytes.data, .size = bytes.size});
    } else if (self->plugin->get_attr && self->plugin->get_attr(self->block, env, name, &value)) {
        answer(self, env, &value);
    } else {
        native_fail(self, env, "AttributeError", "%s has no attribute '%s'", self->name, name);
    }
}

static void set_attr(void *argument, uint32_t env, const char *name, vecenv_bytes encoded)
{
    native *self = argument;
    const vecenv_plugin *plugin = self->plugin;
    vecenv_value value = {0};
    native_read(encoded, &value);
    if (plugin->restore && strcmp(name, SNAPSHOT_ATTRIBUTE) == 0) {
        load_snapshot(self, env, encoded);
    } else if (!plugin->set_attr || !plugin->set_attr(self->block, env, name, &value)) {
        native_fail(self, env, "AttributeError", "%s has no attribute '%s' to set", self->name,
                    name);
    }
}

static void close_block(void *argument)
{
    native *self = argument;
    if (self->block) {
        self->plugin->destroy(self->block);
    }
}

static vecenv_driver driver_for(vecenv_worker *worker, const vecenv_worker_spec *spec,
                                const char *name, vecenv_bytes options)
{
    /* Like the worker, it lasts as long as the process. */
    static native self;
    self = (native){.host = native_host(spec), .worker = worker, .name = name, .options = options};
    return (vecenv_driver){.self = &self,
                           .is_block = true,
                           .open = open_block,
                           .configure = configure,
                           .reset = reset,
                           .step = step,
                           .call = call,
                           .set_attr = set_attr,
                           .close = close_block,
                           .save = save,
                           .restore = restore,
                           .set_replaying = set_replaying,
                           .resume = resume};
}

int native_run(vecenv_worker *worker, const vecenv_worker_spec *spec, const char *name,
               vecenv_bytes options)
{
    vecenv_driver driver = driver_for(worker, spec, name, options);
    return vecenv_worker_run(worker, &driver);
}

bool native_reproduce(vecenv_record *saved)
{
    vecenv_worker *worker = vecenv_worker_alone(&saved->spec);
    vecenv_driver driver = driver_for(worker, &saved->spec, saved->env, saved->recipe);
    return vecenv_worker_reproduce(worker, &driver, saved);
}
