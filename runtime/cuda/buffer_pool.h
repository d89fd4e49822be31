/* One buffer of a device pool. */
#ifndef RUNTIME_CUDA_BUFFER_POOL_H
#define RUNTIME_CUDA_BUFFER_POOL_H

#include <stdatomic.h>

#include "runtime/cuda/gpu.h"

typedef struct batch_column {
    vecenv_leaf leaf; /* with no name */
    size_t offset;
} batch_column;

/* Any thread changes `holders`, and a holder adds to `users`. The device pool writes the rest, and
 * what a holder reads only while there is no holder. A batch does not point to its pool, so that it
 * can outlive it. */
struct vecenv_batch {
    _Atomic uint32_t holders;
    _Atomic unsigned users; /* kinds of stream whose work must end before it is refilled */
    int32_t device;
    uint8_t *memory;
    cuda_event copied;
    size_t rows;
    vecenv_batch *next; /* in its device pool, or among the orphans */
    bool is_settling;   /* it had no holder when the pool's latest wait began */
    size_t column_count;
    batch_column columns[];
};

/* Blocks until its latest copy has ended. */
vecenv_status batch_await_copy(const vecenv_batch *batch);

#endif
