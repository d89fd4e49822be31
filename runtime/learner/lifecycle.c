#include "runtime/learner/lifecycle.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/learner/delivery.h"
#include "runtime/learner/dispatch.h"

static vecenv_status begin_start(vecenv_pool *pool, vecenv_status launched)
{
    if (launched == VECENV_OK && pool->has_workers) {
        dispatch_begin(pool, VECENV_OP_START);
    } else if (launched == VECENV_OK) {
        pool->context.op = VECENV_OP_START;
    }
    return launched;
}

vecenv_status vecenv_launch_program(vecenv_pool *pool, char *const *argv, char *const *envp)
{
    return begin_start(pool, supervisor_spawn(pool->supervisor, argv, envp));
}

vecenv_status vecenv_launch_fork(vecenv_pool *pool, pid_t (*fork_process)(void),
                                 vecenv_supervisor_fds *fds)
{
    vecenv_status status = supervisor_fork(pool->supervisor, fork_process, fds);
    return fds->socket >= 0 ? status : begin_start(pool, status);
}

vecenv_status vecenv_launch_in_learner(vecenv_pool *pool, vecenv_worker_spec *spec)
{
    pool_context *context = &pool->context;
    *spec = (vecenv_worker_spec){
        .segment = fcntl(pool_segment_descriptor(pool->segment), F_DUPFD_CLOEXEC, 0),
        .stacks = -1,
        .num_workers = 1,
        .env_count = context->config.num_envs};
    if (spec->segment < 0) {
        return break_pool(context,
                          fail(context, VECENV_E_SYSTEM,
                               "could not create the pool's descriptors: %s", strerror(errno)));
    }
    notice spawned = {.kind = NOTICE_SPAWNED, .pid = context->owner};
    counters_take_notice(pool_segment_control(pool->segment), 1, &spawned);
    link_admit(links_at(pool->links, 0), &spawned, (vecenv_bytes){0});
    return begin_start(pool, VECENV_OK);
}

void vecenv_lend_thread(vecenv_pool *pool)
{
    if (pool->context.op != VECENV_OP_NONE) {
        timing_enter(pool->timing);
    }
}

/* Beside the library, as in a wheel; or in the bin beside its lib; or else on the PATH. */
static void find_program(const char *name, char path[PATH_MAX])
{
    static const char *const places[] = {"", "../bin/", "../../bin/"};
    char library[PATH_MAX];
    Dl_info info;
    if (dladdr(places, &info) && info.dli_fname && realpath(info.dli_fname, library)) {
        int folder = (int)(strrchr(library, '/') - library);
        for (size_t i = 0; i < sizeof places / sizeof places[0]; i++) {
            snprintf(path, PATH_MAX, "%.*s/%s%s", folder, library, places[i], name);
            if (access(path, X_OK) == 0) {
                return;
            }
        }
    }
    snprintf(path, PATH_MAX, "%s", name);
}

vecenv_status vecenv_launch_native(vecenv_pool *pool, const char *program, char *const *envp)
{
    char path[PATH_MAX];
    if (program && !pool->context.is_remote) {
        snprintf(path, sizeof path, "%s", program);
    } else {
        find_program(pool->context.is_remote ? "vecenv-gateway" : "vecenv-worker", path);
    }
    char flag[] = "--supervise";
    return vecenv_launch_program(pool, (char *const[]){path, flag, NULL}, envp);
}

void shutdown_begin(vecenv_pool *pool, double grace)
{
    pool->is_put_back = false;
    pool->finished = VECENV_OP_NONE;
    pool->context.op = VECENV_OP_SHUTDOWN;
    if (pool->supervisor) {
        bool has_discarded = pool->links && links_count(pool->links, LINK_DISCARDED) > 0;
        supervisor_begin_shutdown(pool->supervisor, grace, pool->is_abandoned || has_discarded);
    }
}

vecenv_status shutdown_wait(vecenv_pool *pool, double timeout)
{
    if (pool->supervisor && !supervisor_await_exit(pool->supervisor, timeout)) {
        return fail(&pool->context, VECENV_PENDING, "the workers are still closing");
    }
    delivery_close(pool);
    if (pool->slots) {
        slots_unmap(pool->slots);
        pool_segment_release(pool->segment);
    }
    pool->has_workers = false;
    pool->context.op = VECENV_OP_NONE;
    return VECENV_OK;
}

void vecenv_close(vecenv_pool *pool)
{
    if (!pool) {
        return;
    }
    if (is_owner(&pool->context)) {
        if (pool->context.op != VECENV_OP_SHUTDOWN) {
            shutdown_begin(pool, 0);
        }
        shutdown_wait(pool, VECENV_FOREVER);
    }
    delivery_close(pool);
    pool_free(pool);
}
