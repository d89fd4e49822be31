/* The learner's calls into a pool. Each returns a status as an int, or else its result. */
#include "bridge.h"

#define CAPSULE_NAME "vecenv.pool"

typedef struct learner {
    vecenv_pool *pool;
    PyObject *dumps;
    PyObject *submissions; /* a bytearray of one byte, which changes with each request sent */
    PyObject *shapes;      /* of the observation columns, and last of the rewards */
    PyObject *targets;     /* with copy=False, the arrays that every batch is written to */
    vecenv_buffer events;  /* the message and the stack of each that is yet to be logged */
} learner;

enum { MOST_EVENT_BYTES = 1 << 20 };

/* It may run without the GIL. */
static void keep_event(void *context, const vecenv_event *event)
{
    vecenv_buffer *events = &((learner *)context)->events;
    const char *texts[] = {event->message, event->stack};
    if (events->size < MOST_EVENT_BYTES) {
        vecenv_write(events, &(vecenv_value){.type = VECENV_TUPLE, .size = 2});
        for (size_t i = 0; i < 2; i++) {
            vecenv_write(
                events,
                &(vecenv_value){.type = VECENV_BINARY, .data = texts[i], .size = strlen(texts[i])});
        }
    }
}

static void destroy(PyObject *capsule)
{
    learner *self = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    vecenv_close(self->pool);
    release(self->dumps);
    release(self->submissions);
    release(self->shapes);
    release(self->targets);
    vecenv_buffer_free(&self->events);
    free(self);
}

static learner *learner_of(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, CAPSULE_NAME);
}

static bool read_settings(PyObject *settings, vecenv_config *config)
{
    int replay;
    int memory_check;
    int pin_workers;
    unsigned long long replay_bytes;
    unsigned long long memory_limit;
    if (!PyArg_ParseTuple(settings, "zIIIIIIddddpKdyKpdIp", &config->env, &config->num_envs,
                          &config->num_workers, &config->autoreset, &config->on_fault,
                          &config->max_restarts, &config->max_concurrency, &config->start_timeout,
                          &config->reset_timeout, &config->step_timeout, &config->heartbeat_timeout,
                          &replay, &replay_bytes, &config->replay_seconds, &config->crash_dir,
                          &memory_limit, &memory_check, &config->stall_warning, &config->batch_size,
                          &pin_workers)) {
        return false;
    }
    config->replay = replay;
    config->replay_bytes = replay_bytes;
    config->crash_dir = *config->crash_dir ? config->crash_dir : NULL;
    config->memory_limit = memory_limit;
    config->memory_check = memory_check;
    config->pin_workers = pin_workers;
    return true;
}

/* Returns the handle and a status. */
EXPORT PyObject *bridge_create(PyObject *settings, PyObject *options, PyObject *recipe,
                               PyObject *dumps, PyObject *submissions)
{
    learner *self = calloc(1, sizeof *self);
    PyObject *capsule = self ? PyCapsule_New(self, CAPSULE_NAME, destroy) : NULL;
    if (!capsule) {
        free(self);
        return PyErr_NoMemory();
    }
    *self = (learner){.dumps = new_reference(dumps), .submissions = new_reference(submissions)};
    vecenv_config config = vecenv_default_config();
    vecenv_buffer encoded = {0};
    vecenv_buffer encoded_recipe = {0};
    PyObject *result = NULL;
    if (read_settings(settings, &config) && encode_info(options, dumps, &encoded) &&
        encode(recipe, dumps, &encoded_recipe)) {
        config.options = (vecenv_bytes){encoded.data, encoded.size};
        config.on_event = keep_event;
        config.event_context = self;
        vecenv_status status = vecenv_create(&config, &self->pool);
        if (self->pool && recipe != Py_None) {
            vecenv_set_recipe(self->pool, (vecenv_bytes){encoded_recipe.data, encoded_recipe.size});
        }
        result = self->pool ? Py_BuildValue("Oi", capsule, status) : PyErr_NoMemory();
    }
    vecenv_buffer_free(&encoded);
    vecenv_buffer_free(&encoded_recipe);
    release(capsule);
    return result;
}

/* From a list of bytes, which must outlive the result. */
static char **string_vector(PyObject *list)
{
    char **strings = calloc((size_t)PyList_Size(list) + 1, sizeof *strings);
    for (Py_ssize_t i = 0; strings && i < PyList_Size(list); i++) {
        strings[i] = PyBytes_AsString(PyList_GetItem(list, i));
    }
    return strings;
}

/* With no arguments, the program is vecenv-worker. */
EXPORT PyObject *bridge_launch_program(PyObject *capsule, PyObject *arguments, PyObject *variables)
{
    vecenv_pool *pool = learner_of(capsule)->pool;
    char **argv = string_vector(arguments);
    char **envp = string_vector(variables);
    PyObject *status = argv && envp
                           ? PyLong_FromLong(argv[0] ? vecenv_launch_program(pool, argv, envp)
                                                     : vecenv_launch_native(pool, NULL, envp))
                           : PyErr_NoMemory();
    free(argv);
    free(envp);
    return status;
}

/* In the child, returns the tether. */
EXPORT PyObject *bridge_launch_fork(PyObject *capsule)
{
    vecenv_tether tether;
    vecenv_status status = vecenv_launch_fork(learner_of(capsule)->pool, fork_python, &tether);
    return tether.socket >= 0 ? Py_BuildValue("ii", tether.socket, tether.segment)
                              : PyLong_FromLong(status);
}

/* Batches */

static PyObject *column_shapes(const vecenv_pool *pool)
{
    size_t count = 0;
    while (vecenv_observation_leaf(pool, count)) {
        count++;
    }
    PyObject *shapes = PyTuple_New((Py_ssize_t)count + 1);
    for (size_t i = 0; shapes && i <= count; i++) {
        const vecenv_leaf *leaf = vecenv_observation_leaf(pool, i);
        PyObject *shape =
            array_shape(vecenv_num_envs(pool), leaf ? leaf->ndim : 0, leaf ? leaf->shape : NULL);
        if (!shape) {
            release(shapes);
            return NULL;
        }
        PyTuple_SetItem(shapes, (Py_ssize_t)i, shape);
    }
    return shapes;
}

EXPORT PyObject *bridge_set_targets(PyObject *capsule, PyObject *targets)
{
    learner *self = learner_of(capsule);
    release(self->targets);
    self->targets = new_reference(targets);
    return new_reference(Py_None);
}

static void copy_column(void *out, const void *column, size_t size, vecenv_dtype dtype)
{
    if (dtype != VECENV_BOOL) {
        memcpy(out, column, size);
        return;
    }
    /* NumPy needs exactly 0 or 1, and a native env may have written anything. */
    for (size_t i = 0; i < size; i++) {
        ((uint8_t *)out)[i] = ((const uint8_t *)column)[i] != 0;
    }
}

static PyObject *new_column(PyObject *shape, const void *column, size_t size, vecenv_dtype dtype)
{
    void *data;
    PyObject *array = array_new(lent.empty, shape, dtype, &data);
    if (array) {
        copy_column(data, column, size, dtype);
    }
    return array;
}

static PyObject *fill_target(PyObject *array, const void *column, size_t size, vecenv_dtype dtype)
{
    buffer_view view;
    if (PyObject_GetBuffer(array, &view, VIEW_BYTES) != 0) {
        return NULL;
    }
    bool fits = (size_t)view.size == size;
    if (fits) {
        copy_column(view.data, column, size, dtype);
    } else {
        PyErr_SetString(PyExc_ValueError, "with copy=False, observations must not be resized");
    }
    PyBuffer_Release(&view);
    return fits ? new_reference(array) : NULL;
}

static PyObject *observation_columns(const learner *self, const vecenv_result *result)
{
    Py_ssize_t count = PyTuple_Size(self->shapes) - 1;
    PyObject *columns = PyTuple_New(count);
    for (Py_ssize_t i = 0; columns && i < count; i++) {
        const vecenv_leaf *leaf = vecenv_observation_leaf(self->pool, (size_t)i);
        PyObject *array = (self->targets ? fill_target : new_column)(
            PyTuple_GetItem(self->targets ? self->targets : self->shapes, i),
            result->observations[i], leaf->row_size * vecenv_num_envs(self->pool), leaf->dtype);
        if (!array) {
            release(columns);
            return NULL;
        }
        PyTuple_SetItem(columns, i, array);
    }
    return columns;
}

enum { COLUMNS, REWARDS, TERMINATED, TRUNCATED, FAULT_IDS, HAS_EVENTS, INFOS, OBJECTS, BATCH_SIZE };

/* In this order, because the last two may run Python code, and that may close the pool. */
static PyObject *batch_part(const learner *self, const vecenv_result *result, int part)
{
    size_t count = vecenv_num_envs(self->pool);
    PyObject *shape = PyTuple_GetItem(self->shapes, PyTuple_Size(self->shapes) - 1);
    switch (part) {
    case COLUMNS:
        return observation_columns(self, result);
    case REWARDS:
        return new_column(shape, result->rewards, count * sizeof(double), VECENV_FLOAT64);
    case TERMINATED:
        return new_column(shape, result->terminated, count, VECENV_BOOL);
    case TRUNCATED:
        return new_column(shape, result->truncated, count, VECENV_BOOL);
    case FAULT_IDS:
        return result->fault_ids
                   ? new_column(shape, result->fault_ids, count * sizeof(uint64_t), VECENV_UINT64)
                   : new_reference(Py_None);
    case HAS_EVENTS:
        return PyBool_FromLong(self->events.size > 0);
    case INFOS:
        return merge_infos(result, (uint32_t)count);
    default:
        return result->objects ? decode_each(result->objects, count) : new_reference(Py_None);
    }
}

static PyObject *build_batch(learner *self, const vecenv_result *result)
{
    self->shapes = self->shapes ? self->shapes : column_shapes(self->pool);
    PyObject *batch = self->shapes ? PyTuple_New(BATCH_SIZE) : NULL;
    for (int part = 0; batch && part < BATCH_SIZE; part++) {
        PyObject *item = batch_part(self, result, part);
        if (!item) {
            release(batch);
            return NULL;
        }
        PyTuple_SetItem(batch, part, item);
    }
    return batch;
}

/* Requests */

static vecenv_status submit(learner *self, const vecenv_request *request)
{
    vecenv_status status = vecenv_submit(self->pool, request);
    if (status == VECENV_OK) {
        ++*(uint8_t *)PyByteArray_AsString(self->submissions);
    }
    return status;
}

static PyObject *wait_for_result(learner *self, double timeout)
{
    bool is_shutdown = vecenv_pending(self->pool) == VECENV_OP_SHUTDOWN;
    PyThreadState *thread = PyEval_SaveThread();
    vecenv_status status = vecenv_wait(self->pool, timeout);
    PyEval_RestoreThread(thread);
    const vecenv_result *result = vecenv_get_result(self->pool);
    if (status != VECENV_OK || is_shutdown) {
        return PyLong_FromLong(status);
    }
    return result->rewards ? build_batch(self, result)
                           : decode_each(result->values, vecenv_num_envs(self->pool));
}

/* Returns a batch as a tuple, or the envs' values as a list. */
EXPORT PyObject *bridge_wait(PyObject *capsule, PyObject *timeout)
{
    return wait_for_result(learner_of(capsule), PyFloat_AsDouble(timeout));
}

EXPORT PyObject *bridge_shut_down(PyObject *capsule, PyObject *grace)
{
    vecenv_pool *pool = learner_of(capsule)->pool;
    vecenv_request request = {
        .size = sizeof request, .op = VECENV_OP_SHUTDOWN, .grace = PyFloat_AsDouble(grace)};
    return PyLong_FromLong(vecenv_submit(pool, &request));
}

/* Encodes the arguments and then the options, back to back, and splits them up again. */
static vecenv_bytes *encode_all(const learner *self, PyObject *arguments, PyObject *options,
                                vecenv_buffer *encoded)
{
    Py_ssize_t count = PyList_Size(arguments);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!encode(PyList_GetItem(arguments, i), self->dumps, encoded)) {
            return NULL;
        }
    }
    if (!encode(options, self->dumps, encoded)) {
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
    if (!PyArg_ParseTuple(fields, "Iz#zO!O", &request.op, &request.mask, &mask_size, &request.name,
                          &PyList_Type, &arguments, &options)) {
        return NULL;
    }
    vecenv_buffer encoded = {0};
    vecenv_bytes *values = encode_all(self, arguments, options, &encoded);
    PyObject *status = NULL;
    if (values) {
        request.arguments = values;
        request.argument_count = (size_t)PyList_Size(arguments);
        request.options = values[request.argument_count];
        status = PyLong_FromLong(submit(self, &request));
    }
    free(values);
    vecenv_buffer_free(&encoded);
    return status;
}

typedef struct action_columns {
    buffer_view *views;
    vecenv_value *values;
    Py_ssize_t count;
} action_columns;

static bool add_column(action_columns *self, PyObject *array)
{
    buffer_view *view = &self->views[self->count];
    vecenv_dtype dtype;
    if (!view_numbers(array, view, &dtype)) {
        return false;
    }
    self->count++;
    return view->ndim > 0 && PyBuffer_IsContiguous(view, 'C') &&
           view_as_value(view, dtype, &self->values[self->count - 1]);
}

/* Submits a step from a tuple of arrays, and waits for it unless `timeout` is None. Returns None
 * if one is not a contiguous array of numbers. */
EXPORT PyObject *bridge_step(PyObject *capsule, PyObject *arrays, PyObject *timeout)
{
    learner *self = learner_of(capsule);
    Py_ssize_t count = PyTuple_Size(arrays);
    action_columns columns = {.views = calloc((size_t)count + 1, sizeof(buffer_view)),
                              .values = calloc((size_t)count + 1, sizeof(vecenv_value))};
    bool is_plain = columns.views && columns.values;
    for (Py_ssize_t i = 0; is_plain && i < count; i++) {
        is_plain = add_column(&columns, PyTuple_GetItem(arrays, i));
    }
    vecenv_request request = {.size = sizeof request,
                              .op = VECENV_OP_STEP,
                              .actions = columns.values,
                              .action_count = (size_t)count};
    vecenv_status status = is_plain ? submit(self, &request) : VECENV_E_INVALID;
    for (Py_ssize_t i = 0; i < columns.count; i++) {
        PyBuffer_Release(&columns.views[i]);
    }
    free(columns.views);
    free(columns.values);
    if (!is_plain) {
        return new_reference(Py_None);
    }
    return status != VECENV_OK || timeout == Py_None
               ? PyLong_FromLong(status)
               : wait_for_result(self, PyFloat_AsDouble(timeout));
}

EXPORT PyObject *bridge_abandon(PyObject *capsule)
{
    vecenv_abandon(learner_of(capsule)->pool);
    return new_reference(Py_None);
}

/* Questions */

EXPORT PyObject *bridge_usable_cores(void)
{
    return PyLong_FromLong(vecenv_usable_cores());
}

/* The pending op, the last message, and the fault behind it. */
EXPORT PyObject *bridge_state(PyObject *capsule)
{
    const vecenv_pool *pool = learner_of(capsule)->pool;
    const char *message = vecenv_error_message(pool);
    return Py_BuildValue("INK", vecenv_pending(pool),
                         PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace"),
                         (unsigned long long)vecenv_get_result(pool)->failed_by);
}

EXPORT PyObject *bridge_errors(PyObject *capsule)
{
    const vecenv_pool *pool = learner_of(capsule)->pool;
    return decode_each(vecenv_get_result(pool)->errors, vecenv_num_envs(pool));
}

EXPORT PyObject *bridge_worker_pids(PyObject *capsule)
{
    vecenv_pool *pool = learner_of(capsule)->pool;
    void *pids;
    PyObject *shape = PyLong_FromLong(vecenv_num_envs(pool));
    PyObject *array = array_new(lent.zeros, shape, VECENV_INT32, &pids);
    release(shape);
    if (array) {
        PyThreadState *thread = PyEval_SaveThread();
        vecenv_worker_pids(pool, pids);
        PyEval_RestoreThread(thread);
    }
    return array;
}

/* The faults that came after the one with the given id. */
EXPORT PyObject *bridge_faults(PyObject *capsule, PyObject *last_seen)
{
    vecenv_pool *pool = learner_of(capsule)->pool;
    uint64_t newest = vecenv_fault_count(pool);
    PyObject *list = PyList_New(0);
    for (uint64_t id = PyLong_AsUnsignedLongLong(last_seen) + 1; list && id <= newest; id++) {
        const vecenv_fault *fault = vecenv_get_fault(pool, id);
        if (!fault) {
            continue;
        }
        PyObject *fields = Py_BuildValue(
            "KIsIIiiiKIy#Kyyy", (unsigned long long)id, fault->status,
            vecenv_phase_name(fault->phase), fault->first_env, fault->env_count, fault->pid,
            fault->signal, fault->exit_code, (unsigned long long)fault->rss_bytes, fault->recovery,
            fault->truncated_count ? (const char *)fault->truncated_envs : "",
            (Py_ssize_t)(fault->truncated_count * sizeof(uint32_t)),
            (unsigned long long)fault->steps_compared, fault->message, fault->stack, fault->record);
        if (!fields || PyList_Append(list, fields) != 0) {
            release(list);
            list = NULL;
        }
        release(fields);
    }
    return list;
}

/* Takes the events that have come in. */
EXPORT PyObject *bridge_events(PyObject *capsule)
{
    learner *self = learner_of(capsule);
    vecenv_buffer events = self->events;
    self->events = (vecenv_buffer){0};
    vecenv_bytes in = {events.data, events.size};
    PyObject *list = PyList_New(0);
    for (vecenv_bytes encoded; list && vecenv_take(&in, &encoded);) {
        PyObject *event = decode(encoded);
        if (!event || PyList_Append(list, event) != 0) {
            release(list);
            list = NULL;
        }
        release(event);
    }
    vecenv_buffer_free(&events);
    return list;
}
