/* Saves a crash that repeats in crash_dir, for `vecenv replay`. */
#ifndef RUNTIME_LEARNER_RECOVERY_CRASH_RECORD_H
#define RUNTIME_LEARNER_RECOVERY_CRASH_RECORD_H

#include "runtime/learner/transport/link.h"

typedef struct crash_saver crash_saver;

/* Makes the folder. NULL after it has failed the context. */
crash_saver *crash_saver_new(pool_context *context, const vecenv_config *config);
void crash_saver_free(crash_saver *self);

/* What builds the envs again. */
void crash_saver_set_recipe(crash_saver *self, vecenv_bytes recipe);

/* Says in `outcome` where it went, or why it did not. Returns the path, to be freed, or NULL. */
char *crash_saver_save(crash_saver *self, const worker_link *link, vecenv_bytes description,
                       const vecenv_buffer *replay_log, const char *message, text *outcome);

#endif
