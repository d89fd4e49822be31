/* The learner's reading of a reply's notes, which a gateway passes on as the server sent them. */
#include "tests/fuzz/notes.h"

#include "runtime/learner/transport/link.c" /* NOLINT(bugprone-suspicious-include): its checks are static */

void read_as_learner(vecenv_buffer records, uint32_t env_count, bool is_native)
{
    static vecenv_pool pool = {.config = {.replay = true}};
    worker_link link = {.env_count = env_count,
                        .stream = {.frame = {.kind = REPLY_DONE}, .message = records}};
    link_reply answer;
    pool.is_native = is_native;
    if (journal_open(&pool, &link) && read_reply(&link, &answer)) {
        journal_take_notes(&link.journal, answer.step_records);
    }
    journal_free(&link.journal);
}
