/* Messages over ZeroMQ, which may drop any; and channels, which number them and keep each until the
 * peer has acknowledged it. Nothing here blocks. */
#ifndef NET_WIRE_TRANSPORT_H
#define NET_WIRE_TRANSPORT_H

#include "net/wire/loan.h"
#include "net/wire/wire.h"

/* A ZeroMQ socket. Its descriptor signals only changes, and a send may use up such a signal, so
 * `has_input` remembers what the descriptor will no longer tell. */
typedef struct zsocket {
    void *socket;
    int descriptor;
    bool has_input;
} zsocket;

enum { LONGEST_ROUTE = 255 };

/* Where a message goes. A DEALER's has no route. */
typedef struct peer {
    zsocket *zsocket;
    uint8_t route[LONGEST_ROUTE];
    size_t route_size;
} peer;

/* Whether it is a number from 0 to 65535. ZeroMQ and libc would take any other modulo 65536. */
bool is_port(const char *digits);

/* For a program's start. NULL on failure. */
void *transport_start(void);

bool zsocket_open(zsocket *self, void *context, int type);
void zsocket_close(zsocket *self);
void zsocket_set(const zsocket *self, int option, int value);

/* The frames of one message, valid until the next call. Frames past MAX_FRAMES + 1 are dropped.
 * `from` is given for a ROUTER, and NULL otherwise. Returns how many there are, or 0. */
size_t zsocket_receive(zsocket *self, peer *from, const vecenv_bytes **frames);

/* Of the message that was last received: "User-Id" or "Peer-Address". Never NULL. */
const char *received_property(const char *name);
void received_release(void);

void zsocket_send_frames(zsocket *self, const vecenv_bytes *frames, size_t count);

/* A header alone, which is freed. */
void peer_send(const peer *to, vecenv_buffer *header);

/* A numbered message that is being built. */
typedef struct outgoing {
    vecenv_buffer header;
    container fields;
    container items;
    vecenv_buffer frames; /* of vecenv_bytes; one with no address is the next part of `data` */
    vecenv_buffer data;
    loan *loan; /* holds the frames that have an address */
    size_t lent_size;
} outgoing;

container outgoing_add_item(outgoing *self);

/* Returns the frame's bytes, which last until the next frame is added; or NULL. */
uint8_t *outgoing_add_frame(outgoing *self, size_t size);

/* Adds a frame with no copy; false if it is too short for that to pay. Its bytes must not change
 * until the peer has acknowledged the message. A message can borrow from only one loan. */
bool outgoing_lend_frame(outgoing *self, loan *from, vecenv_bytes bytes);

typedef struct sent_message sent_message;

typedef struct channel {
    peer peer;
    uint8_t token[TOKEN_SIZE];
    uint64_t sent;
    uint64_t acknowledged;
    uint64_t received;
    sent_message *oldest;
    sent_message *newest;
    outgoing outgoing;
    bool failed; /* for lack of memory */
} channel;

/* Sends the outgoing message, if it holds anything. */
void channel_flush(channel *self);

/* Flushes first, unless the outgoing message has room for so many more frames and bytes. */
void channel_make_room(channel *self, size_t frames, size_t bytes, uint64_t longest);

void channel_take_ack(channel *self, uint64_t ack);
void channel_resend(channel *self);

/* Begins the header of a message that has no number. */
container channel_begin_unnumbered(const channel *self, vecenv_buffer *out, const char *type);
void channel_free(channel *self);

#endif
