#include "runtime/learner/recovery/sticky_calls.h"

#include <search.h>
#include <stdlib.h>

#include "runtime/protocol/digest.h"

typedef struct kept_call {
    TAILQ_ENTRY(kept_call) link;
    struct kept_call *older; /* of the same attribute */
    sticky_call call;        /* it points into `bytes` */
    uint8_t bytes[];
} kept_call;

void sticky_init(sticky_calls *self, uint64_t seed_basis)
{
    *self = (sticky_calls){.seed_basis = seed_basis};
    TAILQ_INIT(&self->calls);
}

static void free_attribute(void *latest)
{
    free(((kept_call *)latest)->older);
    free(latest);
}

void sticky_free(sticky_calls *self)
{
    tdestroy(self->by_name, free_attribute);
}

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

static int compare_names(const void *one, const void *other)
{
    return strcmp(((const kept_call *)one)->call.name, ((const kept_call *)other)->call.name);
}

static size_t size_of(const sticky_call *call)
{
    return sizeof(kept_call) + call->value.size + strlen(call->name) + 1;
}

static kept_call *copy_of(const sticky_call *call)
{
    kept_call *copy = malloc(size_of(call));
    if (copy) {
        *copy = (kept_call){.call = *call};
        copy->call.value.data = memcpy(copy->bytes, call->value.data, call->value.size);
        copy->call.name =
            memcpy(copy->bytes + call->value.size, call->name, strlen(call->name) + 1);
    }
    return copy;
}

static void drop(sticky_calls *self, kept_call *own)
{
    if (own) {
        TAILQ_REMOVE(&self->calls, own, link);
        self->size -= size_of(&own->call);
        free(own);
    }
}

bool sticky_add(sticky_calls *self, const sticky_call *added, uint64_t checkpoint)
{
    kept_call *own = copy_of(added);
    kept_call **place = own ? (kept_call **)tsearch(own, &self->by_name, compare_names) : NULL;
    if (!place) {
        free(own);
        return false;
    }
    kept_call *latest = *place;
    if (latest != own) {
        /* Of an attribute's older values, a replay can need only the last before its checkpoint. */
        bool is_needed = latest->call.number < checkpoint;
        own->older = is_needed ? latest : latest->older;
        drop(self, is_needed ? latest->older : latest);
        *place = own;
    }
    TAILQ_INSERT_TAIL(&self->calls, own, link);
    self->size += size_of(&own->call);
    return true;
}

void sticky_write(const sticky_calls *self, uint64_t first, vecenv_buffer *out)
{
    size_t count = 0;
    const kept_call *own;
    TAILQ_FOREACH (own, &self->calls, link) {
        count += own->call.number >= first;
    }
    write_header(out, VECENV_LIST, count);
    TAILQ_FOREACH (own, &self->calls, link) {
        if (own->call.number >= first) {
            sticky_call_write(out, &own->call);
        }
    }
}
