/* A key file has one key a line: a label, the key in Z85, and any comment.
 *
 * The label gives the format's version: `vecenv-public-1` or `vecenv-secret-1`. Blank lines, `#`
 * lines and Windows line ends are allowed. A server reads `--clients` at its start.
 *
 * A client keeps its envs' checkpoints, which can set any attribute, so the server seals them: it
 * encrypts and authenticates them. Only a server with the same secret and the same `--env` can
 * replay them, and on another the episodes are truncated. The secret is `--seal`, or else `--key`,
 * or else `$XDG_STATE_HOME/vecenv/seal.key`, which the first server makes.
 */
#ifndef NET_WIRE_KEYS_H
#define NET_WIRE_KEYS_H

#include "runtime/os/text.h"

enum { KEY_SIZE = 32, KEY_TEXT_SIZE = 41 };

typedef struct key_bytes {
    uint8_t bytes[KEY_SIZE];
} key_bytes;

typedef enum key_kind { KEY_PUBLIC, KEY_SECRET } key_kind;

/* Those that take a `problem` return false after writing to it. */

/* Appends every key of the file, of which there must be one at least. */
bool keys_read_all(const char *path, key_kind kind, vecenv_buffer *keys, text *problem);
bool keys_read_one(const char *path, key_kind kind, key_bytes *out, text *problem);

/* Makes NAME.key and NAME.pub, and replaces neither. */
bool keys_generate(const char *name, text *problem);

/* The secret that this user's servers share when they are given none. It is made on first use. */
bool keys_read_users_own(key_bytes *out, text *problem);

key_bytes key_public_of(const key_bytes *secret);
void key_to_text(const key_bytes *self, char out[KEY_TEXT_SIZE]);

/* A checkpoint can set any attribute of an env, and may show what a client is not allowed to read.
 * So it is encrypted and authenticated, for one env and one purpose. */
typedef enum seal_purpose { SEAL_CHECKPOINT, SEAL_DRAWS, SEAL_STATE, SEAL_PURPOSES } seal_purpose;

typedef struct seal {
    key_bytes keys[SEAL_PURPOSES];
} seal;

seal seal_for(const key_bytes *secret, const char *env);

/* Writes one binary. */
void seal_write(const seal *self, seal_purpose purpose, vecenv_bytes plain, vecenv_buffer *out);

/* Appends the plain bytes. False if this seal did not make them. */
bool seal_open(const seal *self, seal_purpose purpose, vecenv_bytes sealed, vecenv_buffer *out);

#endif
