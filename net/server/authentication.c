/* Who may connect: the address that is bound, and CURVE with its list of clients. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>

#include "net/server/server.h"
#include "net/wire/libzmq.h"

#define TCP "tcp://"
#define LOCALHOST "localhost"

/* The frames of a request in ZeroMQ's authentication protocol, for CURVE. */
enum {
    ZAP_VERSION,
    ZAP_ID,
    ZAP_DOMAIN,
    ZAP_ADDRESS,
    ZAP_ROUTE,
    ZAP_MECHANISM,
    ZAP_KEY,
    ZAP_FRAMES
};
enum { KEEPALIVE_SECONDS = 30, LINGER_MILLISECONDS = 300 };

static bool is_loopback(const char *host, size_t size)
{
    bool is_bracketed = size > 2 && host[0] == '[' && host[size - 1] == ']';
    char address[INET6_ADDRSTRLEN + 2];
    snprintf(address, sizeof address, "%.*s", (int)size - 2 * is_bracketed, host + is_bracketed);
    struct in_addr four;
    struct in6_addr six;
    return is_bracketed ? inet_pton(AF_INET6, address, &six) == 1 && IN6_IS_ADDR_LOOPBACK(&six)
                        : inet_pton(AF_INET, address, &four) == 1 &&
                              ntohl(four.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool choose_endpoint(const server_options *options, text *endpoint, text *problem)
{
    const char *given = options->bind;
    const char *port = strrchr(given, ':');
    const char *host = strncmp(given, TCP, strlen(TCP)) == 0 ? given + strlen(TCP) : NULL;
    if (!host || port < host) {
        say(problem, "--bind takes an endpoint such as " DEFAULT_BIND ", not %s", given);
        return false;
    }
    if (strcmp(port, ":*") != 0 && !is_port(port + 1)) {
        say(problem, "--bind takes a port up to 65535, or * for any free one, not %s", port + 1);
        return false;
    }
    size_t size = (size_t)(port - host);
    bool is_named = size == strlen(LOCALHOST) && memcmp(host, LOCALHOST, size) == 0;
    if (!is_named && !is_loopback(host, size) && !options->key_file && !options->is_insecure) {
        say(problem,
            "%s can be reached from other machines. Give --key and --clients (see "
            "--keygen), or --insecure to let anyone in.",
            given);
        return false;
    }
    say(endpoint, "%s%s", is_named ? TCP "127.0.0.1" : "", is_named ? port : given);
    return true;
}

static bool require_curve(server *self, void *context, text *problem)
{
    key_bytes secret;
    if (!keys_read_one(self->options.key_file, KEY_SECRET, &secret, problem) ||
        !keys_read_all(self->options.clients_file, KEY_PUBLIC, &self->clients, problem)) {
        return false;
    }
    /* Without this ZAP handler, CURVE would admit anyone who knows the server's public key. */
    void *socket = self->router.socket;
    bool is_set = zsocket_open(&self->auth, context, ZMQ_REP) &&
                  zmq_bind(self->auth.socket, "inproc://zeromq.zap.01") == 0 &&
                  zmq_setsockopt(socket, ZMQ_ZAP_DOMAIN, "vecenv", strlen("vecenv")) == 0 &&
                  zmq_setsockopt(socket, ZMQ_CURVE_SERVER, &(int){1}, sizeof(int)) == 0 &&
                  zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, secret.bytes, KEY_SIZE) == 0;
    if (!is_set) {
        say(problem, "this libzmq cannot do CURVE: %s", zmq_strerror(errno));
    }
    return is_set;
}

bool auth_bind(server *self, void *context, text *problem)
{
    text endpoint = {0};
    zsocket *router = &self->router;
    if (!choose_endpoint(&self->options, &endpoint, problem)) {
        return false;
    }
    if (!zsocket_open(router, context, ZMQ_ROUTER)) {
        say(problem, "cannot make a socket: %s", zmq_strerror(errno));
        return false;
    }
    /* ZeroMQ drops the connection past this size. Twice the limit lets most oversized messages get
     * a refusal with a reason. */
    int64_t longest_frame = 2 * (int64_t)self->options.max_message;
    zmq_setsockopt(router->socket, ZMQ_MAXMSGSIZE, &longest_frame, sizeof longest_frame);
    zsocket_set(router, ZMQ_RCVHWM, 16);
    zsocket_set(router, ZMQ_LINGER, LINGER_MILLISECONDS);
    zsocket_set(router, ZMQ_IPV6, strchr(endpoint.data, '[') != NULL);
    zsocket_set(router, ZMQ_TCP_KEEPALIVE, 1);
    zsocket_set(router, ZMQ_TCP_KEEPALIVE_IDLE, KEEPALIVE_SECONDS);
    if (self->options.key_file && !require_curve(self, context, problem)) {
        return false;
    }
    if (zmq_bind(router->socket, endpoint.data) != 0) {
        say(problem, "cannot bind %s: %s", endpoint.data, zmq_strerror(errno));
        return false;
    }
    return true;
}

static bool is_listed(const server *self, vecenv_bytes offered)
{
    bool is_found = false;
    for (size_t at = 0; offered.size == KEY_SIZE && at < self->clients.size; at += KEY_SIZE) {
        is_found |= sodium_memcmp(self->clients.data + at, offered.data, KEY_SIZE) == 0;
    }
    return is_found;
}

void auth_answer(server *self)
{
    const vecenv_bytes *request;
    size_t count = zsocket_receive(&self->auth, NULL, &request);
    if (count < ZAP_KEY) {
        return;
    }
    char user[KEY_TEXT_SIZE] = "";
    bool has_key = count == ZAP_FRAMES && request[ZAP_KEY].size == KEY_SIZE;
    if (has_key) {
        key_to_text((const key_bytes *)request[ZAP_KEY].data, user);
    }
    bool is_allowed = has_key && is_listed(self, request[ZAP_KEY]);
    if (!is_allowed && log_has_room()) {
        log_line("refused a client at %.*s: its key %s is not in %s",
                 (int)request[ZAP_ADDRESS].size, (const char *)request[ZAP_ADDRESS].data, user,
                 self->options.clients_file);
    }
    const vecenv_bytes reply[] = {string_bytes("1.0"),
                                  request[ZAP_ID],
                                  string_bytes(is_allowed ? "200" : "400"),
                                  string_bytes(""),
                                  string_bytes(is_allowed ? user : ""),
                                  string_bytes("")};
    zsocket_send_frames(&self->auth, reply, sizeof reply / sizeof reply[0]);
}
