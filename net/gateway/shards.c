/* Keeps each run of workers on some server: opens its pool, pings it, and moves it after a loss. */
#include <sodium.h>
#include <stdlib.h>

#include "ipc/clock.h"
#include "net/gateway/gateway.h"

static const double longest_ping_period = 1;
static const double hurried_ping_period = 0.1;
/* So that the least busy server is chosen, and not the nearest. */
static const double time_to_answer = 0.1;
static const double longest_farewell = 3;
static const double default_grace = 60;

enum { LONGEST_QUOTE = 1000 };

/* Dividing */

/* The server that has the fewest for what it offers, among those with room for one more. */
static size_t neediest(const gateway *self, const uint32_t *given, uint32_t envs_each)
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

static bool take_terms(gateway *self)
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

void shares_divide(gateway *self)
{
    if (!take_terms(self)) {
        return;
    }
    uint32_t envs = self->settings.num_envs;
    uint32_t workers = self->settings.num_workers;
    uint32_t given[MAX_HOSTS] = {0};
    for (uint32_t worker = 0; worker < workers; worker++) {
        given[neediest(self, given, (envs - 1) / workers + 1)]++;
    }
    self->shares = calloc(self->host_count, sizeof *self->shares);
    if (!self->shares) {
        gateway_fail(self, VECENV_E_NO_MEMORY, "the gateway ran out of memory");
        return;
    }
    for (uint32_t i = 0, first = 0; i < self->host_count; first += given[i++]) {
        if (given[i] > 0) {
            share *own = &self->shares[self->share_count++];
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

/* Speaking */

static void add_opening(const gateway *self, const share *own, container header)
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

/* Each of the three may be lost, and is repeated until it is answered. */
static void ping(const gateway *self, share *own)
{
    static const char *const types[] = {
        [SHARE_OPENING] = "open", [SHARE_RUNNING] = "ping", [SHARE_CLOSING] = "close"};
    vecenv_buffer out = {0};
    container header = channel_begin_aside(&own->channel, &out, types[own->state]);
    map_flag(header, "resend", own->wants_resend);
    if (own->state == SHARE_OPENING) {
        add_opening(self, own, header);
    } else if (own->state == SHARE_CLOSING) {
        map_real(header, "grace", self->grace);
        map_flag(header, "overdue", self->is_overdue);
    }
    peer_send(&own->channel.peer, &out);
    own->wants_resend = false;
    double period = sooner(self->settings.server_timeout, own->host->client_timeout) / 5;
    own->next_ping =
        clock_now() +
        sooner(period, own->state == SHARE_RUNNING ? longest_ping_period : hurried_ping_period);
}

static void open_on(gateway *self, share *own, host *server)
{
    own->state = SHARE_OPENING;
    own->gap_since = 0;
    own->host = server;
    own->channel.peer.outlet = &server->outlet;
    randombytes_buf(own->channel.token, TOKEN_SIZE);
    server->silence = 0;
    server->free_envs -= own->env_count < server->free_envs ? own->env_count : server->free_envs;
    ping(self, own);
}

void shares_open_all(gateway *self)
{
    for (size_t i = 0; i < self->share_count; i++) {
        open_on(self, &self->shares[i], self->shares[i].host);
    }
}

void shares_flush(gateway *self)
{
    for (size_t i = 0; i < self->share_count; i++) {
        channel_flush(&self->shares[i].channel);
        if (self->shares[i].channel.failed) {
            gateway_fail(self, VECENV_E_NO_MEMORY, "the gateway ran out of memory");
        }
    }
}

void shares_close_all(gateway *self)
{
    for (share *own = self->shares; own < self->shares + self->share_count; own++) {
        own->closing_for = 0;
        own->state =
            own->state == SHARE_SEEKING || own->state == SHARE_OVER ? SHARE_OVER : SHARE_CLOSING;
        if (own->state == SHARE_CLOSING) {
            ping(self, own);
        }
    }
}

/* Losing and seeking */

static void give_up(gateway *self, share *own, const char *reason)
{
    own->state = SHARE_OVER;
    proxy_lose(self, &self->proxies[own->first_worker], reason, true);
}

void share_lose(gateway *self, share *own, const char *how)
{
    if (!self->has_started && own->state != SHARE_CLOSING) {
        gateway_fail(self, VECENV_E_SERVER_LOST, "the server at %s %s, before the envs had started",
                     own->host->endpoint, how);
    }
    own->last_host = own->host;
    own->host = NULL;
    memcpy(own->last_token, own->channel.token, TOKEN_SIZE);
    channel_free(&own->channel);
    if (own->state == SHARE_CLOSING || !self->has_started) {
        own->state = SHARE_OVER;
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
    own->state = SHARE_SEEKING;
    own->sought_from = clock_now();
    own->next_ping = 0;
    own->homeless = had_workers ? 0 : own->homeless;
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
    for (size_t i = 0; i < self->share_count; i++) {
        count += self->shares[i].host == server ? self->shares[i].env_count : 0;
    }
    return count;
}

static host *least_busy(const gateway *self, share *own)
{
    host *best = NULL;
    for (size_t i = 0; i < self->host_count; i++) {
        host *server = self->hosts[i];
        if (server->objection.size > 0) {
            own->refusal = (text){0};
            say(&own->refusal, "The %s.", server->objection.data);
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

/* A server that was only cut off still holds the old pool, and the room for the new one with it. */
static void disown_last_pool(share *own)
{
    vecenv_buffer out = {0};
    container header = map_begin(&out);
    map_envelope(header, "close", own->last_token);
    map_real(header, "grace", -1);
    peer_send(&(peer){.outlet = own->last_host ? &own->last_host->outlet : NULL}, &out);
    own->next_ping = clock_now() + longest_ping_period;
}

static void seek(gateway *self, share *own, double elapsed)
{
    own->homeless += elapsed;
    host *best = clock_now() - own->sought_from >= time_to_answer ? least_busy(self, own) : NULL;
    if (clock_now() >= own->next_ping || best) {
        disown_last_pool(own);
    }
    if (best) {
        open_on(self, own, best);
    } else if (own->homeless > self->settings.reconnect_timeout) {
        text reason = {0};
        say(&reason, "No server took its envs in %g s (reconnect_timeout).%s%s",
            self->settings.reconnect_timeout, own->refusal.size ? " " : "", own->refusal.data);
        give_up(self, own, reason.data);
    }
}

/* The longest that an honest server can take: the grace for a busy env, and for each env's close.
 */
static double time_to_close(const gateway *self, const share *own)
{
    double grace = self->grace != 0 ? later(self->grace, 0) : default_grace;
    uint32_t envs = self->proxies[own->first_worker].env_count;
    return longest_farewell + (self->has_failed ? 0 : grace * (envs + 2));
}

void shares_tick(gateway *self, double elapsed)
{
    for (share *own = self->shares; self->proxies && own < self->shares + self->share_count;
         own++) {
        double patience =
            sooner(self->settings.server_timeout,
                   own->state == SHARE_CLOSING ? longest_farewell : self->settings.server_timeout);
        own->closing_for += own->state == SHARE_CLOSING ? elapsed : 0;
        if (own->state == SHARE_SEEKING) {
            seek(self, own, elapsed);
        } else if (own->state == SHARE_CLOSING && own->closing_for > time_to_close(self, own)) {
            share_lose(self, own, "did not close the pool");
        } else if (own->state != SHARE_OVER && own->host->silence > patience) {
            text how = {0};
            say(&how, "gave no answer for %g s", patience);
            say(&how, "%s", own->host->failed_handshakes ? ", and refuses this client's keys" : "");
            own->homeless += own->state == SHARE_OPENING ? patience : 0;
            share_lose(self, own, how.data);
        } else if (own->state != SHARE_OVER && clock_now() >= own->next_ping) {
            ping(self, own);
        }
    }
}

/* Hearing */

static void take_refusal(gateway *self, share *own, fields *header)
{
    vecenv_bytes said = field_span(header, "message", VECENV_STRING);
    text how = {0};
    say(&how, "said: %.*s", said.size < LONGEST_QUOTE ? (int)said.size : LONGEST_QUOTE,
        (const char *)said.data);
    /* After any other refusal, another server may do better. */
    bool is_final = !self->has_started || field_is(header, "code", "malformed");
    if (is_final && own->state != SHARE_CLOSING && !field_is(header, "code", "unknown_pool")) {
        gateway_fail(self,
                     field_is(header, "code", "memory") ? VECENV_E_MEMORY_BUDGET : VECENV_E_REFUSED,
                     "the server at %s %s", own->host->endpoint, how.data);
    }
    share_lose(self, own, how.data);
    /* That server is closing the envs already, which disowning them would cut short. */
    own->last_host = NULL;
}

/* A pong comes after all that was sent before it, so whatever it shows to be missing is lost. */
static void take_pong(gateway *self, share *own, fields *header)
{
    channel *link = &own->channel;
    bool lacks_ours = link->acknowledged < field_u64(header, "seen");
    bool lacks_its_own = link->received < field_u64(header, "sent");
    if (own->state != SHARE_RUNNING || !(lacks_ours || lacks_its_own)) {
        own->gap_since = 0;
        return;
    }
    /* Pings may cross where a long message never does, and would keep the wait up for ever. */
    uint64_t place = lacks_ours ? link->acknowledged : link->received;
    if (own->gap_since == 0 || place != own->gap_place) {
        own->gap_since = clock_now();
        own->gap_place = place;
    } else if (clock_now() - own->gap_since > self->settings.server_timeout) {
        share_lose(self, own, "answered pings, but a message was lost each time that it was sent");
        return;
    }
    if (lacks_ours) {
        channel_resend(link);
    }
    if (lacks_its_own) {
        own->wants_resend = true;
        own->next_ping = sooner(own->next_ping, clock_now() + hurried_ping_period / 10);
    }
}

/* One that counts its frames may have more than this release knows of. */
static bool take_event(gateway *self, share *own, fields *event, message *given)
{
    size_t before = given->frames_left;
    int64_t count = field_integer(event, "frames", -1, (int64_t)before, -1);
    if (event->bad || !proxy_take_event(self, own, event, given)) {
        return false;
    }
    while ((int64_t)(before - given->frames_left) < count) {
        message_take_frame(given, &(vecenv_bytes){0});
    }
    return true;
}

static bool take_work(gateway *self, share *own, message *given)
{
    if (field_u64(&given->header, "seq") != own->channel.received + 1) {
        return true;
    }
    own->channel.received++;
    vecenv_bytes items;
    bool is_good = true;
    for (size_t left = field_list(&given->header, "items", &items);
         is_good && left > 0 && own->state == SHARE_RUNNING; left--) {
        fields event;
        is_good = fields_take(&items, &event) && take_event(self, own, &event, given);
    }
    return is_good && own->unfinished == 0;
}

void share_take(gateway *self, share *own, message *given)
{
    fields *header = &given->header;
    if (field_is(header, "type", "refusal")) {
        take_refusal(self, own, header);
        return;
    }
    if (field_is(header, "type", "closed")) {
        share_lose(self, own, "closed the pool");
        return;
    }
    const host *server = own->host;
    own->state = own->state == SHARE_OPENING ? SHARE_RUNNING : own->state;
    channel_take_ack(&own->channel, field_u64(header, "ack"));
    if (field_is(header, "type", "pong")) {
        take_pong(self, own, header);
    }
    if ((field_is(header, "type", "work") && !take_work(self, own, given)) || header->bad) {
        gateway_fail(self, VECENV_E_REFUSED, "the server at %s sent a malformed message",
                     server->endpoint);
    }
}
