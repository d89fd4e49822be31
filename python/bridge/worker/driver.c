/* Drives Python envs from the worker loop. All but resets and steps is the host's work. */
#include "steps.h"

/* Reports a new reference as an env's value, or else the exception. */
static bool answer(python_driver *self, uint32_t env, PyObject *value)
{
    bool is_reported = report_part(self, env, VECENV_PART_VALUE, value);
    if (!is_reported) {
        report_exception(self, env);
    }
    release(value);
    return is_reported;
}

static void open_envs(void *argument, uint32_t entropy)
{
    python_driver *self = take_gil(argument);
    bool is_good = true;
    for (uint32_t env = 0; is_good && env < self->env_count; env++) {
        vecenv_worker_enter(self->worker, env);
        is_good = answer(self, env, PyObject_CallMethod(self->host, "build", "II", env, entropy));
    }
    release_gil(self);
}

static bool adopt_configuration(python_driver *self)
{
    static void (*const marks[])(vecenv_worker *, uint32_t) = {
        vecenv_worker_save_every_reset, vecenv_worker_mark_builtin, vecenv_worker_mark_known};
    PyObject *regions;
    PyObject *replay_settings;
    PyObject *find_way;
    if (!PyArg_UnpackTuple(self->configuration, "configure", 6, 6, &self->envs, &self->split,
                           &self->join, &regions, &replay_settings, &find_way)) {
        return false;
    }
    if (find_way != Py_None) {
        const vecenv_leaf *only =
            self->split == Py_None && self->join == Py_None ? self->leaves : NULL;
        self->shortcuts = shortcuts_new(self->worker, only, self->env_count, find_way);
    }
    for (Py_ssize_t i = 0; i < PyList_Size(regions); i++) {
        PyObject *region = PyList_GetItem(regions, i);
        vecenv_worker_add_generator(
            self->worker, (vecenv_generator){PyLong_AsVoidPtr(PyTuple_GetItem(region, 0)),
                                             PyLong_AsSize_t(PyTuple_GetItem(region, 1))});
    }
    for (uint32_t env = 0; env < PyList_Size(replay_settings); env++) {
        PyObject *replay = PyTuple_GetItem(PyList_GetItem(replay_settings, env), 0);
        if (replay != Py_None) {
            (replay == Py_True ? vecenv_worker_allow_replay
                               : vecenv_worker_forbid_replay)(self->worker, env);
        }
        for (size_t i = 0; i < sizeof marks / sizeof marks[0]; i++) {
            if (PyTuple_GetItem(PyList_GetItem(replay_settings, env), (Py_ssize_t)i + 1) ==
                Py_True) {
                marks[i](self->worker, env);
            }
        }
    }
    return true;
}

static void configure(void *argument, vecenv_bytes description, const vecenv_leaf *leaves,
                      size_t leaf_count)
{
    python_driver *self = take_gil(argument);
    self->leaves = leaves;
    self->leaf_count = leaf_count;
    self->configuration = PyObject_CallMethod(self->host, "configure", "(N)", decode(description));
    if (!self->configuration || !adopt_configuration(self)) {
        report_exception(self, 0);
    }
    release_gil(self);
}

/* Before the arguments of a call or a set_attr, since even to unpickle them may run the user's
 * code. */
static PyObject *watch_and_decode(const python_driver *self, vecenv_bytes encoded)
{
    PyObject *result = PyObject_CallMethod(self->host, "watch", NULL);
    release(result);
    return result ? decode(encoded) : NULL;
}

static void call(void *argument, uint32_t env, const char *name, vecenv_bytes arguments)
{
    python_driver *self = take_gil(argument);
    shortcuts_close_all(self->shortcuts);
    PyObject *value = PyObject_CallMethod(self->host, "find", "Is", env, name);
    if (value && PyCallable_Check(value)) {
        vecenv_worker_report_method(self->worker, env);
        value = PyObject_CallMethod(self->host, "call", "INN", env, value,
                                    watch_and_decode(self, arguments));
    }
    answer(self, env, value);
    release_gil(self);
}

static void set_attr(void *argument, uint32_t env, const char *name, vecenv_bytes value)
{
    python_driver *self = take_gil(argument);
    shortcuts_close_all(self->shortcuts);
    answer(self, env,
           PyObject_CallMethod(self->host, "set_attr", "IsN", env, name,
                               watch_and_decode(self, value)));
    release_gil(self);
}

static vecenv_saved save(void *argument, uint32_t env, vecenv_saving when, vecenv_buffer *out)
{
    python_driver *self = take_gil(argument);
    /* Between two commands, or in any other turn, code may run that changes what envs share. */
    uint64_t now = self->turns + vecenv_worker_command_number(self->worker);
    bool follows_save = now == self->last_save + 1;
    self->last_save = now;
    PyObject *pair = PyObject_CallMethod(
        self->host, "save", "INNN", env, PyBool_FromLong(when != VECENV_SAVE_BEFORE_RESET),
        PyBool_FromLong(when == VECENV_SAVE_IF_ENOUGH), PyBool_FromLong(follows_save));
    vecenv_saved saved = VECENV_SAVED_NOTHING;
    if (pair && pair != Py_None && encode(PyTuple_GetItem(pair, 0), self->dumps, out)) {
        saved = PyTuple_GetItem(pair, 1) == Py_True ? VECENV_SAVED_ALL : VECENV_SAVED_PART;
    }
    if (PyErr_Occurred()) {
        PyErr_Print();
    }
    release(pair);
    release_gil(self);
    return saved;
}

/* Drops the result of a host method, or reports its exception, and releases the GIL. */
static void finish(python_driver *self, uint32_t env, PyObject *result)
{
    if (!result) {
        report_exception(self, env);
    }
    release(result);
    release_gil(self);
}

static bool restore(void *argument, uint32_t env, vecenv_bytes state, vecenv_restoring how)
{
    python_driver *self = take_gil(argument);
    shortcuts_close_all(self->shortcuts);
    PyObject *pair = PyObject_CallMethod(self->host, "restore", "INNN", env, decode(state),
                                         PyBool_FromLong(how == VECENV_RESTORE_WRAPPERS),
                                         PyBool_FromLong(how == VECENV_RESTORE_FOR_REPLAY));
    PyObject *missing = pair ? PyTuple_GetItem(pair, 0) : NULL;
    for (Py_ssize_t i = 0; missing && i < PyList_Size(missing); i++) {
        vecenv_worker_report_missing(self->worker, env,
                                     PyBytes_AsString(PyList_GetItem(missing, i)));
    }
    bool is_whole = pair && PyTuple_GetItem(pair, 1) == Py_True;
    finish(self, env, pair);
    return is_whole;
}

static void set_replaying(void *argument, bool is_replaying)
{
    python_driver *self = take_gil(argument);
    finish(self, 0,
           PyObject_CallMethod(self->host, "set_replaying", "N", PyBool_FromLong(is_replaying)));
}

static void resume(void *argument, uint32_t restarts)
{
    python_driver *self = take_gil(argument);
    finish(self, 0, PyObject_CallMethod(self->host, "resume", "I", restarts));
}

static void reseed(void *argument, uint32_t env, int64_t seed, bool is_lost)
{
    python_driver *self = take_gil(argument);
    finish(self, env,
           PyObject_CallMethod(self->host, "reseed", "ILN", env, (long long)seed,
                               PyBool_FromLong(is_lost)));
}

static void reseed_shared(void *argument, uint32_t stream)
{
    python_driver *self = take_gil(argument);
    finish(self, 0, PyObject_CallMethod(self->host, "reseed_shared", "I", stream));
}

static bool has_unrecorded_draws(void *argument)
{
    python_driver *self = take_gil(argument);
    PyObject *result = PyObject_CallMethod(self->host, "has_torch_moved", NULL);
    bool has_any = result != Py_False;
    finish(self, 0, result);
    return has_any;
}

static void flush_files(void *argument)
{
    python_driver *self = take_gil(argument);
    finish(self, 0, PyObject_CallMethod(self->host, "flush_files", NULL));
}

static void close_envs(void *argument)
{
    python_driver *self = take_gil(argument);
    for (uint32_t env = 0; env < self->env_count; env++) {
        vecenv_worker_enter(self->worker, env);
        PyObject *result = PyObject_CallMethod(self->host, "close", "I", env);
        if (!result) {
            PyErr_Print();
        }
        release(result);
    }
    release_gil(self);
}

const vecenv_driver *python_driver_for(vecenv_worker *worker, uint32_t env_count, PyObject *host,
                                       PyObject *dumps)
{
    python_driver *self = malloc(sizeof *self);
    if (!self) {
        PyErr_NoMemory();
        return NULL;
    }
    const vecenv_driver driver = {.self = self,
                                  .open = open_envs,
                                  .configure = configure,
                                  .reset = reset_python_envs,
                                  .step = step_python_envs,
                                  .call = call,
                                  .set_attr = set_attr,
                                  .close = close_envs,
                                  .save = save,
                                  .restore = restore,
                                  .set_replaying = set_replaying,
                                  .resume = resume,
                                  .reseed = reseed,
                                  .reseed_shared = reseed_shared,
                                  .has_unrecorded_draws = has_unrecorded_draws,
                                  .flush_files = flush_files};
    *self = (python_driver){.functions = driver,
                            .worker = worker,
                            .env_count = env_count,
                            .host = host,
                            .thread = PyThreadState_Get(),
                            .dumps = dumps};
    return &self->functions;
}
