/* Steps an env around Gymnasium's default wrappers, and a MuJoCo env straight into the batch.
 *
 * MuJoCo evicts Python's code and objects from the processor's caches, so even a short visit to
 * them costs a sixth of a HalfCheetah's step. A shortcut reads the attributes once, and makes no
 * object for MuJoCo's results. So it must be closed whenever other code may change the env. */
#ifndef ACCELERATION_SHORTCUT_H
#define ACCELERATION_SHORTCUT_H

#include "python/bridge/bridge.h"

/* Those of a worker's envs. Each function takes NULL for a set that has none. */
typedef struct shortcut_set shortcut_set;

/* `find_way` is `way_of` in python/vecenv/_worker/acceleration/shortcuts.py. `observation` is NULL
 * unless the observation and the action are each one leaf. The caller keeps both alive. NULL
 * without memory. */
shortcut_set *shortcuts_new(vecenv_worker *worker, const vecenv_leaf *observation,
                            uint32_t env_count, PyObject *find_way);

/* The next step opens it again, if it can. */
void shortcuts_close(shortcut_set *self, uint32_t env);
void shortcuts_close_all(shortcut_set *self);

/* True if it stepped the env, and wrote its results; or if it sets `result` to what `step` returns,
 * or an exception. Otherwise nothing has changed. */
bool shortcuts_write_step(shortcut_set *self, const vecenv_work *work, uint32_t env,
                          PyObject **result);

/* Returns what `wrapped.step(action)` does. */
PyObject *shortcuts_call_step(shortcut_set *self, uint32_t env, PyObject *wrapped,
                              PyObject *action);

#endif
