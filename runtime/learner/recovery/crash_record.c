/* Saves a crash that repeats, for `vecenv replay`. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "runtime/learner/pool.h"
#include "runtime/protocol/crash_record.h"
#include "runtime/protocol/digest.h"

enum { MAX_RECORDS = 20 };

static void write_count(vecenv_buffer *out, const char *key, uint32_t count)
{
    write_string(out, key);
    write_integer(out, count);
}

static void write_body(const vecenv_pool *pool, const worker_link *link, const char *message,
                       vecenv_buffer *out)
{
    write_header(out, VECENV_MAP, 11);
    write_string(out, "written_by");
    write_string(out, VECENV_VERSION);
    write_string(out, "message");
    write_name(out, message);
    write_string(out, "env");
    write_name(out, pool->env_name);
    write_string(out, "recipe");
    write_encoded(out, buffer_bytes(&pool->recipe));
    write_count(out, "worker", link->index);
    write_count(out, "num_workers", pool->config.num_workers);
    write_count(out, "first_env", link->first_env);
    write_count(out, "env_count", link->env_count);
    write_count(out, "restarts", link->generation);
    write_string(out, "description");
    write_encoded(out, buffer_bytes(&pool->description));
    write_string(out, "past");
    journal_entry last;
    bool has_last = link->sent != COMMAND_CONFIGURE && link->owes && link->planned &&
                    entry_of_command(link->sent, link_command(link), link->env_count, &last);
    last.number = link->journal.end.number;
    replay_choice choice = {recovery_source_without_standby(&link->journal), 0, true};
    journal_write_past(pool, link, choice, has_last ? &last : NULL, out);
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

char *crash_record_save(vecenv_pool *pool, const worker_link *link, const char *message,
                        text *outcome)
{
    if (pool->records_saved >= MAX_RECORDS) {
        say(outcome, " Not saved: this pool has saved its %d crash records.", MAX_RECORDS);
        return NULL;
    }
    if (!link->journal.is_whole && !link->journal.has_checkpoints) {
        say(outcome, " Not saved: the journal no longer reaches back to a checkpoint.");
        return NULL;
    }
    crash_record_head head = {.version = CRASH_RECORD_VERSION};
    vecenv_buffer content = {0};
    buffer_extend(&content, sizeof head);
    write_body(pool, link, message, &content);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/crash-%lld-%d.vecenv", pool->crash_dir, (long long)time(NULL),
             (int)link->pid);
    int error = ENOMEM;
    if (!content.failed && !pool->recipe.failed) {
        memcpy(head.magic, CRASH_RECORD_MAGIC, sizeof head.magic);
        head.size = content.size - sizeof head;
        head.digest = digest_bytes(0, content.data + sizeof head, head.size);
        memcpy(content.data, &head, sizeof head);
        error = write_file(path, buffer_bytes(&content));
    }
    vecenv_buffer_free(&content);
    if (error) {
        say(outcome, " Its record could not be saved in crash_dir: %s.", strerror(error));
        return NULL;
    }
    pool->records_saved++;
    say(outcome, " To reproduce it, run `vecenv replay %s`.", path);
    return strdup(path);
}
