/* Turns the result of a reset, a step or a recv into Python objects. */
#include "learner.h"

static PyObject *column_shapes(const vecenv_pool *pool, size_t rows)
{
    size_t count = 0;
    while (vecenv_observation_leaf(pool, count)) {
        count++;
    }
    PyObject *shapes = PyTuple_New((Py_ssize_t)count + 1);
    for (size_t i = 0; shapes && i <= count; i++) {
        const vecenv_leaf *leaf = vecenv_observation_leaf(pool, i);
        PyObject *shape =
            array_shape((Py_ssize_t)rows, leaf ? leaf->ndim : 0, leaf ? leaf->shape : NULL);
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

static PyObject *gathered_column(const vecenv_pool *pool, size_t index, PyObject *shape,
                                 size_t size)
{
    void *data;
    vecenv_dtype dtype = vecenv_observation_leaf(pool, index)->dtype;
    PyObject *array = array_new(lent.empty, shape, dtype, &data);
    if (array) {
        vecenv_gather(pool, index, data);
    }
    if (array && dtype == VECENV_BOOL) {
        copy_column(data, data, size, dtype);
    }
    return array;
}

static PyObject *observation_column(const learner *self, const vecenv_result *result, size_t index,
                                    PyObject *borrower)
{
    const vecenv_leaf *leaf = vecenv_observation_leaf(self->pool, index);
    PyObject *shape = PyTuple_GetItem(self->shapes, (Py_ssize_t)index);
    size_t size = leaf->row_size * result->count;
    if (result->env_ids) {
        return gathered_column(self->pool, index, shape, size);
    }
    if (self->targets) {
        return fill_target(PyTuple_GetItem(self->targets, (Py_ssize_t)index),
                           result->observations[index], size, leaf->dtype);
    }
    PyObject *array = borrower ? borrowed_column(borrower, self->pool, index, shape) : NULL;
    return array || PyErr_Occurred()
               ? array
               : new_column(shape, result->observations[index], size, leaf->dtype);
}

static PyObject *observation_columns(const learner *self, const vecenv_result *result)
{
    Py_ssize_t count = PyTuple_Size(self->shapes) - 1;
    PyObject *borrower = borrow_batch(self->pool);
    PyObject *columns = PyErr_Occurred() ? NULL : PyTuple_New(count);
    for (Py_ssize_t i = 0; columns && i < count; i++) {
        PyObject *array = observation_column(self, result, (size_t)i, borrower);
        if (array) {
            PyTuple_SetItem(columns, i, array);
        } else {
            release(columns);
            columns = NULL;
        }
    }
    release(borrower);
    return columns;
}

enum {
    COLUMNS,
    REWARDS,
    TERMINATED,
    TRUNCATED,
    ENV_IDS,
    FAULT_IDS,
    HAS_EVENTS,
    INFOS,
    OBJECTS,
    BATCH_SIZE
};

/* In this order, because the last two may run Python code, and that may close the pool. */
static PyObject *batch_part(const learner *self, const vecenv_result *result, int part)
{
    size_t count = result->count;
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
    case ENV_IDS:
        return result->env_ids
                   ? new_column(shape, result->env_ids, count * sizeof(int32_t), VECENV_INT32)
                   : new_reference(Py_None);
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

PyObject *build_batch(learner *self, const vecenv_result *result)
{
    if (!self->shapes || self->shape_rows != result->count) {
        release(self->shapes);
        self->shapes = column_shapes(self->pool, result->count);
        self->shape_rows = result->count;
    }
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
