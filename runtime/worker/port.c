#include "runtime/worker/port.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/os/job_signals.h"
#include "runtime/os/title.h"

static int orphan_signal(void)
{
    return SIGRTMAX - 3;
}

static void end_own_group(int signal_number)
{
    (void)signal_number;
    kill(0, SIGKILL);
}

/* If the supervisor is killed, nobody is left to end what this worker started. */
static void die_with_supervisor(void)
{
    if (getpgrp() == getpid()) {
        sigaction(orphan_signal(), &(struct sigaction){.sa_handler = end_own_group}, NULL);
        prctl(PR_SET_PDEATHSIG, orphan_signal());
    }
}

/* A signal to the env's thread could cut a system call short, and reading the stack of a thread
 * that runs could crash. So a copy of the process writes it. No fork handler runs, and no SIGCHLD
 * comes. */
static void write_stack_from_copy(const worker_port *port)
{
    atomic_fetch_add(&port->channel->status.stack_copies, 1);
    long copy = syscall(SYS_clone, 0, 0, 0, 0, 0);
    if (copy == 0) {
        sigset_t wanted;
        sigemptyset(&wanted);
        sigaddset(&wanted, vecenv_stack_signal());
        prctl(PR_SET_DUMPABLE, 0);
        kill(getpid(), vecenv_stack_signal());
        sigprocmask(SIG_UNBLOCK, &wanted, NULL);
        _exit(0);
    }
    if (copy > 0) {
        waitpid((pid_t)copy, NULL, __WALL);
    }
    atomic_fetch_add(&port->channel->status.stack_copies, 1);
    /* The supervisor waits for something, even if there is no stack. */
    (void)!write(port->stack_file, "\n", 1);
}

static void *beat(void *argument)
{
    const worker_port *port = argument;
    struct timespec period = clock_timespec(port->spec.beat_period);
    sigset_t requests;
    sigemptyset(&requests);
    sigaddset(&requests, stall_signal());
    atomic_store(&port->channel->status.beat_thread, (int32_t)syscall(SYS_gettid));
    for (uint32_t count = 1;; count++) {
        atomic_store_explicit(&port->channel->status.beat, count, memory_order_relaxed);
        if (sigtimedwait(&requests, NULL, &period) == stall_signal()) {
            write_stack_from_copy(port);
        }
    }
    return NULL;
}

static bool start_heartbeat(worker_port *port)
{
    /* The thread inherits this mask, which leaves the env's signals to the env's thread. */
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, orphan_signal());
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, beat, port) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_detach(thread);
    }
    return started;
}

/* Opened anew, because the inherited descriptor shares its offset with every other worker. */
static int open_stack_file(const vecenv_worker_spec *spec)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", spec->stacks);
    int file = open(path, O_WRONLY | O_CLOEXEC);
    close(spec->stacks);
    return file < 0 ? open("/dev/null", O_WRONLY | O_CLOEXEC) : file;
}

static void take_title(const worker_port *port)
{
    const vecenv_worker_spec *spec = &port->spec;
    title_set("vecenv-worker",
              spec->env_count > 1 ? "%u of pid %d, envs %u to %u" : "%u of pid %d, env %u",
              spec->worker, (int)port->header->learner, spec->first_env,
              spec->first_env + spec->env_count - 1);
}

static bool map_channel(worker_port *port, const vecenv_worker_spec *spec)
{
    mapping header = {0};
    mapping channel;
    fcntl(spec->segment, F_SETFD, FD_CLOEXEC);
    if (segment_map(spec->segment, 0, SEGMENT_HEADER_SIZE, &header) != 0 ||
        segment_map(spec->segment, channel_offset(spec->worker, spec->num_workers),
                    channel_size(spec->num_workers), &channel) != 0) {
        segment_unmap(&header);
        return false;
    }
    *port = (worker_port){.spec = *spec,
                          .header = (segment_header *)header.base,
                          .channel = (shared_channel *)channel.base,
                          .spinner = spinner_for(((segment_header *)header.base)->spin),
                          .affinity = affinity_for(spec->worker, spec->num_workers),
                          .stack_file = -1};
    return true;
}

bool port_attach(worker_port *port, const vecenv_worker_spec *spec)
{
    if (!map_channel(port, spec)) {
        return false;
    }
    port->stack_file = open_stack_file(spec);
    bool is_attached = port_resume(port, spec->restarts);
    job_signals_mask(SIG_UNBLOCK);
    return is_attached;
}

bool port_attach_in_learner(worker_port *port, const vecenv_worker_spec *spec)
{
    port->spec = *spec;
    if (!map_channel(port, spec)) {
        return false;
    }
    port->is_in_learner = true;
    /* Nobody could kill it, so it must never count as overdue. */
    atomic_store(&port->channel->status.paused, FLAG_IS_SET);
    return channel_join(port->channel, spec->num_workers, spec->restarts, &port->stream);
}

void port_detach(worker_port *port)
{
    stream_free(&port->stream);
    segment_unmap(&port->slots);
    segment_unmap(&(mapping){(uint8_t *)port->header, SEGMENT_HEADER_SIZE});
    segment_unmap(&(mapping){(uint8_t *)port->channel, channel_size(port->spec.num_workers)});
    descriptor_close(&port->spec.segment);
}

bool port_poll(worker_port *port)
{
    stream_state state = stream_flush(&port->stream);
    if (state == STREAM_DONE) {
        state = stream_receive(&port->stream);
    }
    if (state == STREAM_CORRUPT || state == STREAM_NO_MEMORY) {
        _exit(state == STREAM_CORRUPT ? EXIT_CORRUPT : EXIT_NO_RESOURCES);
    }
    return state == STREAM_DONE;
}

bool port_resume(worker_port *port, uint32_t restarts)
{
    port->spec.restarts = restarts;
    lseek(port->stack_file, (off_t)port->spec.worker * STACK_STRIDE, SEEK_SET);
    take_title(port);
    die_with_supervisor();
    job_signals_catch_again();
    return start_heartbeat(port);
}

void port_share_with_forks(const worker_port *port, bool shares)
{
    int advice = shares ? MADV_DOFORK : MADV_DONTFORK;
    madvise(port->header, SEGMENT_HEADER_SIZE, advice);
    madvise(port->channel, channel_size(port->spec.num_workers), advice);
    madvise(port->slots.base, port->slots.size, advice);
}

void port_enter(worker_port *port, vecenv_phase phase, int32_t env)
{
    shared_status *status = &port->channel->status;
    atomic_store_explicit(&status->activity, ++port->activity, memory_order_relaxed);
    atomic_store_explicit(&status->env, env, memory_order_relaxed);
    /* Pairs with the supervisor, which must not time a new phase from an old activity. */
    atomic_store_explicit(&status->phase, phase, memory_order_release);
}

bool port_is_closing(const worker_port *port)
{
    return atomic_load_explicit(&port->channel->closing, memory_order_relaxed) == FLAG_IS_SET;
}

typedef stream_state attempt_function(worker_port *port);

static stream_state try_admission(worker_port *port)
{
    const vecenv_worker_spec *spec = &port->spec;
    return channel_join(port->channel, spec->num_workers, spec->restarts, &port->stream)
               ? STREAM_DONE
               : STREAM_WAITING;
}

static stream_state attempt_then_sleep(worker_port *port, attempt_function *attempt)
{
    uint32_t ticket = eventcount_prepare(&port->header->workers);
    atomic_store_explicit(&port->channel->worker_asleep, 1, memory_order_relaxed);
    eventcount_fence();
    stream_state state = attempt(port);
    if (state == STREAM_WAITING && !port_is_closing(port)) {
        if (attempt != try_admission) {
            stream_republish(&port->stream);
        }
        eventcount_wait(&port->header->workers, ticket, wake_group(port->spec.worker), 0);
    }
    atomic_store_explicit(&port->channel->worker_asleep, 0, memory_order_relaxed);
    return state;
}

/* Repeats `attempt`, whose last outcome was `state`, until it is done. */
static bool repeat_until_done(worker_port *port, attempt_function *attempt, stream_state state)
{
    while (state != STREAM_DONE && !port_is_closing(port)) {
        if (state == STREAM_MOVED) {
            wake_learner(port->header, port->channel, true);
            spinner_done(&port->spinner);
            state = attempt(port);
        } else if (state != STREAM_WAITING) {
            _exit(state == STREAM_CORRUPT ? EXIT_CORRUPT : EXIT_NO_RESOURCES);
        } else if (spinner_spin(&port->spinner)) {
            state = attempt(port);
        } else {
            state = attempt_then_sleep(port, attempt);
        }
    }
    spinner_done(&port->spinner);
    return state == STREAM_DONE;
}

bool port_await_admission(worker_port *port)
{
    return repeat_until_done(port, try_admission, try_admission(port));
}

static stream_state try_receive(worker_port *port)
{
    return stream_receive(&port->stream);
}

bool port_receive(worker_port *port)
{
    affinity_restore(&port->affinity);
    port->spinner.shares_core =
        publish_core(&port->channel->worker_core) ==
        atomic_load_explicit(&port->header->learner_core, memory_order_relaxed);
    /* A command that was sent just before the pool began to close is work in hand too. */
    return repeat_until_done(port, try_receive, STREAM_WAITING) || try_receive(port) == STREAM_DONE;
}

static stream_state try_flush(worker_port *port)
{
    return stream_flush(&port->stream);
}

bool port_send(worker_port *port, enum message_kind kind, vecenv_bytes body)
{
    /* The worker is about to be killed, and the signal that asked for its stack may have cut a
     * system call short. So the result could be wrong, and must not be sent. */
    if (atomic_load(&port->channel->kill_pending) == FLAG_IS_SET) {
        raise(SIGKILL);
    }
    stream_state state = stream_send(&port->stream, kind, body);
    if (port->is_in_learner && state == STREAM_MOVED) {
        return true;
    }
    if (state != STREAM_DONE && !repeat_until_done(port, try_flush, state)) {
        return false;
    }
    if (kind == REPLY_DONE) {
        wake_learner(port->header, port->channel, false);
    }
    return true;
}
