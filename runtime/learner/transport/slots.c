#include "runtime/learner/transport/slots.h"

#include <stdlib.h>

#include "ipc/prefetch.h"

#include "runtime/cuda/buffer_pool.h"
#include "runtime/os/address_space.h"

/* Below this size, a copy is as quick as a view. */
enum { MIN_VIEWED_COLUMN = 128 << 10 };

struct slot_set {
    pool_context *context;
    pool_segment *segment;
    vecenv_buffer description;
    space observation;
    space action;

    mapping memory;
    slot slots[MAX_SLOTS];
    uint32_t count;
    uint8_t *last_good; /* a slot for each env */

    bool wants_views;
    view_set *views; /* the caller holds at most all but two slots */
    const vecenv_batch *readers[MAX_SLOTS];
};

slot_set *slots_new(pool_context *context, pool_segment *segment)
{
    slot_set *self = calloc(1, sizeof *self);
    if (self) {
        self->context = context;
        self->segment = segment;
    }
    return self;
}

void slots_unmap(slot_set *self)
{
    views_close(self->views);
    self->views = NULL;
    /* A forked child never had the mapping, and may have its own at that address by now. */
    if (is_owner(self->context)) {
        segment_unmap(&self->memory);
    }
}

void slots_delete(slot_set *self)
{
    if (!self) {
        return;
    }
    slots_unmap(self);
    slots_free(self->slots, MAX_SLOTS);
    space_free(&self->observation);
    space_free(&self->action);
    vecenv_buffer_free(&self->description);
    free(self->last_good);
    free(self);
}

/* Views */

static bool is_worth_a_view(const slot_set *self, size_t leaf)
{
    /* Booleans are made exactly 0 or 1 as they are copied. */
    const vecenv_leaf *own = &self->observation.leaves[leaf];
    return own->dtype != VECENV_BOOL &&
           own->row_size * self->context->config.num_envs >= MIN_VIEWED_COLUMN;
}

void slots_want_views(slot_set *self)
{
    self->wants_views = true;
}

vecenv_view *slots_take_view(slot_set *self)
{
    return views_take(self->views, self->last_good[0]);
}

bool slots_view_offset(const slot_set *self, size_t leaf, size_t *offset)
{
    *offset = (size_t)((const uint8_t *)self->slots[0].observations[leaf] - self->memory.base);
    return is_worth_a_view(self, leaf);
}

/* Laying out */

/* Spare slots for views are a luxury, so they may take only a small share of the free memory. */
static vecenv_status reserve(slot_set *self, size_t size)
{
    enum { AMPLE = 4 };
    bool any_viewed = false;
    for (size_t leaf = 0; self->wants_views && leaf < self->observation.leaf_count; leaf++) {
        any_viewed |= is_worth_a_view(self, leaf);
    }
    if (any_viewed && size < SIZE_MAX / AMPLE / MAX_SLOTS &&
        has_room_for(AMPLE * (MAX_SLOTS * size)) &&
        AMPLE * (MAX_SLOTS * size) < address_space_left() &&
        pool_segment_make_slots(self->segment, MAX_SLOTS * size, &self->memory) == VECENV_OK) {
        self->count = MAX_SLOTS;
        self->views = views_open(pool_segment_descriptor(self->segment),
                                 pool_segment_control(self->segment).size, size);
        return VECENV_OK;
    }
    self->count = MIN_SLOTS;
    return pool_segment_make_slots(self->segment, MIN_SLOTS * size, &self->memory);
}

vecenv_status slots_lay_out(slot_set *self, vecenv_bytes description)
{
    pool_context *context = self->context;
    uint32_t num_envs = context->config.num_envs;
    buffer_append(&self->description, description.data, description.size);
    self->last_good = calloc(num_envs, 1);
    vecenv_status status = space_parse(&self->observation, description, "observation_space");
    if (status == VECENV_OK) {
        status = space_parse(&self->action, description, "action_space");
    }
    if (status == VECENV_E_NO_MEMORY || self->description.failed || !self->last_good) {
        return break_out_of_memory(context);
    }
    if (status != VECENV_OK) {
        return fail(context, status,
                    "env 0's spaces are malformed, nested more than %d deep, or have more "
                    "than %d axes",
                    SPACE_MAX_DEPTH, VECENV_MAX_DIMS - 1);
    }
    size_t size = slot_size(&self->observation, num_envs);
    status = reserve(self, size == SIZE_MAX ? SIZE_MAX / 2 / MIN_SLOTS : size);
    /* The supervisor has the descriptor. Kept here, it would leak into the learner's children. */
    descriptor_close(&(int){pool_segment_take_descriptor(self->segment)});
    if (status == VECENV_OK && !slots_locate(self->slots, self->count, self->memory.base,
                                             &self->observation, num_envs, 0)) {
        return break_out_of_memory(context);
    }
    return status;
}

mapping slots_memory(const slot_set *self)
{
    return self->memory;
}

uint32_t slots_count(const slot_set *self)
{
    return self->count;
}

vecenv_bytes slots_description(const slot_set *self)
{
    return buffer_bytes(&self->description);
}

const space *slots_observation(const slot_set *self)
{
    return &self->observation;
}

const space *slots_action(const slot_set *self)
{
    return &self->action;
}

const slot *slots_at(const slot_set *self, uint32_t index)
{
    return &self->slots[index];
}

/* Rows */

void slots_commit(slot_set *self, uint32_t index, uint32_t first_env, uint32_t count)
{
    memset(self->last_good + first_env, (int)index, count);
}

uint32_t slots_last_good(const slot_set *self, uint32_t env)
{
    return self->last_good[env];
}

static slot_column column_of(const slot_set *self, uint32_t slot_index, size_t column)
{
    return column_in(&self->slots[slot_index], &self->observation, column);
}

static void copy_row(const slot_set *self, uint32_t env, uint32_t to_slot, size_t columns)
{
    for (size_t column = 0; column < columns; column++) {
        slot_column to = column_of(self, to_slot, column);
        slots_gather(self, column, &env, 1, to.base + env * to.row_size);
    }
}

void slots_copy_observation(const slot_set *self, uint32_t env, uint32_t to_slot)
{
    copy_row(self, env, to_slot, self->observation.leaf_count);
}

void slots_gather(const slot_set *self, size_t column, const uint32_t *envs, size_t count,
                  void *out)
{
    for (size_t row = 0, run; row < count; row += run) {
        uint32_t first = envs[row];
        const uint8_t *places = self->last_good + first;
        for (run = 1;
             row + run < count && envs[row + run] == first + run && places[run] == *places;) {
            run++;
        }
        slot_column from = column_of(self, *places, column);
        memcpy((uint8_t *)out + row * from.row_size, from.base + first * from.row_size,
               run * from.row_size);
    }
}

static size_t column_count(const slot_set *self)
{
    return self->observation.leaf_count + OUTCOME_COLUMNS;
}

size_t slots_row_size(const slot_set *self)
{
    size_t size = 0;
    for (size_t column = 0; column < column_count(self); column++) {
        size += column_of(self, 0, column).row_size;
    }
    return size;
}

void slots_read_row(const slot_set *self, uint32_t env, vecenv_buffer *out)
{
    for (size_t column = 0; column < column_count(self); column++) {
        slot_column from = column_of(self, self->last_good[env], column);
        buffer_append(out, from.base + env * from.row_size, from.row_size);
    }
}

void slots_write_row(const slot_set *self, uint32_t env, uint32_t to_slot, vecenv_bytes row)
{
    for (size_t column = 0; column < column_count(self); column++) {
        slot_column to = column_of(self, to_slot, column);
        memcpy(to.base + env * to.row_size, bytes_take(&row, to.row_size), to.row_size);
    }
}

void slots_prefetch(const slot_set *self, uint32_t slot_index, uint32_t first_env, uint32_t count)
{
    for (size_t column = column_count(self); column-- > 0;) {
        slot_column own = column_of(self, slot_index, column);
        prefetch_short(own.base + first_env * own.row_size, count * own.row_size, false);
    }
}

/* `selected` is NULL for all of these envs. */
static bool holds_any(const slot_set *self, uint32_t slot_index, uint32_t first, uint32_t end,
                      const uint8_t *selected)
{
    if (!selected) {
        return memchr(self->last_good + first, (int)slot_index, end - first) != NULL;
    }
    uint8_t any = 0;
    for (size_t env = first; env < end; env++) {
        any |= selected[env] & (self->last_good[env] == (uint8_t)slot_index);
    }
    return any;
}

void slots_set_reader(slot_set *self, uint32_t index, const vecenv_batch *batch)
{
    self->readers[index] = batch;
}

static void await_reader(slot_set *self, uint32_t index)
{
    if (self->readers[index] && batch_await_copy(self->readers[index]) != VECENV_OK) {
        break_pool(self->context,
                   fail(self->context, VECENV_E_DEVICE, "%s", vecenv_device_error()));
    }
    self->readers[index] = NULL;
}

/* The lowest that will do, so that the usual loop keeps to two slots, which stay in the cache. */
uint32_t slots_claim(slot_set *self, uint32_t first_env, uint32_t end_env, const uint8_t *selected)
{
    uint32_t ours[MAX_SLOTS] = {0};
    size_t count = 0;
    for (uint32_t index = 0; index < self->count; index++) {
        if (views_hold(self->views, index)) {
            continue;
        }
        if (!holds_any(self, index, first_env, end_env, selected)) {
            await_reader(self, index);
            return index;
        }
        ours[count++] = index;
    }
    /* Each holds a row that is needed, so the first is emptied into the second. */
    await_reader(self, ours[0]);
    await_reader(self, ours[1]);
    for (uint32_t env = first_env; env < end_env; env++) {
        if (self->last_good[env] == ours[0] && (!selected || selected[env])) {
            copy_row(self, env, ours[1], column_count(self));
            self->last_good[env] = (uint8_t)ours[1];
        }
    }
    return ours[0];
}
