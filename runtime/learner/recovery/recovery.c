/* From a worker's death to the answer to what it cost. */
#include <stdio.h>

#include "runtime/learner/pool.h"

/* clang-format off */
static const uint8_t transitions[TRUST_COUNT][EVENT_COUNT] = {
/*                  bystander      interrupted    failed         starved        bad restore    answered  progress */
[TRUSTED]       = {RETRY,         RETRY,         CUT,           STARVED,       WRAPPERS_ONLY, TRUSTED,  TRUSTED},
[STARVED]       = {RETRY,         RETRY,         CUT,           CUT,           WRAPPERS_ONLY, STARVED,  TRUSTED},
[RETRY]         = {LAST_RETRY,    CUT,           CUT,           CUT,           WRAPPERS_ONLY, TRUSTED,  TRUSTED},
[LAST_RETRY]    = {CUT,           CUT,           CUT,           CUT,           WRAPPERS_ONLY, TRUSTED,  TRUSTED},
[CUT]           = {CUT,           WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, SUSPECT,  TRUSTED},
[SUSPECT]       = {RETRY,         SUSPECT_RETRY, WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, SUSPECT,  TRUSTED},
[SUSPECT_RETRY] = {LAST_RETRY,    WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, SUSPECT,  TRUSTED},
[WRAPPERS_ONLY] = {WRAPPERS_ONLY, BLANK,         BLANK,         BLANK,         BLANK,         STRIPPED, TRUSTED},
[STRIPPED]      = {RETRY,         BLANK,         BLANK,         BLANK,         BLANK,         STRIPPED, TRUSTED},
[BLANK]         = {BLANK,         BLANK,         BLANK,         BLANK,         BLANK,         STRIPPED, TRUSTED},
};
/* clang-format on */

trust trust_after(trust before, trust_event event)
{
    return (trust)transitions[before][event];
}

static bool needs_rebuilding(trust state)
{
    return state == WRAPPERS_ONLY || state == BLANK;
}

static bool raises(const vecenv_pool *pool)
{
    return pool->config.on_fault == VECENV_FAULT_RAISE;
}

static void copy_text(char *out, size_t size, vecenv_bytes words)
{
    snprintf(out, size, "%.*s", (int)(words.size < size ? words.size : size),
             words.size ? (const char *)words.data : "");
}

/* The env's episode is over. Only the first reason is told. */
static void lose_env(vecenv_pool *pool, worker_link *link, uint32_t env, replay_verdict why,
                     vecenv_bytes detail)
{
    recovery_verdict *outcome = &link->recovery.verdict;
    pool->histories[env].is_lost = true;
    if (outcome->loss.loss == LOSS_NONE) {
        outcome->first_lost = env;
        outcome->loss = why;
        copy_text(outcome->detail, sizeof outcome->detail, detail);
    }
}

static void lose_unit(vecenv_pool *pool, worker_link *link, uint32_t unit, replay_verdict why,
                      vecenv_bytes detail)
{
    uint32_t end = link->journal.unit_count > 1 ? link->first_env + unit + 1 : link_end(link);
    for (uint32_t env = link->first_env + unit; env < end; env++) {
        lose_env(pool, link, env, why, detail);
    }
}

/* Deaths */

static bool was_at_work(const worker_link *link, const notice *death)
{
    return (link->state == LINK_BUSY || link->state == LINK_DOOMED) && !link->stale && link->owes &&
           link->planned && death->phase >= VECENV_PHASE_RESET && death->phase <= VECENV_PHASE_CALL;
}

/* What a death means for the env that was at work. EVENT_COUNT if it counts against nobody. */
static trust_event event_of(const vecenv_pool *pool, const worker_link *link, const notice *death)
{
    vecenv_status status = fault_status_of(death);
    bool is_from_outside = status == VECENV_E_WORKER_KILLED || status == VECENV_E_WORKER_FROZEN ||
                           status == VECENV_E_SERVER_LOST;
    if (death->cause == CAUSE_BAD_RESTORE) {
        return ON_BAD_RESTORE;
    }
    if (status == VECENV_E_WORKER_OOM) {
        return ON_STARVED;
    }
    if (death->phase == VECENV_PHASE_REPLAY) {
        return is_from_outside ? ON_BYSTANDER : ON_FAILED;
    }
    if (!was_at_work(link, death)) {
        return EVENT_COUNT;
    }
    uint32_t env = (uint32_t)death->env < link->env_count ? (uint32_t)death->env : 0;
    bool has_retry = !raises(pool) && !unit_of_env(link, link->first_env + env)->is_forbidden;
    return has_retry || is_from_outside ? ON_INTERRUPTED : ON_FAILED;
}

static void judge_death(vecenv_pool *pool, worker_link *link, const notice *death)
{
    trust_event event = event_of(pool, link, death);
    bool is_in_replay = death->phase == VECENV_PHASE_REPLAY;
    bool has_culprit = (uint32_t)death->env < link->env_count && event != ON_STARVED;
    bool is_repeat = false;
    link->recovery.is_retrying |= was_at_work(link, death);
    for (uint32_t i = 0; event != EVENT_COUNT && i < link->env_count; i++) {
        uint32_t env = link->first_env + i;
        env_history *history = &pool->histories[env];
        bool is_bystander = has_culprit && i != (uint32_t)death->env;
        if (is_bystander && event == ON_BYSTANDER) {
            continue;
        }
        history->trust = trust_after(history->trust, is_bystander ? ON_BYSTANDER : event);
        history->new_steps = 0;
        if (history->trust != CUT && !needs_rebuilding(history->trust)) {
            continue;
        }
        if (!is_repeat && event != ON_BAD_RESTORE) {
            is_repeat = true;
            fault_note_repeat(pool, link);
        }
        loss reason = event == ON_BAD_RESTORE ? LOSS_BAD_RESTORE
                      : is_in_replay          ? LOSS_DIED_IN_REPLAY
                                              : LOSS_DIED_AGAIN;
        lose_env(pool, link, env, (replay_verdict){.loss = reason}, (vecenv_bytes){0});
        /* Otherwise it is still replayed, so that its next episode starts from its latest state. */
        if (is_in_replay || event == ON_STARVED || history->trust != CUT) {
            unit_of_env(link, env)->refusal = reason;
        }
        if (history->trust == BLANK) {
            vecenv_buffer_free(&unit_of_env(link, env)->checkpoint);
        }
    }
}

/* A thread's deed may be put down to the wrong env, so a second time all are refused. */
static void refuse_unsafe(vecenv_pool *pool, worker_link *link, const notice *death,
                          vecenv_bytes deed)
{
    journal *log = &link->journal;
    bool is_only_one = (uint32_t)death->env < log->unit_count && !log->units[death->env].refusal &&
                       link->recovery.verdict.loss.loss != LOSS_UNSAFE;
    for (uint32_t i = 0; i < log->unit_count; i++) {
        is_only_one &= log->units[i].refusal != LOSS_UNSAFE;
    }
    for (uint32_t i = 0; i < log->unit_count; i++) {
        if (!is_only_one || i == (uint32_t)death->env) {
            log->units[i].refusal = LOSS_UNSAFE;
            lose_unit(pool, link, i, (replay_verdict){.loss = LOSS_UNSAFE}, deed);
        }
    }
}

/* Rules out what this death shows to be no good, and says why if that includes the standby. */
static void rule_out_sources(const vecenv_pool *pool, worker_link *link, const notice *death)
{
    journal *log = &link->journal;
    recovery_verdict *outcome = &link->recovery.verdict;
    bool is_starved = fault_status_of(death) == VECENV_E_WORKER_OOM;
    if (is_starved || death->cause == CAUSE_SERVER_LOST) {
        snprintf(outcome->no_standby, sizeof outcome->no_standby, "%s",
                 is_starved ? "one would have held the same memory" : "its server was lost");
    }
    /* Every command would leak again, and the same random numbers would make the same names. */
    if (death->cause == CAUSE_RECYCLED || death->cause == CAUSE_BAD_START ||
        (is_starved && log->has_grown)) {
        log->is_whole = false;
    }
    for (journal_unit *unit = log->units; unit < log->units + log->unit_count; unit++) {
        unit->is_complete &= death->cause != CAUSE_BAD_START || pool->is_native;
        bool is_at_rest = death->cause == CAUSE_RECYCLED && unit->start.number == log->end.number;
        if (unit->is_forbidden && !is_at_rest) {
            unit->refusal = LOSS_FORBIDDEN;
        }
    }
}

static bool fails_request(const vecenv_pool *pool, const notice *death)
{
    /* Workers that die together are reported one by one. The reset that answers the first must
     * not fail for the rest, but only for a death that it brought about itself. */
    bool is_more_of_the_same =
        pool->recovering && death->phase != VECENV_PHASE_RESET &&
        (pool->op == VECENV_OP_NONE || pool->op == VECENV_OP_RESET || pool->op == VECENV_OP_SEND);
    return raises(pool) && !is_more_of_the_same;
}

static bool record_fault(vecenv_pool *pool, worker_link *link, const notice *death,
                         vecenv_bytes stack)
{
    recovery *self = &link->recovery;
    link->fault = fault_record(pool, link, death, stack);
    if (!link->fault) {
        pool_out_of_memory(pool);
        return false;
    }
    self->first_fault = self->first_fault ? self->first_fault : link->fault;
    self->is_recycling = link->fault_raised = false;
    for (uint32_t env = link->first_env; env < link_end(link) && !fails_request(pool, death);
         env++) {
        pool->histories[env].untold_fault = link->fault;
    }
    return true;
}

/* Outcomes */

static void count_losses(vecenv_pool *pool, worker_link *link)
{
    recovery_verdict *outcome = &link->recovery.verdict;
    outcome->lost_count = 0;
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        const env_history *history = &pool->histories[env];
        if (history->is_lost) {
            lose_env(pool, link, env, (replay_verdict){.loss = LOSS_EARLIER}, (vecenv_bytes){0});
            outcome->lost_count++;
            outcome->is_inexact = true;
        }
        if (needs_rebuilding(history->trust) && history->trust > outcome->least_trust) {
            outcome->least_trust = history->trust;
        }
    }
}

static void list_truncated(const vecenv_pool *pool, worker_link *link)
{
    vecenv_buffer *truncated = &link->recovery.verdict.truncated;
    bool is_resetting = link->op == VECENV_OP_RESET && link->owes;
    buffer_clear(truncated);
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        if (pool->histories[env].is_lost && pool->states[env] == ENV_LOST &&
            !(is_resetting && pool->selected[env])) {
            buffer_append(truncated, &env, sizeof env);
        }
    }
}

/* It is now known which envs are back. `death` is NULL if its fault has been dealt with. */
static void decide(vecenv_pool *pool, worker_link *link, const notice *death)
{
    recovery *self = &link->recovery;
    self->is_awaited = false;
    count_losses(pool, link);
    if (self->is_recycling && !self->verdict.is_inexact) {
        self->is_recycling = false;
        event_recycled(pool, link);
    } else if (self->is_recycling) {
        death =
            record_fault(pool, link, &self->recycled, (vecenv_bytes){0}) ? &self->recycled : NULL;
    }
    bool refuses_loss =
        pool->config.on_fault != VECENV_FAULT_RESTART && self->verdict.is_inexact && !pool->broken;
    for (uint32_t env = link->first_env; refuses_loss && env < link_end(link); env++) {
        env_history *history = &pool->histories[env];
        history->is_lost |= self->verdict.lost_count == 0;
        history->untold_fault = raises(pool) ? history->untold_fault : 0;
    }
    episodes_resume(pool, link);
    list_truncated(pool, link);
    bool is_calling = pool->op == VECENV_OP_CALL && link->owes;
    if ((refuses_loss && !raises(pool)) || (death && fails_request(pool, death)) ||
        (is_calling && recovery_blocks_call(pool, link, pool->selected))) {
        link->fault_raised = true;
        pool->failed_by = pool->failed_by ? pool->failed_by : link->fault;
        dispatch_release(pool, link);
    }
    recovery_conclude(pool, link);
}

void recovery_begin(vecenv_pool *pool, worker_link *link, const notice *death, vecenv_bytes stack)
{
    recovery *self = &link->recovery;
    bool is_final = pool->op == VECENV_OP_START || death->gave_up;
    bool is_attempt = is_failed_attempt(death->cause) && !is_final && link->state != LINK_BUSY &&
                      link->state != LINK_IDLE;
    if (!self->first_fault && !self->is_recycling && !is_attempt) {
        self->verdict = (recovery_verdict){.truncated = self->verdict.truncated};
    }
    if (is_attempt) {
        if (death->cause == CAUSE_UNSAFE_REPLAY) {
            refuse_unsafe(pool, link, death, stack);
        }
    } else if (death->cause == CAUSE_RECYCLED && !is_final) {
        self->is_recycling = true;
        self->recycled = *death;
        self->recycled.phase = link->sent == COMMAND_STEP ? VECENV_PHASE_STEP : VECENV_PHASE_RESET;
    } else if (record_fault(pool, link, death, stack) && pool->config.replay &&
               pool->op != VECENV_OP_START) {
        judge_death(pool, link, death);
    }
    link_set_state(pool, link, death->gave_up ? LINK_GONE : LINK_DOWN);
    buffer_clear(&link->start_error);
    link->pid = 0;
    link->stale = false;
    if (is_attempt) {
        return;
    }
    rule_out_sources(pool, link, death);
    link->disturbed = self->is_awaited = true;
    if (is_final && !pool->broken) {
        faults_give_up(pool, VECENV_E_RESTART_LIMIT);
        pool_break(pool, fault_raise(pool, link->fault));
    }
    if (is_final || (raises(pool) && !self->is_recycling)) {
        for (uint32_t i = 0; i < link->journal.unit_count; i++) {
            lose_unit(pool, link, i, (replay_verdict){.loss = LOSS_UNWANTED}, (vecenv_bytes){0});
        }
        decide(pool, link, is_final ? NULL : death);
    }
}

/* Replacements */

replay_source recovery_source_without_standby(const journal *log)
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

static bool can_use_standby(const vecenv_pool *pool, worker_link *link, uint64_t position)
{
    const char *problem = journal_reaches(&link->journal, position)
                              ? NULL
                              : "the journal no longer reached back to it";
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        problem = needs_rebuilding(pool->histories[env].trust) ? "its state kept leading to a death"
                                                               : problem;
    }
    recovery_verdict *outcome = &link->recovery.verdict;
    if (problem && !*link->journal.obstacle) {
        snprintf(outcome->no_standby, sizeof outcome->no_standby, "%s", problem);
    }
    return !problem;
}

/* A server takes a past in one message. The commands go first, since the checkpoints alone still
 * bring back the wrappers' state. */
static void fit_past(const vecenv_pool *pool, worker_link *link)
{
    journal *log = &link->journal;
    replay_choice *choice = &link->recovery.choice;
    for (int round = 0; round < 2 && !remote_can_send_past(pool, link); round++) {
        for (journal_unit *unit = log->units; unit < log->units + log->unit_count; unit++) {
            unit->refusal = LOSS_UNSENDABLE;
            if (round > 0) {
                vecenv_buffer_free(&unit->checkpoint);
                link->recovery.verdict.least_trust = BLANK;
            }
        }
        choice->source = choice->source == SOURCE_STANDBY ? SOURCE_STANDBY : SOURCE_PARTIAL;
    }
}

/* False if the replacement is not of the origin that its envs need. */
static bool choose_source(vecenv_pool *pool, worker_link *link, const origin *from)
{
    journal *log = &link->journal;
    replay_choice *choice = &link->recovery.choice;
    if (from && from->kind == ORIGIN_STANDBY) {
        *choice = (replay_choice){SOURCE_STANDBY, from->position, true};
        return can_use_standby(pool, link, from->position);
    }
    /* Nothing would be gained by the time that a replay takes. */
    for (uint32_t i = 0; raises(pool) && !link->recovery.is_recycling && i < log->unit_count; i++) {
        log->units[i].refusal = LOSS_UNWANTED;
    }
    log->has_standby = false;
    *choice = (replay_choice){recovery_source_without_standby(log), 0, from != NULL};
    /* Factories that draw what they drew before would have the envs repeat their old episodes. */
    if (choice->source == SOURCE_PARTIAL && from && !pool->is_native) {
        log->entropy = link->generation;
        log->is_whole = false;
        for (uint32_t i = 0; i < log->unit_count; i++) {
            log->units[i].is_complete = false;
        }
    }
    return !from || from->kind == ORIGIN_UNBUILT || log->entropy == 0;
}

void recovery_take_greeting(vecenv_pool *pool, worker_link *link, vecenv_bytes step_records)
{
    origin from;
    bool has_origin = false;
    for (record note; record_take(&step_records, &note);) {
        if (note.part == RECORD_ORIGIN) {
            memcpy(&from, note.value.data, sizeof from);
            has_origin = true;
        }
    }
    if (!choose_source(pool, link, has_origin ? &from : NULL)) {
        link_kill(pool, link, CAUSE_UNFIT, 0);
        return;
    }
    if (pool->is_remote) {
        fit_past(pool, link);
    }
    link_configure(pool, link, (vecenv_bytes){0});
}

static void add_name(name_list *names, vecenv_bytes name)
{
    char copy[NAME_LIST_SIZE / 2];
    copy_text(copy, sizeof copy, name);
    names_add(names, copy);
}

/* Something long ago may have come out differently, such as a download or a date. */
static bool may_checkpoints_do_better(const worker_link *link, vecenv_bytes step_records)
{
    for (record note;
         link->recovery.choice.source == SOURCE_REPEAT && record_take(&step_records, &note);) {
        replay_verdict found = {0};
        if (note.part == RECORD_VERDICT) {
            memcpy(&found, note.value.data, sizeof found);
        }
        if (found.loss && found.loss <= LOSS_RAISED && link->journal.units[note.env].start.number) {
            return true;
        }
    }
    return false;
}

static void take_findings(vecenv_pool *pool, worker_link *link, vecenv_bytes step_records)
{
    recovery_verdict *outcome = &link->recovery.verdict;
    outcome->steps_compared = 0;
    for (record note; record_take(&step_records, &note);) {
        replay_verdict found;
        if (note.part == RECORD_MISSING) {
            add_name(&outcome->missing, note.value);
        } else if (note.part == RECORD_VERDICT) {
            memcpy(&found, bytes_take(&note.value, sizeof found), sizeof found);
            outcome->steps_compared += found.steps;
            if (found.loss > LOSS_UNGUARDED) {
                found.loss = LOSS_OBSERVATION;
            }
            if (found.loss != LOSS_NONE) {
                lose_unit(pool, link, note.env, found, note.value);
            }
        }
    }
}

static void take_source(vecenv_pool *pool, worker_link *link)
{
    journal *log = &link->journal;
    recovery_verdict *outcome = &link->recovery.verdict;
    replay_choice choice = link->recovery.choice;
    outcome->source = choice.source > outcome->source ? choice.source : outcome->source;
    journal_name_missing_calls(log, choice, &outcome->missing);
    outcome->is_inexact |= choice.source == SOURCE_PARTIAL || outcome->missing.size > 0;
    if (choice.source != SOURCE_STANDBY && !*outcome->no_standby) {
        snprintf(outcome->no_standby, sizeof outcome->no_standby, "%s",
                 *log->obstacle ? log->obstacle : "it was gone too");
    }
    for (uint32_t i = 0; i < log->unit_count; i++) {
        loss reason = journal_loss(&log->units[i], choice.source);
        if (reason != LOSS_NONE) {
            lose_unit(pool, link, i, (replay_verdict){.loss = reason}, (vecenv_bytes){0});
        }
        log->units[i].refusal = LOSS_NONE;
    }
    log->is_whole &= choice.source <= SOURCE_REPEAT;
    /* The journal holds no fresh start, so it is of no use until the next standby or checkpoint. */
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        if (pool->histories[env].is_lost) {
            journal_unit *unit = unit_of_env(link, env);
            unit->loss = unit->loss == LOSS_UNWANTED ? LOSS_UNWANTED : LOSS_EARLIER;
            log->is_whole = log->has_standby = false;
        }
    }
    journal_trim(log);
}

bool recovery_take_verdicts(vecenv_pool *pool, worker_link *link, vecenv_bytes step_records)
{
    recovery *self = &link->recovery;
    vecenv_bytes in = step_records;
    for (record note; record_take(&in, &note);) {
        if (note.part == RECORD_KEPT) {
            add_name(&self->verdict.kept, note.value);
        }
    }
    if (self->choice.has_plan && may_checkpoints_do_better(link, step_records)) {
        link->journal.is_whole = false;
        link_kill(pool, link, CAUSE_UNFIT, 0);
        return false;
    }
    take_findings(pool, link, step_records);
    take_source(pool, link);
    if (self->is_awaited) {
        decide(pool, link, NULL);
    } else if (self->verdict.kept.size > 0) {
        event_files_kept(pool, link);
    }
    return true;
}

void recovery_conclude(vecenv_pool *pool, worker_link *link)
{
    recovery *self = &link->recovery;
    if (!self->first_fault || self->is_awaited ||
        (self->is_retrying && self->verdict.lost_count < link->env_count)) {
        return;
    }
    for (uint64_t id = self->first_fault; id <= link->fault; id++) {
        fault_settle(pool, link, id);
    }
    self->first_fault = 0;
}

void recovery_advance(vecenv_pool *pool)
{
    if (pool->broken || !pool->header || pool->op == VECENV_OP_START) {
        return;
    }
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        worker_link *link = &pool->links[i];
        while ((link->state == LINK_GREETING || link->state == LINK_CONFIGURING) &&
               link_pump(pool, link) != LINK_QUIET) {
        }
    }
    link_wake_workers(pool);
}

uint64_t recovery_blocks_call(vecenv_pool *pool, worker_link *link, const uint8_t *mask)
{
    if (!link->disturbed || link->fault_raised || link->recovery.is_awaited) {
        return 0;
    }
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        const env_history *history = &pool->histories[env];
        if ((!mask || mask[env]) && history->is_lost && history->untold_fault) {
            link->fault_raised = true;
            return link->fault;
        }
    }
    return 0;
}
