/* The list of the files that a replacement has made or has taken over. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/worker/guard/tracer.h"

own_file *own_file_at(const tracer *self, const char *path)
{
    FOR_EACH (own_file, own, &self->files) {
        if (own->path && strcmp(own->path, path) == 0) {
            return own;
        }
    }
    return NULL;
}

own_file *own_file_of(const tracer *self, const struct stat *file)
{
    FOR_EACH (own_file, own, &self->files) {
        if (own->path && !own->is_link && is_same_file(own->id, file_id_of(file))) {
            return own;
        }
    }
    return NULL;
}

bool files_is_own(const tracer *self, const struct stat *file)
{
    return own_file_of(self, file) != NULL;
}

bool own_file_leads_elsewhere(const tracer *self, const own_file *own)
{
    struct stat file;
    return own && own->is_link && stat(place_of(own), &file) == 0 && !files_is_own(self, &file);
}

own_file *own_content_at(const tracer *self, const char *path)
{
    own_file *own = own_file_at(self, path);
    return own_file_leads_elsewhere(self, own) ? NULL : own;
}

bool files_has_changed(const tracer *self, const struct stat *file)
{
    return guard_counts_as_changed(self->page, file);
}

bool path_is_within(const char *path, const char *folder)
{
    size_t size = folder ? strlen(folder) : 0;
    return size > 0 && strncmp(path, folder, size) == 0 && path[size] == '/';
}

const own_file *own_folder_of(const tracer *self, const char *path)
{
    const own_file *found = NULL;
    FOR_EACH (const own_file, own, &self->files) {
        found = path_is_within(path, own->path) ? own : found;
    }
    return found;
}

bool path_is_scratch(const tracer *self, const char *path, bool is_private)
{
    const char *temporary = getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir;
    const own_file *folder = own_folder_of(self, path);
    return (folder && folder->is_scratch) || path_is_within(path, "/dev/shm") ||
           (is_private && path_is_within(path, temporary) &&
            !strchr(path + strlen(temporary) + 1, '/'));
}

own_file *own_files_add(tracer *self, const char *path)
{
    own_file added = {.path = tracer_strdup(self, path),
                      .lasts = !self->is_replaying,
                      .is_from_replay = self->is_replaying};
    buffer_append(&self->files, &added, sizeof added);
    if (self->files.failed) {
        tracer_give_up(self);
    }
    return (own_file *)(self->files.data + self->files.size) - 1;
}

own_file *own_files_add_new(tracer *self, const char *path, bool is_private)
{
    const own_file *folder = own_folder_of(self, path);
    bool lasts = !self->is_replaying || is_private || (folder && folder->lasts);
    bool is_new_name = !folder || folder->is_new_name;
    bool is_temporary = path_is_scratch(self, path, is_private);
    own_file *added = own_files_add(self, path);
    added->lasts = lasts || is_temporary;
    added->is_scratch = is_temporary;
    added->is_new_name = is_new_name;
    added->is_log = !self->is_replaying && is_new_name && !is_temporary ? LOG_PERHAPS : LOG_NO;
    return added;
}
