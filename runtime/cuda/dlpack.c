/* A batch's columns as DLPack tensors. */
#include <stdlib.h>

#include "runtime/cuda/buffer_pool.h"

enum { CODE_INT = 0, CODE_UINT = 1, CODE_FLOAT = 2, CODE_BOOL = 6 };

static const dlpack_dtype dtypes[] = {
    [VECENV_BOOL] = {CODE_BOOL, 8, 1},      [VECENV_INT8] = {CODE_INT, 8, 1},
    [VECENV_INT16] = {CODE_INT, 16, 1},     [VECENV_INT32] = {CODE_INT, 32, 1},
    [VECENV_INT64] = {CODE_INT, 64, 1},     [VECENV_UINT8] = {CODE_UINT, 8, 1},
    [VECENV_UINT16] = {CODE_UINT, 16, 1},   [VECENV_UINT32] = {CODE_UINT, 32, 1},
    [VECENV_UINT64] = {CODE_UINT, 64, 1},   [VECENV_FLOAT16] = {CODE_FLOAT, 16, 1},
    [VECENV_FLOAT32] = {CODE_FLOAT, 32, 1}, [VECENV_FLOAT64] = {CODE_FLOAT, 64, 1},
};

/* One allocation, which begins with what the consumer is given. */
typedef struct exported {
    union {
        dlpack_versioned versioned;
        dlpack_legacy legacy;
    };
    int64_t shape[VECENV_MAX_DIMS + 1];
    int64_t strides[VECENV_MAX_DIMS + 1];
} exported;

bool vecenv_dtype_from_dlpack(dlpack_dtype theirs, vecenv_dtype *ours)
{
    for (size_t i = 0; i < sizeof dtypes / sizeof dtypes[0]; i++) {
        if (theirs.code == dtypes[i].code && theirs.bits == dtypes[i].bits && theirs.lanes == 1) {
            *ours = (vecenv_dtype)i;
            return true;
        }
    }
    return false;
}

static exported *describe(vecenv_batch *batch, size_t index, dlpack_tensor *tensor)
{
    if (index >= batch->column_count) {
        gpu_fail(VECENV_E_INVALID, "there is no leaf %zu", index);
        return NULL;
    }
    exported *self = calloc(1, sizeof *self);
    if (!self) {
        gpu_fail(VECENV_E_NO_MEMORY, "the learner ran out of memory");
        return NULL;
    }
    const vecenv_leaf *leaf = &batch->columns[index].leaf;
    int64_t elements = 1;
    for (uint32_t axis = leaf->ndim + 1; axis-- > 0;) {
        self->shape[axis] = axis > 0 ? leaf->shape[axis - 1] : (int64_t)batch->rows;
        self->strides[axis] = elements;
        elements *= self->shape[axis];
    }
    *tensor = (dlpack_tensor){.data = elements > 0 ? vecenv_batch_column(batch, index) : NULL,
                              .device_type = DLPACK_CUDA,
                              .device_id = batch->device,
                              .ndim = (int32_t)leaf->ndim + 1,
                              .dtype = dtypes[leaf->dtype],
                              .shape = self->shape,
                              .strides = self->strides};
    atomic_fetch_add(&batch->holders, 1);
    return self;
}

static void delete_versioned(dlpack_versioned *self)
{
    vecenv_batch_release(self->manager);
    free(self);
}

static void delete_legacy(dlpack_legacy *self)
{
    vecenv_batch_release(self->manager);
    free(self);
}

struct DLManagedTensorVersioned *vecenv_batch_export(vecenv_batch *batch, size_t leaf)
{
    dlpack_tensor tensor;
    exported *self = describe(batch, leaf, &tensor);
    if (self) {
        self->versioned = (dlpack_versioned){
            .major = 1, .manager = batch, .deleter = delete_versioned, .tensor = tensor};
    }
    return (struct DLManagedTensorVersioned *)self;
}

dlpack_legacy *vecenv_batch_export_legacy(vecenv_batch *batch, size_t leaf)
{
    dlpack_tensor tensor;
    exported *self = describe(batch, leaf, &tensor);
    if (self) {
        self->legacy = (dlpack_legacy){tensor, batch, delete_legacy};
    }
    return (dlpack_legacy *)self;
}
