/* Just enough HTTP for GET /metrics, on a thread of its own, so that no slow socket holds up a
 * pool. */
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "net/server/server.h"

enum { MAX_CONNECTIONS = 16, LONGEST_REQUEST = 8192 };
static const double connection_timeout = 10;

typedef struct connection {
    int socket;
    double deadline;
    char request[LONGEST_REQUEST];
    size_t received;
    vecenv_buffer reply;
    size_t sent;
} connection;

static void disconnect(connection *self)
{
    descriptor_close(&self->socket);
    vecenv_buffer_free(&self->reply);
    self->deadline = 0;
    self->received = self->sent = 0;
}

static void compose(server *owner, connection *self)
{
    static const char wanted[] = "GET /metrics";
    size_t size = strlen(wanted);
    bool is_known = strncmp(self->request, wanted, size) == 0 &&
                    (self->request[size] == ' ' || self->request[size] == '?');
    vecenv_buffer body = {0};
    if (is_known) {
        pthread_mutex_lock(&owner->lock);
        metrics_write(owner, &body);
        pthread_mutex_unlock(&owner->lock);
    }
    text head = {0};
    say(&head,
        "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: %zu\r\n"
        "Connection: close\r\n\r\n",
        is_known ? "200 OK" : "404 Not Found", body.size);
    buffer_append(&self->reply, head.data, head.size);
    buffer_append(&self->reply, body.data, body.size);
    self->reply.failed |= body.failed;
    vecenv_buffer_free(&body);
}

/* Moves the request or the reply along. False once the connection is done with. */
static bool advance(server *owner, connection *self)
{
    if (self->reply.size > 0) {
        ssize_t size = send(self->socket, self->reply.data + self->sent,
                            self->reply.size - self->sent, MSG_NOSIGNAL);
        self->sent += size > 0 ? (size_t)size : 0;
        return size > 0 && self->sent < self->reply.size;
    }
    ssize_t size =
        recv(self->socket, self->request + self->received, LONGEST_REQUEST - 1 - self->received, 0);
    self->received += size > 0 ? (size_t)size : 0;
    self->request[self->received] = '\0';
    if (strstr(self->request, "\r\n\r\n") || strstr(self->request, "\n\n")) {
        compose(owner, self);
    }
    return size > 0 && !self->reply.failed;
}

static void *answer_all(void *argument)
{
    server *owner = argument;
    static connection connections[MAX_CONNECTIONS];
    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        connections[i].socket = -1;
    }
    for (;;) {
        struct pollfd watched[MAX_CONNECTIONS + 1] = {
            [MAX_CONNECTIONS] = {owner->listener, POLLIN, 0}};
        for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
            watched[i] = (struct pollfd){connections[i].socket,
                                         connections[i].reply.size ? POLLOUT : POLLIN, 0};
        }
        poll(watched, MAX_CONNECTIONS + 1, 1000);
        connection *oldest = connections;
        for (connection *own = connections; own < connections + MAX_CONNECTIONS; own++) {
            if (clock_now() > own->deadline ||
                (watched[own - connections].revents && !advance(owner, own))) {
                disconnect(own);
            }
            oldest = own->deadline < oldest->deadline ? own : oldest;
        }
        if (watched[MAX_CONNECTIONS].revents) {
            disconnect(oldest);
            oldest->socket = accept4(owner->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
            oldest->deadline = clock_now() + connection_timeout;
            if (oldest->socket < 0) {
                /* With no descriptor to spare, the listener would stay ready. */
                clock_sleep(0.01);
            }
        }
    }
    return NULL;
}

static int listen_at(const struct addrinfo *address)
{
    int listener = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (listener >= 0 && (bind(listener, address->ai_addr, address->ai_addrlen) != 0 ||
                          listen(listener, SOMAXCONN) != 0)) {
        int error = errno;
        descriptor_close(&listener);
        errno = error;
    }
    return listener;
}

bool http_start(server *self, text *problem)
{
    const char *given = self->options.metrics;
    const char *colon = strrchr(given, ':');
    int brackets = *given == '[';
    char host[NI_MAXHOST] = "127.0.0.1";
    if (colon > given) {
        snprintf(host, sizeof host, "%.*s", (int)(colon - given) - 2 * brackets, given + brackets);
    }
    const char *digits = colon ? colon + 1 : given;
    struct addrinfo *address;
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    if (!is_port(digits) || getaddrinfo(host, digits, &hints, &address) != 0) {
        say(problem, "--metrics takes a port, or an address such as 0.0.0.0:9464, not %s", given);
        return false;
    }
    self->listener = listen_at(address);
    char port[NI_MAXSERV] = "";
    pthread_t thread;
    bool is_good = self->listener >= 0 &&
                   getsockname(self->listener, address->ai_addr, &address->ai_addrlen) == 0 &&
                   (errno = pthread_create(&thread, NULL, answer_all, self)) == 0;
    if (is_good) {
        pthread_detach(thread);
        getnameinfo(address->ai_addr, address->ai_addrlen, NULL, 0, port, sizeof port,
                    NI_NUMERICSERV);
        log_line(brackets ? "metrics at http://[%s]:%s/metrics" : "metrics at http://%s:%s/metrics",
                 host, port);
    } else {
        say(problem, "cannot serve metrics at %s: %s", given, strerror(errno));
    }
    freeaddrinfo(address);
    return is_good;
}
