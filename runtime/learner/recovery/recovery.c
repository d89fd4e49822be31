#include "runtime/learner/recovery/recovery.h"

#include <stdio.h>
#include <stdlib.h>

#include "runtime/learner/recovery/events.h"
#include "runtime/learner/recovery/recovery_private.h"
#include "runtime/protocol/describe.h"

/* So many steps, or a finished episode, show that an env is not in a crash loop. */
enum { STEPS_TO_PROVE_HEALTH = 100 };

recovery *recovery_new(recovery_parts parts, uint64_t entropy)
{
    worker_span span = link_span(parts.link);
    recovery *self = calloc(1, sizeof *self + span.env_count * sizeof(env_standing));
    journal *log = self ? journal_new(parts.context, span, entropy) : NULL;
    if (!log) {
        free(self);
        return NULL;
    }
    self->parts = parts;
    self->span = span;
    self->log = log;
    self->choice.source = SOURCE_COMPLETE;
    return self;
}

void recovery_free(recovery *self)
{
    if (self) {
        journal_free(self->log);
        vecenv_buffer_free(&self->start_error);
        vecenv_buffer_free(&self->verdict.truncated);
    }
    free(self);
}

journal *recovery_journal(const recovery *self)
{
    return self->log;
}

bool recovery_is_awaited(const recovery *self)
{
    return self->phase != PHASE_SETTLED;
}

/* Only the first reason is told. */
static void lose_env(recovery *self, uint32_t env, replay_verdict why, vecenv_bytes detail)
{
    recovery_verdict *verdict = &self->verdict;
    self->envs[env].is_lost = true;
    if (verdict->loss.loss == LOSS_NONE) {
        verdict->first_lost = self->span.first_env + env;
        verdict->loss = why;
        size_t size = detail.size < sizeof verdict->detail ? detail.size : sizeof verdict->detail;
        snprintf(verdict->detail, sizeof verdict->detail, "%.*s", (int)size,
                 size ? (const char *)detail.data : "");
    }
}

void recovery_lose_unit(recovery *self, uint32_t unit, replay_verdict why, vecenv_bytes detail)
{
    uint32_t end = self->parts.context->is_native ? self->span.env_count : unit + 1;
    for (uint32_t env = unit; env < end; env++) {
        lose_env(self, env, why, detail);
    }
}

/* Deaths */

static bool was_at_work(const recovery *self, const notice *death)
{
    link_state state = link_state_of(self->parts.link);
    return (state == LINK_BUSY || state == LINK_KILLING) &&
           job_state_of(self->parts.job) >= JOB_PLANNED && death->phase >= VECENV_PHASE_RESET &&
           death->phase <= VECENV_PHASE_CALL;
}

/* What a death means for the env that was at work. EVENT_COUNT if it counts against nobody. */
static trust_event event_of(const recovery *self, const notice *death)
{
    vecenv_status status = fault_status_of(death);
    bool is_from_outside = is_death_from_outside(death);
    if (death->cause == CAUSE_BAD_RESTORE) {
        return ON_BAD_RESTORE;
    }
    if (status == VECENV_E_WORKER_OOM) {
        return ON_STARVED;
    }
    if (death->phase == VECENV_PHASE_REPLAY) {
        return is_from_outside ? ON_BYSTANDER : ON_FAILED;
    }
    if (!was_at_work(self, death)) {
        return EVENT_COUNT;
    }
    uint32_t env = (uint32_t)death->env < self->span.env_count ? (uint32_t)death->env : 0;
    bool has_retry = !raises_faults(self) && !sources_forbid_replay(self->log, env);
    return has_retry || is_from_outside ? ON_INTERRUPTED : ON_FAILED;
}

static char *save_crash(recovery *self, text *outcome)
{
    const recovery_parts *parts = &self->parts;
    if (!sources_can_rebuild(self->log)) {
        say(outcome, " Not saved: the journal no longer reaches back to a checkpoint.");
        return NULL;
    }
    enum message_kind sent = link_sent(parts->link);
    journal_entry last;
    bool has_last =
        sent != COMMAND_CONFIGURE && sent != COMMAND_SAVE &&
        job_state_of(parts->job) >= JOB_PLANNED &&
        entry_of_command(sent, buffer_bytes(job_command(parts->job)), self->span.env_count, &last);
    vecenv_buffer replay_log = {0};
    sources_write_log(self->log, (replay_choice){sources_best_rebuild(self->log), 0, true},
                      link_generation(parts->link), self->envs, has_last ? &last : NULL,
                      &replay_log);
    text facts = faults_facts(parts->faults, self->last_fault);
    char *path = crash_saver_save(parts->crash_saver, parts->link, slots_description(parts->slots),
                                  &replay_log, facts.data, outcome);
    vecenv_buffer_free(&replay_log);
    return path;
}

static void note_repeated_crash(recovery *self)
{
    text outcome = {0};
    char *path = self->parts.crash_saver ? save_crash(self, &outcome) : NULL;
    faults_add_record(self->parts.faults, self->last_fault, path, &outcome);
}

static void judge_death(recovery *self, const notice *death)
{
    trust_event event = event_of(self, death);
    bool is_in_replay = death->phase == VECENV_PHASE_REPLAY;
    bool has_culprit = (uint32_t)death->env < self->span.env_count && event != ON_STARVED;
    loss reason = event == ON_BAD_RESTORE ? LOSS_BAD_RESTORE
                  : is_in_replay          ? LOSS_DIED_IN_REPLAY
                                          : LOSS_DIED_AGAIN;
    bool may_save = event != ON_BAD_RESTORE && death->cause != CAUSE_UNSAFE_REPLAY;
    self->is_retrying |= was_at_work(self, death);
    for (uint32_t env = 0; event != EVENT_COUNT && env < self->span.env_count; env++) {
        env_standing *own = &self->envs[env];
        bool is_bystander = has_culprit && env != (uint32_t)death->env;
        if (is_bystander && event == ON_BYSTANDER) {
            continue;
        }
        own->trust = trust_after(own->trust, is_bystander ? ON_BYSTANDER : event);
        own->new_steps = 0;
        if (own->trust != CUT && !needs_rebuilding(own->trust)) {
            continue;
        }
        if (may_save) {
            may_save = false;
            note_repeated_crash(self);
        }
        lose_env(self, env, (replay_verdict){.loss = reason}, (vecenv_bytes){0});
        /* Otherwise it is still replayed, so that its next episode starts from its latest state. */
        if (is_in_replay || event == ON_STARVED || own->trust != CUT) {
            sources_refuse(self->log, env, reason);
        }
        if (own->trust == BLANK) {
            sources_drop_checkpoint(self->log, env);
        }
    }
}

/* The guard stopped a replay. What a thread does may be put down to the wrong env, so the second
 * time all of them are refused. */
static void refuse_unsafe(recovery *self, const notice *death, vecenv_bytes effect)
{
    uint32_t units = units_in(self->parts.context, self->span);
    uint32_t culprit = (uint32_t)death->env;
    bool is_only_one = culprit < units && !sources_refusal(self->log, culprit) &&
                       self->verdict.loss.loss != LOSS_UNSAFE;
    for (uint32_t i = 0; i < units; i++) {
        is_only_one &= sources_refusal(self->log, i) != LOSS_UNSAFE;
    }
    for (uint32_t i = 0; i < units; i++) {
        if (!is_only_one || i == culprit) {
            sources_refuse(self->log, i, LOSS_UNSAFE);
            recovery_lose_unit(self, i, (replay_verdict){.loss = LOSS_UNSAFE}, effect);
        }
    }
}

static bool fails_request(const recovery *self, const notice *death)
{
    /* Workers that die together are reported one by one. The reset that answers the first must
     * not fail for the rest, but only for a death that it brought about itself. */
    vecenv_op op = self->parts.context->op;
    bool is_more_of_the_same = faults_await_reset(self->parts.faults) &&
                               death->phase != VECENV_PHASE_RESET &&
                               (op == VECENV_OP_NONE || restarts_envs(op) || op == VECENV_OP_SEND);
    return raises_faults(self) && !is_more_of_the_same && !self->was_load_stopped;
}

static bool add_fault(recovery *self, const notice *death, vecenv_bytes stack)
{
    const recovery_parts *parts = &self->parts;
    self->last_fault = faults_add(parts->faults, parts->link, parts->job, death, stack,
                                  buffer_bytes(&self->start_error));
    if (!self->last_fault) {
        break_out_of_memory(parts->context);
        return false;
    }
    self->first_fault = self->first_fault ? self->first_fault : self->last_fault;
    for (uint32_t env = 0; env < self->span.env_count && !fails_request(self, death); env++) {
        self->envs[env].untold_fault = self->last_fault;
    }
    return true;
}

/* Outcomes */

static void count_losses(recovery *self)
{
    recovery_verdict *verdict = &self->verdict;
    verdict->lost_count = 0;
    for (uint32_t env = 0; env < self->span.env_count; env++) {
        const env_standing *own = &self->envs[env];
        if (own->is_lost) {
            lose_env(self, env, (replay_verdict){.loss = LOSS_EARLIER}, (vecenv_bytes){0});
            verdict->lost_count++;
            verdict->is_inexact = true;
        }
        if (needs_rebuilding(own->trust) && own->trust > verdict->least_trust) {
            verdict->least_trust = own->trust;
        }
    }
}

static void end_lost_episodes(recovery *self)
{
    const recovery_parts *parts = &self->parts;
    vecenv_buffer *truncated = &self->verdict.truncated;
    bool is_resetting = restarts_envs(job_op(parts->job)) && job_state_of(parts->job) != JOB_NONE;
    buffer_clear(truncated);
    for (uint32_t env = self->span.first_env; env < self->span.end_env; env++) {
        if (self->envs[env - self->span.first_env].is_lost) {
            episodes_lose(parts->episodes, parts->job, env);
            if (episodes_is_cut(parts->episodes, env) && !(is_resetting && parts->selected[env])) {
                buffer_append(truncated, &env, sizeof env);
            }
        }
    }
    episodes_resume(parts->episodes, parts->job);
}

static bool blocks_call(const recovery *self, const uint8_t *mask)
{
    bool may_block = self->has_marked_env && self->raised_fault != self->last_fault &&
                     !recovery_is_awaited(self);
    for (uint32_t env = 0; may_block && env < self->span.env_count; env++) {
        const env_standing *own = &self->envs[env];
        if ((!mask || mask[self->span.first_env + env]) && own->is_lost && own->untold_fault) {
            return true;
        }
    }
    return false;
}

static void raise_fault(recovery *self)
{
    self->raised_fault = self->last_fault;
    faults_fail_request(self->parts.faults, self->last_fault);
}

void recovery_check_call(recovery *self, const uint8_t *mask)
{
    if (blocks_call(self, mask)) {
        raise_fault(self);
    }
}

/* Gives the pending faults their outcome, unless a retry may yet change it. */
static void conclude(recovery *self)
{
    if (!self->first_fault || recovery_is_awaited(self) ||
        (self->is_retrying && self->verdict.lost_count < self->span.env_count)) {
        return;
    }
    for (uint64_t id = self->first_fault; id <= self->last_fault; id++) {
        faults_settle(self->parts.faults, id, self->span.worker, &self->verdict);
    }
    self->first_fault = 0;
}

void recovery_end_job(recovery *self)
{
    job_set_state(self->parts.job, JOB_NONE);
    self->is_retrying = self->was_load_stopped = false;
    conclude(self);
}

/* `death` is that of a fault which may yet have to fail the request, or NULL. */
static void decide(recovery *self, const notice *death)
{
    const recovery_parts *parts = &self->parts;
    const pool_context *context = parts->context;
    bool was_recycled = self->phase == PHASE_RECYCLING;
    self->phase = PHASE_SETTLED;
    count_losses(self);
    if (was_recycled && !self->verdict.is_inexact) {
        event_recycled(context, parts->link, &self->recycled, &self->verdict);
    } else if (was_recycled) {
        death = add_fault(self, &self->recycled, (vecenv_bytes){0}) ? &self->recycled : NULL;
    }
    bool refuses_loss = context->config.on_fault != VECENV_FAULT_RESTART &&
                        self->verdict.is_inexact && !context->broken && !self->was_load_stopped;
    for (uint32_t env = 0; refuses_loss && env < self->span.env_count; env++) {
        self->envs[env].is_lost |= self->verdict.lost_count == 0;
        self->envs[env].untold_fault = raises_faults(self) ? self->envs[env].untold_fault : 0;
    }
    end_lost_episodes(self);
    bool is_calling = context->op == VECENV_OP_CALL && job_state_of(parts->job) != JOB_NONE;
    bool gives_up_reset = self->is_excused && self->verdict.lost_count > 0 &&
                          job_op(parts->job) == VECENV_OP_RESET && !raises_faults(self);
    if (gives_up_reset || (refuses_loss && !raises_faults(self)) ||
        (death && fails_request(self, death)) ||
        (is_calling && blocks_call(self, parts->selected))) {
        raise_fault(self);
        recovery_end_job(self);
    }
    conclude(self);
}

void recovery_decide(recovery *self)
{
    decide(self, NULL);
}

static void rule_out_sources(recovery *self, const notice *death)
{
    bool is_starved = fault_status_of(death) == VECENV_E_WORKER_OOM;
    if (is_starved || death->cause == CAUSE_SERVER_LOST) {
        snprintf(self->verdict.no_standby, sizeof self->verdict.no_standby, "%s",
                 is_starved ? "one would have held the same memory" : "its server was lost");
    }
    sources_rule_out(self->log, death);
}

/* The death is a fault, or a recycling. `is_final`: no replacement will come. */
static void take_death(recovery *self, const notice *death, vecenv_bytes stack, bool is_final)
{
    const pool_context *context = self->parts.context;
    if (!self->first_fault && self->phase != PHASE_RECYCLING) {
        self->verdict = (recovery_verdict){.truncated = self->verdict.truncated};
    }
    self->has_marked_env = true;
    self->is_excused = context->is_evaluating && was_at_work(self, death);
    self->was_load_stopped |= death->cause == CAUSE_UNSAFE_REPLAY &&
                              context->op == VECENV_OP_LOAD &&
                              job_state_of(self->parts.job) != JOB_NONE;
    self->phase = death->cause == CAUSE_RECYCLED && !is_final ? PHASE_RECYCLING : PHASE_REPLACING;
    if (self->phase == PHASE_RECYCLING) {
        self->recycled = *death;
        self->recycled.phase =
            link_sent(self->parts.link) == COMMAND_STEP ? VECENV_PHASE_STEP : VECENV_PHASE_RESET;
    } else if (add_fault(self, death, stack) && context->config.replay &&
               context->op != VECENV_OP_START) {
        judge_death(self, death);
    }
    rule_out_sources(self, death);
}

void recovery_begin(recovery *self, const notice *death, vecenv_bytes stack)
{
    pool_context *context = self->parts.context;
    link_state state = link_state_of(self->parts.link);
    bool is_final = context->op == VECENV_OP_START || death->gave_up;
    bool is_attempt = is_failed_attempt(death->cause) && !is_final && state != LINK_IDLE &&
                      state != LINK_BUSY && state != LINK_DISCARDED;
    if (!is_attempt) {
        take_death(self, death, stack, is_final);
    } else if (death->cause == CAUSE_UNSAFE_REPLAY) {
        refuse_unsafe(self, death, stack);
    }
    link_mark_dead(self->parts.link, death);
    buffer_clear(&self->start_error);
    if (is_final && !context->broken) {
        break_pool(context, faults_raise(self->parts.faults, self->last_fault));
    }
    if (is_final || (raises_faults(self) && !is_attempt && self->phase != PHASE_RECYCLING)) {
        for (uint32_t env = 0; env < self->span.env_count; env++) {
            lose_env(self, env, (replay_verdict){.loss = LOSS_UNWANTED}, (vecenv_bytes){0});
        }
        decide(self, is_final ? NULL : death);
    }
}

/* Healthy again */

void recovery_note_spawn(recovery *self, const notice *spawned)
{
    if (self->phase != PHASE_RECYCLING) {
        self->steps_to_health = spawned->generation > 0 ? STEPS_TO_PROVE_HEALTH : 0;
    }
}

static void count_towards_health(recovery *self)
{
    const recovery_parts *parts = &self->parts;
    bool any_stepped = false;
    bool any_finished = false;
    for (uint32_t env = self->span.first_env; env < self->span.end_env; env++) {
        if (job_tasks(parts->job)[env - self->span.first_env] == TASK_RUN ||
            episodes_has_stepped(parts->episodes, env)) {
            any_stepped = true;
            any_finished |= episodes_has_finished(parts->episodes, parts->job, env);
        }
    }
    self->steps_to_health = any_finished ? 0 : self->steps_to_health - any_stepped;
    if (self->steps_to_health == 0) {
        link_tell_supervisor(parts->link, (notice){.kind = NOTICE_HEALTHY});
    }
}

/* The env has a row in the result of a reset or a step. */
static void note_row(recovery *self, uint32_t env)
{
    const recovery_parts *parts = &self->parts;
    env_standing *own = &self->envs[env - self->span.first_env];
    if (job_tasks(parts->job)[env - self->span.first_env] != TASK_SKIP ||
        episodes_has_stepped(parts->episodes, env)) {
        bool has_progressed = job_op(parts->job) == VECENV_OP_STEP &&
                              !episodes_is_cut(parts->episodes, env) &&
                              (episodes_has_finished(parts->episodes, parts->job, env) ||
                               ++own->new_steps >= STEPS_TO_PROVE_HEALTH);
        own->trust = trust_after(own->trust, has_progressed ? ON_PROGRESS : ON_ANSWERED);
    }
    result_add_fault(parts->result, env, own->untold_fault);
    own->untold_fault = 0;
    own->is_lost = false;
}

void recovery_note_answer(recovery *self)
{
    vecenv_op op = job_op(self->parts.job);
    if (self->steps_to_health > 0 && op == VECENV_OP_STEP) {
        count_towards_health(self);
    }
    bool any_marked = false;
    for (uint32_t env = self->span.first_env; self->has_marked_env && env < self->span.end_env;
         env++) {
        env_standing *own = &self->envs[env - self->span.first_env];
        if (moves_envs(op) && self->parts.selected[env]) {
            note_row(self, env);
        } else if (!moves_envs(op) && !own->is_lost) {
            own->trust = trust_after(own->trust, ON_ANSWERED);
        }
        any_marked |= own->is_lost || own->untold_fault || own->trust != TRUSTED;
    }
    self->has_marked_env = any_marked;
}
