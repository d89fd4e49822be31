#include "tests/c/support/saboteur.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/os/resources.h"

/* The linker and the compiler choose these names. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */

static sabotage *plan;
static pid_t learner;
static pid_t supervisor;
static long live_allocations;

void *__real_mmap(void *a, size_t b, int c, int d, int e, off_t f);

static void map_plan(int file)
{
    plan = __real_mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

sabotage *sabotage_share(void)
{
    char path[64];
    int file = memfd_create("sabotage", MFD_CLOEXEC);
    (void)!ftruncate(file, sizeof *plan);
    learner = getpid();
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)learner, file);
    setenv(SABOTAGE_VARIABLE, path, 1);
    map_plan(file);
    return plan;
}

__attribute__((constructor)) static void join_plan(void)
{
    const char *path = getenv(SABOTAGE_VARIABLE);
    if (path) {
        int file = open(path, O_RDWR);
        supervisor = getpid();
        map_plan(file);
        close(file);
    }
}

long sabotage_live_allocations(void)
{
    return live_allocations;
}

static bool strikes(sabotage_kind kind)
{
    return plan && plan->kind == (int)kind && atomic_fetch_sub(&plan->countdown, 1) == 1;
}

static bool runs_out(void)
{
    if (!strikes(learner ? SABOTAGE_LEARNER_RESOURCES : SABOTAGE_PROGRAM_RESOURCES)) {
        return false;
    }
    errno = ENOMEM;
    return true;
}

static bool is_denied_standby(void)
{
    errno = EAGAIN;
    return plan && plan->denies_standbys && !learner && getpid() != supervisor;
}

static void *counted(void *memory)
{
    live_allocations += memory != NULL;
    return memory;
}

#define WRAP(type, name, parameters, result)                                                       \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        return result;                                                                             \
    }

/* clang-format off */
WRAP(void *, malloc, (size_t a), runs_out() ? NULL : counted(__real_malloc(a)))
WRAP(void *, calloc, (size_t a, size_t b), runs_out() ? NULL : counted(__real_calloc(a, b)))
WRAP(void *, realloc, (void *a, size_t b),
     runs_out() ? NULL : a ? __real_realloc(a, b) : counted(__real_realloc(a, b)))
WRAP(void *, strdup, (const char *a), runs_out() ? NULL : counted(__real_strdup(a)))
WRAP(void *, strndup, (const char *a, size_t b), runs_out() ? NULL : counted(__real_strndup(a, b)))
WRAP(void *, mmap, (void *a, size_t b, int c, int d, int e, off_t f),
     runs_out() ? MAP_FAILED : __real_mmap(a, b, c, d, e, f))
WRAP(pid_t, fork, (void), is_denied_standby() || runs_out() ? -1 : __real_fork())
WRAP(int, memfd_create, (const char *a, unsigned b),
     (plan && plan->kind == SABOTAGE_NO_MEMFD) || runs_out() ? -1 : __real_memfd_create(a, b))
WRAP(int, socketpair, (int a, int b, int c, int *d), runs_out() ? -1 : __real_socketpair(a, b, c, d))
WRAP(int, posix_fallocate, (int a, off_t b, off_t c),
     runs_out() ? ENOSPC : __real_posix_fallocate(a, b, c))
WRAP(int, pthread_create, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d),
     runs_out() ? EAGAIN : __real_pthread_create(a, b, c, d))
WRAP(int, posix_spawnp, (pid_t *a, const char *b, const posix_spawn_file_actions_t *c,
                         const posix_spawnattr_t *d, char *const *e, char *const *f),
     runs_out() ? EAGAIN : __real_posix_spawnp(a, b, c, d, e, f))
/* clang-format on */

void __real_free(void *memory);
void __wrap_free(void *memory)
{
    live_allocations -= memory != NULL;
    __real_free(memory);
}

/* Hides the plan from the guard, which would give each replay a private countdown. */
bool __real_list_shared_ranges(vecenv_buffer *out);
bool __wrap_list_shared_ranges(vecenv_buffer *out)
{
    bool is_listed = __real_list_shared_ranges(out);
    FOR_EACH (shared_range, range, out) {
        if (range->start == (uint8_t *)plan) {
            out->size -= sizeof *range;
            memmove(range, out->data + out->size, sizeof *range);
            break;
        }
    }
    return is_listed;
}

/* A point is an entry to or an exit from a function, called from one place. Each counts only its
 * first few visits, or polling would make the sweep endless. */
static void pass_point(const void *function, const void *caller, uintptr_t is_exit)
{
    enum { POINTS = 1 << 16, VISITS = 3 };
    static uint8_t visits[POINTS];
    static pid_t first_worker;
    if (!plan || plan->kind != SABOTAGE_KILL_WORKER || getpid() == supervisor ||
        gettid() != getpid()) {
        return;
    }
    first_worker = first_worker ? first_worker : getpid();
    uintptr_t origin = (uintptr_t)visits;
    uintptr_t point = (((uintptr_t)function - origin) * 31 + (uintptr_t)caller - origin) * 2;
    uint8_t *count = &visits[(point + is_exit) % POINTS];
    if (*count < VISITS) {
        ++*count;
        if (strikes(SABOTAGE_KILL_WORKER)) {
            plan->has_killed_standby = getpid() != first_worker;
            raise(SIGKILL);
        }
    }
}

void __cyg_profile_func_enter(void *function, void *caller)
{
    pass_point(function, caller, 0);
}

void __cyg_profile_func_exit(void *function, void *caller)
{
    pass_point(function, caller, 1);
}

/* NOLINTEND(bugprone-reserved-identifier) */
