/* Makes and launches the learner's pool, and answers questions about it. */
#include "learner.h"

enum { MAX_EVENT_BYTES = 1 << 20 };

/* Queues an event for bridge_events. It may run without the GIL. */
static void keep_event(void *context, const vecenv_event *event)
{
    vecenv_buffer *events = &((learner *)context)->events;
    const char *texts[] = {event->message, event->stack};
    if (events->size < MAX_EVENT_BYTES) {
        vecenv_write(events, &(vecenv_value){.type = VECENV_TUPLE, .size = 3});
        vecenv_write(events, &(vecenv_value){.type = VECENV_INTEGER, .integer = event->kind});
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
    release(self->targets);
    release(self->watched);
    vecenv_buffer_free(&self->events);
    free(self);
}

EXPORT PyObject *bridge_option_table(void)
{
    vecenv_buffer table = {0};
    vecenv_describe_options(&table);
    PyObject *rows =
        table.failed ? PyErr_NoMemory() : decode((vecenv_bytes){table.data, table.size});
    vecenv_buffer_free(&table);
    return rows;
}

/* From a dict. The config's texts point into `storage`. */
static bool read_settings(PyObject *settings, PyObject *dumps, vecenv_config *config,
                          vecenv_buffer *storage)
{
    if (!encode(settings, dumps, storage)) {
        return false;
    }
    const char *bad = vecenv_config_read(config, (vecenv_bytes){storage->data, storage->size});
    if (bad) {
        PyErr_Format(PyExc_ValueError, "`%s` cannot be %R.", bad,
                     PyDict_GetItemString(settings, bad));
    }
    return !bad;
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
    vecenv_buffer encoded_settings = {0};
    vecenv_buffer encoded = {0};
    vecenv_buffer encoded_recipe = {0};
    PyObject *result = NULL;
    if (read_settings(settings, dumps, &config, &encoded_settings) &&
        encode_info(options, dumps, &encoded) && encode(recipe, dumps, &encoded_recipe)) {
        config.options = (vecenv_bytes){encoded.data, encoded.size};
        self->is_native = config.env != NULL;
        config.on_event = keep_event;
        config.event_context = self;
        vecenv_status status = vecenv_create(&config, &self->pool);
        if (self->pool && recipe != Py_None) {
            vecenv_set_recipe(self->pool, (vecenv_bytes){encoded_recipe.data, encoded_recipe.size});
        }
        result = self->pool ? Py_BuildValue("Oi", capsule, status) : PyErr_NoMemory();
    }
    vecenv_buffer_free(&encoded_settings);
    vecenv_buffer_free(&encoded);
    vecenv_buffer_free(&encoded_recipe);
    release(capsule);
    return result;
}

EXPORT PyObject *bridge_want_views(PyObject *capsule)
{
    vecenv_want_views(learner_of(capsule)->pool);
    return new_reference(Py_None);
}

EXPORT PyObject *bridge_set_remote_seed(PyObject *capsule, PyObject *seed)
{
    vecenv_set_remote_seed(learner_of(capsule)->pool, (uint32_t)PyLong_AsUnsignedLong(seed));
    return new_reference(Py_None);
}

EXPORT PyObject *bridge_set_evaluating(PyObject *capsule, PyObject *is_evaluating)
{
    vecenv_set_evaluating(learner_of(capsule)->pool, is_evaluating == Py_True);
    return new_reference(Py_None);
}

/* Records whether the servers' env is native. Returns the number of workers that they gave. */
EXPORT PyObject *bridge_adopt_remote(PyObject *capsule, PyObject *is_native)
{
    learner_of(capsule)->is_native = is_native == Py_True;
    return PyLong_FromLong(vecenv_num_workers(learner_of(capsule)->pool));
}

EXPORT PyObject *bridge_replace_server(PyObject *capsule, PyObject *gone, PyObject *added)
{
    vecenv_replace_server(learner_of(capsule)->pool, PyBytes_AsString(gone),
                          PyBytes_AsString(added));
    return new_reference(Py_None);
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

/* With no arguments, the program is vecenv-worker or vecenv-gateway. */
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

/* Returns a status in the learner, and the supervisor's two descriptors in the child. */
EXPORT PyObject *bridge_launch_fork(PyObject *capsule)
{
    vecenv_supervisor_fds fds;
    vecenv_status status = vecenv_launch_fork(learner_of(capsule)->pool, fork_python, &fds);
    return fds.socket >= 0 ? Py_BuildValue("ii", fds.socket, fds.segment) : PyLong_FromLong(status);
}

/* Takes a native env's name or None, and the number of envs. */
EXPORT PyObject *bridge_auto_workers(PyObject *fields)
{
    const char *env;
    uint32_t num_envs;
    return PyArg_ParseTuple(fields, "zI", &env, &num_envs)
               ? PyLong_FromLong(vecenv_auto_workers(env, num_envs))
               : NULL;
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
    PyObject *array = array_new(vecenv_num_envs(pool), 0, NULL, VECENV_INT32, &pids);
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
            "KIsIIiiiKIy#KyyyNys", (unsigned long long)id, fault->status,
            vecenv_phase_name(fault->phase), fault->first_env, fault->env_count, fault->pid,
            fault->signal, fault->exit_code, (unsigned long long)fault->rss_bytes, fault->recovery,
            fault->truncated_count ? (const char *)fault->truncated_envs : "",
            (Py_ssize_t)(fault->truncated_count * sizeof(uint32_t)),
            (unsigned long long)fault->steps_compared, fault->message, fault->stack, fault->record,
            PyBool_FromLong(fault->exact), fault->lost_state, fault->source);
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
