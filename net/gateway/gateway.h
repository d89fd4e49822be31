/* vecenv-gateway: a remote pool's stand-in for its supervisor and its workers.
 *
 * The learner sees the same socket, rings and slots as in a local pool, so its episodes, its
 * journal and its recovery are the same, and a lost server is just so many dead workers. As a
 * process of its own, the gateway also keeps ZeroMQ's threads out of the learner, and answers the
 * servers while the learner is busy.
 *
 * Commands go out through proxies.c, and replies come in through hosts.c and events.c. shards.c
 * keeps each run of workers on some server. All of it runs under one lock; a second thread waits on
 * the learner's futex.
 */
#ifndef NET_GATEWAY_GATEWAY_H
#define NET_GATEWAY_GATEWAY_H

#include <pthread.h>

#include "ipc/mailbox.h"
#include "net/wire/keys.h"
#include "net/wire/transport.h"
#include "runtime/protocol/config.h"
#include "runtime/protocol/space.h"

enum { MAX_HOSTS = 1024, LONGEST_ENDPOINT = 320 };

static const double hurried_ping_period = 0.1;

/* A server. */
typedef struct host {
    char endpoint[LONGEST_ENDPOINT]; /* "" once it is removed */
    zsocket zsocket;
    zsocket monitor;
    double silence;
    double next_hello;
    unsigned failed_handshakes; /* since the last good one */
    double redial_at;           /* 0 while ZeroMQ does that by itself */
    bool is_unfit;              /* its env is not the pool's */
    text refusal;               /* why it takes no envs, if that is known */

    /* From its latest hello */
    double answered_at;
    bool is_native;
    uint32_t num_workers;
    uint32_t free_envs;
    uint64_t longest_message;
    double client_timeout;
    vecenv_config settings;
} host;

typedef enum shard_state {
    SHARD_SEEKING, /* looking for a server */
    SHARD_OPENING,
    SHARD_RUNNING,
    SHARD_CLOSING,
    SHARD_OVER,
} shard_state;

/* A run of workers that are one pool on one server, and move together if that is lost. */
typedef struct shard {
    shard_state state;
    uint32_t first_worker;
    uint32_t worker_count;
    uint32_t first_env;
    uint32_t env_count;
    uint32_t generation; /* of the workers that it opens with */
    uint8_t entropy[TOKEN_SIZE];
    host *host;
    channel channel;
    double next_ping;
    bool wants_resend;
    uint32_t unfinished; /* proxies whose is_unfinished is set */
    double gap_since;    /* when a pong first showed a message that is still missing, or 0 */
    uint64_t gap_place;  /* how many messages had crossed by then */
    double closing_for;  /* seconds */

    uint32_t losses;    /* of servers in a row, with no progress */
    double seeking_for; /* seconds since it lost its server */
    double sought_from;
    host *last_host; /* which may still hold the pool */
    uint8_t last_token[TOKEN_SIZE];
    text refusal; /* why a server last refused it */
} shard;

/* One worker, as the learner sees it. */
typedef struct proxy {
    uint32_t index;
    uint32_t first_env;
    uint32_t env_count;
    shard *shard;
    shared_channel *channel;
    stream stream;
    uint32_t generation;
    int32_t pid;
    bool is_alive;
    bool is_admitted;
    bool has_greeting; /* it is in `reply`, until the learner admits the worker */
    bool is_ready;
    vecenv_buffer reply;

    /* The pending command */
    bool is_busy;
    bool is_unfinished; /* its result was "stepped", so a report of its death must follow */
    enum message_kind kind;
    uint32_t slot;
    vecenv_buffer tasks;
} proxy;

typedef struct gateway {
    pthread_mutex_t lock;
    int wakeup_fd; /* an eventfd that wakes the main thread */
    void *context;

    /* The learner */
    mailbox mailbox;
    int segment;
    launch_header launch;
    vecenv_config settings;
    vecenv_buffer settings_storage;
    const char *env;
    uint32_t seed;
    mapping control;
    mapping data;
    segment_header *header;
    space observation;
    slot slots[MAX_SLOTS];
    size_t slot_count;
    bool has_started;
    bool has_failed;
    bool is_closing;
    double grace;
    bool is_overdue; /* as in the learner's notice of the shutdown */

    bool has_keys;
    key_bytes secret;
    key_bytes server_key;
    host *hosts[MAX_HOSTS];
    size_t host_count;
    bool is_native;
    uint64_t longest_message;
    vecenv_buffer description; /* the first that a server gave */

    shard *shards; /* NULL until every server has answered */
    size_t shard_count;
    proxy *proxies; /* NULL until the learner has made their channels */
} gateway;

/* gateway.c */

void gateway_tell(gateway *self, const notice *news, vecenv_bytes tail);

/* Fails the learner's pool for good. */
__attribute__((format(printf, 3, 4))) void gateway_fail(gateway *self, vecenv_status status,
                                                        const char *format, ...);

void host_record_refusal(host *server, const char *verb, vecenv_bytes reason);
void shards_flush(gateway *self);

/* hosts.c */

void hosts_add(gateway *self, const char *endpoint, size_t size);
void hosts_remove(gateway *self, const char *endpoint);
void host_read(gateway *self, host *server);
void host_read_monitor(gateway *self, host *server);
void hosts_tick(gateway *self, double elapsed);

/* events.c */

void shard_take(gateway *self, shard *own, message *given);

/* shards.c */

/* Once every server has answered: divides the workers, and tells the learner how many there are. */
void shards_divide(gateway *self);
void shards_open_all(gateway *self);
void shards_tick(gateway *self, double elapsed);
void shards_close_all(gateway *self);

/* The shard has lost its server. `how` ends the sentence "The server ...". */
void shard_lose(gateway *self, shard *own, const char *how);

/* proxies.c */

bool proxies_make(gateway *self);

/* Moves what the rings hold, in both directions. */
void proxies_poll(gateway *self);
void proxy_pass_notice(gateway *self, const notice *news);

/* For one worker. True if anything moved. */
bool proxy_poll(gateway *self, proxy *worker);

/* Sends the learner what is in `reply`. */
void proxy_reply(gateway *self, proxy *worker, enum message_kind kind);
void proxy_tell(gateway *self, const proxy *worker, notice *news, vecenv_bytes tail);
void proxy_show_phase(const proxy *worker, vecenv_phase phase);
void proxy_mark_dead(proxy *worker);

/* Reports the worker as dead, for the reason given. */
void proxy_lose(gateway *self, proxy *worker, const char *reason, bool gives_up);

#endif
