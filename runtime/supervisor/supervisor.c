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
#include "runtime/os/title.h"

static const double first_backoff = 0.05;
static const double longest_backoff = 2;
static const double default_busy_grace = 3;
static const double default_close_grace = 60;
static const double hurried_tick = 0.005;

static segment_header *header_of(const supervisor *self)
{
    return (segment_header *)self->control.base;
}

void tell_learner(supervisor *self, const notice *news, vecenv_bytes tail)
{
    if (!self->closing) {
        counters_take_notice(self->control, self->settings.num_workers, news);
        mailbox_post(&self->mailbox, news, sizeof *news, tail);
        alert_learner(header_of(self));
    }
}

static void release(supervisor *self)
{
    mailbox_close(&self->mailbox);
    descriptor_close(&self->child_events);
    segment_unmap(&self->control);
    vecenv_buffer_free(&self->strays);
    vecenv_buffer_free(&self->children);
    vecenv_buffer_free(&self->descendants);
    vecenv_buffer_free(&self->keeper.dying);
    vecenv_buffer_free(&self->leftovers.pids);
    free(self->seats);
}

/* Deaths */

static double backoff(uint32_t deaths_in_a_row)
{
    double delay = deaths_in_a_row > 1 ? first_backoff : 0;
    for (uint32_t death = 2; death < deaths_in_a_row && delay < longest_backoff; death++) {
        delay *= 2;
    }
    return sooner(delay, longest_backoff);
}

static void vacate(supervisor *self, seat *place)
{
    char stack[STACK_KEPT];
    size_t size = take_stack(self, place, stack);
    segment_release(self->stacks, (size_t)place->death.worker * STACK_STRIDE, STACK_STRIDE);
    place->death.kind = NOTICE_DIED;
    uint32_t cause = place->death.cause;
    bool is_excused = cause == CAUSE_RECYCLED || is_failed_attempt(cause);
    place->deaths_in_a_row += !is_excused;
    place->death.gave_up = place->deaths_in_a_row > self->settings.max_restarts;
    place->state = place->death.gave_up ? SEAT_RETIRED : SEAT_VACANT;
    place->due = clock_now() + (is_excused ? 0 : backoff(place->deaths_in_a_row));
    /* A standby holds its worker's leak. */
    if (place->death.gave_up || cause == CAUSE_UNFIT || cause == CAUSE_RECYCLED ||
        cause == CAUSE_KERNEL_OOM || cause == CAUSE_MEMORY_LIMIT) {
        keeper_drop(self, place);
    }
    self->headroom.has_marks = false;
    tell_learner(self, &place->death, (vecenv_bytes){(const uint8_t *)stack, size});
}

/* For a worker that the supervisor did not end. */
static death_cause own_cause(const supervisor *self, const seat *place)
{
    const shared_status *status = status_of(self, place);
    uint32_t cause = atomic_load(&status->exit_cause);
    bool is_recovering = place->death.generation > 0 && atomic_load(&status->steps) == 0;
    if (cause == CAUSE_RAISED || cause == CAUSE_BAD_RESTORE ||
        (is_recovering && is_failed_attempt(cause))) {
        return (death_cause)cause;
    }
    /* A standby that was killed together with its worker is not one more fault. */
    return place->was_woken && atomic_load(&status->activity) == 0 ? CAUSE_UNFIT : CAUSE_OWN;
}

static void record_exit(supervisor *self, seat *place, int status, const struct rusage *usage)
{
    if (place->state == SEAT_RUNNING) {
        record_activity(self, place, &place->death);
        place->death.cause = own_cause(self, place);
    }
    place->death.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    place->death.exit_code = WIFSIGNALED(status) ? -1 : WEXITSTATUS(status);
    place->death.rss_bytes = (uint64_t)usage->ru_maxrss * 1024;
    if (place->state == SEAT_RUNNING && place->death.signal == SIGKILL &&
        place->death.cause != CAUSE_UNSAFE_REPLAY) {
        oom_examine(self, place);
    }
}

static void read_signals(supervisor *self)
{
    for (struct signalfd_siginfo event; read(self->child_events, &event, sizeof event) > 0;) {
        if ((int)event.ssi_signo == standby_signal()) {
            keeper_adopt(self, (pid_t)event.ssi_pid, event.ssi_int);
        }
    }
}

static void reap(supervisor *self)
{
    read_signals(self);
    bool left_strays = false;
    for (;;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
            break;
        }
        /* A worker may have announced a standby just before it died. */
        read_signals(self);
        bool is_standby = keeper_take_death(self, info.si_pid);
        seat *place = seat_of(self, info.si_pid);
        bool is_orderly = place && leftovers_get_time(self, place, info.si_code == CLD_EXITED);
        if (place && !is_orderly) {
            /* While the worker is a zombie, nothing else can have its group's number. */
            kill(-place->pid, SIGKILL);
        }
        int status = 0;
        struct rusage usage = {0};
        wait4(info.si_pid, &status, 0, &usage);
        left_strays |= place || (!is_standby && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        if (place) {
            record_exit(self, place, status, &usage);
            vacate(self, place);
        }
        if (is_orderly && !self->closing) {
            leftovers_adopt(self, place);
        }
    }
    if (left_strays && !self->closing) {
        strays_end_new(self);
    }
}

/* Births */

static void become_worker(supervisor *self, uint32_t worker, pid_t parent, vecenv_worker_spec *out)
{
    /* A group of its own keeps Ctrl-C away, and lets one signal end all that it starts. */
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) {
        _exit(EXIT_NOT_STARTED);
    }
    oom_rank(getpid(), OOM_FIRST);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);

    const vecenv_config *settings = &self->settings;
    if (settings->pin_workers) {
        cores_pin(worker, settings->num_workers);
    }
    uint32_t first_env = first_env_of(worker, settings->num_workers, settings->num_envs);
    *out = (vecenv_worker_spec){
        .segment = self->segment,
        .stacks = self->stacks,
        .worker = worker,
        .num_workers = settings->num_workers,
        .first_env = first_env,
        .env_count =
            first_env_of(worker + 1, settings->num_workers, settings->num_envs) - first_env,
        .restarts = self->seats[worker].death.generation,
        .beat_period = beat_period(self),
        .has_standbys = self->launch.has_standbys,
        .builds_late = self->launch.has_standbys && self->seats[worker].spawned > 1,
    };
    /* Only the socket: freeing the rest would copy pages that the worker can go on sharing. */
    descriptor_close(&self->mailbox.socket);
    descriptor_close(&self->child_events);
}

/* True in the new worker. */
static bool spawn(supervisor *self, uint32_t worker, vecenv_worker_spec *out)
{
    seat *place = &self->seats[worker];
    footprint before = place->footprint;
    *place = (seat){
        .state = SEAT_RUNNING,
        .spawned = place->spawned + 1,
        .deaths_in_a_row = place->deaths_in_a_row,
        .standby = place->standby,
        .was_woken = place->standby.pid > 0,
        .death = {.worker = worker,
                  .generation = self->launch.first_generation + place->spawned,
                  .env = NO_ENV},
    };
    memset(status_of(self, place), 0, sizeof(shared_status));
    atomic_store(&status_of(self, place)->env, NO_ENV);
    atomic_store(&channel_of(self, place)->condemned, 0);
    atomic_store(&channel_of(self, place)->closing, 0);
    if (place->was_woken) {
        place->footprint = before;
    } else {
        footprint_begin(self, place);
    }
    pid_t parent = getpid();
    pid_t pid = place->was_woken ? keeper_wake(place) : self->hooks->fork_process();
    if (pid == 0) {
        become_worker(self, worker, parent, out);
        return true;
    }
    if (pid < 0) {
        place->death.cause = CAUSE_NO_FORK;
        place->death.exit_code = errno;
        vacate(self, place);
        return false;
    }
    setpgid(pid, pid);
    place->pid = place->death.pid = pid;
    place->death.kind = NOTICE_SPAWNED;
    tell_learner(self, &place->death, (vecenv_bytes){0});
    footprint_publish(self, place);
    return false;
}

static bool may_fill(const supervisor *self, uint32_t worker)
{
    const seat *place = &self->seats[worker];
    bool allowed = place->spawned > 0 ? self->replacing
                                      : worker <= self->admission.sample || self->rest_may_start;
    return allowed && place->state == SEAT_VACANT && !self->closing && !place->awaits_leftovers;
}

/* The learner */

static void begin_closing(supervisor *self, double grace)
{
    self->closing = true;
    self->busy_grace = grace != 0 ? grace : default_busy_grace;
    self->close_grace = grace != 0 ? grace : default_close_grace;
    for (uint32_t i = 0; grace >= 0 && i < self->settings.num_workers; i++) {
        keeper_drop(self, &self->seats[i]);
        self->seats[i].stuck_before_closing += self->seats[i].stuck;
        self->seats[i].stuck = self->seats[i].silent = 0;
        atomic_store(&channel_of(self, &self->seats[i])->closing, FLAG_IS_SET);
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
        seat *place = &self->seats[news.worker % self->settings.num_workers];
        bool is_current = seat_has_process(place) && place->death.generation == news.generation;
        if (news.kind == NOTICE_STARTED) {
            self->replacing = true;
        } else if (news.kind == NOTICE_SHUTDOWN) {
            self->is_overdue = news.is_overdue;
            begin_closing(self, news.seconds);
        } else if (news.kind == NOTICE_HEALTHY && is_current) {
            place->deaths_in_a_row = 0;
        } else if (news.kind == NOTICE_KILL && is_current) {
            condemn(self, place, (death_cause)news.cause, news.seconds);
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
    return self->hooks->may_start_rest ? hurried_tick : hurried_tick / 5;
}

/* Returns the seconds until there is more to do, and in `vacancy` a seat to fill now, or -1. */
static double survey(supervisor *self, double elapsed, int64_t *vacancy)
{
    oom_watch(self);
    double pause = self->rest_may_start ? watch_period(self) : admission_tick(self);
    pause = sooner(pause, sooner(footprints_enforce_limit(self), headroom_watch(self)));
    pause = sooner(pause, keeper_watch(self));
    double now = clock_now();
    *vacancy = -1;
    for (uint32_t i = self->settings.num_workers; i-- > 0;) {
        seat *place = &self->seats[i];
        watch_seat(self, place, elapsed);
        if (place->state == SEAT_CONDEMNED ||
            (seat_has_process(place) && place->stall.awaits_stack)) {
            pause = sooner(pause, 4 * hurried_tick);
        } else if (may_fill(self, i)) {
            pause = sooner(pause, place->due - now);
            *vacancy = place->due <= now ? i : *vacancy;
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
            leftovers_tend(self, sooner(clock_now() - last, 2 * watch_period(self)))) {
            return false;
        }
        if (!self->rest_may_start && !self->closing) {
            self->rest_may_start = admission_opens(self);
        }
        double now = clock_now();
        int64_t vacancy;
        double pause = survey(self, sooner(now - last, 2 * watch_period(self)), &vacancy);
        last = now;
        if (vacancy >= 0 && spawn(self, (uint32_t)vacancy, out)) {
            return true;
        }
        if (self->closing) {
            /* Shows the learner that the wait is for the envs, not for a stuck supervisor. */
            atomic_fetch_add(&header_of(self)->notices, 1);
        }
        strays_take_census(self);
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
    prctl(PR_SET_CHILD_SUBREAPER, 1);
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
    take_over_process(self);
    if (!config_receive(&self->mailbox, learner, &self->launch, &self->settings,
                        &self->settings_storage)) {
        return false;
    }
    title_set("vecenv-super", "of pid %d", (int)self->launch.learner);
    memory_scope_find(&self->scope, "");
    uint32_t count = self->settings.num_workers;
    self->seats = calloc(count, sizeof *self->seats);
    self->stacks = segment_create(SEGMENT_LABEL "-stacks");
    return self->seats && self->stacks >= 0 && self->child_events >= 0 &&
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
        /* A worker could leak into the learner's free pages, and its anonymous memory not grow. */
        vecenv_trim_heap();
        const char *env = self.settings.env ? self.settings.env : "";
        if ((!hooks->prepare || hooks->prepare(hooks->self, env, self.settings.options)) &&
            run(&self, out)) {
            return true;
        }
    }
    strays_end_all(&self);
    release(&self);
    return false;
}
