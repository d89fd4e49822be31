/* Each worker's checkpoints and commands. They are the learner's own memory, out of a dying
 * worker's reach. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/learner/pool.h"
#include "runtime/os/resources.h"

static const double longest_command = 1e6;
static const double filling_share = 0.25;
/* Beside a standby, the commands since the factories are worth only this share of the limits. */
static const double whole_share_with_standby = 1.0 / 32;

enum { MAX_METHODS = 32 };

typedef struct called_method {
    char name[64];
    uint64_t first;        /* the number of its first call */
    uint64_t after_unkept; /* the position after its last call that was left out, or 0 */
} called_method;

bool journal_open(const vecenv_pool *pool, worker_link *link)
{
    journal *self = &link->journal;
    uint32_t count = pool->is_native ? 1 : link->env_count;
    self->units = calloc(count, sizeof *self->units);
    self->unit_count = self->units ? count : 0;
    self->is_whole = self->has_checkpoints = pool->config.replay;
    link->recovery.choice.source = SOURCE_COMPLETE;
    for (uint32_t i = 0; i < self->unit_count; i++) {
        self->units[i].loss = pool->config.replay ? LOSS_NONE : LOSS_UNWANTED;
    }
    return self->units != NULL;
}

void journal_free(journal *self)
{
    for (uint32_t i = 0; i < self->unit_count; i++) {
        vecenv_buffer_free(&self->units[i].checkpoint);
    }
    free(self->units);
    vecenv_buffer_free(&self->entries);
    vecenv_buffer_free(&self->calls);
}

/* Limits */

uint64_t journal_byte_limit(const vecenv_pool *pool)
{
    return pool->config.replay_bytes / pool->config.num_workers;
}

/* Which limit the commands since `start` have passed, with each scaled by `share`. */
static loss limit_passed(const vecenv_pool *pool, const journal *self, journal_mark start,
                         double share)
{
    if (self->entries.failed || (double)(self->end.bytes - start.bytes) * pool->config.num_workers >
                                    share * (double)pool->config.replay_bytes) {
        return LOSS_BYTES;
    }
    bool is_long = self->end.seconds - start.seconds > share * pool->config.replay_seconds;
    return is_long ? LOSS_SECONDS : LOSS_NONE;
}

void journal_ask(const vecenv_pool *pool, const journal *self, command_head *head)
{
    head->wants_standby =
        self->has_standby && limit_passed(pool, self, self->standby, filling_share);
    head->wants_checkpoints =
        pool->config.replay && (!self->has_checkpoints ||
                                limit_passed(pool, self, self->oldest_checkpoint, filling_share));
}

static bool is_needed(const journal *self)
{
    return self->is_whole || self->has_standby || self->has_checkpoints;
}

static journal_mark older(journal_mark one, journal_mark other)
{
    return other.number < one.number ? other : one;
}

static vecenv_bytes entries_from(const journal *self, journal_mark start)
{
    size_t size = self->end.bytes - start.bytes;
    return (vecenv_bytes){size ? self->entries.data + self->entries.size - size : NULL, size};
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
    if (!is_needed(self)) {
        vecenv_buffer_free(&self->entries);
    } else if (live <= self->entries.size / 2) {
        buffer_drop_front(&self->entries, self->entries.size - live);
    }
}

static void enforce_limits(const vecenv_pool *pool, journal *self)
{
    double share = self->is_whole && self->has_standby ? whole_share_with_standby : 1;
    if (!limit_passed(pool, self, self->oldest, share)) {
        return;
    }
    self->is_whole = false;
    self->has_standby &= !limit_passed(pool, self, self->standby, 1);
    for (journal_unit *unit = self->units; unit < self->units + self->unit_count; unit++) {
        unit->loss = unit->loss ? unit->loss : limit_passed(pool, self, unit->start, 1);
    }
    journal_trim(self);
}

bool journal_reaches(const journal *self, uint64_t position)
{
    return position >= self->oldest.number && position <= self->end.number + 1;
}

/* Notes */

static bool take_standby_report(journal *self, vecenv_bytes note)
{
    standby_report report;
    memcpy(&report, bytes_take(&note, sizeof report), sizeof report);
    self->has_grown = report.has_grown;
    snprintf(self->obstacle, sizeof self->obstacle, "%.*s",
             (int)(note.size < sizeof self->obstacle ? note.size : sizeof self->obstacle),
             (const char *)note.data);
    if (report.position == self->end.number) {
        self->has_standby = true;
        self->standby = self->end;
    }
    return report.position == self->end.number;
}

/* Takes what holds from the end of the journal as it is now. */
static void take_starts(journal *self, vecenv_bytes step_records, enum step_record_kind saved)
{
    bool any = false;
    journal_unit *unit = NULL;
    for (record note; record_take(&step_records, &note);) {
        if (note.part == RECORD_COMPLETE && unit) {
            unit->is_complete = !unit->checkpoint.failed;
        }
        unit = note.part == saved ? &self->units[note.env] : NULL;
        if (unit) {
            buffer_clear(&unit->checkpoint);
            buffer_append(&unit->checkpoint, note.value.data, note.value.size);
            unit->start = self->end;
            unit->starts_at_reset = saved == RECORD_SAVED_AT_RESET;
            unit->is_complete = false;
            unit->loss = unit->checkpoint.failed ? LOSS_BYTES : LOSS_NONE;
        }
        any |= unit || (note.part == RECORD_STANDBY && take_standby_report(self, note.value));
    }
    if (any) {
        journal_trim(self);
    }
}

void journal_take_notes(journal *self, vecenv_bytes step_records)
{
    self->end.at = clock_now();
    for (uint32_t i = 0; self->end.number == 0 && i < self->unit_count; i++) {
        self->oldest = self->units[i].start = self->end;
    }
    take_starts(self, step_records, RECORD_SAVED_AT_END);
    for (record note; record_take(&step_records, &note);) {
        if (note.part == RECORD_FORBIDDEN) {
            self->units[note.env].is_forbidden = true;
        }
    }
}

/* Commands */

static bool has_note(vecenv_bytes step_records, uint32_t kind)
{
    record note;
    while (record_take(&step_records, &note)) {
        if (note.part == kind) {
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

static void note_call(journal *self, const journal_entry *entry, vecenv_bytes step_records)
{
    vecenv_bytes operands = entry->operands;
    const char *name = read_name(&operands);
    called_method *method =
        has_note(step_records, RECORD_METHOD) && strcmp(name, RENDER_METHOD) != 0
            ? method_named(self, name)
            : NULL;
    if (method && has_note(step_records, RECORD_WROTE)) {
        method->after_unkept = self->end.number + 1;
        memset((uint8_t *)entry->tasks.data, TASK_SKIP, entry->tasks.size);
    }
}

void journal_name_missing_calls(const journal *self, replay_choice choice, name_list *names)
{
    uint64_t start = choice.source == SOURCE_STANDBY  ? choice.position
                     : choice.source == SOURCE_REPEAT ? 0
                                                      : self->oldest_checkpoint.number;
    FOR_EACH (const called_method, method, &self->calls) {
        if (method->after_unkept > start ||
            (choice.source == SOURCE_PARTIAL && method->first < start)) {
            char name[sizeof method->name + sizeof "call('')"];
            snprintf(name, sizeof name, "call('%s')", method->name);
            names_add(names, name);
        }
    }
}

static void note_set_attr(vecenv_pool *pool, const worker_link *link, const journal_entry *entry,
                          vecenv_bytes records)
{
    uint8_t *tasks = (uint8_t *)entry->tasks.data;
    for (record next; record_take(&records, &next);) {
        tasks[next.env] = next.part == VECENV_PART_ERROR ? TASK_SKIP : tasks[next.env];
    }
    vecenv_bytes in = entry->operands;
    sticky_call order = {.number = entry->number, .kind = entry->kind, .name = read_name(&in)};
    vecenv_take(&in, &order.value);
    for (uint32_t i = 0; i < link->env_count && vecenv_take(&in, &order.value); i++) {
        uint32_t env = link->first_env + i;
        if (tasks[i] == TASK_RUN) {
            orders_add(pool, env, &order, unit_of_env(link, env)->start.number);
        }
    }
}

/* Returns the seconds that the command took, or a negative number if no worker ran it. */
static double read_outcome(vecenv_bytes step_records, journal_entry *entry, bool *has_starts)
{
    double seconds = -1;
    for (record note; record_take(&step_records, &note);) {
        if (note.part == RECORD_OUTCOME) {
            memcpy(&seconds, note.value.data, sizeof seconds);
            seconds = seconds >= 0 && seconds < longest_command ? seconds : 0;
            entry->digests = note.value;
            bytes_take(&entry->digests, sizeof seconds);
        } else if (note.part == RECORD_DRAWS) {
            entry->draws = note.value;
        } else {
            *has_starts |= note.part != RECORD_RESETS;
        }
    }
    return seconds;
}

void journal_add(vecenv_pool *pool, worker_link *link, vecenv_bytes records,
                 vecenv_bytes step_records)
{
    journal *self = &link->journal;
    journal_entry entry;
    entry_of_command(link->sent, link_command(link), link->env_count, &entry);
    entry.number = self->end.number;
    bool has_starts = false;
    double seconds = read_outcome(step_records, &entry, &has_starts);
    if (seconds < 0) {
        return;
    }
    if (link->sent == COMMAND_CALL) {
        note_call(self, &entry, step_records);
    } else if (link->sent == COMMAND_SET_ATTR) {
        note_set_attr(pool, link, &entry, records);
    }
    if (has_starts) {
        take_starts(self, step_records, RECORD_SAVED_AT_RESET);
    }
    size_t before = self->entries.size;
    if (is_needed(self)) {
        entry_write(&self->entries, &entry);
    }
    self->end.number++;
    self->end.bytes += self->entries.size - before;
    self->end.seconds += seconds;
    if (is_needed(self)) {
        enforce_limits(pool, self);
    } else {
        self->oldest = self->end;
    }
    /* It may be early: a replay then takes more files to have changed than really did. */
    if (has_starts || seconds > 1e-4 || self->end.number % 64 == 0) {
        self->end.at = clock_now();
    }
    if (has_starts) {
        take_starts(self, step_records, RECORD_SAVED_AT_END);
    }
}

/* Pasts */

static void write_unit(const journal_unit *unit, replay_choice choice, vecenv_buffer *out)
{
    bool is_wanted = journal_loss(unit, choice.source) == LOSS_NONE;
    bool is_restored =
        choice.source > SOURCE_REPEAT || (choice.source == SOURCE_REPEAT && !is_wanted);
    write_header(out, VECENV_LIST, UNIT_FIELDS);
    write_integer(out, (int64_t)(is_restored ? unit->start.number : choice.position));
    write_boolean(out, is_restored && unit->starts_at_reset);
    write_boolean(out, is_wanted);
    write_encoded(out, is_restored ? buffer_bytes(&unit->checkpoint) : (vecenv_bytes){0});
}

/* The last mark that is not after the first command to replay, whose number goes to `first`. */
static journal_mark find_start(const journal *self, replay_choice choice, uint64_t *first)
{
    journal_mark start = self->end;
    for (const journal_unit *unit = self->units; unit < self->units + self->unit_count; unit++) {
        if (journal_loss(unit, choice.source) == LOSS_NONE) {
            start = older(start, choice.source > SOURCE_REPEAT ? unit->start : self->oldest);
        }
    }
    *first = start.number;
    if (choice.source == SOURCE_STANDBY && choice.position > start.number) {
        *first = choice.position < self->end.number ? choice.position : self->end.number;
        bool is_nearer = self->has_standby && self->standby.number <= *first &&
                         self->standby.number > start.number;
        start = is_nearer ? self->standby : start;
    }
    return start;
}

void journal_write_past(const vecenv_pool *pool, const worker_link *link, replay_choice choice,
                        const journal_entry *last, vecenv_buffer *out)
{
    const journal *self = &link->journal;
    uint64_t first;
    journal_mark start = find_start(self, choice, &first);
    write_header(out, VECENV_LIST, 3 + choice.has_plan);
    if (choice.has_plan) {
        plan_write(out, &(replay_plan){choice.source, self->end.number, self->entropy,
                                       (uint64_t)(1e6 * (clock_now() - start.at))});
    }
    write_header(out, VECENV_LIST, self->unit_count);
    for (uint32_t i = 0; i < self->unit_count; i++) {
        write_unit(&self->units[i], choice, out);
    }
    write_header(out, VECENV_LIST, link->env_count);
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        orders_write_env(pool, link, env, choice.position, out);
    }
    vecenv_bytes entries = entries_from(self, start);
    for (uint64_t number = start.number; number < first; number++) {
        vecenv_take(&entries, &(vecenv_bytes){0});
    }
    write_header(out, VECENV_LIST, self->end.number - first + (last != NULL));
    buffer_append(out, entries.data, entries.size);
    if (last) {
        entry_write(out, last);
    }
}
