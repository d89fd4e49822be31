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

/* The processes on the GPUs, listed on first use. Zero it first, and free `processes`. */
typedef struct gpu_processes {
    bool is_taken;
    vecenv_buffer processes;
} gpu_processes;

/* The process's memory on all GPUs together. 0 where NVML cannot tell, as in a container, where it
 * reports the host's pids. */
uint64_t gpu_bytes_of(gpu_processes *gpus, pid_t pid);

#endif
