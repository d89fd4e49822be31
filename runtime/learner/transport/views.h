/* Lends a slot to the caller, in place of a copy of it.
 *
 * The borrower sees the slot through a private mapping. That shows what workers wrote, while the
 * borrower's own writes go to copies of the pages, and so cannot spoil the last good observations.
 */
#ifndef RUNTIME_LEARNER_TRANSPORT_VIEWS_H
#define RUNTIME_LEARNER_TRANSPORT_VIEWS_H

#include "runtime/learner/embed.h"

#include "runtime/protocol/space.h"

typedef struct lender {
    bool is_wanted;
    vecenv_view *loans[MAX_SLOTS]; /* all NULL if the pool does not lend */
    int pagemap;
    uint32_t pause; /* batches to copy before the next loan */
} lender;

bool loans_are_worthwhile(const vecenv_pool *pool);

/* Needs the segment's descriptor. If it fails, batches are copied. */
void loans_open(vecenv_pool *pool);

/* Once the workers are gone. Loans that are out live on. */
void loans_close(vecenv_pool *pool);

/* Accepts NULL. */
bool loan_is_out(const vecenv_view *loan);

#endif
