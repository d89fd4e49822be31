#include "tests/c/support.h"
#include "tests/c/support/duplex.h"

TestSuite(rings, .timeout = TIME_LIMIT);

static void expect_across_processes(void *(*peer)(void *), bool (*goes_well)(duplex *))
{
    duplex *shared = new_duplex();
    pid_t child = fork();
    if (child == 0) {
        peer(shared);
        _exit(0);
    }
    cr_assert_gt(child, 0);
    bool went_well = goes_well(shared);
    kill(child, SIGKILL);
    cr_assert_eq(waitpid(child, NULL, 0), child);
    cr_assert(went_well);
}

Test(rings, messages_of_any_size_cross_processes)
{
    expect_across_processes(echo, hears_echoes);
}

Test(rings, a_bell_wakes_another_process_every_time)
{
    expect_across_processes(take_odd_turns, takes_even_turns);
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
