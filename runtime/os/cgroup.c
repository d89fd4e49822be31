#include "runtime/os/cgroup.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static FILE *open_under(const char *root, const char *path)
{
    char whole[PATH_MAX];
    snprintf(whole, sizeof whole, "%s%s", root, path);
    return fopen(whole, "re");
}

static bool lists(char *names, const char *controller)
{
    for (const char *name; (name = strsep(&names, ",\n"));) {
        if (strcmp(name, controller) == 0) {
            return true;
        }
    }
    return false;
}

/* Lines are "id:controllers:path". A version 1 controller wins, as it does in the kernel. */
static int find_own_cgroup(const char *root, const char *controller, char path[PATH_MAX])
{
    FILE *file = open_under(root, "/proc/self/cgroup");
    int version = 0;
    for (char line[PATH_MAX]; file && version != 1 && fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        int found = !rest ? 0 : !*controllers ? 2 : lists(controllers, controller);
        if (found) {
            version = found;
            snprintf(path, PATH_MAX, "%s", strsep(&rest, "\n"));
        }
    }
    if (file) {
        fclose(file);
    }
    return version;
}

/* "id parent device root point options... - type source options" */
static bool match_mount(cgroup *scope, char *line, const char *controller, int version,
                        const char *path)
{
    char *tail = strstr(line, version == 2 ? " - cgroup2 " : " - cgroup ");
    if (!tail || (version == 1 && !lists(strrchr(tail, ' ') + 1, controller))) {
        return false;
    }
    const char *fields[5];
    for (size_t i = 0; i < 5; i++) {
        fields[i] = line ? strsep(&line, " ") : "";
    }
    /* In a container, the mount may show only the container's own part of the tree. */
    size_t hidden = strcmp(fields[3], "/") == 0 ? 0 : strlen(fields[3]);
    bool is_below =
        strncmp(path, fields[3], hidden) == 0 && path[hidden] == '/' && path[hidden + 1];
    snprintf(scope->folder, sizeof scope->folder, "%s%s%s", scope->root, fields[4],
             is_below ? path + hidden : "");
    scope->mount_size = strlen(scope->root) + strlen(fields[4]);
    return true;
}

void cgroup_find(cgroup *scope, const char *root, const char *controller)
{
    *scope = (cgroup){.root = root};
    char path[PATH_MAX];
    int version = find_own_cgroup(root, controller, path);
    FILE *file = version ? open_under(root, "/proc/self/mountinfo") : NULL;
    for (char line[2 * PATH_MAX]; file && !scope->version && fgets(line, sizeof line, file);) {
        scope->version = match_mount(scope, line, controller, version, path) ? version : 0;
    }
    if (file) {
        fclose(file);
    }
}

size_t cgroup_own_level(const cgroup *scope)
{
    return scope->version ? strlen(scope->folder) : 0;
}

size_t cgroup_level_above(const cgroup *scope, size_t level)
{
    const char *slash = level > scope->mount_size ? memrchr(scope->folder, '/', level) : NULL;
    return slash ? (size_t)(slash - scope->folder) : 0;
}
