/* vecenv-server logs one line for each event to stderr, with a client's text escaped.
 *
 * It logs `ready on ENDPOINT` once it has built one of each env. SIGTERM or Ctrl-C closes the envs
 * and ends it, and a second one kills them. It binds only to TCP. Flags cannot be abbreviated.
 *
 * - `--env module:factories` names a list with a factory for each env of the client's batch. Native
 *   envs need no Python, and a plug-in's `first_env` counts within its server.
 * - In `--option`, text that reads as another type or begins with a bracket needs quotes, as in
 *   `'KEY="[a]"'`.
 * - `--allow-call '*'` lets a client do whatever the env's public methods can.
 * - A worker's journal is kept to half of `--max-message`. If its checkpoints do not fit in the
 *   rest, its death truncates its episodes.
 * - A learner that is only busy does not run into `--client-timeout`.
 * - `--python` must have this release of vecenv. After pip, it defaults to pip's interpreter.
 */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "net/server/server.h"
#include "net/wire/libzmq.h"

static const double busy_tick = 0.02;
static const double idle_tick = 1;
/* The clock runs on while the server is stopped, which must not count as its clients' silence. */
static const double longest_counted_tick = 0.25;

/* Before any thread exists, so that all inherit the mask. */
static int watch_signals(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    int descriptor = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    sigaddset(&signals, SIGPIPE);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signal(SIGCHLD, SIG_DFL);
    return descriptor;
}

static bool take_signal(int signals)
{
    struct signalfd_siginfo info;
    return read(signals, &info, sizeof info) > 0;
}

static bool choose_secret(server *self, text *problem)
{
    const char *file = self->options.seal_file ? self->options.seal_file : self->options.key_file;
    if (file) {
        return keys_read_one(file, KEY_SECRET, &self->secret, problem);
    }
    text reason = {0};
    if (!keys_read_users_own(&self->secret, &reason)) {
        log_line("%s; without --seal, no later server can replay this one's envs", reason.data);
        randombytes_buf(&self->secret, sizeof self->secret);
    }
    return true;
}

/* So that a misspelt env stops the server, and not its first client. */
static bool try_env(server *self, const char *env, int signals, text *problem)
{
    vecenv_pool *pool;
    opening wanted = {.env = env, .num_envs = 1, .entropy = {(const uint8_t *)"", 0}};
    vecenv_status status = pool_launch_for(&self->options, &wanted, NULL, &pool);
    if (status == VECENV_OK) {
        do {
            status = vecenv_wait(pool, busy_tick);
            self->is_stopping = take_signal(signals);
        } while (status == VECENV_PENDING && !self->is_stopping);
    }
    bool is_good = status == VECENV_OK || status == VECENV_PENDING;
    if (!is_good) {
        say(problem, "cannot run %s: %s", env, vecenv_error_message(pool));
    }
    if (!is_good && !env_is_native(env) && status != VECENV_E_ENV) {
        say(problem, " (--python, now %s, must name an interpreter that has vecenv %s)",
            self->options.python, VECENV_VERSION);
    }
    vecenv_close(pool);
    return is_good;
}

static bool start(server *self, void *context, int signals, text *problem)
{
    const server_options *options = &self->options;
    if (!context || signals < 0 || self->wakeup_fd < 0) {
        say(problem, "it has no descriptors to spare");
        return false;
    }
    bool is_good = auth_bind(self, context, problem) && choose_secret(self, problem) &&
                   (!options->metrics || http_start(self, problem));
    for (size_t i = 0;
         is_good && !options->skips_check && !self->is_stopping && i < name_count(&options->envs);
         i++) {
        is_good = try_env(self, name_at(&options->envs, i), signals, problem);
    }
    if (is_good && !self->is_stopping) {
        char endpoint[256] = "";
        zmq_getsockopt(self->router.socket, ZMQ_LAST_ENDPOINT, endpoint,
                       &(size_t){sizeof endpoint});
        log_line("ready on %s with %s, for %s", endpoint, name_at(&options->envs, 0),
                 options->key_file      ? "the listed keys"
                 : options->is_insecure ? "anyone"
                                        : "this machine's users");
    }
    return is_good;
}

/* Clients are told at once, so they can move their envs while the ones here close. */
static void stop(server *self)
{
    log_line(self->is_stopping ? "killing the workers" : "shutting down");
    for (session *own = self->sessions; own; own = own->next) {
        if (own->state == SESSION_RUNNING) {
            session_refuse(own, "unknown_pool", "the server is shutting down");
        } else {
            session_end(own, self->is_stopping ? -1 : 0, "");
        }
    }
    self->is_stopping = true;
}

static void tick(server *self, double elapsed)
{
    for (session **place = &self->sessions; *place;) {
        session *next = (*place)->next;
        if (session_tick(*place, elapsed)) {
            *place = next;
        } else {
            place = &(*place)->next;
        }
    }
}

static void serve(server *self, int signals)
{
    enum { ROUTER, AUTH, WAKEUP, SIGNALS, INPUT, COUNT };
    struct pollfd watched[COUNT] = {{self->router.descriptor, POLLIN, 0},
                                    {self->auth.descriptor, POLLIN, 0},
                                    {self->wakeup_fd, POLLIN, 0},
                                    {signals, POLLIN, 0},
                                    {self->options.stops_at_eof ? STDIN_FILENO : -1, POLLIN, 0}};
    pthread_mutex_lock(&self->lock);
    for (double ticked = clock_now(); !self->is_stopping || self->sessions;) {
        double left = ticked + (self->sessions ? busy_tick : idle_tick) - clock_now();
        struct timespec pause =
            clock_timespec(self->router.has_input || self->auth.has_input ? 0 : later(left, 0));
        pthread_mutex_unlock(&self->lock);
        ppoll(watched, COUNT, &pause, NULL);
        pthread_mutex_lock(&self->lock);
        self->router.has_input |= watched[ROUTER].revents != 0;
        if (watched[WAKEUP].revents) {
            eventfd_read(self->wakeup_fd, &(eventfd_t){0});
        }
        if (watched[SIGNALS].revents && take_signal(signals)) {
            stop(self);
        }
        if (watched[INPUT].revents && read(STDIN_FILENO, (char[256]){0}, 256) <= 0) {
            watched[INPUT].fd = -1;
            if (!self->is_stopping) {
                stop(self);
            }
        }
        if (watched[AUTH].revents || self->auth.has_input) {
            auth_answer(self);
        }
        server_read_socket(self);
        double now = clock_now();
        if (now - ticked >= busy_tick) {
            tick(self, sooner(now - ticked, longest_counted_tick));
            ticked = now;
        }
    }
    pthread_mutex_unlock(&self->lock);
}

static int fail_over(const text *problem)
{
    fprintf(stderr, "vecenv-server: %s\n", problem->data);
    return EXIT_FAILURE;
}

static int generate_keys(const char *name)
{
    text problem = {0};
    if (!keys_generate(name, &problem)) {
        return fail_over(&problem);
    }
    printf("Wrote %s.key, which must stay secret, and %s.pub.\n", name, name);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    static server self = {.lock = PTHREAD_MUTEX_INITIALIZER, .auth = {.descriptor = -1}};
    int outcome = options_read(&self.options, argc, argv);
    if (outcome != EXIT_GO_ON) {
        return outcome;
    }
    text problem = {0};
    if (!libzmq_load(self.options.libzmq, &problem)) {
        return fail_over(&problem);
    }
    if (self.options.new_keys) {
        return generate_keys(self.options.new_keys);
    }
    int signals = watch_signals();
    void *context = transport_start();
    self.wakeup_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (start(&self, context, signals, &problem)) {
        serve(&self, signals);
        log_line("stopped");
        outcome = EXIT_SUCCESS;
    } else {
        outcome = fail_over(&problem);
    }
    zsocket_close(&self.auth);
    zsocket_close(&self.router);
    zmq_ctx_term(context);
    return outcome;
}
