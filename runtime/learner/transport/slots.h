/* The batch's rows in shared memory.
 *
 * A slot has a row for each env. A command writes to one slot while another keeps each env's last
 * good row, so that a worker which dies halfway through a write spoils nothing. */
#ifndef RUNTIME_LEARNER_TRANSPORT_SLOTS_H
#define RUNTIME_LEARNER_TRANSPORT_SLOTS_H

#include "runtime/cuda/embed.h"
#include "runtime/learner/transport/segment.h"
#include "runtime/learner/transport/views.h"
#include "runtime/protocol/space.h"

enum { NO_SLOT = MAX_SLOTS };

typedef struct slot_set slot_set;

/* It has no slots until it is laid out. NULL without memory. */
slot_set *slots_new(pool_context *context, pool_segment *segment);
void slots_delete(slot_set *self);

/* Before it is laid out: reserves spare slots for views, if that is worth the memory. */
void slots_want_views(slot_set *self);

/* Once the first worker has described its spaces. */
vecenv_status slots_lay_out(slot_set *self, vecenv_bytes description);

/* Once the workers are gone. The spaces can still be read. */
void slots_unmap(slot_set *self);

/* Empty until it is laid out. */
mapping slots_memory(const slot_set *self);
uint32_t slots_count(const slot_set *self);
vecenv_bytes slots_description(const slot_set *self);
const space *slots_observation(const slot_set *self);
const space *slots_action(const slot_set *self);
const slot *slots_at(const slot_set *self, uint32_t index);

/* A slot to which these envs' rows can be written. `selected` has a byte for each env of the pool,
 * or is NULL for all. */
uint32_t slots_claim(slot_set *self, uint32_t first_env, uint32_t end_env, const uint8_t *selected);

/* The slot now holds the last good rows of these envs. */
void slots_commit(slot_set *self, uint32_t index, uint32_t first_env, uint32_t count);
uint32_t slots_last_good(const slot_set *self, uint32_t env);

/* Both copy from the last good rows. After the leaves, the columns are the rewards and two flags.
 */
void slots_copy_observation(const slot_set *self, uint32_t env, uint32_t to_slot);
void slots_gather(const slot_set *self, size_t column, const uint32_t *envs, size_t count,
                  void *out);

/* An env's row of every column, back to back. The second appends its last good one. */
size_t slots_row_size(const slot_set *self);
void slots_read_row(const slot_set *self, uint32_t env, vecenv_buffer *out);
void slots_write_row(const slot_set *self, uint32_t env, uint32_t to_slot, vecenv_bytes row);

/* The slot is not claimed again until this batch has been copied to its GPU. */
void slots_set_reader(slot_set *self, uint32_t index, const vecenv_batch *batch);

/* Of the slot that holds env 0's last good row. NULL if it must be copied. */
vecenv_view *slots_take_view(slot_set *self);

/* Where a leaf's column is in a view. False for one that is better copied. */
bool slots_view_offset(const slot_set *self, size_t leaf, size_t *offset);

/* For rows that a worker has just written, and that are about to be read. */
void slots_prefetch(const slot_set *self, uint32_t slot_index, uint32_t first_env, uint32_t count);

#endif
