/* Forks a standby, which sleeps here until the supervisor wakes it. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "ipc/clock.h"
#include "runtime/os/title.h"
#include "runtime/worker/worker.h"

static const double adoption_period = 0.0001;

bool standby_tell_supervisor(pid_t pid)
{
    return sigqueue(getppid(), standby_signal(), (union sigval){.sival_int = pid}) == 0;
}

static void discard_pending(const sigset_t *signals)
{
    while (sigtimedwait(signals, NULL, &(struct timespec){0}) > 0) {
    }
}

/* Forks a child of the supervisor's, which the env will never find among its own. A go-between that
 * shares this memory calls fork and exits, which costs next to nothing. No interpreter hears of the
 * fork, so none of its handlers reseeds a generator or drops a lock. */
static pid_t fork_orphan(volatile pid_t *go_between)
{
    volatile pid_t orphan = -1;
    volatile int error = ECHILD;
    /* NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
    pid_t middle = vfork(); /* NOLINT(bugprone-unsafe-functions) */
    if (middle == 0) {
        *go_between = getpid();
        pid_t pid = fork();
        if (pid == 0) {
            return 0;
        }
        error = errno;
        orphan = pid;
        _exit(0);
    }
    /* NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
    if (middle > 0) {
        waitpid(middle, NULL, 0);
        errno = error;
    }
    return orphan;
}

/* Returns the generation of the worker that this process becomes. */
static uint32_t sleep_until_woken(const vecenv_worker *worker, pid_t go_between, pid_t supervisor)
{
    /* PR_SET_PDEATHSIG must wait for the go-between's exit, which would otherwise trigger it. */
    while (getppid() == go_between) {
        clock_sleep(adoption_period);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    require(getppid() == supervisor, EXIT_NOT_STARTED);
    title_set("vecenv-standby", "%u of pid %d", worker->port.spec.worker,
              (int)worker->port.header->learner);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, standby_signal());
    siginfo_t info;
    while (sigwaitinfo(&signals, &info) < 0 || info.si_pid != supervisor) {
    }
    /* What was sent to the whole job meanwhile has had its effect on the worker. */
    sigfillset(&signals);
    discard_pending(&signals);
    return (uint32_t)info.si_value.sival_int;
}

static pid_t fork_standby(vecenv_worker *worker, bool *is_woken)
{
    pid_t supervisor = getppid();
    volatile pid_t go_between = 0;
    port_share_with_forks(&worker->port, true);
    pid_t pid = fork_orphan(&go_between);
    int error = errno;
    port_share_with_forks(&worker->port, false);
    if (pid == 0) {
        worker->port.spec.restarts = sleep_until_woken(worker, go_between, supervisor);
        *is_woken = true;
        return 0;
    }
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    discard_pending(&child_ended);
    if (pid > 0 && !standby_tell_supervisor(pid)) {
        error = errno;
        kill(pid, SIGKILL);
        pid = -1;
    }
    errno = error;
    return pid;
}

fork_outcome standby_fork(vecenv_worker *worker)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool is_woken = false;
    pid_t pid;
    /* A standby that is woken forks another at once, in case its replay fails. */
    while ((pid = fork_standby(worker, &is_woken)) == 0) {
    }
    if (is_woken) {
        require(port_resume(&worker->port, worker->port.spec.restarts), EXIT_NO_RESOURCES);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return is_woken ? FORK_WOKEN : pid > 0 ? FORK_DONE : FORK_FAILED;
}
