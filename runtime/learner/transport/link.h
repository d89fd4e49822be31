/* A link is the learner's end of the two rings to one worker, and to each of its replacements in
 * turn. It carries one command at a time. */
#ifndef RUNTIME_LEARNER_TRANSPORT_LINK_H
#define RUNTIME_LEARNER_TRANSPORT_LINK_H

#include "runtime/learner/transport/reply.h"
#include "runtime/learner/transport/slots.h"
#include "runtime/learner/transport/supervisor_process.h"

/* link.c has the table of what leads from one to another. */
typedef enum link_state {
    LINK_DOWN,        /* it has no process */
    LINK_GREETING,    /* a new process is building its envs */
    LINK_GREETED,     /* and has described them */
    LINK_CONFIGURING, /* it is mapping the slots, and replaying */
    LINK_IDLE,
    LINK_BUSY,
    LINK_DISCARDED, /* busy, with a command whose result nobody wants */
    LINK_KILLING,   /* the supervisor has been asked to kill it; it may still write */
    LINK_GONE,      /* it is not to be replaced */
    LINK_STATE_COUNT,
} link_state;

typedef struct worker_link worker_link;
typedef struct link_set link_set;

/* All of a pool's links */

/* NULL without memory. */
link_set *links_new(pool_context *context, const pool_segment *segment,
                    supervisor_process *supervisor);
void links_free(link_set *self);
worker_link *links_at(link_set *self, uint32_t worker);

/* How many are in that state. */
uint32_t links_count(const link_set *self, link_state state);

/* How many have been sent something, and have yet to answer. */
uint32_t links_talking(const link_set *self);

/* Wakes the workers that have been sent something. One call for all is cheaper than one each. */
void links_flush(link_set *self);

/* Waiting for replies: spin while the first allows, and call the second once they are in. */
bool links_spin(link_set *self);
void links_end_spin(link_set *self);

/* Before a sleep on the segment header's learner_wakeup: the last of so many replies is to end it.
 */
void links_expect_replies(link_set *self, uint32_t count);

/* Twice a second, repairs what a stray write may have done to the words that waking depends on.
 * True if it was time. */
bool links_repair_if_due(link_set *self);

/* For messages that are longer than their ring. The first says whether part of one has moved since
 * the second was last called. */
bool links_are_streaming(const link_set *self);
void links_forget_streaming(link_set *self);
bool links_are_mid_message(const link_set *self);

/* One link */

worker_span link_span(const worker_link *self);
link_state link_state_of(const worker_link *self);
pid_t link_pid(const worker_link *self);

/* How many processes it had before this one. */
uint32_t link_generation(const worker_link *self);

/* The endpoint of a remote worker's server, or nothing. */
vecenv_bytes link_server(const worker_link *self);

/* The kind of the last command that it was sent. */
enum message_kind link_sent(const worker_link *self);

/* Both take the supervisor's notice. */
void link_admit(worker_link *self, const notice *spawned, vecenv_bytes server);
void link_mark_dead(worker_link *self, const notice *death);

void link_configure(worker_link *self, const slot_set *slots, const vecenv_buffer *replay_log);
void link_send(worker_link *self, enum message_kind kind, const vecenv_buffer *command);

/* For a busy link: nobody wants the result of the command in hand. */
void link_discard(worker_link *self);

/* When that was, or if later, when its worker last waited for a person. */
double link_discarded_at(const worker_link *self);

typedef enum link_event { LINK_QUIET, LINK_MOVED, LINK_ANSWERED } link_event;

/* Moves what it can. A reply is valid until the next call, and has changed the link's state. */
link_event link_poll(worker_link *self, worker_reply *reply);

/* Adds the latest reply's records to `out`, without a copy if that is empty. */
void link_move_records(worker_link *self, const worker_reply *reply, vecenv_buffer *out);

void link_kill(worker_link *self, death_cause cause, double seconds);
void link_tell_supervisor(const worker_link *self, notice news);

#endif
