/* Calls into CUDA, on one GPU, from any thread. */
#ifndef RUNTIME_CUDA_GPU_H
#define RUNTIME_CUDA_GPU_H

#include "runtime/cuda/errors.h"
#include "runtime/cuda/loader.h"

/* From gpu_enter to gpu_leave, the GPU is the thread's current one. */
typedef struct gpu_scope {
    const cuda_functions *cuda;
    int32_t index;
    cuda_context previous;
    vecenv_status status; /* the first failure */
} gpu_scope;

/* After false, make no CUDA call, but still call gpu_leave. */
bool gpu_enter(gpu_scope *scope, int32_t index);
vecenv_status gpu_leave(const gpu_scope *scope);

/* True if the call succeeded. Otherwise it records the failure, if it is the first. */
bool gpu_check(gpu_scope *scope, const char *call, cuda_error error);
#define GPU_CALL(scope, name, ...) gpu_check(scope, #name, (scope)->cuda->name(__VA_ARGS__))

/* The same, for a failure that does not matter, and must not replace an earlier one's message. */
bool gpu_overlook(const gpu_scope *scope, cuda_error error);
#define GPU_TRY(scope, name, ...) gpu_overlook(scope, (scope)->cuda->name(__VA_ARGS__))

#endif
