/* Crash records: a worker's replay log and the command that killed it, in a file.
 *
 *   "vecenv crash record\n" | version: u32 | digest of the body: u32 | size of the body: u64 | body
 *
 * The numbers are little-endian. The body is a map; a reader ignores keys that it does not know. In
 * version 1 the replay log has no plan, its sticky calls may be method calls, and its checkpoints
 * are pickles.
 */
#ifndef RUNTIME_PROTOCOL_CRASH_RECORD_H
#define RUNTIME_PROTOCOL_CRASH_RECORD_H

#include <stdint.h>

#define CRASH_RECORD_MAGIC "vecenv crash record\n"

enum { CRASH_RECORD_VERSION = 2 };

typedef struct __attribute__((packed)) crash_record_head {
    char magic[sizeof CRASH_RECORD_MAGIC - 1];
    uint32_t version;
    uint32_t digest;
    uint64_t size;
} crash_record_head;

#endif
