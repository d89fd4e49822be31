/* EGL's list of devices for the double: a software renderer, and then the GPUs in reverse. */
#include <stdint.h>
#include <string.h>

#include "tests/gpu/double.h"

enum { DEVICES = 5, EGL_SUCCESS = 0x3000, EGL_EXTENSIONS = 0x3055, EGL_CUDA_DEVICE_NV = 0x323A };

static int gpu_of_device[DEVICES] = {-1, 3, 2, 1, 0};

static unsigned list_devices(int most, int **devices, int *count)
{
    for (*count = 0; *count < DEVICES && *count < most; ++*count) {
        devices[*count] = &gpu_of_device[*count];
    }
    return 1;
}

static const char *get_text(const int *gpu, int name)
{
    const char *extensions =
        *gpu < 0 ? "EGL_MESA_device_software" : "EGL_NV_device_cuda EGL_EXT_device_drm";
    return name == EGL_EXTENSIONS ? extensions : NULL;
}

static unsigned get_number(const int *gpu, int name, intptr_t *value)
{
    *value = 0;
    return name == EGL_CUDA_DEVICE_NV && *gpu == double_masked_gpu();
}

/* A display is its device, so that a test can tell which was chosen. */
static const int *get_display(unsigned platform, const int *gpu, const int *attributes)
{
    (void)platform, (void)attributes;
    return gpu;
}

unsigned eglInitialize(const int *display, const int *major, const int *minor)
{
    (void)major, (void)minor;
    return *display >= 0;
}

const char *eglQueryString(const int *display, int name)
{
    (void)display;
    return name == EGL_EXTENSIONS ? "EGL_EXT_device_base" : "1.5";
}

int eglGetError(void)
{
    return EGL_SUCCESS;
}

typedef void (*function)(void);

function eglGetProcAddress(const char *name)
{
    return strcmp(name, "eglQueryDevicesEXT") == 0         ? (function)list_devices
           : strcmp(name, "eglQueryDeviceStringEXT") == 0  ? (function)get_text
           : strcmp(name, "eglQueryDeviceAttribEXT") == 0  ? (function)get_number
           : strcmp(name, "eglGetPlatformDisplayEXT") == 0 ? (function)get_display
                                                           : NULL;
}
