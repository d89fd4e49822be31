#include "runtime/learner/recovery/sticky_calls.h"

#include "runtime/protocol/digest.h"

void sticky_set_seed(sticky_calls *self, vecenv_bytes seed)
{
    if (!is_none(seed)) {
        self->seed_basis = 0;
        for (size_t i = 0; i < seed.size; i++) {
            self->seed_basis = mix(self->seed_basis, seed.data[i]);
        }
    }
}

int64_t sticky_fresh_seed(const sticky_calls *self, uint32_t env, uint32_t generation)
{
    return seed_from(mix(mix(self->seed_basis, env), generation));
}

/* Of an attribute's older values, a replay can need only the last before its checkpoint. */
bool sticky_add(sticky_calls *self, const sticky_call *added, uint64_t checkpoint)
{
    vecenv_buffer *calls = &self->calls;
    uint64_t needed = 0;
    sticky_call call;
    for (vecenv_bytes in = buffer_bytes(calls); sticky_call_take(&in, &call);) {
        if (call.number < checkpoint && strcmp(call.name, added->name) == 0) {
            needed = call.number + 1;
        }
    }
    size_t kept = 0;
    for (vecenv_bytes in = buffer_bytes(calls), from = in; sticky_call_take(&in, &call);
         from = in) {
        if (call.number + 1 == needed || strcmp(call.name, added->name) != 0) {
            memmove(calls->data + kept, from.data, from.size - in.size);
            kept += from.size - in.size;
        }
    }
    calls->size = kept;
    sticky_call_write(calls, added);
    if (calls->failed) {
        vecenv_buffer_free(calls);
        return false;
    }
    return true;
}

void sticky_write(const sticky_calls *self, uint64_t first, vecenv_buffer *out)
{
    size_t count = 0;
    sticky_call call;
    vecenv_bytes wanted = buffer_bytes(&self->calls);
    for (vecenv_bytes in = wanted; sticky_call_take(&in, &call);) {
        count += call.number >= first;
        wanted = call.number >= first ? wanted : in;
    }
    write_header(out, VECENV_LIST, count);
    buffer_append(out, wanted.data, wanted.size);
}
