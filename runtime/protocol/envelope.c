#include "runtime/protocol/envelope.h"

#include <vecenv/vecenv.h>

#include "runtime/protocol/digest.h"

size_t envelope_begin(vecenv_buffer *out)
{
    size_t mark = out->size;
    buffer_extend(out, sizeof(envelope_head));
    return mark;
}

void envelope_end(vecenv_buffer *out, size_t mark, const stored_format *format)
{
    if (out->failed) {
        return;
    }
    envelope_head head = {.version = format->version, .size = out->size - mark - sizeof head};
    memcpy(head.magic, format->magic, sizeof head.magic);
    head.digest = digest_bytes(0, out->data + mark + sizeof head, head.size);
    memcpy(out->data + mark, &head, sizeof head);
}

uint32_t envelope_open(vecenv_bytes *in, const stored_format *format, text *problem)
{
    envelope_head head = {0};
    size_t size = in->size;
    if (size > 0) {
        memcpy(&head, in->data, size < sizeof head ? size : sizeof head);
    }
    bool has_head = bytes_take(in, sizeof head) != NULL;
    if (memcmp(head.magic, format->magic, sizeof head.magic) != 0) {
        say(problem, "is not a vecenv %s", format->name);
    } else if (has_head && head.version > format->version) {
        say(problem, "has format version %u, but vecenv %s reads up to %u; upgrade vecenv",
            head.version, VECENV_VERSION, format->version);
    } else if (!has_head || in->size < head.size) {
        say(problem, "is damaged: it is cut short, at %zu bytes", size);
    } else if (head.version == 0 || in->size != head.size ||
               digest_bytes(0, in->data, in->size) != head.digest) {
        say(problem, "is damaged: its contents do not match its checksum");
    } else {
        return head.version;
    }
    return 0;
}
