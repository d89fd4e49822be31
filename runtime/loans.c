#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "runtime/pool.h"

/* Below this size, a copy is as quick as a loan. */
enum { SMALLEST_LENT_COLUMN = 128 << 10 };
/* A borrower that writes pays a fault for each page, which is dearer than a copy. */
enum { PAUSE_AFTER_WRITES = 256 };

struct vecenv_loan {
    mapping view;
    mapping heirloom; /* during a fork: the child's copy */
    _Atomic bool is_out;
    bool is_orphan; /* its pool has closed */
    LIST_ENTRY(vecenv_loan) peers;
};

static LIST_HEAD(, vecenv_loan) all_loans = LIST_HEAD_INITIALIZER(all_loans);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* A child does not inherit the views, since the slots will be used again. It gets copies. */

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    for (vecenv_loan *loan = LIST_FIRST(&all_loans); loan; loan = LIST_NEXT(loan, peers)) {
        void *copy = loan_is_out(loan) ? mmap(NULL, loan->view.size, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                       : MAP_FAILED;
        if (copy != MAP_FAILED) {
            loan->heirloom =
                (mapping){memcpy(copy, loan->view.base, loan->view.size), loan->view.size};
        }
    }
}

static void in_parent(void)
{
    for (vecenv_loan *loan = LIST_FIRST(&all_loans); loan; loan = LIST_NEXT(loan, peers)) {
        segment_unmap(&loan->heirloom);
    }
    pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
    for (vecenv_loan *loan; (loan = LIST_FIRST(&all_loans));) {
        mapping copy = loan->heirloom;
        if (!copy.base || mremap(copy.base, copy.size, copy.size, MREMAP_MAYMOVE | MREMAP_FIXED,
                                 loan->view.base) == MAP_FAILED) {
            loan->view = (mapping){0};
        }
        /* It is plain memory now, which later forks need no help with. */
        LIST_REMOVE(loan, peers);
        loan->peers.le_prev = NULL;
    }
    pthread_mutex_unlock(&lock);
}

static bool watches_forks;

static void watch_forks(void)
{
    watches_forks = pthread_atfork(before_fork, in_parent, in_child) == 0;
}

static bool is_lendable(const vecenv_pool *pool, size_t leaf)
{
    /* Booleans are made exactly 0 or 1 as they are copied. */
    const vecenv_leaf *own = &pool->observation.leaves[leaf];
    return own->dtype != VECENV_BOOL &&
           own->row_size * pool->config.num_envs >= SMALLEST_LENT_COLUMN;
}

void vecenv_want_loans(vecenv_pool *pool)
{
    pool->lender.is_wanted = true;
}

bool loans_are_worthwhile(const vecenv_pool *pool)
{
    bool any = false;
    for (size_t leaf = 0; leaf < pool->observation.leaf_count; leaf++) {
        any |= is_lendable(pool, leaf);
    }
    return any && pool->lender.is_wanted;
}

/* With the lock held. */
static vecenv_loan *new_loan(int segment, size_t offset, size_t size)
{
    vecenv_loan *loan = calloc(1, sizeof *loan);
    if (!loan || segment_map_privately(segment, offset, size, &loan->view) != 0) {
        free(loan);
        return NULL;
    }
    LIST_INSERT_HEAD(&all_loans, loan, peers);
    return loan;
}

static void free_loan(vecenv_loan *loan)
{
    if (loan->peers.le_prev) {
        LIST_REMOVE(loan, peers);
    }
    segment_unmap(&loan->view);
    free(loan);
}

void loans_open(vecenv_pool *pool)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    size_t size = pool->data.size / pool->slot_count;
    pthread_mutex_lock(&lock);
    for (uint32_t i = 0; watches_forks && i < pool->slot_count; i++) {
        pool->lender.loans[i] = new_loan(pool->segment, pool->control.size + i * size, size);
    }
    pthread_mutex_unlock(&lock);
    pool->lender.pagemap = descriptor_move_up(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
}

void loans_close(vecenv_pool *pool)
{
    pthread_mutex_lock(&lock);
    for (uint32_t i = 0; i < MOST_SLOTS; i++) {
        vecenv_loan *loan = pool->lender.loans[i];
        if (loan_is_out(loan)) {
            loan->is_orphan = true;
        } else if (loan) {
            /* A loan keeps the whole segment alive, so the other slots' pages are given back. */
            if (pool_is_ours(pool)) {
                madvise(pool->data.base + i * loan->view.size, loan->view.size, MADV_REMOVE);
            }
            free_loan(loan);
        }
        pool->lender.loans[i] = NULL;
    }
    pthread_mutex_unlock(&lock);
    descriptor_close(&pool->lender.pagemap);
}

bool loan_is_out(const vecenv_loan *loan)
{
    /* Pairs with vecenv_loan_return, after which the borrower reads no more. */
    return loan && atomic_load_explicit(&loan->is_out, memory_order_acquire);
}

typedef enum view_state { VIEW_CLEAN, VIEW_WRITTEN, VIEW_UNKNOWN } view_state;

/* A page that was written to is present or swapped out, and no longer the file's. */
static view_state inspect(int pagemap, mapping view)
{
    const uint64_t in_use = 3ULL << 62;
    const uint64_t of_file = 1ULL << 61;
    uint64_t entries[512];
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t end = ((uintptr_t)view.base + view.size) / page * sizeof *entries;
    for (size_t at = (uintptr_t)view.base / page * sizeof *entries; at < end;
         at += sizeof entries) {
        size_t size = end - at < sizeof entries ? end - at : sizeof entries;
        if (pread(pagemap, entries, size, (off_t)at) != (ssize_t)size) {
            return VIEW_UNKNOWN;
        }
        for (size_t i = 0; i < size / sizeof *entries; i++) {
            if ((entries[i] & in_use) && !(entries[i] & of_file)) {
                return VIEW_WRITTEN;
            }
        }
    }
    return VIEW_CLEAN;
}

/* False unless the view now shows the slot, and a loan of it is likely to pay. */
static bool refresh(lender *self, const vecenv_loan *loan)
{
    view_state state = inspect(self->pagemap, loan->view);
    bool is_fresh =
        state == VIEW_CLEAN || madvise(loan->view.base, loan->view.size, MADV_DONTNEED) == 0;
    self->pause = state == VIEW_WRITTEN ? PAUSE_AFTER_WRITES : 0;
    return is_fresh && self->pause == 0;
}

vecenv_loan *vecenv_borrow(vecenv_pool *pool)
{
    lender *self = &pool->lender;
    vecenv_loan *loan = self->loans[pool->good_slots[0]];
    if (!loan || loan_is_out(loan) || !pool->result.observations || pool->result.env_ids) {
        return NULL;
    }
    if (self->pause > 0) {
        self->pause--;
        return NULL;
    }
    uint32_t unlent = 0;
    for (uint32_t i = 0; i < pool->slot_count; i++) {
        unlent += !loan_is_out(self->loans[i]);
    }
    if (unlent <= FEWEST_SLOTS || !refresh(self, loan)) {
        return NULL;
    }
    atomic_store(&loan->is_out, true);
    return loan;
}

vecenv_bytes vecenv_loan_memory(const vecenv_loan *loan)
{
    return (vecenv_bytes){loan->view.base, loan->view.size};
}

bool vecenv_loan_offset(const vecenv_pool *pool, size_t leaf, size_t *offset)
{
    *offset = (size_t)((const uint8_t *)pool->slots[0].observations[leaf] - pool->data.base);
    return is_lendable(pool, leaf);
}

void vecenv_loan_return(vecenv_loan *loan)
{
    pthread_mutex_lock(&lock);
    if (loan->is_orphan) {
        free_loan(loan);
    } else {
        atomic_store_explicit(&loan->is_out, false, memory_order_release);
    }
    pthread_mutex_unlock(&lock);
}
