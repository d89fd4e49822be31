/* Turns what a client sent into what a worker may be given. A worker trusts its commands, so every
 * part of them is checked here. */
#ifndef NET_SERVER_VALIDATION_H
#define NET_SERVER_VALIDATION_H

#include "net/wire/keys.h"
#include "net/wire/wire.h"
#include "runtime/protocol/replay_log.h"
#include "runtime/protocol/space.h"

/* The names that the operator allowed, as a run of `const char *`. */
typedef struct permits {
    vecenv_buffer calls;
    vecenv_buffer sets;
} permits;

bool permits_allow(const permits *self, enum message_kind kind, const char *name);

/* Of one worker. */
typedef struct rules {
    uint32_t env_count;
    bool is_native;
    const space *action;
    const permits *permits;
    const seal *seal;
} rules;

typedef enum validity {
    VALID,
    INVALID_MALFORMED,
    INVALID_FORBIDDEN, /* its name is not allowed; a command is written all the same */
    VALID_BUT_FOREIGN, /* another seal closed it; a past that replays nothing is written */
} validity;

/* Writes the command of a reset, step, call or set_attr, and takes its frames. */
validity validate_command(const rules *self, enum message_kind kind, fields *item, message *frames,
                          vecenv_buffer *out, text *problem);

/* Writes the past with its seals opened. */
validity validate_replay_log(const rules *self, vecenv_bytes replay_log, vecenv_buffer *out,
                             text *problem);

#endif
