/* Takes stock of a worker whose envs are live: they already have threads, children, files and
 * connections, and the tracer did not see how those came about. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/os/proc.h"
#include "runtime/worker/guard/tracer.h"

/* The worker comes last. */
static vecenv_buffer list_family(const tracer *self)
{
    vecenv_buffer all = {0};
    vecenv_buffer family = {0};
    list_descendants(self->worker, &all);
    FOR_EACH (const pid_t, member, &all) {
        if (*member != getpid()) {
            buffer_append(&family, member, sizeof *member);
        }
    }
    buffer_append(&family, &self->worker, sizeof self->worker);
    vecenv_buffer_free(&all);
    return family;
}

pid_t live_next_thread(const tracer *self)
{
    pid_t beat = atomic_load(&self->channel->status.beat_thread);
    pid_t found = 0;
    vecenv_buffer family = list_family(self);
    FOR_EACH (const pid_t, member, &family) {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/task", (int)*member);
        DIR *threads = opendir(path);
        for (const struct dirent *entry; threads && !found && (entry = readdir(threads));) {
            pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);
            bool is_new = id > 0 && id != self->worker && id != beat && !find_task(self, id) &&
                          process_tracer(id) != getpid();
            found = is_new && !strchr("ZX", process_state(id)) ? id : 0;
        }
        if (threads) {
            closedir(threads);
        }
    }
    vecenv_buffer_free(&family);
    return found;
}

static void sort_descriptors(tracer *self, pid_t process)
{
    vecenv_buffer all = {0};
    self->outside.failed |= !list_descriptors(process, &all);
    FOR_EACH (const descriptor, own, &all) {
        if (S_ISREG(own->type)) {
            buffer_append(&self->held_files, &own->id, sizeof own->id);
        } else if (S_ISSOCK(own->type) && socket_leads_outside(self, own->id)) {
            buffer_append(&self->outside, &own->id, sizeof own->id);
        }
    }
    vecenv_buffer_free(&all);
}

/* Calls `take` with the inode of each named file that the process has mapped for writing. */
static void visit_mapped_files(guard_page *page, pid_t process,
                               void (*take)(guard_page *, uint64_t))
{
    char line[PATH_MAX + 128];
    snprintf(line, sizeof line, "/proc/%d/maps", (int)process);
    FILE *maps = fopen(line, "re");
    while (maps && fgets(line, sizeof line, maps)) {
        const char *path = strchr(line, '/');
        bool is_device = path && strncmp(path, "/dev/", strlen("/dev/")) == 0 &&
                         strncmp(path, "/dev/shm/", strlen("/dev/shm/")) != 0;
        if (path && !is_device && strstr(line, " rw-s ") && !strstr(path, " (deleted)")) {
            take(page, strtoull(column_of(line, 4), NULL, 10));
        }
    }
    if (maps) {
        fclose(maps);
    }
}

static void add_mapped(guard_page *page, uint64_t inode)
{
    if (page->mapped_count < MAX_OUTSIDE_RANGES) {
        page->mapped[page->mapped_count++] = (file_id){.inode = inode};
    }
}

static void remove_mapped(guard_page *page, uint64_t inode)
{
    for (size_t i = 0; i < page->mapped_count; i++) {
        page->mapped[i].inode = page->mapped[i].inode == inode ? UINT64_MAX : page->mapped[i].inode;
    }
}

void live_take_stock(tracer *self)
{
    /* What the envs opened for themselves is theirs, unless it is found to lead outside. */
    descriptor *kept = (descriptor *)self->open_at_start.data;
    FOR_EACH (const descriptor, own, &self->open_at_start) {
        if (inherits_descriptor(self->inherited, own)) {
            *kept++ = *own;
        }
    }
    self->open_at_start.size = (size_t)((uint8_t *)kept - self->open_at_start.data);
    visit_mapped_files(self->page, self->worker, add_mapped);
    vecenv_buffer family = list_family(self);
    FOR_EACH (const pid_t, member, &family) {
        sort_descriptors(self, *member);
        if (*member != self->worker) {
            visit_mapped_files(self->page, *member, remove_mapped);
        }
    }
    self->outside.failed |= family.failed || self->held_files.failed;
    vecenv_buffer_free(&family);
}
