/* The files that a replacement makes, and those that it must not harm.
 *
 * A factory acts for real, but a file that it would empty or remove is first kept under another
 * name.
 *
 * A replay leaves existing files as they are, since they hold its effects already. A file that it
 * makes or writes from the start is redirected to a hidden shadow file beside it, which the replay
 * can read back and nobody else will pick up. At the end, a shadow that the env still has open
 * takes its real name, so that a video that was begun in the replay is whole.
 */
#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/worker/guard/tracer.h"

static void expect(const tracer *self, task *maker, const own_file *own)
{
    maker->creating = (size_t)(own - (const own_file *)self->files.data) + 1;
}

void files_record_created(tracer *self, task *own, bool is_made)
{
    own_file *made = (own_file *)self->files.data + own->creating - 1;
    struct stat file;
    if (made->path && is_made && lstat(place_of(made), &file) == 0) {
        made->is_link = S_ISLNK(file.st_mode) ||
                        (S_ISREG(file.st_mode) && file.st_nlink > 1 && !files_is_own(self, &file));
        made->id = file_id_of(&file);
    } else {
        made->path = NULL;
    }
}

/* Stops the replay if the file's new content may follow from what the predecessor wrote later. */
static void check_rewrite(tracer *self, const char *path)
{
    for (const char *name = NULL; (name = names_next(&self->stale_reads, name));) {
        if (strcmp(name, path) == 0) {
            tracer_stop(self, "wrote again what it had read back from %s", name);
        }
    }
}

static void give_shadow(tracer *self, own_file *own)
{
    self->has_shadows = true;
    char shadow[PATH_MAX];
    snprintf(shadow, sizeof shadow, "%.*s/.vecenv-replay-%d-%zu",
             (int)(strrchr(own->path, '/') - own->path), own->path, (int)self->worker,
             (size_t)(own - (own_file *)self->files.data));
    own->shadow = tracer_strdup(self, shadow);
    own->lasts = false;
}

/* Backups */

static bool copy_file(const char *from, const char *to, mode_t mode)
{
    int source = open(from, O_RDONLY);
    int copy = source < 0 ? -1 : open(to, O_WRONLY | O_CREAT | O_EXCL, mode);
    ssize_t moved = -1;
    while (copy >= 0 && (moved = sendfile(copy, source, NULL, INT_MAX)) > 0) {
    }
    bool is_copied = copy >= 0 && close(copy) == 0 && moved == 0;
    if (copy >= 0 && !is_copied) {
        unlink(to);
    }
    descriptor_close(&source);
    return is_copied;
}

static bool is_worth_keeping(const char *path, const struct stat *file)
{
    return S_ISREG(file->st_mode) && file->st_size > 0 && !strstr(path, "/__pycache__/");
}

/* Backs up a file, and returns its new entry. If that fails, so does the call that would destroy
 * it. */
static own_file *keep(tracer *self, task *own, const char *path, const struct stat *file,
                      bool may_move)
{
    char kept[PATH_MAX];
    backup_name(path, self->page->repeats_all, kept);
    if (may_move ? rename(path, kept) != 0 : !copy_file(path, kept, file->st_mode & ALLPERMS)) {
        task_fake_result(own, -errno);
        return NULL;
    }
    own_file *entry = own_files_add(self, path);
    entry->is_log = self->page->repeats_all ? LOG_NO : LOG_PERHAPS;
    entry->kept = tracer_strdup(self, kept);
    entry->id = may_move ? (file_id){0} : file_id_of(file);
    return entry;
}

/* The calls */

static void open_shadow(tracer *self, task *own, const own_file *entry, int path_at, int flags_at,
                        int flags)
{
    system_call call = own->call;
    call.arguments[path_at] = tracee_push_string(own->id, &call, entry->shadow);
    if (!call.arguments[path_at]) {
        tracer_stop(self, "wrote over %s", entry->path);
    }
    if (flags_at >= 0) {
        call.arguments[flags_at] = (uint64_t)flags;
    }
    task_rewrite(own, &call);
}

static void create(tracer *self, task *own, const char *path, int path_at, int flags_at, int flags)
{
    own_file *entry = own_file_at(self, path);
    bool is_private = (flags & O_EXCL) && !(own->call.arguments[flags_at + 1] & S_IRWXG);
    bool is_hidden = self->is_replaying && !own_folder_of(self, path);
    entry = entry ? entry : own_files_add_new(self, path, is_private);
    expect(self, own, entry);
    if (is_hidden && !entry->lasts) {
        give_shadow(self, entry);
        open_shadow(self, own, entry, path_at, flags_at, flags);
    }
}

/* For a file that was there before. */
static void open_others(tracer *self, task *own, const char *path, const struct stat *file,
                        int path_at, int flags_at, int flags)
{
    if (!self->is_replaying && (flags & O_TRUNC) && !(flags & O_EXCL)) {
        own_file *entry = is_worth_keeping(path, file) ? keep(self, own, path, file, false)
                                                       : own_files_add(self, path);
        if (entry) {
            entry->id = file_id_of(file);
        }
    } else if (self->is_replaying &&
               ((flags & O_EXCL) ? files_has_changed(self, file) : (flags & O_TRUNC))) {
        check_rewrite(self, path);
        own_file *entry = own_files_add(self, path);
        give_shadow(self, entry);
        close(open(entry->shadow, O_WRONLY | O_CREAT, file->st_mode & ALLPERMS));
        expect(self, own, entry);
        open_shadow(self, own, entry, path_at, flags_at, flags & ~O_EXCL);
    }
}

void files_open(tracer *self, task *own, const char *path, int path_at, int flags_at)
{
    int flags = flags_at < 0 ? O_WRONLY | O_CREAT | O_TRUNC : (int)own->call.arguments[flags_at];
    char resolved[PATH_MAX];
    path = (self->is_replaying || (flags & O_TRUNC)) && realpath(path, resolved) ? resolved : path;
    own_file *entry = own_file_at(self, path);
    struct stat file;
    if ((flags & O_TRUNC) && own_file_leads_elsewhere(self, entry)) {
        if (self->is_replaying) {
            tracer_stop(self, "wrote over another file through the link %s", path);
        }
        entry = NULL;
    }
    if (entry && entry->shadow) {
        open_shadow(self, own, entry, path_at, flags_at, flags);
        return;
    }
    if (!(flags & (O_CREAT | O_TRUNC))) {
        return;
    }
    if (stat(path, &file) != 0) {
        create(self, own, path, path_at, flags_at, flags);
    } else if (entry || !S_ISREG(file.st_mode) || files_is_own(self, &file)) {
        /* A file that each episode writes anew is no log. */
        if (entry && self->is_replaying && (flags & O_TRUNC)) {
            entry->is_log = LOG_NO;
        }
    } else {
        open_others(self, own, path, &file, path_at, flags_at, flags);
    }
}

void files_look(tracer *self, task *own, const char *path, int path_at)
{
    const own_file *entry = own_file_at(self, path);
    if (entry && entry->shadow) {
        open_shadow(self, own, entry, path_at, -1, 0);
    }
}

bool writes_text(const task *own)
{
    uint8_t start[256];
    size_t size = own->call.arguments[2] < sizeof start ? own->call.arguments[2] : sizeof start;
    bool is_text =
        own->call.number == SYS_write &&
        tracee_read(own->id, own->call.arguments[1], start, size) &&
        (descriptor_flags(own->id, (int)own->call.arguments[0], NULL) & O_ACCMODE) == O_WRONLY;
    for (size_t i = 0; is_text && i < size; i++) {
        is_text = start[i] >= ' ' || isspace(start[i]) || start[i] == '\033';
    }
    return is_text;
}

/* A factory that runs again may begin a new log, beside the predecessor's. That one has the
 * replay's rows already. Only text is left out. */
bool files_skip_write(tracer *self, const task *own, const struct stat *file)
{
    own_file *entry = own_file_of(self, file);
    if (entry && entry->is_log == LOG_PERHAPS) {
        entry->is_log = writes_text(own) ? LOG_YES : LOG_NO;
    }
    if (entry && entry->is_log == LOG_NO) {
        entry->is_from_replay = true;
    }
    return entry && entry->is_log == LOG_YES;
}

/* Whether the commands that are being replayed may have made it. */
static bool is_recent(const tracer *self, const char *path, struct stat *file)
{
    struct statx birth;
    if (syscall(SYS_statx, AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_BTIME, &birth) == 0 &&
        (birth.stx_mask & STATX_BTIME)) {
        file->st_mtim = (struct timespec){birth.stx_btime.tv_sec, birth.stx_btime.tv_nsec};
    }
    return files_has_changed(self, file);
}

void files_make(tracer *self, task *own, const char *path, bool is_private)
{
    struct stat file;
    own_file *entry = own_file_at(self, path);
    if (lstat(path, &file) != 0) {
        entry = entry ? entry : own_files_add_new(self, path, is_private);
        /* What mkdtemp makes is scratch space, wherever it is. */
        entry->is_scratch |= is_private;
        expect(self, own, entry);
    } else if (self->is_replaying && !entry && is_recent(self, path, &file)) {
        task_fake_result(own, 0);
    }
}

static bool is_backup(const tracer *self, const char *folder, const char *name)
{
    FOR_EACH (const own_file, own, &self->files) {
        if (own->kept && path_is_within(own->kept, folder) &&
            strcmp(own->kept + strlen(folder) + 1, name) == 0) {
            return true;
        }
    }
    return false;
}

static bool holds_only_backups(const tracer *self, const char *path)
{
    DIR *folder = opendir(path);
    if (!folder) {
        return false;
    }
    bool only = true;
    for (const struct dirent *next; only && (next = readdir(folder));) {
        only = strcmp(next->d_name, ".") == 0 || strcmp(next->d_name, "..") == 0 ||
               is_backup(self, path, next->d_name);
    }
    closedir(folder);
    return only;
}

/* A folder that a factory removes may hold backups, and is then backed up in turn. */
static void keep_folder(tracer *self, task *own, const char *path, const struct stat *folder)
{
    size_t size = strlen(path);
    const char *moved_to = NULL;
    for (size_t i = 0, count = self->files.size / sizeof(own_file); i < count; i++) {
        const char *kept = ((own_file *)self->files.data)[i].kept;
        if (!kept || strncmp(kept, path, size) != 0 || kept[size] != '/') {
            continue;
        }
        const own_file *entry = moved_to ? NULL : keep(self, own, path, folder, true);
        if (!moved_to && !entry) {
            return;
        }
        moved_to = entry ? entry->kept : moved_to;
        own_file *inner = (own_file *)self->files.data + i;
        char from[PATH_MAX];
        char to[PATH_MAX];
        snprintf(from, sizeof from, "%s%s", moved_to, kept + size);
        snprintf(to, sizeof to, "%s%s", moved_to, inner->path ? inner->path + size : kept + size);
        rename(from, to);
        inner->kept = inner->path = NULL;
        task_fake_result(own, 0);
    }
}

void files_remove(tracer *self, task *own, const char *path, bool is_folder)
{
    own_file *entry = own_file_at(self, path);
    struct stat file;
    if (entry && entry->shadow) {
        unlink(entry->shadow);
        task_fake_result(own, 0);
    }
    if (entry) {
        entry->path = entry->kept ? entry->path : NULL;
        return;
    }
    if (self->is_replaying) {
        task_fake_result(own, 0);
        return;
    }
    /* A call that is going to fail must leave all where it is. */
    if (lstat(path, &file) != 0 || is_folder != S_ISDIR(file.st_mode)) {
        return;
    }
    if (is_folder && holds_only_backups(self, path)) {
        keep_folder(self, own, path, &file);
    } else if (is_worth_keeping(path, &file) && keep(self, own, path, &file, true)) {
        task_fake_result(own, 0);
    }
}

/* What a folder holds moves with it. */
static void move_contents(tracer *self, const char *from, const char *old_place,
                          const own_file *folder)
{
    FOR_EACH (own_file, inner, &self->files) {
        if (inner->path && inner != folder && path_is_within(inner->path, from) &&
            path_is_within(place_of(inner), old_place)) {
            char path[PATH_MAX];
            char place[PATH_MAX];
            snprintf(path, sizeof path, "%s%s", folder->path, inner->path + strlen(from));
            snprintf(place, sizeof place, "%s%s", place_of(folder),
                     place_of(inner) + strlen(old_place));
            inner->path = tracer_strdup(self, path);
            inner->shadow = strcmp(path, place) != 0 ? tracer_strdup(self, place) : NULL;
            inner->lasts &= folder->lasts;
            inner->is_new_name = folder->is_new_name;
        }
    }
}

/* Whether a rename leaves the file at `to` in being: it fails, or does nothing, or swaps them. */
static bool spares_target(const char *from, const char *to, bool may_replace)
{
    struct stat source;
    struct stat target;
    return lstat(to, &target) == 0 &&
           (!may_replace || lstat(from, &source) != 0 || source.st_dev != target.st_dev ||
            is_same_file(file_id_of(&source), file_id_of(&target)) ||
            S_ISDIR(source.st_mode) != S_ISDIR(target.st_mode));
}

static void move_own(tracer *self, task *own, own_file *entry, const char *to, bool is_taken)
{
    const char *from = entry->path;
    const char *place = place_of(entry);
    const own_file *folder = own_folder_of(self, to);
    entry->path = tracer_strdup(self, to);
    entry->is_scratch = path_is_scratch(self, to, false);
    entry->is_new_name = !is_taken && !entry->kept && (!folder || folder->is_new_name);
    if (self->is_replaying) {
        entry->shadow = NULL;
        entry->lasts = entry->is_scratch || (folder && folder->lasts);
        if (is_taken || (!entry->lasts && !folder)) {
            give_shadow(self, entry);
        }
        task_fake_result(own, rename(place, place_of(entry)) == 0 ? 0 : -errno);
    }
    move_contents(self, from, place, entry);
}

void files_rename(tracer *self, task *own, const char *from, const char *to, bool may_replace)
{
    if (!self->is_replaying && spares_target(from, to, may_replace)) {
        return;
    }
    check_rewrite(self, to);
    own_file *replaced = own_file_at(self, to);
    struct stat file;
    bool is_taken = (!replaced || replaced->shadow) && lstat(to, &file) == 0;
    char *kept = replaced ? replaced->kept : NULL;
    if (!self->is_replaying && is_taken && is_worth_keeping(to, &file)) {
        replaced = keep(self, own, to, &file, true);
        if (!replaced) {
            return;
        }
        kept = replaced->kept;
    }
    own_file *entry = own_file_at(self, from);
    if (!entry || entry == replaced) {
        if (self->is_replaying) {
            task_fake_result(own, 0);
        }
        return;
    }
    if (replaced) {
        if (replaced->shadow) {
            unlink(replaced->shadow);
        }
        *replaced = (own_file){0};
    }
    entry->kept = kept ? kept : entry->kept;
    move_own(self, own, entry, to, is_taken);
}

void files_truncate(tracer *self, task *own, const char *path, off_t size)
{
    own_file *entry = own_content_at(self, path);
    struct stat file;
    if (self->is_replaying && (!entry || entry->shadow)) {
        task_fake_result(own, entry && truncate(entry->shadow, size) != 0 ? -errno : 0);
    } else if (!entry && stat(path, &file) == 0 && size < file.st_size &&
               is_worth_keeping(path, &file)) {
        keep(self, own, path, &file, false);
    }
}

void files_change_mode(tracer *self, task *own, const char *path)
{
    const own_file *entry = own_content_at(self, path);
    if (self->is_replaying && (!entry || entry->shadow)) {
        task_fake_result(own, 0);
    }
}

/* `touch` makes the file only if this fails. */
void files_set_times(tracer *self, task *own, const char *path)
{
    if (own_file_at(self, path) || access(path, F_OK) == 0) {
        files_change_mode(self, own, path);
    }
}
