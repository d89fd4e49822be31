#include "runtime/os/job_signals.h"

#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

static const int job_signals[] = {SIGTERM, SIGUSR1, SIGUSR2, SIGHUP};
enum { JOB_SIGNAL_COUNT = sizeof job_signals / sizeof job_signals[0] };

/* The process that is to outlive them. */
static volatile pid_t survivor;

void job_signals_add(sigset_t *set)
{
    for (int i = 0; i < JOB_SIGNAL_COUNT; i++) {
        sigaddset(set, job_signals[i]);
    }
}

sigset_t job_signals_mask(int how)
{
    sigset_t set;
    sigset_t former;
    sigemptyset(&set);
    job_signals_add(&set);
    pthread_sigmask(how, &set, &former);
    return former;
}

static struct sigaction action_of(int number)
{
    struct sigaction action = {0};
    sigaction(number, NULL, &action);
    return action;
}

static void carry_on(int number, siginfo_t *info, void *context)
{
    (void)context;
    /* There is no `info` if an env's handler calls this one, or put it back with signal(). */
    struct sigaction action = action_of(number);
    bool has_info = action.sa_sigaction == carry_on && (action.sa_flags & SA_SIGINFO);
    /* An env that signals its own process means to end it. */
    bool is_from_self = has_info && (info->si_code == SI_USER || info->si_code == SI_TKILL) &&
                        info->si_pid == getpid();
    /* A child can get a signal before its fork handlers have run, and clone runs none. */
    if (is_from_self || getpid() != survivor) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

static void restore_defaults(void)
{
    for (int i = 0; i < JOB_SIGNAL_COUNT; i++) {
        if (action_of(job_signals[i]).sa_sigaction == carry_on) {
            signal(job_signals[i], SIG_DFL);
        }
    }
}

void job_signals_catch_again(void)
{
    if (!survivor) {
        pthread_atfork(NULL, NULL, restore_defaults);
    }
    survivor = getpid();
    /* Go's runtime, which a plug-in may hold, requires SA_ONSTACK of every handler. */
    struct sigaction action = {.sa_sigaction = carry_on,
                               .sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK};
    for (int i = 0; i < JOB_SIGNAL_COUNT; i++) {
        if (action_of(job_signals[i]).sa_handler == SIG_DFL) {
            sigaction(job_signals[i], &action, NULL);
        }
    }
}

void vecenv_catch_job_signals(void)
{
    for (int i = 0; i < JOB_SIGNAL_COUNT; i++) {
        if (action_of(job_signals[i]).sa_handler != SIG_IGN) {
            signal(job_signals[i], SIG_DFL);
        }
    }
    job_signals_catch_again();
}
