#include "net/wire/transport.h"

#include <malloc.h>
#include <stdlib.h>

#include "net/wire/libzmq.h"

/* Below this, a copy is cheaper than a reference that another thread must drop. */
enum { LEAST_WORTH_SHARING = 8192, ROOM_FOR_ENVELOPE = 256 };

struct sent_message {
    _Atomic size_t references;
    sent_message *next;
    uint64_t number;
    outgoing outgoing;
};

/* Each program reads from one thread, one message at a time. */
static zmq_msg_t received[MAX_FRAMES + 1];
static vecenv_bytes received_frames[MAX_FRAMES + 1];
static size_t received_count;

bool is_port(const char *digits)
{
    size_t count = strspn(digits, "0123456789");
    return count > 0 && !digits[count] && strtoull(digits, NULL, 10) <= UINT16_MAX;
}

void *transport_start(void)
{
#ifdef M_MMAP_THRESHOLD
    /* Else each batch of images would be mapped, faulted in and unmapped again. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
#endif
    return zmq_ctx_new();
}

void zsocket_set(const zsocket *self, int option, int value)
{
    zmq_setsockopt(self->socket, option, &value, sizeof value);
}

bool zsocket_open(zsocket *self, void *context, int type)
{
    *self = (zsocket){.socket = zmq_socket(context, type), .descriptor = -1, .has_input = true};
    if (self->socket) {
        zsocket_set(self, ZMQ_LINGER, 0);
        zmq_getsockopt(self->socket, ZMQ_FD, &self->descriptor, &(size_t){sizeof self->descriptor});
    }
    return self->socket != NULL;
}

void zsocket_close(zsocket *self)
{
    if (self->socket) {
        zmq_close(self->socket);
    }
    *self = (zsocket){.descriptor = -1};
}

static void look_for_input(zsocket *self)
{
    int events = 0;
    zmq_getsockopt(self->socket, ZMQ_EVENTS, &events, &(size_t){sizeof events});
    self->has_input = events & ZMQ_POLLIN;
}

void received_release(void)
{
    while (received_count > 0) {
        zmq_msg_close(&received[--received_count]);
    }
}

const char *received_property(const char *name)
{
    const char *value = received_count > 0 ? zmq_msg_gets(&received[0], name) : NULL;
    return value ? value : "";
}

size_t zsocket_receive(zsocket *self, peer *from, const vecenv_bytes **frames)
{
    received_release();
    *frames = received_frames;
    if (from) {
        int size = zmq_recv(self->socket, from->route, sizeof from->route, ZMQ_DONTWAIT);
        self->has_input = size >= 0;
        if (size < 0) {
            return 0;
        }
        from->zsocket = self;
        from->route_size = size < LONGEST_ROUTE ? (size_t)size : LONGEST_ROUTE;
    }
    for (bool has_more = true; has_more;) {
        if (received_count > MAX_FRAMES) {
            zmq_msg_close(&received[--received_count]);
        }
        zmq_msg_t *frame = &received[received_count];
        zmq_msg_init(frame);
        if (zmq_msg_recv(frame, self->socket, ZMQ_DONTWAIT) < 0) {
            break;
        }
        received_frames[received_count++] =
            (vecenv_bytes){zmq_msg_data(frame), zmq_msg_size(frame)};
        has_more = zmq_msg_more(frame);
    }
    self->has_input = received_count > 0;
    return received_count;
}

static void outgoing_free(outgoing *self)
{
    vecenv_buffer_free(&self->header);
    vecenv_buffer_free(&self->data);
    vecenv_buffer_free(&self->frames);
    loan_release(self->loan);
    *self = (outgoing){0};
}

/* ZeroMQ also calls this, on a thread of its own. */
static void release_sent(void *data, void *kept)
{
    (void)data;
    sent_message *self = kept;
    if (atomic_fetch_sub(&self->references, 1) == 1) {
        outgoing_free(&self->outgoing);
        free(self);
    }
}

/* ZeroMQ takes a message whole or not at all, so only the first frame can be refused. */
static bool send_frame(zsocket *to, vecenv_bytes bytes, bool has_more, sent_message *owner)
{
    int flags = ZMQ_DONTWAIT | (has_more ? ZMQ_SNDMORE : 0);
    zmq_msg_t shared;
    if (!owner || bytes.size < LEAST_WORTH_SHARING ||
        zmq_msg_init_data(&shared, (void *)bytes.data, bytes.size, release_sent, owner) != 0) {
        return zmq_send(to->socket, bytes.size ? (const void *)bytes.data : "", bytes.size,
                        flags) >= 0;
    }
    atomic_fetch_add(&owner->references, 1);
    bool is_sent = zmq_msg_send(&shared, to->socket, flags) >= 0;
    zmq_msg_close(&shared);
    return is_sent;
}

void zsocket_send_frames(zsocket *self, const vecenv_bytes *frames, size_t count)
{
    for (size_t i = 0; i < count && send_frame(self, frames[i], i + 1 < count, NULL); i++) {
    }
    look_for_input(self);
}

static size_t frame_count(const outgoing *self)
{
    return self->frames.size / sizeof(vecenv_bytes);
}

static void send_outgoing(const peer *to, const outgoing *whole, sent_message *owner)
{
    zsocket *out = to->zsocket;
    if (!out || !out->socket) {
        return;
    }
    size_t count = frame_count(whole);
    const vecenv_bytes *frames = (const vecenv_bytes *)whole->frames.data;
    vecenv_bytes data = buffer_bytes(&whole->data);
    bool is_going = (to->route_size == 0 ||
                     send_frame(out, (vecenv_bytes){to->route, to->route_size}, true, NULL)) &&
                    send_frame(out, buffer_bytes(&whole->header), count > 0, owner);
    for (size_t i = 0; is_going && i < count; i++) {
        vecenv_bytes frame = frames[i];
        frame.data = frame.data ? frame.data : bytes_take(&data, frame.size);
        is_going = send_frame(out, frame, i + 1 < count, owner);
    }
    look_for_input(out);
}

void peer_send(const peer *to, vecenv_buffer *header)
{
    if (!header->failed) {
        send_outgoing(to, &(outgoing){.header = *header}, NULL);
    }
    vecenv_buffer_free(header);
}

container outgoing_add_item(outgoing *self)
{
    if (self->header.size == 0) {
        self->fields = map_begin(&self->header);
        self->items = list_begin(map_add(self->fields, "items"));
    }
    return map_begin(list_add(self->items));
}

uint8_t *outgoing_add_frame(outgoing *self, size_t size)
{
    buffer_append(&self->frames, &(vecenv_bytes){.size = size}, sizeof(vecenv_bytes));
    return size > 0 ? buffer_extend(&self->data, size) : NULL;
}

bool outgoing_lend_frame(outgoing *self, loan *from, vecenv_bytes bytes)
{
    if (!from || bytes.size < LEAST_WORTH_SHARING) {
        return false;
    }
    self->loan = self->loan ? self->loan : loan_hold(from);
    self->lent_size += bytes.size;
    bytes.data = loan_address(from, bytes.data);
    buffer_append(&self->frames, &bytes, sizeof bytes);
    return true;
}

void channel_flush(channel *self)
{
    outgoing *made = &self->outgoing;
    if (made->header.size == 0 && !made->header.failed) {
        return;
    }
    map_envelope(made->fields, "work", self->token);
    map_integer(made->fields, "seq", (int64_t)self->sent + 1);
    map_integer(made->fields, "ack", (int64_t)self->received);
    sent_message *kept = malloc(sizeof *kept);
    self->failed |= !kept || made->header.failed || made->data.failed || made->frames.failed;
    if (!kept || self->failed) {
        free(kept);
        outgoing_free(made);
        return;
    }
    *kept = (sent_message){.references = 1, .number = ++self->sent, .outgoing = *made};
    *made = (outgoing){0};
    *(self->oldest ? &self->newest->next : &self->oldest) = kept;
    self->newest = kept;
    send_outgoing(&self->peer, &kept->outgoing, kept);
}

void channel_make_room(channel *self, size_t frames, size_t bytes, uint64_t longest)
{
    const outgoing *made = &self->outgoing;
    if (1 + frame_count(made) + frames > MAX_FRAMES ||
        made->header.size + made->data.size + made->lent_size + bytes + ROOM_FOR_ENVELOPE >
            longest) {
        channel_flush(self);
    }
}

void channel_take_ack(channel *self, uint64_t ack)
{
    while (self->oldest && self->oldest->number <= ack) {
        sent_message *done = self->oldest;
        self->oldest = done->next;
        self->acknowledged = done->number;
        release_sent(NULL, done);
    }
}

void channel_resend(channel *self)
{
    for (sent_message *kept = self->oldest; kept; kept = kept->next) {
        send_outgoing(&self->peer, &kept->outgoing, kept);
    }
}

container channel_begin_unnumbered(const channel *self, vecenv_buffer *out, const char *type)
{
    container header = map_begin(out);
    map_envelope(header, type, self->token);
    map_integer(header, "ack", (int64_t)self->received);
    map_integer(header, "sent", (int64_t)self->sent);
    return header;
}

void channel_free(channel *self)
{
    channel_take_ack(self, UINT64_MAX);
    outgoing_free(&self->outgoing);
    *self = (channel){0};
}
