/* A worker's rows of a slot, to and from a message's frames: one for each observation leaf, and
 * then the rewards and the two flags. Envs whose task was to skip have no rows there. */
#ifndef NET_WIRE_ROWS_H
#define NET_WIRE_ROWS_H

#include "net/wire/transport.h"
#include "runtime/protocol/space.h"

typedef struct rows {
    const space *observation;
    const slot *slot; /* of the whole pool */
    uint32_t first_env;
    vecenv_bytes tasks;
} rows;

static inline size_t rows_frame_count(const space *observation)
{
    return observation->leaf_count + OUTCOME_COLUMNS;
}

/* Large frames are lent from `slots`, unless that is NULL or an env was skipped. */
void rows_pack(const rows *self, loan *slots, outgoing *out);

/* False if a frame is missing or has the wrong size. */
bool rows_unpack(const rows *self, message *in);

#endif
