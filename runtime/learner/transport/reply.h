/* Checks a worker's reply, and takes it apart. A dying worker may have written anything. */
#ifndef RUNTIME_LEARNER_TRANSPORT_REPLY_H
#define RUNTIME_LEARNER_TRANSPORT_REPLY_H

#include "runtime/protocol/messages.h"

/* What a worker spent on one command. */
typedef struct command_time {
    double seconds;
    timed_resets resets;
} command_time;

/* It points into the message. */
typedef struct worker_reply {
    enum message_kind kind;
    vecenv_bytes records;      /* the envs' parts of the result */
    vecenv_bytes step_records; /* for the journal */
    vecenv_bytes error;        /* the first that an env raised */
    command_time spent;
} worker_reply;

/* Fills in all but the kind. False if the message is malformed. */
bool reply_read(vecenv_bytes message, uint32_t env_count, uint32_t unit_count, worker_reply *out);

#endif
