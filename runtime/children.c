#include "runtime/children.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool read_stat(pid_t pid, char *state, pid_t *parent)
{
    char text[256];
    snprintf(text, sizeof text, "/proc/%d/stat", (int)pid);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return false;
    }
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    text[size > 0 ? size : 0] = '\0';
    /* "pid (name) state parent ...", where the name may hold anything. */
    const char *name_end = strrchr(text, ')');
    if (!name_end || strlen(name_end) < 5) {
        return false;
    }
    *state = name_end[2];
    *parent = (pid_t)strtol(name_end + 4, NULL, 10);
    return true;
}

char process_state(pid_t pid)
{
    char state = 0;
    pid_t parent;
    read_stat(pid, &state, &parent);
    return state;
}

static bool read_children_file(vecenv_buffer *pids)
{
    int file = open("/proc/thread-self/children", O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return false;
    }
    char text[4096];
    pid_t pid = 0;
    for (ssize_t size; (size = read(file, text, sizeof text)) > 0;) {
        for (ssize_t i = 0; i < size; i++) {
            if (text[i] != ' ') {
                pid = 10 * pid + (text[i] - '0');
            } else if (pid > 0) {
                buffer_append(pids, &pid, sizeof pid);
                pid = 0;
            }
        }
    }
    close(file);
    return true;
}

/* For kernels built without the children file. */
static void scan_all_processes(vecenv_buffer *pids)
{
    DIR *all = opendir("/proc");
    if (!all) {
        return;
    }
    pid_t self = getpid();
    for (const struct dirent *entry; (entry = readdir(all));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        pid_t parent;
        char state;
        if (pid > 0 && read_stat(pid, &state, &parent) && parent == self) {
            buffer_append(pids, &pid, sizeof pid);
        }
    }
    closedir(all);
}

void list_children(vecenv_buffer *pids)
{
    buffer_clear(pids);
    if (!read_children_file(pids)) {
        scan_all_processes(pids);
    }
}
