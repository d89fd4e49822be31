/* Sends the learner's requests, and waits for them. */
#include "learner.h"

static void count_submission(const learner *self)
{
    ++*(uint8_t *)PyByteArray_AsString(self->submissions);
}

static size_t id_count(PyObject *env_ids)
{
    return (size_t)PyBytes_Size(env_ids) / sizeof(uint32_t);
}

static vecenv_bytes bytes_of(PyObject *bytes)
{
    return (vecenv_bytes){(const uint8_t *)PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes)};
}

/* `env_ids` is None, or the bytes of an array of uint32. */
static vecenv_status submit(learner *self, vecenv_request *request, PyObject *env_ids)
{
    if (env_ids != Py_None) {
        request->env_ids = (const uint32_t *)PyBytes_AsString(env_ids);
        request->env_count = id_count(env_ids);
    }
    /* With a device, it may wait for a copy that is queued behind other work on the GPU. */
    PyThreadState *thread = self->has_device ? PyEval_SaveThread() : NULL;
    vecenv_status status = vecenv_submit(self->pool, request);
    if (thread) {
        PyEval_RestoreThread(thread);
    }
    if (status == VECENV_OK) {
        count_submission(self);
    }
    return status;
}

static PyObject *read_result(learner *self, const vecenv_result *result)
{
    self->readers++;
    PyObject *built = result->rewards ? build_batch(self, result)
                                      : decode_each(result->values, vecenv_num_envs(self->pool));
    self->readers--;
    return built;
}

static PyObject *wait_for_result(learner *self, double timeout)
{
    vecenv_op op = vecenv_pending(self->pool);
    PyThreadState *thread = PyEval_SaveThread();
    vecenv_status status = vecenv_wait(self->pool, timeout);
    PyEval_RestoreThread(thread);
    const vecenv_result *result = vecenv_get_result(self->pool);
    if (op == VECENV_OP_SHUTDOWN && self->readers == 0) {
        vecenv_release_work(self->pool);
    }
    if (status != VECENV_OK || op == VECENV_OP_SHUTDOWN) {
        return PyLong_FromLong(status);
    }
    if (op != VECENV_OP_SEND) {
        count_submission(self);
    }
    PyObject *built = read_result(self, result);
    /* After Ctrl-C the result can be fetched again. Other errors, such as a pickle that will not
     * load, would only repeat, so the result is dropped. */
    if (!built && PyErr_ExceptionMatches(PyExc_Exception)) {
        vecenv_forfeit(self->pool);
    }
    return built;
}

/* Returns a batch as a tuple, or the envs' values as a list. */
EXPORT PyObject *bridge_wait(PyObject *capsule, PyObject *timeout)
{
    return wait_for_result(learner_of(capsule), PyFloat_AsDouble(timeout));
}

static PyObject *receive(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    (void)module, (void)count;
    learner *self = learner_of(arguments[0]);
    double seconds = PyFloat_AsDouble(arguments[1]);
    PyThreadState *thread = PyEval_SaveThread();
    vecenv_status status = vecenv_recv_in_place(self->pool, seconds);
    PyEval_RestoreThread(thread);
    if (status != VECENV_OK) {
        return PyLong_FromLong(status);
    }
    count_submission(self);
    return read_result(self, vecenv_get_result(self->pool));
}

EXPORT PyObject *bridge_shut_down(PyObject *capsule, PyObject *grace)
{
    vecenv_pool *pool = learner_of(capsule)->pool;
    vecenv_request request = {
        .size = sizeof request, .op = VECENV_OP_SHUTDOWN, .grace = PyFloat_AsDouble(grace)};
    return PyLong_FromLong(vecenv_submit(pool, &request));
}

static bool encode_seed_with_options(const learner *self, PyObject *seed, PyObject *options,
                                     vecenv_buffer *out)
{
    /* One by one, so that the worker can take them apart even if one had to be pickled. */
    vecenv_write(out, &(vecenv_value){.type = VECENV_MAP, .size = 2});
    vecenv_write(out, &(vecenv_value){.type = VECENV_STRING, .data = "seed", .size = 4});
    if (!encode(seed, self->dumps, out)) {
        return false;
    }
    vecenv_write(out, &(vecenv_value){.type = VECENV_STRING, .data = "options", .size = 7});
    return encode(options, self->dumps, out);
}

/* Encodes the arguments and then the options, back to back, and splits them up again. A list of
 * options has one for each argument. */
static vecenv_bytes *encode_all(const learner *self, PyObject *arguments, PyObject *options,
                                vecenv_buffer *encoded)
{
    Py_ssize_t count = PyList_Size(arguments);
    bool has_each = PyList_Check(options);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *own = PyList_GetItem(arguments, i);
        if (has_each ? !encode_seed_with_options(self, own, PyList_GetItem(options, i), encoded)
                     : !encode(own, self->dumps, encoded)) {
            return NULL;
        }
    }
    if (!encode(has_each ? Py_None : options, self->dumps, encoded)) {
        return NULL;
    }
    vecenv_bytes *values = calloc((size_t)count + 1, sizeof *values);
    vecenv_bytes in = {encoded->data, encoded->size};
    for (Py_ssize_t i = 0; values && i <= count; i++) {
        vecenv_take(&in, &values[i]);
    }
    return values ? values : (vecenv_bytes *)PyErr_NoMemory();
}

EXPORT PyObject *bridge_submit(PyObject *capsule, PyObject *fields)
{
    learner *self = learner_of(capsule);
    vecenv_request request = {.size = sizeof request};
    Py_ssize_t mask_size;
    PyObject *arguments;
    PyObject *options;
    PyObject *env_ids;
    if (!PyArg_ParseTuple(fields, "Iz#zO!OO", &request.op, &request.mask, &mask_size, &request.name,
                          &PyList_Type, &arguments, &options, &env_ids)) {
        return NULL;
    }
    vecenv_buffer encoded = {0};
    vecenv_bytes *values =
        update_settings(self) ? encode_all(self, arguments, options, &encoded) : NULL;
    PyObject *status = NULL;
    if (values) {
        request.arguments = values;
        request.argument_count = (size_t)PyList_Size(arguments);
        request.options = values[request.argument_count];
        status = PyLong_FromLong(submit(self, &request, env_ids));
    }
    free(values);
    vecenv_buffer_free(&encoded);
    return status;
}

/* Takes the env ids, the extra bytes and a timeout. Returns the state. */
EXPORT PyObject *bridge_save(PyObject *capsule, PyObject *env_ids, PyObject *extra,
                             PyObject *timeout)
{
    vecenv_pool *pool = learner_of(capsule)->pool;
    const uint32_t *ids = env_ids == Py_None ? NULL : (const uint32_t *)PyBytes_AsString(env_ids);
    size_t count = ids ? id_count(env_ids) : 0;
    vecenv_bytes own = bytes_of(extra);
    double seconds = PyFloat_AsDouble(timeout);
    vecenv_buffer state = {0};
    PyThreadState *thread = PyEval_SaveThread();
    vecenv_status status = vecenv_try_save(pool, ids, count, own, seconds, &state);
    PyEval_RestoreThread(thread);
    PyObject *outcome = status == VECENV_OK ? PyBytes_FromStringAndSize((const char *)state.data,
                                                                        (Py_ssize_t)state.size)
                                            : PyLong_FromLong(status);
    vecenv_buffer_free(&state);
    return outcome;
}

/* Submits a load, and returns the state's extra bytes. */
EXPORT PyObject *bridge_load(PyObject *capsule, PyObject *env_ids, PyObject *state,
                             PyObject *strict)
{
    learner *self = learner_of(capsule);
    vecenv_request request = {.size = sizeof request,
                              .op = VECENV_OP_LOAD,
                              .state = bytes_of(state),
                              .allows_loss = strict != Py_True};
    vecenv_status status = submit(self, &request, env_ids);
    if (status != VECENV_OK) {
        return PyLong_FromLong(status);
    }
    vecenv_bytes extra = vecenv_loaded_extra(self->pool);
    return PyBytes_FromStringAndSize((const char *)extra.data, (Py_ssize_t)extra.size);
}

static bool is_column_of(const vecenv_value *column, const vecenv_leaf *leaf, size_t rows)
{
    return leaf && column->dtype == leaf->dtype && column->ndim == leaf->ndim + 1 &&
           column->shape[0] == rows &&
           memcmp(column->shape + 1, leaf->shape, leaf->ndim * sizeof *leaf->shape) == 0;
}

/* False, with nothing sent, unless each is a contiguous array of numbers, and for a native env
 * has just its leaf's dtype and shape. */
static bool submit_columns(learner *self, vecenv_op op, PyObject *arrays, PyObject *env_ids,
                           vecenv_status *status)
{
    Py_ssize_t count = PyTuple_Size(arrays);
    size_t rows = env_ids == Py_None ? vecenv_num_envs(self->pool) : id_count(env_ids);
    vecenv_value only_column;
    vecenv_value *columns = count > 1 ? calloc((size_t)count, sizeof *columns) : &only_column;
    bool is_plain = columns != NULL;
    for (Py_ssize_t i = 0; is_plain && i < count; i++) {
        is_plain = read_numbers(PyTuple_GetItem(arrays, i), &columns[i]) && columns[i].ndim > 0 &&
                   (!self->is_native ||
                    is_column_of(&columns[i], vecenv_action_leaf(self->pool, (size_t)i), rows));
    }
    vecenv_request request = {
        .size = sizeof request, .op = op, .actions = columns, .action_count = (size_t)count};
    *status = is_plain ? submit(self, &request, env_ids) : VECENV_E_INVALID;
    if (count > 1) {
        free(columns);
    }
    return is_plain;
}

/* Both take the handle and a tuple of arrays, and return None where submit_columns is false. Last
 * comes a step's timeout, or None not to wait; or a send's env ids. */

static PyObject *step(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    (void)module, (void)count;
    learner *self = learner_of(arguments[0]);
    PyObject *timeout = arguments[2];
    vecenv_status status;
    if (!update_settings(self)) {
        return NULL;
    }
    if (!submit_columns(self, VECENV_OP_STEP, arguments[1], Py_None, &status)) {
        return new_reference(Py_None);
    }
    return status != VECENV_OK || timeout == Py_None
               ? PyLong_FromLong(status)
               : wait_for_result(self, PyFloat_AsDouble(timeout));
}

static PyObject *send(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    (void)module, (void)count;
    vecenv_status status;
    if (!update_settings(learner_of(arguments[0]))) {
        return NULL;
    }
    return submit_columns(learner_of(arguments[0]), VECENV_OP_SEND, arguments[1], arguments[2],
                          &status)
               ? PyLong_FromLong(status)
               : new_reference(Py_None);
}

/* Built-in functions, since a call through ctypes costs as much as a small native step. */
EXPORT PyObject *bridge_hot_functions(void)
{
    /* METH_FASTCALL, which works in 3.9 but is in the limited API only from 3.10. */
    enum { TAKES_VECTOR = 0x80 };
    static PyMethodDef functions[] = {
        {"step", (PyCFunction)(void (*)(void))step, TAKES_VECTOR, NULL},
        {"send", (PyCFunction)(void (*)(void))send, TAKES_VECTOR, NULL},
        {"recv", (PyCFunction)(void (*)(void))receive, TAKES_VECTOR, NULL}};
    return Py_BuildValue("NNN", PyCFunction_NewEx(&functions[0], NULL, NULL),
                         PyCFunction_NewEx(&functions[1], NULL, NULL),
                         PyCFunction_NewEx(&functions[2], NULL, NULL));
}

EXPORT PyObject *bridge_abandon(PyObject *capsule)
{
    vecenv_abandon(learner_of(capsule)->pool);
    return new_reference(Py_None);
}
