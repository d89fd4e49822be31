#include "runtime/os/resources.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "runtime/os/proc.h"

enum { PROC_PATH_SIZE = 64, MEMORY_DEVICES = 1 };

bool stat_descriptor(pid_t pid, int number, struct stat *file)
{
    char path[PROC_PATH_SIZE];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)pid, number);
    return stat(path, file) == 0;
}

void descriptor_path(pid_t pid, int number, char *path, size_t size)
{
    char link[PROC_PATH_SIZE];
    snprintf(link, sizeof link, number == AT_FDCWD ? "/proc/%d/cwd" : "/proc/%d/fd/%d", (int)pid,
             number);
    ssize_t length = readlink(link, path, size - 1);
    path[length > 0 ? length : 0] = '\0';
}

int descriptor_flags(pid_t pid, int number, bool *is_locked)
{
    char content[512];
    read_text(content, sizeof content, "/proc/%d/fdinfo/%d", (int)pid, number);
    if (is_locked) {
        *is_locked = strstr(content, "\nlock:") != NULL;
    }
    const char *flags = strstr(content, "flags:");
    return flags ? (int)strtol(flags + strlen("flags:"), NULL, 8) : 0;
}

bool is_stateless_device(mode_t type, dev_t special)
{
    return S_ISCHR(type) && major(special) == MEMORY_DEVICES;
}

bool list_descriptors(pid_t pid, vecenv_buffer *out)
{
    char path[PROC_PATH_SIZE];
    snprintf(path, sizeof path, "/proc/%d/fd", (int)pid);
    buffer_clear(out);
    DIR *folder = opendir(path);
    if (!folder) {
        return false;
    }
    int reader = pid == getpid() ? dirfd(folder) : -1;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct stat file;
        int number = (int)strtol(entry->d_name, NULL, 10);
        if (entry->d_name[0] != '.' && number != reader &&
            fstatat(dirfd(folder), entry->d_name, &file, 0) == 0) {
            descriptor own = {number, file.st_mode & S_IFMT, file.st_rdev, file_id_of(&file)};
            buffer_append(out, &own, sizeof own);
        }
    }
    closedir(folder);
    return !out->failed;
}

bool list_shared_ranges(vecenv_buffer *out)
{
    buffer_clear(out);
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) {
        return false;
    }
    /* "start-end rw-s offset major:minor inode path". The rest of a longer line matches nothing. */
    for (char line[512]; fgets(line, sizeof line, maps);) {
        const char *access = strchr(line, ' ');
        if (!access || strncmp(access, " rw-s ", strlen(" rw-s ")) != 0) {
            continue;
        }
        char *at;
        uintptr_t start = strtoull(line, &at, 16);
        uintptr_t end = strtoull(at + 1, &at, 16);
        (void)strtoull(at + strlen(" rw-s "), &at, 16);
        unsigned high = (unsigned)strtoul(at, &at, 16);
        unsigned low = (unsigned)strtoul(at + 1, &at, 16);
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        shared_range range = {(uint8_t *)start, end - start,
                              (file_id){makedev(high, low), strtoull(at, NULL, 10)}};
        buffer_append(out, &range, sizeof range);
    }
    fclose(maps);
    return !out->failed;
}

bool inherits_descriptor(const inheritance *self, const descriptor *own)
{
    FOR_EACH (const descriptor, old, &self->descriptors) {
        /* An env may open one of the learner's files for itself, with an offset of its own, so a
         * file counts only under the same number. Pipes, sockets and the standard streams count
         * under any. */
        bool is_copy = old->number <= STDERR_FILENO || S_ISFIFO(old->type) || S_ISSOCK(old->type);
        if (is_same_file(old->id, own->id) && (is_copy || old->number == own->number)) {
            return true;
        }
    }
    return false;
}

bool inherits_range(const inheritance *self, const shared_range *range)
{
    FOR_EACH (const shared_range, old, &self->ranges) {
        if (is_same_file(old->id, range->id)) {
            return true;
        }
    }
    return false;
}
