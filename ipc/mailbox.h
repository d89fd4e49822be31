/* Messages over a Unix socket, queued so that neither end ever blocks on the other. */
#ifndef IPC_MAILBOX_H
#define IPC_MAILBOX_H

#include "ipc/buffer.h"

typedef struct mailbox {
    int socket;
    bool peer_gone;
    vecenv_buffer out;
    size_t out_sent;
    vecenv_buffer in;
    size_t in_taken;
} mailbox;

/* Returns an errno. */
int mailbox_pair(int *one, int *other);
void mailbox_close(mailbox *self);

/* Queues a message made of a head and a tail, and sends what it can. */
void mailbox_post(mailbox *self, const void *head, size_t head_size, vecenv_bytes tail);

/* Sends and receives what it can. True if it sent anything. */
bool mailbox_exchange(mailbox *self);

/* Takes the next whole message. `tail` is valid until the next exchange. */
bool mailbox_take(mailbox *self, void *head, size_t head_size, vecenv_bytes *tail);

/* Waits until an exchange would do something, `other` (or -1) is readable, or time is up. */
void mailbox_wait(const mailbox *self, int other, double seconds);

static inline bool mailbox_has_backlog(const mailbox *self)
{
    return self->out.size > 0;
}

static inline bool mailbox_out_of_memory(const mailbox *self)
{
    return self->out.failed || self->in.failed;
}

#endif
