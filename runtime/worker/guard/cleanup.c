/* The end of a guarded replay: which of its files stay, and how it is stopped. */
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/worker/guard/tracer.h"

char *tracer_strdup(tracer *self, const char *text)
{
    char *copy = strdup(text);
    if (!copy) {
        tracer_give_up(self);
    }
    return copy;
}

/* The backup of "log.csv" is "log.kept-1.csv", so that whoever reads every "*.csv" finds it. If the
 * file is about to get the same content again (`is_spare`), it is "log.csv.kept-1". */
void backup_name(const char *path, bool is_spare, char kept[PATH_MAX])
{
    const char *dot = is_spare ? NULL : strchr(strrchr(path, '/') + 2, '.');
    int stem = (int)(dot ? (size_t)(dot - path) : strlen(path));
    struct stat file;
    for (unsigned count = 1; count == 1 || lstat(kept, &file) == 0; count++) {
        snprintf(kept, PATH_MAX, "%.*s.kept-%u%s", stem, path, count, path + stem);
    }
}

/* Whether `whole` begins with all that `part` holds. */
static bool begins_with(const char *whole, const char *part)
{
    enum { BLOCK = 1 << 15 };
    static char blocks[2][BLOCK];
    FILE *files[] = {fopen(part, "r"), fopen(whole, "r")};
    bool is_same = files[0] && files[1];
    for (size_t size; is_same && (size = fread(blocks[0], 1, BLOCK, files[0])) > 0;) {
        is_same =
            fread(blocks[1], 1, size, files[1]) == size && !memcmp(blocks[0], blocks[1], size);
    }
    is_same = is_same && !ferror(files[0]);
    for (size_t i = 0; i < 2; i++) {
        if (files[i]) {
            fclose(files[i]);
        }
    }
    return is_same;
}

static void commit(tracer *self, own_file *own)
{
    char kept[PATH_MAX];
    backup_name(own->path, true, kept);
    if (rename(own->path, kept) == 0) {
        own->kept = tracer_strdup(self, kept);
    } else if (errno != ENOENT) {
        /* With no backup the old file stays, and the env goes on writing to the shadow. */
        names_add(&self->page->changed, own->shadow);
        return;
    }
    rename(own->shadow, own->path);
}

/* A name may have come to be somebody else's, such as when the replay was stopped halfway. */
static void remove_own(const own_file *own)
{
    struct stat file;
    if (own->shadow || (lstat(own->path, &file) == 0 && is_same_file(file_id_of(&file), own->id))) {
        remove(place_of(own));
    }
}

/* The env may go on to write in a folder whose name it has made up. */
static bool is_still_needed(const tracer *self, const own_file *own)
{
    struct stat file;
    return tracer_sees_open(self, own->id) ||
           (!own->shadow && lstat(own->path, &file) == 0 && S_ISDIR(file.st_mode));
}

void files_finish(tracer *self, bool is_abandoned)
{
    /* From the last, so that a folder is emptied before it is removed. */
    for (size_t i = self->files.size / sizeof(own_file); i-- > 0;) {
        own_file *own = (own_file *)self->files.data + i;
        bool stays = own->path && (own->lasts || (!is_abandoned && is_still_needed(self, own)));
        if (own->path && !stays) {
            remove_own(own);
        } else if (stays && own->shadow) {
            commit(self, own);
        }
        /* The predecessor had the same under another name, so the run is not what it would have
         * been. */
        if (stays && own->is_from_replay && own->is_new_name && !own->is_scratch) {
            names_add(&self->page->changed, own->path);
        }
        if (own->kept && own->path && begins_with(own->path, own->kept)) {
            unlink(own->kept);
        } else if (own->kept) {
            names_add(&self->channel->kept, own->kept);
        }
    }
    self->files.size = 0;
}

void tracer_give_up(tracer *self)
{
    files_finish(self, true);
    _exit(0);
}

void tracer_stop(tracer *self, const char *reason, ...)
{
    va_list arguments;
    va_start(arguments, reason);
    vdprintf(self->stack_file, reason, arguments);
    va_end(arguments);
    atomic_store(&self->channel->status.exit_cause, CAUSE_UNSAFE_REPLAY);
    kill(self->worker, SIGKILL);
    tracer_give_up(self);
}
