#include "runtime/learner/recovery/fault_message.h"

#include "runtime/os/address_space.h"
#include "runtime/protocol/describe.h"

static void say_own_end(text *out, const notice *death)
{
    signal_facts facts = facts_of_signal(death->signal);
    if (death->signal) {
        say(out, facts.is_own ? "crashed with %s (%d)" : "was killed by %s (%d)", facts.name,
            facts.number);
    } else {
        say(out, "exited with code %d", death->exit_code);
    }
}

static void say_fact(text *out, const notice *death, vecenv_phase phase)
{
    switch (death->cause) {
    case CAUSE_DEADLINE:
        say(out, "ran past %s%s (%g s)",
            phase == VECENV_PHASE_REPLAY ? "a " : vecenv_phase_name(phase),
            phase == VECENV_PHASE_REPLAY ? "deadline" : "_timeout", death->seconds);
        break;
    case CAUSE_ABANDONED:
        say(out, "was still busy %g s after its request was discarded,", death->seconds);
        break;
    case CAUSE_IDLE:
        say(out, "used no processor time for idle_timeout (%g s)", death->seconds);
        break;
    case CAUSE_SILENT:
        say(out, "showed no sign of life for %g s", death->seconds);
        break;
    case CAUSE_CORRUPT:
        say(out, "corrupted its shared memory");
        break;
    case CAUSE_RAISED:
        say(out, "raised an exception that is in restart_on");
        break;
    case CAUSE_BAD_START:
        say(out, "could not rebuild its envs");
        break;
    case CAUSE_BAD_RESTORE:
        say(out, "raised an exception soon after its checkpoint was restored,");
        break;
    case CAUSE_UNSAFE_REPLAY:
        say(out, "was stopped before it repeated an effect of a saved episode,");
        break;
    case CAUSE_NO_FORK:
        say(out, "could not be forked (%s)", strerror(death->exit_code));
        break;
    case CAUSE_KERNEL_OOM:
        say(out, "was killed by the kernel for lack of memory");
        break;
    case CAUSE_MEMORY_LIMIT:
        say(out, death->memory.total > 0 ? "was killed as memory was about to run out"
                                         : "passed its memory_limit");
        break;
    case CAUSE_RECYCLED:
        say(out, "was recycled for its memory");
        break;
    case CAUSE_SERVER_LOST:
        say(out, "was lost with its server");
        break;
    default:
        say_own_end(out, death);
    }
}

/* The number came through shared memory, and may be any. */
vecenv_phase phase_of(const notice *news)
{
    if (news->cause == CAUSE_BAD_START) {
        return VECENV_PHASE_START;
    }
    return news->phase <= VECENV_PHASE_REPLAY ? (vecenv_phase)news->phase : VECENV_PHASE_IDLE;
}

void say_worker(text *out, const worker_link *link, pid_t pid)
{
    worker_span span = link_span(link);
    vecenv_bytes server = link_server(link);
    say(out, "worker %u (pid %d", span.worker, (int)pid);
    if (server.size > 0) {
        say(out, " on %.*s", (int)server.size, (const char *)server.data);
    }
    say(out, ", env%s %u", plural(span.env_count), span.first_env);
    if (span.env_count > 1) {
        say(out, " to %u", span.end_env - 1);
    }
    say(out, ")");
}

void say_where(text *out, const job *work, const notice *news)
{
    worker_span span = job_span(work);
    static const char *const places[] = {"while starting", "while idle", "in a reset",
                                         "in a step",      "in a call",  "while closing",
                                         "in a replay"};
    if (phase_of(news) == VECENV_PHASE_STEP) {
        say(out, " in step %llu", (unsigned long long)job_steps(work));
    } else {
        say(out, " %s", places[phase_of(news)]);
    }
    if (span.env_count > 1 && (uint32_t)news->env < span.env_count) {
        say(out, ", at env %u", span.first_env + (uint32_t)news->env);
    }
}

void say_pressure(text *out, const pool_context *context, const memory_facts *memory)
{
    if (memory->total > 0) {
        say(out, ", with ");
        say_bytes(out, (double)memory->left);
        say(out, " left; ");
        say_capacity(out, memory);
    } else {
        say(out, "; memory_limit is ");
        say_bytes(out, (double)context->config.memory_limit);
    }
}

static void say_memory(text *out, const pool_context *context, const notice *death)
{
    const memory_facts *memory = &death->memory;
    bool is_limited = death->cause == CAUSE_MEMORY_LIMIT || death->cause == CAUSE_RECYCLED;
    say(out, is_limited ? " It held " : " It held up to ");
    say_bytes(out, (double)(is_limited ? memory->held : death->rss_bytes));
    if (fault_status_of(death) == VECENV_E_WORKER_OOM && memory->growth >= 1024) {
        say(out, ", growing ");
        say_bytes(out, memory->growth);
        say(out, " a second");
    }
    if (is_limited) {
        say_pressure(out, context, memory);
    } else if (death->cause == CAUSE_KERNEL_OOM && memory->total > 0) {
        say(out, "; ");
        say_capacity(out, memory);
    }
    say(out, ".");
}

void say_death(text *out, const pool_context *context, const worker_link *link, const job *work,
               const notice *death, vecenv_bytes start_error)
{
    say_worker(out, link, death->pid);
    say(out, " ");
    say_fact(out, death, phase_of(death));
    say_where(out, work, death);
    if (start_error.size > 0) {
        say(out, " (");
        say_error(out, start_error);
        say(out, ")");
    }
    say(out, ".");
    if (death->cause != CAUSE_SERVER_LOST) {
        say_memory(out, context, death);
    }
    if (death->exit_code == EXIT_NO_RESOURCES) {
        say(out, " A worker exits with that code when it cannot get memory or a descriptor.");
        if (!context->is_remote) {
            say_address_space_cap(out);
        }
    }
}

void say_hint(text *out, const notice *death, const vecenv_fault *fault)
{
    if (death->cause == CAUSE_DEADLINE && fault->phase != VECENV_PHASE_REPLAY) {
        say(out, " If the env is slow and not stuck, raise %s_timeout.",
            vecenv_phase_name(fault->phase));
    } else if (death->cause == CAUSE_IDLE) {
        say(out, " Look for a deadlock. If the env is meant to wait so long, raise idle_timeout.");
    } else if (death->cause == CAUSE_SILENT) {
        say(out, " Look for what stopped it.");
    } else if (death->cause == CAUSE_CORRUPT) {
        say(out, " Look for a stray write in the env's native code.");
    } else if (death->cause == CAUSE_KERNEL_OOM) {
        say(out, " If it leaks, set memory_limit to recycle it sooner; if not, lower num_workers "
                 "so that envs share memory.");
    } else if (fault->status == VECENV_E_WORKER_OOM) {
        say(out, " Look for a leak in the env, or give it more memory.");
    } else if (fault->status == VECENV_E_WORKER_KILLED) {
        say(out, " Look for what sent the signal.");
    } else if (*fault->stack) {
        say(out, " Its stack shows where.");
    }
}
