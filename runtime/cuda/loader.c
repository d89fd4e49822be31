/* Finds a CUDA runtime that the driver can run, or says why there is none. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda/errors.h"
#include "runtime/cuda/loader.h"
#include "runtime/os/proc.h"

#define DRIVER "libcuda.so.1"
#define SYSTEM_RUNTIMES "libcudart.so.13:libcudart.so.12:libcudart.so.11.0"
#define RENAMED "/libcudart-"
#define TOOLKIT "/usr/local/cuda/lib64/"
#define TOOLKIT_RUNTIMES                                                                           \
    TOOLKIT "libcudart.so.13:" TOOLKIT "libcudart.so.12:" TOOLKIT "libcudart.so.11.0"

/* The versions that abi.h has been checked against. */
enum { OLDEST_MAJOR = 11, NEWEST_MAJOR = 13 };

typedef struct runtime {
    cuda_functions cuda;
    int major;          /* 0 until one is found */
    int driver_version; /* 1000 * major + 10 * minor; 0 with no driver */
    pid_t owner;
    char path[PATH_MAX];
} runtime;

/* Set once. Its libraries are never unloaded. */
static _Atomic(runtime *) loaded;

#define LOOK_UP(result, name, ...) is_whole &= (*(void **)&cuda->name = dlsym(library, #name)) != 0;

static bool look_up_runtime(void *library, cuda_functions *cuda)
{
    bool is_whole = true;
    CUDA_RUNTIME_FUNCTIONS(LOOK_UP)
    return is_whole;
}

static bool look_up_driver(int flags, cuda_functions *cuda)
{
    void *library = dlopen(DRIVER, RTLD_NOW | flags);
    bool is_whole = library != NULL;
    if (library) {
        CUDA_DRIVER_FUNCTIONS(LOOK_UP)
    }
    return is_whole;
}

/* Tries each of the paths, and leaves in `best` the last that loaded. True if the search can
 * stop. */
static bool try_runtimes(const char *paths, int flags, runtime *best)
{
    while (paths && *paths) {
        runtime next = {0};
        size_t length = strcspn(paths, ":");
        snprintf(next.path, sizeof next.path, "%.*s", (int)length, paths);
        paths += length + (paths[length] == ':');
        const char *name = strrchr(next.path, '/');
        const char *suffix = strstr(name ? name : next.path, ".so.");
        next.major = suffix ? (int)strtol(suffix + strlen(".so."), NULL, 10) : 0;
        bool is_known = next.major >= OLDEST_MAJOR && next.major <= NEWEST_MAJOR;
        void *library = is_known ? dlopen(next.path, RTLD_NOW | flags) : NULL;
        if (library && look_up_runtime(library, &next.cuda)) {
            next.cuda.cudaDriverGetVersion(&next.driver_version);
            *best = next;
            if (next.driver_version == 0 || next.major <= next.driver_version / 1000) {
                return true;
            }
        }
    }
    return false;
}

/* A wheel may bundle its runtime under a name such as libcudart-d0da41ae.so.11.0. */
static int add_if_renamed(struct dl_phdr_info *library, size_t size, void *paths)
{
    (void)size;
    const char *name = strrchr(library->dlpi_name, '/');
    size_t used = strlen(paths);
    if (name && strncmp(name, RENAMED, strlen(RENAMED)) == 0) {
        snprintf((char *)paths + used, PATH_MAX - used, ":%s", library->dlpi_name);
    }
    return 0;
}

static vecenv_status no_driver(void)
{
    return gpu_fail(VECENV_E_DEVICE,
                    "there is no NVIDIA driver: " DRIVER " is missing, or is a stub. Check that "
                    "nvidia-smi works; a container must be given the GPUs when it is started.");
}

static vecenv_status explain(const runtime *self, cuda_error error)
{
    self->cuda.cudaGetLastError();
    if (self->driver_version == 0 || error == CUDA_STUB_DRIVER) {
        return no_driver();
    }
    if (error == CUDA_DRIVER_TOO_OLD) {
        return gpu_fail(VECENV_E_DEVICE,
                        "the NVIDIA driver is too old: it runs CUDA %d.%d at most, and %s is of "
                        "CUDA %d. Update the driver, or install an older runtime.",
                        self->driver_version / 1000, self->driver_version % 1000 / 10, self->path,
                        self->major);
    }
    if (error == CUDA_NO_DEVICE) {
        return gpu_fail(VECENV_E_DEVICE, "CUDA sees 0 GPUs%s", gpu_mask_remark());
    }
    return gpu_fail(VECENV_E_DEVICE, "CUDA could not start: %s (error %u).%s",
                    self->cuda.cudaGetErrorString(error), error,
                    error == CUDA_NOT_INITIALIZED
                        ? " It cannot in a process that was forked after its parent had used it."
                        : "");
}

static vecenv_status find(const char *runtimes, runtime *self)
{
    char present[PATH_MAX] = SYSTEM_RUNTIMES;
    dl_iterate_phdr(add_if_renamed, present);
    (void)(try_runtimes(present, RTLD_NOLOAD, self) || try_runtimes(runtimes, 0, self) ||
           try_runtimes(SYSTEM_RUNTIMES ":" TOOLKIT_RUNTIMES, 0, self));
    bool has_driver = look_up_driver(0, &self->cuda);
    if (self->major == 0 && has_driver) {
        return gpu_fail(VECENV_E_DEVICE,
                        "there is no CUDA runtime: none of " SYSTEM_RUNTIMES " could be loaded. "
                        "Install the CUDA toolkit, or `pip install nvidia-cuda-runtime-cu12`.");
    }
    if (self->major == 0) {
        return no_driver();
    }
    int count = 0;
    cuda_error error = self->cuda.cudaGetDeviceCount(&count);
    if (error) {
        return explain(self, error);
    }
    return has_driver ? VECENV_OK : no_driver();
}

vecenv_status cuda_load(const char *runtimes, const cuda_functions **cuda)
{
    if (!atomic_load(&loaded)) {
        runtime *own = calloc(1, sizeof *own);
        if (!own) {
            return gpu_fail(VECENV_E_NO_MEMORY, "the learner ran out of memory");
        }
        vecenv_status status = find(runtimes, own);
        own->owner = own_pid();
        runtime *none = NULL;
        if (status != VECENV_OK || !atomic_compare_exchange_strong(&loaded, &none, own)) {
            free(own);
        }
        if (status != VECENV_OK) {
            return status;
        }
    }
    *cuda = cuda_if_ours();
    return *cuda ? VECENV_OK
                 : gpu_fail(VECENV_E_DEVICE,
                            "CUDA was started by process %d; a forked child cannot use it",
                            (int)atomic_load(&loaded)->owner);
}

const cuda_functions *cuda_if_ours(void)
{
    const runtime *self = atomic_load(&loaded);
    return self && self->owner == own_pid() ? &self->cuda : NULL;
}

bool vecenv_cuda_is_started(void)
{
    cuda_functions cuda;
    cuda_context context;
    return atomic_load(&loaded) ||
           (look_up_driver(RTLD_NOLOAD, &cuda) && cuda.cuCtxGetCurrent(&context) == 0);
}
