/* vecenv-gateway's start, its main loop, and the learner's notices. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "net/gateway/gateway.h"
#include "net/wire/libzmq.h"

static const double tick = 0.02;
/* The clock runs on while the gateway is stopped, which must not count as its servers' silence. */
static const double longest_counted_tick = 0.25;

enum { EXIT_USAGE = 64, LINGER_MILLISECONDS = 200 };

static bool has_input(const gateway *self)
{
    bool any = false;
    for (size_t i = 0; i < self->host_count; i++) {
        any |= self->hosts[i]->zsocket.has_input || self->hosts[i]->monitor.has_input;
    }
    return any;
}

static void *await_learner(void *argument)
{
    gateway *self = argument;
    for (;;) {
        uint32_t ticket = eventcount_prepare(&self->header->workers);
        pthread_mutex_lock(&self->lock);
        proxies_poll(self);
        bool must_wake = has_input(self);
        pthread_mutex_unlock(&self->lock);
        if (must_wake) {
            eventfd_write(self->wakeup_fd, 1);
        }
        eventcount_wait(&self->header->workers, ticket, WAKE_ALL, 0);
    }
    return NULL;
}

static void begin_closing(gateway *self, double grace)
{
    self->is_closing = true;
    self->grace = grace;
    shards_close_all(self);
}

static void begin_relaying(gateway *self, uint32_t seed)
{
    pthread_t thread;
    self->seed = seed;
    if (!proxies_make(self) || pthread_create(&thread, NULL, await_learner, self) != 0) {
        gateway_fail(self, VECENV_E_NO_MEMORY, "the gateway ran out of memory or of threads");
    } else if (!self->has_failed) {
        shards_open_all(self);
    }
}

static void replace_server(gateway *self, vecenv_bytes names)
{
    const char *gone = read_name(&names);
    const char *added = read_name(&names);
    if (*gone) {
        hosts_remove(self, gone);
    }
    if (*added) {
        hosts_add(self, added, strlen(added));
    }
}

static void read_learner(gateway *self)
{
    if (mailbox_exchange(&self->mailbox) && self->header) {
        alert_learner(self->header);
    }
    notice news;
    vecenv_bytes tail;
    while (mailbox_take(&self->mailbox, &news, sizeof news, &tail)) {
        if (news.kind == NOTICE_SHUTDOWN) {
            /* A command that is still in its ring must reach the server before the close does. */
            if (self->proxies) {
                proxies_poll(self);
            }
            self->is_overdue = news.is_overdue;
            begin_closing(self, news.seconds);
        } else if (news.kind == NOTICE_SHARED) {
            begin_relaying(self, (uint32_t)news.env);
        } else if (news.kind == NOTICE_STARTED) {
            self->has_started = true;
        } else if (news.kind == NOTICE_REPLACE_SERVER && !self->is_closing) {
            replace_server(self, tail);
        } else if (self->proxies && (news.kind == NOTICE_KILL || news.kind == NOTICE_HEALTHY)) {
            proxy_pass_notice(self, &news);
        }
    }
    shards_flush(self);
}

static bool is_over(gateway *self)
{
    /* The socket alone cannot tell: a child of the learner may hold its other end. */
    if (self->mailbox.peer_gone || mailbox_out_of_memory(&self->mailbox) ||
        getppid() != self->launch.learner) {
        begin_closing(self, -1);
        return true;
    }
    bool is_any_open = false;
    for (size_t i = 0; i < self->shard_count; i++) {
        is_any_open |= self->shards[i].state != SHARD_OVER;
    }
    /* Shows the learner that the wait is for the envs, not for a stuck gateway. */
    if (self->is_closing && self->header) {
        atomic_fetch_add(&self->header->notices, 1);
    }
    return self->is_closing && !is_any_open;
}

/* True if the next tick should come at once. */
static bool wait_and_read(gateway *self, double seconds)
{
    enum { LEARNER, WAKEUP, HOSTS };
    static struct pollfd watched[HOSTS + 2 * MAX_HOSTS];
    size_t count = self->host_count;
    short sending = mailbox_has_backlog(&self->mailbox) ? POLLOUT : 0;
    watched[LEARNER] = (struct pollfd){self->mailbox.socket, (short)(POLLIN | sending), 0};
    watched[WAKEUP] = (struct pollfd){self->wakeup_fd, POLLIN, 0};
    for (size_t i = 0; i < count; i++) {
        watched[HOSTS + 2 * i] = (struct pollfd){self->hosts[i]->zsocket.descriptor, POLLIN, 0};
        watched[HOSTS + 2 * i + 1] = (struct pollfd){self->hosts[i]->monitor.descriptor, POLLIN, 0};
    }
    struct timespec pause = clock_timespec(has_input(self) ? 0 : later(seconds, 0));
    pthread_mutex_unlock(&self->lock);
    ppoll(watched, HOSTS + 2 * count, &pause, NULL);
    pthread_mutex_lock(&self->lock);
    if (watched[WAKEUP].revents) {
        eventfd_read(self->wakeup_fd, &(eventfd_t){0});
    }
    /* The learner first: a lost server is fatal only until the learner says that the start is
     * over. */
    bool is_urgent = watched[LEARNER].revents != 0;
    if (is_urgent) {
        read_learner(self);
    }
    for (size_t i = 0; i < count; i++) {
        host *server = self->hosts[i];
        if (server->zsocket.socket &&
            (watched[HOSTS + 2 * i].revents || server->zsocket.has_input)) {
            host_read(self, server);
        }
        if (server->monitor.socket &&
            (watched[HOSTS + 2 * i + 1].revents || server->monitor.has_input)) {
            host_read_monitor(self, server);
            is_urgent = true;
        }
    }
    shards_flush(self);
    return is_urgent || self->is_closing;
}

static void run(gateway *self)
{
    for (double ticked = clock_now();;) {
        bool is_urgent = wait_and_read(self, ticked + tick - clock_now());
        double now = clock_now();
        if (is_urgent || now - ticked >= tick) {
            hosts_tick(self, sooner(now - ticked, longest_counted_tick));
            shards_tick(self, sooner(now - ticked, longest_counted_tick));
            ticked = now;
            if (is_over(self)) {
                return;
            }
        }
    }
}

static void read_keys(gateway *self, const char *own_file, const char *servers_file)
{
    text problem = {0};
    self->has_keys = own_file && *own_file;
    if (self->has_keys && !(keys_read_one(own_file, KEY_SECRET, &self->secret, &problem) &&
                            keys_read_one(servers_file, KEY_PUBLIC, &self->server_key, &problem))) {
        gateway_fail(self, VECENV_E_INVALID, "%s", problem.data);
    }
}

static bool set_up(gateway *self, const char *libzmq)
{
    vecenv_config *settings = &self->settings;
    if (!config_receive(&self->mailbox, getppid(), &self->launch, settings,
                        &self->settings_storage)) {
        return false;
    }
    text problem = {0};
    if (!libzmq_load(libzmq, &problem)) {
        gateway_fail(self, VECENV_E_SYSTEM, "%s", problem.data);
        return false;
    }
    self->context = transport_start();
    if (!self->context || zmq_ctx_set(self->context, ZMQ_MAX_SOCKETS, 4 * MAX_HOSTS) != 0) {
        return false;
    }
    self->env = strdup(settings->env ? settings->env : "");
    read_keys(self, settings->key_file, settings->server_key_file);
    const char *endpoints = settings->servers;
    for (bool has_more = true; has_more && !self->has_failed;) {
        endpoints += strspn(endpoints, " ");
        size_t size = strcspn(endpoints, ",");
        hosts_add(self, endpoints, size);
        has_more = endpoints[size];
        endpoints += size + has_more;
    }
    return self->env != NULL;
}

/* Usage: vecenv-gateway --supervise [LIBZMQ] */
int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3 || strcmp(argv[1], "--supervise") != 0) {
        fputs(
            "vecenv-gateway connects libvecenv to its servers. The library starts it by itself.\n",
            stderr);
        return EXIT_USAGE;
    }
    /* A signal to the whole job is the learner's to handle; the gateway ends when it does. */
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    static gateway self = {.lock = PTHREAD_MUTEX_INITIALIZER};
    self.mailbox.socket = VECENV_PROGRAM_FDS.socket;
    self.segment = VECENV_PROGRAM_FDS.segment;
    self.wakeup_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    /* It is held to the end, which keeps the other thread off the sockets as they close. */
    pthread_mutex_lock(&self.lock);
    if (self.wakeup_fd < 0 || !set_up(&self, argc == 3 ? argv[2] : SYSTEM_LIBZMQ)) {
        return EXIT_NO_RESOURCES;
    }
    read_learner(&self);
    run(&self);
    for (size_t i = 0; i < self.host_count; i++) {
        zsocket_close(&self.hosts[i]->monitor);
        zsocket_set(&self.hosts[i]->zsocket, ZMQ_LINGER, LINGER_MILLISECONDS);
        zsocket_close(&self.hosts[i]->zsocket);
    }
    zmq_ctx_term(self.context);
    return EXIT_SUCCESS;
}
