/* Makes memory that is shared with other processes private for a while. */
#ifndef RUNTIME_WORKER_GUARD_SHARED_MEMORY_H
#define RUNTIME_WORKER_GUARD_SHARED_MEMORY_H

#include "runtime/worker/guard/page.h"

bool ranges_make_private(const shared_range *ranges, size_t count);
void ranges_share_again(void);

#endif
