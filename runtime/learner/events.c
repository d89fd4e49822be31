/* Words for what the supervisor reports short of a death. */
#include <stdlib.h>

#include "ipc/clock.h"
#include "runtime/learner/pool.h"

enum { MAX_NAMED = 12 };

static void emit(const vecenv_pool *pool, vecenv_event_kind kind, const text *message,
                 vecenv_bytes stack)
{
    if (pool->config.on_event) {
        char *frames = stack.size ? strndup((const char *)stack.data, stack.size) : NULL;
        vecenv_event event = {kind, message->data, frames ? frames : ""};
        pool->config.on_event(pool->config.event_context, &event);
        free(frames);
    }
}

static void say_unready(text *out, const vecenv_pool *pool)
{
    uint32_t count = 0;
    say(out, " Workers that are not ready:");
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        if (pool->links[i].owes && count++ < MAX_NAMED) {
            say(out, "%s %u%s", count > 1 ? "," : "", i,
                pool->links[i].state == LINK_DOWN ? " (not yet begun)" : "");
        }
    }
    say(out, count > MAX_NAMED ? ", and %u more." : ".", count - MAX_NAMED);
}

static void report_stall(vecenv_pool *pool, const worker_link *link, const notice *news,
                         vecenv_bytes stack)
{
    if (pool->op == VECENV_OP_START) {
        /* One message speaks for all the workers that are slow to start. */
        if (clock_now() < pool->next_start_warning) {
            return;
        }
        pool->next_start_warning = clock_now() + news->seconds / 2;
    }
    text out = {0};
    say_worker(&out, link, news->pid);
    say(&out, " has been busy for ");
    say_duration(&out, news->seconds);
    say_where(&out, link, news);
    say(&out, ", using %.0f%% of a core.", 100 * news->cpu_share);
    if (news->memory.total > 0) {
        say(&out, " Memory is short, which may be what slows it: ");
        say_bytes(&out, (double)news->memory.left);
        say(&out, " is left.");
    }
    if (pool->op == VECENV_OP_START) {
        say_unready(&out, pool);
    }
    say(&out, " Nothing was killed.");
    if (news->phase == VECENV_PHASE_START || news->phase == VECENV_PHASE_RESET ||
        news->phase == VECENV_PHASE_STEP) {
        say(&out, " Set %s_timeout to replace such a worker.",
            vecenv_phase_name((vecenv_phase)news->phase));
    }
    emit(pool, VECENV_EVENT_STALL, &out, stack);
}

static void report_low_memory(const vecenv_pool *pool, const notice *news)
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
            pool->config.replay ? " Until then, vecenv will try to recycle them in time." : "");
    }
    emit(pool, VECENV_EVENT_MEMORY_LOW, &out, (vecenv_bytes){0});
}

static void refuse_for_lack_of_room(vecenv_pool *pool, const notice *news)
{
    const memory_facts *memory = &news->memory;
    uint64_t built = (uint64_t)news->env;
    text out = {0};
    say(&out, "%u envs will not fit in memory. The first take ", pool->config.num_envs);
    say_bytes(&out, (double)memory->held);
    say(&out, " each, so the rest need ");
    say_bytes(&out, (double)memory->held * (double)(pool->config.num_envs - built));
    say(&out, ", but ");
    say_bytes(&out, (double)memory->left);
    say(&out, " is left; ");
    say_capacity(&out, memory);
    say(&out,
        ". About %llu would fit. Use fewer envs, or fewer workers so that envs share memory; or "
        "turn memory_check off to try anyway.",
        built + (unsigned long long)memory->left / memory->held);
    pool_break(pool, pool_fail(pool, VECENV_E_MEMORY_BUDGET, "%s", out.data));
}

void event_from_notice(vecenv_pool *pool, const worker_link *link, const notice *news,
                       vecenv_bytes stack)
{
    if (news->kind == NOTICE_STALLED) {
        report_stall(pool, link, news, stack);
    } else if (news->kind == NOTICE_MEMORY_LOW) {
        report_low_memory(pool, news);
    } else if (news->kind == NOTICE_NO_ROOM && !pool->broken) {
        refuse_for_lack_of_room(pool, news);
    }
}

void event_recycled(vecenv_pool *pool, const worker_link *link)
{
    const notice *death = &link->recovery.recycled;
    text out = {0};
    say_worker(&out, link, death->pid);
    say(&out, " was recycled, and nothing was lost. It held ");
    say_bytes(&out, (double)death->memory.held);
    say_pressure(&out, pool, &death->memory);
    say(&out, ".");
    say_kept_files(&out, &link->recovery.verdict);
    emit(pool, VECENV_EVENT_RECYCLED, &out, (vecenv_bytes){0});
}

void event_files_kept(vecenv_pool *pool, const worker_link *link)
{
    text out = {0};
    say_worker(&out, link, link->pid);
    say(&out, " has started.");
    say_kept_files(&out, &link->recovery.verdict);
    emit(pool, VECENV_EVENT_FILE_KEPT, &out, (vecenv_bytes){0});
}
