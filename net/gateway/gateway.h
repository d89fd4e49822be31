/* vecenv-gateway: a remote pool's stand-in for its supervisor and its workers.
 *
 * The learner sees the same socket, rings and slots as ever, so its episodes, its journal and its
 * recovery are those of a local pool, and a lost server is just so many dead workers. As a process
 * of its own, the gateway also keeps ZeroMQ's threads out of the learner, and answers for it while
 * it is busy.
 *
 * hosts.c talks to each server, shares.c keeps a run of workers on some server, and proxies.c plays
 * each worker. All of it runs under one lock; a second thread waits for the learner's futex.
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

/* A server. */
typedef struct host {
    char endpoint[LONGEST_ENDPOINT]; /* "" once it is removed */
    outlet outlet;
    outlet monitor;
    double silence;
    double next_hello;
    unsigned failed_handshakes; /* since the last good one */
    double redial_at;           /* 0 while ZeroMQ does that by itself */
    bool is_unfit;              /* its env is not the pool's */
    text objection;             /* why it takes no envs, if that is known */

    /* From its latest hello */
    double answered_at;
    bool is_native;
    uint32_t num_workers;
    uint32_t free_envs;
    uint64_t longest_message;
    double client_timeout;
    vecenv_config settings;
} host;

typedef enum share_state {
    SHARE_SEEKING, /* a server */
    SHARE_OPENING,
    SHARE_RUNNING,
    SHARE_CLOSING,
    SHARE_OVER,
} share_state;

/* The workers that began on one server. They move together, as one pool there. */
typedef struct share {
    share_state state;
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
    uint32_t unfinished; /* proxies */
    double gap_since;    /* when a pong first showed a loss that is not yet made good, or 0 */
    uint64_t gap_place;  /* how many messages had crossed by then */
    double closing_for;  /* seconds */

    uint32_t losses; /* in a row, with no progress */
    double homeless; /* seconds since the last */
    double sought_from;
    host *last_host; /* which may still hold the pool */
    uint8_t last_token[TOKEN_SIZE];
    text refusal; /* the latest, while it sought */
} share;

/* One worker, as the learner sees it. */
typedef struct proxy {
    uint32_t index;
    uint32_t first_env;
    uint32_t env_count;
    share *share;
    shared_channel *channel;
    stream stream;
    uint32_t generation;
    int32_t pid;
    bool is_alive;
    bool is_admitted;
    bool has_greeting; /* in `reply`, waiting for the admission */
    bool is_ready;
    vecenv_buffer reply;

    /* The command that is out */
    bool is_busy;
    bool is_unfinished; /* its result was "stepped", so its death must follow */
    enum message_kind kind;
    uint32_t slot;
    vecenv_buffer tasks;
} proxy;

typedef struct gateway {
    pthread_mutex_t lock;
    int poke; /* an eventfd that wakes the main thread */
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

    share *shares; /* NULL until every server has answered */
    size_t share_count;
    proxy *proxies; /* NULL until the learner has made their channels */
} gateway;

/* gateway_main.c */

void gateway_tell(gateway *self, const notice *news, vecenv_bytes tail);

/* Breaks the learner's pool. */
__attribute__((format(printf, 3, 4))) void gateway_fail(gateway *self, vecenv_status status,
                                                        const char *format, ...);

/* hosts.c */

void hosts_add(gateway *self, const char *endpoint, size_t size);
void hosts_remove(gateway *self, const char *endpoint);
void host_read(gateway *self, host *server);
void host_read_monitor(gateway *self, host *server);
void host_note_objection(host *server, const char *verb, vecenv_bytes reason);
void hosts_tick(gateway *self, double elapsed);

/* shares.c */

/* Once every server has answered: divides the workers, and tells the learner how many there are. */
void shares_divide(gateway *self);
void shares_open_all(gateway *self);
void shares_tick(gateway *self, double elapsed);
void shares_flush(gateway *self);
void shares_close_all(gateway *self);
void share_take(gateway *self, share *own, message *given);

/* `how` ends the sentence "The server ...". */
void share_lose(gateway *self, share *own, const char *how);

/* proxies.c */

bool proxies_make(gateway *self);

/* Moves what the rings hold, in both directions. */
void proxies_tend(gateway *self);
void proxy_pass_notice(gateway *self, const notice *news);

/* False if the event is malformed. */
bool proxy_take_event(gateway *self, share *own, fields *event, message *given);

/* Reports its death, for the reason given. */
void proxy_lose(gateway *self, proxy *worker, const char *reason, bool gives_up);

#endif
