#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "runtime/learner/pool.h"

/* Below this size, a copy is as quick as a loan. */
enum { SMALLEST_LENT_COLUMN = 128 << 10 };
/* A borrower that writes pays a fault for each page, which is dearer than a copy. */
enum { PAUSE_AFTER_WRITES = 256 };

struct vecenv_view {
    mapping view;
    mapping slot; /* shared, to give its pages back by; a forked child does not have it */
    _Atomic bool is_out;
    bool is_orphan;    /* its pool has closed */
    bool is_unshared;  /* every page of the view is a private copy */
    bool is_inherited; /* by the child of the fork under way */
    LIST_ENTRY(vecenv_view) peers;
};

static LIST_HEAD(, vecenv_view) all_loans = LIST_HEAD_INITIALIZER(all_loans);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Has the kernel copy each page, by a write that changes nothing even if another thread writes. */
static void unshare_pages(mapping view)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t at = 0; at < view.size; at += page) {
        volatile _Atomic uint8_t *first = (volatile _Atomic uint8_t *)(view.base + at);
        uint8_t same = *first;
        atomic_compare_exchange_strong(first, &same, same);
    }
}

/* The parent will use the slots again, so a child must inherit views that no longer show them. */
static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    for (vecenv_view *loan = LIST_FIRST(&all_loans); loan; loan = LIST_NEXT(loan, peers)) {
        loan->is_inherited =
            loan_is_out(loan) && madvise(loan->view.base, loan->view.size, MADV_DOFORK) == 0;
        if (loan->is_inherited && !loan->is_unshared) {
            unshare_pages(loan->view);
            loan->is_unshared = true;
        }
    }
}

static void in_parent(void)
{
    for (vecenv_view *loan = LIST_FIRST(&all_loans); loan; loan = LIST_NEXT(loan, peers)) {
        if (loan->is_inherited) {
            madvise(loan->view.base, loan->view.size, MADV_DONTFORK);
        }
    }
    pthread_mutex_unlock(&lock);
}

/* What it inherits is as good as plain memory, which later forks need no help with. */
static void in_child(void)
{
    for (vecenv_view *loan; (loan = LIST_FIRST(&all_loans));) {
        loan->view = loan->is_inherited ? loan->view : (mapping){0};
        loan->slot = (mapping){0};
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

void vecenv_want_views(vecenv_pool *pool)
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

/* These two need the lock. */

static vecenv_view *new_loan(int segment, size_t offset, size_t size)
{
    vecenv_view *loan = calloc(1, sizeof *loan);
    if (loan && segment_map(segment, offset, size, &loan->slot) == 0 &&
        segment_map_privately(segment, offset, size, &loan->view) == 0) {
        LIST_INSERT_HEAD(&all_loans, loan, peers);
        return loan;
    }
    if (loan) {
        segment_unmap(&loan->slot);
    }
    free(loan);
    return NULL;
}

static void free_loan(vecenv_view *loan)
{
    if (loan->peers.le_prev) {
        LIST_REMOVE(loan, peers);
        /* Any other view, here or in a child, would keep the whole segment's pages alive. */
        madvise(loan->slot.base, loan->slot.size, MADV_REMOVE);
    }
    segment_unmap(&loan->slot);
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
    for (uint32_t i = 0; i < MAX_SLOTS; i++) {
        vecenv_view *loan = pool->lender.loans[i];
        if (loan_is_out(loan)) {
            loan->is_orphan = true;
        } else if (loan) {
            free_loan(loan);
        }
        pool->lender.loans[i] = NULL;
    }
    pthread_mutex_unlock(&lock);
    descriptor_close(&pool->lender.pagemap);
}

bool loan_is_out(const vecenv_view *loan)
{
    /* Pairs with vecenv_view_release, after which the borrower reads no more. */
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
static bool refresh_or_pause(lender *self, const vecenv_view *loan)
{
    view_state state = inspect(self->pagemap, loan->view);
    bool is_fresh =
        state == VIEW_CLEAN || madvise(loan->view.base, loan->view.size, MADV_DONTNEED) == 0;
    self->pause = state == VIEW_WRITTEN ? PAUSE_AFTER_WRITES : 0;
    return is_fresh && self->pause == 0;
}

vecenv_view *vecenv_take_view(vecenv_pool *pool)
{
    lender *self = &pool->lender;
    vecenv_view *loan = self->loans[pool->good_slots[0]];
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
    if (unlent <= MIN_SLOTS || !refresh_or_pause(self, loan)) {
        return NULL;
    }
    loan->is_unshared = false;
    atomic_store(&loan->is_out, true);
    return loan;
}

vecenv_bytes vecenv_view_memory(const vecenv_view *loan)
{
    return (vecenv_bytes){loan->view.base, loan->view.size};
}

bool vecenv_view_offset(const vecenv_pool *pool, size_t leaf, size_t *offset)
{
    *offset = (size_t)((const uint8_t *)pool->slots[0].observations[leaf] - pool->data.base);
    return is_lendable(pool, leaf);
}

void vecenv_view_release(vecenv_view *loan)
{
    pthread_mutex_lock(&lock);
    if (loan->is_orphan) {
        free_loan(loan);
    } else {
        atomic_store_explicit(&loan->is_out, false, memory_order_release);
    }
    pthread_mutex_unlock(&lock);
}
