/* Steps a MuJoCo env that has only Gymnasium's default wrappers straight into the batch.
 *
 * MuJoCo evicts Python's code and objects from the processor's caches, so even a short visit to
 * them costs a sixth of a HalfCheetah's step. A shortcut reads the env's attributes once, and makes
 * no object for its results. So it must be closed whenever other code may change the env. */
#ifndef ACCELERATION_SHORTCUT_H
#define ACCELERATION_SHORTCUT_H

#include "python/bridge/bridge.h"

/* Those of a worker's envs. Each function takes NULL for a set that has none. */
typedef struct shortcut_set shortcut_set;

/* `find_way` is `way_of` in python/vecenv/_worker/acceleration/shortcuts.py, for an env's index.
 * The caller keeps it and the leaf alive. NULL without memory. */
shortcut_set *shortcuts_new(vecenv_worker *worker, const vecenv_leaf *observation,
                            uint32_t env_count, PyObject *find_way);

/* The next step opens it again, if it can. */
void shortcuts_close(shortcut_set *self, uint32_t env);
void shortcuts_close_all(shortcut_set *self);

typedef enum shortcut_outcome {
    SHORTCUT_WRITTEN,
    SHORTCUT_STEPPED, /* `result` is what `step` would return, or NULL with an exception */
    SHORTCUT_REFUSED, /* nothing has changed */
} shortcut_outcome;

shortcut_outcome shortcuts_step(shortcut_set *self, const vecenv_work *work, uint32_t env,
                                PyObject **result);

#endif
