#include "steps.h"

typedef bool encode_function(PyObject *object, PyObject *dumps, vecenv_buffer *out);

bool report_part(python_driver *self, uint32_t env, vecenv_part part, PyObject *value)
{
    bool is_info = part == VECENV_PART_INFO || part == VECENV_PART_FINAL_INFO;
    encode_function *write = is_info ? encode_info : encode;
    if (!value || !write(value, self->dumps, vecenv_worker_begin(self->worker, env, part))) {
        return false;
    }
    vecenv_worker_end(self->worker);
    return true;
}

void report_exception(python_driver *self, uint32_t env)
{
    PyObject *type;
    PyObject *error;
    PyObject *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) {
        PyException_SetTraceback(error, traceback);
    }
    PyObject *description = PyObject_CallMethod(self->host, "describe_error", "(O)", error);
    if (description == Py_None) {
        vecenv_worker_crash(self->worker);
    }
    if (!report_part(self, env, VECENV_PART_ERROR, description)) {
        PyErr_Print();
        abort();
    }
    release(description);
    release(type);
    release(error);
    release(traceback);
}

/* Observations */

/* False, with no exception, if the value needs checking or casting. */
static bool copy_leaf(const python_driver *self, const vecenv_work *work, uint32_t env,
                      size_t index, PyObject *value)
{
    const vecenv_leaf *leaf = &self->leaves[index];
    void *row = (char *)work->observations[index] + env * leaf->row_size;
    if (PyLong_CheckExact(value) && leaf->dtype == VECENV_INT64 && leaf->ndim == 0) {
        int overflow;
        *(int64_t *)row = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow;
    }
    vecenv_value numbers;
    bool fits = read_numbers(value, &numbers) && numbers.ndim == leaf->ndim &&
                memcmp(numbers.shape, leaf->shape, leaf->ndim * sizeof *leaf->shape) == 0;
    if (fits && numbers.dtype == leaf->dtype) {
        vecenv_worker_copy_row(self->worker, env, index, row, numbers.data);
    } else if (fits && numbers.dtype == VECENV_FLOAT64 && leaf->dtype == VECENV_FLOAT32) {
        for (size_t i = 0; i < leaf->row_size / sizeof(float); i++) {
            ((float *)row)[i] = (float)((const double *)numbers.data)[i];
        }
    } else {
        fits = false;
    }
    return fits;
}

static bool write_leaf(python_driver *self, const vecenv_work *work, uint32_t env, size_t index,
                       PyObject *value)
{
    if (copy_leaf(self, work, env, index, value)) {
        return true;
    }
    PyObject *array = PyObject_CallMethod(self->host, "coerce", "InO", env, index, value);
    bool is_written = array && copy_leaf(self, work, env, index, array);
    if (array && !is_written) {
        PyErr_SetString(PyExc_TypeError, "an observation could not be made into a plain array");
    }
    release(array);
    return is_written;
}

static bool write_observation(python_driver *self, const vecenv_work *work, uint32_t env,
                              PyObject *observation)
{
    if (self->split == Py_None) {
        return write_leaf(self, work, env, 0, observation);
    }
    PyObject *parts = PyObject_CallFunction(self->split, "IO", env, observation);
    PyObject *leaves;
    PyObject *objects;
    bool is_good = parts && PyArg_UnpackTuple(parts, "split", 2, 2, &leaves, &objects);
    for (size_t i = 0; is_good && i < self->leaf_count; i++) {
        is_good = write_leaf(self, work, env, i, PyList_GetItem(leaves, (Py_ssize_t)i));
    }
    if (is_good && PyList_Size(objects) > 0) {
        /* One by one, so that C can pick out each object even if another had to be pickled. */
        vecenv_buffer *out = vecenv_worker_begin(self->worker, env, VECENV_PART_OBJECTS);
        vecenv_write(out,
                     &(vecenv_value){.type = VECENV_LIST, .size = (size_t)PyList_Size(objects)});
        for (Py_ssize_t i = 0; is_good && i < PyList_Size(objects); i++) {
            is_good = encode(PyList_GetItem(objects, i), self->dumps, out);
        }
        if (is_good) {
            vecenv_worker_end(self->worker);
        }
    }
    release(parts);
    return is_good;
}

static bool write_info(python_driver *self, uint32_t env, PyObject *info)
{
    return (PyDict_CheckExact(info) && PyDict_Size(info) == 0) ||
           report_part(self, env, VECENV_PART_INFO, info);
}

/* Takes over the reference to an env's result, and returns it as a tuple of `size`. */
static PyObject *unpack(python_driver *self, PyObject *result, Py_ssize_t size)
{
    if (!result || (PyTuple_CheckExact(result) && PyTuple_Size(result) == size)) {
        return result;
    }
    return PyObject_CallMethod(self->host, "unpack", "Nn", result, size);
}

/* Reset and step */

static bool reset_env(python_driver *self, const vecenv_work *work, uint32_t env)
{
    shortcuts_close(self->shortcuts, env);
    /* An autoreset has no options at all, as opposed to options of None. */
    PyObject *result;
    vecenv_bytes options = work->options ? work->options[env] : (vecenv_bytes){0};
    if (options.size > 0 || work->arguments[env].size > 0) {
        result = PyObject_CallMethod(self->host, "reset", "INN", env, decode(work->arguments[env]),
                                     decode(options));
    } else {
        result = PyObject_CallMethod(PyList_GetItem(self->envs, env), "reset", NULL);
    }
    result = unpack(self, result, 2);
    bool is_good = result && write_observation(self, work, env, PyTuple_GetItem(result, 0)) &&
                   write_info(self, env, PyTuple_GetItem(result, 1));
    release(result);
    return is_good;
}

void reset_python_envs(void *argument, const vecenv_work *work)
{
    python_driver *self = take_gil(argument);
    for (size_t i = 0; i < work->reset_count; i++) {
        uint32_t env = work->resets[i];
        vecenv_worker_enter(self->worker, env);
        if (!reset_env(self, work, env)) {
            report_exception(self, env);
        }
    }
    release_gil(self);
}

static bool is_plain_flag(PyObject *flag)
{
    return PyLong_Check(flag) || (PyObject *)Py_TYPE(flag) == package.scalar_types[VECENV_BOOL];
}

/* Takes over a step's result, and returns one whose reward and flags are single numbers. */
static PyObject *with_plain_outcome(python_driver *self, PyObject *result)
{
    PyObject *reward = PyTuple_GetItem(result, 1);
    bool is_plain = PyFloat_Check(reward) || PyLong_Check(reward) ||
                    (PyObject *)Py_TYPE(reward) == package.scalar_types[VECENV_FLOAT32];
    if (is_plain && is_plain_flag(PyTuple_GetItem(result, 2)) &&
        is_plain_flag(PyTuple_GetItem(result, 3))) {
        return result;
    }
    return PyObject_CallMethod(self->host, "with_plain_outcome", "N", result);
}

static bool read_reward(PyObject *reward, double *out)
{
    *out = PyFloat_AsDouble(reward);
    return !PyErr_Occurred();
}

static bool read_flag(PyObject *flag, uint8_t *out)
{
    int truth = PyObject_IsTrue(flag);
    write_flag(out, truth > 0);
    return truth >= 0;
}

static bool write_outcome(python_driver *self, const vecenv_work *work, uint32_t env,
                          PyObject *result)
{
    PyObject *observation = PyTuple_GetItem(result, 0);
    PyObject *info = PyTuple_GetItem(result, 4);
    if (!read_reward(PyTuple_GetItem(result, 1), &work->rewards[env]) ||
        !read_flag(PyTuple_GetItem(result, 2), &work->terminated[env]) ||
        !read_flag(PyTuple_GetItem(result, 3), &work->truncated[env])) {
        return false;
    }
    if (work->keep_final && (work->terminated[env] || work->truncated[env])) {
        return report_part(self, env, VECENV_PART_FINAL_OBSERVATION, observation) &&
               report_part(self, env, VECENV_PART_FINAL_INFO, info);
    }
    return write_observation(self, work, env, observation) && write_info(self, env, info);
}

/* Something to index by env: an array, or a list of nested actions. The arrays are new each step,
 * so an env may keep its action. */
static PyObject *action_rows(const python_driver *self, const vecenv_work *work)
{
    if (self->join == Py_None && work->action_count == 1) {
        return decode_array(&work->actions[0]);
    }
    PyObject *columns = PyList_New((Py_ssize_t)work->action_count);
    for (size_t i = 0; columns && i < work->action_count; i++) {
        columns = put_item(columns, i, decode_array(&work->actions[i]));
    }
    return columns ? PyObject_CallFunction(self->join, "(N)", columns) : NULL;
}

static bool step_env(python_driver *self, const vecenv_work *work, uint32_t env, PyObject *rows)
{
    PyObject *action = NULL;
    PyObject *result = NULL;
    if (!shortcuts_write_step(self->shortcuts, work, env, &result)) {
        action = rows ? PySequence_GetItem(rows, env) : decode(work->arguments[env]);
        PyObject *wrapped = PyList_GetItem(self->envs, env);
        result = action ? shortcuts_call_step(self->shortcuts, env, wrapped, action) : NULL;
    } else if (!result) {
        return !PyErr_Occurred();
    }
    result = unpack(self, result, 5);
    result = result ? with_plain_outcome(self, result) : NULL;
    bool is_good = result && write_outcome(self, work, env, result);
    release(action);
    release(result);
    return is_good;
}

void step_python_envs(void *argument, const vecenv_work *work)
{
    python_driver *self = take_gil(argument);
    PyObject *rows = work->arguments ? NULL : action_rows(self, work);
    if (!rows && !work->arguments) {
        report_exception(self, 0);
    }
    for (uint32_t env = 0; (rows || work->arguments) && env < self->env_count; env++) {
        if (work->active[env]) {
            vecenv_worker_enter(self->worker, env);
            if (!step_env(self, work, env, rows)) {
                report_exception(self, env);
            }
        }
    }
    release(rows);
    release_gil(self);
}
