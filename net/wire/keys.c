#include "net/wire/keys.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "net/wire/libzmq.h"

/* A key is a line: its label, which ends in the format's version, the key in Z85, and any comment.
 */
static const char *const labels[] = {"vecenv-public-1", "vecenv-secret-1"};
static const char *const kind_names[] = {"public", "secret"};
static const char blanks[] = " \t\r\n";
static const char byte_order_mark[] = "\xef\xbb\xbf";

enum { LONGEST_LINE = 1024, MAX_LINES = 1 << 20 };

/* Returns NULL, or what is wrong with the line. */
static const char *read_line(char *line, key_kind kind, vecenv_buffer *keys)
{
    char *rest = NULL;
    line += strncmp(line, byte_order_mark, strlen(byte_order_mark)) ? 0 : strlen(byte_order_mark);
    const char *label = strtok_r(line, blanks, &rest);
    if (!label || *label == '#') {
        return NULL;
    }
    if (strcmp(label, labels[!kind]) == 0) {
        return kind == KEY_PUBLIC ? "is a secret key, where a public one (NAME.pub) belongs"
                                  : "is a public key, where a secret one (NAME.key) belongs";
    }
    if (strcmp(label, labels[kind]) != 0) {
        return "is not a key that `vecenv-server --keygen` of this release makes";
    }
    const char *digits = strtok_r(NULL, blanks, &rest);
    key_bytes found;
    if (!digits || strlen(digits) != KEY_TEXT_SIZE - 1 || !zmq_z85_decode(found.bytes, digits)) {
        return "has a key that is cut short or damaged";
    }
    buffer_append(keys, &found, sizeof found);
    return keys->failed ? "does not fit in memory" : NULL;
}

bool keys_read_all(const char *path, key_kind kind, vecenv_buffer *keys, text *problem)
{
    FILE *file = fopen(path, "re");
    const char *flaw = NULL;
    size_t before = keys->size;
    unsigned number = 0;
    for (char line[LONGEST_LINE]; file && !flaw && fgets(line, sizeof line, file);) {
        flaw = ++number > MAX_LINES ? "is too many" : read_line(line, kind, keys);
    }
    if (!file || ferror(file)) {
        say(problem, "cannot read the key file %s: %s", path, strerror(errno));
    } else if (flaw) {
        say(problem, "line %u of %s %s", number, path, flaw);
    } else if (keys->size == before) {
        say(problem, "%s holds no %s key", path, kind_names[kind]);
    }
    bool is_good = file && !ferror(file) && !flaw && keys->size > before;
    if (file) {
        fclose(file);
    }
    return is_good;
}

bool keys_read_one(const char *path, key_kind kind, key_bytes *out, text *problem)
{
    vecenv_buffer keys = {0};
    bool is_good = keys_read_all(path, kind, &keys, problem);
    if (is_good && keys.size > sizeof *out) {
        say(problem, "%s holds several keys, where one belongs", path);
        is_good = false;
    }
    if (is_good) {
        memcpy(out, keys.data, sizeof *out);
    }
    vecenv_buffer_free(&keys);
    return is_good;
}

key_bytes key_public_of(const key_bytes *secret)
{
    key_bytes public_key = {0};
    crypto_scalarmult_base(public_key.bytes, secret->bytes);
    return public_key;
}

void key_to_text(const key_bytes *self, char out[KEY_TEXT_SIZE])
{
    zmq_z85_encode(out, self->bytes, KEY_SIZE);
}

static bool write_key(const char *path, key_kind kind, const key_bytes *value, text *problem)
{
    char digits[KEY_TEXT_SIZE];
    key_to_text(value, digits);
    int file =
        open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kind == KEY_SECRET ? 0600 : 0644);
    bool is_written = file >= 0 && dprintf(file, "%s %s\n", labels[kind], digits) > 0;
    is_written &= file >= 0 && close(file) == 0;
    if (!is_written) {
        say(problem, "cannot make %s: %s", path, strerror(errno));
    }
    if (!is_written && file >= 0) {
        unlink(path);
    }
    return is_written;
}

static key_bytes new_secret(void)
{
    key_bytes secret;
    randombytes_buf(secret.bytes, sizeof secret.bytes);
    return secret;
}

bool keys_generate(const char *name, text *problem)
{
    char secret_path[PATH_MAX];
    char public_path[PATH_MAX];
    snprintf(secret_path, sizeof secret_path, "%s.key", name);
    snprintf(public_path, sizeof public_path, "%s.pub", name);
    key_bytes secret = new_secret();
    key_bytes public_key = key_public_of(&secret);
    if (!write_key(secret_path, KEY_SECRET, &secret, problem)) {
        return false;
    }
    bool is_whole = write_key(public_path, KEY_PUBLIC, &public_key, problem);
    if (!is_whole) {
        unlink(secret_path);
    }
    return is_whole;
}

static void make_folders_of(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

bool keys_read_users_own(key_bytes *out, text *problem)
{
    const char *state = getenv("XDG_STATE_HOME");
    const char *home = getenv("HOME");
    bool has_state = state && *state == '/';
    if (!has_state && !(home && *home == '/')) {
        say(problem, "neither XDG_STATE_HOME nor HOME is set");
        return false;
    }
    char path[PATH_MAX];
    char draft[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s%s/vecenv/seal.key", has_state ? state : home,
             has_state ? "" : "/.local/state");
    if (access(path, F_OK) != 0) {
        /* Written aside and linked into place, so that servers that start together all read the
         * same key. */
        key_bytes secret = new_secret();
        snprintf(draft, sizeof draft, "%s.%08x", path, randombytes_random());
        make_folders_of(path);
        if (!write_key(draft, KEY_SECRET, &secret, problem)) {
            return false;
        }
        (void)!link(draft, path);
        unlink(draft);
    }
    return keys_read_one(path, KEY_SECRET, out, problem);
}

seal seal_for(const key_bytes *secret, const char *env)
{
    seal self;
    key_bytes for_env;
    crypto_generichash(for_env.bytes, KEY_SIZE, (const uint8_t *)env, strlen(env), secret->bytes,
                       KEY_SIZE);
    for (size_t purpose = 0; purpose < SEAL_PURPOSES; purpose++) {
        crypto_kdf_derive_from_key(self.keys[purpose].bytes, KEY_SIZE, purpose, "vecenv-1",
                                   for_env.bytes);
    }
    return self;
}

enum { SEAL_SIZE = crypto_secretbox_NONCEBYTES + crypto_secretbox_MACBYTES };

void seal_write(const seal *self, seal_purpose purpose, vecenv_bytes plain, vecenv_buffer *out)
{
    vecenv_buffer sealed = {0};
    uint8_t *nonce = buffer_extend(&sealed, SEAL_SIZE + plain.size);
    if (nonce) {
        randombytes_buf(nonce, crypto_secretbox_NONCEBYTES);
        crypto_secretbox_easy(nonce + crypto_secretbox_NONCEBYTES, plain.data, plain.size, nonce,
                              self->keys[purpose].bytes);
    }
    write_binary(out, buffer_bytes(&sealed));
    out->failed |= sealed.failed;
    vecenv_buffer_free(&sealed);
}

bool seal_open(const seal *self, seal_purpose purpose, vecenv_bytes sealed, vecenv_buffer *out)
{
    uint8_t *plain = sealed.size > SEAL_SIZE ? buffer_extend(out, sealed.size - SEAL_SIZE) : NULL;
    const uint8_t *nonce = bytes_take(&sealed, crypto_secretbox_NONCEBYTES);
    return plain && nonce &&
           crypto_secretbox_open_easy(plain, sealed.data, sealed.size, nonce,
                                      self->keys[purpose].bytes) == 0;
}
