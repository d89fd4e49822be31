/* A process's open descriptors and shared mappings, from /proc. */
#ifndef RUNTIME_OS_RESOURCES_H
#define RUNTIME_OS_RESOURCES_H

#include <sys/stat.h>
#include <sys/types.h>

#include "ipc/buffer.h"

typedef struct file_id {
    uint64_t device;
    uint64_t inode;
} file_id;

static inline file_id file_id_of(const struct stat *file)
{
    return (file_id){file->st_dev, file->st_ino};
}

static inline bool is_same_file(file_id one, file_id other)
{
    return one.device == other.device && one.inode == other.inode;
}

typedef struct descriptor {
    int number;
    mode_t type; /* the S_IFMT bits */
    dev_t special;
    file_id id;
} descriptor;

/* Writable, and seen by other processes. */
typedef struct shared_range {
    uint8_t *start;
    size_t size;
    file_id id;
} shared_range;

/* Over a buffer that holds an array of `type`. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a type takes none */
#define FOR_EACH(type, item, buffer)                                                               \
    for (type * (item) = (type *)(buffer)->data;                                                   \
         (item) && (uint8_t *)(item) < (buffer)->data + (buffer)->size; (item)++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Both replace `out` with an array, and return false if they could not read all of it. */
bool list_descriptors(pid_t pid, vecenv_buffer *out);
bool list_shared_ranges(vecenv_buffer *out);

bool stat_descriptor(pid_t pid, int number, struct stat *file);

/* Its O_ flags. `is_locked` may be NULL. */
int descriptor_flags(pid_t pid, int number, bool *is_locked);

/* Such as "/data/log.csv" or "socket:[4121]"; "" if it is not open. */
void descriptor_path(pid_t pid, int number, char *path, size_t size);

/* /dev/null, /dev/urandom and the like, which keep no state for their users. */
bool is_stateless_device(mode_t type, dev_t special);

/* What a worker had before it built its envs, and so shares with the learner or its siblings. */
typedef struct inheritance {
    vecenv_buffer descriptors;
    vecenv_buffer ranges;
} inheritance;

bool inherits_descriptor(const inheritance *self, const descriptor *own);
bool inherits_range(const inheritance *self, const shared_range *range);

#endif
