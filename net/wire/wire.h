/* The maps that a server and its clients exchange; see docs/reference/protocol.md.
 * Nothing here knows of sockets, and nothing that it reads is trusted. */
#ifndef NET_WIRE_WIRE_H
#define NET_WIRE_WIRE_H

#include "ipc/container.h"
#include "runtime/protocol/describe.h"
#include "runtime/protocol/segment_layout.h"

enum { WIRE_VERSION = 1, MAX_FRAMES = 4096, MAX_FIELDS = 32, TOKEN_SIZE = 16 };

/* Reading */

/* A getter gives its fallback for a field that is absent or nil. For one of the wrong type or out
 * of range it sets `bad` too, so one check at the end is enough. */
typedef struct fields {
    size_t count;
    vecenv_bytes keys[MAX_FIELDS];
    vecenv_bytes values[MAX_FIELDS];
    const char *bad;
} fields;

/* Takes a map off `in`. False if it is none, is too large, or has a key that is no string. */
bool fields_take(vecenv_bytes *in, fields *self);

vecenv_bytes field_value(const fields *self, const char *key);
bool field_is(const fields *self, const char *key, const char *string);
int64_t field_integer(fields *self, const char *key, int64_t least, int64_t most, int64_t fallback);
bool field_flag(fields *self, const char *key);
double field_real(fields *self, const char *key);

/* The bytes of a string or of a binary, whichever `type` is. */
vecenv_bytes field_span(fields *self, const char *key, vecenv_type type);

/* Returns the length of a list, and leaves `items` at its first. */
size_t field_list(fields *self, const char *key, vecenv_bytes *items);

/* The place of a string among `names`; or `count`, which sets `bad`. */
size_t field_choice(fields *self, const char *key, const char *const *names, size_t count);

static inline uint32_t field_u32(fields *self, const char *key, uint32_t fallback)
{
    return (uint32_t)field_integer(self, key, 0, UINT32_MAX, fallback);
}

static inline uint64_t field_u64(fields *self, const char *key)
{
    return (uint64_t)field_integer(self, key, 0, INT64_MAX, 0);
}

/* A message that has come in. Its items take the frames after the header, in order. */
typedef struct message {
    fields header;
    vecenv_bytes token; /* of its pool; TOKEN_SIZE bytes or none */
    const vecenv_bytes *frames;
    size_t frames_left;
} message;

/* Returns NULL, or a refusal's code with the reason in `problem`. */
const char *message_read(message *self, const vecenv_bytes *frames, size_t count, uint64_t longest,
                         text *problem);

/* False if there is none left. */
bool message_take_frame(message *self, vecenv_bytes *frame);

/* Writing */

/* Adds what every header has. `token` may be NULL. */
void map_envelope(container header, const char *type, const uint8_t *token);

/* Notices and commands */

extern const char *const command_names[COMMAND_SAVE + 1];

const char *cause_name(uint32_t cause);
death_cause field_cause(fields *self);

/* For a death, a stall or low memory. The worker and the generation are the caller's to add. */
void notice_write(container item, const notice *news, vecenv_bytes stack);
void notice_read(fields *item, notice *news, vecenv_bytes *stack);

/* The options that a server tells its clients in its hello. */
void settings_write(container header, const vecenv_config *config);
void settings_read(fields *header, vecenv_config *config);

#endif
