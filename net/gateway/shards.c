/* Keeps each shard on some server: opens its pool there, pings it, and moves it after a loss. */
#include <stdlib.h>

#include "ipc/clock.h"
#include "net/gateway/gateway.h"
#include "net/wire/libzmq.h"

static const double longest_ping_period = 1;
/* Seconds to wait for the servers' hellos, so that the least busy is chosen and not the nearest. */
static const double time_to_answer = 0.1;
static const double close_reply_timeout = 3;
static const double default_grace = 60;

/* Dividing the workers among the servers */

/* The server with the fewest workers for its size, among those with room for one more. */
static size_t least_loaded(const gateway *self, const uint32_t *given, uint32_t envs_each)
{
    size_t best = 0;
    double least = 0;
    for (size_t i = 0; i < self->host_count; i++) {
        const host *server = self->hosts[i];
        bool has_room = (uint64_t)(given[i] + 1) * envs_each <= server->free_envs;
        double load = (double)given[i] / server->num_workers + (has_room ? 0 : VECENV_MAX_WORKERS);
        if (i == 0 || load < least) {
            best = i;
            least = load;
        }
    }
    return best;
}

static bool take_server_limits(gateway *self)
{
    uint64_t offered = 0;
    self->is_native = self->hosts[0]->is_native;
    self->longest_message = UINT64_MAX;
    for (size_t i = 0; i < self->host_count; i++) {
        const host *server = self->hosts[i];
        offered += server->num_workers;
        if (server->longest_message < self->longest_message) {
            self->longest_message = server->longest_message;
        }
        if (server->is_native != self->is_native) {
            gateway_fail(self, VECENV_E_REFUSED,
                         "of the servers at %s and %s, only one runs a native env",
                         self->hosts[0]->endpoint, server->endpoint);
            return false;
        }
    }
    vecenv_config *own = &self->settings;
    offered = offered < VECENV_MAX_WORKERS ? offered : VECENV_MAX_WORKERS;
    if (own->num_workers == 0) {
        own->num_workers = offered < own->num_envs ? (uint32_t)offered : own->num_envs;
    }
    own->max_restarts = self->hosts[0]->settings.max_restarts;
    return true;
}

void shards_divide(gateway *self)
{
    if (!take_server_limits(self)) {
        return;
    }
    uint32_t envs = self->settings.num_envs;
    uint32_t workers = self->settings.num_workers;
    uint32_t given[MAX_HOSTS] = {0};
    for (uint32_t worker = 0; worker < workers; worker++) {
        given[least_loaded(self, given, (envs - 1) / workers + 1)]++;
    }
    self->shards = calloc(self->host_count, sizeof *self->shards);
    if (!self->shards) {
        gateway_fail(self, VECENV_E_NO_MEMORY, "the gateway ran out of memory");
        return;
    }
    for (uint32_t i = 0, first = 0; i < self->host_count; first += given[i++]) {
        if (given[i] > 0) {
            shard *own = &self->shards[self->shard_count++];
            own->host = self->hosts[i];
            own->first_worker = first;
            own->worker_count = given[i];
            own->first_env = first_env_of(first, workers, envs);
            own->env_count = first_env_of(first + given[i], workers, envs) - own->first_env;
            randombytes_buf(own->entropy, sizeof own->entropy);
        }
    }
    remote_size size = {self->hosts[0]->settings, self->longest_message, self->is_native};
    size.settings.num_workers = workers;
    gateway_tell(self, &(notice){.kind = NOTICE_SIZED},
                 (vecenv_bytes){(const uint8_t *)&size, sizeof size});
}

/* Opening, pinging and closing */

static void add_opening(const gateway *self, const shard *own, container header)
{
    map_string(header, "env", self->env);
    map_integer(header, "num_envs", own->env_count);
    map_integer(header, "num_workers", own->worker_count);
    map_integer(header, "first_env", own->first_env);
    map_integer(header, "generation", own->generation);
    /* So that each worker gets the streams that it would have in a local pool. */
    map_integer(header, "seed", self->seed + 3 * own->first_worker);
    map_span(header, "entropy", VECENV_BINARY, (vecenv_bytes){own->entropy, sizeof own->entropy});
    map_flag(header, "replay", self->settings.replay);
    map_flag(header, "restores", true);
    map_flag(header, "standbys", true);
    uint32_t batch_size = self->settings.batch_size;
    map_flag(header, "lock_step", batch_size == 0 || batch_size == self->settings.num_envs);
}

/* Sends an open, a ping or a close. Any may be lost, so each is repeated until it is answered. */
static void ping(const gateway *self, shard *own)
{
    static const char *const types[] = {
        [SHARD_OPENING] = "open", [SHARD_RUNNING] = "ping", [SHARD_CLOSING] = "close"};
    vecenv_buffer out = {0};
    container header = channel_begin_unnumbered(&own->channel, &out, types[own->state]);
    map_flag(header, "resend", own->wants_resend);
    if (own->state == SHARD_OPENING) {
        add_opening(self, own, header);
    } else if (own->state == SHARD_CLOSING) {
        map_real(header, "grace", self->grace);
        map_flag(header, "overdue", self->is_overdue);
    }
    peer_send(&own->channel.peer, &out);
    own->wants_resend = false;
    double period = sooner(self->settings.server_timeout, own->host->client_timeout) / 5;
    own->next_ping =
        clock_now() +
        sooner(period, own->state == SHARD_RUNNING ? longest_ping_period : hurried_ping_period);
}

static void open_on(gateway *self, shard *own, host *server)
{
    own->state = SHARD_OPENING;
    own->gap_since = 0;
    own->host = server;
    own->channel.peer.zsocket = &server->zsocket;
    randombytes_buf(own->channel.token, TOKEN_SIZE);
    server->silence = 0;
    server->free_envs -= own->env_count < server->free_envs ? own->env_count : server->free_envs;
    ping(self, own);
}

void shards_open_all(gateway *self)
{
    for (size_t i = 0; i < self->shard_count; i++) {
        open_on(self, &self->shards[i], self->shards[i].host);
    }
}

void shards_close_all(gateway *self)
{
    for (shard *own = self->shards; own < self->shards + self->shard_count; own++) {
        own->closing_for = 0;
        own->state =
            own->state == SHARD_SEEKING || own->state == SHARD_OVER ? SHARD_OVER : SHARD_CLOSING;
        if (own->state == SHARD_CLOSING) {
            ping(self, own);
        }
    }
}

/* Losing a server, and finding another */

static void give_up(gateway *self, shard *own, const char *reason)
{
    own->state = SHARD_OVER;
    proxy_lose(self, &self->proxies[own->first_worker], reason, true);
}

void shard_lose(gateway *self, shard *own, const char *how)
{
    if (!self->has_started && own->state != SHARD_CLOSING) {
        gateway_fail(self, VECENV_E_SERVER_LOST, "the server at %s %s, before the envs had started",
                     own->host->endpoint, how);
    }
    own->last_host = own->host;
    own->host = NULL;
    memcpy(own->last_token, own->channel.token, TOKEN_SIZE);
    channel_free(&own->channel);
    if (own->state == SHARD_CLOSING || !self->has_started) {
        own->state = SHARD_OVER;
        return;
    }
    text reason = {0};
    say(&reason, "The server %s.", how);
    bool had_workers = false;
    for (proxy *worker = &self->proxies[own->first_worker];
         worker < &self->proxies[own->first_worker + own->worker_count]; worker++) {
        had_workers |= worker->is_alive;
        own->generation =
            worker->generation >= own->generation ? worker->generation + 1 : own->generation;
        if (worker->is_alive) {
            proxy_lose(self, worker, reason.data, false);
        }
    }
    own->state = SHARD_SEEKING;
    own->sought_from = clock_now();
    own->next_ping = 0;
    own->seeking_for = had_workers ? 0 : own->seeking_for;
    own->refusal = had_workers ? (text){0} : reason;
    own->losses += had_workers;
    if (own->losses > self->settings.max_restarts) {
        text last = {0};
        say(&last,
            "Its servers were lost %u times in a row with no progress, which is past their "
            "--max-restarts.",
            own->losses);
        give_up(self, own, last.data);
    }
}

static uint32_t envs_on(const gateway *self, const host *server)
{
    uint32_t count = 0;
    for (size_t i = 0; i < self->shard_count; i++) {
        count += self->shards[i].host == server ? self->shards[i].env_count : 0;
    }
    return count;
}

static host *least_busy(const gateway *self, shard *own)
{
    host *best = NULL;
    for (size_t i = 0; i < self->host_count; i++) {
        host *server = self->hosts[i];
        if (server->refusal.size > 0) {
            own->refusal = (text){0};
            say(&own->refusal, "The %s.", server->refusal.data);
        }
        if (server->answered_at <= own->sought_from || server->is_unfit) {
            continue;
        }
        if (server->free_envs < own->env_count || server->is_native != self->is_native ||
            server->longest_message < self->longest_message) {
            own->refusal = (text){0};
            say(&own->refusal, "The server at %s has no room for them, or runs another env.",
                server->endpoint);
        } else if (!best || envs_on(self, server) < envs_on(self, best)) {
            best = server;
        }
    }
    return best;
}

/* A server that was only cut off still holds the old pool, which takes up the room for the new
 * one. */
static void disown_last_pool(shard *own)
{
    vecenv_buffer out = {0};
    container header = map_begin(&out);
    map_envelope(header, "close", own->last_token);
    map_real(header, "grace", -1);
    peer_send(&(peer){.zsocket = own->last_host ? &own->last_host->zsocket : NULL}, &out);
    own->next_ping = clock_now() + longest_ping_period;
}

static void seek(gateway *self, shard *own, double elapsed)
{
    own->seeking_for += elapsed;
    host *best = clock_now() - own->sought_from >= time_to_answer ? least_busy(self, own) : NULL;
    if (clock_now() >= own->next_ping || best) {
        disown_last_pool(own);
    }
    if (best) {
        open_on(self, own, best);
    } else if (own->seeking_for > self->settings.reconnect_timeout) {
        text reason = {0};
        say(&reason, "No server took its envs in %g s (reconnect_timeout).%s%s",
            self->settings.reconnect_timeout, own->refusal.size ? " " : "", own->refusal.data);
        give_up(self, own, reason.data);
    }
}

/* The longest that an honest server can take: the grace for a busy env, and for each env's close.
 */
static double time_to_close(const gateway *self, const shard *own)
{
    double grace = self->grace != 0 ? later(self->grace, 0) : default_grace;
    uint32_t envs = self->proxies[own->first_worker].env_count;
    return close_reply_timeout + (self->has_failed ? 0 : grace * (envs + 2));
}

void shards_tick(gateway *self, double elapsed)
{
    for (shard *own = self->shards; self->proxies && own < self->shards + self->shard_count;
         own++) {
        double timeout = sooner(self->settings.server_timeout, own->state == SHARD_CLOSING
                                                                   ? close_reply_timeout
                                                                   : self->settings.server_timeout);
        own->closing_for += own->state == SHARD_CLOSING ? elapsed : 0;
        if (own->state == SHARD_SEEKING) {
            seek(self, own, elapsed);
        } else if (own->state == SHARD_CLOSING && own->closing_for > time_to_close(self, own)) {
            shard_lose(self, own, "did not close the pool");
        } else if (own->state != SHARD_OVER && own->host->silence > timeout) {
            text how = {0};
            say(&how, "gave no answer for %g s", timeout);
            say(&how, "%s", own->host->failed_handshakes ? ", and refuses this client's keys" : "");
            own->seeking_for += own->state == SHARD_OPENING ? timeout : 0;
            shard_lose(self, own, how.data);
        } else if (own->state != SHARD_OVER && clock_now() >= own->next_ping) {
            ping(self, own);
        }
    }
}
