/* The GPU memory of processes, from NVML, which makes no CUDA context. */
#ifndef RUNTIME_CUDA_NVML_H
#define RUNTIME_CUDA_NVML_H

#include <sys/types.h>

#include "ipc/buffer.h"

/* nvmlProcessInfo_v2_t */
typedef struct nvml_process {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance;
    unsigned compute_instance;
} nvml_process;

/* Zeroed at first, and freed with vecenv_buffer_free. */
typedef struct gpu_census {
    bool is_taken;
    vecenv_buffer processes;
} gpu_census;

/* On all GPUs together. 0 where NVML cannot tell, as in a container, where it has the host's pids.
 */
uint64_t gpu_bytes_of(gpu_census *census, pid_t pid);

#endif
