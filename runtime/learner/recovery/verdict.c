#include "runtime/learner/recovery/verdict.h"

#include "runtime/protocol/describe.h"

enum { MAX_NAMED = 4 };

const char *source_name(replay_source source)
{
    return source == SOURCE_STANDBY ? "standby" : source == SOURCE_REPEAT ? "repeat" : "checkpoint";
}

static void say_names(text *out, const name_list *names)
{
    unsigned count = 0;
    for (const char *name = NULL; (name = names_next(names, name)); count++) {
        if (count < MAX_NAMED) {
            say(out, count ? ", " : " ");
            say_printable(out, name);
        }
    }
    say(out, count > MAX_NAMED ? " and %u more." : ".", count - MAX_NAMED);
}

void say_kept_files(text *out, const recovery_verdict *self)
{
    if (self->kept.size > 0) {
        say(out, " What the replacement would have overwritten is kept in");
        say_names(out, &self->kept);
    }
}

static void say_loss(text *out, const pool_context *context, const recovery_verdict *self)
{
    if (self->loss.loss == LOSS_UNWANTED || self->loss.loss == LOSS_NONE) {
        return;
    }
    say(out, ": env %u ", self->first_lost);
    switch (self->loss.loss) {
    case LOSS_FORBIDDEN:
        say(out, "does not allow replay");
        break;
    case LOSS_UNSAFE:
        say(out, "was stopped in its replay before it ");
        say_printable(out, self->detail);
        break;
    case LOSS_BYTES:
        say(out, "had outgrown its worker's share of replay_bytes (");
        say_bytes(out, (double)context->config.replay_bytes / context->config.num_workers);
        say(out, ")");
        break;
    case LOSS_SECONDS:
        say(out, "would have taken more than replay_seconds (%g s) to replay",
            context->config.replay_seconds);
        break;
    case LOSS_DIED_AGAIN:
        say(out, "was given up, since its worker died again");
        break;
    case LOSS_DIED_IN_REPLAY:
        say(out, "was given up, since its worker died again in the replay");
        break;
    case LOSS_BAD_RESTORE:
        say(out, "was built again, since it may not work with what its checkpoint holds");
        break;
    case LOSS_FOREIGN:
        say(out, "was saved by a server with another --seal key, or another name for the env");
        break;
    case LOSS_UNSENDABLE:
        say(out, "had a checkpoint and a journal that outgrew its server's --max-message");
        break;
    case LOSS_EARLIER:
        say(out, "had no checkpoint since an earlier fault");
        break;
    default:
        say_verdict(out, self->loss, self->detail);
    }
}

static const char *remedy(const pool_context *context, const recovery_verdict *self)
{
    switch (self->loss.loss) {
    case LOSS_UNSAFE:
    case LOSS_UNGUARDED:
        /* No opting in lets a replay harm a file. */
        if (self->loss.loss == LOSS_UNSAFE &&
            strncmp(self->detail, "talked", strlen("talked")) != 0) {
            return "";
        }
        return context->is_native
                   ? "If it may do that again, call host->allow_replay."
                   : "If it may do that again, set `vecenv_replay = True` on the env.";
    case LOSS_OBSERVATION:
    case LOSS_OUTCOME:
    case LOSS_RAISED:
        if (self->source < SOURCE_PARTIAL) {
            return "To be exact, it must give the same outputs for the same commands.";
        }
        break;
    case LOSS_BAD_RESTORE:
        return "To keep an attribute out of checkpoints, name it in `vecenv_exclude`.";
    case LOSS_BYTES:
    case LOSS_SECONDS:
    case LOSS_NONE:
        break;
    default:
        return "";
    }
    if (self->source == SOURCE_STANDBY) {
        return "To be exact, it must not read files that change while it runs, nor name files by "
               "the clock or by chance.";
    }
    if (self->source < SOURCE_PARTIAL) {
        return "To be exact, remove what rules out a standby.";
    }
    return context->is_native
               ? "To be exact, give the plug-in save and restore."
               : "To be exact, remove what rules out a standby; or keep all state in attributes or "
                 "`vecenv_save`, and set `vecenv_complete = True` on the env and its wrappers.";
}

static void say_inexactness(text *out, const pool_context *context, const recovery_verdict *self)
{
    if (!self->is_inexact || self->loss.loss == LOSS_UNWANTED) {
        return;
    }
    if (self->source != SOURCE_STANDBY) {
        say(out, " There was no standby, since ");
        say_printable(out, self->no_standby);
        say(out,
            self->source == SOURCE_PARTIAL ? ", and a checkpoint may not hold all state." : ".");
    }
    if (self->missing.size > 0) {
        say(out, " Not restored:");
        say_names(out, &self->missing);
    }
    const char *advice = remedy(context, self);
    say(out, *advice ? " %s" : "%s", advice);
}

void say_outcome(text *out, const pool_context *context, const recovery_verdict *self,
                 const vecenv_fault *fault)
{
    if (fault->recovery == VECENV_RECOVERY_PENDING) {
        say(out, " Restarting.");
        return;
    }
    if (!fault->restarted || context->config.on_fault == VECENV_FAULT_RAISE) {
        say(out, fault->restarted ? " Reset to go on." : " Not restarted.");
        return;
    }
    if (fault->recovery == VECENV_RECOVERY_NONE) {
        say(out, self->lost_count ? " Restarted, but not replayed" : " Restarted, but not exactly");
        say_loss(out, context, self);
        say(out, ". Reset to go on.");
    } else if (fault->recovery == VECENV_RECOVERY_REPLAYED) {
        say(out, " Restarted; episode%s replayed, %llu step%s compared; %s.",
            plural(fault->env_count), (unsigned long long)fault->steps_compared,
            plural(fault->steps_compared), fault->exact ? "exact" : "not exact");
    } else {
        if (fault->truncated_count == 0) {
            say(out, " Restarted; no episode lost%s",
                self->loss.loss == LOSS_UNWANTED ? "" : ", but not replayed");
        } else {
            say(out, " Restarted; %u episode%s truncated", fault->truncated_count,
                plural(fault->truncated_count));
        }
        say_loss(out, context, self);
        say(out, self->least_trust == BLANK           ? ". Its checkpoint was given up too."
                 : self->least_trust == WRAPPERS_ONLY ? ". Only its wrappers keep their state."
                                                      : ".");
        if (self->lost_count < fault->env_count) {
            say(out, " %u replayed.", fault->env_count - self->lost_count);
        }
    }
    say_kept_files(out, self);
    say_inexactness(out, context, self);
}
