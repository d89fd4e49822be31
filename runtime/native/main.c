/* vecenv-worker: the supervisor of a native pool, and by forking, each of its workers. */
#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/native/native.h"
#include "runtime/protocol/messages.h"
#include "runtime/supervisor/embed.h"

enum { MAX_FRAMES = 64, SIGNAL_STACK_SIZE = 128 << 10, EXIT_USAGE = 64, EXIT_BAD_RECORD = 65 };

typedef struct launch {
    const char *env;
    vecenv_bytes options;
} launch;

static int stack_file = -1;

static void write_stack(int signal_number)
{
    void *frames[MAX_FRAMES];
    /* A thread can trace only its own stack, and the fork made for a stall warning has only the
     * heartbeat thread, whose stack is of no interest. */
    if (signal_number == vecenv_stack_signal() && getpid() != getpgrp()) {
        return;
    }
    /* Safe here, because main has already made backtrace load its unwinder. */
    backtrace_symbols_fd(frames, backtrace(frames, MAX_FRAMES), stack_file);
    if (signal_number != vecenv_stack_signal()) {
        raise(signal_number);
    }
}

static void write_stack_on_signals(const vecenv_worker *worker)
{
    static char signal_stack[SIGNAL_STACK_SIZE];
    const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    struct sigaction action = {.sa_handler = write_stack,
                               .sa_flags = (int)(SA_ONSTACK | SA_RESETHAND | SA_NODEFER)};
    stack_file = vecenv_worker_stack_file(worker);
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL);
    for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++) {
        sigaction(signals[i], &action, NULL);
    }
    action.sa_flags = SA_ONSTACK | SA_RESTART;
    sigaction(vecenv_stack_signal(), &action, NULL);
}

static bool remember_launch(void *self, const char *env, vecenv_bytes options)
{
    *(launch *)self = (launch){env, options};
    return true;
}

static int reproduce(const char *path)
{
    static vecenv_record saved;
    if (!vecenv_record_open(path, &saved)) {
        fprintf(stderr, "%s\n", saved.problem);
        return EXIT_BAD_RECORD;
    }
    if (!*saved.env) {
        fprintf(stderr, "%s is of Python envs; run `vecenv replay` on it\n", path);
        return EXIT_BAD_RECORD;
    }
    fprintf(stderr, "Reproducing: %s\n", saved.message);
    bool is_uneventful = native_reproduce(&saved);
    fprintf(stderr, "%s\n", saved.problem);
    return is_uneventful ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--version") == 0) {
        puts("vecenv-worker " VECENV_VERSION);
        return EXIT_SUCCESS;
    }
    if (argc == 3 && strcmp(argv[1], "--replay") == 0) {
        return reproduce(argv[2]);
    }
    if (argc != 2 || strcmp(argv[1], "--supervise") != 0) {
        fputs("vecenv-worker runs native envs for libvecenv, which starts it by itself.\n"
              "vecenv-worker --replay FILE reproduces a native env's crash record.\n",
              stderr);
        return EXIT_USAGE;
    }
    void *frame;
    backtrace(&frame, 1);

    launch given;
    vecenv_worker_spec spec;
    vecenv_supervisor_hooks hooks = {
        .self = &given, .fork_process = fork, .prepare = remember_launch};
    if (!vecenv_supervise(VECENV_PROGRAM_FDS, &hooks, &spec)) {
        return EXIT_SUCCESS;
    }
    native_adopt_variables(spec.worker);
    vecenv_worker *worker = vecenv_worker_attach(&spec);
    if (!worker) {
        return EXIT_NO_RESOURCES;
    }
    write_stack_on_signals(worker);
    return native_run(worker, &spec, given.env, given.options);
}
