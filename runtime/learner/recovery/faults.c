/* Turns a death into a fault. Its message gives the fact, the evidence, and what to do. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/learner/pool.h"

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
    case CAUSE_NO_FORK:
        say(out, "could not be forked (%s)", strerror(death->exit_code));
        break;
    case CAUSE_KERNEL_OOM:
        say(out, "was killed by the kernel for lack of memory");
        break;
    case CAUSE_MEMORY_LIMIT:
        say(out, "passed its memory_limit");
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

/* It came through shared memory. */
static vecenv_phase phase_of(const notice *news)
{
    if (news->cause == CAUSE_BAD_START) {
        return VECENV_PHASE_START;
    }
    return news->phase <= VECENV_PHASE_REPLAY ? (vecenv_phase)news->phase : VECENV_PHASE_IDLE;
}

void say_worker(text *out, const worker_link *link, pid_t pid)
{
    say(out, "worker %u (pid %d", link->index, (int)pid);
    if (link->server.size > 0) {
        say(out, " on %.*s", (int)link->server.size, (const char *)link->server.data);
    }
    say(out, ", env%s %u", plural(link->env_count), link->first_env);
    if (link->env_count > 1) {
        say(out, " to %u", link_end(link) - 1);
    }
    say(out, ")");
}

void say_where(text *out, const worker_link *link, const notice *news)
{
    static const char *const places[] = {"while starting", "while idle", "in a reset",
                                         "in a step",      "in a call",  "while closing",
                                         "in a replay"};
    if (phase_of(news) == VECENV_PHASE_STEP) {
        say(out, " in step %llu", (unsigned long long)link->steps);
    } else {
        say(out, " %s", places[phase_of(news)]);
    }
    if (link->env_count > 1 && (uint32_t)news->env < link->env_count) {
        say(out, ", at env %u", link->first_env + (uint32_t)news->env);
    }
}

void say_pressure(text *out, const vecenv_pool *pool, const memory_facts *memory)
{
    if (memory->total > 0) {
        say(out, ", with ");
        say_bytes(out, (double)memory->left);
        say(out, " left; ");
        say_capacity(out, memory);
    } else {
        say(out, "; memory_limit is ");
        say_bytes(out, (double)pool->config.memory_limit);
    }
}

static void say_memory(text *out, const vecenv_pool *pool, const notice *death)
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
        say_pressure(out, pool, memory);
    } else if (death->cause == CAUSE_KERNEL_OOM && memory->total > 0) {
        say(out, "; ");
        say_capacity(out, memory);
    }
    say(out, ".");
}

static void say_facts(text *out, const vecenv_pool *pool, const worker_link *link,
                      const notice *death)
{
    say_worker(out, link, death->pid);
    say(out, " ");
    say_fact(out, death, phase_of(death));
    say_where(out, link, death);
    if (link->start_error.size > 0) {
        say(out, " (");
        say_error(out, buffer_bytes(&link->start_error));
        say(out, ")");
    }
    say(out, ".");
    if (death->cause != CAUSE_SERVER_LOST) {
        say_memory(out, pool, death);
    }
}

static void say_hint(text *out, const vecenv_pool *pool, const kept_fault *kept)
{
    const notice *death = &kept->death;
    if (death->cause == CAUSE_DEADLINE && kept->fault.phase != VECENV_PHASE_REPLAY) {
        say(out, " If the env is slow and not stuck, raise %s_timeout.",
            vecenv_phase_name(kept->fault.phase));
    } else if (death->cause == CAUSE_IDLE) {
        say(out, " Look for a deadlock. If the env is meant to wait so long, raise idle_timeout.");
    } else if (death->cause == CAUSE_SILENT) {
        say(out, " Look for what stopped it.");
    } else if (death->cause == CAUSE_CORRUPT) {
        say(out, " Look for a stray write in the env's native code.");
    } else if (death->cause == CAUSE_KERNEL_OOM) {
        say(out, " If it leaks, set memory_limit to recycle it sooner; if not, lower num_workers "
                 "so that envs share memory.");
    } else if (kept->fault.status == VECENV_E_WORKER_OOM) {
        say(out, " Look for a leak in the env, or give it more memory.");
    } else if (kept->fault.status == VECENV_E_WORKER_KILLED) {
        say(out, " Look for what sent the signal.");
    } else if (*kept->fault.stack) {
        say(out, " Its stack shows where.");
    }
    if (kept->is_repeat && !pool->crash_dir && !pool->is_remote) {
        say(out, " Set crash_dir to save such a crash for `vecenv replay`.");
    }
}

/* The message keeps its address, and has room for any text. */
static void finish_message(const vecenv_pool *pool, kept_fault *kept, text *message)
{
    say_hint(message, pool, kept);
    memcpy((char *)kept->fault.message, message->data, message->size + 1);
}

static void write_message(const vecenv_pool *pool, kept_fault *kept, text *facts)
{
    kept->facts_size = facts->size;
    say_outcome(facts, pool, &pool->links[kept->fault.worker].recovery.verdict, &kept->fault);
    finish_message(pool, kept, facts);
}

static text facts_of_fault(const kept_fault *kept)
{
    text facts = {0};
    say(&facts, "%.*s", (int)kept->facts_size, kept->fault.message);
    return facts;
}

static void forget(kept_fault *kept)
{
    vecenv_fault *fault = &kept->fault;
    free((char *)fault->message);
    free((char *)fault->stack);
    free((uint32_t *)fault->truncated_envs);
    if (fault->lost_state && *fault->lost_state) {
        free((char *)fault->lost_state);
    }
    if (fault->record && *fault->record) {
        free((char *)fault->record);
    }
    *kept = (kept_fault){0};
}

static kept_fault *find_fault(const vecenv_pool *pool, uint64_t id)
{
    kept_fault *kept = id && pool->faults ? &pool->faults[id % pool->fault_capacity] : NULL;
    return kept && kept->fault.id == id ? kept : NULL;
}

uint64_t fault_record(vecenv_pool *pool, const worker_link *link, const notice *death,
                      vecenv_bytes stack)
{
    vecenv_value traceback;
    if (find_typed(buffer_bytes(&link->start_error), "traceback", VECENV_STRING, &traceback)) {
        stack = (vecenv_bytes){traceback.data, traceback.size};
    }
    text facts = {0};
    say_facts(&facts, pool, link, death);
    if (death->cause == CAUSE_SERVER_LOST) {
        say(&facts, " %.*s", (int)stack.size, (const char *)stack.data);
        stack = (vecenv_bytes){0};
    }
    bool is_restarted = !death->gave_up && pool->op != VECENV_OP_START;
    bool recovers = is_restarted && pool->config.on_fault != VECENV_FAULT_RAISE;
    kept_fault kept = {.death = *death};
    kept.fault = (vecenv_fault){
        .id = pool->fault_count + 1,
        .status = fault_status_of(death),
        .phase = phase_of(death),
        .worker = link->index,
        .first_env = link->first_env,
        .env_count = link->env_count,
        .pid = death->pid,
        .signal = death->signal,
        .exit_code = death->cause == CAUSE_NO_FORK ? -1 : death->exit_code,
        .rss_bytes = death->rss_bytes,
        .restarted = is_restarted,
        .message = malloc(TEXT_SIZE),
        .stack = strndup(stack.size ? (const char *)stack.data : "", stack.size),
        .recovery = recovers ? VECENV_RECOVERY_PENDING : VECENV_RECOVERY_NONE,
        .record = "",
        .lost_state = "",
        .source = "",
    };
    if (!kept.fault.message || !kept.fault.stack) {
        forget(&kept);
        return 0;
    }
    write_message(pool, &kept, &facts);
    kept_fault *place = &pool->faults[kept.fault.id % pool->fault_capacity];
    forget(place);
    *place = kept;
    return ++pool->fault_count;
}

void fault_note_repeat(vecenv_pool *pool, const worker_link *link)
{
    kept_fault *kept = find_fault(pool, link->fault);
    text facts = facts_of_fault(kept);
    kept->is_repeat = true;
    if (pool->crash_dir) {
        text outcome = {0};
        char *path = crash_record_save(pool, link, facts.data, &outcome);
        kept->fault.record = path ? path : "";
        say(&facts, "%s", outcome.data);
    }
    write_message(pool, kept, &facts);
}

/* NULL without memory. */
static const char *lines_of(const name_list *names)
{
    char *lines = names->size ? malloc(names->size + 1) : NULL;
    for (size_t i = 0; lines && i < names->size; i++) {
        lines[i] = (char)(names->data[i] == '\n' ? ' ' : names->data[i] ? names->data[i] : '\n');
        lines[i + 1] = '\0';
    }
    return names->size ? lines : "";
}

void fault_settle(vecenv_pool *pool, const worker_link *link, uint64_t id)
{
    kept_fault *kept = find_fault(pool, id);
    if (!kept || kept->fault.worker != link->index ||
        kept->fault.recovery != VECENV_RECOVERY_PENDING) {
        return;
    }
    const recovery_verdict *outcome = &link->recovery.verdict;
    vecenv_fault *fault = &kept->fault;
    fault->exact = !outcome->is_inexact;
    fault->recovery = outcome->lost_count ? VECENV_RECOVERY_TRUNCATED : VECENV_RECOVERY_REPLAYED;
    if (!fault->exact && pool->config.on_fault != VECENV_FAULT_RESTART) {
        fault->recovery = VECENV_RECOVERY_NONE;
    }
    fault->source = pool->config.replay ? source_name(outcome->source) : "";
    fault->steps_compared = outcome->steps_compared;
    const char *lost_state = lines_of(&outcome->missing);
    fault->lost_state = lost_state ? lost_state : "";
    vecenv_buffer truncated = {0};
    buffer_append(&truncated, outcome->truncated.data, outcome->truncated.size);
    fault->truncated_envs = (const uint32_t *)truncated.data;
    fault->truncated_count = (uint32_t)(truncated.size / sizeof(uint32_t));
    text facts = facts_of_fault(kept);
    write_message(pool, kept, &facts);
    if (truncated.failed || outcome->truncated.failed || !lost_state) {
        pool_out_of_memory(pool);
    }
}

void faults_give_up(vecenv_pool *pool, vecenv_status reason)
{
    const char *outcome =
        reason == VECENV_E_CLOSED ? "The pool was closed before its envs were back."
        : reason == VECENV_E_SUPERVISOR_LOST
            ? (pool->is_remote ? "The gateway was lost before its envs were back."
                               : "The supervisor was lost before its envs were back.")
            : "No replacement brought its envs back.";
    for (size_t i = 0; pool->faults && i < pool->fault_capacity; i++) {
        kept_fault *kept = &pool->faults[i];
        if (kept->fault.recovery == VECENV_RECOVERY_PENDING) {
            kept->fault.recovery = VECENV_RECOVERY_NONE;
            text message = facts_of_fault(kept);
            say(&message, " %s", outcome);
            finish_message(pool, kept, &message);
        }
    }
}

vecenv_status fault_raise(vecenv_pool *pool, uint64_t id)
{
    const vecenv_fault *fault = vecenv_get_fault(pool, id);
    fault = fault ? fault : vecenv_get_fault(pool, pool->fault_count);
    pool->failed_by = 0;
    pool->recovering = true;
    pool->result.failed_by = fault->id;
    if (fault->restarted || pool->op == VECENV_OP_START || fault->status == VECENV_E_SERVER_LOST) {
        return pool_fail(pool, fault->status, "%s", fault->message);
    }
    return pool_fail(pool, VECENV_E_RESTART_LIMIT,
                     "worker %u has used up max_restarts=%u with no finished episode or 100 steps "
                     "between its deaths. Fix the env, or raise max_restarts. The last fault: %s",
                     fault->worker, pool->config.max_restarts, fault->message);
}

void faults_free(vecenv_pool *pool)
{
    for (size_t i = 0; pool->faults && i < pool->fault_capacity; i++) {
        forget(&pool->faults[i]);
    }
    free(pool->faults);
}

uint64_t vecenv_fault_count(vecenv_pool *pool)
{
    if (pool_is_ours(pool)) {
        dispatch_notices(pool, false);
        recovery_advance(pool);
    }
    return pool->fault_count;
}

const vecenv_fault *vecenv_get_fault(const vecenv_pool *pool, uint64_t id)
{
    const kept_fault *kept = find_fault(pool, id);
    return kept ? &kept->fault : NULL;
}
