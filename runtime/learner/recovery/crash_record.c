/* Crash records: a worker's past and the command that killed it, in a file.
 *
 *   "vecenv crash record\n" | version: u32 | digest of the body: u32 | size of the body: u64 | body
 *
 * The numbers are little-endian. The body is a map; a reader ignores keys that it does not know.
 * In version 1 the past has no plan, its orders include calls, and its checkpoints are pickles.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "runtime/digest.h"
#include "runtime/pool.h"

#define MAGIC "vecenv crash record\n"

enum { RECORD_VERSION = 2, MOST_RECORDS = 20, READ_SIZE = 1 << 16 };

typedef struct __attribute__((packed)) file_head {
    char magic[sizeof MAGIC - 1];
    uint32_t version;
    uint32_t digest;
    uint64_t size;
} file_head;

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
    past_choice choice = {recovery_source_without_standby(&link->journal), 0, true};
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
    if (pool->records_saved >= MOST_RECORDS) {
        say(outcome, " Not saved: this pool has saved its %d crash records.", MOST_RECORDS);
        return NULL;
    }
    if (!link->journal.is_whole && !link->journal.has_checkpoints) {
        say(outcome, " Not saved: the journal no longer reaches back to a checkpoint.");
        return NULL;
    }
    file_head head = {.version = RECORD_VERSION};
    vecenv_buffer content = {0};
    buffer_extend(&content, sizeof head);
    write_body(pool, link, message, &content);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/crash-%lld-%d.vecenv", pool->crash_dir, (long long)time(NULL),
             (int)link->pid);
    int error = ENOMEM;
    if (!content.failed && !pool->recipe.failed) {
        memcpy(head.magic, MAGIC, sizeof head.magic);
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

/* Reads until the buffer holds `size` bytes, or the file ends. Returns an errno. */
static int read_up_to(int file, vecenv_buffer *out, uint64_t size)
{
    while (out->size < size) {
        uint8_t *room = buffer_extend(out, READ_SIZE);
        if (!room) {
            return ENOMEM;
        }
        ssize_t got = read(file, room, READ_SIZE);
        out->size -= READ_SIZE - (got > 0 ? (size_t)got : 0);
        if (got == 0 || (got < 0 && errno != EINTR)) {
            return got < 0 ? errno : 0;
        }
    }
    return 0;
}

static bool read_file(const char *path, vecenv_buffer *out, file_head *head, text *problem)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    int error = file < 0 ? errno : read_up_to(file, out, sizeof *head);
    if (!error && out->size > 0) {
        memcpy(head, out->data, out->size < sizeof *head ? out->size : sizeof *head);
    }
    bool is_record = memcmp(head->magic, MAGIC, sizeof head->magic) == 0;
    if (is_record && head->size < UINT64_MAX / 2) {
        error = read_up_to(file, out, sizeof *head + head->size + 1);
    }
    descriptor_close(&file);
    if (error) {
        say(problem, "cannot be read: %s", strerror(error));
    } else if (!is_record) {
        say(problem, "is not a vecenv crash record");
    } else if (out->size >= sizeof *head && head->version > RECORD_VERSION) {
        say(problem, "has format version %u, but vecenv %s reads up to %d; upgrade vecenv",
            head->version, VECENV_VERSION, RECORD_VERSION);
    } else if (out->size < sizeof *head || out->size - sizeof *head < head->size) {
        say(problem, "is damaged: it is cut short, at %zu bytes", out->size);
    } else if (head->version == 0 || out->size - sizeof *head != head->size ||
               digest_bytes(0, out->data + sizeof *head, head->size) != head->digest) {
        say(problem, "is damaged: its contents do not match its checksum");
    }
    return problem->size == 0;
}

static bool find_count(vecenv_bytes body, const char *key, uint32_t *count)
{
    vecenv_value value;
    bool is_found =
        find_typed(body, key, VECENV_INTEGER, &value) && (uint64_t)value.integer <= UINT32_MAX;
    *count = is_found ? (uint32_t)value.integer : 0;
    return is_found;
}

static const char *find_name(vecenv_bytes body, const char *key)
{
    vecenv_bytes found;
    return vecenv_find(body, key, &found) ? read_name(&found) : NULL;
}

static bool read_body(vecenv_bytes body, vecenv_record *out)
{
    vecenv_seat *seat = &out->seat;
    out->env = find_name(body, "env");
    out->message = find_name(body, "message");
    return out->env && out->message && vecenv_find(body, "recipe", &out->recipe) &&
           vecenv_find(body, "description", &out->description) &&
           vecenv_find(body, "past", &out->past) && find_count(body, "worker", &seat->worker) &&
           find_count(body, "num_workers", &seat->num_workers) &&
           find_count(body, "first_env", &seat->first_env) &&
           find_count(body, "env_count", &seat->env_count) &&
           find_count(body, "restarts", &seat->restarts) && seat->env_count > 0 &&
           seat->env_count <= VECENV_MAX_ENVS;
}

bool vecenv_record_open(const char *path, vecenv_record *saved)
{
    *saved = (vecenv_record){.seat = {.segment = -1, .stacks = -1}};
    file_head head = {0};
    text problem = {0};
    if (read_file(path, &saved->file, &head, &problem) &&
        !read_body((vecenv_bytes){saved->file.data + sizeof head, head.size}, saved)) {
        say(&problem, "is damaged: a part of it is missing");
    }
    snprintf(saved->problem, sizeof saved->problem, "%.300s %s", path, problem.data);
    return problem.size == 0;
}
