/* What a pool would find on this machine, read as the pool reads it. */
#include "runtime/monitor/embed.h"

#include "ipc/segment.h"
#include "runtime/cuda/gpu.h"
#include "runtime/os/cores.h"
#include "runtime/os/memory.h"
#include "runtime/os/proc.h"

vecenv_machine vecenv_survey(const char *root)
{
    cores cpu = cores_find(root);
    memory_scope scope;
    memory_scope_find(&scope, root);
    memory_facts room = memory_headroom(&scope);
    int segment = segment_create("vecenv-survey");
    bool has_memfd = segment_is_memfd(segment);
    descriptor_close(&segment);
    return (vecenv_machine){
        .allowed_cores = cpu.allowed,
        .usable_cores = cores_usable(cpu),
        .cpu_quota = cpu.quota,
        .memory_total = room.total,
        .memory_left = room.left,
        .memory_is_limited = room.is_container,
        .oom_takes_group = memory_oom_takes_group(&scope),
        .has_memfd = has_memfd,
        .proc_is_emulated = proc_is_emulated(),
    };
}

vecenv_status vecenv_survey_gpus(const char *runtimes, int *count, int *driver_version)
{
    gpu_scope asking = {0};
    asking.status = cuda_load(runtimes, &asking.cuda);
    if (asking.status == VECENV_OK && GPU_CALL(&asking, cudaGetDeviceCount, count)) {
        GPU_CALL(&asking, cudaDriverGetVersion, driver_version);
    }
    return asking.status;
}
