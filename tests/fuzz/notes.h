#ifndef TESTS_FUZZ_NOTES_H
#define TESTS_FUZZ_NOTES_H

#include "ipc/buffer.h"

void read_as_learner(vecenv_buffer records, uint32_t env_count, bool is_native);

#endif
