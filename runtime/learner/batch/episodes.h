/* Where each env is in its episode, and so what it is to do next. The learner decides this, so that
 * a worker's replacement needs no memory of episodes. */
#ifndef RUNTIME_LEARNER_BATCH_EPISODES_H
#define RUNTIME_LEARNER_BATCH_EPISODES_H

#include "runtime/learner/batch/result.h"

/* Saved states hold the first five of these numbers. The rest occur only within a job. */
typedef enum episode_state {
    ENV_FRESH = 0, /* never reset */
    ENV_RUNNING = 1,
    ENV_DONE = 2,   /* next-step autoreset: its next step is a reset */
    ENV_CUT = 3,    /* its worker died mid-episode: report a truncation */
    ENV_UNSEEN = 4, /* it may have moved on from what the caller saw: only a reset will do */
    ENV_ENDED,      /* its worker ended between the episode's last step and its same-step reset */
    ENV_STEPPED,    /* its worker retired after this job's step, whose results stand */
} episode_state;

typedef struct episode_table episode_table;

/* NULL without memory. */
episode_table *episodes_new(pool_context *context, const slot_set *slots, const job_set *jobs,
                            result_builder *result);
void episodes_free(episode_table *self);

/* The second is for a load, just before episodes_advance. */
episode_state episodes_state(const episode_table *self, uint32_t env);
void episodes_set_state(episode_table *self, uint32_t env, episode_state state);

/* Fills in the job's tasks. False if there is nothing for the worker to do. */
bool episodes_plan(const episode_table *self, const job *work);

/* A reset, a step or a load has been answered. Also writes the rows of envs that did not run. */
void episodes_advance(episode_table *self, job *work);

/* The worker has stepped its envs and retired, leaving their resets to a replacement. */
void episodes_pause(episode_table *self, job *work);

/* After a death: the first for each env that was not brought back, and then the second, which has
 * the others do the job again. */
void episodes_lose(episode_table *self, const job *work, uint32_t env);
void episodes_resume(episode_table *self, job *work);

/* The caller will never see what this env, or each selected env, last did. It needs a reset. */
void episodes_forfeit_env(episode_table *self, uint32_t env);
void episodes_forfeit_selected(episode_table *self);

/* VECENV_E_RESET_NEEDED if any of these envs was forfeited. */
vecenv_status episodes_check_steppable(const episode_table *self, uint32_t first_env,
                                       uint32_t count);

/* Its episode was cut short, and its next step reports that. */
bool episodes_is_cut(const episode_table *self, uint32_t env);

/* Its step in the job under way is done, though by a process that is gone. */
bool episodes_has_stepped(const episode_table *self, uint32_t env);

/* By the flags in the job's slot. */
bool episodes_has_finished(const episode_table *self, const job *work, uint32_t env);

#endif
