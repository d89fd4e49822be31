/* Zero-copy views: the caller gets a slot itself, in place of a copy of it.
 *
 * A view is a private mapping. It shows what workers wrote, while the caller's own writes go to
 * copies of the pages, and so cannot spoil the last good observations. */
#ifndef RUNTIME_LEARNER_TRANSPORT_VIEWS_H
#define RUNTIME_LEARNER_TRANSPORT_VIEWS_H

#include <vecenv/vecenv.h>

typedef struct view_set view_set;
typedef struct vecenv_view vecenv_view;

/* For MAX_SLOTS slots that begin at `offset` in the segment. NULL if there can be none. */
view_set *views_open(int segment, size_t offset, size_t slot_size);

/* Once the workers are gone. Views that the caller holds live on. Accepts NULL. */
void views_close(view_set *self);

/* Whether the caller holds that slot. Accepts NULL. */
bool views_hold(const view_set *self, uint32_t slot_index);

/* NULL if the slot must be copied. Accepts NULL. */
vecenv_view *views_take(view_set *self, uint32_t slot_index);

/* For bindings too. The second may be called from any thread. */
vecenv_bytes vecenv_view_memory(const vecenv_view *view);
void vecenv_view_release(vecenv_view *view);

#endif
