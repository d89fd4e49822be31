/* The global random generators of a worker.
 *
 * Envs that share a worker draw from them in turn, but are saved at different times, so a replay
 * runs some envs without their siblings. To give each the numbers that it had, the worker records
 * every change that it finds between two envs' turns. These records are the draws, four values
 * each: the turn's place in the command, the generator, an offset, and the bytes from there on.
 */
#ifndef RUNTIME_WORKER_GENERATORS_H
#define RUNTIME_WORKER_GENERATORS_H

#include "runtime/worker/embed.h"

enum { MAX_GENERATORS = 8 };

typedef struct generators {
    vecenv_generator live[MAX_GENERATORS];
    uint8_t *known[MAX_GENERATORS]; /* each one's state as the journal has it */
    size_t count;
} generators;

bool generators_add(generators *self, vecenv_generator generator);
void generators_record_draws(generators *self, uint64_t turn, vecenv_buffer *draws);

/* Takes the draws up to and including those of `turn`, and applies them to the known states. */
void generators_repeat_draws(generators *self, uint64_t turn, vecenv_bytes *draws);
void generators_write(const generators *self, vecenv_buffer *out);
void generators_read(generators *self, vecenv_bytes states);

uint32_t generators_digest(const generators *self);

/* Makes the next record of draws hold each generator's whole state. */
void generators_forget(const generators *self);

/* Generators of the same sizes that are not live, for working on recorded draws. Their `live`
 * states are the known ones of `source`, which can so be moved by repeating draws. */
bool generators_watch(generators *self, const generators *source);
void generators_free(generators *self);

/* Overwrites the live generators with their known states. */
void generators_load_known(const generators *self);

#endif
