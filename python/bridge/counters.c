/* A pool's counters, as a dict. */
#include "learner.h"

#define STATS_READER_NAME "vecenv.stats_reader"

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

static void close_stats_reader(PyObject *capsule)
{
    vecenv_stats_close(PyCapsule_GetPointer(capsule, STATS_READER_NAME));
}

/* Takes the pid of a supervisor or a gateway. Returns None if it has no pool that this process may
 * read. If the pool runs another release of vecenv, returns that release's name as bytes. */
EXPORT PyObject *bridge_open_stats_reader(PyObject *supervisor)
{
    char release[VECENV_RELEASE_SIZE];
    vecenv_stats_reader *stats_reader =
        vecenv_stats_open((pid_t)PyLong_AsLong(supervisor), release);
    if (stats_reader) {
        return PyCapsule_New(stats_reader, STATS_READER_NAME, close_stats_reader);
    }
    bool is_other = *release && strcmp(release, VECENV_VERSION) != 0;
    return is_other ? PyBytes_FromString(release) : new_reference(Py_None);
}

/* None once the pool has ended. */
EXPORT PyObject *bridge_read_counters(PyObject *capsule)
{
    return read_counters(PyCapsule_GetPointer(capsule, STATS_READER_NAME), true);
}
