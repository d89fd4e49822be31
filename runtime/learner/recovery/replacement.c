#include "runtime/learner/recovery/replacement.h"

#include <stdio.h>

#include "runtime/learner/recovery/events.h"
#include "runtime/learner/recovery/recovery_private.h"

static vecenv_buffer replay_log_of(const recovery *self)
{
    vecenv_buffer out = {0};
    sources_write_log(self->log, self->choice, link_generation(self->parts.link), self->envs, NULL,
                      &out);
    return out;
}

void replacement_configure(recovery *self)
{
    vecenv_buffer replay_log = replay_log_of(self);
    link_configure(self->parts.link, self->parts.slots, &replay_log);
    vecenv_buffer_free(&replay_log);
}

/* The greeting */

static bool can_use_standby(recovery *self, uint64_t position)
{
    const char *problem =
        sources_reach(self->log, position) ? NULL : "the journal no longer reached back to it";
    for (uint32_t env = 0; env < self->span.env_count; env++) {
        problem =
            needs_rebuilding(self->envs[env].trust) ? "its state kept leading to a death" : problem;
    }
    if (problem && !*sources_standby_obstacle(self->log)) {
        snprintf(self->verdict.no_standby, sizeof self->verdict.no_standby, "%s", problem);
    }
    return !problem;
}

/* False if the replacement is not of the origin that its envs need. `from` is NULL if it did not
 * say. */
static bool choose_source(recovery *self, const origin *from)
{
    if (from && from->kind == ORIGIN_STANDBY) {
        self->choice = (replay_choice){SOURCE_STANDBY, from->position, true};
        return can_use_standby(self, from->position);
    }
    /* Nothing would be gained by the time that a replay takes. */
    if (raises_faults(self) && self->phase != PHASE_RECYCLING) {
        sources_refuse_all(self->log, LOSS_UNWANTED);
    }
    sources_rule_out_standby(self->log);
    self->choice = (replay_choice){sources_best_rebuild(self->log), 0, from != NULL};
    /* Factories that draw what they drew before would have the envs repeat their old episodes. */
    if (self->choice.source == SOURCE_PARTIAL && from && !self->parts.context->is_native) {
        sources_renew_entropy(self->log, link_generation(self->parts.link));
    }
    return !from || from->kind == ORIGIN_UNBUILT || sources_have_first_entropy(self->log);
}

static bool fits(const recovery *self)
{
    enum { ROOM_FOR_THE_REST = 4096 };
    vecenv_buffer replay_log = replay_log_of(self);
    bool is_short = !replay_log.failed &&
                    replay_log.size + ROOM_FOR_THE_REST <= self->parts.context->longest_message;
    vecenv_buffer_free(&replay_log);
    return is_short;
}

/* A server takes a log in one message. The commands are left out first, since the checkpoints alone
 * still bring back the wrappers' state. */
static void shorten_to_fit(recovery *self)
{
    if (fits(self)) {
        return;
    }
    sources_refuse_all(self->log, LOSS_UNSENDABLE);
    self->choice.source = self->choice.source == SOURCE_STANDBY ? SOURCE_STANDBY : SOURCE_PARTIAL;
    if (!fits(self)) {
        for (uint32_t env = 0; env < self->span.env_count; env++) {
            sources_drop_checkpoint(self->log, env);
        }
        self->verdict.least_trust = BLANK;
    }
}

static void take_greeting(recovery *self, vecenv_bytes step_records)
{
    origin from;
    bool has_origin = false;
    for (record item; record_take(&step_records, &item);) {
        if (item.part == RECORD_ORIGIN) {
            memcpy(&from, item.value.data, sizeof from);
            has_origin = true;
        }
    }
    if (!choose_source(self, has_origin ? &from : NULL)) {
        link_kill(self->parts.link, CAUSE_UNFIT, 0);
        return;
    }
    if (self->parts.context->is_remote) {
        shorten_to_fit(self);
    }
    replacement_configure(self);
}

/* The verdicts */

static void add_names(name_list *names, vecenv_bytes step_records, enum step_record_kind kind)
{
    for (record item; record_take(&step_records, &item);) {
        char name[NAME_LIST_SIZE / 2];
        if (item.part == kind) {
            int size = (int)(item.value.size < sizeof name ? item.value.size : sizeof name);
            snprintf(name, sizeof name, "%.*s", size, (const char *)item.value.data);
            names_add(names, name);
        }
    }
}

/* A repeat from the very start may differ over something long ago, such as a download or a date. */
static bool may_checkpoints_do_better(const recovery *self, vecenv_bytes step_records)
{
    bool is_repeat = self->choice.has_plan && self->choice.source == SOURCE_REPEAT;
    for (record item; is_repeat && record_take(&step_records, &item);) {
        replay_verdict found = {0};
        if (item.part == RECORD_VERDICT) {
            memcpy(&found, item.value.data, sizeof found);
        }
        bool differs = (found.loss && found.loss <= LOSS_RAISED) || found.loss == LOSS_STALE_INPUT;
        if (differs && sources_have_checkpoint(self->log, item.env)) {
            return true;
        }
    }
    return false;
}

static void take_findings(recovery *self, vecenv_bytes step_records)
{
    add_names(&self->verdict.missing, step_records, RECORD_MISSING);
    self->verdict.steps_compared = 0;
    for (record item; record_take(&step_records, &item);) {
        replay_verdict found;
        if (item.part != RECORD_VERDICT) {
            continue;
        }
        memcpy(&found, bytes_take(&item.value, sizeof found), sizeof found);
        self->verdict.steps_compared += found.steps;
        /* The later ones are not a worker's to give. */
        found.loss = found.loss > LOSS_STALE_INPUT ? LOSS_OBSERVATION : found.loss;
        if (found.loss != LOSS_NONE) {
            recovery_lose_unit(self, item.env, found, item.value);
        }
    }
}

/* What follows from the source itself, whatever the replay found. */
static void take_source(recovery *self)
{
    recovery_verdict *verdict = &self->verdict;
    replay_source source = self->choice.source;
    verdict->source = source > verdict->source ? source : verdict->source;
    sources_name_missing_calls(self->log, self->choice, &verdict->missing);
    verdict->is_inexact |= source == SOURCE_PARTIAL || verdict->missing.size > 0;
    if (source != SOURCE_STANDBY && !*verdict->no_standby) {
        const char *obstacle = sources_standby_obstacle(self->log);
        snprintf(verdict->no_standby, sizeof verdict->no_standby, "%s",
                 *obstacle ? obstacle : "it was gone too");
    }
    for (uint32_t unit = 0; unit < units_in(self->parts.context, self->span); unit++) {
        loss reason = sources_loss(self->log, unit, source);
        if (reason != LOSS_NONE) {
            recovery_lose_unit(self, unit, (replay_verdict){.loss = reason}, (vecenv_bytes){0});
        }
    }
    sources_settle(self->log, source, self->envs);
}

static void take_verdicts(recovery *self, vecenv_bytes step_records)
{
    add_names(&self->verdict.kept, step_records, RECORD_KEPT);
    if (may_checkpoints_do_better(self, step_records)) {
        sources_rule_out_repeat(self->log);
        link_kill(self->parts.link, CAUSE_UNFIT, 0);
        return;
    }
    take_findings(self, step_records);
    take_source(self);
    if (self->is_excused) {
        link_tell_supervisor(self->parts.link, (notice){.kind = NOTICE_HEALTHY});
    }
    if (recovery_is_awaited(self)) {
        recovery_decide(self);
    } else if (self->verdict.kept.size > 0) {
        event_files_kept(self->parts.context, self->parts.link, &self->verdict);
    }
    journal_add_step_records(self->log, step_records);
}

void replacement_take_reply(recovery *self, const worker_reply *reply)
{
    if (reply->error.size > 0) {
        buffer_append(&self->start_error, reply->error.data, reply->error.size);
        link_kill(self->parts.link, CAUSE_BAD_START, 0);
    } else if (link_state_of(self->parts.link) == LINK_GREETED) {
        take_greeting(self, reply->step_records);
    } else {
        take_verdicts(self, reply->step_records);
    }
}
