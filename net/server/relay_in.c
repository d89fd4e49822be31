/* Hands the items of a client's message to its workers. */
#include "net/server/server.h"

/* The first few are the kinds of commands. */
enum { OP_KILL = COMMAND_SAVE + 1, OP_HEALTHY, OP_COUNT };

static rules rules_for(const session *self, const relayed *worker)
{
    return (rules){.env_count = link_span(worker->link).env_count,
                   .is_native = self->pool->context.is_native,
                   .action = slots_action(self->pool->slots),
                   .allow_list = &self->server->options.allow_list,
                   .seal = &self->seal};
}

static bool restore(session *self, relayed *worker, message *work, text *problem)
{
    vecenv_bytes replay_log;
    if (!message_take_frame(work, &replay_log)) {
        say(problem, "a restore takes a frame");
        return false;
    }
    rules own = rules_for(self, worker);
    vecenv_buffer opened = {0};
    validity verdict = validate_replay_log(&own, replay_log, &opened, problem);
    if (verdict == VALID || verdict == VALID_BUT_FOREIGN) {
        worker->is_foreign = verdict == VALID_BUT_FOREIGN;
        link_configure(worker->link, self->pool->slots, &opened);
    }
    vecenv_buffer_free(&opened);
    return verdict == VALID || verdict == VALID_BUT_FOREIGN;
}

static bool run(session *self, relayed *worker, enum message_kind kind, fields *item, message *work,
                text *problem)
{
    static const vecenv_op ops[] = {
        [COMMAND_RESET] = VECENV_OP_RESET, [COMMAND_STEP] = VECENV_OP_STEP,
        [COMMAND_CALL] = VECENV_OP_CALL,   [COMMAND_SET_ATTR] = VECENV_OP_SET_ATTR,
        [COMMAND_LOAD] = VECENV_OP_LOAD,   [COMMAND_SAVE] = VECENV_OP_CALL};
    rules own = rules_for(self, worker);
    vecenv_buffer *command = job_command(worker->job);
    buffer_clear(command);
    validity verdict = validate_command(&own, kind, item, work, command, problem);
    if (verdict == INVALID_FORBIDDEN) {
        if (link_span(worker->link).worker == 0 && log_has_room()) {
            log_line("pool %llu: %s", (unsigned long long)self->number, problem->data);
        }
        relay_answer_with_error(self, worker, "AttributeError", problem->data);
        problem->size = 0;
    } else if (verdict == VALID_BUT_FOREIGN) {
        relay_answer_with_error(self, worker, "ValueError",
                                "the state was saved by a server with another --seal key, or "
                                "another name for the env");
    } else if (verdict == VALID) {
        /* Its last result is acknowledged, so one slot is enough. ZeroMQ may still hold a repeat of
         * that result, but the client drops it unread. */
        job_start(worker->job, ops[kind], 0);
        timing_enter(self->pool->timing);
        link_send(worker->link, kind, command);
    }
    return verdict != INVALID_MALFORMED;
}

static void skip_frames(size_t op, fields *item, message *work)
{
    size_t count = op == COMMAND_CONFIGURE ? 1 : field_list(item, "actions", &(vecenv_bytes){0});
    while (count-- > 0 && message_take_frame(work, &(vecenv_bytes){0})) {
    }
}

static bool take_item(session *self, fields *item, message *work, text *problem)
{
    const char *names[OP_COUNT] = {[OP_KILL] = "kill", [OP_HEALTHY] = "healthy"};
    memcpy((void *)names, (const void *)command_names, sizeof command_names);
    size_t op = field_choice(item, "op", names, OP_COUNT);
    relayed *worker =
        &self->workers[field_integer(item, "worker", 0, vecenv_num_workers(self->pool) - 1, -1)];
    link_state state = link_state_of(worker->link);
    uint32_t generation = field_u32(item, "generation", 0);
    double seconds = field_real(item, "seconds");
    if (item->bad) {
        say(problem, "an item's \"%s\" is missing, or has the wrong type or range", item->bad);
        return false;
    }
    /* It crossed the news of that process's death. */
    if (generation != link_generation(worker->link) || state == LINK_DOWN ||
        state >= LINK_KILLING) {
        skip_frames(op, item, work);
        return true;
    }
    if (op == OP_KILL) {
        link_kill(worker->link, field_cause(item), seconds);
        return true;
    }
    if (op == OP_HEALTHY) {
        link_tell_supervisor(worker->link, (notice){.kind = NOTICE_HEALTHY});
        return true;
    }
    if (state != (op == COMMAND_CONFIGURE ? LINK_GREETED : LINK_IDLE) || !worker->is_announced ||
        worker->result_seq > self->channel.acknowledged) {
        say(problem,
            "worker %u cannot take a %s now: it takes one command at a time, once it is "
            "ready and its last result is acknowledged",
            link_span(worker->link).worker, names[op]);
        return false;
    }
    return op == COMMAND_CONFIGURE ? restore(self, worker, work, problem)
                                   : run(self, worker, (enum message_kind)op, item, work, problem);
}

void relay_take_work(session *self, message *work)
{
    text problem;
    problem.size = 0;
    vecenv_bytes items;
    size_t count = field_list(&work->header, "items", &items);
    bool is_good = !work->header.bad;
    for (fields item; is_good && count > 0; count--) {
        is_good = fields_take(&items, &item) && take_item(self, &item, work, &problem);
    }
    if (is_good) {
        relay_poll(self, false);
    } else {
        session_refuse(self, "malformed",
                       problem.size ? problem.data : "\"items\" must be a list of maps");
    }
}
