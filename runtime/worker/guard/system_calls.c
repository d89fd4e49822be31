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

typedef enum target {
    TARGET_OWN,     /* made by the replacement, or of no consequence */
    TARGET_CONSOLE, /* the standard output or error */
    TARGET_FILE,
    TARGET_PEER, /* a pipe, a socket or a device with someone else at its other end */
} target;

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
        return was_open || has_file_id(&self->outside, file_id_of(file)) ? TARGET_PEER : TARGET_OWN;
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
        descriptor used = {number, S_IFREG, 0, file_id_of(&file)};
        /* A live env's open file does not have these bytes, and must go on from where it is. */
        bool is_held = kind == TARGET_FILE && has_file_id(&self->held_files, used.id);
        if (is_held && size > 0 && !writes_text(own)) {
            stop_over(self, own, number, "left a gap in");
        }
        task_fake_result(own, size);
        if (kind == TARGET_FILE && moves_offset && !is_held &&
            !inherits_descriptor(self->inherited, &used)) {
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
    if (stat_descriptor(own->id, number, &file) &&
        !has_file_id(&self->outside, file_id_of(&file))) {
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
    case SYS_utimensat:
        /* With no path, it is for the descriptor. */
        if (!arguments[1]) {
            write_bytes(self, own, 0, false);
        }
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
    case CALL_IO_URING_ENTER:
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
    if (paths_enter(self, own)) {
        return;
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
