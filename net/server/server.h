/* vecenv-server. It is the learner of one pool for each client, but keeps no journal and plans no
 * episode: it passes the client's commands to the workers, and their replies back.
 *
 * server.c reads the socket, session.c opens and ends a client's pool, relay_in.c hands commands to
 * its workers, and relay_out.c reports what they do. All of it runs under one lock. The only other
 * threads are one for each pool, since a futex cannot be polled, and one for --metrics.
 */
#ifndef NET_SERVER_SERVER_H
#define NET_SERVER_SERVER_H

#include <pthread.h>

#include "net/server/validation.h"
#include "net/wire/transport.h"
#include "runtime/learner/pool.h"
#include "runtime/protocol/describe.h"

#define DEFAULT_METRICS "127.0.0.1:9464"
#define DEFAULT_BIND "tcp://127.0.0.1:5555"

typedef struct server_options {
    vecenv_buffer envs; /* of `const char *`, as is the next */
    vecenv_buffer restart_on;
    vecenv_buffer env_options; /* an encoded map */
    allow_list allow_list;
    const char *bind;
    const char *metrics;
    const char *python;
    const char *libzmq;
    const char *new_keys; /* the name for --keygen */
    const char *gpus;     /* indices with commas between them, or NULL */
    const char *key_file;
    const char *clients_file;
    const char *seal_file;
    bool is_insecure;
    bool skips_check;
    bool stops_at_eof;
    uint32_t max_envs;
    uint32_t max_clients;
    uint64_t max_message;
    double client_timeout;
    vecenv_config pool; /* num_workers is what a client is offered */
} server_options;

typedef struct server server;

typedef enum session_state {
    SESSION_RUNNING,
    SESSION_ENDING,  /* its thread has yet to be joined */
    SESSION_CLOSING, /* its workers are closing their envs */
} session_state;

/* One of a session's workers. */
typedef struct relayed {
    worker_link *link;
    job *job;            /* holds the client's command, and any records that have yet to be sent */
    uint64_t result_seq; /* of its latest result, which borrows its rows until acknowledged */
    bool is_foreign;     /* the replay log that it is being given was sealed elsewhere */
    bool is_announced;   /* its greeting has been dealt with */
} relayed;

typedef struct session {
    struct session *next;
    server *server;
    uint64_t number;
    char user[KEY_TEXT_SIZE];
    session_state state;
    double grace;
    bool finishes_work; /* its client closed it, and has not given up on the work in hand */
    double silence;
    channel channel;
    seal seal;
    bool restores;
    bool is_lock_step;

    vecenv_pool *pool;
    loan *slots; /* NULL if results must be copied */
    relayed *workers;
    uint32_t unannounced;
    bool replaces_lost_server;
    bool has_thread;
    pthread_t thread;
} session;

struct server {
    server_options options;
    key_bytes secret; /* for seals */
    vecenv_buffer clients;
    zsocket router;
    zsocket auth; /* where ZeroMQ asks whether a key is allowed */
    int listener; /* for --metrics */
    pthread_mutex_t lock;
    int wakeup_fd; /* an eventfd that wakes the main thread */
    session *sessions;
    uint64_t opened;
    bool is_stopping;
};

/* What a client may say about its pool. */
typedef struct opening {
    const char *env;
    uint32_t num_envs;
    uint32_t num_workers;
    uint32_t first_env;
    uint32_t generation;
    uint32_t seed;
    vecenv_bytes entropy;
    bool replay;
    bool standbys;
} opening;

static inline size_t name_count(const vecenv_buffer *names)
{
    return names->size / sizeof(const char *);
}

static inline const char *name_at(const vecenv_buffer *names, size_t index)
{
    return ((const char *const *)names->data)[index];
}

/* options.c */

enum { EXIT_USAGE = 64, EXIT_GO_ON = -1 };

/* Returns an exit code, or EXIT_GO_ON. */
int options_read(server_options *self, int argc, char **argv);

/* log.c */

/* One line, in which whatever is not printable ASCII is escaped. */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);

/* Whether to log one more of the things that a stranger can cause at will. */
bool log_has_room(void);

/* server.c */

/* `token` may be NULL. */
void server_refuse(const peer *to, const uint8_t *token, const char *code, const char *reason);
void server_read_socket(server *self);

/* gate.c */

/* False after it has said the problem. */
bool auth_bind(server *self, void *context, text *problem);
void auth_answer(server *self);

/* http.c and metrics.c */

bool http_start(server *self, text *problem);
void metrics_write(const server *self, vecenv_buffer *out);

/* session.c */

bool env_is_native(const char *env);
uint32_t workers_offered(const server_options *options, const char *env, uint32_t num_envs);

/* Creates and launches. As with vecenv_open, *pool must be closed either way. */
vecenv_status pool_launch_for(const server_options *options, const opening *wanted, session *owner,
                              vecenv_pool **pool);

/* NULL after it has said the problem. */
session *session_open(server *owner, const opening *wanted, text *problem);
void session_end(session *self, double grace, const char *reason);

/* Tells the client why, and ends its pool. */
void session_refuse(session *self, const char *code, const char *reason);

/* On the main thread. True once the session is over, and freed. */
bool session_tick(session *self, double elapsed);

/* relay_in.c */

void relay_take_work(session *self, message *work);

/* relay_out.c */

/* Sends all that the workers have to say, and asks to be woken when they have more. */
void relay_poll(session *self, bool reads_notices);

/* Answers the worker's command with this error for each of its envs, in place of the worker. */
void relay_answer_with_error(session *self, relayed *worker, const char *type, const char *reason);

#endif
