/* Brings a replacement to its predecessor's state: replays the log under the guard, and then deals
 * with the envs that did not come back exactly. */
#include <stdlib.h>
#include <sys/stat.h>

#include "ipc/clock.h"
#include "runtime/worker/replay.h"

static bool all_matched(const replay *self)
{
    bool all = true;
    for (uint32_t i = 0; i < self->worker->unit_count; i++) {
        all &= self->units[i].is_wanted;
    }
    return all;
}

/* Starts guarding the replay. If that fails, only the units that allow an unguarded replay are
 * run. */
static void enter_guard(replay *self)
{
    vecenv_worker *worker = self->worker;
    guard *own = &worker->guard;
    if (own->page && own->page->mode == GUARD_REPLAYING) {
        return;
    }
    worker_begin_guard(worker, false);
    if (own->page && guard_enter_replay(own, &worker->inherited, self->since)) {
        bool all_allowed = true;
        for (uint32_t i = 0; i < worker->unit_count; i++) {
            all_allowed &= worker->units[i].is_allowed || !self->units[i].is_wanted;
        }
        own->page->may_talk = all_allowed;
        return;
    }
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        if (self->units[i].is_wanted && !worker->units[i].is_allowed &&
            self->units[i].start < self->plan.end) {
            replay_fail_unit(self, i, LOSS_UNGUARDED, strerror(own->error));
        }
    }
    replay_restore_unwanted(self);
}

/* Flushes buffered output while the guard still discards writes, so that it is not written twice.
 * Buffers are kept only if the replay began with the predecessor's own and matched throughout: then
 * they hold just what the predecessor had not written. */
static void discard_buffers(const replay *self)
{
    const vecenv_worker *worker = self->worker;
    bool knows_buffers = self->plan.source <= SOURCE_REPEAT && all_matched(self);
    if (!knows_buffers && worker->guard.page && worker->guard.page->mode == GUARD_REPLAYING) {
        worker_flush_files(worker);
    }
}

static void leave_guard(replay *self)
{
    vecenv_worker *worker = self->worker;
    name_list changed = guard_end(&worker->guard);
    step_records_add_names(worker, RECORD_MISSING, &changed);
    name_list kept = worker->port.channel->kept;
    step_records_add_names(worker, RECORD_KEPT, &kept);
    worker->port.channel->kept.size = 0;
    worker->guard.error = 0;
}

static void finish_units(replay *self)
{
    vecenv_worker *worker = self->worker;
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        logged_unit *unit = &self->units[i];
        if (!unit->is_restored) {
            replay_restore_unit(self, i);
        }
        for (uint32_t env = i; !unit->is_running && env < unit_end(worker, i); env++) {
            replay_sticky_calls(self, env, unit->next, UINT64_MAX);
        }
        if (unit->is_wanted) {
            replay_report_verdict(self, i, "");
        }
        /* Put a doubtful unit on trial. If its replay matched and nothing is known to be missing,
         * an error is more likely the caller's, such as a bad action. */
        if (unit->is_doubtful && (unit->lacks_state || !unit->is_wanted)) {
            worker->units[i].resets_on_trial = TRIAL_RESETS;
        }
    }
    if (worker->env_count > 1) {
        generators_load_known(&worker->generators);
    }
}

/* Reseeds the envs that were not restored exactly, so that they do not repeat old episodes. True if
 * there are any. */
static bool reseed_inexact_envs(replay *self)
{
    vecenv_worker *worker = self->worker;
    const vecenv_driver *driver = worker->driver;
    bool any = false;
    bool any_lost = false;
    for (uint32_t i = 0; i < worker->env_count && !self->failed; i++) {
        const logged_env *env = &self->envs[i];
        uint32_t unit = unit_of(worker, i);
        bool is_lost = env->is_lost || !self->units[unit].is_wanted;
        if (env->fresh_seed != VECENV_NO_SEED && (is_lost || self->plan.source == SOURCE_PARTIAL)) {
            worker->pending_seeds[i] = is_lost ? env->fresh_seed : worker->pending_seeds[i];
            any = worker->units[unit].needs_checkpoint = true;
            any_lost |= is_lost;
            if (driver->reseed) {
                driver->reseed(driver->self, i, env->fresh_seed, is_lost);
            }
        }
    }
    if (any_lost && driver->reseed_shared) {
        driver->reseed_shared(driver->self, worker->port.spec.restarts);
    }
    return any;
}

/* An env that resumed from its own save file is not where the first command found it. */
static void check_factory_input(replay *self)
{
    const guard_page *page = self->worker->guard.page;
    const char *changed = page && page->repeats_all ? names_next(&page->changed, NULL) : NULL;
    for (uint32_t i = 0; changed && i < self->worker->unit_count; i++) {
        if (self->units[i].is_wanted) {
            replay_fail_unit(self, i, LOSS_STALE_INPUT, changed);
        }
    }
}

static void catch_up(replay *self, vecenv_bytes replay_log)
{
    vecenv_worker *worker = self->worker;
    bool has_history = replay_read_log(self, &replay_log);
    replay_give_first_seeds(self);
    if (has_history) {
        double began = clock_now();
        replay_announce(worker, true);
        check_factory_input(self);
        replay_restore_unwanted(self);
        if (replay_log.size > 0) {
            /* What the factories wrote, such as a log's header, is not the replay's to discard. */
            if (self->plan.source > SOURCE_REPEAT) {
                worker_flush_files(worker);
            }
            worker->standby.is_catching_up = true;
            enter_guard(self);
            replay_commands(self, replay_log);
            require(!port_is_closing(&worker->port), EXIT_SUCCESS);
        }
        worker->unsaved_work = clock_now() - began;
    }
    if (self->plan.source == SOURCE_STANDBY && !all_matched(self)) {
        standby_check_stale(worker);
        enter_guard(self);
    }
    discard_buffers(self);
    leave_guard(self);
    standby_catch_up(worker, self->plan.end, all_matched(self));
    finish_units(self);
    if (reseed_inexact_envs(self)) {
        standby_drop(worker);
    }
    replay_announce(worker, false);
}

/* On another server the factories run before the log arrives, so the guard has not known from when
 * a change counts, and has noted each file that they read. */
static void forget_unchanged_files(guard_page *page)
{
    name_list changed = {0};
    for (const char *path = NULL; (path = names_next(&page->changed, path));) {
        struct stat file;
        if (stat(path, &file) != 0 || guard_counts_as_changed(page, &file)) {
            names_add(&changed, path);
        }
    }
    page->changed = changed;
}

void replay_from_log(vecenv_worker *worker, vecenv_bytes description, vecenv_bytes replay_log)
{
    replay self = replay_new(worker, &replay_log, load_envs_again);
    require((self.plan.source == SOURCE_STANDBY) == worker->standby.is_catching_up, EXIT_CORRUPT);
    if (!worker->is_built) {
        worker_begin_guard(worker, false);
    }
    if (worker->guard.page) {
        worker->guard.page->since = self.since;
        worker->guard.page->repeats_all = self.plan.source == SOURCE_REPEAT;
        forget_unchanged_files(worker->guard.page);
    }
    worker_build(worker, (uint32_t)self.plan.entropy, description);
    if (!worker->has_error) {
        catch_up(&self, replay_log);
    }
    replay_free(&self);
}
