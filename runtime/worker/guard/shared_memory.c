/* A mapping can be a whole data set, so it is write-protected, and only the parts that are written
 * to are copied. */
#include "runtime/worker/guard/shared_memory.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "ipc/segment.h"

enum { PART_SIZE = SEGMENT_ALIGNMENT };

typedef struct private_range {
    shared_range range;
    uint8_t *original; /* a second mapping of the same pages */
    bool *is_copied;   /* for each part */
} private_range;

/* Static, for the signal handler. */
static private_range held[MAX_OUTSIDE_RANGES];
static size_t held_count;
static struct sigaction former_handler;
static atomic_flag is_copying = ATOMIC_FLAG_INIT;

static bool move_to(void *from, size_t size, void *to)
{
    return mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

static bool copy_part(const private_range *own, size_t part)
{
    size_t offset = part * PART_SIZE;
    size_t size = own->range.size - offset < PART_SIZE ? own->range.size - offset : PART_SIZE;
    void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) {
        return false;
    }
    memcpy(copy, own->original + offset, size);
    return move_to(copy, size, own->range.start + offset);
}

static void copy_on_write(int signal_number, siginfo_t *info, void *context)
{
    (void)context;
    bool is_handled = false;
    while (atomic_flag_test_and_set(&is_copying)) {
    }
    for (const private_range *own = held; info->si_code > 0 && own < held + held_count; own++) {
        size_t offset = (uintptr_t)info->si_addr - (uintptr_t)own->range.start;
        if (offset < own->range.size) {
            bool *is_copied = &own->is_copied[offset / PART_SIZE];
            is_handled = *is_copied = *is_copied || copy_part(own, offset / PART_SIZE);
        }
    }
    atomic_flag_clear(&is_copying);
    if (!is_handled) {
        /* A real crash. A fault comes again by itself, and a signal that was sent does not. */
        sigaction(signal_number, &former_handler, NULL);
        if (info->si_code <= 0) {
            raise(signal_number);
        }
    }
}

static bool hold(const shared_range *range)
{
    private_range own = {*range, mremap(range->start, 0, range->size, MREMAP_MAYMOVE), NULL};
    if (own.original == MAP_FAILED) {
        return false;
    }
    own.is_copied = calloc(range->size / PART_SIZE + 1, sizeof(bool));
    held[held_count++] = own;
    return own.is_copied && mprotect(range->start, range->size, PROT_READ) == 0;
}

bool ranges_make_private(const shared_range *ranges, size_t count)
{
    struct sigaction action = {.sa_sigaction = copy_on_write, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    bool is_held = count == 0 || sigaction(SIGSEGV, &action, &former_handler) == 0;
    for (size_t i = 0; is_held && i < count; i++) {
        is_held = hold(&ranges[i]);
    }
    if (!is_held) {
        ranges_share_again();
    }
    return is_held;
}

void ranges_share_again(void)
{
    for (const private_range *own = held; own < held + held_count; own++) {
        if (!move_to(own->original, own->range.size, own->range.start)) {
            abort();
        }
        free(own->is_copied);
    }
    held_count = 0;
    /* Unless a library has put a handler of its own there since. */
    struct sigaction now;
    if (sigaction(SIGSEGV, NULL, &now) == 0 && now.sa_sigaction == copy_on_write) {
        sigaction(SIGSEGV, &former_handler, NULL);
    }
}
