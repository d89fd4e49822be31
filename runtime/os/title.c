#include "runtime/os/title.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/os/proc.h"

/* Fields of /proc/PID/stat, as proc(5) numbers them. */
enum { CODE = 26, STACK = 28, DATA = 45, HEAP = 47, ARGUMENTS = 48, VARIABLES = 50, FIELDS = 52 };
enum { LONGEST_TITLE = 128 };

static bool read_layout(struct prctl_mm_map *map)
{
    char content[2048];
    uint64_t fields[FIELDS] = {0};
    const char *at =
        read_text(content, sizeof content, "/proc/self/stat") ? strrchr(content, ')') : NULL;
    for (size_t i = 3; i < FIELDS && at && (at = strchr(at + 1, ' ')); i++) {
        fields[i] = strtoull(at, NULL, 10);
    }
    *map = (struct prctl_mm_map){.start_code = fields[CODE],
                                 .end_code = fields[CODE + 1],
                                 .start_data = fields[DATA],
                                 .end_data = fields[DATA + 1],
                                 .start_brk = fields[HEAP],
                                 .brk = (uint64_t)syscall(SYS_brk, 0),
                                 .start_stack = fields[STACK],
                                 .arg_start = fields[ARGUMENTS],
                                 .arg_end = fields[ARGUMENTS + 1],
                                 .env_start = fields[VARIABLES],
                                 .env_end = fields[VARIABLES + 1],
                                 .exe_fd = UINT32_MAX};
    return map->arg_end > map->arg_start;
}

/* The old command line stays as it is, since it is often too short and a library may still read it
 * through argv. */
void title_set(const char *name, const char *format, ...)
{
    /* The kernel reads it only from memory that no file backs. */
    static char *title;
    prctl(PR_SET_NAME, name);
    title = title ? title : malloc(LONGEST_TITLE);
    struct prctl_mm_map map;
    if (!title || !read_layout(&map)) {
        return;
    }
    int size = snprintf(title, LONGEST_TITLE, "%s ", name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(title + size, (size_t)(LONGEST_TITLE - size), format, arguments);
    va_end(arguments);
    map.arg_start = (uintptr_t)title;
    map.arg_end = map.arg_start + strlen(title) + 1;
    prctl(PR_SET_MM, PR_SET_MM_MAP, &map, sizeof map, 0);
}
