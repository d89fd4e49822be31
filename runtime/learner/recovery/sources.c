#include "runtime/learner/recovery/sources.h"

#include <stdio.h>

#include "runtime/learner/recovery/journal_private.h"
#include "runtime/os/resources.h"
#include "runtime/protocol/describe.h"
#include "runtime/protocol/digest.h"

/* Ruling out */

void sources_rule_out(journal *log, const notice *death)
{
    bool is_starved = fault_status_of(death) == VECENV_E_WORKER_OOM;
    /* Every command would leak again, and the same random numbers would make the same names. */
    if (death->cause == CAUSE_RECYCLED || death->cause == CAUSE_BAD_START ||
        (is_starved && log->has_grown)) {
        log->is_whole = false;
    }
    for (journal_unit *unit = log->units; unit < log->units + log->unit_count; unit++) {
        unit->is_complete &= death->cause != CAUSE_BAD_START || log->context->is_native;
        bool is_at_rest = death->cause == CAUSE_RECYCLED && unit->start.number == log->end.number;
        if (unit->is_forbidden && !is_at_rest) {
            unit->refusal = LOSS_FORBIDDEN;
        }
    }
}

void sources_rule_out_repeat(journal *log)
{
    log->is_whole = false;
}

void sources_rule_out_standby(journal *log)
{
    log->has_standby = false;
}

void sources_drop_checkpoint(journal *log, uint32_t env)
{
    journal_set_checkpoint(log, unit_of(log, env), (vecenv_bytes){0});
}

void sources_refuse(journal *log, uint32_t env, loss reason)
{
    unit_of(log, env)->refusal = reason;
}

void sources_refuse_all(journal *log, loss reason)
{
    for (uint32_t i = 0; i < log->unit_count; i++) {
        log->units[i].refusal = reason;
    }
}

loss sources_refusal(const journal *log, uint32_t env)
{
    return unit_of(log, env)->refusal;
}

/* Choosing */

bool sources_forbid_replay(const journal *log, uint32_t env)
{
    return unit_of(log, env)->is_forbidden;
}

bool sources_have_checkpoint(const journal *log, uint32_t env)
{
    return unit_of(log, env)->start.number > 0;
}

bool sources_reach(const journal *log, uint64_t position)
{
    return position >= log->oldest.number && position <= log->end.number + 1;
}

const char *sources_standby_obstacle(const journal *log)
{
    return log->obstacle;
}

bool sources_can_rebuild(const journal *log)
{
    return log->is_whole || log->has_checkpoints;
}

replay_source sources_best_rebuild(const journal *log)
{
    bool all_complete = true;
    bool any_wanted = false;
    for (const journal_unit *unit = log->units; unit < log->units + log->unit_count; unit++) {
        all_complete &= unit->is_complete;
        any_wanted |= !unit->refusal;
    }
    return log->is_whole && any_wanted ? SOURCE_REPEAT
           : all_complete              ? SOURCE_COMPLETE
                                       : SOURCE_PARTIAL;
}

void sources_renew_entropy(journal *log, uint32_t generation)
{
    log->entropy = generation;
    log->is_whole = false;
    for (uint32_t i = 0; i < log->unit_count; i++) {
        log->units[i].is_complete = false;
    }
}

bool sources_have_first_entropy(const journal *log)
{
    return log->entropy == 0;
}

/* Using */

static loss loss_of(const journal_unit *unit, replay_source source)
{
    return unit->refusal || source <= SOURCE_REPEAT ? unit->refusal : unit->loss;
}

loss sources_loss(const journal *log, uint32_t env, replay_source source)
{
    return loss_of(unit_of(log, env), source);
}

static void write_unit(const journal_unit *unit, replay_choice choice, vecenv_buffer *out)
{
    bool is_wanted = loss_of(unit, choice.source) == LOSS_NONE;
    /* One that is not replayed takes the latest state that there is, or it would go back many
     * episodes, and write their files again. */
    bool is_restored =
        choice.source > SOURCE_REPEAT || (!is_wanted && unit->start.number >= choice.position);
    write_header(out, VECENV_LIST, UNIT_FIELDS);
    write_integer(out, (int64_t)(is_restored ? unit->start.number : choice.position));
    write_boolean(out, is_restored && unit->starts_at_reset);
    write_boolean(out, is_wanted);
    write_encoded(out, is_restored ? buffer_bytes(&unit->checkpoint) : (vecenv_bytes){0});
}

/* The last mark that is not after the first command to replay, whose number goes to `first`. */
static journal_mark find_start(const journal *log, replay_choice choice, uint64_t *first)
{
    journal_mark start = log->end;
    for (const journal_unit *unit = log->units; unit < log->units + log->unit_count; unit++) {
        if (loss_of(unit, choice.source) == LOSS_NONE) {
            start = older(start, choice.source > SOURCE_REPEAT ? unit->start : log->oldest);
        }
    }
    *first = start.number;
    if (choice.source == SOURCE_STANDBY && choice.position > start.number) {
        *first = choice.position < log->end.number ? choice.position : log->end.number;
        bool is_nearer =
            log->has_standby && log->standby.number <= *first && log->standby.number > start.number;
        start = is_nearer ? log->standby : start;
    }
    return start;
}

/* `standings` is NULL if no env is lost. */
static void write_envs(const journal *log, uint64_t position, uint32_t generation,
                       const env_standing *standings, vecenv_buffer *out)
{
    write_header(out, VECENV_LIST, log->span.env_count);
    for (uint32_t i = 0; i < log->span.env_count; i++) {
        uint32_t env = log->span.first_env + i;
        bool is_lost = standings && standings[i].is_lost;
        write_header(out, VECENV_LIST, ENV_FIELDS);
        write_seed(out, log->context->is_native ? (int64_t)(mix(log->pool_entropy, env) >> 1)
                                                : VECENV_NO_SEED);
        write_seed(out, generation > 0 ? sticky_fresh_seed(&log->envs[i], env, generation)
                                       : VECENV_NO_SEED);
        write_boolean(out, is_lost);
        write_boolean(out, is_lost && standings[i].trust >= WRAPPERS_ONLY);
        sticky_write(&log->envs[i], position, out);
    }
}

void sources_write_log(const journal *log, replay_choice choice, uint32_t generation,
                       const env_standing *standings, const journal_entry *last, vecenv_buffer *out)
{
    uint64_t first;
    journal_mark start = find_start(log, choice, &first);
    write_header(out, VECENV_LIST, 3 + choice.has_plan);
    if (choice.has_plan) {
        plan_write(out, &(replay_plan){choice.source, log->end.number, log->entropy,
                                       (uint64_t)(1e6 * (clock_now() - start.at))});
    }
    write_header(out, VECENV_LIST, log->unit_count);
    for (uint32_t i = 0; i < log->unit_count; i++) {
        write_unit(&log->units[i], choice, out);
    }
    write_envs(log, choice.position, generation, standings, out);
    vecenv_bytes entries = entries_from(log, start);
    for (uint64_t number = start.number; number < first; number++) {
        vecenv_take(&entries, &(vecenv_bytes){0});
    }
    write_header(out, VECENV_LIST, log->end.number - first + (last != NULL));
    buffer_append(out, entries.data, entries.size);
    if (last) {
        journal_entry numbered = *last;
        numbered.number = log->end.number;
        entry_write(out, &numbered);
    }
}

void sources_write_for_save(const journal *log, bool has_history, vecenv_buffer *out)
{
    replay_choice choice = {.source = SOURCE_PARTIAL};
    if (has_history) {
        sources_write_log(log, choice, 0, NULL, NULL, out);
        return;
    }
    write_header(out, VECENV_LIST, 3);
    write_header(out, VECENV_LIST, log->unit_count);
    for (uint32_t i = 0; i < log->unit_count; i++) {
        write_unit(&(journal_unit){.loss = LOSS_UNWANTED}, choice, out);
    }
    write_envs(log, 0, 0, NULL, out);
    write_header(out, VECENV_LIST, 0);
}

void sources_name_missing_calls(const journal *log, replay_choice choice, name_list *names)
{
    uint64_t start = choice.source == SOURCE_STANDBY  ? choice.position
                     : choice.source == SOURCE_REPEAT ? 0
                                                      : log->oldest_checkpoint.number;
    FOR_EACH (const called_method, method, &log->calls) {
        if (method->after_unkept > start ||
            (choice.source == SOURCE_PARTIAL && method->first < start)) {
            char name[sizeof method->name + sizeof "call('')"];
            snprintf(name, sizeof name, "call('%s')", method->name);
            names_add(names, name);
        }
    }
}

void sources_settle(journal *log, replay_source source, const env_standing *standings)
{
    sources_refuse_all(log, LOSS_NONE);
    log->is_whole &= source <= SOURCE_REPEAT;
    /* The journal holds no fresh start, so it is of no use until the next standby or checkpoint. */
    for (uint32_t env = 0; env < log->span.env_count; env++) {
        if (standings[env].is_lost) {
            journal_unit *unit = unit_of(log, env);
            unit->loss = unit->loss == LOSS_UNWANTED ? LOSS_UNWANTED : LOSS_EARLIER;
            log->is_whole = log->has_standby = false;
        }
    }
    journal_trim(log);
}
