/* Preloaded by old_system.py. It hides /proc/PID/smaps_rollup, which came with Linux 4.14. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (strstr(path, "/smaps_rollup")) {
        errno = ENOENT;
        return -1;
    }
    return openat(AT_FDCWD, path, flags, mode);
}
