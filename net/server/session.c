/* The life of one client's pool. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "ipc/clock.h"
#include "net/server/server.h"
#include "runtime/learner/lifecycle.h"

#define SERVED_MAIN "from vecenv._supervisor.served import main; main()"

/* Events that a client has yet to acknowledge, for each worker and for the pool. */
enum { MAX_KEPT_A_WORKER = 64, MAX_KEPT = 1024 };

bool env_is_native(const char *env)
{
    size_t size = strlen(env);
    return strncmp(env, "native/", strlen("native/")) == 0 ||
           (size > strlen(".so") && strcmp(env + size - strlen(".so"), ".so") == 0);
}

uint32_t workers_offered(const server_options *options, const char *env, uint32_t num_envs)
{
    uint32_t chosen = options->pool.num_workers;
    if (chosen == 0) {
        return vecenv_auto_workers(env_is_native(env) ? env : NULL, num_envs);
    }
    return chosen < num_envs ? chosen : num_envs;
}

/* For python/vecenv/_supervisor/served.py. */
static void write_python_options(const server_options *options, const opening *wanted,
                                 uint32_t num_workers, vecenv_buffer *out)
{
    container map = map_begin(out);
    map_string(map, "env", wanted->env);
    write_encoded(map_add(map, "options"), buffer_bytes(&options->env_options));
    container names = list_begin(map_add(map, "restart_on"));
    for (size_t i = 0; i < name_count(&options->restart_on); i++) {
        write_string(list_add(names), name_at(&options->restart_on, i));
    }
    map_integer(map, "num_envs", wanted->num_envs);
    map_integer(map, "num_workers", num_workers);
    map_integer(map, "first_env", wanted->first_env);
    map_integer(map, "seed", wanted->seed);
    map_span(map, "entropy", VECENV_BINARY, wanted->entropy);
    map_flag(map, "replay", wanted->replay);
    map_flag(map, "accelerate", options->pool.accelerate);
    if (options->gpus) {
        map_string(map, "gpus", options->gpus);
    }
}

static void log_event(void *owner, const vecenv_event *event)
{
    log_line("pool %llu: %s", owner ? (unsigned long long)((session *)owner)->number : 0,
             event->message);
}

vecenv_status pool_launch_for(const server_options *options, const opening *wanted, session *owner,
                              vecenv_pool **pool)
{
    bool is_native = env_is_native(wanted->env);
    vecenv_config config = options->pool;
    config.env = is_native ? wanted->env : NULL;
    config.num_envs = wanted->num_envs;
    config.num_workers = wanted->num_workers
                             ? wanted->num_workers
                             : workers_offered(options, wanted->env, wanted->num_envs);
    config.replay = wanted->replay;
    config.on_event = log_event;
    config.event_context = owner;
    vecenv_buffer for_python = {0};
    write_python_options(options, wanted, config.num_workers, &for_python);
    config.options = buffer_bytes(is_native ? &options->env_options : &for_python);
    *pool = NULL;
    vecenv_status status = for_python.failed
                               ? VECENV_E_NO_MEMORY
                               : pool_create(&config, wanted->generation, wanted->standbys, pool);
    vecenv_buffer_free(&for_python);
    if (status != VECENV_OK) {
        return status;
    }
    char *const python[] = {(char *)options->python, "-c", SERVED_MAIN, NULL};
    return is_native ? vecenv_launch_native(*pool, NULL, NULL)
                     : vecenv_launch_program(*pool, python, NULL);
}

static void *await_workers(void *argument)
{
    session *self = argument;
    server *owner = self->server;
    eventcount *learner_wakeup = &pool_segment_header(self->pool->segment)->learner_wakeup;
    for (bool is_running = true; is_running;) {
        uint32_t ticket = eventcount_prepare(learner_wakeup);
        pthread_mutex_lock(&owner->lock);
        relay_poll(self, false);
        is_running = self->state == SESSION_RUNNING;
        bool has_input = owner->router.has_input;
        pthread_mutex_unlock(&owner->lock);
        if (has_input) {
            eventfd_write(owner->wakeup_fd, 1);
        }
        if (is_running) {
            eventcount_wait(learner_wakeup, ticket, WAKE_ALL, 0);
        }
    }
    return NULL;
}

static void session_free(session *self)
{
    vecenv_close(self->pool);
    channel_free(&self->channel);
    loan_release(self->slots);
    free(self->workers);
    free(self);
}

session *session_open(server *owner, const opening *wanted, text *problem)
{
    session *self = calloc(1, sizeof *self);
    if (!self) {
        say(problem, "it has run out of memory");
        return NULL;
    }
    if (pool_launch_for(&owner->options, wanted, self, &self->pool) != VECENV_OK) {
        say(problem, "%s", vecenv_error_message(self->pool));
        session_free(self);
        return NULL;
    }
    segment_header *header = pool_segment_header(self->pool->segment);
    header->role = ROLE_SERVED;
    snprintf(header->env, sizeof header->env, "%s", wanted->env);
    self->replaces_lost_server = wanted->generation > 0;
    self->server = owner;
    self->number = ++owner->opened;
    self->seal = seal_for(&owner->secret, wanted->env);
    self->unannounced = vecenv_num_workers(self->pool);
    self->workers = calloc(self->unannounced, sizeof *self->workers);
    for (uint32_t i = 0; self->workers && i < self->unannounced; i++) {
        self->workers[i] =
            (relayed){.link = links_at(self->pool->links, i), .job = jobs_at(self->pool->jobs, i)};
    }
    self->next = owner->sessions;
    owner->sessions = self;
    /* The thread begins by waiting for the lock, so the caller can still finish the session. */
    self->has_thread =
        self->workers && pthread_create(&self->thread, NULL, await_workers, self) == 0;
    if (!self->has_thread) {
        say(problem, "it has run out of memory or of threads");
        session_end(self, -1, problem->data);
        return NULL;
    }
    return self;
}

static void tend(session *self)
{
    vecenv_pool *pool = self->pool;
    const channel *link = &self->channel;
    bool is_due = links_repair_if_due(pool->links);
    relay_poll(self, is_due || mailbox_has_backlog(supervisor_mailbox(pool->supervisor)));
    if (link->sent - link->acknowledged > MAX_KEPT + MAX_KEPT_A_WORKER * vecenv_num_workers(pool)) {
        session_refuse(self, "malformed", "too many messages have not been acknowledged");
    }
}

bool session_tick(session *self, double elapsed)
{
    if (self->state == SESSION_RUNNING) {
        tend(self);
    }
    self->silence += elapsed;
    if (self->silence > self->server->options.client_timeout) {
        session_end(self, 0, "its client has been silent for longer than --client-timeout");
    }
    if (self->state == SESSION_ENDING) {
        if (self->has_thread) {
            pthread_mutex_unlock(&self->server->lock);
            pthread_join(self->thread, NULL);
            pthread_mutex_lock(&self->server->lock);
        }
        self->has_thread = false;
        self->state = SESSION_CLOSING;
        self->pool->is_abandoned = !self->finishes_work;
        shutdown_begin(self->pool, self->grace);
    }
    if (self->state != SESSION_CLOSING || shutdown_wait(self->pool, 0) != VECENV_OK) {
        return false;
    }
    vecenv_buffer out = {0};
    channel_begin_unnumbered(&self->channel, &out, "closed");
    peer_send(&self->channel.peer, &out);
    log_line("pool %llu is closed", (unsigned long long)self->number);
    session_free(self);
    return true;
}
