/* Turning a client away, and ending its session. */
#include <sys/eventfd.h>

#include "net/server/server.h"

/* A client's longer grace holds only while it waits, and the server is not stopping. */
static const double longest_unwatched_grace = 60;

void server_refuse(const peer *to, const uint8_t *token, const char *code, const char *reason)
{
    vecenv_buffer out = {0};
    container header = map_begin(&out);
    map_envelope(header, "refusal", token);
    map_string(header, "code", code);
    /* It may quote the client, or be cut within a character, and a string must be UTF-8. */
    text plain = {0};
    say(&plain, "%s", reason);
    for (size_t i = 0; i < plain.size; i++) {
        plain.data[i] = (char)((uint8_t)plain.data[i] > '~' ? '?' : plain.data[i]);
    }
    map_string(header, "message", plain.data);
    peer_send(to, &out);
}

void session_end(session *self, double grace, const char *reason)
{
    if (self->state == SESSION_RUNNING) {
        log_line("pool %llu is closing: %s", (unsigned long long)self->number, reason);
        self->state = SESSION_ENDING;
        self->grace = grace;
        eventcount_notify(&pool_segment_header(self->pool->segment)->learner_wakeup, WAKE_ALL);
        eventfd_write(self->server->wakeup_fd, 1);
    } else if (grace < 0 ? self->grace >= 0 : grace == 0 && self->grace > longest_unwatched_grace) {
        self->grace = grace;
        self->finishes_work = false;
        self->state = SESSION_ENDING;
    }
}

void session_refuse(session *self, const char *code, const char *reason)
{
    channel_flush(&self->channel);
    server_refuse(&self->channel.peer, self->channel.token, code, reason);
    session_end(self, 0, reason);
}
