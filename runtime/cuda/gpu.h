/* Calls into CUDA, on one GPU, from any thread. */
#ifndef RUNTIME_CUDA_GPU_H
#define RUNTIME_CUDA_GPU_H

#include "runtime/cuda/errors.h"
#include "runtime/cuda/loader.h"

/* From gpu_enter to gpu_leave, the GPU is the thread's current one. */
typedef struct gpu_visit {
    const cuda_functions *cuda;
    int32_t index;
    cuda_context previous;
    vecenv_status status; /* the first failure */
} gpu_visit;

/* After false, make no CUDA call, but still call gpu_leave. */
bool gpu_enter(gpu_visit *visit, int32_t index);
vecenv_status gpu_leave(const gpu_visit *visit);

/* True if the call succeeded. Otherwise it records the failure, if it is the first. */
bool gpu_check(gpu_visit *visit, const char *call, cuda_error error);
#define GPU_CALL(visit, name, ...) gpu_check(visit, #name, (visit)->cuda->name(__VA_ARGS__))

/* The same, for a failure that does not matter, and must not replace an earlier one's message. */
bool gpu_overlook(const gpu_visit *visit, cuda_error error);
#define GPU_TRY(visit, name, ...) gpu_overlook(visit, (visit)->cuda->name(__VA_ARGS__))

#endif
