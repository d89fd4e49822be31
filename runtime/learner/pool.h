/* The learner's private state.
 *
 * A request goes through request.c (check it), commands.c (encode it), dispatch.c (drive it to its
 * end), episodes.c (what each env does) and link.c (one worker's rings). journal.c remembers it,
 * and recovery.c takes over when a worker dies. In first-ready stepping, flow.c gives each link
 * requests of its own, which take the same path.
 */
#ifndef RUNTIME_LEARNER_POOL_H
#define RUNTIME_LEARNER_POOL_H

#include "ipc/mailbox.h"
#include "ipc/stream.h"
#include "runtime/learner/batch/ready_queue.h"
#include "runtime/learner/delivery.h"
#include "runtime/learner/embed.h"
#include "runtime/learner/recovery/recovery.h"
#include "runtime/learner/transport/step_timing.h"
#include "runtime/learner/transport/views.h"
#include "runtime/os/proc.h"
#include "runtime/protocol/describe.h"
#include "runtime/protocol/segment_layout.h"
#include "runtime/protocol/space.h"

enum { MESSAGE_SIZE = TEXT_SIZE + 256, NO_SLOT = MAX_SLOTS };

typedef enum link_state {
    LINK_DOWN,        /* no process yet */
    LINK_GREETING,    /* building its envs */
    LINK_GREETED,     /* waiting for the pool's first layout */
    LINK_CONFIGURING, /* mapping the slots, and replaying the past */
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
    bool is_to_wake;
    struct worker_link *next_to_wake;

    vecenv_op op;  /* of its latest command */
    uint32_t slot; /* that the command writes to, or NO_SLOT until one is claimed */
    uint64_t steps;
    vecenv_buffer queue;   /* see commands.c */
    vecenv_buffer command; /* kept until it is answered, to be sent again to a replacement */
    enum message_kind sent;
    vecenv_buffer records; /* its share of the result */
    bool owes;             /* the request still needs this link */
    bool planned;          /* the command's tasks are up to date */
    bool stepped;          /* REPLY_STEPPED is in */
    bool is_listed;        /* among those that a send is for */
    bool stale;            /* busy with a request that was discarded */

    double stale_since;
    vecenv_buffer stale_command; /* for the journal */

    journal journal;
    recovery recovery;

    uint64_t fault;            /* its latest */
    bool fault_raised;         /* a call has failed with it */
    bool disturbed;            /* an env has yet to report a fault or a lost episode */
    bool proved;               /* it has made progress since it replaced another */
    uint32_t new_steps;        /* counted until then */
    vecenv_buffer start_error; /* the error that a replacement failed to start with */
    vecenv_buffer server;      /* its endpoint, if it is remote */
} worker_link;

typedef enum env_state {
    ENV_FRESH, /* never reset */
    ENV_RUNNING,
    ENV_DONE,    /* next-step autoreset: its next step is a reset */
    ENV_LOST,    /* its worker died mid-episode: report a truncation */
    ENV_ENDED,   /* its worker ended between the episode's last step and its same-step reset */
    ENV_STEPPED, /* its worker retired after this request's step, whose results stand */
    ENV_UNSEEN,  /* it may have moved on from what the caller saw: only a reset will do */
} env_state;

/* What is rarely needed about an env. */
typedef struct env_history {
    uint64_t untold_fault;
    uint64_t told_fault; /* by a row that the caller has yet to get */
    bool is_lost;        /* it was not brought back, and the caller has yet to hear so */
    uint8_t trust;
    uint32_t new_steps; /* while it is not trusted */
    uint64_t seed_basis;
    vecenv_buffer sticky_calls;
    vecenv_buffer objects; /* of its last good observation */
    vecenv_buffer records; /* of its latest send */
} env_history;

typedef struct kept_fault {
    vecenv_fault fault;
    notice death;
    size_t facts_size; /* of the message; the rest follows from the recovery */
    bool is_repeat;
} kept_fault;

struct vecenv_pool {
    vecenv_config config;
    bool is_native;
    bool is_remote; /* it has no links and no hall until its servers have answered */
    uint32_t first_generation;
    bool has_standbys;
    uint32_t remote_seed;
    uint64_t longest_message; /* that its servers take */
    pid_t owner;
    uint64_t entropy;
    vecenv_status broken; /* once set, every request fails with it */
    char message[MESSAGE_SIZE];
    char broken_message[MESSAGE_SIZE];

    pid_t supervisor;
    mailbox mailbox;
    int supervisor_socket; /* the other end, until the launch */
    int segment;
    mapping control;
    mapping data;
    segment_header *header;
    uint32_t notices_seen;

    vecenv_buffer description;
    space observation;
    space action;
    slot slots[MAX_SLOTS];
    uint32_t slot_count;
    uint8_t *good_slots; /* where each env's last good observation is */
    lender lender;
    delivery *delivery; /* NULL with no device */

    worker_link *links;
    uint8_t *states; /* an env_state for each env */
    env_history *histories;

    /* The request under way */
    vecenv_op op;
    uint8_t *selected;
    uint32_t owing;
    uint32_t busy;
    worker_link *to_wake; /* a list */
    bool abandoned;       /* a wait for it has run out */
    bool recovering;      /* a fault was raised, and no reset has succeeded since */
    double stalled;   /* seconds of a shutdown with no sign of the supervisor, in capped ticks */
    double looked_at; /* for one */
    double next_nudge;
    uint64_t failed_by;
    uint32_t next_turn; /* the link that is served first */
    bool has_streamed;  /* part of a long message has moved */
    spinner spinner;
    flow flow;
    tally timing;
    vecenv_stats_reader *stats_reader;

    vecenv_result result;
    vecenv_bytes *parts[VECENV_PART_COUNT];
    uint32_t parts_used; /* a bit for each */
    size_t part_rows;
    uint64_t *fault_ids;
    uint32_t faults_to_tell; /* envs with a told_fault */

    kept_fault *faults; /* a ring, indexed by id */
    size_t fault_capacity;
    uint64_t fault_count;
    double next_start_warning;

    /* For crash records */
    char *crash_dir;
    char *env_name;
    vecenv_buffer recipe;
    uint32_t records_saved;

    /* The request whose result is in `result`, or VECENV_OP_NONE. If its caller was interrupted
     * before it had that, the result is put back, and the request counts as pending again. */
    vecenv_op finished;
    bool is_put_back;
};

/* False in a forked child. */
static inline bool pool_is_ours(const vecenv_pool *pool)
{
    return pool->owner == own_pid();
}

/* Whether the supervisor has signalled any since this was last asked. */
static inline bool pool_has_notices(vecenv_pool *pool)
{
    uint32_t before = pool->notices_seen;
    pool->notices_seen = atomic_load_explicit(&pool->header->notices, memory_order_acquire);
    return pool->notices_seen != before;
}

static inline uint8_t *link_tasks(const worker_link *link)
{
    return link->command.data + sizeof(command_head);
}

static inline uint32_t link_end(const worker_link *link)
{
    return link->first_env + link->env_count;
}

static inline journal_unit *unit_of_env(const worker_link *link, uint32_t env)
{
    return &link->journal.units[link->journal.unit_count > 1 ? env - link->first_env : 0];
}

static inline bool link_is_talking(const worker_link *link)
{
    return link->state == LINK_BUSY || link->state == LINK_GREETING ||
           link->state == LINK_CONFIGURING;
}

/* The command that the worker is busy with. */
static inline vecenv_bytes link_command(const worker_link *link)
{
    return buffer_bytes(link->stale ? &link->stale_command : &link->command);
}

/* pool.c */

/* Both set the message and return the status. After pool_break, the pool can only be closed. */
__attribute__((format(printf, 3, 4))) vecenv_status pool_fail(vecenv_pool *pool,
                                                              vecenv_status status,
                                                              const char *format, ...);
vecenv_status pool_break(vecenv_pool *pool, vecenv_status status);
vecenv_status pool_out_of_memory(vecenv_pool *pool);
vecenv_status pool_needs_reset(vecenv_pool *pool, uint32_t env);

/* Fails in a forked child, and if the supervisor's latest notices leave the pool broken. */
vecenv_status pool_check_usable(vecenv_pool *pool);

/* Copies a struct that begins with its size, which was `first_size` in its first release. Fields
 * that `given` lacks keep their values. False if it sets fields that this release lacks. */
bool copy_sized(void *known, size_t known_size, size_t first_size, const void *given);

/* vecenv_create, for a pool whose first workers have this generation. */
vecenv_status pool_create(const vecenv_config *config, uint32_t first_generation, bool may_fork,
                          vecenv_pool **out);

/* Makes the links and their channels, once the number of workers is known. */
vecenv_status pool_make_links(vecenv_pool *pool);

/* Makes the slots, once the first worker has described its spaces. */
vecenv_status pool_lay_out(vecenv_pool *pool, vecenv_bytes description);
void pool_release_shared(vecenv_pool *pool);

/* launch.c */

void shutdown_begin(vecenv_pool *pool, double grace);
vecenv_status shutdown_wait(vecenv_pool *pool, double timeout);

/* remote.c */

/* Refuses what a server would. */
vecenv_status remote_check_request(vecenv_pool *pool, const vecenv_request *request);

/* The first part of a remote pool's start. False if the time ran out. */
bool remote_await_size(vecenv_pool *pool, double timeout);
bool remote_can_send_past(const vecenv_pool *pool, const worker_link *link);
void remote_take_refusal(vecenv_pool *pool, const notice *news, vecenv_bytes message);

/* commands.c */

/* Appends the link's share of a request. `rows` has each env's place in the request, or NO_ROW;
 * NULL means all envs, in order. */
void command_encode(const vecenv_pool *pool, const worker_link *link, const vecenv_request *request,
                    const uint32_t *rows, vecenv_buffer *out);

/* False without memory. What is queued is then either merged with the one before, if it can be, or
 * taken back. */
bool command_queue(const vecenv_pool *pool, worker_link *link, const vecenv_request *request,
                   const uint32_t *rows);
void command_merge_queued(worker_link *link);
void command_take_back(worker_link *link);

/* Makes the oldest that is queued the link's command, selects its envs, and returns its op. */
vecenv_op command_dequeue(vecenv_pool *pool, worker_link *link);
vecenv_status command_too_large(vecenv_pool *pool);

/* slots.c */

/* A slot to which the rows of all envs, or of a link's selected envs, can be written. */
uint32_t slots_claim_for_all(vecenv_pool *pool);
uint32_t slots_claim_for_link(vecenv_pool *pool, const worker_link *link);
void slots_copy_observation(const vecenv_pool *pool, uint32_t env, uint32_t to_slot);

/* Copies the last good rows of some envs. After the leaves come the rewards and the two flags. */
void slots_gather(const vecenv_pool *pool, size_t column, const uint32_t *envs, size_t count,
                  void *out);

/* dispatch.c */

void dispatch_begin(vecenv_pool *pool, vecenv_op op);
void dispatch_discard(vecenv_pool *pool);

/* The link is to carry out its command. */
void dispatch_owe(vecenv_pool *pool, worker_link *link, vecenv_op op, uint32_t slot_index);

/* Gets these links going, without waiting. */
void dispatch_push(vecenv_pool *pool, const uint32_t *links, size_t count);

/* Until nothing is owed, or the flow has its batch. False if the time ran out first. */
bool dispatch_collect(vecenv_pool *pool, double timeout);

/* The request needs nothing more of this link. */
void dispatch_release(vecenv_pool *pool, worker_link *link);

/* Reads the supervisor's notices, if `always` or if it has signalled any. */
void dispatch_notices(vecenv_pool *pool, bool always);

/* result.c */

void result_clear(vecenv_pool *pool);

/* For rows that will never be delivered. */
void result_drop_faults(vecenv_pool *pool);

/* Gathers the links' records. VECENV_E_ENV if an env reported an error. */
vecenv_status result_collect(vecenv_pool *pool);

/* Makes the slot that the request wrote to the last good one. */
void result_commit_batch(vecenv_pool *pool);

/* Makes a result of the envs' last good rows, but for their observations. */
void result_of_rows(vecenv_pool *pool, const uint32_t *envs, size_t count);
void result_keep_objects(vecenv_pool *pool, uint32_t env, vecenv_bytes objects);

/* link.c */

typedef enum link_event { LINK_QUIET, LINK_MOVED, LINK_ANSWERED } link_event;

/* It points into the link's stream. */
typedef struct link_reply {
    enum message_kind kind;
    vecenv_bytes records;
    vecenv_bytes step_records;
    vecenv_bytes error; /* the first */
    effort spent;
} link_reply;

void link_admit(vecenv_pool *pool, worker_link *link, uint32_t generation, pid_t pid);

/* With no `past`, the journal's is sent. */
void link_configure(vecenv_pool *pool, worker_link *link, vecenv_bytes replay_log);
void link_send_command(vecenv_pool *pool, worker_link *link);
link_event link_pump(vecenv_pool *pool, worker_link *link);

/* What link_pump does short of acting on a reply, which is in if this gives LINK_ANSWERED. */
link_event link_exchange(vecenv_pool *pool, worker_link *link, link_reply *answer);

/* Repairs what a stray write may have done to the words that waking depends on. */
void link_nudge(vecenv_pool *pool, worker_link *link);

/* The last of so many replies from the links that owe one is to ring the learner's bell. */
void link_await_replies(vecenv_pool *pool, uint32_t count);
void link_set_state(vecenv_pool *pool, worker_link *link, link_state state);
void link_kill(vecenv_pool *pool, worker_link *link, death_cause cause, double seconds);
void link_tell_supervisor(vecenv_pool *pool, const worker_link *link, notice news);
void link_wake_later(vecenv_pool *pool, worker_link *link);
void link_wake_workers(vecenv_pool *pool);

/* episodes.c */

/* Fills in the command's tasks. False if there is nothing for the worker to do. */
bool episodes_plan(vecenv_pool *pool, worker_link *link);
void episodes_settle(vecenv_pool *pool, worker_link *link);

/* Likewise, for a call or a set_attr. */
void episodes_note_call(vecenv_pool *pool, const worker_link *link);

/* The worker has stepped its envs, and left their resets to a replacement. */
void episodes_pause(vecenv_pool *pool, worker_link *link);

/* After a death: the envs that are marked as lost give up their episodes, and the others are to do
 * the request again. */
void episodes_resume(vecenv_pool *pool, worker_link *link);

/* The caller will never see what the request did. */
void episodes_forfeit(vecenv_pool *pool);

/* recovery.c */

void recovery_begin(vecenv_pool *pool, worker_link *link, const notice *death, vecenv_bytes stack);

/* These two take a replacement's first replies, and may dismiss it, in which case the second gives
 * false. */
void recovery_take_greeting(vecenv_pool *pool, worker_link *link, vecenv_bytes step_records);
bool recovery_take_verdicts(vecenv_pool *pool, worker_link *link, vecenv_bytes step_records);
replay_source recovery_source_without_standby(const journal *log);

/* Gives the link's pending faults their recovery, unless that is still to be found out. */
void recovery_conclude(vecenv_pool *pool, worker_link *link);

/* Lets replacements get on with their start while the caller waits for nothing. */
void recovery_advance(vecenv_pool *pool);

/* A fresh env's answer to a call would be wrong. Returns the fault to raise instead, once, or 0. */
uint64_t recovery_blocks_call(vecenv_pool *pool, worker_link *link, const uint8_t *mask);

/* crash_record.c */

/* Says in `outcome` where it went, or why it did not. Returns the path, to be freed, or NULL. */
char *crash_record_save(vecenv_pool *pool, const worker_link *link, const char *message,
                        text *outcome);

/* events.c */

void event_from_notice(vecenv_pool *pool, const worker_link *link, const notice *news,
                       vecenv_bytes stack);
void event_recycled(vecenv_pool *pool, const worker_link *link);
void event_files_kept(vecenv_pool *pool, const worker_link *link);

/* fault.c */

/* "worker 3 (pid 4121, env 3)" and " in step 12, at env 3" */
void say_worker(text *out, const worker_link *link, pid_t pid);
void say_where(text *out, const worker_link *link, const notice *news);

/* "; memory_limit is 2.0 GiB", or what is left of the container. */
void say_pressure(text *out, const vecenv_pool *pool, const memory_facts *memory);

/* Returns the new fault's id, or 0 without memory. */
uint64_t fault_record(vecenv_pool *pool, const worker_link *link, const notice *death,
                      vecenv_bytes stack);

/* The same crash would happen again: saves its record, if the caller wants them. */
void fault_note_repeat(vecenv_pool *pool, const worker_link *link);
void fault_settle(vecenv_pool *pool, const worker_link *link, uint64_t id);

/* Settles all that are pending, when the pool cannot go on for this reason. */
void faults_give_up(vecenv_pool *pool, vecenv_status reason);

/* Fails the request with a fault. */
vecenv_status fault_raise(vecenv_pool *pool, uint64_t id);
void faults_free(vecenv_pool *pool);

#endif
