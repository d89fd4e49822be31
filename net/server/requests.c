/* Reads the server's socket, and gives each message to its client's session. */
#include <stdio.h>

#include "net/server/server.h"

/* So that a flood cannot keep the main loop from its other work. */
enum { MESSAGES_A_TURN = 32, LONGEST_QUOTE = 200 };

static uint32_t free_envs(const server *self)
{
    uint32_t clients = 0;
    uint32_t envs = 0;
    for (const session *own = self->sessions; own; own = own->next) {
        clients++;
        envs += vecenv_num_envs(own->pool);
    }
    return clients < self->options.max_clients && !self->is_stopping ? self->options.max_envs - envs
                                                                     : 0;
}

/* The handlers return NULL, or a refusal's code with its reason in `problem`. */

static const char *check_fields(const fields *header, text *problem)
{
    if (header->bad) {
        say(problem, "\"%s\" is missing, or has the wrong type or range", header->bad);
    }
    return header->bad ? "malformed" : NULL;
}

static const char *choose_env(const server *self, fields *header, const char **env, text *problem)
{
    const vecenv_buffer *envs = &self->options.envs;
    vecenv_bytes asked = field_span(header, "env", VECENV_STRING);
    for (size_t i = 0; i < name_count(envs); i++) {
        *env = name_at(envs, i);
        if (asked.size == 0 || field_is(header, "env", *env)) {
            return check_fields(header, problem);
        }
    }
    say(problem, "it does not offer the env %.*s, but only",
        asked.size < LONGEST_QUOTE ? (int)asked.size : LONGEST_QUOTE, (const char *)asked.data);
    for (size_t i = 0; i < name_count(envs); i++) {
        say(problem, "%s %s", i ? "," : "", name_at(envs, i));
    }
    return "unknown_env";
}

static const char *answer_hello(const server *self, const peer *from, fields *given, text *problem)
{
    const char *env = "";
    uint32_t num_envs = (uint32_t)field_integer(given, "num_envs", 1, VECENV_MAX_ENVS, 1);
    const char *code = choose_env(self, given, &env, problem);
    if (code) {
        return code;
    }
    const server_options *options = &self->options;
    vecenv_buffer out = {0};
    container header = map_begin(&out);
    map_envelope(header, "hello", NULL);
    map_string(header, "release", VECENV_VERSION);
    container envs = list_begin(map_add(header, "envs"));
    for (size_t i = 0; i < name_count(&options->envs); i++) {
        write_string(list_add(envs), name_at(&options->envs, i));
    }
    map_flag(header, "native", env_is_native(env));
    map_integer(header, "num_workers", workers_offered(options, env, num_envs));
    map_integer(header, "free_envs", free_envs(self));
    map_integer(header, "max_message", (int64_t)options->max_message);
    map_real(header, "client_timeout", options->client_timeout);
    settings_write(header, &options->pool);
    peer_send(from, &out);
    return NULL;
}

static const char *check_room(const server *self, uint32_t num_envs, text *problem)
{
    uint32_t room = free_envs(self);
    if (num_envs <= room) {
        return NULL;
    }
    if (self->is_stopping) {
        say(problem, "it is shutting down");
    } else {
        say(problem,
            "it has room for %u more env%s, not %u, under --max-envs %u and --max-clients %u", room,
            plural(room), num_envs, self->options.max_envs, self->options.max_clients);
    }
    return "full";
}

static const char *open_session(server *self, message *given, session **opened, text *problem)
{
    fields *header = &given->header;
    opening wanted = {
        .num_envs = (uint32_t)field_integer(header, "num_envs", 1, VECENV_MAX_ENVS, 0),
        .num_workers = (uint32_t)field_integer(header, "num_workers", 0, VECENV_MAX_WORKERS, 0),
        .first_env = (uint32_t)field_integer(header, "first_env", 0, VECENV_MAX_ENVS, 0),
        .generation = (uint32_t)field_integer(header, "generation", 0, INT32_MAX, 0),
        .seed = field_u32(header, "seed", (uint32_t)self->opened << 16),
        .entropy = field_span(header, "entropy", VECENV_BINARY),
        .replay = field_flag(header, "replay"),
        .standbys = field_flag(header, "standbys"),
    };
    bool restores = field_flag(header, "restores");
    bool is_lock_step = field_flag(header, "lock_step");
    header->bad = wanted.num_workers > wanted.num_envs ? "num_workers" : header->bad;
    header->bad = wanted.entropy.size > KEY_SIZE ? "entropy" : header->bad;
    header->bad = wanted.replay && !restores ? "restores" : header->bad;
    wanted.entropy = wanted.entropy.size > 0 ? wanted.entropy : given->token;
    const char *code = choose_env(self, header, &wanted.env, problem);
    code = code ? code : check_room(self, wanted.num_envs, problem);
    session *own = code ? NULL : session_open(self, &wanted, problem);
    if (!own) {
        return code ? code : "no_resources";
    }
    own->restores = restores;
    own->is_lock_step = is_lock_step;
    memcpy(own->channel.token, given->token.data, TOKEN_SIZE);
    snprintf(own->user, sizeof own->user, "%s", received_property("User-Id"));
    uint32_t workers = vecenv_num_workers(own->pool);
    log_line("pool %llu opened for %s%s%s: %u of %s in %u worker%s",
             (unsigned long long)own->number, received_property("Peer-Address"),
             *own->user ? " with the key " : "", own->user, wanted.num_envs, wanted.env, workers,
             plural(workers));
    *opened = own;
    return NULL;
}

static session *find_session(const server *self, vecenv_bytes token)
{
    for (session *own = self->sessions; own; own = own->next) {
        if (memcmp(own->channel.token, token.data, TOKEN_SIZE) == 0 &&
            strcmp(own->user, received_property("User-Id")) == 0) {
            return own;
        }
    }
    return NULL;
}

static void send_pong(const session *own, uint64_t seen)
{
    vecenv_buffer out = {0};
    container header = channel_begin_unnumbered(&own->channel, &out, "pong");
    map_integer(header, "seen", (int64_t)seen);
    map_integer(header, "num_workers", vecenv_num_workers(own->pool));
    peer_send(&own->channel.peer, &out);
}

typedef enum request { ASK_HELLO, ASK_OPEN, ASK_WORK, ASK_PING, ASK_CLOSE, ASK_COUNT } request;

static void serve_session(session *own, request type, message *given)
{
    fields *header = &given->header;
    channel *link = &own->channel;
    uint64_t seq = (uint64_t)field_integer(header, "seq", type == ASK_WORK, INT64_MAX, 0);
    uint64_t seen = field_u64(header, "sent");
    bool wants_again = field_flag(header, "resend") || (type == ASK_WORK && seq <= link->received);
    double grace = field_real(header, "grace");
    bool is_overdue = field_flag(header, "overdue");
    channel_take_ack(link, field_u64(header, "ack"));
    text problem = {0};
    if (check_fields(header, &problem)) {
        session_refuse(own, "malformed", problem.data);
        return;
    }
    if (wants_again) {
        channel_resend(link);
    }
    if (type == ASK_CLOSE) {
        own->finishes_work |= own->state == SESSION_RUNNING && !is_overdue;
        session_end(own, grace, "its client closed it");
    }
    if (type == ASK_WORK && seq == link->received + 1) {
        link->received = seq;
        relay_take_work(own, given);
    } else if (type != ASK_WORK || seq > link->received) {
        send_pong(own, seen);
    }
}

static const char *serve(server *self, const peer *from, message *given, text *problem)
{
    static const char *const types[] = {"hello", "open", "work", "ping", "close"};
    request type = (request)field_choice(&given->header, "type", types, ASK_COUNT);
    if (type == ASK_HELLO) {
        return answer_hello(self, from, &given->header, problem);
    }
    if (type == ASK_COUNT || given->token.size == 0) {
        given->header.bad = type == ASK_COUNT ? "type" : "pool";
        return check_fields(&given->header, problem);
    }
    session *own = find_session(self, given->token);
    const char *code = !own && type == ASK_OPEN ? open_session(self, given, &own, problem) : NULL;
    if (code) {
        return code;
    }
    if (!own || (own->state != SESSION_RUNNING && type != ASK_CLOSE)) {
        say(problem, "it has no such pool: it was restarted, or has ended the pool");
        return "unknown_pool";
    }
    /* A client that connects again comes by a new route. */
    own->channel.peer = *from;
    own->silence = 0;
    serve_session(own, type, given);
    return NULL;
}

void server_read_socket(server *self)
{
    for (int turn = 0; turn < MESSAGES_A_TURN && self->router.has_input; turn++) {
        peer from;
        const vecenv_bytes *frames;
        size_t count = zsocket_receive(&self->router, &from, &frames);
        if (count == 0) {
            break;
        }
        message given;
        text problem;
        problem.size = 0;
        const char *code = message_read(&given, frames, count, self->options.max_message, &problem);
        code = code ? code : serve(self, &from, &given, &problem);
        if (code && log_has_room()) {
            log_line("refused a message from %s: %s", received_property("Peer-Address"),
                     problem.data);
        }
        if (code) {
            server_refuse(&from, given.token.size ? given.token.data : NULL, code, problem.data);
        }
    }
    received_release();
}
