/* The learner's few dealings with servers. To the rest of the pool, vecenv-gateway looks like a
 * supervisor and its workers. */
#ifndef RUNTIME_LEARNER_REMOTE_H
#define RUNTIME_LEARNER_REMOTE_H

#include "runtime/learner/pool.h"

/* Refuses what a server would. */
vecenv_status remote_check_request(vecenv_pool *pool, const vecenv_request *request);

/* The first part of a remote pool's start, in which its servers say how many workers it gets. False
 * if the time `until` came first. */
bool remote_await_workers(vecenv_pool *pool, double until);

#endif
