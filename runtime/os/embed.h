/* For language bindings: the heap and the signals of this process. */
#ifndef RUNTIME_OS_EMBED_H
#define RUNTIME_OS_EMBED_H

#include <stddef.h>

/* A space and a sentence that names this process's `ulimit -v` or `ulimit -d`, or else "". */
void vecenv_describe_address_space(char *out, size_t size);

/* Gives the heap's free pages back to the kernel, but for up to 64 MiB that glibc keeps at the top
 * of each arena after the first. */
void vecenv_trim_heap(void);

/* Makes this process outlive the signals of runtime/os/job_signals.h, in place of any handler that
 * it has. One that is ignored, as under nohup, stays so. They must be blocked meanwhile. */
void vecenv_catch_job_signals(void);

#endif
