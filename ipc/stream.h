/* Messages of any size over a pair of rings. Nothing here blocks. */
#ifndef IPC_STREAM_H
#define IPC_STREAM_H

#include "ipc/buffer.h"
#include "ipc/ring.h"

typedef enum stream_state {
    STREAM_DONE,    /* all is sent, or a whole message is in */
    STREAM_WAITING, /* nothing could move */
    STREAM_MOVED,   /* some bytes moved, and the peer may be waiting for that */
    STREAM_CORRUPT,
    STREAM_NO_MEMORY,
} stream_state;

typedef struct stream_frame {
    uint64_t size;
    uint32_t kind;
    uint32_t check; /* over the fields above, the message's number and the generation */
} stream_frame;

typedef struct stream {
    ring out;
    ring in;
    uint64_t sent;
    uint64_t received;
    vecenv_buffer backlog; /* what did not fit in the ring */
    size_t backlog_sent;
    stream_frame frame; /* of the message coming in */
    size_t frame_filled;
    vecenv_buffer message;
} stream;

/* Starts over on empty rings. Messages from any other generation will not pass the check. */
void stream_open(stream *self, ring out, ring in, uint32_t generation);
void stream_free(stream *self);

/* Unless it returns STREAM_DONE, the rest is kept for stream_flush. */
stream_state stream_send(stream *self, uint32_t kind, vecenv_bytes body);
stream_state stream_flush(stream *self);

/* After STREAM_DONE, frame.kind and `message` hold the message until the next call. */
stream_state stream_receive(stream *self);

/* Publishes both positions again, in case a stray write hit them. */
void stream_republish(stream *self);

static inline bool stream_has_backlog(const stream *self)
{
    return self->backlog.size > 0;
}

static inline bool stream_is_mid_message(const stream *self)
{
    return stream_has_backlog(self) || self->frame_filled > 0;
}

#endif
