/* The supervisor process: one loop that starts, reaps and replaces workers. */
#include "runtime/supervisor/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/os/cores.h"
#include "runtime/os/job_signals.h"
#include "runtime/os/title.h"

static const double first_backoff = 0.05;
static const double longest_backoff = 2; /* vecenv_worker_pids must outwait it */
static const double default_busy_grace = 3;
static const double default_close_grace = 60;
static const double short_tick = 0.005;

static void release(supervisor *self)
{
    mailbox_close(&self->mailbox);
    descriptor_close(&self->child_events);
    segment_unmap(&self->control);
    vecenv_buffer_free(&self->daemons);
    vecenv_buffer_free(&self->children);
    vecenv_buffer_free(&self->descendants);
    vecenv_buffer_free(&self->standbys.dying);
    vecenv_buffer_free(&self->lingering.pids);
    free(self->workers);
}

/* Reaping workers */

static double backoff(uint32_t deaths_in_a_row)
{
    double delay = deaths_in_a_row > 1 ? first_backoff : 0;
    for (uint32_t death = 2; death < deaths_in_a_row && delay < longest_backoff; death++) {
        delay *= 2;
    }
    return sooner(delay, longest_backoff);
}

static void report_death(supervisor *self, worker_entry *worker)
{
    char stack[STACK_KEPT];
    size_t size = take_stack(self, worker, stack);
    erase_stacks(self, worker);
    worker->death.kind = NOTICE_DIED;
    uint32_t cause = worker->death.cause;
    bool is_excused = cause == CAUSE_RECYCLED || is_failed_attempt(cause);
    worker->deaths_in_a_row += !is_excused;
    worker->death.gave_up = worker->deaths_in_a_row > self->settings.max_restarts;
    worker->state = worker->death.gave_up ? WORKER_GIVEN_UP : WORKER_ABSENT;
    worker->due = clock_now() + (is_excused ? 0 : backoff(worker->deaths_in_a_row));
    /* The standby is of no use if it has the same leak, or has just proved unfit. */
    if (worker->death.gave_up || cause == CAUSE_UNFIT || cause == CAUSE_RECYCLED ||
        cause == CAUSE_KERNEL_OOM || cause == CAUSE_MEMORY_LIMIT) {
        standbys_drop(self, worker);
    }
    self->headroom.has_marks = false;
    tell_learner(self, &worker->death, (vecenv_bytes){(const uint8_t *)stack, size});
}

/* For a worker that the supervisor did not end. */
static death_cause own_cause(const supervisor *self, const worker_entry *worker)
{
    const shared_status *status = status_of(self, worker);
    uint32_t cause = atomic_load(&status->exit_cause);
    bool is_recovering = worker->death.generation > 0 && atomic_load(&status->steps) == 0;
    if (cause == CAUSE_RAISED || cause == CAUSE_BAD_RESTORE ||
        (cause == CAUSE_UNSAFE_REPLAY && atomic_load(&status->replaying)) ||
        (is_recovering && is_failed_attempt(cause))) {
        return (death_cause)cause;
    }
    /* A standby that was killed together with its worker does not count as a second fault. */
    return worker->was_woken && atomic_load(&status->activity) == 0 ? CAUSE_UNFIT : CAUSE_OWN;
}

static void record_exit(supervisor *self, worker_entry *worker, int status,
                        const struct rusage *usage)
{
    if (worker->state == WORKER_RUNNING) {
        record_activity(self, worker, &worker->death);
        worker->death.cause = own_cause(self, worker);
    }
    worker->death.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    worker->death.exit_code = WIFSIGNALED(status) ? -1 : WEXITSTATUS(status);
    worker->death.rss_bytes = (uint64_t)usage->ru_maxrss * 1024;
    if (worker->state == WORKER_RUNNING && worker->death.signal == SIGKILL &&
        worker->death.cause != CAUSE_UNSAFE_REPLAY) {
        oom_examine(self, worker);
    }
}

static void read_signals(supervisor *self)
{
    for (struct signalfd_siginfo event; read(self->child_events, &event, sizeof event) > 0;) {
        if ((int)event.ssi_signo == standby_signal()) {
            standbys_adopt(self, (pid_t)event.ssi_pid, event.ssi_int);
        }
    }
}

static void reap(supervisor *self)
{
    read_signals(self);
    bool has_new_orphans = false;
    for (;;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
            break;
        }
        /* A worker may have announced a standby just before it died. */
        read_signals(self);
        bool is_standby = standbys_take_death(self, info.si_pid);
        worker_entry *worker = worker_with_pid(self, info.si_pid);
        bool is_orderly = worker && exit_is_orderly(self, worker, info.si_code == CLD_EXITED);
        if (worker && !is_orderly) {
            /* While the worker is a zombie, nothing else can have its group's number. */
            kill(-worker->pid, SIGKILL);
        }
        int status = 0;
        struct rusage usage = {0};
        wait4(info.si_pid, &status, 0, &usage);
        has_new_orphans |=
            worker || (!is_standby && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        if (worker) {
            record_exit(self, worker, status, &usage);
            report_death(self, worker);
        }
        if (is_orderly && !self->closing) {
            lingering_adopt(self, worker);
        }
    }
    if (has_new_orphans && !self->closing) {
        adopted_kill_new(self);
    }
}

/* Starting workers */

static void become_worker(supervisor *self, uint32_t index, pid_t parent, vecenv_worker_spec *out)
{
    /* A group of its own keeps Ctrl-C away, and lets one signal end all that it starts. */
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) {
        _exit(EXIT_NOT_STARTED);
    }
    oom_set_score(getpid(), OOM_FIRST);
    /* They stay blocked, through an exec too, until the worker attaches. */
    job_signals_mask(SIG_SETMASK);

    const vecenv_config *settings = &self->settings;
    if (settings->pin_workers) {
        cores_pin(index, settings->num_workers);
    }
    uint32_t first_env = first_env_of(index, settings->num_workers, settings->num_envs);
    *out = (vecenv_worker_spec){
        .segment = self->segment,
        .stacks = self->stacks,
        .worker = index,
        .num_workers = settings->num_workers,
        .first_env = first_env,
        .env_count = env_count_of(index, settings->num_workers, settings->num_envs),
        .restarts = self->workers[index].death.generation,
        .beat_period = beat_period(self),
        .has_standbys = self->launch.has_standbys,
        .builds_late = self->launch.has_standbys && self->workers[index].spawned > 1,
    };
    /* Close descriptors only: freeing memory would copy pages that the worker can go on sharing. */
    descriptor_close(&self->mailbox.socket);
    descriptor_close(&self->child_events);
}

/* True in the new worker. */
static bool spawn(supervisor *self, uint32_t index, vecenv_worker_spec *out)
{
    worker_entry *worker = &self->workers[index];
    memory_use before = worker->memory;
    *worker = (worker_entry){
        .state = WORKER_RUNNING,
        .spawned = worker->spawned + 1,
        .deaths_in_a_row = worker->deaths_in_a_row,
        .standby = worker->standby,
        .memory = {.usual_anonymous = before.usual_anonymous},
        .was_woken = worker->standby.pid > 0,
        .death = {.worker = index,
                  .generation = self->launch.first_generation + worker->spawned,
                  .env = NO_ENV},
    };
    memset(status_of(self, worker), 0, sizeof(shared_status));
    atomic_store(&status_of(self, worker)->env, NO_ENV);
    atomic_store(&channel_of(self, worker)->kill_pending, 0);
    atomic_store(&channel_of(self, worker)->closing, 0);
    if (worker->was_woken) {
        worker->memory = before;
    } else {
        memory_use_begin(self, worker);
    }
    pid_t parent = getpid();
    pid_t pid = worker->was_woken ? standbys_wake(worker) : self->hooks->fork_process();
    if (pid == 0) {
        become_worker(self, index, parent, out);
        return true;
    }
    if (pid < 0) {
        worker->death.cause = CAUSE_NO_FORK;
        worker->death.exit_code = errno;
        report_death(self, worker);
        return false;
    }
    setpgid(pid, pid);
    worker->pid = worker->death.pid = pid;
    worker->death.kind = NOTICE_SPAWNED;
    tell_learner(self, &worker->death, (vecenv_bytes){0});
    memory_use_publish(self, worker);
    return false;
}

static bool may_start(const supervisor *self, uint32_t index)
{
    const worker_entry *worker = &self->workers[index];
    bool allowed = worker->spawned > 0 ? self->replacing
                                       : index <= self->admission.sample || self->rest_may_start;
    return allowed && worker->state == WORKER_ABSENT && !self->closing && !worker->awaits_lingering;
}

/* Messages from the learner */

static void begin_closing(supervisor *self, double grace)
{
    self->closing = true;
    self->busy_grace = grace != 0 ? grace : default_busy_grace;
    self->close_grace = grace != 0 ? grace : default_close_grace;
    for (uint32_t i = 0; grace >= 0 && i < self->settings.num_workers; i++) {
        standbys_drop(self, &self->workers[i]);
        self->workers[i].stuck_before_closing += self->workers[i].stuck;
        self->workers[i].stuck = self->workers[i].silent = 0;
        atomic_store(&channel_of(self, &self->workers[i])->closing, FLAG_IS_SET);
    }
    eventcount_notify(&header_of(self)->workers, WAKE_ALL);
}

static void read_notices(supervisor *self)
{
    if (mailbox_exchange(&self->mailbox)) {
        alert_learner(header_of(self));
    }
    notice news;
    vecenv_bytes tail;
    while (mailbox_take(&self->mailbox, &news, sizeof news, &tail)) {
        worker_entry *worker = &self->workers[news.worker % self->settings.num_workers];
        bool is_current = worker_has_process(worker) && worker->death.generation == news.generation;
        if (news.kind == NOTICE_STARTED) {
            self->replacing = true;
        } else if (news.kind == NOTICE_SHUTDOWN) {
            self->is_overdue = news.is_overdue;
            begin_closing(self, news.seconds);
        } else if (news.kind == NOTICE_HEALTHY && is_current) {
            worker->deaths_in_a_row = 0;
        } else if (news.kind == NOTICE_KILL && is_current) {
            end_worker(self, worker, (death_cause)news.cause, news.seconds);
        }
    }
}

static bool must_end(const supervisor *self)
{
    /* The socket alone cannot tell: a child of the learner may hold its other end. */
    if (self->mailbox.peer_gone || getppid() != self->launch.learner ||
        mailbox_out_of_memory(&self->mailbox)) {
        return true;
    }
    return self->closing && self->busy_grace < 0;
}

/* The loop */

/* A native worker is ready within a millisecond or two. */
static double admission_tick(const supervisor *self)
{
    return self->hooks->may_start_rest ? short_tick : short_tick / 5;
}

/* Runs every check. Returns the seconds until the next is due, and in `vacancy` a worker to start
 * now, or -1. */
static double check_all(supervisor *self, double elapsed, int64_t *due_worker)
{
    oom_watch(self);
    double pause = self->rest_may_start ? hang_check_period(self) : admission_tick(self);
    pause = sooner(pause, sooner(memory_limit_enforce(self), headroom_watch(self)));
    pause = sooner(pause, standbys_check_memory(self));
    double now = clock_now();
    *due_worker = -1;
    for (uint32_t i = self->settings.num_workers; i-- > 0;) {
        worker_entry *worker = &self->workers[i];
        hang_check(self, worker, elapsed);
        if (worker->state == WORKER_DUMPING_STACK ||
            (worker_has_process(worker) && worker->stall.awaits_stack)) {
            pause = sooner(pause, 4 * short_tick);
        } else if (may_start(self, i)) {
            pause = sooner(pause, worker->due - now);
            *due_worker = worker->due <= now ? i : *due_worker;
        }
    }
    return pause;
}

static bool run(supervisor *self, vecenv_worker_spec *out)
{
    for (double last = clock_now();;) {
        read_notices(self);
        reap(self);
        if (must_end(self) ||
            lingering_tick(self, sooner(clock_now() - last, 2 * hang_check_period(self)))) {
            return false;
        }
        if (!self->rest_may_start && !self->closing) {
            self->rest_may_start = admission_opens(self);
        }
        double now = clock_now();
        int64_t due_worker;
        double pause =
            check_all(self, sooner(now - last, 2 * hang_check_period(self)), &due_worker);
        last = now;
        if (due_worker >= 0 && spawn(self, (uint32_t)due_worker, out)) {
            return true;
        }
        if (self->closing) {
            /* Shows the learner that the wait is for the envs, not for a stuck supervisor. */
            atomic_fetch_add(&header_of(self)->notices, 1);
        }
        adopted_scan(self);
        mailbox_wait(&self->mailbox, self->child_events, pause);
    }
}

static void take_over_process(supervisor *self)
{
    /* A signal to the whole job is the learner's to handle; the supervisor ends when it does. */
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    setpgid(0, 0);
    signal(SIGCHLD, SIG_DFL);
    /* Workers inherit these: outside the foreground group, the terminal would stop them. */
    signal(SIGTTOU, SIG_IGN);
    signal(SIGTTIN, SIG_IGN);
    /* Until a driver handles it, a request for the stack must not look like a crash. */
    signal(vecenv_stack_signal(), SIG_IGN);
    int nothing = open("/dev/null", O_RDONLY);
    if (nothing > STDIN_FILENO) {
        dup2(nothing, STDIN_FILENO);
        close(nothing);
    }
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, standby_signal());
    self->child_events = descriptor_move_up(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC));
}

static bool set_up(supervisor *self)
{
    pid_t learner = getppid();
    bool adopts_orphans = prctl(PR_SET_CHILD_SUBREAPER, 1) == 0;
    take_over_process(self);
    if (!config_receive(&self->mailbox, learner, &self->launch, &self->settings,
                        &self->settings_storage)) {
        return false;
    }
    /* A standby is forked as an orphan, and older releases of gVisor give all of those to init. */
    self->launch.has_standbys &= adopts_orphans;
    title_set("vecenv-super", "of pid %d", (int)self->launch.learner);
    memory_scope_find(&self->scope, "");
    uint32_t count = self->settings.num_workers;
    self->workers = calloc(count, sizeof *self->workers);
    self->stacks = segment_create(SEGMENT_LABEL "-stacks");
    return self->workers && self->stacks >= 0 && self->child_events >= 0 &&
           segment_map(self->segment, 0, channel_offset(count, count), &self->control) == 0;
}

bool vecenv_supervise(vecenv_supervisor_fds fds, const vecenv_supervisor_hooks *hooks,
                      vecenv_worker_spec *out)
{
    /* Static, so that what it owns is still reachable in a worker. */
    static supervisor self;
    self = (supervisor){.hooks = hooks,
                        .mailbox = {.socket = descriptor_move_up(fds.socket)},
                        .segment = descriptor_move_up(fds.segment),
                        .stacks = -1,
                        .close_grace = default_close_grace};
    if (set_up(&self)) {
        header_of(&self)->faults.writer = getpid();
        /* Free heap pages inherited from the learner would hide a worker's leak, which could fill
         * them with no growth in its anonymous memory. */
        vecenv_trim_heap();
        const char *env = self.settings.env ? self.settings.env : "";
        if ((!hooks->prepare || hooks->prepare(hooks->self, env, self.settings.options)) &&
            run(&self, out)) {
            return true;
        }
    }
    kill_all_children(&self);
    release(&self);
    return false;
}
