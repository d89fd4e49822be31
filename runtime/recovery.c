/* From a worker's death to the answer to what it cost. Each death that follows gives up more, so
 * that an env whose past is what kills it still gets a fresh start within the restart budget. */
#include <stdio.h>

#include "runtime/pool.h"

/* A kill from outside says nothing about the replay that it happened to hit. */
enum { MOST_PARDONS = 2 };

static bool raises(const vecenv_pool *pool)
{
    return pool->config.on_fault == VECENV_FAULT_RAISE;
}

static void lose_unit(journal_unit *unit, loss reason)
{
    unit->loss = unit->loss ? unit->loss : reason;
}

static void lose_all(worker_link *link, loss reason)
{
    for (uint32_t i = 0; i < link->journal.unit_count; i++) {
        lose_unit(&link->journal.units[i], reason);
    }
}

static void note_reason(recovery *self, uint32_t env, replay_verdict verdict, vecenv_bytes detail)
{
    if (self->verdict.loss == LOSS_NONE) {
        self->first_lost = env;
        self->verdict = verdict;
        snprintf(self->detail, sizeof self->detail, "%.*s",
                 (int)(detail.size < sizeof self->detail ? detail.size : sizeof self->detail),
                 detail.size ? (const char *)detail.data : "");
    }
}

static void give_up(vecenv_pool *pool, worker_link *link, uint32_t env, loss reason)
{
    recovery *self = &link->recovery;
    env_history *history = &pool->histories[env];
    history->is_lost = true;
    history->new_steps = 0;
    loss earlier = unit_of_env(link, env)->loss;
    note_reason(self, env,
                (replay_verdict){.loss = earlier && earlier != LOSS_EARLIER ? earlier : reason},
                (vecenv_bytes){0});
    if (++history->strikes >= STRIKES_TO_FORGET) {
        lose_unit(unit_of_env(link, env), reason);
        vecenv_buffer_free(&unit_of_env(link, env)->checkpoint);
        orders_tidy(pool, env, true);
    }
    self->most_strikes =
        history->strikes > self->most_strikes ? history->strikes : self->most_strikes;
}

/* Gives up the env that was at work, and if that is not enough, all of them. */
static void fall_back(vecenv_pool *pool, worker_link *link, const notice *death, loss reason)
{
    bool has_culprit = link->recovery.setbacks++ == 0 && link->env_count > 1 &&
                       (uint32_t)death->env < link->env_count &&
                       fault_status_of(death) != VECENV_E_WORKER_OOM;
    uint32_t culprit = link->first_env + (uint32_t)death->env;
    if (has_culprit && !pool->is_native) {
        lose_unit(unit_of_env(link, culprit), reason);
    }
    /* A block is replayed whole, and its culprit then starts afresh. */
    if (has_culprit && (!pool->is_native || reason == LOSS_DIED_AGAIN)) {
        give_up(pool, link, culprit, reason);
        return;
    }
    lose_all(link, reason);
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        give_up(pool, link, env, reason);
    }
}

static bool is_distrusted(const vecenv_pool *pool, const worker_link *link, const notice *death)
{
    uint32_t env = (uint32_t)death->env < link->env_count ? (uint32_t)death->env : 0;
    return pool->histories[link->first_env + env].strikes >= STRIKES_TO_DISTRUST;
}

static bool was_at_work(const worker_link *link, const notice *death)
{
    return (link->state == LINK_BUSY || link->state == LINK_DOOMED) && !link->stale && link->owes &&
           link->planned && death->phase >= VECENV_PHASE_RESET && death->phase <= VECENV_PHASE_CALL;
}

static bool can_be_replayed(const worker_link *link, const notice *death)
{
    if ((uint32_t)death->env >= link->env_count) {
        return link->journal.is_needed;
    }
    return unit_of_env(link, link->first_env + (uint32_t)death->env)->loss == LOSS_NONE;
}

static void judge_death(vecenv_pool *pool, worker_link *link, const notice *death)
{
    recovery *self = &link->recovery;
    vecenv_status status = fault_status_of(death);
    bool is_from_outside = status == VECENV_E_WORKER_KILLED || status == VECENV_E_WORKER_FROZEN ||
                           status == VECENV_E_SERVER_LOST;
    bool is_starved = status == VECENV_E_WORKER_OOM;
    bool is_at_work = was_at_work(link, death);
    loss reason = LOSS_NONE;
    if (death->phase == VECENV_PHASE_REPLAY) {
        bool is_pardoned = is_from_outside && self->pardons++ < MOST_PARDONS;
        reason = is_pardoned ? LOSS_NONE : LOSS_DIED_IN_REPLAY;
    } else if ((is_at_work && self->was_interrupted) || (is_starved && self->was_starved)) {
        reason = LOSS_DIED_AGAIN;
    }
    /* Without a retry to tell, any crash of its own counts against an env. */
    if (is_at_work && !is_from_outside &&
        (raises(pool) || is_distrusted(pool, link, death) || !can_be_replayed(link, death))) {
        reason = LOSS_DIED_AGAIN;
    }
    if (reason != LOSS_NONE && can_be_replayed(link, death)) {
        fault_note_repeat(pool, link);
    }
    self->was_interrupted |= is_at_work;
    self->was_starved |= is_starved;
    if (reason != LOSS_NONE) {
        fall_back(pool, link, death, reason);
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

static void fail_request(vecenv_pool *pool, worker_link *link)
{
    link->fault_raised = true;
    pool->failed_by = pool->failed_by ? pool->failed_by : link->fault;
    dispatch_release(pool, link);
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

static void mark_lost_envs(vecenv_pool *pool, worker_link *link)
{
    recovery *self = &link->recovery;
    self->lost_count = 0;
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        loss reason = unit_of_env(link, env)->loss;
        if (reason != LOSS_NONE || pool->histories[env].is_lost) {
            pool->histories[env].is_lost = true;
            self->lost_count++;
            note_reason(self, env, (replay_verdict){.loss = reason ? reason : LOSS_EARLIER},
                        (vecenv_bytes){0});
        }
    }
    /* The journal does not hold a fresh start, so it is of no use until the next checkpoint. */
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        if (pool->histories[env].is_lost) {
            lose_unit(unit_of_env(link, env), LOSS_EARLIER);
        }
    }
    journal_trim(&link->journal);
}

static void list_truncated(const vecenv_pool *pool, worker_link *link)
{
    bool is_resetting = link->op == VECENV_OP_RESET && link->owes;
    buffer_clear(&link->recovery.truncated);
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        if (pool->histories[env].is_lost && pool->states[env] == ENV_LOST &&
            !(is_resetting && pool->selected[env])) {
            buffer_append(&link->recovery.truncated, &env, sizeof env);
        }
    }
}

/* It is now known which envs are back. `death` is NULL if its fault has been dealt with. */
static void decide(vecenv_pool *pool, worker_link *link, const notice *death)
{
    recovery *self = &link->recovery;
    self->is_awaited = false;
    mark_lost_envs(pool, link);
    if (self->is_recycling && self->lost_count == 0) {
        self->is_recycling = false;
        event_recycled(pool, link);
    } else if (self->is_recycling) {
        death =
            record_fault(pool, link, &self->recycled, (vecenv_bytes){0}) ? &self->recycled : NULL;
    }
    episodes_resume(pool, link);
    list_truncated(pool, link);
    bool is_calling = pool->op == VECENV_OP_CALL && link->owes;
    bool refuses_loss = pool->config.on_fault == VECENV_FAULT_REPLAY_OR_RAISE &&
                        self->lost_count > 0 && !pool->broken;
    for (uint32_t env = link->first_env; refuses_loss && env < link_end(link); env++) {
        pool->histories[env].untold_fault = 0;
    }
    if (refuses_loss || (death && fails_request(pool, death)) ||
        (is_calling && recovery_blocks_call(pool, link, pool->selected))) {
        fail_request(pool, link);
    }
    recovery_conclude(pool, link);
}

static void lose_forbidden(worker_link *link, const notice *death)
{
    const journal *past = &link->journal;
    for (uint32_t i = 0; i < past->unit_count; i++) {
        journal_unit *unit = &past->units[i];
        bool is_at_rest = death->cause == CAUSE_RECYCLED && unit->start.number == past->end.number;
        if (unit->is_forbidden && !is_at_rest) {
            unit->loss = LOSS_FORBIDDEN;
        }
    }
    journal_trim(&link->journal);
}

/* A server takes a past in one message. The commands go first, since the checkpoints alone still
 * bring back the wrappers' state. */
static void fit_past(const vecenv_pool *pool, worker_link *link)
{
    if (remote_can_send_past(pool, link)) {
        return;
    }
    lose_all(link, LOSS_UNSENDABLE);
    journal_trim(&link->journal);
    if (remote_can_send_past(pool, link)) {
        return;
    }
    link->recovery.most_strikes = STRIKES_TO_FORGET;
    for (uint32_t i = 0; i < link->journal.unit_count; i++) {
        vecenv_buffer_free(&link->journal.units[i].checkpoint);
    }
}

void recovery_begin(vecenv_pool *pool, worker_link *link, const notice *death, vecenv_bytes stack)
{
    recovery *self = &link->recovery;
    bool is_final = pool->op == VECENV_OP_START || death->gave_up;
    if (!self->first_fault) {
        self->verdict = (replay_verdict){0};
        self->steps_compared = 0;
        self->most_strikes = 0;
    }
    lose_forbidden(link, death);
    if (death->cause == CAUSE_RECYCLED && !is_final) {
        self->is_recycling = true;
        self->recycled = *death;
        self->recycled.phase = link->sent == COMMAND_STEP ? VECENV_PHASE_STEP : VECENV_PHASE_RESET;
    } else if (record_fault(pool, link, death, stack) && pool->config.replay &&
               pool->op != VECENV_OP_START) {
        judge_death(pool, link, death);
    }
    if (is_final || (raises(pool) && !self->is_recycling)) {
        lose_all(link, LOSS_UNWANTED);
    }
    journal_trim(&link->journal);
    if (pool->is_remote) {
        fit_past(pool, link);
    }
    link_set_state(pool, link, death->gave_up ? LINK_GONE : LINK_DOWN);
    buffer_clear(&link->complaint);
    link->pid = 0;
    link->stale = false;
    link->disturbed = self->is_awaited = true;
    if (is_final && !pool->broken) {
        faults_give_up(pool);
        pool_break(pool, fault_raise(pool, link->fault));
    }
    if (!link->journal.is_needed) {
        decide(pool, link, is_final ? NULL : death);
    }
}

void recovery_take_verdicts(vecenv_pool *pool, worker_link *link, vecenv_bytes notes)
{
    recovery *self = &link->recovery;
    if (!self->is_awaited) {
        return;
    }
    self->steps_compared = 0;
    for (record note; record_take(&notes, &note);) {
        replay_verdict verdict;
        if (note.part != NOTE_VERDICT) {
            continue;
        }
        memcpy(&verdict, note.value.data, sizeof verdict);
        bytes_take(&note.value, sizeof verdict);
        self->steps_compared += verdict.steps;
        if (verdict.loss != LOSS_NONE) {
            lose_unit(&link->journal.units[note.env], LOSS_EARLIER);
            verdict.loss = verdict.loss <= LOSS_FOREIGN ? verdict.loss : LOSS_OBSERVATION;
            note_reason(self, link->first_env + note.env, verdict, note.value);
        }
    }
    decide(pool, link, NULL);
}

void recovery_conclude(vecenv_pool *pool, worker_link *link)
{
    recovery *self = &link->recovery;
    if (!self->first_fault || self->is_awaited ||
        (self->was_interrupted && self->lost_count < link->env_count)) {
        return;
    }
    for (uint64_t id = self->first_fault; id <= link->fault; id++) {
        fault_settle(pool, link, id);
    }
    self->first_fault = 0;
}

void recovery_advance(vecenv_pool *pool)
{
    if (pool->broken || !pool->hall || pool->op == VECENV_OP_START) {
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
