#include "runtime/learner/recovery/faults.h"

#include <stdlib.h>

#include "runtime/learner/recovery/fault_message.h"
#include "runtime/protocol/describe.h"

typedef struct kept_fault {
    vecenv_fault fault;
    notice death;
    size_t facts_size; /* of the message; the rest follows from the recovery */
    bool wants_crash_dir;
} kept_fault;

struct fault_log {
    pool_context *context;
    result_builder *result;
    uint64_t count;
    uint64_t due;
    bool awaits_reset;
    size_t capacity;
    kept_fault ring[]; /* indexed by id */
};

fault_log *faults_new(pool_context *context, result_builder *result)
{
    size_t capacity = 64 + 8 * (size_t)context->config.num_workers;
    fault_log *self = calloc(1, sizeof *self + capacity * sizeof(kept_fault));
    if (self) {
        *self = (fault_log){.context = context, .result = result, .capacity = capacity};
    }
    return self;
}

static void forget(kept_fault *kept)
{
    vecenv_fault *fault = &kept->fault;
    free((char *)fault->message);
    free((char *)fault->stack);
    free((uint32_t *)fault->truncated_envs);
    if (fault->lost_state && *fault->lost_state) {
        free((char *)fault->lost_state);
    }
    if (fault->record && *fault->record) {
        free((char *)fault->record);
    }
    *kept = (kept_fault){0};
}

void faults_free(fault_log *self)
{
    for (size_t i = 0; self && i < self->capacity; i++) {
        forget(&self->ring[i]);
    }
    free(self);
}

/* Messages */

static text facts_of_fault(const kept_fault *kept)
{
    text facts = {0};
    say(&facts, "%.*s", (int)kept->facts_size, kept->fault.message);
    return facts;
}

/* The message keeps its address, and has room for any text. */
static void finish_message(kept_fault *kept, text *message)
{
    say_hint(message, &kept->death, &kept->fault);
    if (kept->wants_crash_dir) {
        say(message, " Set crash_dir to save such a crash for `vecenv replay`.");
    }
    memcpy((char *)kept->fault.message, message->data, message->size + 1);
}

static void write_message(const fault_log *self, kept_fault *kept, text *facts,
                          const recovery_verdict *verdict)
{
    kept->facts_size = facts->size;
    say_outcome(facts, self->context, verdict, &kept->fault);
    finish_message(kept, facts);
}

static void give_up(const pool_context *context, kept_fault *kept)
{
    text message = facts_of_fault(kept);
    if (context->first_broken == VECENV_E_CLOSED) {
        say(&message, " The pool was closed before its envs were back.");
    } else if (context->first_broken == VECENV_E_SUPERVISOR_LOST) {
        say(&message, " The %s was lost before its envs were back.",
            context->is_remote ? "gateway" : "supervisor");
    } else {
        say(&message, " No replacement brought its envs back.");
    }
    kept->fault.recovery = VECENV_RECOVERY_NONE;
    finish_message(kept, &message);
}

/* The log */

/* No recovery goes on in a broken pool, so none of its faults is ever seen as pending. */
static kept_fault *find(fault_log *self, uint64_t id)
{
    kept_fault *kept = &self->ring[id % self->capacity];
    if (id == 0 || kept->fault.id != id) {
        return NULL;
    }
    if (self->context->broken && kept->fault.recovery == VECENV_RECOVERY_PENDING) {
        give_up(self->context, kept);
    }
    return kept;
}

uint64_t faults_count(const fault_log *self)
{
    return self->count;
}

const vecenv_fault *faults_get(fault_log *self, uint64_t id)
{
    const kept_fault *kept = find(self, id);
    return kept ? &kept->fault : NULL;
}

uint64_t faults_add(fault_log *self, const worker_link *link, const job *work, const notice *death,
                    vecenv_bytes stack, vecenv_bytes start_error)
{
    const pool_context *context = self->context;
    worker_span span = link_span(link);
    vecenv_value traceback;
    if (find_typed(start_error, "traceback", VECENV_STRING, &traceback)) {
        stack = (vecenv_bytes){traceback.data, traceback.size};
    }
    text facts = {0};
    say_death(&facts, context, link, work, death, start_error);
    if (death->cause == CAUSE_SERVER_LOST) {
        say(&facts, " %.*s", (int)stack.size, (const char *)stack.data);
        stack = (vecenv_bytes){0};
    }
    bool is_restarted = !death->gave_up && context->op != VECENV_OP_START;
    bool recovers = is_restarted && context->config.on_fault != VECENV_FAULT_RAISE;
    kept_fault kept = {.death = *death};
    kept.fault = (vecenv_fault){
        .id = self->count + 1,
        .status = fault_status_of(death),
        .phase = phase_of(death),
        .worker = span.worker,
        .first_env = span.first_env,
        .env_count = span.env_count,
        .pid = death->pid,
        .signal = death->signal,
        .exit_code = death->cause == CAUSE_NO_FORK ? -1 : death->exit_code,
        .rss_bytes = death->rss_bytes,
        .restarted = is_restarted,
        .message = malloc(TEXT_SIZE),
        .stack = strndup(stack.size ? (const char *)stack.data : "", stack.size),
        .recovery = recovers ? VECENV_RECOVERY_PENDING : VECENV_RECOVERY_NONE,
        .record = "",
        .lost_state = "",
        .source = "",
    };
    if (!kept.fault.message || !kept.fault.stack) {
        forget(&kept);
        return 0;
    }
    write_message(self, &kept, &facts, NULL);
    kept_fault *place = &self->ring[kept.fault.id % self->capacity];
    forget(place);
    *place = kept;
    return ++self->count;
}

text faults_facts(fault_log *self, uint64_t id)
{
    return facts_of_fault(find(self, id));
}

void faults_add_record(fault_log *self, uint64_t id, char *path, const text *sentence)
{
    kept_fault *kept = find(self, id);
    text facts = facts_of_fault(kept);
    kept->fault.record = path ? path : "";
    kept->wants_crash_dir = sentence->size == 0 && !self->context->is_remote;
    say(&facts, "%s", sentence->data);
    write_message(self, kept, &facts, &(recovery_verdict){0});
}

/* NULL without memory. */
static const char *lines_of(const name_list *names)
{
    char *lines = names->size ? malloc(names->size + 1) : NULL;
    for (size_t i = 0; lines && i < names->size; i++) {
        lines[i] = (char)(names->data[i] == '\n' ? ' ' : names->data[i] ? names->data[i] : '\n');
        lines[i + 1] = '\0';
    }
    return names->size ? lines : "";
}

void faults_settle(fault_log *self, uint64_t id, uint32_t worker, const recovery_verdict *verdict)
{
    kept_fault *kept = find(self, id);
    if (!kept || kept->fault.worker != worker || kept->fault.recovery != VECENV_RECOVERY_PENDING) {
        return;
    }
    vecenv_fault *fault = &kept->fault;
    fault->exact = !verdict->is_inexact;
    fault->recovery = verdict->lost_count ? VECENV_RECOVERY_TRUNCATED : VECENV_RECOVERY_REPLAYED;
    if (!fault->exact && self->context->config.on_fault != VECENV_FAULT_RESTART) {
        fault->recovery = VECENV_RECOVERY_NONE;
    }
    fault->source = self->context->config.replay ? source_name(verdict->source) : "";
    fault->steps_compared = verdict->steps_compared;
    const char *lost_state = lines_of(&verdict->missing);
    fault->lost_state = lost_state ? lost_state : "";
    vecenv_buffer truncated = {0};
    buffer_append(&truncated, verdict->truncated.data, verdict->truncated.size);
    fault->truncated_envs = (const uint32_t *)truncated.data;
    fault->truncated_count = (uint32_t)(truncated.size / sizeof(uint32_t));
    text facts = facts_of_fault(kept);
    write_message(self, kept, &facts, verdict);
    if (truncated.failed || verdict->truncated.failed || !lost_state) {
        break_out_of_memory(self->context);
    }
}

/* Raising */

void faults_fail_request(fault_log *self, uint64_t id)
{
    self->due = self->due ? self->due : id;
}

bool faults_are_due(const fault_log *self)
{
    return self->due != 0;
}

void faults_forgive(fault_log *self)
{
    self->due = 0;
}

vecenv_status faults_raise(fault_log *self, uint64_t id)
{
    pool_context *context = self->context;
    const vecenv_fault *fault = faults_get(self, id);
    fault = fault ? fault : faults_get(self, self->count);
    self->due = 0;
    self->awaits_reset = true;
    result_set_failed_by(self->result, fault->id);
    if (fault->restarted || context->op == VECENV_OP_START ||
        fault->status == VECENV_E_SERVER_LOST) {
        return fail(context, fault->status, "%s", fault->message);
    }
    return fail(context, VECENV_E_RESTART_LIMIT,
                "worker %u has used up max_restarts=%u with no finished episode or 100 steps "
                "between its deaths. Fix the env, or raise max_restarts. The last fault: %s",
                fault->worker, context->config.max_restarts, fault->message);
}

vecenv_status faults_raise_due(fault_log *self)
{
    return faults_raise(self, self->due);
}

bool faults_await_reset(const fault_log *self)
{
    return self->awaits_reset;
}

void faults_end_wait(fault_log *self)
{
    self->awaits_reset = false;
}
