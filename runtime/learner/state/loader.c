#include "runtime/learner/state/loader.h"

#include <stdlib.h>

#include "runtime/learner/recovery/events.h"
#include "runtime/learner/state/format.h"
#include "runtime/os/resources.h"
#include "runtime/protocol/describe.h"

/* Why an env that kept its episode is not exact, apart from what it lacks by name. */
typedef enum doubt { DOUBT_OPTIONS, DOUBT_CALL, DOUBT_DRAWS, DOUBT_UNDECLARED, DOUBTS } doubt;

static const char *const doubt_texts[DOUBTS] = {
    [DOUBT_OPTIONS] = "was saved with other options",
    [DOUBT_CALL] = "was loaded without a call that wrote to something, and so is not repeated",
    [DOUBT_DRAWS] = "may go on with other numbers from the global generators of NumPy and "
                    "`random`, which come back only with a whole worker that is packed as it was. "
                    "Draw from `self.np_random` instead",
    [DOUBT_UNDECLARED] = "is not known to be exact, since it may keep state outside its "
                         "attributes. If it does not, set `vecenv_complete = True` on the env and "
                         "its wrappers"};

struct loader {
    state_parts *parts;
    bool allows_loss;
    vecenv_buffer bytes;
    saved_pool saved;
    saved_env *sources; /* the state's envs */

    /* A cell for each env of the pool */
    const saved_env **envs;  /* NULL for one that is left alone */
    vecenv_bytes *arguments; /* its state until the jobs are encoded, and later its verdict */
    uint8_t *mask;
    uint8_t *tasks;
    uint8_t *exact;

    uint8_t *deaths; /* for each worker */
    uint32_t lost_count;
    text first_loss;
    text first_death;
    text missing; /* of the first env that lacks something by name */
    /* For each doubt, the first env that has it, plus one */
    uint32_t doubted[DOUBTS];
};

/* All that the result does not need. */
static void free_state(loader *self)
{
    vecenv_buffer_free(&self->bytes);
    free(self->sources);
    free((void *)self->envs);
    free(self->arguments);
    self->sources = NULL;
    self->envs = NULL;
    self->arguments = NULL;
}

void loader_free(loader *self)
{
    if (self) {
        free_state(self);
        free(self->mask);
        free(self->tasks);
        free(self->exact);
        free(self->deaths);
    }
    free(self);
}

vecenv_bytes loader_extra(const loader *self)
{
    return self->saved.extra;
}

/* Checking */

static vecenv_status check_pool(const loader *self, const vecenv_request *request)
{
    static const char *const modes[] = {"next-step", "same-step", "no"};
    static const char *const spaces[] = {"observation_space", "action_space"};
    pool_context *context = self->parts->context;
    const saved_pool *saved = &self->saved;
    for (size_t i = 0; i < 2; i++) {
        if (!have_same_value(saved->description, slots_description(self->parts->slots),
                             spaces[i])) {
            return fail(context, VECENV_E_INVALID, "the state is of envs with another %s",
                        spaces[i]);
        }
    }
    if (saved->autoreset != context->config.autoreset) {
        return fail(context, VECENV_E_INVALID,
                    "the state is of a pool with %s autoreset, and this has %s autoreset",
                    modes[saved->autoreset], modes[context->config.autoreset]);
    }
    if (saved->env_count != request->env_count && !(request->env_ids && saved->env_count == 1)) {
        return fail(context, VECENV_E_INVALID, "the state has %zu env%s, but %s %zu%s",
                    saved->env_count, plural(saved->env_count),
                    request->env_ids ? "env_ids names" : "the pool has", request->env_count,
                    request->env_ids ? "" : "; name the envs to load it into with env_ids");
    }
    return VECENV_OK;
}

static vecenv_status check_env(const loader *self, uint32_t env, const saved_env *saved)
{
    pool_context *context = self->parts->context;
    const char *name = parts_name(self->parts, env);
    bool is_sealed = read_typed(&(vecenv_bytes){saved->state.data, saved->state.size},
                                VECENV_BINARY, &(vecenv_value){0});
    if (self->mask[env]) {
        return fail(context, VECENV_E_INVALID, "env %u is named more than once", env);
    }
    if (strcmp(saved->name, name) != 0) {
        text both = {0};
        say_printable(&both, name);
        say(&both, ", but its state is of ");
        say_printable(&both, saved->name);
        return fail(context, VECENV_E_INVALID, "env %u is %s", env, both.data);
    }
    if (is_sealed != context->is_remote) {
        return fail(context, VECENV_E_INVALID, "%s",
                    is_sealed ? "the state was saved through a server, and only a server with the "
                                "same --seal key can open it"
                              : "the state was saved by a local pool, and a server loads only what "
                                "a server has sealed");
    }
    if (saved->is_lost && !self->allows_loss) {
        return fail(context, VECENV_E_RESTORE,
                    "env %u cannot be brought back, since its episode could not be saved. Nothing "
                    "was loaded. With strict=False it is truncated.",
                    env);
    }
    return VECENV_OK;
}

static bool allocate(loader *self)
{
    const vecenv_config *config = &self->parts->context->config;
    self->sources = calloc(self->saved.env_count + 1, sizeof *self->sources);
    self->envs = (const saved_env **)calloc(config->num_envs, sizeof(saved_env *));
    self->arguments = calloc(config->num_envs, sizeof *self->arguments);
    self->mask = calloc(config->num_envs, 1);
    self->tasks = calloc(config->num_envs, 1);
    self->exact = malloc(config->num_envs);
    self->deaths = calloc(config->num_workers, 1);
    if (self->exact) {
        memset(self->exact, 1, config->num_envs);
    }
    return self->sources && self->envs && self->arguments && self->mask && self->tasks &&
           self->exact && self->deaths;
}

static vecenv_status assign_envs(loader *self, const vecenv_request *request)
{
    vecenv_bytes in = self->saved.envs;
    saved_env *next = self->sources;
    do {
        if (!format_take_env(&in, next) || next->row.size != slots_row_size(self->parts->slots)) {
            return fail(self->parts->context, VECENV_E_INVALID,
                        "the state is damaged: a part of an env is missing");
        }
    } while (++next < self->sources + self->saved.env_count);
    for (size_t i = 0; i < request->env_count; i++) {
        uint32_t env = request->env_ids ? request->env_ids[i] : (uint32_t)i;
        const saved_env *own = &self->sources[self->saved.env_count > 1 ? i : 0];
        vecenv_status status = check_env(self, env, own);
        if (status != VECENV_OK) {
            return status;
        }
        self->envs[env] = own;
        self->arguments[env] = own->state;
        self->mask[env] = 1;
        self->tasks[env] = TASK_RUN;
    }
    return VECENV_OK;
}

vecenv_status loader_new(state_parts *parts, vecenv_request *request, loader **out)
{
    pool_context *context = parts->context;
    loader *self = *out = calloc(1, sizeof *self);
    if (self) {
        self->parts = parts;
        self->allows_loss = request->allows_loss;
        buffer_append(&self->bytes, request->state.data, request->state.size);
    }
    if (!self || self->bytes.failed) {
        return fail_too_large(context);
    }
    text problem = {0};
    if (!format_open(buffer_bytes(&self->bytes), &self->saved, &problem)) {
        return fail(context, VECENV_E_INVALID, "the state %s", problem.data);
    }
    vecenv_status status = check_pool(self, request);
    if (status == VECENV_OK) {
        status = allocate(self) ? assign_envs(self, request) : fail_too_large(context);
    }
    uint32_t count = context->config.num_envs;
    *request = (vecenv_request){.size = sizeof *request,
                                .op = VECENV_OP_LOAD,
                                .mask = request->env_count < count ? self->mask : NULL,
                                .arguments = self->arguments,
                                .argument_count = count,
                                .env_count = count};
    return status;
}

/* With the workers */

bool loader_plan(const loader *self, const job *work)
{
    worker_span span = job_span(work);
    bool any = false;
    for (uint32_t i = 0; i < span.env_count; i++) {
        job_tasks(work)[i] = self->tasks[span.first_env + i];
        any |= job_tasks(work)[i] != TASK_SKIP;
    }
    return any;
}

/* First the env at work does without its episode, then all of them do, and then none is loaded. */
void loader_note_death(loader *self, const job *work, const notice *death, vecenv_bytes stack)
{
    worker_span span = job_span(work);
    if (is_death_from_outside(death)) {
        return;
    }
    uint8_t deaths = ++self->deaths[span.worker];
    bool has_culprit = deaths == 1 && (uint32_t)death->env < span.env_count;
    for (uint32_t i = 0; i < span.env_count; i++) {
        uint8_t *task = &self->tasks[span.first_env + i];
        if (*task != TASK_SKIP && (!has_culprit || i == (uint32_t)death->env)) {
            *task = deaths > 2 ? TASK_SKIP : TASK_WITHOUT_EPISODE;
        }
    }
    if (self->first_death.size == 0 && death->cause == CAUSE_UNSAFE_REPLAY) {
        say(&self->first_death, "was stopped in its replay before it %.*s", (int)stack.size,
            (const char *)stack.data);
    } else if (self->first_death.size == 0) {
        say(&self->first_death, "ended its worker as it was being loaded");
    }
}

static void say_bytes_printable(text *out, vecenv_value given)
{
    text copy = {0};
    say(&copy, "%.*s", (int)(given.size < TEXT_SIZE ? given.size : TEXT_SIZE),
        (const char *)given.data);
    say_printable(out, copy.data);
}

static void note_loss(loader *self, uint32_t env, vecenv_value reason)
{
    if (self->lost_count++ > 0) {
        return;
    }
    say(&self->first_loss, "env %u ", env);
    if (self->tasks[env] == TASK_RUN) {
        say_bytes_printable(&self->first_loss, reason);
    } else {
        say_printable(&self->first_loss, self->first_death.data);
    }
}

static void note_missing(loader *self, uint32_t env, vecenv_bytes verdict)
{
    vecenv_bytes names;
    vecenv_value name;
    if (self->missing.size > 0 || !vecenv_find(verdict, "missing", &names) ||
        !read_typed(&names, VECENV_LIST, &name)) {
        return;
    }
    while (read_typed(&names, VECENV_BINARY, &name)) {
        say(&self->missing, self->missing.size ? ", " : "env %u was loaded without ", env);
        say_bytes_printable(&self->missing, name);
    }
}

static void note_doubt(loader *self, uint32_t env, vecenv_bytes verdict)
{
    vecenv_value has_other_draws = {0};
    find_typed(verdict, "other_draws", VECENV_BOOLEAN, &has_other_draws);
    doubt own = self->saved.options != self->parts->options ? DOUBT_OPTIONS
                : self->envs[env]->lacks_call               ? DOUBT_CALL
                : has_other_draws.integer                   ? DOUBT_DRAWS
                                                            : DOUBT_UNDECLARED;
    if (self->doubted[own] == 0 || env < self->doubted[own]) {
        self->doubted[own] = env + 1;
    }
}

/* `verdict` is empty for an env that was given up. */
static void finish_env(loader *self, const job *work, uint32_t env, vecenv_bytes verdict)
{
    const state_parts *parts = self->parts;
    const saved_env *saved = self->envs[env];
    vecenv_value reason = {.data = ""};
    vecenv_value is_exact = {0};
    bool is_lost = verdict.size == 0 || find_typed(verdict, "lost", VECENV_BINARY, &reason);
    find_typed(verdict, "exact", VECENV_BOOLEAN, &is_exact);
    self->exact[env] =
        is_exact.integer && !saved->lacks_call && self->saved.options == parts->options;
    if (is_lost) {
        note_loss(self, env, reason);
    } else if (!self->exact[env]) {
        note_doubt(self, env, verdict);
    }
    note_missing(self, env, verdict);
    slots_write_row(parts->slots, env, job_slot(work), saved->row);
    episodes_set_state(parts->episodes, env,
                       is_lost && saved->episode == ENV_RUNNING ? ENV_CUT : saved->episode);
}

void loader_finish_job(loader *self, job *work)
{
    worker_span span = job_span(work);
    vecenv_bytes in = buffer_bytes(job_records(work));
    memset(self->arguments + span.first_env, 0, span.env_count * sizeof *self->arguments);
    for (record next; record_take(&in, &next);) {
        if (next.part == VECENV_PART_VALUE) {
            self->arguments[span.first_env + next.env] = next.value;
        } else if (next.part == VECENV_PART_ERROR) {
            /* A server has refused the state, so the env is as it was. */
            jobs_leave_out(self->parts->jobs, span.first_env + next.env);
        }
    }
    for (uint32_t env = span.first_env; env < span.end_env; env++) {
        if (jobs_selected(self->parts->jobs)[env]) {
            finish_env(self, work, env, self->arguments[env]);
        }
    }
}

/* The result */

typedef struct ranked_env {
    int64_t rank;
    int64_t env;
} ranked_env;

static int compare_ranks(const void *first, const void *second)
{
    const ranked_env *one = first;
    const ranked_env *other = second;
    return one->rank != other->rank ? (one->rank > other->rank) - (one->rank < other->rank)
                                    : (one->env > other->env) - (one->env < other->env);
}

/* The envs that recv had yet to return are ready again, in their order. */
static void put_out_again(const loader *self)
{
    vecenv_buffer out = {0};
    for (uint32_t env = 0; env < self->parts->context->config.num_envs; env++) {
        if (self->envs[env] && self->envs[env]->rank != NOT_OUT) {
            buffer_append(&out, &(ranked_env){self->envs[env]->rank, env}, sizeof(ranked_env));
        }
    }
    if (out.size > 0) {
        qsort(out.data, out.size / sizeof(ranked_env), sizeof(ranked_env), compare_ranks);
    }
    FOR_EACH (const ranked_env, next, &out) {
        out.failed |= !ready_queue_add_env(self->parts->ready, (uint32_t)next->env);
    }
    if (out.failed) {
        break_out_of_memory(self->parts->context);
    }
    vecenv_buffer_free(&out);
}

/* Each only once in a pool's life. Names of what is missing say more than the last doubt does. */
static void warn_of_doubts(const loader *self)
{
    state_parts *parts = self->parts;
    for (int own = 0; own < (self->missing.size > 0 ? DOUBT_UNDECLARED : DOUBTS); own++) {
        if (self->doubted[own] > 0 && !(parts->told_doubts & 1U << own)) {
            parts->told_doubts |= 1U << own;
            text out = {0};
            say(&out, "env %u %s.", self->doubted[own] - 1, doubt_texts[own]);
            event_emit(parts->context, VECENV_EVENT_STATE_INCOMPLETE, &out);
        }
    }
}

vecenv_status loader_deliver(loader *self)
{
    state_parts *parts = self->parts;
    text *report = &self->first_loss;
    if (self->lost_count > 1) {
        say(report, "; %u envs are lost in all", self->lost_count);
    }
    /* Only once, since a search loads at every step. */
    if (self->missing.size > 0 && (self->lost_count > 0 || !parts->has_named_missing)) {
        parts->has_named_missing = true;
        say(report, report->size ? "; %s" : "%s", self->missing.data);
    }
    if (self->lost_count > 0 && !self->allows_loss) {
        return fail(parts->context, VECENV_E_RESTORE,
                    "%s. Reset the envs, or load with strict=False to have such episodes "
                    "truncated.",
                    report->data);
    }
    if (report->size > 0) {
        say(report, ".");
        event_emit(parts->context, VECENV_EVENT_STATE_INCOMPLETE, report);
    }
    warn_of_doubts(self);
    for (uint32_t env = 0; env < parts->context->config.num_envs; env++) {
        if (self->envs[env]) {
            result_set_latest_parts(parts->result, env, self->envs[env]->parts);
        }
    }
    result_commit_load(parts->result, self->exact);
    put_out_again(self);
    free_state(self);
    return VECENV_OK;
}
