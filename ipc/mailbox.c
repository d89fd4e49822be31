#include "ipc/mailbox.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "ipc/clock.h"
#include "ipc/segment.h"

enum { READ_CHUNK = 16384 };

int mailbox_pair(int *one, int *other)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0) {
        return errno;
    }
    *one = descriptor_move_up(ends[0]);
    *other = descriptor_move_up(ends[1]);
    return *one < 0 || *other < 0 ? EMFILE : 0;
}

void mailbox_close(mailbox *self)
{
    descriptor_close(&self->socket);
    vecenv_buffer_free(&self->out);
    vecenv_buffer_free(&self->in);
    *self = (mailbox){.socket = -1, .peer_gone = true};
}

static bool would_block(void)
{
    return errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM;
}

static bool send_queued(mailbox *self)
{
    if (!mailbox_has_backlog(self) || self->out.failed) {
        return false;
    }
    ssize_t count = send(self->socket, self->out.data + self->out_sent,
                         self->out.size - self->out_sent, MSG_NOSIGNAL);
    if (count >= 0) {
        self->out_sent += (size_t)count;
    }
    if (self->out_sent == self->out.size || (count < 0 && !would_block())) {
        vecenv_buffer_free(&self->out);
        self->out_sent = 0;
    }
    return count > 0;
}

void mailbox_post(mailbox *self, const void *head, size_t head_size, vecenv_bytes tail)
{
    uint64_t tail_size = tail.size;
    buffer_append(&self->out, &tail_size, sizeof tail_size);
    buffer_append(&self->out, head, head_size);
    buffer_append(&self->out, tail.data, tail.size);
    send_queued(self);
}

bool mailbox_exchange(mailbox *self)
{
    bool sent = send_queued(self);
    buffer_drop_front(&self->in, self->in_taken);
    self->in_taken = 0;
    while (!self->peer_gone) {
        uint8_t chunk[READ_CHUNK];
        ssize_t count = recv(self->socket, chunk, sizeof chunk, 0);
        if (count <= 0) {
            self->peer_gone = count == 0 || !would_block();
            break;
        }
        buffer_append(&self->in, chunk, (size_t)count);
    }
    return sent;
}

bool mailbox_take(mailbox *self, void *head, size_t head_size, vecenv_bytes *tail)
{
    vecenv_bytes in = buffer_bytes(&self->in);
    uint64_t tail_size;
    bytes_take(&in, self->in_taken);
    const uint8_t *start = bytes_take(&in, sizeof tail_size + head_size);
    if (!start) {
        return false;
    }
    memcpy(&tail_size, start, sizeof tail_size);
    *tail = (vecenv_bytes){bytes_take(&in, tail_size), tail_size};
    if (!tail->data) {
        return false;
    }
    memcpy(head, start + sizeof tail_size, head_size);
    self->in_taken = self->in.size - in.size;
    return true;
}

void mailbox_wait(const mailbox *self, int other, double seconds)
{
    struct pollfd watched[] = {
        {.fd = self->peer_gone ? -1 : self->socket,
         .events = (short)(POLLIN | (mailbox_has_backlog(self) ? POLLOUT : 0))},
        {.fd = other, .events = POLLIN},
    };
    struct timespec span = clock_timespec(seconds > 0 ? seconds : 0);
    ppoll(watched, 2, &span, NULL);
}
