/* A test double of CUDA's runtime and driver, with four GPUs whose memory is the host's.
 *
 * It does no queued work until something waits for that very work, so a missing wait gives wrong
 * values every time. What a real GPU would let pass in silence, it records as a violation.
 */
#ifndef TESTS_GPU_DOUBLE_H
#define TESTS_GPU_DOUBLE_H

#include "runtime/cuda/abi.h"

#define DOUBLE_DECLARE(result, name, ...) result name(__VA_ARGS__);
CUDA_RUNTIME_FUNCTIONS(DOUBLE_DECLARE)
CUDA_DRIVER_FUNCTIONS(DOUBLE_DECLARE)
cuda_error cuInit(unsigned flags);
cuda_error cuDeviceGet(int *device, int index);

/* Forgets the contexts, the violation and what was set below, but no allocation. */
void double_forget(void);
void double_set_driver(int version, int runtime_version);
void double_set_memory(size_t bytes);

/* The n-th call from now of that function fails; with NULL, of any that acquires or queues. */
void double_fail(const char *function, int n, cuda_error error);
int double_failure_is_due(void);

/* As after a kernel's fault: every later call that needs a context fails. */
void double_stick(cuda_error error);

/* The first, or "". */
const char *double_violation(void);

/* A bit for each GPU on which this process has made a context. */
unsigned double_contexts(void);

/* Allocations, registrations, streams and events. */
int double_live_objects(void);
int double_queued_copies(void);
int double_device_waits(void);
size_t double_pinned_bytes(void);

/* The index of the GPU that a mask of one entry names, or -1. */
int double_masked_gpu(void);

#endif
