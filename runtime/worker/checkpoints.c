/* When a worker takes checkpoints, and when it retires: saves its envs and asks to be replaced,
 * because it is near its memory ceiling. */
#include "ipc/clock.h"
#include "runtime/os/memory.h"
#include "runtime/os/proc.h"
#include "runtime/worker/worker.h"

/* A checkpoint holds up the whole batch, so this share of the time is for all envs together. */
static const double checkpoint_share = 0.01;
/* With a standby, checkpoints are needed only after a leak, or to move to another server. */
static const double checkpoint_share_with_standby = 0.002;
/* An env that went back to before an episode in which it wrote might write over that file. */
static const double checkpoint_share_after_writes = 0.05;
/* Unused time for checkpoints is saved up for this many seconds, so a short run is saved at every
 * reset. */
static const double longest_credit = 3;
static const double shortest_block_interval = 0.001;
static const double block_look_period = 0.001;
/* With no ceiling, memory is read only this often, to take a checkpoint after a leak. */
static const double poll_period = 0.1;
/* The growth in bytes that pays for one byte of checkpoints. Their time would not do as a measure:
 * a slow one that holds none of a leak would never be taken. */
static const double growth_for_a_byte = 40;

enum { NOTABLE_GROWTH = 1 << 20 };

void vecenv_worker_forbid_replay(vecenv_worker *worker, uint32_t env)
{
    worker->units[unit_of(worker, env)].is_forbidden = true;
    atomic_store(&worker->port.channel->forbids_replay, 1);
}

void vecenv_worker_allow_replay(vecenv_worker *worker, uint32_t env)
{
    worker->units[unit_of(worker, env)].is_allowed = true;
}

void vecenv_worker_mark_known(vecenv_worker *worker, uint32_t env)
{
    worker->units[unit_of(worker, env)].is_known = true;
}

void vecenv_worker_mark_builtin(vecenv_worker *worker, uint32_t env)
{
    worker->units[unit_of(worker, env)].is_builtin = true;
}

static double share_of_time(const vecenv_worker *worker)
{
    return worker->standby.is_current ? checkpoint_share_with_standby : checkpoint_share;
}

void vecenv_worker_save_every_reset(vecenv_worker *worker, uint32_t env)
{
    worker->units[unit_of(worker, env)].saves_every_reset = true;
}

vecenv_saved checkpoints_write_env(vecenv_worker *worker, uint32_t env, vecenv_saving when,
                                   vecenv_buffer *out)
{
    write_seed(out, worker->pending_seeds[env]);
    size_t mark = out->size;
    vecenv_saved saved = worker->driver->save(worker->driver->self, env, when, out);
    out->size = saved == VECENV_SAVED_NOTHING ? mark : out->size;
    return saved;
}

/* If an env cannot be saved there is no checkpoint, unless its state `may_be_blank`. */
static bool write_checkpoint(vecenv_worker *worker, uint32_t index, enum step_record_kind kind,
                             bool may_be_blank)
{
    worker_unit *unit = &worker->units[index];
    vecenv_buffer *out = &worker->step_records;
    uint32_t end = unit_end(worker, index);
    size_t mark = record_begin(out, index, kind);
    bool is_complete = true;
    write_header(out, VECENV_LIST, 1 + 2 * (size_t)(end - index));
    generators_write(&worker->generators, out);
    for (uint32_t env = index; env < end; env++) {
        vecenv_saved saved = checkpoints_write_env(worker, env, VECENV_SAVE_BEFORE_RESET, out);
        is_complete &= saved == VECENV_SAVED_ALL;
        if (saved != VECENV_SAVED_NOTHING) {
            continue;
        }
        if (!may_be_blank) {
            out->size = mark;
            unit->is_known = false;
            return false;
        }
        write_none(out);
    }
    record_end(out, mark);
    if (is_complete) {
        record_append(out, index, RECORD_COMPLETE, (vecenv_bytes){0});
    }
    unit->is_known &= is_complete;
    unit->needs_checkpoint = false;
    unit->anonymous = worker->memory.anonymous;
    return true;
}

static bool save(vecenv_worker *worker, uint32_t unit, enum step_record_kind kind,
                 bool may_be_blank)
{
    _Atomic uint32_t *saving = &worker->port.channel->status.saving;
    int32_t env = worker->driver->is_block ? NO_ENV : (int32_t)unit;
    atomic_store(saving, 1);
    port_enter(&worker->port, VECENV_PHASE_RESET, env);
    size_t before = worker->step_records.size;
    bool is_saved = write_checkpoint(worker, unit, kind, may_be_blank);
    worker->units[unit].saved_size = worker->step_records.size - before;
    port_enter(&worker->port, VECENV_PHASE_RESET, env);
    atomic_store(saving, 0);
    return is_saved;
}

static void poll_memory(memory_history *history, double now)
{
    if (now >= history->next_poll) {
        history->next_poll = now + poll_period;
        history->anonymous = memory_anonymous(getpid());
    }
}

void checkpoints_begin(vecenv_worker *worker)
{
    poll_memory(&worker->memory, clock_now());
    worker->follows_draws = envs_share_generators(worker);
    for (uint32_t unit = 0; unit < worker->unit_count; unit++) {
        if (worker->units[unit].is_forbidden) {
            record_append(&worker->step_records, unit, RECORD_FORBIDDEN, (vecenv_bytes){0});
        }
    }
    if (worker->units[0].needs_checkpoint) {
        checkpoints_after_command(worker, true);
    }
}

/* For a plug-in that cannot save, a seeded reset of every env serves as a checkpoint. */
static bool reseeds_whole_block(const vecenv_worker *worker, const command *cmd)
{
    bool has_seeds = cmd->kind == COMMAND_RESET && cmd->head.has_arguments;
    for (uint32_t env = 0; env < worker->env_count; env++) {
        if (!worker->active[env] || (worker->pending_seeds[env] == VECENV_NO_SEED &&
                                     (!has_seeds || is_none(worker->arguments[env])))) {
            return false;
        }
    }
    return true;
}

/* A replay would repeat the leak along with the episodes. But what grows may be in the checkpoint,
 * as a list of transitions is, and then each is dearer than the last. */
static bool has_grown_since_checkpoint(const vecenv_worker *worker, const worker_unit *unit)
{
    double least =
        later(NOTABLE_GROWTH, (double)unit->saved_size * worker->unit_count * growth_for_a_byte);
    return (double)worker->memory.anonymous > (double)unit->anonymous + least;
}

static double next_due(double due, double now, double rest)
{
    return later(sooner(due, now), now - longest_credit) + rest;
}

static void save_if_due(vecenv_worker *worker, uint32_t env, bool is_wanted)
{
    worker_unit *unit = &worker->units[env];
    is_wanted |= unit->needs_checkpoint || unit->saves_every_reset ||
                 has_grown_since_checkpoint(worker, unit);
    /* The known envs write nothing, and some are too quick to ask the kernel at each reset. */
    uint64_t written = unit->is_allowed ? 0 : own_bytes_written();
    bool has_written = written != unit->written;
    if (is_wanted || worker->began >= unit->due ||
        (has_written && worker->began >= unit->due_after_write)) {
        double began = clock_now();
        save(worker, env, RECORD_SAVED_AT_RESET, false);
        worker->unsaved_work = 0;
        unit->written = written;
        double cost = (clock_now() - began) * worker->pool_envs;
        unit->due = next_due(unit->due, began, cost / share_of_time(worker));
        unit->due_after_write =
            next_due(unit->due_after_write, began, cost / checkpoint_share_after_writes);
    }
}

void checkpoints_before_resets(vecenv_worker *worker, const command *cmd)
{
    if (!worker->keeps_journal) {
        return;
    }
    if (worker->driver->is_block) {
        if (reseeds_whole_block(worker, cmd)) {
            save(worker, 0, RECORD_SAVED_AT_RESET, true);
        }
        return;
    }
    for (uint32_t env = 0; env < worker->env_count; env++) {
        if (worker->active[env]) {
            save_if_due(worker, env, cmd->head.wants_checkpoints);
        }
    }
}

void checkpoints_after_command(vecenv_worker *worker, bool is_wanted)
{
    worker_unit *block = &worker->units[0];
    if (worker->driver->is_block &&
        (is_wanted || block->needs_checkpoint || has_grown_since_checkpoint(worker, block) ||
         worker->unsaved_work >= later(block->due, shortest_block_interval))) {
        double began = clock_now();
        save(worker, 0, RECORD_SAVED_AT_END, false);
        /* Sending it costs about as much again. A block's `due` counts seconds of its own work. */
        block->due = 2 * (clock_now() - began) / share_of_time(worker);
        worker->unsaved_work = 0;
    }
}

/* True if the worker may well reach its ceiling before its next chance to retire. */
static bool is_near_ceiling(vecenv_worker *worker)
{
    memory_history *history = &worker->memory;
    uint64_t ceiling = atomic_load_explicit(&worker->port.channel->ceiling, memory_order_relaxed);
    if (ceiling == 0) {
        history->last_look = 0;
        poll_memory(history, worker->began);
        return false;
    }
    if (worker->began < history->next_look) {
        return false;
    }
    history->next_look = worker->driver->is_block ? worker->began + block_look_period : 0;
    uint64_t before = history->last_look;
    history->last_look = history->anonymous = memory_anonymous(getpid());
    uint64_t growth = before > 0 && history->anonymous > before ? history->anonymous - before : 0;
    /* One jump in memory is something being loaded. Only one that repeats predicts the next. */
    uint64_t repeated = growth < history->peak_growth ? growth : history->peak_growth;
    history->repeated_growth = repeated > history->repeated_growth
                                   ? repeated
                                   : history->repeated_growth - history->repeated_growth / 8;
    history->peak_growth =
        growth > history->peak_growth ? growth : history->peak_growth - history->peak_growth / 8;
    return worker->steps > 0 &&
           history->anonymous + history->repeated_growth + history->repeated_growth / 2 >= ceiling;
}

bool checkpoints_retire(vecenv_worker *worker, bool has_resets)
{
    bool is_block = worker->driver->is_block;
    bool has_chance = is_block ? !worker->units[0].is_forbidden : has_resets;
    if (!worker->keeps_journal || worker->has_error || !has_chance || !is_near_ceiling(worker)) {
        return false;
    }
    size_t mark = worker->step_records.size;
    for (uint32_t unit = 0; unit < worker->unit_count; unit++) {
        if ((is_block || worker->active[unit]) && !save(worker, unit, RECORD_SAVED_AT_END, false)) {
            worker->step_records.size = mark;
            return false;
        }
    }
    return true;
}
