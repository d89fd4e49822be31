/* The driver's resets and steps. The usual one runs no Python but the env's own; for everything
 * unusual it asks the host, a vecenv._worker.host.EnvHost. */
#ifndef BRIDGE_WORKER_STEPS_H
#define BRIDGE_WORKER_STEPS_H

#include "python/bridge/acceleration/shortcut.h"

typedef struct python_driver {
    vecenv_driver functions;
    vecenv_worker *worker;
    uint32_t env_count;
    PyObject *host;
    PyThreadState *thread; /* while the loop waits, an env's own threads may have the GIL */
    uint64_t turns;        /* how often the driver has taken the GIL */
    uint64_t last_save;    /* the sum of `turns` and the command's number, at the latest save */

    const vecenv_leaf *leaves;
    size_t leaf_count;
    /* From host.configure. `split` and `join` are None for a space that is one leaf. */
    PyObject *configuration;
    PyObject *envs;
    PyObject *split;
    PyObject *join;
    PyObject *dumps;
    shortcut_set *shortcuts; /* NULL unless some env may have one */
} python_driver;

static inline python_driver *take_gil(void *argument)
{
    python_driver *self = argument;
    PyEval_RestoreThread(self->thread);
    self->turns++;
    return self;
}

static inline void release_gil(python_driver *self)
{
    self->thread = PyEval_SaveThread();
}

/* Takes a borrowed value, which may be NULL after an error. False with an exception. */
bool report_part(python_driver *self, uint32_t env, vecenv_part part, PyObject *value);

/* Reports the current exception. For SystemExit, or a type in restart_on, the worker ends. */
void report_exception(python_driver *self, uint32_t env);

void reset_python_envs(void *argument, const vecenv_work *work);
void step_python_envs(void *argument, const vecenv_work *work);

#endif
