/* Each worker's checkpoints, and its commands since them. They are the learner's own memory, out
 * of a dying worker's reach. */
#include <stdlib.h>

#include "runtime/pool.h"

#define UNLASTING_METHOD "render"

static const double longest_command = 1e6;

bool journal_open(const vecenv_pool *pool, worker_link *link)
{
    journal *self = &link->journal;
    uint32_t count = pool->is_native ? 1 : link->env_count;
    self->units = calloc(count, sizeof *self->units);
    self->unit_count = self->units ? count : 0;
    self->is_needed = pool->config.replay;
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
}

uint64_t journal_byte_limit(const vecenv_pool *pool)
{
    return pool->config.replay_bytes / pool->config.num_workers;
}

/* Which limit the commands since `start` have passed, with each scaled by `share`. */
static loss limit_passed(const vecenv_pool *pool, const journal *self, journal_mark start,
                         double share)
{
    if ((double)(self->end.bytes - start.bytes) * pool->config.num_workers >
        share * (double)pool->config.replay_bytes) {
        return LOSS_BYTES;
    }
    bool is_long = self->end.seconds - start.seconds > share * pool->config.replay_seconds;
    return is_long ? LOSS_SECONDS : LOSS_NONE;
}

bool journal_is_filling(const vecenv_pool *pool, const journal *self)
{
    return pool->config.replay &&
           (!self->is_needed || limit_passed(pool, self, self->oldest, 0.25));
}

static vecenv_bytes live_entries(const journal *self)
{
    size_t size = self->end.bytes - self->oldest.bytes;
    return (vecenv_bytes){size ? self->entries.data + self->entries.size - size : NULL, size};
}

void journal_trim(journal *self)
{
    self->oldest = self->end;
    self->is_needed = false;
    for (uint32_t i = 0; i < self->unit_count; i++) {
        const journal_unit *unit = &self->units[i];
        if (unit->loss == LOSS_NONE) {
            self->is_needed = true;
            self->oldest = unit->start.number < self->oldest.number ? unit->start : self->oldest;
        }
    }
    size_t live = live_entries(self).size;
    if (!self->is_needed) {
        vecenv_buffer_free(&self->entries);
    } else if (live <= self->entries.size / 2) {
        buffer_drop_front(&self->entries, self->entries.size - live);
    }
}

static void enforce_limits(const vecenv_pool *pool, journal *self)
{
    if (!self->entries.failed && !limit_passed(pool, self, self->oldest, 1)) {
        return;
    }
    for (uint32_t i = 0; i < self->unit_count; i++) {
        journal_unit *unit = &self->units[i];
        if (unit->loss == LOSS_NONE) {
            unit->loss =
                self->entries.failed ? LOSS_BYTES : limit_passed(pool, self, unit->start, 1);
        }
    }
    journal_trim(self);
}

static void take_checkpoint(vecenv_pool *pool, worker_link *link, const record *note,
                            journal_mark start)
{
    journal *self = &link->journal;
    journal_unit *unit = &self->units[note->env];
    buffer_clear(&unit->checkpoint);
    buffer_append(&unit->checkpoint, note->value.data, note->value.size);
    unit->start = start;
    unit->starts_at_reset = note->part == NOTE_SAVED_AT_RESET;
    unit->loss = unit->checkpoint.failed ? LOSS_BYTES : LOSS_NONE;
    if (!pool->is_native) {
        orders_tidy(pool, link->first_env + note->env, false);
    } else if (self->has_new_orders) {
        self->has_new_orders = false;
        for (uint32_t env = link->first_env; env < link_end(link); env++) {
            orders_tidy(pool, env, false);
        }
    }
}

/* Those of one kind hold from the end of the journal as it is now. */
static void take_checkpoints(vecenv_pool *pool, worker_link *link, vecenv_bytes notes,
                             enum note_kind kind)
{
    bool any = false;
    for (record note; record_take(&notes, &note);) {
        if (note.part == kind) {
            take_checkpoint(pool, link, &note, link->journal.end);
            any = true;
        }
    }
    if (any) {
        journal_trim(&link->journal);
    }
}

void journal_take_checkpoints(vecenv_pool *pool, worker_link *link, vecenv_bytes notes)
{
    take_checkpoints(pool, link, notes, NOTE_SAVED_AT_END);
    for (record note; record_take(&notes, &note);) {
        if (note.part == NOTE_FORBIDDEN) {
            link->journal.units[note.env].is_forbidden = true;
        }
    }
}

/* Leaves TASK_RUN only where the command changed something. False if that is nowhere. */
static bool keep_effects(const worker_link *link, uint8_t *tasks, vecenv_bytes records,
                         vecenv_bytes notes)
{
    record next;
    if (link->sent == COMMAND_CALL) {
        memset(tasks, TASK_SKIP, link->env_count);
        while (record_take(&notes, &next)) {
            tasks[next.env] = next.part == NOTE_METHOD ? TASK_RUN : tasks[next.env];
        }
    } else {
        while (record_take(&records, &next)) {
            tasks[next.env] = next.part == VECENV_PART_ERROR ? TASK_SKIP : tasks[next.env];
        }
    }
    return memchr(tasks, TASK_RUN, link->env_count) != NULL;
}

static void add_orders(vecenv_pool *pool, worker_link *link, const journal_entry *entry)
{
    vecenv_bytes in = entry->operands;
    standing_order order = {.number = entry->number, .kind = entry->kind, .name = read_name(&in)};
    bool is_call = entry->kind == COMMAND_CALL;
    if (is_call && strcmp(order.name, UNLASTING_METHOD) == 0) {
        return;
    }
    vecenv_take(&in, &order.value);
    for (uint32_t i = 0; i < link->env_count && vecenv_take(&in, &order.value); i++) {
        uint32_t env = link->first_env + i;
        journal_unit *unit = unit_of_env(link, env);
        unit->has_unkept_calls |= entry->tasks.data[i] == TASK_RUN && is_call && unit->is_forbidden;
        if (entry->tasks.data[i] == TASK_RUN && !(is_call && unit->is_forbidden)) {
            orders_add(pool, env, &order);
            link->journal.has_new_orders = true;
            /* Otherwise a replay may need the older ones, until the next checkpoint. */
            if (unit->loss != LOSS_NONE) {
                orders_tidy(pool, env, false);
            }
        }
    }
}

/* Returns the seconds that the command took. */
static double read_outcome(vecenv_bytes notes, journal_entry *entry)
{
    double seconds = 0;
    for (record note; record_take(&notes, &note);) {
        if (note.part == NOTE_OUTCOME) {
            memcpy(&seconds, note.value.data, sizeof seconds);
            entry->digests = note.value;
            bytes_take(&entry->digests, sizeof seconds);
        } else if (note.part == NOTE_DRAWS) {
            entry->draws = note.value;
        }
    }
    return seconds >= 0 && seconds < longest_command ? seconds : 0;
}

void journal_add(vecenv_pool *pool, worker_link *link, vecenv_bytes records, vecenv_bytes notes)
{
    journal *self = &link->journal;
    journal_entry entry;
    entry_of_command(link->sent, link_command(link), link->env_count, &entry);
    entry.number = self->end.number;
    double seconds = read_outcome(notes, &entry);
    if (link->sent == COMMAND_CALL || link->sent == COMMAND_SET_ATTR) {
        if (!keep_effects(link, (uint8_t *)entry.tasks.data, records, notes) &&
            entry.draws.size == 0) {
            journal_take_checkpoints(pool, link, notes);
            return;
        }
        add_orders(pool, link, &entry);
    }
    take_checkpoints(pool, link, notes, NOTE_SAVED_AT_RESET);
    size_t before = self->entries.size;
    if (self->is_needed) {
        entry_write(&self->entries, &entry);
    }
    self->end.number++;
    self->end.bytes += self->entries.size - before;
    self->end.seconds += seconds;
    if (self->is_needed) {
        enforce_limits(pool, self);
    } else {
        self->oldest = self->end;
    }
    take_checkpoints(pool, link, notes, NOTE_SAVED_AT_END);
}

void journal_write_past(const vecenv_pool *pool, const worker_link *link, const journal_entry *last,
                        vecenv_buffer *out)
{
    const journal *self = &link->journal;
    write_header(out, VECENV_LIST, 3);
    write_header(out, VECENV_LIST, self->unit_count);
    for (uint32_t i = 0; i < self->unit_count; i++) {
        const journal_unit *unit = &self->units[i];
        write_header(out, VECENV_LIST, UNIT_FIELDS);
        write_integer(out, (int64_t)unit->start.number);
        write_boolean(out, unit->starts_at_reset);
        write_boolean(out, unit->loss == LOSS_NONE);
        write_encoded(out, buffer_bytes(&unit->checkpoint));
    }
    write_header(out, VECENV_LIST, link->env_count);
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        orders_write_env(pool, link, env, out);
    }
    vecenv_bytes entries = live_entries(self);
    write_header(out, VECENV_LIST, self->end.number - self->oldest.number + (last != NULL));
    buffer_append(out, entries.data, entries.size);
    if (last) {
        entry_write(out, last);
    }
}
