#include "runtime/learner/recovery/crash_record.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "runtime/protocol/crash_record.h"

enum { MAX_RECORDS = 20 };

struct crash_saver {
    const pool_context *context;
    /* Both are absolute, since the caller may change its folder. */
    char folder[PATH_MAX];
    char env_name[PATH_MAX];
    vecenv_buffer recipe;
    uint32_t saved;
};

/* If this fails, so does making the folder itself. */
static void make_parents(const char *folder)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", folder);
    for (char *slash = path; *path && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
}

crash_saver *crash_saver_new(pool_context *context, const vecenv_config *config)
{
    crash_saver *self = calloc(1, sizeof *self);
    if (!self) {
        break_out_of_memory(context);
        return NULL;
    }
    self->context = context;
    char inside[PATH_MAX];
    snprintf(inside, sizeof inside, "%s/.", config->crash_dir);
    make_parents(config->crash_dir);
    if ((mkdir(config->crash_dir, 0777) != 0 && errno != EEXIST) || access(inside, W_OK) != 0 ||
        !realpath(config->crash_dir, self->folder)) {
        break_pool(context, fail(context, VECENV_E_SYSTEM, "cannot write to crash_dir %s: %s",
                                 config->crash_dir, strerror(errno)));
        free(self);
        return NULL;
    }
    if (config->env) {
        if (!realpath(config->env, self->env_name)) {
            snprintf(self->env_name, sizeof self->env_name, "%s", config->env);
        }
        crash_saver_set_recipe(self, config->options);
    }
    if (self->recipe.failed) {
        break_out_of_memory(context);
    }
    return self;
}

void crash_saver_free(crash_saver *self)
{
    if (self) {
        vecenv_buffer_free(&self->recipe);
    }
    free(self);
}

void crash_saver_set_recipe(crash_saver *self, vecenv_bytes recipe)
{
    buffer_clear(&self->recipe);
    buffer_append(&self->recipe, recipe.data, recipe.size);
}

static void write_count(vecenv_buffer *out, const char *key, uint32_t count)
{
    write_string(out, key);
    write_integer(out, count);
}

static void write_body(const crash_saver *self, const worker_link *link, vecenv_bytes description,
                       const vecenv_buffer *replay_log, const char *message, vecenv_buffer *out)
{
    worker_span span = link_span(link);
    write_header(out, VECENV_MAP, 11);
    write_string(out, "written_by");
    write_string(out, VECENV_VERSION);
    write_string(out, "message");
    write_name(out, message);
    write_string(out, "env");
    write_name(out, self->env_name);
    write_string(out, "recipe");
    write_encoded(out, buffer_bytes(&self->recipe));
    write_count(out, "worker", span.worker);
    write_count(out, "num_workers", self->context->config.num_workers);
    write_count(out, "first_env", span.first_env);
    write_count(out, "env_count", span.env_count);
    write_count(out, "restarts", link_generation(link));
    write_string(out, "description");
    write_encoded(out, description);
    write_string(out, "past");
    buffer_append(out, replay_log->data, replay_log->size);
}

/* Returns an errno. */
static int write_file(const char *path, vecenv_bytes content)
{
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0) {
        return errno;
    }
    int error = 0;
    while (content.size > 0 && !error) {
        ssize_t written = write(file, content.data, content.size);
        error = written < 0 && errno != EINTR ? errno : 0;
        bytes_take(&content, written > 0 ? (size_t)written : 0);
    }
    error = close(file) != 0 && !error ? errno : error;
    if (error) {
        unlink(path);
    }
    return error;
}

char *crash_saver_save(crash_saver *self, const worker_link *link, vecenv_bytes description,
                       const vecenv_buffer *replay_log, const char *message, text *outcome)
{
    if (self->saved >= MAX_RECORDS) {
        say(outcome, " Not saved: this pool has saved its %d crash records.", MAX_RECORDS);
        return NULL;
    }
    vecenv_buffer content = {0};
    size_t mark = envelope_begin(&content);
    write_body(self, link, description, replay_log, message, &content);
    envelope_end(&content, mark, &crash_record_format);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/crash-%lld-%d.vecenv", self->folder, (long long)time(NULL),
             (int)link_pid(link));
    int error = ENOMEM;
    if (!content.failed && !self->recipe.failed && !replay_log->failed) {
        error = write_file(path, buffer_bytes(&content));
    }
    vecenv_buffer_free(&content);
    if (error) {
        say(outcome, " Its record could not be saved in crash_dir: %s.", strerror(error));
        return NULL;
    }
    self->saved++;
    say(outcome, " To reproduce it, run `vecenv replay %s`.", path);
    return strdup(path);
}
