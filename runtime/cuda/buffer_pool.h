/* The device buffers of a feed. */
#ifndef RUNTIME_CUDA_BUFFER_POOL_H
#define RUNTIME_CUDA_BUFFER_POOL_H

#include <stdatomic.h>

#include "runtime/cuda/gpu.h"

typedef struct batch_column {
    vecenv_leaf leaf; /* with no name */
    size_t offset;
} batch_column;

/* Any thread changes `holders`, and a holder adds to `users`. The feed writes the rest: what a
 * holder reads, only while there is none. It refers to no feed, so that it can outlive its own. */
struct vecenv_batch {
    _Atomic uint32_t holders;
    _Atomic unsigned users; /* the kinds of stream whose work the feed's has yet to wait for */
    int32_t device;
    uint8_t *memory;
    cuda_event copied;
    size_t rows;
    vecenv_batch *next; /* in its feed, or among the orphans */
    bool is_settling;   /* it had no holder when the feed began its latest wait */
    size_t column_count;
    batch_column columns[];
};

/* Blocks until its latest copy has ended. */
vecenv_status batch_await_copy(const vecenv_batch *batch);

#endif
