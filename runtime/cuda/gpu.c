#include "runtime/cuda/gpu.h"

#include "runtime/os/memory.h"
#include "runtime/os/text.h"

bool gpu_overlook(const gpu_visit *visit, cuda_error error)
{
    /* Left set, it would be blamed on the next kernel that the caller launches. */
    if (error) {
        visit->cuda->cudaGetLastError();
    }
    return !error;
}

bool gpu_check(gpu_visit *visit, const char *call, cuda_error error)
{
    if (error && visit->status == VECENV_OK) {
        visit->status = gpu_fail(VECENV_E_DEVICE, "%s failed on cuda:%d: %s (error %u)", call,
                                 visit->index, visit->cuda->cudaGetErrorString(error), error);
    }
    return gpu_overlook(visit, error);
}

bool gpu_enter(gpu_visit *visit, int32_t index)
{
    *visit = (gpu_visit){.index = index};
    visit->status = cuda_load(NULL, &visit->cuda);
    return visit->status == VECENV_OK && GPU_CALL(visit, cuCtxGetCurrent, &visit->previous) &&
           GPU_CALL(visit, cudaSetDevice, index);
}

vecenv_status gpu_leave(const gpu_visit *visit)
{
    /* Not cudaSetDevice: for a thread that had no context, that would make one on GPU 0. */
    if (visit->previous) {
        visit->cuda->cuCtxSetCurrent(visit->previous);
    }
    return visit->status;
}

static vecenv_status make_context(const cuda_functions *cuda, int32_t index)
{
    gpu_visit visit = {.cuda = cuda, .index = index};
    if (!GPU_CALL(&visit, cuCtxGetCurrent, &visit.previous)) {
        return visit.status;
    }
    /* Before CUDA 12, it is the first call that needs a context that makes one. */
    cuda_error error = cuda->cudaSetDevice(index);
    error = error ? error : cuda->cudaFree(NULL);
    if (!gpu_check(&visit, "making a context", error) && error == CUDA_OUT_OF_MEMORY) {
        gpu_fail(VECENV_E_DEVICE,
                 "cuda:%d has too little memory left even for a context, which takes some hundreds "
                 "of MiB (error %u). nvidia-smi shows what holds it.",
                 index, error);
    }
    return gpu_leave(&visit);
}

vecenv_status vecenv_gpu_start(int32_t *index, const char *runtimes)
{
    gpu_visit asking = {.index = *index};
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
    gpu_visit visit;
    if (gpu_enter(&visit, index) && size > 0) {
        GPU_CALL(&visit, cudaMemcpy, to, from, size, CUDA_TO_HOST);
    }
    return gpu_leave(&visit);
}

vecenv_status vecenv_pinned_new(int32_t index, size_t size, void **memory)
{
    gpu_visit visit;
    *memory = NULL;
    if (gpu_enter(&visit, index)) {
        cuda_error error = visit.cuda->cudaHostAlloc(memory, size ? size : 1, 0);
        if (!gpu_check(&visit, "cudaHostAlloc", error) && error == CUDA_OUT_OF_MEMORY) {
            text amount = {0};
            say_bytes(&amount, (double)size);
            visit.status =
                gpu_fail(VECENV_E_MEMORY_BUDGET, "CUDA could not pin %s of memory", amount.data);
        }
        *memory = error ? NULL : *memory;
    }
    return gpu_leave(&visit);
}

void vecenv_pinned_free(int32_t index, void *memory)
{
    gpu_visit visit = {0};
    if (memory && cuda_if_ours() && gpu_enter(&visit, index)) {
        gpu_overlook(&visit, visit.cuda->cudaDeviceSynchronize());
        GPU_TRY(&visit, cudaFreeHost, memory);
    }
    gpu_leave(&visit);
}

uint64_t vecenv_memory_left(void)
{
    memory_scope scope;
    memory_scope_find(&scope, "");
    memory_facts room = memory_headroom(&scope);
    return room.total == 0 ? UINT64_MAX : room.left;
}
