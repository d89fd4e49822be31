/* Sends notices to the learner. */
#include "runtime/supervisor/supervisor.h"

void tell_learner(supervisor *self, const notice *news, vecenv_bytes tail)
{
    if (!self->closing) {
        counters_take_notice(self->control, self->settings.num_workers, news);
        mailbox_post(&self->mailbox, news, sizeof *news, tail);
        alert_learner(header_of(self));
    }
}
