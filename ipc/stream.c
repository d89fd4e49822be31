#include "ipc/stream.h"

static uint32_t frame_check(const stream_frame *frame, uint64_t number)
{
    const uint64_t odd = 0x9e3779b97f4a7c15U;
    uint64_t mixed = ((number + 1) * odd ^ frame->size) * odd;
    return (uint32_t)(((mixed ^ mixed >> 29 ^ frame->kind) * odd) >> 32);
}

void stream_open(stream *self, ring out, ring in, uint32_t generation)
{
    stream_free(self);
    uint64_t first = (uint64_t)generation << 40;
    *self = (stream){.out = out, .in = in, .sent = first, .received = first};
}

void stream_free(stream *self)
{
    vecenv_buffer_free(&self->backlog);
    vecenv_buffer_free(&self->message);
}

void stream_republish(stream *self)
{
    ring_publish(&self->out);
    ring_publish(&self->in);
}

static bool send_or_keep(stream *self, const void *bytes, size_t size)
{
    ssize_t count = stream_has_backlog(self) ? 0 : ring_write(&self->out, bytes, size);
    if (count != RING_CORRUPT && (size_t)count < size) {
        buffer_append(&self->backlog, (const uint8_t *)bytes + count, size - (size_t)count);
    }
    return count != RING_CORRUPT;
}

stream_state stream_send(stream *self, uint32_t kind, vecenv_bytes body)
{
    stream_frame frame = {.size = body.size, .kind = kind};
    frame.check = frame_check(&frame, self->sent++);
    if (!send_or_keep(self, &frame, sizeof frame) || !send_or_keep(self, body.data, body.size)) {
        return STREAM_CORRUPT;
    }
    if (self->backlog.failed) {
        return STREAM_NO_MEMORY;
    }
    ring_publish(&self->out);
    ring_prepare(&self->out, sizeof frame + body.size);
    return stream_has_backlog(self) ? STREAM_MOVED : STREAM_DONE;
}

stream_state stream_flush(stream *self)
{
    if (!stream_has_backlog(self)) {
        return STREAM_DONE;
    }
    ssize_t count = ring_write(&self->out, self->backlog.data + self->backlog_sent,
                               self->backlog.size - self->backlog_sent);
    if (count <= 0) {
        return count == 0 ? STREAM_WAITING : STREAM_CORRUPT;
    }
    ring_publish(&self->out);
    self->backlog_sent += (size_t)count;
    if (self->backlog_sent < self->backlog.size) {
        return STREAM_MOVED;
    }
    vecenv_buffer_free(&self->backlog);
    self->backlog_sent = 0;
    return STREAM_DONE;
}

static stream_state receive_frame(stream *self)
{
    ssize_t count = ring_read(&self->in, (uint8_t *)&self->frame + self->frame_filled,
                              sizeof self->frame - self->frame_filled);
    if (count == RING_CORRUPT) {
        return STREAM_CORRUPT;
    }
    self->frame_filled += (size_t)count;
    if (self->frame_filled < sizeof self->frame) {
        return STREAM_MOVED;
    }
    buffer_clear_for(&self->message, self->frame.size);
    return self->frame.check == frame_check(&self->frame, self->received++) ? STREAM_DONE
                                                                            : STREAM_CORRUPT;
}

static stream_state receive_body(stream *self)
{
    /* Memory grows with the bytes that really arrive, not with the size that the peer claims. */
    size_t missing = self->frame.size - self->message.size;
    size_t wanted = missing < self->in.capacity ? missing : self->in.capacity;
    uint8_t *end = buffer_extend(&self->message, wanted);
    if (!end) {
        return STREAM_NO_MEMORY;
    }
    ssize_t count = ring_read(&self->in, end, wanted);
    if (count == RING_CORRUPT) {
        return STREAM_CORRUPT;
    }
    self->message.size -= wanted - (size_t)count;
    if ((size_t)count < missing) {
        return STREAM_MOVED;
    }
    self->frame_filled = 0;
    return STREAM_DONE;
}

stream_state stream_receive(stream *self)
{
    if (!ring_has_news(&self->in)) {
        return STREAM_WAITING;
    }
    stream_state state = STREAM_DONE;
    if (self->frame_filled < sizeof self->frame) {
        state = receive_frame(self);
    }
    if (state == STREAM_DONE) {
        state = receive_body(self);
    }
    ring_publish(&self->in);
    return state;
}
