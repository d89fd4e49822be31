/* The part of CUDA's ABI that is used here, which versions 11, 12 and 13 share.
 * tests/gpu/declarations.c checks it against NVIDIA's headers. */
#ifndef RUNTIME_CUDA_ABI_H
#define RUNTIME_CUDA_ABI_H

#include <stddef.h>

typedef unsigned cuda_error;
typedef struct CUstream_st *cuda_stream;
typedef struct CUevent_st *cuda_event;
typedef struct CUctx_st *cuda_context;

enum {
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_INITIALIZED = 3,
    CUDA_STUB_DRIVER = 34,
    CUDA_DRIVER_TOO_OLD = 35,
    CUDA_NO_DEVICE = 100,
};
enum { CUDA_TO_DEVICE = 1, CUDA_TO_HOST = 2, CUDA_WITHIN_DEVICE = 3 };
enum { CUDA_STREAM_NON_BLOCKING = 1, CUDA_EVENT_UNTIMED = 2, CUDA_LEGACY_STREAM = 1 };

#define CUDA_RUNTIME_FUNCTIONS(X)                                                                  \
    X(cuda_error, cudaDriverGetVersion, int *)                                                     \
    X(cuda_error, cudaGetDeviceCount, int *)                                                       \
    X(cuda_error, cudaGetDevice, int *)                                                            \
    X(cuda_error, cudaSetDevice, int)                                                              \
    X(cuda_error, cudaDeviceSynchronize, void)                                                     \
    X(cuda_error, cudaGetLastError, void)                                                          \
    X(const char *, cudaGetErrorString, cuda_error)                                                \
    X(cuda_error, cudaMemGetInfo, size_t *, size_t *)                                              \
    X(cuda_error, cudaMalloc, void **, size_t)                                                     \
    X(cuda_error, cudaFree, void *)                                                                \
    X(cuda_error, cudaHostAlloc, void **, size_t, unsigned)                                        \
    X(cuda_error, cudaFreeHost, void *)                                                            \
    X(cuda_error, cudaHostRegister, void *, size_t, unsigned)                                      \
    X(cuda_error, cudaHostUnregister, void *)                                                      \
    X(cuda_error, cudaMemcpy, void *, const void *, size_t, unsigned)                              \
    X(cuda_error, cudaMemcpyAsync, void *, const void *, size_t, unsigned, cuda_stream)            \
    X(cuda_error, cudaStreamCreateWithFlags, cuda_stream *, unsigned)                              \
    X(cuda_error, cudaStreamDestroy, cuda_stream)                                                  \
    X(cuda_error, cudaStreamSynchronize, cuda_stream)                                              \
    X(cuda_error, cudaStreamWaitEvent, cuda_stream, cuda_event, unsigned)                          \
    X(cuda_error, cudaEventCreateWithFlags, cuda_event *, unsigned)                                \
    X(cuda_error, cudaEventDestroy, cuda_event)                                                    \
    X(cuda_error, cudaEventRecord, cuda_event, cuda_stream)                                        \
    X(cuda_error, cudaEventSynchronize, cuda_event)

/* The runtime cannot tell a thread on GPU 0 from one with no context. The driver can. */
#define CUDA_DRIVER_FUNCTIONS(X)                                                                   \
    X(cuda_error, cuCtxGetCurrent, cuda_context *)                                                 \
    X(cuda_error, cuCtxSetCurrent, cuda_context)

#define CUDA_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct cuda_functions {
    CUDA_RUNTIME_FUNCTIONS(CUDA_POINTER)
    CUDA_DRIVER_FUNCTIONS(CUDA_POINTER)
} cuda_functions;
#undef CUDA_POINTER

#endif
