#include "tests/c/support/duplex.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

duplex *new_duplex(void)
{
    duplex *self =
        mmap(NULL, sizeof *self, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (self == MAP_FAILED) {
        abort();
    }
    return self;
}

stream end_of(duplex *shared, int side, uint32_t generation)
{
    stream self = {0};
    stream_open(&self, ring_writer(&shared->positions[side], shared->data[side], CAPACITY),
                ring_reader(&shared->positions[!side], shared->data[!side], CAPACITY), generation);
    return self;
}

static bool send_whole(stream *self, uint32_t kind, vecenv_bytes body)
{
    stream_state state = stream_send(self, kind, body);
    while (state == STREAM_MOVED || state == STREAM_WAITING) {
        sched_yield();
        state = stream_flush(self);
    }
    return state == STREAM_DONE;
}

static bool receive_whole(stream *self)
{
    stream_state state;
    while ((state = stream_receive(self)) == STREAM_MOVED || state == STREAM_WAITING) {
        sched_yield();
    }
    return state == STREAM_DONE;
}

void *echo(void *shared)
{
    stream self = end_of(shared, 1, 7);
    for (int i = 0; i < MESSAGES && receive_whole(&self); i++) {
        send_whole(&self, self.frame.kind, buffer_bytes(&self.message));
    }
    stream_free(&self);
    return NULL;
}

/* Sizes run from nothing to many rings, so every offset wraps. */
bool hears_echoes(duplex *shared)
{
    static uint8_t body[LARGEST];
    stream self = end_of(shared, 0, 7);
    bool all_equal = true;
    for (uint32_t i = 0; all_equal && i < MESSAGES; i++) {
        size_t size = i % 50 == 49 ? LARGEST - i : i % (CAPACITY + 40);
        for (size_t at = 0; at < size; at++) {
            body[at] = (uint8_t)(at * 31 + i);
        }
        all_equal = send_whole(&self, i, (vecenv_bytes){body, size}) && receive_whole(&self) &&
                    self.frame.kind == i && self.message.size == size &&
                    memcmp(self.message.data, body, size) == 0;
    }
    stream_free(&self);
    return all_equal;
}

/* Both sides sleep with no timeout, so one lost wake-up is a hang. */
static int take_turns(duplex *shared, int side)
{
    for (int turn = side; turn < 2 * MESSAGES; turn += 2) {
        while (atomic_load(&shared->turn) != turn) {
            uint32_t ticket = eventcount_prepare(&shared->eventcount);
            atomic_fetch_or(&shared->asleep, 1 << side);
            if (atomic_load(&shared->turn) != turn) {
                eventcount_wait(&shared->eventcount, ticket, 1U << side, 0);
            }
            atomic_fetch_and(&shared->asleep, ~(1 << side));
        }
        atomic_store(&shared->turn, turn + 1);
        if (atomic_load(&shared->asleep) & 1 << !side) {
            eventcount_notify(&shared->eventcount, 1U << !side);
        }
    }
    return atomic_load(&shared->turn);
}

void *take_odd_turns(void *shared)
{
    take_turns(shared, 1);
    return NULL;
}

bool takes_even_turns(duplex *shared)
{
    return take_turns(shared, 0) >= 2 * MESSAGES - 1;
}
