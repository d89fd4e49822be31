/* A pool's counters, as a dict. */
#include "learner.h"

#define STATS_READER_NAME "vecenv.watcher"

static PyObject *read_counters(vecenv_stats_reader *stats_reader, bool with_costs)
{
    vecenv_buffer out = {0};
    if (!stats_reader || !vecenv_read_counters(stats_reader, with_costs, &out)) {
        return new_reference(Py_None);
    }
    PyObject *counters = out.failed ? PyErr_NoMemory() : decode((vecenv_bytes){out.data, out.size});
    vecenv_buffer_free(&out);
    return counters;
}

/* None if the pool is closed, or is waiting for its servers. */
EXPORT PyObject *bridge_own_counters(PyObject *capsule, PyObject *with_costs)
{
    return read_counters(vecenv_pool_stats(learner_of(capsule)->pool), with_costs == Py_True);
}

static void unwatch(PyObject *capsule)
{
    vecenv_stats_close(PyCapsule_GetPointer(capsule, STATS_READER_NAME));
}

/* None if that process holds no pool that this one may read; the release, as bytes, of a pool that
 * has another. */
EXPORT PyObject *bridge_watch(PyObject *supervisor)
{
    char release[VECENV_RELEASE_SIZE];
    vecenv_stats_reader *stats_reader =
        vecenv_stats_open((pid_t)PyLong_AsLong(supervisor), release);
    if (stats_reader) {
        return PyCapsule_New(stats_reader, STATS_READER_NAME, unwatch);
    }
    bool is_other = *release && strcmp(release, VECENV_VERSION) != 0;
    return is_other ? PyBytes_FromString(release) : new_reference(Py_None);
}

/* None once the pool has ended. */
EXPORT PyObject *bridge_watched_counters(PyObject *capsule)
{
    return read_counters(PyCapsule_GetPointer(capsule, STATS_READER_NAME), true);
}
