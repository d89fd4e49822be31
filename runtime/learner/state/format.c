#include "runtime/learner/state/format.h"

#include "ipc/container.h"
#include "runtime/protocol/envelope.h"

enum { SAVED_ENV_FIELDS = 7 + ROW_PARTS };

static const stored_format state_format = {"vecenv pool's state\n", "state", STATE_VERSION};

size_t format_begin(vecenv_buffer *out, const saved_pool *pool)
{
    static const char *const spaces[] = {"observation_space", "action_space"};
    size_t mark = envelope_begin(out);
    container body = map_begin(out);
    map_string(body, "written_by", VECENV_VERSION);
    for (size_t i = 0; i < 2; i++) {
        vecenv_bytes own = {0};
        vecenv_find(pool->description, spaces[i], &own);
        write_encoded(map_add(body, spaces[i]), own);
    }
    map_integer(body, "autoreset", pool->autoreset);
    map_integer(body, "options", pool->options);
    map_span(body, "extra", VECENV_BINARY, pool->extra);
    write_header(map_add(body, "envs"), VECENV_LIST, pool->env_count);
    return mark;
}

void format_add_env(vecenv_buffer *out, const saved_env *env)
{
    write_header(out, VECENV_LIST, SAVED_ENV_FIELDS);
    write_name(out, env->name);
    write_integer(out, env->episode);
    write_boolean(out, env->lacks_call);
    write_boolean(out, env->is_lost);
    write_integer(out, env->rank);
    write_binary(out, env->row);
    for (size_t part = 0; part < ROW_PARTS; part++) {
        write_encoded(out, env->parts[part]);
    }
    write_encoded(out, env->state);
}

void format_end(vecenv_buffer *out, size_t mark)
{
    envelope_end(out, mark, &state_format);
}

bool format_open(vecenv_bytes in, saved_pool *pool, text *problem)
{
    vecenv_value autoreset;
    vecenv_value options;
    vecenv_value extra;
    vecenv_value envs;
    if (!envelope_open(&in, &state_format, problem)) {
        return false;
    }
    if (!find_typed(in, "autoreset", VECENV_INTEGER, &autoreset) ||
        (uint64_t)autoreset.integer > VECENV_AUTORESET_DISABLED ||
        !find_typed(in, "options", VECENV_INTEGER, &options) ||
        !find_typed(in, "extra", VECENV_BINARY, &extra) || !vecenv_find(in, "envs", &pool->envs) ||
        !read_typed(&pool->envs, VECENV_LIST, &envs)) {
        say(problem, "is damaged: a part of it is missing");
        return false;
    }
    pool->description = in;
    pool->autoreset = (vecenv_autoreset)autoreset.integer;
    pool->options = (uint32_t)options.integer;
    pool->extra = (vecenv_bytes){extra.data, extra.size};
    pool->env_count = envs.size;
    return true;
}

bool format_take_env(vecenv_bytes *envs, saved_env *env)
{
    static const vecenv_type types[] = {VECENV_INTEGER, VECENV_BOOLEAN, VECENV_BOOLEAN,
                                        VECENV_INTEGER, VECENV_BINARY};
    vecenv_value fields[sizeof types / sizeof types[0]];
    bool is_whole = read_typed(envs, VECENV_LIST, fields) && fields->size == SAVED_ENV_FIELDS;
    const char *name = is_whole ? read_name(envs) : NULL;
    for (size_t i = 0; i < sizeof types / sizeof types[0]; i++) {
        if (!name || !read_typed(envs, types[i], &fields[i])) {
            return false;
        }
    }
    *env = (saved_env){.name = name,
                       .episode = (episode_state)fields[0].integer,
                       .lacks_call = fields[1].integer,
                       .is_lost = fields[2].integer,
                       .rank = fields[3].integer,
                       .row = {fields[4].data, fields[4].size}};
    for (size_t part = 0; is_whole && part < ROW_PARTS; part++) {
        is_whole = vecenv_take(envs, &env->parts[part]);
        env->parts[part].size *= !is_none(env->parts[part]);
    }
    return is_whole && (uint64_t)fields[0].integer <= ENV_UNSEEN && vecenv_take(envs, &env->state);
}
