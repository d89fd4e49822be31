#include "ipc/wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/clock.h"

/* Sleeping and waking cost tens of microseconds, which only a wait of this order can notice. */
static const double longest_spin = 200e-6;
enum { PAUSES_PER_SPIN = 8, MOST_CORES = 8192 };

void bell_wait(bell *self, uint32_t ticket, uint32_t groups, double until)
{
    struct timespec deadline = clock_timespec(until);
    syscall(SYS_futex, self, FUTEX_WAIT_BITSET, ticket, until > 0 ? &deadline : NULL, NULL, groups);
}

void bell_ring(bell *self, uint32_t groups)
{
    /* Pairs with bell_ticket. */
    atomic_fetch_add_explicit(self, 1, memory_order_release);
    syscall(SYS_futex, self, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, groups);
}

uint32_t usable_cores(void)
{
    cpu_set_t sets[MOST_CORES / CPU_SETSIZE];
    if (sched_getaffinity(0, sizeof sets, sets) != 0) {
        return 1;
    }
    return (uint32_t)CPU_COUNT_S(sizeof sets, sets);
}

spinner spinner_for(uint32_t processes)
{
    return (spinner){.crowded = processes > usable_cores(), .budget = longest_spin};
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

bool spinner_spin(spinner *self)
{
    double now = clock_now();
    if (self->began == 0) {
        self->began = now;
    }
    if (now - self->began >= self->budget) {
        return false;
    }
    if (self->crowded) {
        sched_yield();
    } else {
        for (int i = 0; i < PAUSES_PER_SPIN; i++) {
            relax();
        }
    }
    return true;
}

void spinner_done(spinner *self)
{
    if (self->began != 0) {
        bool was_short = clock_now() - self->began < longest_spin;
        self->budget = was_short ? longest_spin : self->budget / 2;
        self->began = 0;
    }
}
