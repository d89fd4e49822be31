/* What `ps` and `top` call a process. */
#ifndef RUNTIME_OS_TITLE_H
#define RUNTIME_OS_TITLE_H

/* Before the process starts a thread. `name` has at most 15 characters, and the rest is formatted
 * after it, if the kernel lets us move the command line. */
__attribute__((format(printf, 2, 3))) void title_set(const char *name, const char *format, ...);

#endif
