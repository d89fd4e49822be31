/* The supervisor, as its parent sees it: a process to start and to wait for, and a socket that
 * carries notices. For a remote pool it is vecenv-gateway. */
#ifndef RUNTIME_LEARNER_TRANSPORT_SUPERVISOR_PROCESS_H
#define RUNTIME_LEARNER_TRANSPORT_SUPERVISOR_PROCESS_H

#include "ipc/mailbox.h"
#include "runtime/learner/transport/segment.h"

typedef struct supervisor_process supervisor_process;

/* Makes the socket, but no process yet. NULL after it has failed the context. */
supervisor_process *supervisor_process_new(pool_context *context, pool_segment *segment);
void supervisor_process_free(supervisor_process *self);

/* Before supervisor_spawn. The descriptor stays the caller's. */
void supervisor_pass_reports(supervisor_process *self, int file);

/* Both break the pool if they fail. The second is as vecenv_launch_fork. */
vecenv_status supervisor_spawn(supervisor_process *self, char *const *argv, char *const *envp);
vecenv_status supervisor_fork(supervisor_process *self, pid_t (*fork_process)(void),
                              vecenv_supervisor_fds *fds);

/* 0 if there is none. */
pid_t supervisor_pid(const supervisor_process *self);
mailbox *supervisor_mailbox(supervisor_process *self);

/* Whether it has posted a notice since the last supervisor_fetch_notices. No system call. */
bool supervisor_has_news(const supervisor_process *self);

/* Reads the socket, so that mailbox_take gives each notice. */
void supervisor_fetch_notices(supervisor_process *self);

/* `is_overdue`: the caller has given up on the work in hand. */
void supervisor_begin_shutdown(supervisor_process *self, double grace, bool is_overdue);

/* False if the time ran out. A supervisor that shows no sign of life is killed. */
bool supervisor_await_exit(supervisor_process *self, double timeout);

#endif
