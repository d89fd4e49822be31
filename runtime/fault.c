/* Turns a death into a fault. Its message gives the fact, the evidence, and what to do. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/pool.h"

typedef struct text {
    char data[MESSAGE_SIZE - 256];
    size_t size;
} text;

__attribute__((format(printf, 2, 3))) static void say(text *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out->data + out->size, sizeof out->data - out->size, format, arguments);
    va_end(arguments);
    out->size = strlen(out->data);
}

const char *vecenv_phase_name(vecenv_phase phase)
{
    static const char *const names[] = {"start", "idle", "reset", "step", "call", "close"};
    return (unsigned)phase <= VECENV_PHASE_CLOSE ? names[phase] : "unknown";
}

static const struct signal_facts {
    const char *name;
    int number;
    bool is_own; /* a process brings it on itself */
} signals[] = {
    {"SIGSEGV", SIGSEGV, true},  {"SIGABRT", SIGABRT, true},  {"SIGBUS", SIGBUS, true},
    {"SIGFPE", SIGFPE, true},    {"SIGILL", SIGILL, true},    {"SIGTRAP", SIGTRAP, true},
    {"SIGSYS", SIGSYS, true},    {"SIGPIPE", SIGPIPE, true},  {"SIGALRM", SIGALRM, true},
    {"SIGXCPU", SIGXCPU, true},  {"SIGXFSZ", SIGXFSZ, true},  {"SIGKILL", SIGKILL, false},
    {"SIGTERM", SIGTERM, false}, {"SIGINT", SIGINT, false},   {"SIGHUP", SIGHUP, false},
    {"SIGQUIT", SIGQUIT, false}, {"SIGUSR1", SIGUSR1, false}, {"SIGUSR2", SIGUSR2, false},
};

static struct signal_facts facts_of(int number)
{
    for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++) {
        if (signals[i].number == number) {
            return signals[i];
        }
    }
    return (struct signal_facts){"a signal", number, false};
}

static vecenv_status classify(const notice *death)
{
    switch (death->cause) {
    case CAUSE_DEADLINE:
    case CAUSE_ABANDONED:
        return VECENV_E_WORKER_TIMEOUT;
    case CAUSE_SILENT:
        return VECENV_E_WORKER_FROZEN;
    case CAUSE_OWN:
        return death->signal && !facts_of(death->signal).is_own ? VECENV_E_WORKER_KILLED
                                                                : VECENV_E_WORKER_CRASH;
    default:
        return VECENV_E_WORKER_CRASH;
    }
}

static void say_own_end(text *out, const notice *death)
{
    struct signal_facts facts = facts_of(death->signal);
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
        say(out, "ran past %s_timeout (%g s)", vecenv_phase_name(phase), death->seconds);
        break;
    case CAUSE_ABANDONED:
        say(out, "was still busy %g s after a reset discarded its request,", death->seconds);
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
    case CAUSE_NO_FORK:
        say(out, "could not be forked (%s)", strerror(death->exit_code));
        break;
    default:
        say_own_end(out, death);
    }
}

static void say_where(text *out, const vecenv_pool *pool, const vecenv_fault *fault, int32_t env)
{
    static const char *const places[] = {"while starting", "while idle", "in a reset",
                                         "in a step",      "in a call",  "while closing"};
    if (fault->phase == VECENV_PHASE_STEP) {
        say(out, " in step %llu", (unsigned long long)pool->steps);
    } else {
        say(out, " %s", places[fault->phase]);
    }
    if (fault->env_count > 1 && (uint32_t)env < fault->env_count) {
        say(out, ", at env %u", fault->first_env + (uint32_t)env);
    }
}

static void say_recovery(text *out, const vecenv_pool *pool, const vecenv_fault *fault)
{
    bool is_resetting = pool->op == VECENV_OP_RESET && pool->links[fault->worker].owes;
    uint32_t lost = 0;
    for (uint32_t env = fault->first_env; env < fault->first_env + fault->env_count; env++) {
        lost += pool->states[env] == ENV_LOST && !(is_resetting && pool->selected[env]);
    }
    if (!fault->restarted) {
        say(out, " Not restarted.");
    } else if (pool->config.on_fault == VECENV_FAULT_RAISE) {
        say(out, " Restarted; reset to go on.");
    } else if (lost == 0) {
        say(out, " Restarted; no episode lost.");
    } else {
        say(out, " Restarted; %u episode%s truncated.", lost, lost == 1 ? "" : "s");
    }
}

static void say_hint(text *out, const notice *death, const vecenv_fault *fault)
{
    if (death->cause == CAUSE_DEADLINE) {
        say(out, " If the env is slow and not stuck, raise %s_timeout.",
            vecenv_phase_name(fault->phase));
    } else if (death->cause == CAUSE_SILENT) {
        say(out, " Look for what stopped it.");
    } else if (death->cause == CAUSE_CORRUPT) {
        say(out, " Look for a stray write in the env's native code.");
    } else if (death->cause == CAUSE_OWN && death->signal == SIGKILL) {
        say(out, " If nobody sent that signal, the machine may have run out of memory.");
    } else if (*fault->stack) {
        say(out, " Its stack shows where.");
    }
}

static char *describe(const vecenv_pool *pool, const notice *death, const vecenv_fault *fault)
{
    const worker_link *link = &pool->links[fault->worker];
    text out = {0};
    say(&out, "worker %u (pid %d, env%s %u", fault->worker, fault->pid,
        fault->env_count > 1 ? "s" : "", fault->first_env);
    if (fault->env_count > 1) {
        say(&out, " to %u", fault->first_env + fault->env_count - 1);
    }
    say(&out, ") ");
    say_fact(&out, death, fault->phase);
    say_where(&out, pool, fault, death->env);
    if (link->complaint.size > 0) {
        char summary[256];
        error_summarize(buffer_bytes(&link->complaint), summary, sizeof summary);
        say(&out, " (%s)", summary);
    }
    say(&out, ". It held up to %.1f MiB.", (double)fault->rss_bytes / (1 << 20));
    say_recovery(&out, pool, fault);
    say_hint(&out, death, fault);
    return strdup(out.data);
}

static void forget(vecenv_fault *fault)
{
    free((char *)fault->message);
    free((char *)fault->stack);
    *fault = (vecenv_fault){0};
}

uint64_t fault_record(vecenv_pool *pool, const worker_link *link, const notice *death,
                      vecenv_bytes stack)
{
    vecenv_value traceback;
    if (find_typed(buffer_bytes(&link->complaint), "traceback", VECENV_STRING, &traceback)) {
        stack = (vecenv_bytes){traceback.data, traceback.size};
    }
    /* The phase came through shared memory. */
    uint32_t phase = death->phase <= VECENV_PHASE_CLOSE ? death->phase : VECENV_PHASE_IDLE;
    vecenv_fault fault = {
        .id = pool->fault_count + 1,
        .status = classify(death),
        .phase = death->cause == CAUSE_BAD_START ? VECENV_PHASE_START : (vecenv_phase)phase,
        .worker = link->index,
        .first_env = link->first_env,
        .env_count = link->env_count,
        .pid = death->pid,
        .signal = death->signal,
        .exit_code = death->cause == CAUSE_NO_FORK ? -1 : death->exit_code,
        .rss_bytes = death->rss_bytes,
        .restarted = !death->gave_up && pool->op != VECENV_OP_START,
        .stack = strndup(stack.size ? (const char *)stack.data : "", stack.size),
    };
    fault.message = fault.stack ? describe(pool, death, &fault) : NULL;
    if (!fault.message) {
        forget(&fault);
        return 0;
    }
    vecenv_fault *place = &pool->faults[fault.id % pool->fault_capacity];
    forget(place);
    *place = fault;
    return ++pool->fault_count;
}

vecenv_status fault_raise(vecenv_pool *pool, uint64_t id)
{
    const vecenv_fault *fault = vecenv_get_fault(pool, id);
    fault = fault ? fault : vecenv_get_fault(pool, pool->fault_count);
    pool->failed_by = 0;
    pool->recovering = true;
    pool->result.failed_by = fault->id;
    if (fault->restarted || pool->op == VECENV_OP_START) {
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
    if (pool->owner == getpid()) {
        dispatch_notices(pool, false);
    }
    return pool->fault_count;
}

const vecenv_fault *vecenv_get_fault(const vecenv_pool *pool, uint64_t id)
{
    const vecenv_fault *fault =
        id && pool->faults ? &pool->faults[id % pool->fault_capacity] : NULL;
    return fault && fault->id == id ? fault : NULL;
}
