#include "runtime/cuda/nvml.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>

#include "runtime/os/proc.h"

enum { NVML_SUCCESS = 0, MAX_PROCESSES = 4096 };

typedef int list_function(void *device, unsigned *count, nvml_process *processes);

static struct {
    bool is_usable;
    int (*init)(void);
    int (*count_devices)(unsigned *count);
    int (*get_device)(unsigned index, void **device);
    list_function *lists[2];
} nvml;

static bool find(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    memcpy(function, (const void *)&address, sizeof address);
    return address != NULL;
}

/* Some drivers of the 535 series fill a larger struct in the _v3 lists, and others lack them. */
static void load(void)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    nvml.is_usable =
        library && find(library, "nvmlInit_v2", (void *)&nvml.init) &&
        find(library, "nvmlDeviceGetCount_v2", (void *)&nvml.count_devices) &&
        find(library, "nvmlDeviceGetHandleByIndex_v2", (void *)&nvml.get_device) &&
        find(library, "nvmlDeviceGetComputeRunningProcesses_v2", (void *)&nvml.lists[0]) &&
        find(library, "nvmlDeviceGetGraphicsRunningProcesses_v2", (void *)&nvml.lists[1]) &&
        nvml.init() == NVML_SUCCESS;
}

/* A process that both computes and draws is in both lists, with the same memory. */
static void add_device(vecenv_buffer *processes, void *device)
{
    size_t first = processes->size / sizeof(nvml_process);
    for (size_t list = 0; list < 2; list++) {
        size_t before = processes->size / sizeof(nvml_process);
        unsigned count = MAX_PROCESSES;
        nvml_process *added = (nvml_process *)buffer_extend(processes, count * sizeof *added);
        if (!added || nvml.lists[list](device, &count, added) != NVML_SUCCESS) {
            count = 0;
        }
        processes->size = (before + count) * sizeof *added;
        const nvml_process *all = (const nvml_process *)processes->data;
        for (unsigned i = 0; i < count; i++) {
            for (size_t earlier = first; earlier < before; earlier++) {
                added[i].bytes = all[earlier].pid == added[i].pid ? 0 : added[i].bytes;
            }
        }
    }
}

static void take(gpu_processes *gpus)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    gpus->is_taken = true;
    unsigned count = 0;
    if (!nvml.is_usable || nvml.count_devices(&count) != NVML_SUCCESS) {
        return;
    }
    for (unsigned index = 0; index < count; index++) {
        void *device;
        if (nvml.get_device(index, &device) == NVML_SUCCESS) {
            add_device(&gpus->processes, device);
        }
    }
}

uint64_t gpu_bytes_of(gpu_processes *gpus, pid_t pid)
{
    /* This spares most runs the start of NVML, and keeps a host's pid from being taken for a
     * worker's. */
    if (process_descriptor(pid, "/nvidiactl") < 0) {
        return 0;
    }
    if (!gpus->is_taken) {
        take(gpus);
    }
    const nvml_process *all = (const nvml_process *)gpus->processes.data;
    uint64_t sum = 0;
    for (size_t i = 0; i < gpus->processes.size / sizeof *all; i++) {
        if (all[i].pid == (unsigned)pid && all[i].bytes == ULLONG_MAX) {
            return 0;
        }
        sum += all[i].pid == (unsigned)pid ? all[i].bytes : 0;
    }
    return sum;
}
