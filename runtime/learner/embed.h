/* For language bindings: the learner, beyond what vecenv.h offers. */
#ifndef RUNTIME_LEARNER_EMBED_H
#define RUNTIME_LEARNER_EMBED_H

#include "runtime/cuda/embed.h"
#include "runtime/learner/transport/views.h"
#include "runtime/monitor/embed.h"

/* vecenv_open is these steps: create, one launch, and vecenv_wait. With config->env NULL, the
 * options are whatever the binding wants to send to its supervisor, and a step may give each env
 * an encoded action in `arguments`, or columns of any dtype and shape. */
vecenv_status vecenv_create(const vecenv_config *config, vecenv_pool **out);
vecenv_status vecenv_launch_program(vecenv_pool *pool, char *const *argv, char *const *envp);

/* Starts vecenv-worker; or for a pool with servers, vecenv-gateway. */
vecenv_status vecenv_launch_native(vecenv_pool *pool, const char *program, char *const *envp);

/* Returns twice. In the child `fds` is filled in, and the pool must not be used again; in the
 * learner its descriptors are -1. */
vecenv_status vecenv_launch_fork(vecenv_pool *pool, pid_t (*fork_process)(void),
                                 vecenv_supervisor_fds *fds);

/* For a pool of one worker, which is to be vecenv_worker_in_learner. There is no supervisor. Before
 * each wait, which must have a timeout of 0, call the second function and vecenv_worker_serve. */
vecenv_status vecenv_launch_in_learner(vecenv_pool *pool, vecenv_worker_spec *spec);

/* Until the next wait, the time counts as the envs' and not as the learner's own. */
void vecenv_lend_thread(vecenv_pool *pool);

/* What a crash record needs to build the binding's envs again: one encoded value. */
void vecenv_set_recipe(vecenv_pool *pool, vecenv_bytes recipe);

/* What num_workers = 0 stands for. */
uint32_t vecenv_auto_workers(const char *env, uint32_t num_envs);

/* Before the first wait: what the global generators of remote Python workers follow from. */
void vecenv_set_remote_seed(vecenv_pool *pool, uint32_t seed);

/* For a pool with servers: `gone` is lost at once, and `added` may take envs. Either may be "". */
void vecenv_replace_server(vecenv_pool *pool, const char *gone, const char *added);

/* The caller was interrupted: a reset may discard the request that is under way. If that has just
 * finished, it is pending again, and the next wait or recv gives the same result. */
void vecenv_abandon(vecenv_pool *pool);

/* The last wait's result can never be delivered, so the envs that it moved need a reset. */
void vecenv_forfeit(vecenv_pool *pool);

/* For a caller that resets every env itself, and gives up an episode that keeps failing. While it
 * is set, there is no same-step autoreset, a death in a step or a reset does not count towards
 * max_restarts, and a reset that keeps killing its worker fails with that fault. */
void vecenv_set_evaluating(vecenv_pool *pool, bool is_evaluating);

/* After a shutdown, frees the journals, the result and all else that only requests use. */
void vecenv_release_work(vecenv_pool *pool);

/* vecenv_save, with bytes of the binding's own. After VECENV_PENDING, call it again. */
vecenv_status vecenv_try_save(vecenv_pool *pool, const uint32_t *env_ids, size_t env_count,
                              vecenv_bytes extra, double timeout, vecenv_buffer *out);

/* Those bytes, between a load's submit and its wait. */
vecenv_bytes vecenv_loaded_extra(const vecenv_pool *pool);

/* vecenv_recv with no observations in the result. vecenv_gather then copies a leaf's rows. */
vecenv_status vecenv_recv_in_place(vecenv_pool *pool, double timeout);
void vecenv_gather(const vecenv_pool *pool, size_t leaf, void *out);

/* The binding has finished with the latest batch: until now was not the learner's own time. */
void vecenv_mark_delivered(vecenv_pool *pool);

/* It belongs to the pool. NULL while that has no shared memory. */
vecenv_stats_reader *vecenv_pool_stats(vecenv_pool *pool);

/* Reports are what a binding's workers write beside their replies, such as log records. They are in
 * a file in memory, so they outlive a crash, and no worker waits for the learner to read them. */

/* Before the launch. The caller closes it. -1 with errno set on failure. */
int vecenv_open_reports(vecenv_pool *pool);

/* Whether one has been written since the mark. No system call. */
bool vecenv_has_reports(const vecenv_pool *pool);
void vecenv_mark_reports_seen(vecenv_pool *pool);

/* Each worker's vecenv_reporter gets these before its next command. False if they are too long. */
bool vecenv_set_report_settings(vecenv_pool *pool, vecenv_bytes settings);

/* A view is a batch's observations, in memory that stays as it is until the view is released. Its
 * holder may write to it, fork, and close the pool. */

/* Before the first wait: reserves spare slots, if observations are large and memory is ample. */
void vecenv_want_views(vecenv_pool *pool);

/* Once for a reset's or a step's result. NULL if it must be copied. */
vecenv_view *vecenv_take_view(vecenv_pool *pool);

/* Where a leaf's column is in a view's memory. False for one that is better copied. */
bool vecenv_view_offset(const vecenv_pool *pool, size_t leaf, size_t *offset);

/* NULL unless the pool is open and uses a device. */
vecenv_device_pool *vecenv_device_pool_of(const vecenv_pool *pool);

#endif
