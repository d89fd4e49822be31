/* The system calls that take a path: finds the file that each means, for files.c. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>

#include "runtime/worker/guard/tracer.h"

enum { NO_ARGUMENT = -1 };

/* Gives the absolute path, with its folder resolved. False for one that cannot be read, or that
 * names no ordinary file. */
static bool path_at(const task *own, int folder_at, int name_at, char path[PATH_MAX])
{
    char name[PATH_MAX];
    char whole[2 * PATH_MAX] = "";
    if (!tracee_read_string(own->id, own->call.arguments[name_at], name, sizeof name) || !*name) {
        return false;
    }
    if (name[0] != '/') {
        descriptor_path(own->id, folder_at == NO_ARGUMENT ? AT_FDCWD : number_at(own, folder_at),
                        whole, PATH_MAX);
    }
    size_t size = strlen(whole);
    size += (size_t)snprintf(whole + size, sizeof whole - size, size ? "/%s" : "%s", name);
    while (size > 1 && whole[size - 1] == '/') {
        whole[--size] = '\0';
    }
    char *last = strrchr(whole, '/');
    bool is_special = strncmp(whole, "/proc/", strlen("/proc/")) == 0 ||
                      (strncmp(whole, "/dev/", strlen("/dev/")) == 0 &&
                       strncmp(whole, "/dev/shm/", strlen("/dev/shm/")) != 0);
    if (!last || is_special) {
        return false;
    }
    *last = '\0';
    const char *folder = last != whole && realpath(whole, name) ? name : whole;
    return snprintf(path, PATH_MAX, "%s/%s", folder, last + 1) < PATH_MAX;
}

typedef enum path_action {
    OPEN,
    CREATE,
    MAKE_FOLDER,
    MAKE,
    REMOVE,
    RENAME,
    TRUNCATE,
    CHANGE_MODE,
    SET_TIMES,
    LOOK,
} path_action;

static const struct path_call {
    long number;
    path_action action;
    int folder_at;
    int name_at;
} path_calls[] = {
    {SYS_openat, OPEN, 0, 1},
    {SYS_mkdirat, MAKE_FOLDER, 0, 1},
    {SYS_mknodat, MAKE, 0, 1},
    {SYS_linkat, MAKE, 2, 3},
    {SYS_symlinkat, MAKE, 1, 2},
    {SYS_unlinkat, REMOVE, 0, 1},
    {SYS_renameat, RENAME, 0, 1},
    {SYS_renameat2, RENAME, 0, 1},
    {SYS_truncate, TRUNCATE, NO_ARGUMENT, 0},
    {SYS_fchmodat, CHANGE_MODE, 0, 1},
    {SYS_fchownat, CHANGE_MODE, 0, 1},
    {SYS_utimensat, SET_TIMES, 0, 1},
    {SYS_newfstatat, LOOK, 0, 1},
    {SYS_statx, LOOK, 0, 1},
    {SYS_faccessat, LOOK, 0, 1},
    {CALL_FACCESSAT2, LOOK, 0, 1},
    {CALL_FCHMODAT2, CHANGE_MODE, 0, 1},
#ifdef SYS_open
    {SYS_stat, LOOK, NO_ARGUMENT, 0},
    {SYS_lstat, LOOK, NO_ARGUMENT, 0},
    {SYS_access, LOOK, NO_ARGUMENT, 0},
    {SYS_open, OPEN, NO_ARGUMENT, 0},
    {SYS_creat, CREATE, NO_ARGUMENT, 0},
    {SYS_mkdir, MAKE_FOLDER, NO_ARGUMENT, 0},
    {SYS_mknod, MAKE, NO_ARGUMENT, 0},
    {SYS_link, MAKE, NO_ARGUMENT, 1},
    {SYS_symlink, MAKE, NO_ARGUMENT, 1},
    {SYS_unlink, REMOVE, NO_ARGUMENT, 0},
    {SYS_rmdir, REMOVE, NO_ARGUMENT, 0},
    {SYS_rename, RENAME, NO_ARGUMENT, 0},
    {SYS_chmod, CHANGE_MODE, NO_ARGUMENT, 0},
    {SYS_chown, CHANGE_MODE, NO_ARGUMENT, 0},
    {SYS_lchown, CHANGE_MODE, NO_ARGUMENT, 0},
#endif
};

/* The time of the last access is let through, since any read may set it. */
static bool sets_modification_time(const task *own)
{
    struct timespec times[2];
    return !tracee_read(own->id, own->call.arguments[2], times, sizeof times) ||
           times[1].tv_nsec != UTIME_OMIT;
}

static bool removes_folder(const task *own)
{
#ifdef SYS_rmdir
    if (own->call.number == SYS_rmdir) {
        return true;
    }
#endif
    return own->call.number == SYS_unlinkat && (number_at(own, 2) & AT_REMOVEDIR);
}

static bool may_replace(const task *own)
{
    return own->call.number != SYS_renameat2 ||
           !(number_at(own, 4) & (RENAME_NOREPLACE | RENAME_EXCHANGE));
}

static void act_on_path(tracer *self, task *own, const struct path_call *call)
{
    char path[PATH_MAX];
    char other[PATH_MAX];
    int next = call->name_at + 1;
    bool has_folders = call->folder_at != NO_ARGUMENT;
    if ((call->action == LOOK && !self->has_shadows) ||
        !path_at(own, call->folder_at, call->name_at, path)) {
        return;
    }
    switch (call->action) {
    case OPEN:
    case CREATE:
        files_open(self, own, path, call->name_at, call->action == OPEN ? next : NO_ARGUMENT);
        break;
    case MAKE_FOLDER:
    case MAKE:
        files_make(self, own, path, call->action == MAKE_FOLDER && number_at(own, next) == S_IRWXU);
        break;
    case REMOVE:
        files_remove(self, own, path, removes_folder(own));
        break;
    case RENAME:
        if (path_at(own, has_folders ? next : NO_ARGUMENT, next + has_folders, other)) {
            files_rename(self, own, path, other, may_replace(own));
        }
        break;
    case TRUNCATE:
        files_truncate(self, own, path, (off_t)own->call.arguments[next]);
        break;
    case SET_TIMES:
        if (sets_modification_time(own)) {
            files_set_times(self, own, path);
        }
        break;
    case LOOK:
        files_look(self, own, path, call->name_at);
        break;
    case CHANGE_MODE:
        files_change_mode(self, own, path);
        break;
    }
}

bool paths_enter(tracer *self, task *own)
{
    for (size_t i = 0; i < sizeof path_calls / sizeof path_calls[0]; i++) {
        if (path_calls[i].number == own->call.number) {
            act_on_path(self, own, &path_calls[i]);
            return true;
        }
    }
    return false;
}
