#include "runtime/learner/transport/supervisor_process.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/os/job_signals.h"
#include "runtime/os/resources.h"

static const double shutdown_tick = 0.02;
static const double longest_silence = 5;

struct supervisor_process {
    pool_context *context;
    pool_segment *segment;
    pid_t pid;
    mailbox mailbox;
    int its_socket; /* the other end, until it has started */
    int reports;
    uint32_t notices_seen;

    /* In a shutdown. Time is added in capped ticks, since the whole job may be suspended. */
    double silence;
    double looked_at;
};

supervisor_process *supervisor_process_new(pool_context *context, pool_segment *segment)
{
    supervisor_process *self = calloc(1, sizeof *self);
    if (!self) {
        break_out_of_memory(context);
        return NULL;
    }
    *self = (supervisor_process){.context = context,
                                 .segment = segment,
                                 .mailbox.socket = -1,
                                 .its_socket = -1,
                                 .reports = -1};
    int error = mailbox_pair(&self->mailbox.socket, &self->its_socket);
    if (error) {
        break_pool(context, fail(context, VECENV_E_SYSTEM,
                                 "could not create the pool's descriptors: %s", strerror(error)));
        supervisor_process_free(self);
        return NULL;
    }
    return self;
}

static void close_sockets(supervisor_process *self)
{
    descriptor_close(&self->its_socket);
    mailbox_close(&self->mailbox);
}

void supervisor_process_free(supervisor_process *self)
{
    if (self) {
        close_sockets(self);
    }
    free(self);
}

/* Starting */

void supervisor_pass_reports(supervisor_process *self, int file)
{
    self->reports = file;
}

static vecenv_status adopt(supervisor_process *self, pid_t pid, int error, const char *what)
{
    pool_context *context = self->context;
    descriptor_close(&self->its_socket);
    if (error) {
        return break_pool(context, fail(context, VECENV_E_SYSTEM, "could not start %s: %s", what,
                                        strerror(error)));
    }
    self->pid = pid;
    return VECENV_OK;
}

/* The pool must not hold the learner's pipes, ports and locks open. glibc has one call for this,
 * but only from 2.34 on. Returns an errno. */
static int close_above(int highest_kept, posix_spawn_file_actions_t *files)
{
    vecenv_buffer all = {0};
    int error = list_descriptors(getpid(), &all) ? 0 : all.failed ? ENOMEM : errno;
    FOR_EACH (const descriptor, own, &all) {
        /* EBADF is no reason to fail: it means only that the limit was lowered below this one. */
        if (own->number > highest_kept &&
            posix_spawn_file_actions_addclose(files, own->number) == ENOMEM) {
            error = ENOMEM;
        }
    }
    vecenv_buffer_free(&all);
    return error;
}

vecenv_status supervisor_spawn(supervisor_process *self, char *const *argv, char *const *envp)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    /* Out of the learner's group from its first instruction, so that no Ctrl-C reaches it. */
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    job_signals_add(&mask);
    posix_spawnattr_setsigmask(&attributes, &mask);
    vecenv_supervisor_fds fds = VECENV_PROGRAM_FDS;
    pid_t pid = 0;
    int error = posix_spawn_file_actions_adddup2(&files, self->its_socket, fds.socket);
    if (!error) {
        error = posix_spawn_file_actions_adddup2(&files, pool_segment_descriptor(self->segment),
                                                 fds.segment);
    }
    int last = self->reports < 0 ? fds.segment : VECENV_PROGRAM_REPORTS;
    if (!error && self->reports >= 0) {
        error = posix_spawn_file_actions_adddup2(&files, self->reports, last);
    }
    if (!error) {
        error = close_above(last, &files);
    }
    if (!error) {
        error = posix_spawnp(&pid, argv[0], &files, &attributes, argv, envp ? envp : environ);
    }
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return adopt(self, pid, error, argv[0]);
}

vecenv_status supervisor_fork(supervisor_process *self, pid_t (*fork_process)(void),
                              vecenv_supervisor_fds *fds)
{
    sigset_t mask = job_signals_mask(SIG_BLOCK);
    pid_t pid = fork_process();
    int error = pid < 0 ? errno : 0;
    if (pid == 0) {
        setpgid(0, 0);
        descriptor_close(&self->mailbox.socket);
        *fds =
            (vecenv_supervisor_fds){self->its_socket, pool_segment_take_descriptor(self->segment)};
        self->its_socket = -1;
        return VECENV_OK;
    }
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    *fds = (vecenv_supervisor_fds){-1, -1};
    return adopt(self, pid, error, "the supervisor");
}

pid_t supervisor_pid(const supervisor_process *self)
{
    return self->pid;
}

/* Notices */

mailbox *supervisor_mailbox(supervisor_process *self)
{
    return &self->mailbox;
}

static uint32_t notices_posted(const supervisor_process *self)
{
    segment_header *header = pool_segment_header(self->segment);
    return header ? atomic_load(&header->notices) : 0;
}

bool supervisor_has_news(const supervisor_process *self)
{
    return notices_posted(self) != self->notices_seen;
}

void supervisor_fetch_notices(supervisor_process *self)
{
    self->notices_seen = notices_posted(self);
    mailbox_exchange(&self->mailbox);
}

/* Ending */

/* Also false if the caller's own SIGCHLD handling has reaped it. */
static bool is_alive(supervisor_process *self)
{
    if (self->pid > 0 && waitpid(self->pid, NULL, WNOHANG) != 0) {
        self->pid = 0;
    }
    return self->pid > 0;
}

/* Once its socket has closed, the pid may have been reaped and given to another process. */
static void send_signal(supervisor_process *self, int signal_number)
{
    mailbox_exchange(&self->mailbox);
    if (!self->mailbox.peer_gone) {
        kill(self->pid, signal_number);
    }
}

void supervisor_begin_shutdown(supervisor_process *self, double grace, bool is_overdue)
{
    self->silence = 0;
    self->looked_at = clock_now();
    if (is_alive(self)) {
        notice news = {.kind = NOTICE_SHUTDOWN, .seconds = grace, .is_overdue = is_overdue};
        mailbox_post(&self->mailbox, &news, sizeof news, (vecenv_bytes){0});
        if (mailbox_out_of_memory(&self->mailbox)) {
            shutdown(self->mailbox.socket, SHUT_WR);
        }
        send_signal(self, SIGCONT);
    }
}

bool supervisor_await_exit(supervisor_process *self, double timeout)
{
    double began = clock_now();
    while (is_alive(self)) {
        double now = clock_now();
        self->silence += sooner(now - self->looked_at, 2 * shutdown_tick);
        self->silence = supervisor_has_news(self) ? 0 : self->silence;
        self->looked_at = now;
        if (self->silence > longest_silence) {
            if (self->mailbox.peer_gone) {
                break;
            }
            send_signal(self, SIGKILL);
            self->silence = 0;
        }
        supervisor_fetch_notices(self);
        if (timeout >= 0 && now - began >= timeout) {
            return false;
        }
        mailbox_wait(&self->mailbox, -1, self->mailbox.peer_gone ? 0.0005 : shutdown_tick);
    }
    self->pid = 0;
    close_sockets(self);
    return true;
}
