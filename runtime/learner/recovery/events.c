#include "runtime/learner/recovery/events.h"

#include <stdlib.h>

#include "runtime/learner/recovery/fault_message.h"

enum { MAX_NAMED = 12 };

static void emit(const pool_context *context, vecenv_event_kind kind, const text *message,
                 vecenv_bytes stack)
{
    if (context->config.on_event) {
        char *frames = stack.size ? strndup((const char *)stack.data, stack.size) : NULL;
        vecenv_event event = {kind, message->data, frames ? frames : ""};
        context->config.on_event(context->config.event_context, &event);
        free(frames);
    }
}

void event_emit(const pool_context *context, vecenv_event_kind kind, const text *message)
{
    emit(context, kind, message, (vecenv_bytes){0});
}

static void say_unready(text *out, const pool_context *context, link_set *links, job_set *jobs)
{
    uint32_t count = 0;
    say(out, " Workers that are not ready:");
    for (uint32_t i = 0; i < context->config.num_workers; i++) {
        if (job_state_of(jobs_at(jobs, i)) != JOB_NONE && count++ < MAX_NAMED) {
            say(out, "%s %u%s", count > 1 ? "," : "", i,
                link_state_of(links_at(links, i)) == LINK_DOWN ? " (not yet begun)" : "");
        }
    }
    say(out, count > MAX_NAMED ? ", and %u more." : ".", count - MAX_NAMED);
}

static void report_stall(const pool_context *context, link_set *links, job_set *jobs,
                         const notice *news, vecenv_bytes stack)
{
    uint32_t worker = news->worker % context->config.num_workers;
    text out = {0};
    say_worker(&out, links_at(links, worker), news->pid);
    say(&out, " has been busy for ");
    say_duration(&out, news->seconds);
    say_where(&out, jobs_at(jobs, worker), news);
    say(&out, ", using %.0f%% of a core.", 100 * news->cpu_share);
    if (news->memory.total > 0) {
        say(&out, " Memory is short, which may be what slows it: ");
        say_bytes(&out, (double)news->memory.left);
        say(&out, " is left.");
    }
    if (context->op == VECENV_OP_START) {
        say_unready(&out, context, links, jobs);
    }
    say(&out, " Nothing was killed.");
    if (news->phase == VECENV_PHASE_START || news->phase == VECENV_PHASE_RESET ||
        news->phase == VECENV_PHASE_STEP) {
        say(&out, " Set %s_timeout to replace such a worker.",
            vecenv_phase_name((vecenv_phase)news->phase));
    }
    emit(context, VECENV_EVENT_STALL, &out, stack);
}

static void report_low_memory(const pool_context *context, const notice *news)
{
    const memory_facts *memory = &news->memory;
    text out = {0};
    say(&out, "memory will run out in about ");
    say_duration(&out, (double)memory->left / memory->growth);
    say(&out, ": its use grows by ");
    say_bytes(&out, memory->growth);
    say(&out, " a second, ");
    say_bytes(&out, (double)memory->left);
    say(&out, " is left, and ");
    say_capacity(&out, memory);
    if (news->env == NO_ENV) {
        say(&out, ". The workers are not the cause: look at the learner, or at other processes.");
    } else {
        say(&out, ". The workers are the cause, worker %d most of all. Look for a leak in the env.",
            news->env);
        say(&out, "%s",
            context->config.replay ? " Until then, vecenv will try to recycle them in time." : "");
    }
    event_emit(context, VECENV_EVENT_MEMORY_LOW, &out);
}

static void refuse_for_lack_of_room(pool_context *context, const notice *news)
{
    const memory_facts *memory = &news->memory;
    uint64_t built = (uint64_t)news->env;
    text out = {0};
    say(&out, "%u envs will not fit in memory. The first take ", context->config.num_envs);
    say_bytes(&out, (double)memory->held);
    say(&out, " each, so the rest need ");
    say_bytes(&out, (double)memory->held * (double)(context->config.num_envs - built));
    say(&out, ", but ");
    say_bytes(&out, (double)memory->left);
    say(&out, " is left; ");
    say_capacity(&out, memory);
    say(&out,
        ". About %llu would fit. Use fewer envs, or fewer workers so that envs share memory; or "
        "turn memory_check off to try anyway.",
        built + (unsigned long long)memory->left / memory->held);
    break_pool(context, fail(context, VECENV_E_MEMORY_BUDGET, "%s", out.data));
}

void event_refused(pool_context *context, const notice *news, vecenv_bytes reason)
{
    break_pool(context, fail(context, (vecenv_status)news->exit_code, "%.*s", (int)reason.size,
                             (const char *)reason.data));
}

void event_from_notice(pool_context *context, link_set *links, job_set *jobs, const notice *news,
                       vecenv_bytes stack, double *next_start_warning)
{
    if (news->kind == NOTICE_STALLED && context->op != VECENV_OP_START) {
        report_stall(context, links, jobs, news, stack);
    } else if (news->kind == NOTICE_STALLED && clock_now() >= *next_start_warning) {
        /* One message speaks for all the workers that are slow to start. */
        *next_start_warning = clock_now() + news->seconds / 2;
        report_stall(context, links, jobs, news, stack);
    } else if (news->kind == NOTICE_MEMORY_LOW) {
        report_low_memory(context, news);
    } else if (news->kind == NOTICE_REFUSED) {
        event_refused(context, news, stack);
    } else if (news->kind == NOTICE_NO_ROOM && !context->broken) {
        refuse_for_lack_of_room(context, news);
    }
}

void event_recycled(const pool_context *context, const worker_link *link, const notice *death,
                    const recovery_verdict *verdict)
{
    text out = {0};
    say_worker(&out, link, death->pid);
    say(&out, " was recycled, and nothing was lost. It held ");
    say_bytes(&out, (double)death->memory.held);
    say_pressure(&out, context, &death->memory);
    say(&out, ".");
    say_kept_files(&out, verdict);
    event_emit(context, VECENV_EVENT_RECYCLED, &out);
}

void event_files_kept(const pool_context *context, const worker_link *link,
                      const recovery_verdict *verdict)
{
    text out = {0};
    say_worker(&out, link, link_pid(link));
    say(&out, " has started.");
    say_kept_files(&out, verdict);
    event_emit(context, VECENV_EVENT_FILE_KEPT, &out);
}
