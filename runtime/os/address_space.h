/* The caps of `ulimit -v` and `ulimit -d`, with which some schedulers limit a job's memory. Past
 * one an allocation fails, however much memory is free. */
#ifndef RUNTIME_OS_ADDRESS_SPACE_H
#define RUNTIME_OS_ADDRESS_SPACE_H

#include "runtime/os/text.h"

/* The bytes that this process may still map; UINT64_MAX if it has no cap. */
uint64_t address_space_left(void);

/* In the learner, adds a sentence that names the tighter cap, after a space; nothing if there is
 * none. */
void say_address_space_cap(text *out);

#endif
