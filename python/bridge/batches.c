/* Turns the result of a reset, a step or a recv into Python objects. */
#include "learner.h"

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

static PyObject *new_vector(const void *column, size_t rows, vecenv_dtype dtype)
{
    void *data;
    PyObject *array = array_new((Py_ssize_t)rows, 0, NULL, dtype, &data);
    if (array) {
        copy_column(data, column, rows * vecenv_dtype_size(dtype), dtype);
    }
    return array;
}

static PyObject *vector_or_none(const void *column, size_t rows, vecenv_dtype dtype)
{
    return column ? new_vector(column, rows, dtype) : new_reference(Py_None);
}

static PyObject *fill_target(PyObject *array, const void *column, size_t size, vecenv_dtype dtype)
{
    vecenv_value target;
    if (!read_numbers(array, &target) || target.size != size) {
        return PyErr_Format(PyExc_ValueError, "with copy=False, observations must not be resized");
    }
    copy_column((void *)target.data, column, size, dtype);
    return new_reference(array);
}

static PyObject *observation_column(const learner *self, const vecenv_result *result, size_t index,
                                    PyObject *view_owner)
{
    const vecenv_leaf *leaf = vecenv_observation_leaf(self->pool, index);
    size_t size = leaf->row_size * result->count;
    if (self->targets && !result->env_ids) {
        return fill_target(PyTuple_GetItem(self->targets, (Py_ssize_t)index),
                           result->observations[index], size, leaf->dtype);
    }
    PyObject *array = view_owner ? view_column(view_owner, self->pool, index) : NULL;
    if (array || PyErr_Occurred()) {
        return array;
    }
    void *data;
    array = array_new((Py_ssize_t)result->count, leaf->ndim, leaf->shape, leaf->dtype, &data);
    if (array && result->env_ids) {
        vecenv_gather(self->pool, index, data);
    }
    if (array && (!result->env_ids || leaf->dtype == VECENV_BOOL)) {
        copy_column(data, result->env_ids ? data : result->observations[index], size, leaf->dtype);
    }
    return array;
}

static PyObject *observation_columns(const learner *self, const vecenv_result *result)
{
    size_t count = 0;
    while (vecenv_observation_leaf(self->pool, count)) {
        count++;
    }
    PyObject *view_owner = take_view(self->pool);
    PyObject *columns = PyErr_Occurred() ? NULL : PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; columns && i < count; i++) {
        columns = put_item(columns, i, observation_column(self, result, i, view_owner));
    }
    release(view_owner);
    return columns;
}

static PyObject *infos_of_load(const vecenv_result *result)
{
    PyObject *exact = new_vector(result->exact, result->count, VECENV_BOOL);
    PyObject *infos = exact ? merge_infos(result, (uint32_t)result->count) : NULL;
    if (infos && PyDict_SetItemString(infos, "exact", exact) != 0) {
        release(infos);
        infos = NULL;
    }
    release(exact);
    return infos;
}

enum {
    COLUMNS,
    REWARDS,
    TERMINATED,
    TRUNCATED,
    ENV_IDS,
    FAULTS,
    HAS_EVENTS,
    INFOS,
    OBJECTS,
    PART_COUNT
};

/* In this order, because the last two may run Python code, and that may close the pool. */
static PyObject *batch_part(const learner *self, const vecenv_result *result, size_t part)
{
    size_t count = result->count;
    switch (part) {
    case COLUMNS:
        return self->has_device ? deliver_to_device(self->pool) : observation_columns(self, result);
    case REWARDS:
        return new_vector(result->rewards, count, VECENV_FLOAT64);
    case TERMINATED:
        return new_vector(result->terminated, count, VECENV_BOOL);
    case TRUNCATED:
        return new_vector(result->truncated, count, VECENV_BOOL);
    case ENV_IDS:
        return vector_or_none(result->env_ids, count, VECENV_INT32);
    case FAULTS:
        return result->fault_ids || result->fault_truncated
                   ? Py_BuildValue("NN", vector_or_none(result->fault_ids, count, VECENV_UINT64),
                                   vector_or_none(result->fault_truncated, count, VECENV_BOOL))
                   : new_reference(Py_None);
    case HAS_EVENTS:
        return PyBool_FromLong(self->events.size > 0 || vecenv_has_reports(self->pool));
    case INFOS:
        return result->exact ? infos_of_load(result) : merge_infos(result, (uint32_t)count);
    default:
        return result->objects ? decode_each(result->objects, count) : new_reference(Py_None);
    }
}

EXPORT PyObject *bridge_batch_count(PyObject *capsule)
{
    return PyLong_FromUnsignedLongLong(learner_of(capsule)->batch_count);
}

PyObject *build_batch(learner *self, const vecenv_result *result)
{
    self->batch_count++;
    PyObject *batch = PyTuple_New(PART_COUNT);
    for (size_t part = 0; batch && part < PART_COUNT; part++) {
        batch = put_item(batch, part, batch_part(self, result, part));
    }
    if (batch) {
        vecenv_mark_delivered(self->pool);
    }
    return batch;
}
