#include "ipc/wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/clock.h"

/* Sleeping and waking cost tens of microseconds, which only a wait of this order can notice. */
static const double longest_spin = 200e-6;
/* About the CPU time that a sleep and a wake-up take. */
static const double brief_spin = 10e-6;
enum { PAUSES_PER_SPIN = 8 };

void eventcount_wait(eventcount *self, uint32_t ticket, uint32_t groups, double until)
{
    struct timespec deadline = clock_timespec(until);
    syscall(SYS_futex, self, FUTEX_WAIT_BITSET, ticket, until > 0 ? &deadline : NULL, NULL, groups);
}

void eventcount_notify(eventcount *self, uint32_t groups)
{
    /* Pairs with eventcount_prepare. */
    atomic_fetch_add_explicit(self, 1, memory_order_release);
    syscall(SYS_futex, self, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, groups);
}

spinner spinner_for(spin_style style)
{
    double longest = style.is_brief ? brief_spin : longest_spin;
    return (spinner){.yields = style.yields, .longest = longest, .budget = longest};
}

int32_t publish_core(_Atomic int32_t *core)
{
    int32_t own = sched_getcpu();
    if (atomic_load_explicit(core, memory_order_relaxed) != own) {
        atomic_store_explicit(core, own, memory_order_relaxed);
    }
    return own;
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
    if (self->yields || self->shares_core) {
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
        bool was_short = clock_now() - self->began < self->longest;
        self->budget = was_short ? self->longest : self->budget / 2;
        self->began = 0;
    }
}
