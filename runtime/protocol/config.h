/* Checks a vecenv_config and carries it between processes, by the table of options. */
#ifndef RUNTIME_PROTOCOL_CONFIG_H
#define RUNTIME_PROTOCOL_CONFIG_H

#include "ipc/mailbox.h"
#include "runtime/protocol/embed.h"
#include "runtime/protocol/options.h"

struct text;

/* False, with the reason in `problem`, if no pool can have this config. */
bool config_check(const vecenv_config *config, struct text *problem);

/* Writes the value of one option that has a field. */
void option_write(const option_spec *option, const vecenv_config *config, vecenv_buffer *out);

/* Sets that field, or returns false if the value does not fit its type. None, or no value, leaves
 * it as it is. A text points into `encoded`. */
bool option_read(const option_spec *option, vecenv_config *config, vecenv_bytes encoded);

/* The learner's first message to its supervisor or gateway is this header, and then its config. */
typedef struct launch_header {
    char version[VECENV_RELEASE_SIZE];
    int32_t learner;
    uint32_t has_standbys;     /* workers may fork copies of themselves to take over from them */
    uint32_t first_generation; /* above 0, the workers replace those of a lost server */
} launch_header;

/* Fills in the version. False without memory. */
bool config_send(mailbox *box, launch_header header, const vecenv_config *config);

/* Waits for that message. False if `parent` ends first, or is of another release. The config points
 * into `storage`, which must start zeroed. */
bool config_receive(mailbox *box, pid_t parent, launch_header *header, vecenv_config *config,
                    vecenv_buffer *storage);

#endif
