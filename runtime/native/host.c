/* The services that a plug-in gets from its worker. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "ipc/buffer.h"
#include "runtime/native/native.h"
#include "runtime/protocol/digest.h"

static bool is_container(const vecenv_value *value)
{
    return value->type >= VECENV_LIST && value->type <= VECENV_MAP;
}

void native_fail(native *self, uint32_t env, const char *type, const char *format, ...)
{
    char message[768];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    self->failed = true;
    vecenv_buffer *out =
        vecenv_worker_begin(self->worker, env < self->host.num_envs ? env : 0, VECENV_PART_ERROR);
    write_header(out, VECENV_MAP, 2);
    write_string(out, "type");
    write_string(out, type);
    write_string(out, "message");
    write_string(out, message);
    vecenv_worker_end(self->worker);
}

static void fail(vecenv_host *host, uint32_t env, const char *message)
{
    native_fail((native *)host, env, "ValueError", "%s", message);
}

static void enter(vecenv_host *host, uint32_t env)
{
    vecenv_worker_enter(((native *)host)->worker, env);
}

static bool is_replaying(vecenv_host *host)
{
    return ((native *)host)->is_replaying;
}

static void forbid_replay(vecenv_host *host)
{
    vecenv_worker_forbid_replay(((native *)host)->worker, 0);
}

static void allow_replay(vecenv_host *host)
{
    vecenv_worker_allow_replay(((native *)host)->worker, 0);
}

bool native_read(vecenv_bytes encoded, vecenv_value *value)
{
    bool is_read = vecenv_read(&encoded, value);
    if (is_read && is_container(value)) {
        value->data = encoded.data;
        value->integer = (int64_t)encoded.size;
    }
    return is_read;
}

static bool option(vecenv_host *host, const char *name, vecenv_value *value)
{
    native *self = (native *)host;
    vecenv_bytes found;
    if (!self->block) {
        write_name(&self->options_asked, name);
    }
    return vecenv_find(self->options, name, &found) && native_read(found, value);
}

void native_check_options(native *self)
{
    vecenv_bytes in = self->options;
    vecenv_value key;
    vecenv_bytes value;
    vecenv_read(&in, &key);
    while (read_typed(&in, VECENV_STRING, &key) && vecenv_take(&in, &value)) {
        char known[512] = "";
        bool is_known = self->options_asked.failed;
        vecenv_bytes asked = buffer_bytes(&self->options_asked);
        for (const char *name; (name = read_name(&asked));) {
            is_known |= string_equals(&key, name);
            size_t used = strlen(known);
            snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", name);
        }
        if (!is_known) {
            native_fail(self, 0, "TypeError", "%s has no option '%.*s'; it has: %s", self->name,
                        (int)key.size, (const char *)key.data, *known ? known : "none");
            return;
        }
    }
}

static void write_bound(vecenv_buffer *out, const char *key, const vecenv_space *leaf,
                        const double *bounds, double unbounded)
{
    vecenv_value value = {.type = VECENV_REAL, .real = leaf->bound_count ? *bounds : unbounded};
    if (leaf->bound_count > 1) {
        value = (vecenv_value){
            .type = VECENV_ARRAY, .dtype = VECENV_FLOAT64, .data = bounds, .ndim = leaf->ndim};
        memcpy(value.shape, leaf->shape, sizeof value.shape);
    }
    write_string(out, key);
    vecenv_write(out, &value);
}

static void write_space(vecenv_buffer *out, const vecenv_space *leaf)
{
    bool is_discrete = leaf->choices > 0;
    uint32_t ndim = is_discrete ? 0 : leaf->ndim;
    write_header(out, VECENV_MAP, 5);
    write_string(out, "type");
    write_string(out, is_discrete ? "Discrete" : "Box");
    write_string(out, "dtype");
    write_integer(out, is_discrete ? VECENV_INT64 : leaf->dtype);
    write_string(out, "shape");
    write_header(out, VECENV_LIST, ndim);
    for (uint32_t axis = 0; axis < ndim; axis++) {
        write_integer(out, leaf->shape[axis]);
    }
    if (is_discrete) {
        write_string(out, "n");
        write_integer(out, leaf->choices);
        write_string(out, "start");
        write_integer(out, 0);
    } else {
        write_bound(out, "low", leaf, leaf->low, -INFINITY);
        write_bound(out, "high", leaf, leaf->high, INFINITY);
    }
}

static const char *space_problem(const declared_spaces *all, const vecenv_space *leaf)
{
    if (leaf->size < sizeof *leaf) {
        return "its size is not sizeof(vecenv_space)";
    }
    if (all->plain.size > 0 || (!leaf->name && all->named.count > 0)) {
        return "where there are several, each needs a name";
    }
    if (leaf->ndim >= VECENV_MAX_DIMS || vecenv_dtype_size(leaf->dtype) == 0) {
        return "it has too many axes, or an unknown dtype";
    }
    size_t elements = 1;
    for (uint32_t axis = 0; axis < leaf->ndim; axis++) {
        elements *= leaf->shape[axis];
    }
    if (leaf->bound_count > 0 &&
        (!leaf->low || !leaf->high || (leaf->bound_count != 1 && leaf->bound_count != elements))) {
        return "it needs 0 bounds, 1, or one for each element, both low and high";
    }
    return NULL;
}

static void declare(native *self, declared_spaces *all, const vecenv_space *leaf)
{
    const char *problem = space_problem(all, leaf);
    if (problem) {
        native_fail(self, 0, "ValueError", "%s declared a bad space: %s", self->name, problem);
    } else if (leaf->name) {
        write_string(&all->named.bytes, leaf->name);
        write_space(&all->named.bytes, leaf);
        all->named.count++;
    } else {
        write_space(&all->plain, leaf);
    }
}

static void add_observation(vecenv_host *host, const vecenv_space *leaf)
{
    native *self = (native *)host;
    declare(self, &self->declared_observation, leaf);
}

static void add_action(vecenv_host *host, const vecenv_space *leaf)
{
    native *self = (native *)host;
    declare(self, &self->declared_action, leaf);
}

static void write_entries(vecenv_buffer *out, const entries *map)
{
    write_header(out, VECENV_MAP, map->count);
    buffer_append(out, map->bytes.data, map->bytes.size);
    out->failed |= map->bytes.failed;
}

static void write_declared(vecenv_buffer *out, const char *key, const declared_spaces *all)
{
    write_string(out, key);
    out->failed |= all->plain.failed;
    if (all->named.count == 0) {
        write_encoded(out, buffer_bytes(&all->plain));
        return;
    }
    write_header(out, VECENV_MAP, 2);
    write_string(out, "type");
    write_string(out, "Dict");
    write_string(out, "spaces");
    write_entries(out, &all->named);
}

/* It does not depend on their order. */
static uint32_t digest_of_options(vecenv_bytes in)
{
    uint32_t sum = 0;
    vecenv_read(&in, &(vecenv_value){0});
    for (vecenv_bytes key, value; vecenv_take(&in, &key) && vecenv_take(&in, &value);) {
        sum += digest_bytes(digest_bytes(0, key.data, key.size), value.data, value.size);
    }
    return sum;
}

void native_describe(native *self)
{
    vecenv_buffer *out = vecenv_worker_begin(self->worker, 0, VECENV_PART_VALUE);
    size_t start = out->size;
    write_header(out, VECENV_MAP, 4);
    write_string(out, "name");
    write_string(out, basename(self->name));
    write_string(out, "options");
    write_integer(out, digest_of_options(self->options));
    write_declared(out, "observation_space", &self->declared_observation);
    write_declared(out, "action_space", &self->declared_action);
    vecenv_worker_end(self->worker);
    vecenv_bytes description = {out->data + start, out->size - start};
    vecenv_status status = space_parse(&self->observation, description, "observation_space");
    if (status == VECENV_OK) {
        status = space_parse(&self->action, description, "action_space");
    }
    if (status == VECENV_E_NO_MEMORY) {
        native_fail(self, 0, "MemoryError", "no memory for the spaces of %s", self->name);
    } else if (status != VECENV_OK) {
        native_fail(self, 0, "ValueError", "%s must declare an observation and an action",
                    self->name);
    }
}

static void info(vecenv_host *host, uint32_t env, const char *key, const vecenv_value *value)
{
    native *self = (native *)host;
    if (env >= host->num_envs || is_container(value)) {
        native_fail(self, env, "ValueError", "info '%s' is a container, or is for no env", key);
        return;
    }
    write_string(&self->infos[env].bytes, key);
    vecenv_write(&self->infos[env].bytes, value);
    self->infos[env].count++;
    self->has_infos = true;
}

void native_flush_info(native *self, uint32_t env, vecenv_part part)
{
    entries *own = &self->infos[env];
    if (own->count > 0 || part == VECENV_PART_FINAL_INFO) {
        write_entries(vecenv_worker_begin(self->worker, env, part), own);
        vecenv_worker_end(self->worker);
        buffer_clear(&own->bytes);
        own->count = 0;
    }
}

vecenv_host native_host(const vecenv_worker_spec *spec)
{
    return (vecenv_host){.size = sizeof(vecenv_host),
                         .num_envs = spec->env_count,
                         .first_env = spec->first_env,
                         .restarts = spec->restarts,
                         .option = option,
                         .add_observation = add_observation,
                         .add_action = add_action,
                         .info = info,
                         .fail = fail,
                         .enter = enter,
                         .is_replaying = is_replaying,
                         .forbid_replay = forbid_replay,
                         .allow_replay = allow_replay};
}
