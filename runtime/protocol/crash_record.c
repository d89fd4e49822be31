/* Reads a crash record. */
#include "runtime/protocol/crash_record.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "ipc/segment.h"
#include "runtime/os/text.h"
#include "runtime/protocol/digest.h"
#include "runtime/protocol/embed.h"

enum { READ_SIZE = 1 << 16 };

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

static bool read_file(const char *path, vecenv_buffer *out, crash_record_head *head, text *problem)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    int error = file < 0 ? errno : read_up_to(file, out, sizeof *head);
    if (!error && out->size > 0) {
        memcpy(head, out->data, out->size < sizeof *head ? out->size : sizeof *head);
    }
    bool is_record = memcmp(head->magic, CRASH_RECORD_MAGIC, sizeof head->magic) == 0;
    if (is_record && head->size < UINT64_MAX / 2) {
        error = read_up_to(file, out, sizeof *head + head->size + 1);
    }
    descriptor_close(&file);
    if (error) {
        say(problem, "cannot be read: %s", strerror(error));
    } else if (!is_record) {
        say(problem, "is not a vecenv crash record");
    } else if (out->size >= sizeof *head && head->version > CRASH_RECORD_VERSION) {
        say(problem, "has format version %u, but vecenv %s reads up to %d; upgrade vecenv",
            head->version, VECENV_VERSION, CRASH_RECORD_VERSION);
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
    vecenv_worker_spec *spec = &out->spec;
    out->env = find_name(body, "env");
    out->message = find_name(body, "message");
    return out->env && out->message && vecenv_find(body, "recipe", &out->recipe) &&
           vecenv_find(body, "description", &out->description) &&
           vecenv_find(body, "past", &out->replay_log) &&
           find_count(body, "worker", &spec->worker) &&
           find_count(body, "num_workers", &spec->num_workers) &&
           find_count(body, "first_env", &spec->first_env) &&
           find_count(body, "env_count", &spec->env_count) &&
           find_count(body, "restarts", &spec->restarts) && spec->env_count > 0 &&
           spec->env_count <= VECENV_MAX_ENVS;
}

bool vecenv_record_open(const char *path, vecenv_record *saved)
{
    *saved = (vecenv_record){.spec = {.segment = -1, .stacks = -1}};
    crash_record_head head = {0};
    text problem = {0};
    if (read_file(path, &saved->file, &head, &problem) &&
        !read_body((vecenv_bytes){saved->file.data + sizeof head, head.size}, saved)) {
        say(&problem, "is damaged: a part of it is missing");
    }
    saved->version = head.version;
    snprintf(saved->problem, sizeof saved->problem, "%.300s %s", path, problem.data);
    return problem.size == 0;
}
