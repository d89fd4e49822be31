#include "runtime/learner/state/parts.h"

#include <stdlib.h>

bool parts_take_descriptions(state_parts *self, const vecenv_bytes *descriptions)
{
    vecenv_value name;
    vecenv_value options;
    if (!find_typed(descriptions[0], "name", VECENV_STRING, &name)) {
        return true;
    }
    if (find_typed(descriptions[0], "options", VECENV_INTEGER, &options)) {
        self->options = (uint32_t)options.integer;
    }
    self->name_offsets = calloc(self->context->config.num_envs, sizeof *self->name_offsets);
    size_t offset = 0;
    for (uint32_t env = 0; self->name_offsets && env < self->context->config.num_envs; env++) {
        if (find_typed(descriptions[env], "name", VECENV_STRING, &name)) {
            offset = self->names.size;
            buffer_append(&self->names, name.data, name.size);
            buffer_append(&self->names, "", 1);
        }
        self->name_offsets[env] = offset;
    }
    return self->name_offsets && !self->names.failed;
}

void parts_free(state_parts *self)
{
    vecenv_buffer_free(&self->names);
    free(self->name_offsets);
}

const char *parts_name(const state_parts *self, uint32_t env)
{
    return (const char *)self->names.data + self->name_offsets[env];
}

vecenv_status parts_check(const state_parts *self, const uint32_t *env_ids, size_t count)
{
    pool_context *context = self->context;
    if (context->op == VECENV_OP_START || !self->slots || !slots_memory(self->slots).base) {
        return fail(context, VECENV_E_BUSY, "the pool has yet to start");
    }
    if (!self->name_offsets) {
        return fail(context, VECENV_E_INVALID,
                    "the server is too old to save or load envs; upgrade it");
    }
    for (size_t i = 0; env_ids && i < count; i++) {
        if (env_ids[i] >= context->config.num_envs) {
            return fail_no_such_env(context, env_ids[i]);
        }
    }
    return env_ids && count == 0 ? fail(context, VECENV_E_INVALID, "env_ids names no env")
                                 : VECENV_OK;
}
