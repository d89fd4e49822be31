#include "runtime/protocol/describe.h"

enum { LONGEST_TYPE = 100, LONGEST_ERROR = 800, LONGEST_DETAIL = 240 };

const char *vecenv_phase_name(vecenv_phase phase)
{
    static const char *const names[] = {"start", "idle",  "reset", "step",
                                        "call",  "close", "replay"};
    return (unsigned)phase <= VECENV_PHASE_REPLAY ? names[phase] : "unknown";
}

int vecenv_stack_signal(void)
{
    return SIGRTMAX - 2;
}

static const signal_facts signals[] = {
    {"SIGSEGV", SIGSEGV, true},  {"SIGABRT", SIGABRT, true},  {"SIGBUS", SIGBUS, true},
    {"SIGFPE", SIGFPE, true},    {"SIGILL", SIGILL, true},    {"SIGTRAP", SIGTRAP, true},
    {"SIGSYS", SIGSYS, true},    {"SIGPIPE", SIGPIPE, true},  {"SIGALRM", SIGALRM, true},
    {"SIGXCPU", SIGXCPU, true},  {"SIGXFSZ", SIGXFSZ, true},  {"SIGKILL", SIGKILL, false},
    {"SIGTERM", SIGTERM, false}, {"SIGINT", SIGINT, false},   {"SIGHUP", SIGHUP, false},
    {"SIGQUIT", SIGQUIT, false}, {"SIGUSR1", SIGUSR1, false}, {"SIGUSR2", SIGUSR2, false},
};

signal_facts facts_of_signal(int number)
{
    for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++) {
        if (signals[i].number == number) {
            return signals[i];
        }
    }
    return (signal_facts){"a signal", number, false};
}

vecenv_status fault_status_of(const notice *death)
{
    switch (death->cause) {
    case CAUSE_DEADLINE:
    case CAUSE_ABANDONED:
    case CAUSE_IDLE:
        return VECENV_E_WORKER_TIMEOUT;
    case CAUSE_SILENT:
        return VECENV_E_WORKER_FROZEN;
    case CAUSE_KERNEL_OOM:
    case CAUSE_MEMORY_LIMIT:
    case CAUSE_RECYCLED:
        return VECENV_E_WORKER_OOM;
    case CAUSE_SERVER_LOST:
        return VECENV_E_SERVER_LOST;
    case CAUSE_OWN:
        return death->signal && !facts_of_signal(death->signal).is_own ? VECENV_E_WORKER_KILLED
                                                                       : VECENV_E_WORKER_CRASH;
    default:
        return VECENV_E_WORKER_CRASH;
    }
}

bool is_death_from_outside(const notice *death)
{
    vecenv_status status = fault_status_of(death);
    return status == VECENV_E_WORKER_KILLED || status == VECENV_E_WORKER_FROZEN ||
           status == VECENV_E_SERVER_LOST;
}

static int at_most(size_t size, int limit)
{
    return size < (size_t)limit ? (int)size : limit;
}

void say_error(text *out, vecenv_bytes error)
{
    vecenv_value type;
    vecenv_value message;
    if (find_typed(error, "type", VECENV_STRING, &type) &&
        find_typed(error, "message", VECENV_STRING, &message)) {
        say(out, "%.*s: %.*s", at_most(type.size, LONGEST_TYPE), (const char *)type.data,
            at_most(message.size, LONGEST_ERROR), (const char *)message.data);
    } else {
        say(out, "an error with no description");
    }
}

void say_verdict(text *out, replay_verdict verdict, const char *detail)
{
    if (verdict.loss == LOSS_UNGUARDED) {
        say(out, "could not be kept from repeating its effects (ptrace: %.*s)", LONGEST_DETAIL,
            detail);
        return;
    }
    if (verdict.loss == LOSS_STALE_INPUT) {
        say(out, "was built from a file that has changed since: ");
        say_printable(out, detail);
        return;
    }
    if (verdict.loss == LOSS_RAISED) {
        say(out, "raised an error on replay (%.*s)", LONGEST_DETAIL, detail);
    } else {
        say(out, "gave %s on replay",
            verdict.loss == LOSS_OBSERVATION ? "another observation"
                                             : "another reward, flag or final observation");
    }
    say(out, ", after %llu matching step%s", (unsigned long long)verdict.steps,
        plural(verdict.steps));
}
