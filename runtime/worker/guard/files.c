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
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/worker/guard/tracer.h"

static own_file *find_path(const tracer *self, const char *path)
{
    FOR_EACH (own_file, own, &self->files) {
        if (own->path && strcmp(own->path, path) == 0) {
            return own;
        }
    }
    return NULL;
}

static own_file *find_file(const tracer *self, const struct stat *file)
{
    FOR_EACH (own_file, own, &self->files) {
        if (own->path && is_same_file(own->id, file_id_of(file))) {
            return own;
        }
    }
    return NULL;
}

bool files_is_own(const tracer *self, const struct stat *file)
{
    return find_file(self, file) != NULL;
}

bool files_has_changed(const tracer *self, const struct stat *file)
{
    return guard_counts_as_changed(self->page, file);
}

static bool is_within(const char *path, const char *folder)
{
    size_t size = folder ? strlen(folder) : 0;
    return size > 0 && strncmp(path, folder, size) == 0 && path[size] == '/';
}

/* The innermost folder around it that the replacement has made, or NULL. */
static const own_file *own_folder_of(const tracer *self, const char *path)
{
    const own_file *found = NULL;
    FOR_EACH (const own_file, own, &self->files) {
        found = is_within(path, own->path) ? own : found;
    }
    return found;
}

/* `is_private`: it is made as mkstemp and mkdtemp make them. */
static bool is_scratch(const tracer *self, const char *path, bool is_private)
{
    const char *temporary = getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir;
    const own_file *folder = own_folder_of(self, path);
    return (folder && folder->is_scratch) || is_within(path, "/dev/shm") ||
           (is_private && is_within(path, temporary) && !strchr(path + strlen(temporary) + 1, '/'));
}

/* For a file that takes the place of one of the predecessor's. */
static own_file *add(tracer *self, const char *path)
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

static own_file *add_new(tracer *self, const char *path, bool is_private)
{
    const own_file *folder = own_folder_of(self, path);
    bool lasts = !self->is_replaying || is_private || (folder && folder->lasts);
    bool is_new_name = !folder || folder->is_new_name;
    bool is_temporary = is_scratch(self, path, is_private);
    own_file *added = add(self, path);
    added->lasts = lasts || is_temporary;
    added->is_scratch = is_temporary;
    added->is_new_name = is_new_name;
    added->is_log = !self->is_replaying && is_new_name && !is_temporary ? LOG_PERHAPS : LOG_NO;
    return added;
}

static void expect(const tracer *self, task *maker, const own_file *own)
{
    maker->creating = (size_t)(own - (const own_file *)self->files.data) + 1;
}

void files_record_created(tracer *self, task *own, bool is_made)
{
    own_file *made = (own_file *)self->files.data + own->creating - 1;
    struct stat file;
    if (made->path && is_made && lstat(place_of(made), &file) == 0) {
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
    own_file *entry = add(self, path);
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
    own_file *entry = find_path(self, path);
    bool is_private = (flags & O_EXCL) && !(own->call.arguments[flags_at + 1] & S_IRWXG);
    bool is_hidden = self->is_replaying && !own_folder_of(self, path);
    entry = entry ? entry : add_new(self, path, is_private);
    expect(self, own, entry);
    if (is_hidden && !entry->lasts) {
        give_shadow(self, entry);
        open_shadow(self, own, entry, path_at, flags_at, flags);
    }
}

void files_open(tracer *self, task *own, const char *path, int path_at, int flags_at)
{
    int flags = flags_at < 0 ? O_WRONLY | O_CREAT | O_TRUNC : (int)own->call.arguments[flags_at];
    char resolved[PATH_MAX];
    path = (self->is_replaying || (flags & O_TRUNC)) && realpath(path, resolved) ? resolved : path;
    own_file *entry = find_path(self, path);
    struct stat file;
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
    } else if (!self->is_replaying && (flags & O_TRUNC) && !(flags & O_EXCL)) {
        entry =
            is_worth_keeping(path, &file) ? keep(self, own, path, &file, false) : add(self, path);
        if (entry) {
            entry->id = file_id_of(&file);
        }
    } else if (self->is_replaying &&
               ((flags & O_EXCL) ? files_has_changed(self, &file) : (flags & O_TRUNC))) {
        check_rewrite(self, path);
        entry = add(self, path);
        give_shadow(self, entry);
        close(open(entry->shadow, O_WRONLY | O_CREAT, file.st_mode & ALLPERMS));
        expect(self, own, entry);
        open_shadow(self, own, entry, path_at, flags_at, flags & ~O_EXCL);
    }
}

void files_look(tracer *self, task *own, const char *path, int path_at)
{
    const own_file *entry = find_path(self, path);
    if (entry && entry->shadow) {
        open_shadow(self, own, entry, path_at, -1, 0);
    }
}

static bool writes_text(const task *own)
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
 * replay's rows already. Only text is left out, since other formats do not bear a gap. */
bool files_skip_write(tracer *self, const task *own, const struct stat *file)
{
    own_file *entry = find_file(self, file);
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
    own_file *entry = find_path(self, path);
    if (lstat(path, &file) != 0) {
        entry = entry ? entry : add_new(self, path, is_private);
        /* What mkdtemp makes is scratch space, wherever it is. */
        entry->is_scratch |= is_private;
        expect(self, own, entry);
    } else if (self->is_replaying && !entry && is_recent(self, path, &file)) {
        task_fake_result(own, 0);
    }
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

void files_remove(tracer *self, task *own, const char *path)
{
    own_file *entry = find_path(self, path);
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
    if (lstat(path, &file) != 0) {
        return;
    }
    if (S_ISDIR(file.st_mode)) {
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
        if (inner->path && inner != folder && is_within(inner->path, from) &&
            is_within(place_of(inner), old_place)) {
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

void files_rename(tracer *self, task *own, const char *from, const char *to)
{
    check_rewrite(self, to);
    own_file *replaced = find_path(self, to);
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
    own_file *entry = find_path(self, from);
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
    const char *place = place_of(entry);
    const own_file *folder = own_folder_of(self, to);
    entry->path = tracer_strdup(self, to);
    entry->kept = kept ? kept : entry->kept;
    entry->is_scratch = is_scratch(self, to, false);
    entry->is_new_name = !is_taken && !kept && (!folder || folder->is_new_name);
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

void files_truncate(tracer *self, task *own, const char *path, off_t size)
{
    own_file *entry = find_path(self, path);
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
    const own_file *entry = find_path(self, path);
    if (self->is_replaying && (!entry || entry->shadow)) {
        task_fake_result(own, 0);
    }
}

/* `touch` makes the file only if this fails. */
void files_set_times(tracer *self, task *own, const char *path)
{
    if (find_path(self, path) || access(path, F_OK) == 0) {
        files_change_mode(self, own, path);
    }
}
