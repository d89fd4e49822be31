/* `vecenv replay`: repeats a crash record's commands in a worker that has no pool. */
#include <stdio.h>

#include "runtime/protocol/describe.h"
#include "runtime/worker/replay.h"

bool vecenv_worker_reproduce(vecenv_worker *worker, const vecenv_driver *driver,
                             vecenv_record *saved)
{
    worker_adopt_driver(worker, driver);
    worker->keeps_journal = true;
    vecenv_bytes commands = saved->replay_log;
    replay self = replay_new(worker, &commands, load_envs_again);
    self.is_alone = true;
    worker_build(worker, (uint32_t)self.plan.entropy, saved->description);
    text raised = {0};
    if (!worker->has_error) {
        replay_read_log(&self, &commands);
        replay_give_first_seeds(&self);
        replay_announce(worker, true);
        replay_restore_unwanted(&self);
        raised = replay_commands(&self, commands);
    }
    text out = {0};
    for (uint32_t i = 0; out.size == 0 && i < worker->unit_count; i++) {
        if (worker_error_of(worker, i).size > 0) {
            say(&out, "The envs could not be rebuilt: ");
            say_error(&out, worker_error_of(worker, i));
        }
    }
    if (self.first_loss.size > 0) {
        say(&out, "The crash was not reached: an env %s.", self.first_loss.data);
    } else if (raised.size > 0) {
        say(&out, "The last command raised %s", raised.data);
    }
    snprintf(saved->problem, sizeof saved->problem, "%s",
             out.size > 0 ? out.data : "Every output matched, and the crash did not repeat.");
    replay_free(&self);
    return out.size == 0;
}
