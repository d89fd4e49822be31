/* What every part of the gateway needs: telling the learner, and flushing to the servers. */
#include "net/gateway/gateway.h"

#include <stdarg.h>
#include <stdio.h>

enum { LONGEST_QUOTE = 1200 };

void gateway_tell(gateway *self, const notice *news, vecenv_bytes tail)
{
    if (self->has_failed || self->is_closing) {
        return;
    }
    mailbox_post(&self->mailbox, news, sizeof *news, tail);
    if (self->header) {
        alert_learner(self->header);
    }
}

void gateway_fail(gateway *self, vecenv_status status, const char *format, ...)
{
    char reason[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    gateway_tell(self, &(notice){.kind = NOTICE_REFUSED, .exit_code = (int32_t)status},
                 string_bytes(reason));
    self->has_failed = true;
}

void host_record_refusal(host *server, const char *verb, vecenv_bytes reason)
{
    server->refusal.size = 0;
    say(&server->refusal, "server at %s %s", server->endpoint, verb);
    if (reason.size > 0) {
        say(&server->refusal, ": %.*s",
            reason.size < LONGEST_QUOTE ? (int)reason.size : LONGEST_QUOTE,
            (const char *)reason.data);
    }
}

void shards_flush(gateway *self)
{
    for (size_t i = 0; i < self->shard_count; i++) {
        channel_flush(&self->shards[i].channel);
        if (self->shards[i].channel.failed) {
            gateway_fail(self, VECENV_E_NO_MEMORY, "the gateway ran out of memory");
        }
    }
}
