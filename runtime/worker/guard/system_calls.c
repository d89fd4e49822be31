/* Which system calls reach outside a process, and what becomes of each in a replay. */
#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "runtime/worker/guard/tracer.h"

enum { NO_ARGUMENT = -1 };

typedef enum target {
    TARGET_OWN,     /* made by the replacement, or of no consequence */
    TARGET_CONSOLE, /* the standard output or error */
    TARGET_FILE,
    TARGET_PEER, /* a pipe, a socket or a device with someone else at its other end */
} target;

static int number_at(const task *own, int place)
{
    return (int)own->call.arguments[place];
}

static bool is_outside_socket(const tracer *self, file_id id)
{
    FOR_EACH (const file_id, known, &self->outside) {
        if (is_same_file(*known, id)) {
            return true;
        }
    }
    return false;
}

static target target_of(const tracer *self, const task *own, int number, struct stat *file)
{
    if (!stat_descriptor(own->id, number, file) || (file->st_mode & S_IFMT) == 0 ||
        is_stateless_device(file->st_mode, file->st_rdev)) {
        return TARGET_OWN;
    }
    bool was_open = false;
    FOR_EACH (const descriptor, old, &self->open_at_start) {
        if (is_same_file(old->id, file_id_of(file))) {
            if (old->number == self->stack_file) {
                return TARGET_OWN;
            }
            if (old->number == STDOUT_FILENO || old->number == STDERR_FILENO) {
                return TARGET_CONSOLE;
            }
            was_open = true;
        }
    }
    if (S_ISREG(file->st_mode)) {
        bool is_nameless = file->st_nlink == 0 && !was_open;
        return is_nameless || files_is_own(self, file) ? TARGET_OWN : TARGET_FILE;
    }
    if (S_ISSOCK(file->st_mode)) {
        return was_open || is_outside_socket(self, file_id_of(file)) ? TARGET_PEER : TARGET_OWN;
    }
    char path[sizeof "/dev/nvidia"];
    descriptor_path(own->id, number, path, sizeof path);
    bool is_private = S_ISDIR(file->st_mode) || strncmp(path, "pipe:", strlen("pipe:")) == 0 ||
                      strncmp(path, "/dev/dri/", strlen("/dev/dri/")) == 0 ||
                      strcmp(path, "/dev/nvidia") == 0 || files_is_own(self, file);
    return was_open || !is_private ? TARGET_PEER : TARGET_OWN;
}

/* Stops the replay, with `reason` and the descriptor's path as the reason. */
static _Noreturn void stop_over(tracer *self, const task *own, int number, const char *reason)
{
    char path[PATH_MAX];
    descriptor_path(own->id, number, path, sizeof path);
    tracer_stop(self, "%s %s", reason, path);
}

static void talk(tracer *self, const task *own, int number)
{
    if (!self->page->may_talk) {
        stop_over(self, own, number, "talked to another process or a device, through");
    }
}

/* True for a file whose time says nothing about a result. Also gives its path. */
static bool is_cache(const task *own, int number, char path[PATH_MAX])
{
    descriptor_path(own->id, number, path, PATH_MAX);
    return strstr(path, "/__pycache__/") || strstr(path, "/mesa_shader_cache") ||
           strncmp(path, "/proc/", strlen("/proc/")) == 0 ||
           strncmp(path, "/sys/", strlen("/sys/")) == 0;
}

/* Reading and writing */

static int64_t total_size(const task *own)
{
    int64_t total = 0;
    struct iovec part;
    for (uint64_t i = 0;
         i < own->call.arguments[2] &&
         tracee_read(own->id, own->call.arguments[1] + i * sizeof part, &part, sizeof part);
         i++) {
        total += (int64_t)part.iov_len;
    }
    return total;
}

/* Skips a write, since the file has these bytes already. The offset still moves on, unless others
 * share it. */
static void write_bytes(tracer *self, task *own, int64_t size, bool moves_offset)
{
    struct stat file = {0};
    int number = number_at(own, 0);
    target kind = target_of(self, own, number, &file);
    if (kind == TARGET_PEER) {
        talk(self, own, number);
    } else if (kind != TARGET_OWN ||
               (size > 0 && S_ISREG(file.st_mode) && files_skip_write(self, own, &file))) {
        task_fake_result(own, size);
        descriptor used = {number, S_IFREG, 0, file_id_of(&file)};
        if (kind == TARGET_FILE && moves_offset && !inherits_descriptor(self->inherited, &used)) {
            task_rewrite(own,
                         &(system_call){.number = SYS_lseek,
                                        .arguments = {(uint64_t)number, (uint64_t)size, SEEK_CUR}});
        }
    }
}

/* For writes whose result cannot be faked. */
static void write_opaquely(tracer *self, const task *own, int number)
{
    struct stat file;
    target kind = target_of(self, own, number, &file);
    if (kind == TARGET_PEER) {
        talk(self, own, number);
    } else if (kind != TARGET_OWN) {
        stop_over(self, own, number, "copied data into");
    }
}

/* A file holds what it held at the death, which may not be what this command first read. */
static void read_bytes(tracer *self, const task *own, int number)
{
    struct stat file;
    target kind = target_of(self, own, number, &file);
    if (kind == TARGET_PEER && self->is_replaying) {
        talk(self, own, number);
    }
    char path[PATH_MAX];
    if (kind != TARGET_FILE || !files_has_changed(self, &file) || is_cache(own, number, path)) {
        return;
    }
    names_add(&self->page->changed, path);
    if (!self->is_replaying) {
        return;
    }
    names_add(&self->stale_reads, path);
    /* A database would read its own later writes, and go on to corrupt the file. */
    if ((descriptor_flags(own->id, number, NULL) & O_ACCMODE) == O_RDWR) {
        stop_over(self, own, number, "read back what it had since written to");
    }
}

static void resize(tracer *self, task *own, off_t size)
{
    struct stat file;
    char path[PATH_MAX];
    if (target_of(self, own, number_at(own, 0), &file) == TARGET_FILE) {
        descriptor_path(own->id, number_at(own, 0), path, sizeof path);
        files_truncate(self, own, path, size);
    }
}

/* Memory */

static void map(tracer *self, const task *own)
{
    struct stat file;
    guard_page *page = self->page;
    int flags = number_at(own, 3);
    int number = number_at(own, 4);
    char path[PATH_MAX];
    if ((flags & MAP_ANONYMOUS) || target_of(self, own, number, &file) != TARGET_FILE ||
        is_cache(own, number, path)) {
        return;
    }
    if (!(flags & MAP_SHARED) || !(number_at(own, 2) & PROT_WRITE)) {
        read_bytes(self, own, number);
    } else if (self->is_replaying) {
        stop_over(self, own, number, "mapped, in order to write to it,");
    } else if (page->mapped_count < MAX_OUTSIDE_RANGES) {
        page->mapped[page->mapped_count++] = file_id_of(&file);
    }
}

static bool is_private_for_now(const tracer *self, const task *own, uint64_t address)
{
    const guard_page *page = self->page;
    for (size_t i = 0; i < page->range_count; i++) {
        if (address - (uintptr_t)page->ranges[i].start < page->ranges[i].size) {
            return syscall(SYS_tgkill, self->worker, own->id, 0) == 0;
        }
    }
    return false;
}

/* Sockets */

static void mark_outside(tracer *self, const task *own, int number)
{
    struct stat file;
    if (stat_descriptor(own->id, number, &file) && !is_outside_socket(self, file_id_of(&file))) {
        buffer_append(&self->outside, (file_id[]){file_id_of(&file)}, sizeof(file_id));
    }
}

static void address(tracer *self, const task *own, uint64_t where, uint64_t size)
{
    char name[PATH_MAX];
    if (where && sockets_reach_outside(self, own, where, (socklen_t)size, name)) {
        mark_outside(self, own, number_at(own, 0));
        if (self->is_replaying && !self->page->may_talk) {
            tracer_stop(self, "talked to %s", name);
        }
    }
}

static void send_message(tracer *self, task *own)
{
    struct msghdr message;
    if (own->call.number == SYS_sendto) {
        address(self, own, own->call.arguments[4], own->call.arguments[5]);
    } else if (tracee_read(own->id, own->call.arguments[1], &message, sizeof message)) {
        address(self, own, (uintptr_t)message.msg_name, message.msg_namelen);
    }
    if (self->is_replaying) {
        write_opaquely(self, own, number_at(own, 0));
    }
}

/* Paths */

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
    {SYS_newfstatat, LOOK, 0, 1},
    {SYS_statx, LOOK, 0, 1},
    {SYS_faccessat, LOOK, 0, 1},
#ifdef SYS_faccessat2
    {SYS_faccessat2, LOOK, 0, 1},
#endif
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
        files_remove(self, own, path);
        break;
    case RENAME:
        if (path_at(own, has_folders ? next : NO_ARGUMENT, next + has_folders, other)) {
            files_rename(self, own, path, other);
        }
        break;
    case TRUNCATE:
        files_truncate(self, own, path, (off_t)own->call.arguments[next]);
        break;
    case LOOK:
        files_look(self, own, path, call->name_at);
        break;
    case CHANGE_MODE:
        files_change_mode(self, own, path);
        break;
    }
}

/* The rest */

static void enter_in_replay(tracer *self, task *own)
{
    const uint64_t *arguments = own->call.arguments;
    int futex_op = number_at(own, 1) & ~FUTEX_CLOCK_REALTIME;
    switch (own->call.number) {
    case SYS_write:
    case SYS_pwrite64:
        write_bytes(self, own, (int64_t)arguments[2], own->call.number == SYS_write);
        break;
    case SYS_writev:
    case SYS_pwritev:
    case SYS_pwritev2:
        write_bytes(self, own, total_size(own), own->call.number == SYS_writev);
        break;
    case SYS_fallocate:
    case SYS_fchmod:
    case SYS_fchown:
        write_bytes(self, own, 0, false);
        break;
    case SYS_sendfile:
        read_bytes(self, own, number_at(own, 1));
        write_opaquely(self, own, number_at(own, 0));
        break;
    case SYS_splice:
    case SYS_copy_file_range:
        read_bytes(self, own, number_at(own, 0));
        write_opaquely(self, own, number_at(own, 2));
        break;
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
        read_bytes(self, own, number_at(own, 0));
        break;
    case SYS_kill:
        if (arguments[1] != 0 && number_at(own, 0) > 0 && !find_task(self, number_at(own, 0))) {
            task_fake_result(own, 0);
        }
        break;
    case SYS_futex:
        if ((futex_op == FUTEX_WAIT || futex_op == FUTEX_WAIT_BITSET) &&
            is_private_for_now(self, own, arguments[0])) {
            tracer_stop(self, "waited for another process, on a lock that they share");
        }
        break;
    case SYS_munmap:
        if (is_private_for_now(self, own, arguments[0])) {
            tracer_stop(self, "let go of memory that it shares with another process");
        }
        break;
    case SYS_mq_timedsend:
    case SYS_mq_timedreceive:
    case SYS_msgsnd:
    case SYS_msgrcv:
    case SYS_io_submit:
#ifdef SYS_io_uring_enter
    case SYS_io_uring_enter:
#endif
        if (!self->page->may_talk) {
            tracer_stop(self, "talked through a message queue or asynchronous I/O");
        }
        break;
    default:
        break;
    }
}

void calls_enter(tracer *self, task *own)
{
    for (size_t i = 0; i < sizeof path_calls / sizeof path_calls[0]; i++) {
        if (path_calls[i].number == own->call.number) {
            act_on_path(self, own, &path_calls[i]);
            return;
        }
    }
    switch (own->call.number) {
    case SYS_read:
    case SYS_readv:
    case SYS_pread64:
    case SYS_preadv:
    case SYS_preadv2:
        read_bytes(self, own, number_at(own, 0));
        break;
    case SYS_ftruncate:
        resize(self, own, (off_t)own->call.arguments[1]);
        break;
    case SYS_mmap:
        map(self, own);
        break;
    case SYS_connect:
        address(self, own, own->call.arguments[1], own->call.arguments[2]);
        break;
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg:
        send_message(self, own);
        break;
    case SYS_accept:
    case SYS_accept4:
        own->is_accepting = true;
        break;
    default:
        if (self->is_replaying) {
            enter_in_replay(self, own);
        }
    }
}

void calls_exit(tracer *self, task *own)
{
    if (own->creating) {
        files_record_created(self, own, tracee_get_result(own->id) >= 0);
    } else if (own->is_accepting && !self->has_own_client) {
        mark_outside(self, own, (int)tracee_get_result(own->id));
    }
}
