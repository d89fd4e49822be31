/* Starting the supervisor, and seeing it out. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/learner/pool.h"

static const double shutdown_tick = 0.02;
static const double supervisor_patience = 5;

static vecenv_status launched(vecenv_pool *pool, pid_t pid, int error, const char *what)
{
    descriptor_close(&pool->supervisor_socket);
    if (error == ENOENT && pool->is_remote) {
        return pool_break(pool, pool_fail(pool, VECENV_E_SYSTEM,
                                          "vecenv was built without its network programs. Install "
                                          "libzmq3-dev and libsodium-dev, and then vecenv again."));
    }
    if (error) {
        return pool_break(pool, pool_fail(pool, VECENV_E_SYSTEM, "could not start %s: %s", what,
                                          strerror(error)));
    }
    pool->supervisor = pid;
    pool->op = VECENV_OP_START;
    if (!pool->is_remote) {
        dispatch_begin(pool, VECENV_OP_START);
    }
    return VECENV_OK;
}

vecenv_status vecenv_launch_program(vecenv_pool *pool, char *const *argv, char *const *envp)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    /* Out of the learner's group from its first instruction, so that no Ctrl-C reaches it. */
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    vecenv_supervisor_fds fds = VECENV_PROGRAM_FDS;
    pid_t pid = 0;
    int error = posix_spawn_file_actions_adddup2(&files, pool->supervisor_socket, fds.socket);
    if (!error) {
        error = posix_spawn_file_actions_adddup2(&files, pool->segment, fds.segment);
    }
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 34)
    /* The pool must not hold the learner's pipes, ports and locks open. */
    if (!error) {
        error = posix_spawn_file_actions_addclosefrom_np(&files, fds.segment + 1);
    }
#endif
    if (!error) {
        error = posix_spawnp(&pid, argv[0], &files, &attributes, argv, envp ? envp : environ);
    }
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return launched(pool, pid, error, argv[0]);
}

vecenv_status vecenv_launch_fork(vecenv_pool *pool, pid_t (*fork_process)(void),
                                 vecenv_supervisor_fds *fds)
{
    pid_t pid = fork_process();
    if (pid == 0) {
        setpgid(0, 0);
        descriptor_close(&pool->mailbox.socket);
        *fds = (vecenv_supervisor_fds){pool->supervisor_socket, pool->segment};
        pool->supervisor_socket = pool->segment = -1;
        return VECENV_OK;
    }
    *fds = (vecenv_supervisor_fds){-1, -1};
    return launched(pool, pid, pid < 0 ? errno : 0, "the supervisor");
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
    if (program && !pool->is_remote) {
        snprintf(path, sizeof path, "%s", program);
    } else {
        find_program(pool->is_remote ? "vecenv-gateway" : "vecenv-worker", path);
    }
    char flag[] = "--supervise";
    return vecenv_launch_program(pool, (char *const[]){path, flag, NULL}, envp);
}

vecenv_status vecenv_open(const vecenv_config *config, vecenv_pool **pool)
{
    vecenv_status status = vecenv_create(config, pool);
    if (status == VECENV_OK && !config->env && !config->servers) {
        status = pool_break(*pool, pool_fail(*pool, VECENV_E_INVALID, "the config names no env"));
    }
    if (status == VECENV_OK) {
        status = vecenv_launch_native(*pool, config->worker_program, NULL);
    }
    return status == VECENV_OK ? vecenv_wait(*pool, VECENV_FOREVER) : status;
}

/* Also false if the caller's own SIGCHLD handling has reaped it. */
static bool supervisor_lives(vecenv_pool *pool)
{
    if (pool->supervisor > 0 && waitpid(pool->supervisor, NULL, WNOHANG) != 0) {
        pool->supervisor = 0;
    }
    return pool->supervisor > 0;
}

/* Once its socket has closed, the pid may have been reaped and given to another process. */
static void signal_supervisor(vecenv_pool *pool, int signal_number)
{
    mailbox_exchange(&pool->mailbox);
    if (!pool->mailbox.peer_gone) {
        kill(pool->supervisor, signal_number);
    }
}

/* Whether a wait for the work in hand ran out, or a reset discarded that work. */
static bool is_overdue(const vecenv_pool *pool)
{
    bool any = pool->abandoned;
    for (uint32_t i = 0; pool->links && i < pool->config.num_workers; i++) {
        any |= pool->links[i].stale;
    }
    return any;
}

void shutdown_begin(vecenv_pool *pool, double grace)
{
    pool->is_put_back = false;
    pool->finished = VECENV_OP_NONE;
    pool->op = VECENV_OP_SHUTDOWN;
    pool->stalled = 0;
    pool->looked_at = clock_now();
    if (supervisor_lives(pool)) {
        notice news = {.kind = NOTICE_SHUTDOWN, .seconds = grace, .is_overdue = is_overdue(pool)};
        mailbox_post(&pool->mailbox, &news, sizeof news, (vecenv_bytes){0});
        if (mailbox_out_of_memory(&pool->mailbox)) {
            shutdown(pool->mailbox.socket, SHUT_WR);
        }
        signal_supervisor(pool, SIGCONT);
    }
}

vecenv_status shutdown_wait(vecenv_pool *pool, double timeout)
{
    double began = clock_now();
    while (supervisor_lives(pool)) {
        double now = clock_now();
        uint32_t notices = pool->header ? atomic_load(&pool->header->notices) : 0;
        pool->stalled += sooner(now - pool->looked_at, 2 * shutdown_tick);
        pool->stalled = notices == pool->notices_seen ? pool->stalled : 0;
        pool->notices_seen = notices;
        pool->looked_at = now;
        if (pool->stalled > supervisor_patience) {
            if (pool->mailbox.peer_gone) {
                break;
            }
            signal_supervisor(pool, SIGKILL);
            pool->stalled = 0;
        }
        mailbox_exchange(&pool->mailbox);
        if (timeout >= 0 && now - began >= timeout) {
            return pool_fail(pool, VECENV_PENDING, "the workers are still closing");
        }
        mailbox_wait(&pool->mailbox, -1, pool->mailbox.peer_gone ? 0.0005 : shutdown_tick);
    }
    pool->supervisor = 0;
    pool_release_shared(pool);
    pool->op = VECENV_OP_NONE;
    return VECENV_OK;
}
