/* Encoded spaces, and the batch layout that follows from them. */
#ifndef RUNTIME_PROTOCOL_SPACE_H
#define RUNTIME_PROTOCOL_SPACE_H

#include <vecenv/vecenv.h>

enum { SPACE_MAX_DEPTH = 32 };

typedef struct space {
    vecenv_buffer encoded;
    vecenv_leaf *leaves;
    size_t leaf_count;
    size_t object_count; /* parts with no fixed size */
} space;

/* Reads the space under `key` of a description. VECENV_E_INVALID if it is malformed. */
vecenv_status space_parse(space *self, vecenv_bytes description, const char *key);
void space_free(space *self);
bool space_same_leaves(const space *self, const vecenv_leaf *leaves, size_t count);

/* Encodes one env's element of the space, from its row of the columns and its list of objects. */
void space_write_row(const space *self, void *const *columns, size_t row, vecenv_bytes objects,
                     vecenv_buffer *out);

/* A slot is the shared memory for one batch of results. A command writes to one slot while another
 * keeps the last good observations. The rest back zero-copy views. */
enum { MIN_SLOTS = 2, MAX_SLOTS = 5 };

typedef struct slot {
    void **observations;
    double *rewards;
    uint8_t *terminated;
    uint8_t *truncated;
} slot;

typedef struct slot_column {
    uint8_t *base;
    size_t row_size;
} slot_column;

enum { OUTCOME_COLUMNS = 3 };

/* After the leaves come the rewards and the two flags. */
static inline slot_column column_in(const slot *rows, const space *observation, size_t column)
{
    size_t leaves = observation->leaf_count;
    if (column < leaves) {
        return (slot_column){rows->observations[column], observation->leaves[column].row_size};
    }
    if (column == leaves) {
        return (slot_column){(uint8_t *)rows->rewards, sizeof(double)};
    }
    return (slot_column){column == leaves + 1 ? rows->terminated : rows->truncated, 1};
}

/* The bytes in one slot, in whole pages; SIZE_MAX if no machine could hold it. */
size_t slot_size(const space *observation, uint32_t num_envs);

/* Points each slot at the rows from `first_env` on. False without memory. */
bool slots_locate(slot *slots, size_t count, uint8_t *base, const space *observation,
                  uint32_t num_envs, uint32_t first_env);
void slots_free(slot *slots, size_t count);

#endif
