/* The learner's private state.
 *
 * A request goes through request.c (check and encode it), dispatch.c (drive it to its end),
 * episodes.c (what each env does, and what a death costs it) and link.c (one worker's rings).
 */
#ifndef RUNTIME_POOL_H
#define RUNTIME_POOL_H

#include "ipc/mailbox.h"
#include "ipc/stream.h"
#include "runtime/protocol.h"
#include "runtime/shared.h"
#include "runtime/space.h"

enum { MESSAGE_SIZE = 1024 };

typedef enum link_state {
    LINK_DOWN,        /* no process yet */
    LINK_GREETING,    /* building its envs */
    LINK_GREETED,     /* waiting for the pool's first layout */
    LINK_CONFIGURING, /* mapping the slots, and taking the saved attributes */
    LINK_IDLE,
    LINK_BUSY,
    LINK_DOOMED, /* to be killed; it may still write */
    LINK_GONE,   /* not to be replaced */
} link_state;

/* One worker, and each replacement of it in turn. */
typedef struct worker_link {
    uint32_t index;
    uint32_t first_env;
    uint32_t env_count;
    link_state state;
    uint32_t generation;
    pid_t pid;
    shared_channel *channel;
    stream stream;

    vecenv_buffer command; /* kept until it is answered, to be sent again to a replacement */
    vecenv_buffer records; /* its share of the result */
    bool owes;             /* the request still needs this link */
    bool planned;          /* the command's tasks are up to date */
    bool stepped;          /* REPLY_STEPPED is in */
    bool stale;            /* busy with a request that was discarded */

    double stale_since;
    vecenv_buffer stale_set_attr; /* that request, if a replacement will need its values */

    uint64_t fault;          /* its latest */
    bool fault_raised;       /* a call has failed with it */
    bool disturbed;          /* an env has yet to report a fault or a lost episode */
    bool proved;             /* it has made progress since it replaced another */
    uint32_t new_steps;      /* counted until then */
    vecenv_buffer complaint; /* the error that a replacement failed to start with */
} worker_link;

typedef enum env_state {
    ENV_FRESH, /* never reset */
    ENV_RUNNING,
    ENV_DONE,   /* next-step autoreset: its next step is a reset */
    ENV_LOST,   /* its worker died mid-episode: report a truncation */
    ENV_ENDED,  /* its worker died after the episode's last step, in the same-step autoreset */
    ENV_UNSEEN, /* it may have moved on from what the caller saw: only a reset will do */
} env_state;

/* What is rarely needed about an env. */
typedef struct env_history {
    uint64_t untold_fault;
    uint64_t seed_basis;
    vecenv_buffer attributes; /* names and values, in the order that they were last set */
    vecenv_buffer objects;    /* of its last good observation */
} env_history;

struct vecenv_pool {
    vecenv_config config;
    bool is_native;
    pid_t owner;
    vecenv_status broken; /* once set, every request fails with it */
    char message[MESSAGE_SIZE];
    char broken_message[MESSAGE_SIZE];

    pid_t supervisor;
    mailbox mailbox;
    int supervisor_socket; /* the other end, until the launch */
    int segment;
    mapping control;
    mapping data;
    shared_hall *hall;
    uint32_t notices_seen;

    vecenv_buffer description;
    space observation;
    space action;
    slot slots[SLOT_COUNT];
    uint32_t good_slot;

    worker_link *links;
    uint8_t *states; /* an env_state for each env */
    env_history *histories;

    /* The request under way */
    vecenv_op op;
    uint8_t *selected;
    uint32_t owing;
    uint32_t busy;
    uint32_t to_wake; /* bell groups */
    bool abandoned;   /* a wait for it has run out */
    bool recovering;  /* a fault was raised, and no reset has succeeded since */
    double stalled;   /* seconds of a shutdown with no sign of the supervisor, in capped ticks */
    double next_nudge;
    uint64_t failed_by;
    uint64_t steps;
    spinner spinner;

    vecenv_result result;
    vecenv_bytes *parts[VECENV_PART_COUNT];
    uint32_t parts_used; /* a bit for each */
    uint64_t *fault_ids;
    bool has_fault_ids;

    vecenv_fault *faults; /* a ring, indexed by id */
    size_t fault_capacity;
    uint64_t fault_count;
};

static inline uint32_t target_slot(const vecenv_pool *pool)
{
    return (pool->good_slot + 1) % SLOT_COUNT;
}

static inline uint8_t *link_tasks(const worker_link *link)
{
    return link->command.data + sizeof(command_head);
}

/* pool.c */

/* Both set the message and return the status. After pool_break, the pool can only be closed. */
__attribute__((format(printf, 3, 4))) vecenv_status pool_fail(vecenv_pool *pool,
                                                              vecenv_status status,
                                                              const char *format, ...);
vecenv_status pool_break(vecenv_pool *pool, vecenv_status status);
vecenv_status pool_out_of_memory(vecenv_pool *pool);

/* Copies a struct that begins with its size. False if it sets fields that this release lacks. */
bool copy_sized(void *known, size_t known_size, const void *given);

/* Makes the slots, once the first worker has described its spaces. */
vecenv_status pool_lay_out(vecenv_pool *pool, vecenv_bytes description);
void pool_release_shared(vecenv_pool *pool);

/* launch.c */

void shutdown_begin(vecenv_pool *pool, double grace);
vecenv_status shutdown_wait(vecenv_pool *pool, double timeout);

/* dispatch.c */

void dispatch_begin(vecenv_pool *pool, vecenv_op op);
void dispatch_discard(vecenv_pool *pool);

/* Reads the supervisor's notices, if `always` or if it has signalled any. */
void dispatch_notices(vecenv_pool *pool, bool always);

/* result.c */

void result_clear(vecenv_pool *pool);

/* Gathers the links' records. VECENV_E_ENV if an env reported an error. */
vecenv_status result_collect(vecenv_pool *pool);

/* Makes the slot that the request wrote to the last good one. */
void result_commit_batch(vecenv_pool *pool);
void error_summarize(vecenv_bytes error, char *text, size_t size);

/* link.c */

typedef enum link_event { LINK_QUIET, LINK_MOVED, LINK_ANSWERED } link_event;

void link_admit(vecenv_pool *pool, worker_link *link, uint32_t generation, pid_t pid);
void link_configure(vecenv_pool *pool, worker_link *link);
void link_send_command(vecenv_pool *pool, worker_link *link);
link_event link_pump(vecenv_pool *pool, worker_link *link);
void link_set_state(vecenv_pool *pool, worker_link *link, link_state state);
void link_kill(vecenv_pool *pool, worker_link *link, death_cause cause, double seconds);
void link_tell_supervisor(vecenv_pool *pool, const worker_link *link, notice news);
void link_wake_workers(vecenv_pool *pool);

/* episodes.c */

/* Fills in the command's tasks. False if there is nothing for the worker to do. */
bool episodes_plan(vecenv_pool *pool, worker_link *link);
void episodes_settle(vecenv_pool *pool, worker_link *link);
void episodes_lose(vecenv_pool *pool, worker_link *link);

/* The caller will never see what the request did. */
void episodes_forfeit(vecenv_pool *pool);

/* restore.c: what a replacement is given */

void restore_note_seeds(vecenv_pool *pool, const vecenv_request *request);
void restore_note_attributes(vecenv_pool *pool, const worker_link *link, vecenv_buffer *command,
                             vecenv_bytes records);
void restore_write(const vecenv_pool *pool, const worker_link *link, vecenv_buffer *out);

/* fault.c */

/* Returns the new fault's id, or 0 without memory. */
uint64_t fault_record(vecenv_pool *pool, const worker_link *link, const notice *death,
                      vecenv_bytes stack);

/* Fails the request with a fault. */
vecenv_status fault_raise(vecenv_pool *pool, uint64_t id);
void faults_free(vecenv_pool *pool);

#endif
