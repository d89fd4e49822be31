/* Reads a crash record. */
#include "runtime/protocol/crash_record.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "ipc/segment.h"
#include "runtime/protocol/embed.h"

const stored_format crash_record_format = {"vecenv crash record\n", "crash record", 2};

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

/* Reads no more of a file than its head says there is. Returns an errno. */
static int read_file(const char *path, vecenv_buffer *out)
{
    envelope_head head = {0};
    int file = open(path, O_RDONLY | O_CLOEXEC);
    int error = file < 0 ? errno : read_up_to(file, out, sizeof head);
    if (!error && out->size >= sizeof head) {
        memcpy(&head, out->data, sizeof head);
    }
    if (memcmp(head.magic, crash_record_format.magic, sizeof head.magic) == 0 &&
        head.size < UINT64_MAX / 2) {
        error = read_up_to(file, out, sizeof head + head.size + 1);
    }
    descriptor_close(&file);
    return error;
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
    text problem = {0};
    int error = read_file(path, &saved->file);
    vecenv_bytes body = buffer_bytes(&saved->file);
    if (error) {
        say(&problem, "cannot be read: %s", strerror(error));
    } else {
        saved->version = envelope_open(&body, &crash_record_format, &problem);
    }
    if (saved->version && !read_body(body, saved)) {
        say(&problem, "is damaged: a part of it is missing");
    }
    snprintf(saved->problem, sizeof saved->problem, "%.300s %s", path, problem.data);
    return problem.size == 0;
}
