/* Runs the supervisor, a worker or a crash record inside an interpreter. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "python/bridge/bridge.h"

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

#define SPEC_FORMAT "iiIIIIIdII"

static PyObject *spec_fields(const vecenv_worker_spec *spec)
{
    return Py_BuildValue(SPEC_FORMAT, spec->segment, spec->stacks, spec->worker, spec->num_workers,
                         spec->first_env, spec->env_count, spec->restarts, spec->beat_period,
                         spec->has_standbys, spec->builds_late);
}

/* Returns None when the pool is over, or a worker spec as a tuple in each new worker. */
EXPORT PyObject *bridge_supervise(PyObject *descriptors, PyObject *python_hooks)
{
    vecenv_supervisor_fds fds = VECENV_PROGRAM_FDS;
    if (!PyArg_ParseTuple(descriptors, "|ii", &fds.socket, &fds.segment)) {
        return NULL;
    }
    vecenv_supervisor_hooks hooks = {python_hooks, fork_python, prepare, may_start_rest};
    vecenv_worker_spec spec;
    if (!vecenv_supervise(fds, &hooks, &spec)) {
        return new_reference(Py_None);
    }
    return spec_fields(&spec);
}

EXPORT PyObject *bridge_catch_job_signals(void)
{
    vecenv_catch_job_signals();
    return new_reference(Py_None);
}

static vecenv_worker *this_worker;
static uint32_t env_count;

/* Native code that calls exit() leaves a Python stack too. */
static void write_stack_at_exit(void)
{
    raise(vecenv_stack_signal());
}

/* Starts the heartbeat, and returns the descriptor and the signal for stacks. */
EXPORT PyObject *bridge_attach(PyObject *fields)
{
    vecenv_worker_spec spec;
    if (!PyArg_ParseTuple(fields, SPEC_FORMAT, &spec.segment, &spec.stacks, &spec.worker,
                          &spec.num_workers, &spec.first_env, &spec.env_count, &spec.restarts,
                          &spec.beat_period, &spec.has_standbys, &spec.builds_late)) {
        return NULL;
    }
    this_worker = vecenv_worker_attach(&spec);
    env_count = spec.env_count;
    if (!this_worker) {
        return PyErr_Format(PyExc_OSError, "worker %u could not map its channel or start a thread",
                            spec.worker);
    }
    atexit(write_stack_at_exit);
    return Py_BuildValue("ii", vecenv_worker_stack_file(this_worker), vecenv_stack_signal());
}

EXPORT PyObject *bridge_work(PyObject *host, PyObject *dumps)
{
    const vecenv_driver *driver = python_driver_for(this_worker, env_count, host, dumps);
    if (!driver) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    int code = vecenv_worker_run(this_worker, driver);
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(code);
}

EXPORT PyObject *bridge_report_acceleration(PyObject *text)
{
    if (this_worker) {
        vecenv_worker_report_acceleration(this_worker, PyBytes_AsString(text));
    }
    return new_reference(Py_None);
}

/* Its callers have released the GIL. */
static void call_reporter(PyObject *reporter, const char *method, const vecenv_bytes *argument)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    truth_of(argument ? PyObject_CallMethod(reporter, method, "y#", argument->data,
                                            (Py_ssize_t)argument->size)
                      : PyObject_CallMethod(reporter, method, NULL),
             false);
    PyGILState_Release(gil);
}

static void take_settings(void *reporter, vecenv_bytes settings)
{
    call_reporter(reporter, "take_settings", &settings);
}

static void before_reply(void *reporter)
{
    call_reporter(reporter, "before_reply", NULL);
}

EXPORT PyObject *bridge_set_reporter(PyObject *reporter, PyObject *wants_replies)
{
    vecenv_worker_set_reporter(this_worker,
                               (vecenv_reporter){new_reference(reporter), take_settings,
                                                 wants_replies == Py_True ? before_reply : NULL});
    return new_reference(Py_None);
}

EXPORT PyObject *bridge_report(PyObject *file, PyObject *report)
{
    vecenv_bytes bytes = {(const uint8_t *)PyBytes_AsString(report), (size_t)PyBytes_Size(report)};
    return PyBool_FromLong(vecenv_worker_report(this_worker, (int)PyLong_AsLong(file), bytes));
}

EXPORT PyObject *bridge_activity(void)
{
    vecenv_activity now = vecenv_worker_activity(this_worker);
    return Py_BuildValue("isI", now.env, vecenv_phase_name(now.phase), now.restarts);
}

EXPORT PyObject *bridge_pause(PyObject *is_paused)
{
    vecenv_worker_pause(this_worker, is_paused == Py_True);
    return new_reference(Py_None);
}

/* A process reproduces one record at most. */
static vecenv_record this_record;

/* Returns the record's format version, native env, message, recipe and worker spec. */
EXPORT PyObject *bridge_open_record(PyObject *path)
{
    vecenv_record *saved = &this_record;
    vecenv_buffer_free(&saved->file);
    if (!vecenv_record_open(PyBytes_AsString(path), saved)) {
        return PyErr_Format(PyExc_ValueError, "%s", saved->problem);
    }
    return Py_BuildValue("IyyNN", saved->version, saved->env, saved->message,
                         decode(*saved->env ? (vecenv_bytes){0} : saved->recipe),
                         spec_fields(&saved->spec));
}

/* Returns whether nothing went wrong, and what happened. */
EXPORT PyObject *bridge_reproduce(PyObject *host, PyObject *dumps)
{
    vecenv_record *saved = &this_record;
    this_worker = vecenv_worker_alone(&saved->spec);
    const vecenv_driver *driver =
        python_driver_for(this_worker, saved->spec.env_count, host, dumps);
    if (!driver) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool is_clean = vecenv_worker_reproduce(this_worker, driver, saved);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("Ny", PyBool_FromLong(is_clean), saved->problem);
}
