/* The gateway's connection to each server, and what that server offers. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "ipc/clock.h"
#include "net/gateway/gateway.h"
#include "net/wire/libzmq.h"

#define TCP "tcp://"

static const double hello_period = 0.25;
static const double redial_period = 0.5;

/* TCP backs off for minutes after a cut, so a connection that stalls is dropped and made again. */
enum { STALL_MILLISECONDS = 3000, RETRY_MILLISECONDS = 50, HANDSHAKES_TO_GIVE_UP = 3 };
enum { MESSAGES_A_TURN = 256 };

static bool set_keys(const gateway *self, void *socket)
{
    key_bytes own = key_public_of(&self->secret);
    return zmq_setsockopt(socket, ZMQ_CURVE_SERVERKEY, self->server_key.bytes, KEY_SIZE) == 0 &&
           zmq_setsockopt(socket, ZMQ_CURVE_PUBLICKEY, own.bytes, KEY_SIZE) == 0 &&
           zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, self->secret.bytes, KEY_SIZE) == 0;
}

static bool connect_to(const gateway *self, host *server)
{
    static unsigned serial;
    char watched[64];
    snprintf(watched, sizeof watched, "inproc://monitor-%u", serial++);
    zsocket *out = &server->zsocket;
    if (!zsocket_open(out, self->context, ZMQ_DEALER) ||
        !zsocket_open(&server->monitor, self->context, ZMQ_PAIR)) {
        return false;
    }
    /* Nothing is queued for a server that is away. The channel knows what to send again. */
    zsocket_set(out, ZMQ_IMMEDIATE, 1);
    zsocket_set(out, ZMQ_RECONNECT_IVL, RETRY_MILLISECONDS);
    zsocket_set(out, ZMQ_CONNECT_TIMEOUT, STALL_MILLISECONDS / 3);
    zsocket_set(out, ZMQ_TCP_MAXRT, STALL_MILLISECONDS);
    zsocket_set(out, ZMQ_IPV6, strchr(server->endpoint, '[') != NULL);
    int events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH |
                 ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL;
    return (!self->has_keys || set_keys(self, out->socket)) &&
           zmq_socket_monitor(out->socket, watched, events) == 0 &&
           zmq_connect(server->monitor.socket, watched) == 0 &&
           zmq_connect(out->socket, server->endpoint) == 0;
}

void hosts_add(gateway *self, const char *endpoint, size_t size)
{
    size_t place = 0;
    while (place < self->host_count && *self->hosts[place]->endpoint) {
        place++;
    }
    if (place == MAX_HOSTS || size >= LONGEST_ENDPOINT ||
        strncmp(endpoint, TCP, strlen(TCP)) != 0) {
        gateway_fail(self, VECENV_E_INVALID,
                     "a pool takes up to %d endpoints such as tcp://127.0.0.1:5555, but not %.*s",
                     MAX_HOSTS, (int)size, endpoint);
        return;
    }
    host *server = self->hosts[place] ? self->hosts[place] : malloc(sizeof *server);
    if (!server) {
        gateway_fail(self, VECENV_E_NO_MEMORY, "the gateway ran out of memory");
        return;
    }
    *server = (host){.monitor = {.descriptor = -1}};
    memcpy(server->endpoint, endpoint, size);
    self->hosts[place] = server;
    self->host_count += place == self->host_count;
    if (!is_port(strrchr(server->endpoint, ':') + 1)) {
        gateway_fail(self, VECENV_E_INVALID, "cannot connect to %s: it needs a port up to 65535",
                     server->endpoint);
    } else if (!connect_to(self, server)) {
        gateway_fail(self, errno == EINVAL ? VECENV_E_INVALID : VECENV_E_SYSTEM,
                     "cannot connect to %s: %s", server->endpoint, zmq_strerror(errno));
    }
}

void hosts_remove(gateway *self, const char *endpoint)
{
    for (size_t i = 0; i < self->host_count; i++) {
        host *server = self->hosts[i];
        if (strcmp(server->endpoint, endpoint) != 0) {
            continue;
        }
        for (shard *own = self->shards; own < self->shards + self->shard_count; own++) {
            if (own->host == server) {
                shard_lose(self, own, "was taken out of the pool");
            }
            own->last_host = own->last_host == server ? NULL : own->last_host;
        }
        zsocket_close(&server->monitor);
        zsocket_close(&server->zsocket);
        *server->endpoint = '\0';
        server->answered_at = server->redial_at = 0;
        server->refusal.size = 0;
    }
}

static void send_hello(const gateway *self, host *server)
{
    vecenv_buffer out = {0};
    container header = map_begin(&out);
    map_envelope(header, "hello", NULL);
    map_string(header, "env", self->env);
    map_integer(header, "num_envs", (self->settings.num_envs - 1) / (uint32_t)self->host_count + 1);
    peer_send(&(peer){.zsocket = &server->zsocket}, &out);
    server->next_hello = clock_now() + hello_period;
}

/* Two envs may have the same spaces, so the other servers are asked for this one by name. */
static void adopt_first_env(gateway *self, fields *header)
{
    vecenv_bytes envs;
    vecenv_value name;
    if (field_list(header, "envs", &envs) > 0 && read_typed(&envs, VECENV_STRING, &name)) {
        char *copy = strndup(name.data, name.size);
        if (copy) {
            free((void *)self->env);
            self->env = copy;
        }
    }
}

static bool take_hello(gateway *self, host *server, fields *header)
{
    server->is_native = field_flag(header, "native");
    server->num_workers = (uint32_t)field_integer(header, "num_workers", 1, VECENV_MAX_WORKERS, 0);
    server->free_envs = field_u32(header, "free_envs", 0);
    server->longest_message = (uint64_t)field_integer(header, "max_message", 1 << 16, INT64_MAX, 0);
    server->client_timeout = field_real(header, "client_timeout");
    settings_read(header, &server->settings);
    if (header->bad || server->client_timeout <= 0) {
        return false;
    }
    if (!*self->env && server == self->hosts[0]) {
        adopt_first_env(self, header);
    }
    server->answered_at = clock_now();
    server->refusal.size = server->is_unfit ? server->refusal.size : 0;
    bool is_everyone = !self->shards && !self->has_failed;
    for (size_t i = 0; i < self->host_count; i++) {
        is_everyone &= self->hosts[i]->answered_at > 0;
    }
    if (is_everyone) {
        shards_divide(self);
    }
    return true;
}

/* Records a server's refusal. It ends the run only if that server is needed: a spare holds no
 * envs. */
static void take_host_refusal(gateway *self, host *server, const char *verb, vecenv_bytes reason)
{
    bool is_needed = !self->has_started;
    for (size_t i = 0; i < self->shard_count; i++) {
        is_needed |= self->shards[i].host == server;
    }
    host_record_refusal(server, verb, reason);
    if (is_needed) {
        gateway_fail(self, VECENV_E_REFUSED, "the %s", server->refusal.data);
    }
}

static void take_message(gateway *self, host *server, const vecenv_bytes *frames, size_t count)
{
    message given;
    text problem;
    problem.size = 0;
    if (message_read(&given, frames, count, UINT64_MAX, &problem)) {
        take_host_refusal(self, server, "sent what this client cannot read",
                          (vecenv_bytes){(const uint8_t *)problem.data, problem.size});
        return;
    }
    server->silence = 0;
    for (shard *own = self->shards; given.token.size > 0 && own < self->shards + self->shard_count;
         own++) {
        if (own->host == server && memcmp(own->channel.token, given.token.data, TOKEN_SIZE) == 0) {
            shard_take(self, own, &given);
            return;
        }
    }
    if (given.token.size == 0 && field_is(&given.header, "type", "refusal")) {
        take_host_refusal(self, server, "refused",
                          field_span(&given.header, "message", VECENV_STRING));
    } else if (field_is(&given.header, "type", "hello") &&
               !take_hello(self, server, &given.header)) {
        take_host_refusal(self, server, "sent a malformed hello",
                          (vecenv_bytes){(const uint8_t *)"", 0});
    }
}

void host_read(gateway *self, host *server)
{
    const vecenv_bytes *frames;
    size_t count;
    for (int turn = 0;
         turn < MESSAGES_A_TURN && (count = zsocket_receive(&server->zsocket, NULL, &frames)) > 0;
         turn++) {
        take_message(self, server, frames, count);
    }
    received_release();
}

static void refuse_handshake(gateway *self, host *server, bool is_unlisted)
{
    const char *advice = !self->has_keys ? "it may need keys, and none were given"
                         : is_unlisted
                             ? "this client's public key is not in its --clients file"
                             : "the server key is not its public key, or it runs with no --key";
    host_record_refusal(server, "refused the connection", string_bytes(advice));
    if (!self->shards) {
        gateway_fail(self, VECENV_E_REFUSED, "the %s", server->refusal.data);
    }
}

void host_read_monitor(gateway *self, host *server)
{
    for (const vecenv_bytes *frames; zsocket_receive(&server->monitor, NULL, &frames) > 0;) {
        uint16_t event;
        memcpy(&event, frames[0].data, sizeof event);
        if (event != ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
            /* ZeroMQ does not reconnect after a failure of authentication or protocol. One with no
             * detail may be a server that died. */
            bool is_final = event != ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL;
            if (++server->failed_handshakes >= HANDSHAKES_TO_GIVE_UP || is_final) {
                refuse_handshake(self, server, event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH);
            }
            server->redial_at = is_final ? clock_now() + redial_period : server->redial_at;
            continue;
        }
        /* It may have been started again, with the right env. */
        server->is_unfit = false;
        server->redial_at = 0;
        server->failed_handshakes = 0;
        server->next_hello = 0;
        for (size_t i = 0; i < self->shard_count; i++) {
            self->shards[i].next_ping =
                self->shards[i].host == server ? 0 : self->shards[i].next_ping;
        }
    }
}

void hosts_tick(gateway *self, double elapsed)
{
    bool is_seeking = false;
    for (size_t i = 0; self->proxies && i < self->shard_count; i++) {
        is_seeking |= self->shards[i].state == SHARD_SEEKING;
    }
    for (size_t i = 0; i < self->host_count && !self->has_failed; i++) {
        host *server = self->hosts[i];
        bool is_awaited = !self->shards && server->answered_at == 0;
        server->silence += elapsed;
        if (server->redial_at > 0 && clock_now() >= server->redial_at) {
            server->redial_at = 0;
            zmq_disconnect(server->zsocket.socket, server->endpoint);
            zmq_connect(server->zsocket.socket, server->endpoint);
        }
        if ((is_awaited || is_seeking) && *server->endpoint && clock_now() >= server->next_hello) {
            send_hello(self, server);
        }
        if (is_awaited && server->silence > self->settings.server_timeout) {
            gateway_fail(
                self, VECENV_E_SERVER_LOST,
                "no server answered at %s in %g s. Check that vecenv-server runs there, and "
                "that its --bind can be reached from here.",
                server->endpoint, self->settings.server_timeout);
        }
    }
}
