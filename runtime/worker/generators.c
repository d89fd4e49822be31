#include "runtime/worker/generators.h"

#include <stdlib.h>

#include "ipc/buffer.h"
#include "runtime/protocol/digest.h"

enum { PROBE_SIZE = 16 };

bool generators_add(generators *self, vecenv_generator generator)
{
    uint8_t *known = self->count < MAX_GENERATORS ? malloc(generator.size + 1) : NULL;
    if (!known) {
        return false;
    }
    generator.size = generator.size < PROBE_SIZE ? 0 : generator.size;
    if (generator.size > 0) {
        memcpy(known, generator.state, generator.size);
    }
    self->known[self->count] = known;
    self->live[self->count++] = generator;
    return true;
}

static bool has_moved(vecenv_generator live, const uint8_t *known)
{
    size_t tail = live.size - PROBE_SIZE;
    return live.size > 0 && (memcmp(live.state, known, PROBE_SIZE) != 0 ||
                             memcmp(live.state + tail, known + tail, PROBE_SIZE) != 0);
}

/* Most draws move only a position, which is at one end of the state. */
static vecenv_bytes changed_part(vecenv_generator live, const uint8_t *known)
{
    size_t rest = live.size - PROBE_SIZE;
    if (memcmp(live.state, known, rest) == 0) {
        return (vecenv_bytes){live.state + rest, PROBE_SIZE};
    }
    bool is_only_head = memcmp(live.state + PROBE_SIZE, known + PROBE_SIZE, rest) == 0;
    return (vecenv_bytes){live.state, is_only_head ? PROBE_SIZE : live.size};
}

void generators_record_draws(generators *self, uint64_t turn, vecenv_buffer *draws)
{
    for (size_t i = 0; i < self->count; i++) {
        if (has_moved(self->live[i], self->known[i])) {
            vecenv_bytes part = changed_part(self->live[i], self->known[i]);
            ptrdiff_t offset = part.data - self->live[i].state;
            write_integer(draws, (int64_t)turn);
            write_integer(draws, (int64_t)i);
            write_integer(draws, offset);
            write_binary(draws, part);
            memcpy(self->known[i] + offset, part.data, part.size);
        }
    }
}

static void overwrite(generators *self, uint64_t index, uint64_t offset, const vecenv_value *bytes)
{
    if (index < self->count && offset <= self->live[index].size &&
        bytes->size <= self->live[index].size - offset) {
        memcpy(self->known[index] + offset, bytes->data, bytes->size);
    }
}

void generators_repeat_draws(generators *self, uint64_t turn, vecenv_bytes *draws)
{
    vecenv_value when;
    vecenv_value index;
    vecenv_value offset;
    vecenv_value bytes;
    for (vecenv_bytes in = *draws;
         read_typed(&in, VECENV_INTEGER, &when) && (uint64_t)when.integer <= turn &&
         read_typed(&in, VECENV_INTEGER, &index) && read_typed(&in, VECENV_INTEGER, &offset) &&
         read_typed(&in, VECENV_BINARY, &bytes);
         *draws = in) {
        overwrite(self, (uint64_t)index.integer, (uint64_t)offset.integer, &bytes);
    }
}

void generators_write(const generators *self, vecenv_buffer *out)
{
    write_header(out, VECENV_LIST, self->count);
    for (size_t i = 0; i < self->count; i++) {
        write_binary(out, (vecenv_bytes){self->live[i].state, self->live[i].size});
    }
}

void generators_read(generators *self, vecenv_bytes states)
{
    vecenv_value value;
    vecenv_read(&states, &value);
    for (size_t i = 0; i < self->count && read_typed(&states, VECENV_BINARY, &value); i++) {
        if (value.size == self->live[i].size) {
            overwrite(self, i, 0, &value);
        }
    }
}

uint32_t generators_digest(const generators *self)
{
    uint32_t digest = 0;
    for (size_t i = 0; i < self->count; i++) {
        if (self->live[i].size > 0) {
            digest = digest_bytes(digest, self->live[i].state, self->live[i].size);
        }
    }
    return digest;
}

void generators_forget(const generators *self)
{
    for (size_t i = 0; i < self->count; i++) {
        for (size_t at = 0; at < self->live[i].size; at++) {
            self->known[i][at] = (uint8_t)~self->live[i].state[at];
        }
    }
}

bool generators_watch(generators *self, const generators *source)
{
    bool is_whole = true;
    *self = (generators){0};
    for (size_t i = 0; i < source->count; i++) {
        is_whole &=
            generators_add(self, (vecenv_generator){source->known[i], source->live[i].size});
    }
    return is_whole;
}

void generators_free(generators *self)
{
    while (self->count > 0) {
        free(self->known[--self->count]);
    }
}

void generators_load_known(const generators *self)
{
    for (size_t i = 0; i < self->count; i++) {
        if (self->live[i].size > 0) {
            memcpy(self->live[i].state, self->known[i], self->live[i].size);
        }
    }
}
