/* For language bindings: the heap of this process. */
#ifndef RUNTIME_OS_EMBED_H
#define RUNTIME_OS_EMBED_H

/* Gives the heap's free pages back to the kernel, but for up to 64 MiB that glibc keeps at the top
 * of each arena after the first. */
void vecenv_trim_heap(void);

#endif
