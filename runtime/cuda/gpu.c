#include "runtime/cuda/gpu.h"

#include "runtime/os/address_space.h"
#include "runtime/os/memory.h"
#include "runtime/os/text.h"

bool gpu_overlook(const gpu_scope *scope, cuda_error error)
{
    /* Left set, it would be blamed on the next kernel that the caller launches. */
    if (error) {
        scope->cuda->cudaGetLastError();
    }
    return !error;
}

bool gpu_check(gpu_scope *scope, const char *call, cuda_error error)
{
    if (error && scope->status == VECENV_OK) {
        scope->status = gpu_fail(VECENV_E_DEVICE, "%s failed on cuda:%d: %s (error %u)", call,
                                 scope->index, scope->cuda->cudaGetErrorString(error), error);
    }
    return gpu_overlook(scope, error);
}

bool gpu_enter(gpu_scope *scope, int32_t index)
{
    *scope = (gpu_scope){.index = index};
    scope->status = cuda_load(NULL, &scope->cuda);
    return scope->status == VECENV_OK && GPU_CALL(scope, cuCtxGetCurrent, &scope->previous) &&
           GPU_CALL(scope, cudaSetDevice, index);
}

vecenv_status gpu_leave(const gpu_scope *scope)
{
    /* Not cudaSetDevice: for a thread that had no context, that would make one on GPU 0. */
    if (scope->previous) {
        scope->cuda->cuCtxSetCurrent(scope->previous);
    }
    return scope->status;
}

static vecenv_status make_context(const cuda_functions *cuda, int32_t index)
{
    gpu_scope scope = {.cuda = cuda, .index = index};
    if (!GPU_CALL(&scope, cuCtxGetCurrent, &scope.previous)) {
        return scope.status;
    }
    /* Before CUDA 12, it is the first call that needs a context that makes one. */
    cuda_error error = cuda->cudaSetDevice(index);
    error = error ? error : cuda->cudaFree(NULL);
    if (!gpu_check(&scope, "making a context", error) && error == CUDA_OUT_OF_MEMORY) {
        gpu_fail(VECENV_E_DEVICE,
                 "cuda:%d has too little memory left even for a context, which takes some hundreds "
                 "of MiB (error %u). nvidia-smi shows what holds it.",
                 index, error);
    }
    return gpu_leave(&scope);
}

vecenv_status vecenv_gpu_start(int32_t *index, const char *runtimes)
{
    gpu_scope asking = {.index = *index};
    int count = 0;
    asking.status = cuda_load(runtimes, &asking.cuda);
    if (asking.status != VECENV_OK || !GPU_CALL(&asking, cudaGetDeviceCount, &count) ||
        (*index == VECENV_CURRENT_DEVICE && !GPU_CALL(&asking, cudaGetDevice, index))) {
        return asking.status;
    }
    if (*index < 0 || *index >= count) {
        return gpu_fail(VECENV_E_DEVICE,
                        "there is no cuda:%d: CUDA sees %d GPU%s, counted from 0%s", *index, count,
                        plural((uint64_t)count), gpu_mask_remark());
    }
    return make_context(asking.cuda, *index);
}

vecenv_status vecenv_gpu_download(int32_t index, void *to, const void *from, size_t size)
{
    gpu_scope scope;
    if (gpu_enter(&scope, index) && size > 0) {
        GPU_CALL(&scope, cudaMemcpy, to, from, size, CUDA_TO_HOST);
    }
    return gpu_leave(&scope);
}

vecenv_status vecenv_pinned_new(int32_t index, size_t size, void **memory)
{
    gpu_scope scope;
    *memory = NULL;
    if (gpu_enter(&scope, index)) {
        cuda_error error = scope.cuda->cudaHostAlloc(memory, size ? size : 1, 0);
        if (!gpu_check(&scope, "cudaHostAlloc", error) && error == CUDA_OUT_OF_MEMORY) {
            text amount = {0};
            say_bytes(&amount, (double)size);
            scope.status =
                gpu_fail(VECENV_E_MEMORY_BUDGET, "CUDA could not pin %s of memory", amount.data);
        }
        *memory = error ? NULL : *memory;
    }
    return gpu_leave(&scope);
}

void vecenv_pinned_free(int32_t index, void *memory)
{
    gpu_scope scope = {0};
    if (memory && cuda_if_ours() && gpu_enter(&scope, index)) {
        gpu_overlook(&scope, scope.cuda->cudaDeviceSynchronize());
        GPU_TRY(&scope, cudaFreeHost, memory);
    }
    gpu_leave(&scope);
}

uint64_t vecenv_memory_left(void)
{
    memory_scope scope;
    memory_scope_find(&scope, "");
    memory_facts room = memory_headroom(&scope);
    uint64_t mappable = address_space_left();
    return room.total == 0 || mappable < room.left ? mappable : room.left;
}
