/* What a fork lacks, or shares with its worker: threads, children, descriptors and mappings. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "runtime/os/proc.h"
#include "runtime/worker/worker.h"

/* The main thread and the heartbeat. */
enum { OWN_THREADS = 2, PATH_SHOWN = 120 };

/* A file that the envs opened. A standby shares its offset with the worker, so must restore it. */
typedef struct open_file {
    descriptor descriptor;
    int flags;
    off_t offset;
} open_file;

/* Appending needs no offset. */
static bool writes_at_offset(const open_file *file)
{
    return (file->flags & O_ACCMODE) != O_RDONLY && !(file->flags & O_APPEND);
}

static bool is_alone(vecenv_worker *worker, text *obstacle)
{
    struct stat threads;
    siginfo_t child;
    struct itimerval alarm;
    worker->standby.has_children = waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0;
    /* A folder has two links more than it has folders in it. */
    if (stat("/proc/self/task", &threads) != 0 || threads.st_nlink < 2 + OWN_THREADS) {
        say(obstacle, "/proc does not show its threads");
    } else if (threads.st_nlink > 2 + OWN_THREADS) {
        uint64_t count = threads.st_nlink - 2 - OWN_THREADS;
        say(obstacle, "it runs %llu other thread%s", (unsigned long long)count, plural(count));
    } else if (worker->standby.has_children) {
        say(obstacle, "it has a child process");
    } else if (getitimer(ITIMER_REAL, &alarm) == 0 && timerisset(&alarm.it_value)) {
        say(obstacle, "it has an alarm set");
    }
    for (uint32_t unit = 0; unit < worker->unit_count && obstacle->size == 0; unit++) {
        if (worker->units[unit].is_forbidden) {
            say(obstacle, "an env of it does not allow replay");
        }
    }
    return obstacle->size == 0;
}

/* A standby's copy of a socket or a pipe would keep the peer from seeing it closed, and its copy of
 * a locked file would keep the lock. A GPU, and so a GL context on one, shows as a device. */
static bool holds_only_files(vecenv_worker *worker, text *obstacle)
{
    standby *self = &worker->standby;
    vecenv_buffer all = {0};
    bool is_listed = list_descriptors(getpid(), &all);
    buffer_clear(&self->files);
    self->writes_files = false;
    FOR_EACH (const descriptor, own, &all) {
        if (inherits_descriptor(&worker->inherited, own) ||
            is_stateless_device(own->type, own->special)) {
            continue;
        }
        bool is_locked;
        open_file file = {*own, descriptor_flags(getpid(), own->number, &is_locked), 0};
        if (is_locked || !(S_ISREG(own->type) || S_ISDIR(own->type))) {
            char path[PATH_SHOWN];
            descriptor_path(getpid(), own->number, path, sizeof path);
            say(obstacle, is_locked ? "it holds a lock on %s" : "it has %s open", path);
            break;
        }
        file.offset = lseek(own->number, 0, SEEK_CUR);
        buffer_append(&self->files, &file, sizeof file);
        self->writes_files |= writes_at_offset(&file);
    }
    vecenv_buffer_free(&all);
    if (!is_listed || self->files.failed) {
        say(obstacle, "its descriptors could not be listed");
    }
    return obstacle->size == 0;
}

static bool is_segment(const worker_port *port, const shared_range *range)
{
    return range->start == port->slots.base || range->start == (uint8_t *)port->header ||
           range->start == (uint8_t *)port->channel;
}

/* State in shared memory would go on changing under a paused standby. Listing the mappings is slow,
 * so that is done only when their total size has changed. */
static bool shares_no_memory(vecenv_worker *worker, text *obstacle)
{
    char sizes[128];
    read_text(sizes, sizeof sizes, "/proc/self/statm");
    uint64_t size = strtoull(sizes, NULL, 10);
    if (size > 0 && size == worker->standby.checked_size) {
        return true;
    }
    vecenv_buffer all = {0};
    bool is_fit = list_shared_ranges(&all);
    FOR_EACH (const shared_range, range, &all) {
        is_fit &= inherits_range(&worker->inherited, range) || is_segment(&worker->port, range);
    }
    vecenv_buffer_free(&all);
    if (!is_fit) {
        say(obstacle, "it has mapped shared memory or a file for writing");
    }
    worker->standby.checked_size = is_fit ? size : 0;
    return is_fit;
}

bool standby_is_safe(vecenv_worker *worker, text *obstacle)
{
    return is_alone(worker, obstacle) && holds_only_files(worker, obstacle) &&
           shares_no_memory(worker, obstacle);
}

void standby_record_offsets(vecenv_worker *worker)
{
    if (!worker->standby.writes_files) {
        return;
    }
    file_offsets now = {.position = worker->position};
    size_t count = 0;
    FOR_EACH (const open_file, file, &worker->standby.files) {
        if (writes_at_offset(file) && count < MAX_OFFSETS) {
            now.files[count].inode = file->descriptor.id.inode;
            now.files[count].descriptor = file->descriptor.number;
            now.files[count++].offset = lseek(file->descriptor.number, 0, SEEK_CUR);
        }
    }
    /* The position is written last, so that a record left half written by a death is never used. */
    volatile file_offsets *shared = &worker->port.channel->offsets[worker->position % 2];
    shared->position = NO_STANDBY;
    atomic_signal_fence(memory_order_seq_cst);
    memcpy((void *)shared->files, now.files, sizeof now.files);
    atomic_signal_fence(memory_order_seq_cst);
    shared->position = now.position;
}

void standby_rewind_files(const vecenv_worker *worker)
{
    FOR_EACH (const open_file, file, &worker->standby.files) {
        lseek(file->descriptor.number, file->offset, SEEK_SET);
    }
}

/* The predecessor's offset in this file before the command that it died in, or -1. */
static off_t last_offset(const vecenv_worker *worker, const descriptor *own, uint64_t end)
{
    const file_offsets *last = &worker->port.channel->offsets[end % 2];
    for (size_t i = 0; last->position == end && i < MAX_OFFSETS; i++) {
        if (last->files[i].descriptor == own->number && last->files[i].inode == own->id.inode) {
            return last->files[i].offset;
        }
    }
    return -1;
}

/* Sets the files' offsets after a replay. The replay's own will not do, since it may have written
 * more or less. With the predecessor's, the retried command overwrites what it had already
 * written. */
void standby_settle_files(const vecenv_worker *worker, uint64_t end, bool has_matched)
{
    const standby *self = &worker->standby;
    vecenv_buffer all = {0};
    require(list_descriptors(getpid(), &all), EXIT_NO_RESOURCES);
    FOR_EACH (const descriptor, own, &all) {
        if (!S_ISREG(own->type) || inherits_descriptor(&worker->inherited, own) ||
            !writes_at_offset(&(open_file){.flags = fcntl(own->number, F_GETFL)})) {
            continue;
        }
        off_t offset = lseek(own->number, 0, SEEK_CUR);
        FOR_EACH (const open_file, file, &self->files) {
            if (file->descriptor.number == own->number &&
                is_same_file(file->descriptor.id, own->id) && worker->position <= end) {
                offset = has_matched ? last_offset(worker, own, end) : -1;
            }
        }
        if (lseek(own->number, 0, SEEK_END) > offset && offset >= 0) {
            lseek(own->number, offset, SEEK_SET);
        }
    }
    vecenv_buffer_free(&all);
}

/* A writer that has missed some of its file, such as a compressor or a database, would corrupt it.
 */
void standby_check_stale(vecenv_worker *worker)
{
    FOR_EACH (const open_file, file, &worker->standby.files) {
        if (writes_at_offset(file)) {
            worker_exit(worker, CAUSE_UNFIT);
        }
    }
}
