/* For language bindings: the parts that device.h is made of. A failure's message is in
 * vecenv_device_error. */
#ifndef RUNTIME_CUDA_EMBED_H
#define RUNTIME_CUDA_EMBED_H

#include <vecenv/device.h>

/* DLPack's ABI. dlpack.h is not included, because the library must build with no Python and Debian
 * 12's package (0.6) lacks the versioned tensor. tests/gpu/declarations.c checks these against
 * it. */

enum { DLPACK_CUDA = 2 };
enum { DLPACK_IS_COPIED = 2 }; /* among a versioned tensor's flags */

typedef struct dlpack_dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} dlpack_dtype;

typedef struct dlpack_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t ndim;
    dlpack_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; before version 1.2, NULL stands for C order */
    uint64_t byte_offset;
} dlpack_tensor;

/* DLManagedTensor, from before version 1.0. */
typedef struct dlpack_legacy {
    dlpack_tensor tensor;
    void *manager;
    void (*deleter)(struct dlpack_legacy *self);
} dlpack_legacy;

/* DLManagedTensorVersioned. */
typedef struct dlpack_versioned {
    uint32_t major;
    uint32_t minor;
    void *manager;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

/* False if vecenv has no such dtype. */
bool vecenv_dtype_from_dlpack(dlpack_dtype theirs, vecenv_dtype *ours);
dlpack_legacy *vecenv_batch_export_legacy(vecenv_batch *batch, size_t leaf);

/* Starts copying one leaf into a batch of its own, which takes none of the pool's buffers. */
vecenv_status vecenv_batch_copy(vecenv_batch *batch, size_t leaf, vecenv_batch **copy);

/* In place of vecenv_batch_use, for a consumer that does not name its stream. */
void vecenv_batch_use_unordered(vecenv_batch *batch);

/* A GPU */

/* Loads CUDA and makes the GPU's context. `index` is as in vecenv_device_config, and is given its
 * true value. `runtimes` is NULL, or paths of libcudart.so.N with colons between them, which are
 * tried after one that is already loaded and before the system's. */
vecenv_status vecenv_gpu_start(int32_t *index, const char *runtimes);

/* Loads CUDA in the same way, but makes no context. The version is 1000 * major + 10 * minor. */
vecenv_status vecenv_survey_gpus(const char *runtimes, int *count, int *driver_version);

/* Whether any library has initialized CUDA in this process. Asking does not. */
bool vecenv_cuda_is_started(void);

/* Waits for the legacy default stream, and for the copy. */
vecenv_status vecenv_gpu_download(int32_t index, void *to, const void *from, size_t size);

/* Page-locked host memory. Freeing it waits for the GPU, and accepts NULL. */
vecenv_status vecenv_pinned_new(int32_t index, size_t size, void **memory);
void vecenv_pinned_free(int32_t index, void *memory);

/* What the machine or the container can still give; UINT64_MAX if that is unknown. */
uint64_t vecenv_memory_left(void);

/* A device pool is a fixed set of device buffers, and the stream that fills them. Use it from one
 * thread at a time. */
typedef struct vecenv_device_pool vecenv_device_pool;

/* Each buffer holds `rows` rows of each leaf. */
vecenv_status vecenv_device_pool_open(int32_t index, const vecenv_leaf *leaves, size_t leaf_count,
                                      size_t rows, uint32_t buffers,
                                      vecenv_device_pool **device_pool);

/* Batches that are held live on. Accepts NULL. */
void vecenv_device_pool_close(vecenv_device_pool *device_pool);
bool vecenv_device_pool_has_room(const vecenv_device_pool *device_pool);

/* Starts copying a pinned column for each leaf. They must not change until the copy has ended. */
vecenv_status vecenv_device_pool_send(vecenv_device_pool *device_pool, const void *const *columns,
                                      size_t rows, vecenv_batch **batch);

/* Waits until every copy has ended. */
vecenv_status vecenv_device_pool_drain(vecenv_device_pool *device_pool);

#endif
