/* A fixed set of device buffers. One is filled again only when nobody holds it, and only after the
 * work that its holders had queued. */
#include "runtime/cuda/buffer_pool.h"

#include <stdlib.h>

#include "ipc/segment.h"
#include "runtime/os/text.h"

/* What DLPack asks of a tensor's data, and what cudaMalloc gives. */
enum { COLUMN_ALIGNMENT = 256 };
enum { USED_BY_LEGACY_STREAM = 1, USED_BY_OTHER_STREAM = 2 };

struct vecenv_device_pool {
    int32_t device;
    size_t rows;
    uint32_t count;
    cuda_stream stream;
    cuda_event fence;
    vecenv_batch *batches;
};

/* Copies, and batches that were held when their device pool closed. Their last holder cannot free
 * them, since a deleter may run where CUDA must not be called: in a stream's callback, or at exit.
 */
static _Atomic(vecenv_batch *) orphans;

static bool is_held(const vecenv_batch *batch)
{
    /* Pairs with vecenv_batch_release, before which a holder has queued all its work. */
    return atomic_load_explicit(&batch->holders, memory_order_acquire) > 0;
}

static void free_batch(vecenv_batch *batch)
{
    gpu_scope scope = {0};
    if (cuda_if_ours() && gpu_enter(&scope, batch->device)) {
        if (atomic_load(&batch->users)) {
            gpu_overlook(&scope, scope.cuda->cudaDeviceSynchronize());
        }
        GPU_TRY(&scope, cudaFree, batch->memory);
        if (batch->copied) {
            GPU_TRY(&scope, cudaEventDestroy, batch->copied);
        }
    }
    gpu_leave(&scope);
    free(batch);
}

static void free_or_orphan(vecenv_batch *list)
{
    for (vecenv_batch *batch = list; batch; batch = list) {
        list = batch->next;
        if (!is_held(batch)) {
            free_batch(batch);
            continue;
        }
        batch->next = atomic_load(&orphans);
        while (!atomic_compare_exchange_weak(&orphans, &batch->next, batch)) {
        }
    }
}

static void sweep_orphans(void)
{
    free_or_orphan(atomic_exchange(&orphans, NULL));
}

/* Also gives the bytes that it needs on the device. */
static vecenv_batch *new_batch(int32_t device, size_t rows, const vecenv_leaf *leaves, size_t count,
                               size_t *size)
{
    vecenv_batch *batch = calloc(1, sizeof *batch + count * sizeof(batch_column));
    if (!batch) {
        return NULL;
    }
    batch->device = device;
    batch->rows = rows;
    batch->column_count = count;
    *size = 0;
    for (size_t i = 0; i < count; i++) {
        batch->columns[i] = (batch_column){leaves[i], *size};
        batch->columns[i].leaf.name = NULL;
        *size += round_up(leaves[i].row_size * rows, COLUMN_ALIGNMENT);
    }
    *size = *size ? *size : COLUMN_ALIGNMENT;
    return batch;
}

static void explain_shortage(const gpu_scope *scope, uint32_t count, size_t size, size_t left,
                             size_t total)
{
    text out = {0};
    say(&out, "cuda:%d has too little memory: %u buffer%s of ", scope->index, count, plural(count));
    say_bytes(&out, (double)size);
    say(&out, " need ");
    say_bytes(&out, (double)size * count);
    say(&out, ", and ");
    say_bytes(&out, (double)left);
    say(&out, " of its ");
    say_bytes(&out, (double)total);
    gpu_fail(VECENV_E_DEVICE, "%s are free. Use smaller batches or fewer buffers.", out.data);
}

static void reserve(vecenv_device_pool *self, gpu_scope *scope, const vecenv_leaf *leaves,
                    size_t count)
{
    size_t left = 0;
    size_t total = 0;
    bool is_good =
        GPU_CALL(scope, cudaMemGetInfo, &left, &total) &&
        GPU_CALL(scope, cudaStreamCreateWithFlags, &self->stream, CUDA_STREAM_NON_BLOCKING) &&
        GPU_CALL(scope, cudaEventCreateWithFlags, &self->fence, CUDA_EVENT_UNTIMED);
    for (uint32_t i = 0; is_good && i < self->count; i++) {
        size_t size;
        vecenv_batch *batch = new_batch(self->device, self->rows, leaves, count, &size);
        if (!batch) {
            scope->status = gpu_fail(VECENV_E_NO_MEMORY, "the learner ran out of memory");
            return;
        }
        batch->next = self->batches;
        self->batches = batch;
        /* If the buffers cannot all fit, fail before taking the memory that the GPU's other users
         * have left. */
        cuda_error error = size > total / self->count
                               ? CUDA_OUT_OF_MEMORY
                               : scope->cuda->cudaMalloc((void **)&batch->memory, size);
        is_good = gpu_check(scope, "cudaMalloc", error) &&
                  GPU_CALL(scope, cudaEventCreateWithFlags, &batch->copied, CUDA_EVENT_UNTIMED);
        if (error == CUDA_OUT_OF_MEMORY) {
            explain_shortage(scope, self->count, size, left, total);
        }
    }
}

vecenv_status vecenv_device_pool_open(int32_t index, const vecenv_leaf *leaves, size_t leaf_count,
                                      size_t rows, uint32_t buffers,
                                      vecenv_device_pool **device_pool)
{
    vecenv_device_pool *self = calloc(1, sizeof *self);
    *device_pool = NULL;
    if (!self) {
        return gpu_fail(VECENV_E_NO_MEMORY, "the learner ran out of memory");
    }
    *self = (vecenv_device_pool){.device = index, .rows = rows, .count = buffers};
    gpu_scope scope;
    if (gpu_enter(&scope, index)) {
        sweep_orphans();
        reserve(self, &scope, leaves, leaf_count);
    }
    if (scope.status == VECENV_OK) {
        *device_pool = self;
    } else {
        vecenv_device_pool_close(self);
    }
    return gpu_leave(&scope);
}

void vecenv_device_pool_close(vecenv_device_pool *device_pool)
{
    if (!device_pool) {
        return;
    }
    gpu_scope scope = {0};
    if (device_pool->stream && cuda_if_ours() && gpu_enter(&scope, device_pool->device)) {
        GPU_TRY(&scope, cudaStreamSynchronize, device_pool->stream);
        GPU_TRY(&scope, cudaStreamDestroy, device_pool->stream);
        if (device_pool->fence) {
            GPU_TRY(&scope, cudaEventDestroy, device_pool->fence);
        }
    }
    sweep_orphans();
    free_or_orphan(device_pool->batches);
    gpu_leave(&scope);
    free(device_pool);
}

/* Prefers one that needs no wait. */
static vecenv_batch *find_unheld(const vecenv_device_pool *self)
{
    vecenv_batch *best = NULL;
    for (vecenv_batch *batch = self->batches; batch; batch = batch->next) {
        if (!is_held(batch) && (!best || atomic_load(&batch->users) < atomic_load(&best->users))) {
            best = batch;
        }
    }
    return best;
}

bool vecenv_device_pool_has_room(const vecenv_device_pool *device_pool)
{
    return find_unheld(device_pool) != NULL;
}

/* Makes the pool's stream wait for the work that was queued on a released batch. For the legacy
 * stream an event does that. Any other stream may have been destroyed by now, so the only safe wait
 * is for the whole GPU. */
static bool wait_for_users(vecenv_device_pool *self, gpu_scope *scope, vecenv_batch *batch)
{
    unsigned users = atomic_load(&batch->users);
    if (users == 0) {
        return true;
    }
    /* One wait serves all that were released before it began, so the next copies need none. */
    bool is_legacy = users == USED_BY_LEGACY_STREAM;
    for (vecenv_batch *other = self->batches; other; other = other->next) {
        other->is_settling = !is_held(other) && (!is_legacy || atomic_load(&other->users) == users);
    }
    bool is_done =
        is_legacy ? GPU_CALL(scope, cudaEventRecord, self->fence, NULL) &&
                        GPU_CALL(scope, cudaStreamWaitEvent, self->stream, self->fence, 0)
                  : gpu_check(scope, "cudaDeviceSynchronize", scope->cuda->cudaDeviceSynchronize());
    for (vecenv_batch *other = self->batches; is_done && other; other = other->next) {
        if (other->is_settling) {
            atomic_store(&other->users, 0);
        }
    }
    return is_done;
}

static bool copy_columns(vecenv_device_pool *self, gpu_scope *scope, vecenv_batch *batch,
                         const void *const *columns)
{
    for (size_t i = 0; i < batch->column_count; i++) {
        size_t size = batch->columns[i].leaf.row_size * batch->rows;
        if (size > 0 && !GPU_CALL(scope, cudaMemcpyAsync, vecenv_batch_column(batch, i), columns[i],
                                  size, CUDA_TO_DEVICE, self->stream)) {
            return false;
        }
    }
    return GPU_CALL(scope, cudaEventRecord, batch->copied, self->stream);
}

vecenv_status vecenv_device_pool_send(vecenv_device_pool *device_pool, const void *const *columns,
                                      size_t rows, vecenv_batch **batch)
{
    *batch = NULL;
    vecenv_batch *next = find_unheld(device_pool);
    if (rows > device_pool->rows) {
        return gpu_fail(VECENV_E_INVALID, "a buffer holds %zu rows, not %zu", device_pool->rows,
                        rows);
    }
    if (!next) {
        return gpu_fail(VECENV_E_DEVICE,
                        "all %u buffers on cuda:%d are held; release a batch first",
                        device_pool->count, device_pool->device);
    }
    gpu_scope scope;
    next->rows = rows;
    if (gpu_enter(&scope, device_pool->device) && wait_for_users(device_pool, &scope, next)) {
        sweep_orphans();
        if (copy_columns(device_pool, &scope, next, columns)) {
            atomic_store(&next->holders, 1);
            *batch = next;
        } else {
            /* The caller will not know that earlier columns are still being read. */
            GPU_TRY(&scope, cudaStreamSynchronize, device_pool->stream);
        }
    }
    return gpu_leave(&scope);
}

vecenv_status vecenv_device_pool_drain(vecenv_device_pool *device_pool)
{
    gpu_scope scope;
    if (gpu_enter(&scope, device_pool->device)) {
        GPU_CALL(&scope, cudaStreamSynchronize, device_pool->stream);
    }
    return gpu_leave(&scope);
}

vecenv_status batch_await_copy(const vecenv_batch *batch)
{
    gpu_scope scope;
    if (gpu_enter(&scope, batch->device)) {
        GPU_CALL(&scope, cudaEventSynchronize, batch->copied);
    }
    return gpu_leave(&scope);
}

vecenv_status vecenv_batch_use(vecenv_batch *batch, void *stream)
{
    bool is_legacy = !stream || (uintptr_t)stream == CUDA_LEGACY_STREAM;
    atomic_fetch_or(&batch->users, is_legacy ? USED_BY_LEGACY_STREAM : USED_BY_OTHER_STREAM);
    gpu_scope scope;
    if (gpu_enter(&scope, batch->device)) {
        GPU_CALL(&scope, cudaStreamWaitEvent, stream, batch->copied, 0);
    }
    return gpu_leave(&scope);
}

vecenv_status vecenv_batch_copy(vecenv_batch *batch, size_t leaf, vecenv_batch **copy)
{
    *copy = NULL;
    if (leaf >= batch->column_count) {
        return gpu_fail(VECENV_E_INVALID, "there is no leaf %zu", leaf);
    }
    vecenv_status status = vecenv_batch_use(batch, NULL);
    if (status != VECENV_OK) {
        return status;
    }
    const vecenv_leaf *shape = &batch->columns[leaf].leaf;
    size_t size;
    vecenv_batch *own = new_batch(batch->device, batch->rows, shape, 1, &size);
    if (!own) {
        return gpu_fail(VECENV_E_NO_MEMORY, "the learner ran out of memory");
    }
    sweep_orphans();
    own->users = USED_BY_LEGACY_STREAM;
    size_t filled = shape->row_size * batch->rows;
    gpu_scope scope;
    if (gpu_enter(&scope, batch->device) &&
        GPU_CALL(&scope, cudaMalloc, (void **)&own->memory, size) &&
        GPU_CALL(&scope, cudaEventCreateWithFlags, &own->copied, CUDA_EVENT_UNTIMED) &&
        (filled == 0 ||
         GPU_CALL(&scope, cudaMemcpyAsync, own->memory, vecenv_batch_column(batch, leaf), filled,
                  CUDA_WITHIN_DEVICE, NULL)) &&
        GPU_CALL(&scope, cudaEventRecord, own->copied, NULL)) {
        own->holders = 1;
        *copy = own;
    }
    free_or_orphan(own);
    return gpu_leave(&scope);
}

void vecenv_batch_use_unordered(vecenv_batch *batch)
{
    atomic_fetch_or(&batch->users, USED_BY_OTHER_STREAM);
}

void *vecenv_batch_column(const vecenv_batch *batch, size_t leaf)
{
    return leaf < batch->column_count ? batch->memory + batch->columns[leaf].offset : NULL;
}

void vecenv_batch_release(vecenv_batch *batch)
{
    if (batch) {
        atomic_fetch_sub_explicit(&batch->holders, 1, memory_order_release);
    }
}
