/* Each env's place in its episode: what it is to do next, and what its worker's death costs it. */
#include "runtime/learner/pool.h"

enum { STEPS_TO_PROVE_HEALTH = 100 };

static bool resets_next_step(const vecenv_pool *pool)
{
    return pool->config.autoreset == VECENV_AUTORESET_NEXT_STEP;
}

static bool resets_same_step(const vecenv_pool *pool)
{
    return pool->config.autoreset == VECENV_AUTORESET_SAME_STEP;
}

static bool has_finished(const vecenv_pool *pool, const worker_link *link, uint32_t env)
{
    const slot *out = &pool->slots[link->slot];
    return out->terminated[env] || out->truncated[env];
}

/* In the request under way, though by a worker that is gone. */
static bool has_stepped(const vecenv_pool *pool, uint32_t env)
{
    return pool->states[env] == ENV_ENDED || pool->states[env] == ENV_STEPPED;
}

static enum env_task task_of(const vecenv_pool *pool, const worker_link *link, uint32_t env)
{
    if (!pool->selected[env]) {
        return TASK_SKIP;
    }
    if (link->op != VECENV_OP_STEP) {
        return link->op == VECENV_OP_RESET ? TASK_RESET : TASK_RUN;
    }
    switch (pool->states[env]) {
    case ENV_DONE:
        return TASK_RESET;
    case ENV_STEPPED:
        return TASK_SKIP;
    case ENV_LOST:
    case ENV_ENDED:
        return resets_same_step(pool) ? TASK_REOPEN : TASK_SKIP;
    default:
        return TASK_RUN;
    }
}

/* The usual case has loops of its own, which the compiler turns into vector code. */
static bool is_plain_step(const worker_link *link)
{
    return link->op == VECENV_OP_STEP && !link->disturbed;
}

bool episodes_plan(vecenv_pool *pool, worker_link *link)
{
    uint8_t *restrict tasks = link_tasks(link);
    const uint8_t *states = pool->states + link->first_env;
    const uint8_t *selected = pool->selected + link->first_env;
    if (is_plain_step(link)) {
        for (size_t i = 0, count = link->env_count; i < count; i++) {
            uint8_t task = states[i] == ENV_DONE ? TASK_RESET : TASK_RUN;
            tasks[i] = selected[i] ? task : TASK_SKIP;
        }
        return true;
    }
    bool any = false;
    for (uint32_t i = 0; i < link->env_count; i++) {
        tasks[i] = (uint8_t)task_of(pool, link, link->first_env + i);
        any |= tasks[i] != TASK_SKIP;
    }
    return any;
}

/* Finishes a row that its worker did not step, from the last good slot. */
static void carry_over(vecenv_pool *pool, const worker_link *link, uint32_t env,
                       bool with_observation, bool truncated)
{
    const slot *out = &pool->slots[link->slot];
    if (with_observation) {
        slots_copy_observation(pool, env, link->slot);
    }
    out->rewards[env] = 0;
    out->terminated[env] = 0;
    out->truncated[env] = truncated;
}

static void add_final_records(vecenv_pool *pool, worker_link *link, uint32_t env)
{
    vecenv_buffer *out = &link->records;
    size_t mark = record_begin(out, env - link->first_env, VECENV_PART_FINAL_OBSERVATION);
    space_write_row(&pool->observation, pool->slots[pool->good_slots[env]].observations, env,
                    buffer_bytes(&pool->histories[env].objects), out);
    record_end(out, mark);
    mark = record_begin(out, env - link->first_env, VECENV_PART_FINAL_INFO);
    write_header(out, VECENV_MAP, 0);
    record_end(out, mark);
    if (out->failed) {
        pool_out_of_memory(pool);
    }
}

static env_state truncate_lost(vecenv_pool *pool, worker_link *link, uint32_t env)
{
    carry_over(pool, link, env, !resets_same_step(pool), true);
    if (resets_same_step(pool)) {
        add_final_records(pool, link, env);
        return ENV_RUNNING;
    }
    /* With no autoreset, it goes on reporting the truncation until the caller resets it. */
    return resets_next_step(pool) ? ENV_DONE : ENV_LOST;
}

static void settle_env(vecenv_pool *pool, worker_link *link, uint32_t env)
{
    if (!pool->selected[env]) {
        if (pool->op != VECENV_OP_SEND) {
            carry_over(pool, link, env, true, false);
        }
        return;
    }
    env_history *history = &pool->histories[env];
    if (link_tasks(link)[env - link->first_env] != TASK_SKIP || has_stepped(pool, env)) {
        bool has_progressed =
            link->op == VECENV_OP_STEP && pool->states[env] != ENV_LOST &&
            (has_finished(pool, link, env) || ++history->new_steps >= STEPS_TO_PROVE_HEALTH);
        history->trust = trust_after(history->trust, has_progressed ? ON_PROGRESS : ON_ANSWERED);
    }
    if (link->op == VECENV_OP_STEP && pool->states[env] == ENV_LOST) {
        pool->states[env] = (uint8_t)truncate_lost(pool, link, env);
    } else {
        bool is_done = resets_next_step(pool) && has_finished(pool, link, env);
        pool->states[env] = is_done ? ENV_DONE : ENV_RUNNING;
    }
    history->is_lost = false;
    history->told_fault = history->untold_fault;
    history->untold_fault = 0;
    pool->faults_to_tell += history->told_fault != 0;
}

static void settle_plain_step(vecenv_pool *pool, const worker_link *link)
{
    const slot *out = &pool->slots[link->slot];
    const uint8_t *terminated = out->terminated + link->first_env;
    const uint8_t *truncated = out->truncated + link->first_env;
    uint8_t *restrict states = pool->states + link->first_env;
    const uint8_t *selected = pool->selected + link->first_env;
    uint8_t after_finish = resets_next_step(pool) ? ENV_DONE : ENV_RUNNING;
    for (size_t i = 0, count = link->env_count; i < count; i++) {
        uint8_t before = states[i];
        uint8_t after = (terminated[i] | truncated[i]) ? after_finish : ENV_RUNNING;
        states[i] = selected[i] ? after : before;
    }
}

/* A finished episode or a run of steps shows that a replacement is not in a crash loop. */
static void note_progress(vecenv_pool *pool, worker_link *link)
{
    bool stepped = false;
    for (uint32_t i = 0; i < link->env_count; i++) {
        if (link_tasks(link)[i] == TASK_RUN || has_stepped(pool, link->first_env + i)) {
            stepped = true;
            link->proved |= has_finished(pool, link, link->first_env + i);
        }
    }
    link->new_steps += stepped;
    link->proved |= link->new_steps >= STEPS_TO_PROVE_HEALTH;
    if (link->proved) {
        link_tell_supervisor(pool, link, (notice){.kind = NOTICE_HEALTHY});
    }
}

void episodes_settle(vecenv_pool *pool, worker_link *link)
{
    if (!link->proved && link->op == VECENV_OP_STEP) {
        note_progress(pool, link);
    }
    if (is_plain_step(link)) {
        settle_plain_step(pool, link);
        return;
    }
    link->disturbed = false;
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        settle_env(pool, link, env);
        const env_history *history = &pool->histories[env];
        link->disturbed |=
            pool->states[env] == ENV_LOST || history->untold_fault || history->trust != TRUSTED;
    }
}

void episodes_note_call(vecenv_pool *pool, const worker_link *link)
{
    for (uint32_t env = link->first_env; link->disturbed && env < link_end(link); env++) {
        env_history *history = &pool->histories[env];
        if (!history->is_lost) {
            history->trust = trust_after(history->trust, ON_ANSWERED);
        }
    }
}

void episodes_pause(vecenv_pool *pool, worker_link *link)
{
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        if (link_tasks(link)[env - link->first_env] == TASK_RUN) {
            bool has_ended = resets_same_step(pool) && has_finished(pool, link, env);
            pool->states[env] = has_ended ? ENV_ENDED : ENV_STEPPED;
        }
    }
    link->disturbed = true;
    link->planned = false;
}

/* Of a half-answered step, only those envs' records hold that will not step again. */
static void keep_stepped_records(const vecenv_pool *pool, worker_link *link)
{
    vecenv_bytes in = buffer_bytes(&link->records);
    size_t kept = 0;
    for (record next; record_take(&in, &next);) {
        if (has_stepped(pool, link->first_env + next.env)) {
            size_t size = sizeof(record_head) + next.value.size;
            memmove(link->records.data + kept, in.data - size, size);
            kept += size;
        }
    }
    link->records.size = kept;
}

static env_state state_after_loss(const vecenv_pool *pool, const worker_link *link, uint32_t env)
{
    env_state state = (env_state)pool->states[env];
    bool was_stepping = link->op == VECENV_OP_STEP && link->owes && link->planned &&
                        link_tasks(link)[env - link->first_env] == TASK_RUN;
    if (state == ENV_FRESH && !was_stepping) {
        return state;
    }
    if (pool->config.on_fault != VECENV_FAULT_RESTART) {
        return ENV_UNSEEN;
    }
    if (was_stepping && link->stepped && has_finished(pool, link, env)) {
        return ENV_ENDED;
    }
    bool was_mid_episode =
        state == ENV_FRESH || state == ENV_RUNNING ||
        (state == ENV_STEPPED && !(resets_next_step(pool) && has_finished(pool, link, env)));
    return was_mid_episode ? ENV_LOST : state;
}

void episodes_resume(vecenv_pool *pool, worker_link *link)
{
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        if (pool->histories[env].is_lost) {
            pool->states[env] = (uint8_t)state_after_loss(pool, link, env);
        }
    }
    link->planned = link->stepped = false;
    if (link->owes) {
        keep_stepped_records(pool, link);
    }
}

void episodes_forfeit(vecenv_pool *pool)
{
    result_drop_faults(pool);
    for (uint32_t env = 0; env < pool->config.num_envs; env++) {
        if (pool->selected[env]) {
            pool->states[env] = ENV_UNSEEN;
        }
    }
}
