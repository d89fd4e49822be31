#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "ipc/stream.h"
#include "ipc/wait.h"
#include "tests/c/support.h"

TestSuite(rings, .timeout = TIME_LIMIT);

enum { CAPACITY = 256, MESSAGES = 3000, LARGEST = 40 * CAPACITY };

typedef struct duplex {
    ring_shared positions[2];
    uint8_t data[2][CAPACITY];
    bell bell;
    _Atomic int asleep;
    _Atomic int turn;
} duplex;

static duplex *new_duplex(void)
{
    duplex *self =
        mmap(NULL, sizeof *self, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert(self != MAP_FAILED);
    return self;
}

static stream end_of(duplex *shared, int side, uint32_t generation)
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

static void *echo(void *shared)
{
    stream self = end_of(shared, 1, 7);
    for (int i = 0; i < MESSAGES && receive_whole(&self); i++) {
        send_whole(&self, self.frame.kind, buffer_bytes(&self.message));
    }
    stream_free(&self);
    return NULL;
}

/* Sizes run from nothing to many rings, so every offset wraps. */
static void expect_echoes(duplex *shared)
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
    cr_assert(all_equal);
    stream_free(&self);
}

static void with_process(void *(*peer)(void *), void (*test)(duplex *))
{
    duplex *shared = new_duplex();
    pid_t child = fork();
    if (child == 0) {
        peer(shared);
        _exit(0);
    }
    test(shared);
    cr_assert_eq(waitpid(child, NULL, 0), child);
}

/* ThreadSanitizer sees only within one process. */
static void with_thread(void *(*peer)(void *), void (*test)(duplex *))
{
    duplex *shared = new_duplex();
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, peer, shared), 0);
    test(shared);
    pthread_join(thread, NULL);
}

Test(rings, messages_of_any_size_cross_processes)
{
    with_process(echo, expect_echoes);
}

Test(rings, messages_of_any_size_cross_threads)
{
    with_thread(echo, expect_echoes);
}

/* Both sides sleep with no timeout, so one lost wake-up is a hang. */
static int take_turns(duplex *shared, int side)
{
    for (int turn = side; turn < 2 * MESSAGES; turn += 2) {
        while (atomic_load(&shared->turn) != turn) {
            uint32_t ticket = bell_ticket(&shared->bell);
            atomic_fetch_or(&shared->asleep, 1 << side);
            if (atomic_load(&shared->turn) != turn) {
                bell_wait(&shared->bell, ticket, 1U << side, 0);
            }
            atomic_fetch_and(&shared->asleep, ~(1 << side));
        }
        atomic_store(&shared->turn, turn + 1);
        if (atomic_load(&shared->asleep) & 1 << !side) {
            bell_ring(&shared->bell, 1U << !side);
        }
    }
    return atomic_load(&shared->turn);
}

static void *take_odd_turns(void *shared)
{
    take_turns(shared, 1);
    return NULL;
}

static void take_even_turns(duplex *shared)
{
    cr_assert_geq(take_turns(shared, 0), 2 * MESSAGES - 1);
}

Test(rings, a_bell_wakes_another_process_every_time)
{
    with_process(take_odd_turns, take_even_turns);
}

Test(rings, a_full_ring_takes_nothing_until_it_is_read)
{
    duplex *shared = new_duplex();
    ring writer = ring_writer(shared->positions, shared->data[0], CAPACITY);
    ring reader = ring_reader(shared->positions, shared->data[0], CAPACITY);
    uint8_t bytes[2 * CAPACITY] = {0};
    cr_assert_eq(ring_write(&writer, bytes, sizeof bytes), CAPACITY);
    cr_assert_eq(ring_write(&writer, bytes, 1), 0);
    cr_assert_eq(ring_read(&reader, bytes, 10), 0, "nothing shows before it is published");
    ring_publish(&writer);
    cr_assert_eq(ring_read(&reader, bytes, 10), 10);
    ring_publish(&reader);
    cr_assert_eq(ring_write(&writer, bytes, sizeof bytes), 10);
}

Test(rings, an_impossible_position_is_corrupt)
{
    const uint64_t lies[] = {CAPACITY + 1, UINT64_MAX, 1ULL << 63};
    uint8_t bytes[2 * CAPACITY] = {0};
    for (size_t i = 0; i < sizeof lies / sizeof lies[0]; i++) {
        duplex *shared = new_duplex();
        ring writer = ring_writer(shared->positions, shared->data[0], CAPACITY);
        ring reader = ring_reader(shared->positions, shared->data[0], CAPACITY);
        shared->positions[0].written = shared->positions[0].read = lies[i];
        cr_assert_eq(ring_read(&reader, bytes, sizeof bytes), RING_CORRUPT);
        cr_assert_eq(ring_write(&writer, bytes, sizeof bytes), RING_CORRUPT);
    }
}

Test(rings, a_message_from_another_generation_is_refused)
{
    duplex *shared = new_duplex();
    stream older = end_of(shared, 0, 1);
    stream newer = end_of(shared, 1, 2);
    cr_assert_eq(stream_send(&older, 0, (vecenv_bytes){(const uint8_t *)"x", 1}), STREAM_DONE);
    cr_assert_eq(stream_receive(&newer), STREAM_CORRUPT);
}

Test(rings, a_damaged_length_is_refused)
{
    duplex *shared = new_duplex();
    stream sender = end_of(shared, 0, 0);
    stream receiver = end_of(shared, 1, 0);
    cr_assert_eq(stream_send(&sender, 0, (vecenv_bytes){(const uint8_t *)"x", 1}), STREAM_DONE);
    shared->data[0][5] ^= 1;
    cr_assert_eq(stream_receive(&receiver), STREAM_CORRUPT);
}
