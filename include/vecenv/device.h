/* Delivers a pool's observations in a GPU's memory. CUDA is loaded at run time, so neither this
 * header nor the library needs it. A libcudart that the process has loaded already is preferred.
 *
 * These calls leave a thread's current CUDA context as it was. A thread that had none is left with
 * the pool's GPU as its current one.
 *
 * Call `vecenv_use_device` once. After each step, call `vecenv_deliver` and `vecenv_batch_use`,
 * launch your kernel on `vecenv_batch_column`, and call `vecenv_batch_release`.
 */
#ifndef VECENV_DEVICE_H
#define VECENV_DEVICE_H

#include <vecenv/vecenv.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VECENV_CURRENT_DEVICE (-1)

/* One result's observations, in one of the device buffers. It stays as it is until it is released,
 * even if the pool is closed first. Calls on it may come from any thread. */
typedef struct vecenv_batch vecenv_batch;

struct DLManagedTensorVersioned;

typedef struct vecenv_device_config {
    size_t size;
    int32_t index;    /* as CUDA counts in this process, or VECENV_CURRENT_DEVICE */
    uint32_t buffers; /* how many batches can be held at once; 0: four */
} vecenv_device_config;

/* Once, for an open pool: pins its slots, and reserves the device buffers until it is closed. After
 * a failure the pool is as it was. */
vecenv_status vecenv_use_device(vecenv_pool *pool, const vecenv_device_config *config);

/* Starts copying the observations of the last reset, step or recv, and returns at once. If every
 * buffer is held, that is VECENV_E_DEVICE: release a batch, and call it again. */
vecenv_status vecenv_deliver(vecenv_pool *pool, vecenv_batch **batch);

/* Makes a cudaStream_t wait for the copy. Call it for each stream that will touch the batch, so
 * that the buffer is not reused under that stream's work. NULL is the legacy default stream. */
vecenv_status vecenv_batch_use(vecenv_batch *batch, void *stream);

/* A leaf's column, as a device pointer. NULL past the last leaf. */
void *vecenv_batch_column(const vecenv_batch *batch, size_t leaf);

/* The same as a DLPack 1.0 tensor, which holds the batch until its deleter is called. NULL past
 * the last leaf, or without memory. */
struct DLManagedTensorVersioned *vecenv_batch_export(vecenv_batch *batch, size_t leaf);

/* Work that is already queued may still use the batch. Like a tensor's deleter, this makes no CUDA
 * call. Accepts NULL. */
void vecenv_batch_release(vecenv_batch *batch);

/* Why this thread's last call from this header failed. For those that take a pool,
 * vecenv_error_message says the same. */
const char *vecenv_device_error(void);

#ifdef __cplusplus
}
#endif

#endif
