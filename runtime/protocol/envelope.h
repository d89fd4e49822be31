/* What stands around the body of a crash record or a saved state:
 *
 *   20 bytes that name the format | version: u32 | digest of the body: u32 | its size: u64 | body
 *
 * The numbers are little-endian. A body is a map, and a reader ignores keys that it does not know.
 */
#ifndef RUNTIME_PROTOCOL_ENVELOPE_H
#define RUNTIME_PROTOCOL_ENVELOPE_H

#include "ipc/buffer.h"
#include "runtime/os/text.h"

enum { MAGIC_SIZE = 20 };

typedef struct stored_format {
    const char *magic;
    const char *name; /* for messages */
    uint32_t version; /* the one that is written */
} stored_format;

typedef struct __attribute__((packed)) envelope_head {
    char magic[MAGIC_SIZE];
    uint32_t version;
    uint32_t digest;
    uint64_t size;
} envelope_head;

/* The body goes between the two. The first returns the mark that the second needs. */
size_t envelope_begin(vecenv_buffer *out);
void envelope_end(vecenv_buffer *out, size_t mark, const stored_format *format);

/* Leaves `in` at the body, and returns its version. Or it returns 0, and adds to `problem` what is
 * wrong, such as "is damaged: ...". */
uint32_t envelope_open(vecenv_bytes *in, const stored_format *format, text *problem);

#endif
