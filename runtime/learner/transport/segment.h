/* The learner's handle on the shared memory that runtime/protocol/segment_layout.h lays out. */
#ifndef RUNTIME_LEARNER_TRANSPORT_SEGMENT_H
#define RUNTIME_LEARNER_TRANSPORT_SEGMENT_H

#include "runtime/learner/transport/context.h"

typedef struct pool_segment pool_segment;

/* NULL after it has failed the context. */
pool_segment *pool_segment_new(pool_context *context);
void pool_segment_free(pool_segment *self);

/* Reserves the header and the channels, once the number of workers is known. */
vecenv_status pool_segment_make_channels(pool_segment *self, const char *env_name);

/* Reserves and maps this many bytes after the channels. */
vecenv_status pool_segment_make_slots(pool_segment *self, size_t size, mapping *map);

/* Unmaps the header and the channels. */
void pool_segment_release(pool_segment *self);

/* NULL before the channels are made, and after they are released. */
segment_header *pool_segment_header(const pool_segment *self);
mapping pool_segment_control(const pool_segment *self);
shared_channel *pool_segment_channel(const pool_segment *self, uint32_t worker);

int pool_segment_descriptor(const pool_segment *self);

/* The caller is now the one to close it. */
int pool_segment_take_descriptor(pool_segment *self);

/* A container does not refuse memory that it lacks, but kills whoever asks. So ask this first. */
bool has_room_for(size_t size);

#endif
