/* Compiles only if our declarations agree with the real headers. The lint has none of them. */
#if defined(WITH_CUDA) || defined(WITH_DLPACK)
#include <stddef.h>
#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours " is not " #theirs);
#endif

#ifdef WITH_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "runtime/cuda/abi.h"

#define SAME_FUNCTION(result, name, ...)                                                           \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name);
CUDA_RUNTIME_FUNCTIONS(SAME_FUNCTION)
CUDA_DRIVER_FUNCTIONS(SAME_FUNCTION)

/* A name that the headers turn into another, such as a _v2, would be the wrong one to look up. */
#define SPELLING(name) #name
#define SAME_NAME(result, name, ...) SAME(sizeof(#name), sizeof(SPELLING(name)))
CUDA_RUNTIME_FUNCTIONS(SAME_NAME)
CUDA_DRIVER_FUNCTIONS(SAME_NAME)

SAME(CUDA_OUT_OF_MEMORY, cudaErrorMemoryAllocation)
SAME(CUDA_NOT_INITIALIZED, cudaErrorInitializationError)
SAME(CUDA_STUB_DRIVER, cudaErrorStubLibrary)
SAME(CUDA_DRIVER_TOO_OLD, cudaErrorInsufficientDriver)
SAME(CUDA_NO_DEVICE, cudaErrorNoDevice)
SAME(CUDA_TO_DEVICE, cudaMemcpyHostToDevice)
SAME(CUDA_TO_HOST, cudaMemcpyDeviceToHost)
SAME(CUDA_WITHIN_DEVICE, cudaMemcpyDeviceToDevice)
SAME(CUDA_STREAM_NON_BLOCKING, cudaStreamNonBlocking)
SAME(CUDA_EVENT_UNTIMED, cudaEventDisableTiming)
SAME(CUDA_LEGACY_STREAM, cudaStreamLegacy)
/* Flags are passed as 0. */
SAME(0, cudaHostAllocDefault | cudaHostRegisterDefault | cudaEventWaitDefault)
/* gpu_probe.py and placement.py */
SAME(34, CUDA_ERROR_STUB_LIBRARY)
SAME(100, CUDA_ERROR_NO_DEVICE)
SAME(101, CUDA_ERROR_INVALID_DEVICE)
#endif

#ifdef WITH_DLPACK
#include "runtime/cuda/embed.h"
#include <dlpack.h>

#define SAME_FIELD(ours, our_field, theirs, their_field)                                           \
    SAME(offsetof(ours, our_field), offsetof(theirs, their_field))                                 \
    SAME(sizeof(((ours *)0)->our_field), sizeof(((theirs *)0)->their_field))

SAME(DLPACK_CUDA, kDLCUDA)
SAME(DLPACK_IS_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED)
SAME(1, DLPACK_MAJOR_VERSION)
SAME_FIELD(dlpack_tensor, data, DLTensor, data)
SAME_FIELD(dlpack_tensor, device_type, DLTensor, device.device_type)
SAME_FIELD(dlpack_tensor, device_id, DLTensor, device.device_id)
SAME_FIELD(dlpack_tensor, ndim, DLTensor, ndim)
SAME_FIELD(dlpack_tensor, dtype.code, DLTensor, dtype.code)
SAME_FIELD(dlpack_tensor, dtype.bits, DLTensor, dtype.bits)
SAME_FIELD(dlpack_tensor, dtype.lanes, DLTensor, dtype.lanes)
SAME_FIELD(dlpack_tensor, shape, DLTensor, shape)
SAME_FIELD(dlpack_tensor, strides, DLTensor, strides)
SAME_FIELD(dlpack_tensor, byte_offset, DLTensor, byte_offset)
SAME_FIELD(dlpack_legacy, tensor, DLManagedTensor, dl_tensor)
SAME_FIELD(dlpack_legacy, manager, DLManagedTensor, manager_ctx)
SAME_FIELD(dlpack_legacy, deleter, DLManagedTensor, deleter)
SAME_FIELD(dlpack_versioned, major, DLManagedTensorVersioned, version.major)
SAME_FIELD(dlpack_versioned, minor, DLManagedTensorVersioned, version.minor)
SAME_FIELD(dlpack_versioned, manager, DLManagedTensorVersioned, manager_ctx)
SAME_FIELD(dlpack_versioned, deleter, DLManagedTensorVersioned, deleter)
SAME_FIELD(dlpack_versioned, flags, DLManagedTensorVersioned, flags)
SAME_FIELD(dlpack_versioned, tensor, DLManagedTensorVersioned, dl_tensor)
#endif
