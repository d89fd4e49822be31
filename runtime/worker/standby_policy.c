/* When a worker takes a new standby. */
#include <errno.h>

#include "ipc/clock.h"
#include "runtime/os/memory.h"
#include "runtime/os/proc.h"
#include "runtime/worker/worker.h"

/* Shares of a core's time that forks may take: for renewals, which keep replays short, and for each
 * kind of event that should not be replayed. Writes are one kind and each method is another, so
 * that a frequent one leaves time for a rare one. */
static const double renewal_share = 0.035;
static const double event_share = 0.01;
/* Seconds of work within which a restart from a checkpoint counts as quick. */
static const double longest_quick_restart = 0.25;
/* A fork costs this many times its own duration: the worker then copies each page that it writes,
 * and the old standby is torn down. */
static const double cost_of_fork = 3;
/* Seconds of the envs' work: at least so many between renewals, and between tries after a
 * refusal. */
static const double least_work = 0.002;
static const double retry_work = 0.05;
/* In seconds. Asking the kernel whether a command wrote anything would slow down a quicker one. */
static const double least_worth_asking = 0.0005;

/* How many events in a row may take a standby before their share of the time is used up. */
enum { EVENT_BURST = 8, WRITING_CALL_BURST = 32 };
enum { NOTABLE_GROWTH = 32 << 20 };

static bool keeps_standbys(const vecenv_worker *worker)
{
    return worker->keeps_journal && worker->port.spec.has_standbys;
}

static bool is_grown(const standby *self, uint64_t anonymous)
{
    return anonymous > self->first_anonymous + NOTABLE_GROWTH;
}

/* A standby costs time and memory, and gains nothing over a checkpoint that is known to be complete
 * and is quick to restore. Several Python envs are saved at different times, which makes their
 * replay long. */
static bool is_superfluous(vecenv_worker *worker)
{
    standby *self = &worker->standby;
    if (self->build_seconds == 0) {
        self->build_seconds = process_cpu_seconds(getpid());
    }
    return worker->unit_count == 1 && worker->units[0].is_known && !self->is_needed &&
           self->build_seconds + worker->unsaved_work < longest_quick_restart;
}

static void report_standby(vecenv_worker *worker, uint64_t position, const text *obstacle)
{
    standby *self = &worker->standby;
    uint64_t anonymous = memory_anonymous(getpid());
    self->first_anonymous = self->first_anonymous ? self->first_anonymous : anonymous;
    self->has_grown = is_grown(self, anonymous);
    standby_report report = {position, self->has_grown};
    size_t mark = record_begin(&worker->step_records, 0, RECORD_STANDBY);
    buffer_append(&worker->step_records, &report, sizeof report);
    buffer_append(&worker->step_records, obstacle->data, obstacle->size);
    record_end(&worker->step_records, mark);
}

static void schedule_next(vecenv_worker *worker, double began)
{
    standby *self = &worker->standby;
    double now = clock_now();
    double duration = usual_duration(&self->last_duration, now - began);
    self->cost = (duration > 0 ? duration : now - began) * cost_of_fork;
    self->due = later(self->cost / renewal_share, self->is_current ? least_work : retry_work);
    self->position = worker->position;
    self->work = 0;
    self->is_due = false;
}

/* Files get their times from a clock that lags. Once it has caught up, a replay can tell what was
 * written after the fork from what was written before. */
static void await_file_clock(struct timespec moment)
{
    for (struct timespec now; clock_gettime(CLOCK_REALTIME_COARSE, &now) == 0 &&
                              now.tv_sec == moment.tv_sec && now.tv_nsec < moment.tv_nsec;) {
        clock_sleep(least_worth_asking);
    }
}

static fork_outcome take_standby(vecenv_worker *worker)
{
    standby *self = &worker->standby;
    double began = clock_now();
    size_t mark = worker->step_records.size;
    text obstacle = {0};
    fork_outcome outcome = FORK_FAILED;
    uint64_t written = self->written = own_bytes_written();
    self->is_needed = !is_superfluous(worker);
    if (!self->is_needed) {
        say(&obstacle, "its checkpoints were expected to be enough");
    } else if (atomic_load(&worker->port.channel->lacks_standby_room)) {
        say(&obstacle, "memory was too short for one");
    } else if (standby_is_safe(worker, &obstacle)) {
        /* Before the fork, since the standby may have to send this record itself. */
        report_standby(worker, worker->position, &obstacle);
        clock_gettime(CLOCK_REALTIME, &self->taken_at);
        outcome = standby_fork(worker);
        say(&obstacle, "the fork failed (%s)", strerror(errno));
    }
    self->is_current = outcome != FORK_FAILED;
    if (outcome == FORK_FAILED) {
        worker->step_records.size = mark;
        self->writes_files = false;
        report_standby(worker, NO_STANDBY, &obstacle);
    }
    if (outcome == FORK_WOKEN) {
        self->is_catching_up = true;
        self->written = self->written_at_fork = 0;
        standby_rewind_files(worker);
        worker->driver->resume(worker->driver->self, worker->port.spec.restarts);
        return outcome;
    }
    if (outcome == FORK_DONE && written != self->written_at_fork) {
        self->written_at_fork = written;
        await_file_clock(self->taken_at);
    }
    standby_record_offsets(worker);
    schedule_next(worker, began);
    return outcome;
}

static bool can_afford_event(const vecenv_worker *worker, fork_budget *budget, unsigned burst)
{
    double now = clock_now();
    double cores = later(worker->port.header->cores, 1);
    double workers_a_core = later(worker->port.spec.num_workers / cores, 1);
    double price = worker->standby.cost * workers_a_core / event_share;
    budget->spent = price > 0 ? later(budget->spent - (now - budget->counted_at) / price, 0) : 0;
    budget->counted_at = now;
    if (budget->spent > burst) {
        return false;
    }
    budget->spent++;
    return true;
}

void standby_before_command(vecenv_worker *worker, const journal_entry *entry)
{
    standby *self = &worker->standby;
    vecenv_bytes operands = entry->operands;
    self->is_call = keeps_standbys(worker) && entry->kind == COMMAND_CALL;
    const char *name = self->is_call ? read_name(&operands) : "";
    self->is_render = strcmp(name, RENDER_METHOD) == 0;
    self->call_budget = self->is_call ? digest_bytes(0, name, strlen(name)) % CALL_BUDGETS : 0;
    self->written = self->is_call ? own_bytes_written() : self->written;
    /* Even a known env's checkpoint may lack what set_attr sets. And a Python env is saved only at
     * a reset, which may come too late for a journal that is filling up. */
    if (!self->is_needed && (entry->kind == COMMAND_SET_ATTR ||
                             (entry->head.wants_checkpoints && !worker->driver->is_block))) {
        self->is_needed = self->is_due = true;
    }
    /* The learner hears of a new standby one reply late. */
    self->is_due |=
        entry->head.wants_standby && self->is_current && self->position < worker->position;
    worker->ran_method = worker->has_written = false;
}

void standby_after_command(vecenv_worker *worker, double seconds)
{
    standby *self = &worker->standby;
    self->work += seconds;
    if (keeps_standbys(worker) && (worker->ran_method || seconds >= least_worth_asking)) {
        uint64_t before = self->written;
        self->written = own_bytes_written();
        worker->has_written = self->written != before;
    }
}

/* Tells the learner not to replay a call that wrote, unless that may have been to the env's
 * child. */
static void exclude_call_from_replay(vecenv_worker *worker)
{
    if (worker->has_written && !worker->standby.has_children) {
        record_append(&worker->step_records, 0, RECORD_WROTE, (vecenv_bytes){0});
    }
}

/* The digest of a command without its head, which differs between a first try and a retry. */
static uint32_t digest_of(vecenv_bytes body)
{
    bytes_take(&body, sizeof(command_head));
    return digest_bytes(0, body.data, body.size);
}

/* After a method call, the standby is taken before the reply is sent. So once the learner knows
 * that the call is done, no death can make it run again. */
bool standby_before_reply(vecenv_worker *worker, vecenv_bytes body)
{
    standby *self = &worker->standby;
    if (!self->is_call || !worker->ran_method || self->is_render) {
        return false;
    }
    worker->ran_method = false;
    self->is_needed = true;
    fork_outcome outcome = FORK_FAILED;
    if (can_afford_event(worker, &self->call_forks[self->call_budget],
                         worker->has_written ? WRITING_CALL_BURST : EVENT_BURST)) {
        outcome = take_standby(worker);
    }
    if (outcome == FORK_WOKEN) {
        buffer_clear(&self->unsent_reply);
        buffer_append(&self->unsent_reply, worker->reply.data, worker->reply.size);
        buffer_append(&self->unsent_reply, worker->step_records.data, worker->step_records.size);
        require(!self->unsent_reply.failed, EXIT_NO_RESOURCES);
        self->unsent_digest = digest_of(body);
        worker_clear_reply(worker);
        worker->step_records.size = 0;
    } else if (!self->is_current) {
        exclude_call_from_replay(worker);
    }
    worker->has_written = false;
    return outcome == FORK_WOKEN;
}

bool standby_take_reply(vecenv_worker *worker, vecenv_bytes body)
{
    standby *self = &worker->standby;
    if (self->unsent_reply.size == 0) {
        return false;
    }
    bool is_same = self->unsent_digest == digest_of(body);
    if (is_same) {
        buffer_append(&worker->reply, self->unsent_reply.data, self->unsent_reply.size);
        worker->position++;
    } else {
        /* The learner has discarded the call, so its journal will never hold it. */
        standby_drop(worker);
    }
    vecenv_buffer_free(&self->unsent_reply);
    return is_same;
}

/* In lock-step one worker's fork holds up all, so all fork at the same round-numbered positions. */
static bool is_round_position(const vecenv_worker *worker)
{
    uint64_t commands = worker->position - worker->standby.position;
    uint64_t stride = 1;
    while (stride * 4 <= commands) {
        stride *= 2;
    }
    return worker->position % stride == 0;
}

bool standby_after_reply(vecenv_worker *worker)
{
    standby *self = &worker->standby;
    if (!keeps_standbys(worker) || self->unsent_reply.size > 0) {
        return false;
    }
    /* The learner must hear of a leak before the worker dies of it, or the replacement would replay
     * it. */
    bool has_new_leak = !self->has_grown && is_grown(self, worker->memory.anonymous);
    bool is_no_longer_known = !self->is_needed && !worker->units[0].is_known;
    bool is_due = is_no_longer_known || self->is_due || self->due == 0 ||
                  (self->work >= self->due && is_round_position(worker)) ||
                  ((worker->has_written || has_new_leak) &&
                   can_afford_event(worker, &self->write_forks, EVENT_BURST));
    worker->has_written = false;
    if (!is_due || take_standby(worker) != FORK_WOKEN) {
        return false;
    }
    worker->step_records.size = 0;
    return true;
}

void standby_catch_up(vecenv_worker *worker, uint64_t end, bool has_matched)
{
    standby *self = &worker->standby;
    if (worker->position <= end) {
        vecenv_buffer_free(&self->unsent_reply);
    }
    if (self->is_catching_up) {
        standby_settle_files(worker, end, has_matched);
    }
    self->is_catching_up = false;
    self->work += worker->unsaved_work;
    self->position = worker->position < end ? worker->position : end;
    self->written = own_bytes_written();
    worker->has_written = worker->ran_method = false;
    worker->position = end;
}

void standby_drop(vecenv_worker *worker)
{
    if (keeps_standbys(worker)) {
        require(standby_tell_supervisor(0), EXIT_NO_RESOURCES);
        vecenv_buffer_free(&worker->standby.unsent_reply);
        worker->standby.is_due = true;
    }
}
