/* Crash records: a worker's replay log and the command that killed it, in a file. See envelope.h.
 *
 * In version 1 the replay log has no plan, its sticky calls may be method calls, and its
 * checkpoints are pickles.
 */
#ifndef RUNTIME_PROTOCOL_CRASH_RECORD_H
#define RUNTIME_PROTOCOL_CRASH_RECORD_H

#include "runtime/protocol/envelope.h"

extern const stored_format crash_record_format;

#endif
