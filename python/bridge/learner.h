/* The learner's handle on a pool. A call on it returns a status as an int, or else its result. */
#ifndef BRIDGE_LEARNER_H
#define BRIDGE_LEARNER_H

#include "bridge.h"

#define CAPSULE_NAME "vecenv.pool"

typedef struct learner {
    vecenv_pool *pool;
    PyObject *dumps;
    /* A bytearray of one byte, which changes with each request sent and each result taken. */
    PyObject *submissions;
    uint64_t batch_count; /* how many have been built */
    uint32_t readers;     /* of the result. One may run a signal handler that closes the pool. */
    bool is_native;
    bool has_device;
    PyObject *targets;    /* with copy=False, the arrays that every batch is written to */
    vecenv_buffer events; /* the kind, message and stack of each that is yet to be logged */
    PyObject *watched;    /* reports.c's; NULL unless the workers are local Python ones */
} learner;

static inline learner *learner_of(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, CAPSULE_NAME);
}

/* batches.c */

PyObject *build_batch(learner *self, const vecenv_result *result);

/* device.c */

/* A capsule that holds the result's observations on the device. */
PyObject *deliver_to_device(vecenv_pool *pool);

/* reports.c */

/* Gives the workers the learner's log levels and warnings filters, if those have changed. False
 * with an exception. */
bool update_settings(learner *self);

/* views.c */

/* The owner of a view of the latest batch. NULL, perhaps with an exception, if it must be copied.
 */
PyObject *take_view(vecenv_pool *pool);

/* An array over one column. NULL, perhaps with an exception, if the column must be copied. */
PyObject *view_column(PyObject *owner, const vecenv_pool *pool, size_t leaf);

#endif
