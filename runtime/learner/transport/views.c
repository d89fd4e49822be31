#include "runtime/learner/transport/views.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "ipc/segment.h"
#include "runtime/protocol/space.h"

/* A caller that writes pays a page fault for each page, which is dearer than a copy. */
enum { PAUSE_AFTER_WRITES = 256 };

struct vecenv_view {
    mapping own;
    mapping slot; /* shared, to give its pages back by; a forked child does not have it */
    _Atomic bool is_out;
    bool is_orphan;    /* its pool has closed */
    bool is_unshared;  /* every page of the view is a private copy */
    bool is_inherited; /* by the child of the fork under way */
    LIST_ENTRY(vecenv_view) peers;
};

struct view_set {
    vecenv_view *views[MAX_SLOTS];
    int pagemap;
    uint32_t pause; /* batches to copy before the next view */
};

static bool is_out(const vecenv_view *view)
{
    /* Pairs with vecenv_view_release, after which the caller reads no more. */
    return view && atomic_load_explicit(&view->is_out, memory_order_acquire);
}

static LIST_HEAD(, vecenv_view) all_views = LIST_HEAD_INITIALIZER(all_views);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Has the kernel copy each page, by a write that changes nothing even if another thread writes. */
static void unshare_pages(mapping pages)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t at = 0; at < pages.size; at += page) {
        volatile _Atomic uint8_t *first = (volatile _Atomic uint8_t *)(pages.base + at);
        uint8_t same = *first;
        atomic_compare_exchange_strong(first, &same, same);
    }
}

/* The parent will use the slots again, so a child must inherit views that no longer show them. */
static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    for (vecenv_view *view = LIST_FIRST(&all_views); view; view = LIST_NEXT(view, peers)) {
        view->is_inherited =
            is_out(view) && madvise(view->own.base, view->own.size, MADV_DOFORK) == 0;
        if (view->is_inherited && !view->is_unshared) {
            unshare_pages(view->own);
            view->is_unshared = true;
        }
    }
}

static void in_parent(void)
{
    for (vecenv_view *view = LIST_FIRST(&all_views); view; view = LIST_NEXT(view, peers)) {
        if (view->is_inherited) {
            madvise(view->own.base, view->own.size, MADV_DONTFORK);
        }
    }
    pthread_mutex_unlock(&lock);
}

/* What it inherits is as good as plain memory, which later forks need no help with. */
static void in_child(void)
{
    for (vecenv_view *view; (view = LIST_FIRST(&all_views));) {
        view->own = view->is_inherited ? view->own : (mapping){0};
        view->slot = (mapping){0};
        LIST_REMOVE(view, peers);
        view->peers.le_prev = NULL;
    }
    pthread_mutex_unlock(&lock);
}

static bool watches_forks;

static void watch_forks(void)
{
    watches_forks = pthread_atfork(before_fork, in_parent, in_child) == 0;
}

/* These two need the lock. */

static vecenv_view *new_view(int segment, size_t offset, size_t size)
{
    vecenv_view *view = calloc(1, sizeof *view);
    if (view && segment_map(segment, offset, size, &view->slot) == 0 &&
        segment_map_privately(segment, offset, size, &view->own) == 0) {
        LIST_INSERT_HEAD(&all_views, view, peers);
        return view;
    }
    if (view) {
        segment_unmap(&view->slot);
    }
    free(view);
    return NULL;
}

static void free_view(vecenv_view *view)
{
    if (view->peers.le_prev) {
        LIST_REMOVE(view, peers);
        /* Any other view, here or in a child, would keep the whole segment's pages alive. */
        madvise(view->slot.base, view->slot.size, MADV_REMOVE);
    }
    segment_unmap(&view->slot);
    segment_unmap(&view->own);
    free(view);
}

view_set *views_open(int segment, size_t offset, size_t slot_size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    view_set *self = watches_forks ? calloc(1, sizeof *self) : NULL;
    if (!self) {
        return NULL;
    }
    pthread_mutex_lock(&lock);
    for (uint32_t i = 0; i < MAX_SLOTS; i++) {
        self->views[i] = new_view(segment, offset + i * slot_size, slot_size);
    }
    pthread_mutex_unlock(&lock);
    self->pagemap = descriptor_move_up(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    return self;
}

void views_close(view_set *self)
{
    if (!self) {
        return;
    }
    pthread_mutex_lock(&lock);
    for (uint32_t i = 0; i < MAX_SLOTS; i++) {
        vecenv_view *view = self->views[i];
        if (is_out(view)) {
            view->is_orphan = true;
        } else if (view) {
            free_view(view);
        }
    }
    pthread_mutex_unlock(&lock);
    descriptor_close(&self->pagemap);
    free(self);
}

bool views_hold(const view_set *self, uint32_t slot_index)
{
    return self && is_out(self->views[slot_index]);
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

/* False unless the view now shows the slot, and is likely to be cheaper than a copy. */
static bool refresh_or_pause(view_set *self, const vecenv_view *view)
{
    view_state state = inspect(self->pagemap, view->own);
    bool is_fresh =
        state == VIEW_CLEAN || madvise(view->own.base, view->own.size, MADV_DONTNEED) == 0;
    self->pause = state == VIEW_WRITTEN ? PAUSE_AFTER_WRITES : 0;
    return is_fresh && self->pause == 0;
}

vecenv_view *views_take(view_set *self, uint32_t slot_index)
{
    vecenv_view *view = self ? self->views[slot_index] : NULL;
    if (!view || is_out(view)) {
        return NULL;
    }
    if (self->pause > 0) {
        self->pause--;
        return NULL;
    }
    uint32_t free_slots = 0;
    for (uint32_t i = 0; i < MAX_SLOTS; i++) {
        free_slots += !is_out(self->views[i]);
    }
    if (free_slots <= MIN_SLOTS || !refresh_or_pause(self, view)) {
        return NULL;
    }
    view->is_unshared = false;
    atomic_store(&view->is_out, true);
    return view;
}

vecenv_bytes vecenv_view_memory(const vecenv_view *view)
{
    return (vecenv_bytes){view->own.base, view->own.size};
}

void vecenv_view_release(vecenv_view *view)
{
    pthread_mutex_lock(&lock);
    if (view->is_orphan) {
        free_view(view);
    } else {
        atomic_store_explicit(&view->is_out, false, memory_order_release);
    }
    pthread_mutex_unlock(&lock);
}
