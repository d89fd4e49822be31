/* Shared memory from which ZeroMQ sends frames with no copy. ZeroMQ may hold a frame for as long as
 * its peer does not read, so a loan is a second mapping, which outlives the pool's own. */
#ifndef NET_WIRE_LOAN_H
#define NET_WIRE_LOAN_H

#include <stdint.h>

#include "ipc/segment.h"

typedef struct loan loan;

/* `shared` must be a whole shared mapping. NULL if it cannot be mapped again. */
loan *loan_new(mapping shared);

/* Turns an address in the first mapping into the same place in the loan's. */
const uint8_t *loan_address(const loan *self, const uint8_t *original);

loan *loan_hold(loan *self);

/* On any thread. `self` may be NULL. */
void loan_release(loan *self);

#endif
