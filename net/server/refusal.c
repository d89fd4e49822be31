/* Tells a client that its message was refused. */
#include "net/server/server.h"

void server_refuse(const peer *to, const uint8_t *token, const char *code, const char *reason)
{
    vecenv_buffer out = {0};
    container header = map_begin(&out);
    map_envelope(header, "refusal", token);
    map_string(header, "code", code);
    /* It may quote the client, or be cut within a character, and a string must be UTF-8. */
    text plain = {0};
    say(&plain, "%s", reason);
    for (size_t i = 0; i < plain.size; i++) {
        plain.data[i] = (char)((uint8_t)plain.data[i] > '~' ? '?' : plain.data[i]);
    }
    map_string(header, "message", plain.data);
    peer_send(to, &out);
}
