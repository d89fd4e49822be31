/* The learner's reading of a reply, which a gateway passes on as the server sent it. */
#include "tests/fuzz/notes.h"

#include "runtime/learner/recovery/journal.h"

void read_as_learner(vecenv_buffer records, uint32_t env_count, bool is_native)
{
    static pool_context context = {.config = {.replay = true, .num_workers = 1}};
    context.is_native = is_native;
    worker_span span = {.end_env = env_count, .env_count = env_count};
    journal *log = journal_new(&context, span, 0);
    worker_reply reply;
    if (log && reply_read(buffer_bytes(&records), env_count, units_in(&context, span), &reply)) {
        journal_add_step_records(log, reply.step_records);
    }
    journal_free(log);
}
