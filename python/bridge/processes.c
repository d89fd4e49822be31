/* Runs the supervisor inside an interpreter. */
#include <errno.h>
#include <unistd.h>

#include "bridge.h"

pid_t fork_python(void)
{
    PyOS_BeforeFork();
    pid_t pid = fork();
    int error = errno;
    if (pid == 0) {
        PyOS_AfterFork_Child();
    } else {
        PyOS_AfterFork_Parent();
    }
    errno = error;
    return pid;
}

/* An exception is printed, and counts as `fallback`. */
static bool truth_of(PyObject *result, bool fallback)
{
    if (!result) {
        PyErr_Print();
        return fallback;
    }
    bool is_true = result == Py_True;
    release(result);
    return is_true;
}

static bool prepare(void *hooks, const char *env, vecenv_bytes options)
{
    (void)env;
    return truth_of(PyObject_CallMethod(hooks, "prepare", "(N)", decode(options)), false);
}

static bool may_start_rest(void *hooks)
{
    return truth_of(PyObject_CallMethod(hooks, "may_start_rest", NULL), true);
}

/* Returns None when the pool is over, or a seat as a tuple in each new worker. */
EXPORT PyObject *bridge_supervise(PyObject *descriptors, PyObject *python_hooks)
{
    vecenv_tether tether = VECENV_PROGRAM_TETHER;
    if (!PyArg_ParseTuple(descriptors, "|ii", &tether.socket, &tether.segment)) {
        return NULL;
    }
    vecenv_supervisor_hooks hooks = {python_hooks, fork_python, prepare, may_start_rest};
    vecenv_seat seat;
    if (!vecenv_supervise(tether, &hooks, &seat)) {
        return new_reference(Py_None);
    }
    return Py_BuildValue("iiIIIIId", seat.segment, seat.stacks, seat.worker, seat.num_workers,
                         seat.first_env, seat.env_count, seat.restarts, seat.beat_period);
}
