/* The calling thread's latest CUDA failure, for vecenv_device_error. */
#ifndef RUNTIME_CUDA_ERRORS_H
#define RUNTIME_CUDA_ERRORS_H

#include "runtime/cuda/embed.h"

/* Sets the thread's message, and returns the status. */
__attribute__((format(printf, 2, 3))) vecenv_status gpu_fail(vecenv_status status,
                                                             const char *format, ...);

/* "; CUDA_VISIBLE_DEVICES is ...", or nothing. Valid until the thread's next call. */
const char *gpu_mask_remark(void);

#endif
