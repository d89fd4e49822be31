/* Finds the cgroup that a controller has this process in, under version 1 or 2. */
#ifndef RUNTIME_OS_CGROUP_H
#define RUNTIME_OS_CGROUP_H

#include <limits.h>
#include <stddef.h>

typedef struct cgroup {
    const char *root; /* goes before every path; "" but in tests */
    int version;      /* 0 if there is no such controller */
    char folder[PATH_MAX];
    size_t mount_size; /* of the part of the folder that is the mount point */
} cgroup;

void cgroup_find(cgroup *scope, const char *root, const char *controller);

/* To walk up the hierarchy. A level is the length of the prefix of `folder` that names a cgroup:
 * the process's own, then each ancestor's, then 0. */
size_t cgroup_own_level(const cgroup *scope);
size_t cgroup_level_above(const cgroup *scope, size_t level);

#endif
