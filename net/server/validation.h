/* Validates a client's commands and replay logs. A worker trusts what it is given, so every part of
 * them is checked here. */
#ifndef NET_SERVER_VALIDATION_H
#define NET_SERVER_VALIDATION_H

#include "net/wire/keys.h"
#include "net/wire/wire.h"
#include "runtime/protocol/replay_log.h"
#include "runtime/protocol/space.h"

/* The names that the operator allowed, as a run of `const char *`. */
typedef struct allow_list {
    vecenv_buffer calls;
    vecenv_buffer sets;
} allow_list;

bool allow_list_has(const allow_list *self, enum message_kind kind, const char *name);

/* What one worker's commands are checked against. */
typedef struct rules {
    uint32_t env_count;
    bool is_native;
    const space *action;
    const allow_list *allow_list;
    const seal *seal;
} rules;

typedef enum validity {
    VALID,
    INVALID_MALFORMED,
    INVALID_FORBIDDEN, /* its name is not allowed; a command is written all the same */
    VALID_BUT_FOREIGN, /* sealed with another key; for a log, one that replays nothing is written */
} validity;

/* Writes the command, with any states or replay log in it unsealed, and takes its frames. */
validity validate_command(const rules *self, enum message_kind kind, fields *item, message *frames,
                          vecenv_buffer *out, text *problem);

/* Writes the replay log, with its checkpoints and draws unsealed. */
validity validate_replay_log(const rules *self, vecenv_bytes replay_log, vecenv_buffer *out,
                             text *problem);

#endif
