#include "runtime/learner/recovery/journal.h"

#include <stdio.h>
#include <stdlib.h>

#include "runtime/learner/recovery/journal_private.h"
#include "runtime/os/resources.h"

static const double longest_command = 1e6;
static const double filling_share = 0.25;
/* Beside a standby, the commands since the factories are worth only this share of the limits. */
static const double whole_share_with_standby = 1.0 / 32;
/* Checkpoints and sticky calls are the only copy of their envs' state, so they are never dropped.
 * They take at most this share of `replay_bytes` away from the commands. */
static const double most_for_state = 0.5;
/* Commands that are no longer needed are dropped once they fill this share of it. */
static const double stale_share = 0.125;
/* Neither of those leaves a worker's commands fewer bytes than this. */
static const double least_room = 1 << 20;

enum { MAX_METHODS = 32 };

journal *journal_new(pool_context *context, worker_span span, uint64_t entropy)
{
    journal *self = calloc(1, sizeof *self);
    if (!self) {
        return NULL;
    }
    bool is_on = context->config.replay;
    *self = (journal){.context = context,
                      .span = span,
                      .pool_entropy = entropy,
                      .envs = calloc(span.env_count, sizeof *self->envs),
                      .units = calloc(units_in(context, span), sizeof *self->units),
                      .unit_count = units_in(context, span),
                      .is_whole = is_on,
                      .has_checkpoints = is_on};
    if (!self->envs || !self->units) {
        journal_free(self);
        return NULL;
    }
    for (uint32_t i = 0; i < self->unit_count; i++) {
        self->units[i].loss = is_on ? LOSS_NONE : LOSS_UNWANTED;
    }
    for (uint32_t i = 0; i < span.env_count; i++) {
        sticky_init(&self->envs[i], entropy);
    }
    return self;
}

void journal_free(journal *self)
{
    if (!self) {
        return;
    }
    for (uint32_t i = 0; self->units && i < self->unit_count; i++) {
        vecenv_buffer_free(&self->units[i].checkpoint);
    }
    for (uint32_t i = 0; self->envs && i < self->span.env_count; i++) {
        sticky_free(&self->envs[i]);
    }
    free(self->units);
    free(self->envs);
    vecenv_buffer_free(&self->entries);
    vecenv_buffer_free(&self->calls);
    free(self);
}

void journal_add_seed(journal *self, uint32_t env, vecenv_bytes seed)
{
    sticky_set_seed(&self->envs[env - self->span.first_env], seed);
}

/* Limits */

static double own_bytes(const journal *self)
{
    return (double)self->context->config.replay_bytes / self->context->config.num_workers;
}

/* For those that are still needed. */
static double room_for_commands(const journal *self)
{
    double own = own_bytes(self);
    double left = own - stale_share * own - sooner((double)self->state_size, most_for_state * own);
    return later(left, sooner(own, least_room));
}

/* Which limit the commands since `start` have passed, with each scaled by `share`. */
static loss limit_passed(const journal *self, journal_mark start, double share)
{
    if (self->entries.failed ||
        (double)(self->end.bytes - start.bytes) > share * room_for_commands(self)) {
        return LOSS_BYTES;
    }
    bool is_long = self->end.seconds - start.seconds > share * self->context->config.replay_seconds;
    return is_long ? LOSS_SECONDS : LOSS_NONE;
}

void journal_ask(const journal *self, command_head *head)
{
    head->wants_standby = self->has_standby && limit_passed(self, self->standby, filling_share);
    head->wants_checkpoints =
        self->context->config.replay &&
        (!self->has_checkpoints || limit_passed(self, self->oldest_checkpoint, filling_share));
}

static bool is_needed(const journal *self)
{
    return self->is_whole || self->has_standby || self->has_checkpoints;
}

void journal_trim(journal *self)
{
    self->oldest_checkpoint = self->end;
    self->has_checkpoints = false;
    bool all_complete = true;
    for (const journal_unit *unit = self->units; unit < self->units + self->unit_count; unit++) {
        all_complete &= unit->is_complete && unit->loss == LOSS_NONE;
        if (unit->loss == LOSS_NONE) {
            self->has_checkpoints = true;
            self->oldest_checkpoint = older(self->oldest_checkpoint, unit->start);
        }
    }
    self->is_whole &= !all_complete;
    if (!self->is_whole) {
        self->oldest =
            older(self->oldest_checkpoint, self->has_standby ? self->standby : self->end);
    }
    size_t live = entries_from(self, self->oldest).size;
    size_t stale = self->entries.size - live;
    double most_stale = stale_share * own_bytes(self);
    if (!is_needed(self)) {
        vecenv_buffer_free(&self->entries);
    } else if (stale >= live || (double)stale >= most_stale) {
        buffer_drop_front(&self->entries, stale);
        buffer_shrink(&self->entries, (size_t)(room_for_commands(self) + most_stale));
    }
}

static void enforce_limits(journal *self)
{
    double share = self->is_whole && self->has_standby ? whole_share_with_standby : 1;
    if (!limit_passed(self, self->oldest, share)) {
        return;
    }
    self->is_whole = false;
    self->has_standby &= !limit_passed(self, self->standby, 1);
    for (journal_unit *unit = self->units; unit < self->units + self->unit_count; unit++) {
        unit->loss = unit->loss ? unit->loss : limit_passed(self, unit->start, 1);
    }
    journal_trim(self);
}

/* Step records */

static bool take_standby_report(journal *self, vecenv_bytes item)
{
    standby_report report;
    memcpy(&report, bytes_take(&item, sizeof report), sizeof report);
    self->has_grown = report.has_grown;
    snprintf(self->obstacle, sizeof self->obstacle, "%.*s",
             (int)(item.size < sizeof self->obstacle ? item.size : sizeof self->obstacle),
             (const char *)item.data);
    if (report.position == self->end.number) {
        self->has_standby = true;
        self->standby = self->end;
    }
    return report.position == self->end.number;
}

void journal_set_checkpoint(journal *self, journal_unit *unit, vecenv_bytes checkpoint)
{
    self->state_size -= unit->checkpoint.size;
    buffer_clear(&unit->checkpoint);
    buffer_append(&unit->checkpoint, checkpoint.data, checkpoint.size);
    buffer_shrink(&unit->checkpoint, checkpoint.size + checkpoint.size / 8);
    self->state_size += unit->checkpoint.size;
}

/* Takes what holds from the end of the journal as it is now. */
static void take_starts(journal *self, vecenv_bytes step_records, enum step_record_kind saved,
                        bool is_at_reset)
{
    bool any = false;
    journal_unit *unit = NULL;
    for (record item; record_take(&step_records, &item);) {
        if (item.part == RECORD_COMPLETE && unit) {
            unit->is_complete = !unit->checkpoint.failed;
        }
        unit = item.part == saved ? &self->units[item.env] : NULL;
        if (unit) {
            journal_set_checkpoint(self, unit, item.value);
            unit->start = self->end;
            unit->starts_at_reset = is_at_reset;
            unit->is_complete = false;
            unit->loss = unit->checkpoint.failed ? LOSS_BYTES : LOSS_NONE;
        }
        any |= unit || (item.part == RECORD_STANDBY && take_standby_report(self, item.value));
    }
    if (any) {
        journal_trim(self);
    }
}

void journal_add_step_records(journal *self, vecenv_bytes step_records)
{
    self->end.at = clock_now();
    for (uint32_t i = 0; self->end.number == 0 && i < self->unit_count; i++) {
        self->oldest = self->units[i].start = self->end;
    }
    take_starts(self, step_records, RECORD_SAVED_AT_END, false);
    for (record item; record_take(&step_records, &item);) {
        if (item.part == RECORD_FORBIDDEN) {
            self->units[item.env].is_forbidden = true;
        }
    }
}

/* Commands */

static bool has_record(vecenv_bytes step_records, uint32_t kind)
{
    record item;
    while (record_take(&step_records, &item)) {
        if (item.part == kind) {
            return true;
        }
    }
    return false;
}

static called_method *method_named(journal *self, const char *name)
{
    FOR_EACH (called_method, method, &self->calls) {
        if (strncmp(method->name, name, sizeof method->name - 1) == 0) {
            return method;
        }
    }
    if (self->calls.size < MAX_METHODS * sizeof(called_method)) {
        called_method added = {.first = self->end.number};
        snprintf(added.name, sizeof added.name, "%s", name);
        buffer_append(&self->calls, &added, sizeof added);
    }
    return self->calls.failed ? NULL : (called_method *)(self->calls.data + self->calls.size) - 1;
}

static void add_call(journal *self, const journal_entry *entry, vecenv_bytes step_records)
{
    vecenv_bytes operands = entry->operands;
    const char *name = read_name(&operands);
    called_method *method =
        has_record(step_records, RECORD_METHOD) && strcmp(name, RENDER_METHOD) != 0
            ? method_named(self, name)
            : NULL;
    if (method && has_record(step_records, RECORD_WROTE)) {
        method->after_unkept = self->end.number + 1;
        memset((uint8_t *)entry->tasks.data, TASK_SKIP, entry->tasks.size);
    }
}

static void add_sticky_call(journal *self, uint32_t env, const sticky_call *call,
                            uint64_t checkpoint)
{
    self->state_size -= self->envs[env].size;
    if (!sticky_add(&self->envs[env], call, checkpoint)) {
        break_out_of_memory(self->context);
    }
    self->state_size += self->envs[env].size;
}

static void add_set_attr(journal *self, const journal_entry *entry, vecenv_bytes records)
{
    uint8_t *tasks = (uint8_t *)entry->tasks.data;
    for (record next; record_take(&records, &next);) {
        tasks[next.env] = next.part == VECENV_PART_ERROR ? TASK_SKIP : tasks[next.env];
    }
    vecenv_bytes in = entry->operands;
    sticky_call call = {.number = entry->number, .kind = entry->kind, .name = read_name(&in)};
    vecenv_take(&in, &call.value);
    for (uint32_t i = 0; i < self->span.env_count && vecenv_take(&in, &call.value); i++) {
        if (tasks[i] == TASK_RUN) {
            add_sticky_call(self, i, &call, unit_of(self, i)->start.number);
        }
    }
}

/* The sticky calls that came with each loaded env are now this pool's too. */
static void add_load(journal *self, uint64_t number, vecenv_bytes records)
{
    for (record next; record_take(&records, &next);) {
        vecenv_value calls;
        if (next.part != VECENV_PART_VALUE ||
            !find_typed(next.value, "sticky", VECENV_BINARY, &calls)) {
            continue;
        }
        vecenv_bytes in = {calls.data, calls.size};
        vecenv_read(&in, &calls);
        for (sticky_call call; sticky_call_take(&in, &call);) {
            call.number = number;
            add_sticky_call(self, next.env, &call, number);
        }
    }
}

/* Returns the seconds that the command took, or a negative number if no worker ran it. */
static double read_outcome(vecenv_bytes step_records, journal_entry *entry, bool *has_starts)
{
    double seconds = -1;
    for (record item; record_take(&step_records, &item);) {
        if (item.part == RECORD_OUTCOME) {
            memcpy(&seconds, item.value.data, sizeof seconds);
            seconds = seconds >= 0 && seconds < longest_command ? seconds : 0;
            entry->digests = item.value;
            bytes_take(&entry->digests, sizeof seconds);
        } else if (item.part == RECORD_DRAWS) {
            entry->draws = item.value;
        } else {
            *has_starts |= item.part != RECORD_RESETS;
        }
    }
    return seconds;
}

void journal_add(journal *self, enum message_kind kind, vecenv_bytes command,
                 const worker_reply *reply)
{
    vecenv_bytes step_records = reply->step_records;
    journal_entry entry;
    entry_of_command(kind, command, self->span.env_count, &entry);
    entry.number = self->end.number;
    bool has_starts = false;
    double seconds = read_outcome(step_records, &entry, &has_starts);
    if (seconds < 0) {
        return;
    }
    if (kind == COMMAND_CALL) {
        add_call(self, &entry, step_records);
    } else if (kind == COMMAND_SET_ATTR) {
        add_set_attr(self, &entry, reply->records);
    } else if (kind == COMMAND_LOAD) {
        add_load(self, entry.number, reply->records);
    }
    if (has_starts) {
        take_starts(self, step_records, RECORD_SAVED_AT_RESET, kind != COMMAND_LOAD);
    }
    size_t before = self->entries.size;
    if (is_needed(self)) {
        entry_write(&self->entries, &entry);
    }
    self->end.number++;
    self->end.bytes += self->entries.size - before;
    self->end.seconds += seconds;
    if (is_needed(self)) {
        enforce_limits(self);
    } else {
        self->oldest = self->end;
    }
    /* It may be early: a replay then takes more files to have changed than really did. */
    if (has_starts || seconds > 1e-4 || self->end.number % 64 == 0) {
        self->end.at = clock_now();
    }
    if (has_starts) {
        take_starts(self, step_records, RECORD_SAVED_AT_END, false);
    }
}
