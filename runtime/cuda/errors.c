#include "runtime/cuda/errors.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/os/text.h"

static _Thread_local char message[TEXT_SIZE];

vecenv_status gpu_fail(vecenv_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

const char *vecenv_device_error(void)
{
    return message;
}

const char *gpu_mask_remark(void)
{
    static _Thread_local char remark[512];
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    snprintf(remark, sizeof remark, "; CUDA_VISIBLE_DEVICES is \"%s\"", mask ? mask : "");
    return mask ? remark : "";
}
