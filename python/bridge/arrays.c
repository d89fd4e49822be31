/* NumPy arrays, reached through the buffer protocol so that no NumPy header is needed. */
#include "bridge.h"

lent_objects lent;

EXPORT PyObject *bridge_init(PyObject *objects)
{
    PyObject *dtypes;
    PyObject *scalar_types;
    if (!PyArg_ParseTuple(objects, "OOOOOOOO", &lent.ndarray, &lent.empty, &lent.zeros,
                          &lent.object_dtype, &dtypes, &scalar_types, &lent.loads,
                          &lent.merge_mixed)) {
        return NULL;
    }
    Py_IncRef(objects);
    for (Py_ssize_t i = 0; i < DTYPE_COUNT; i++) {
        lent.dtypes[i] = PyTuple_GetItem(dtypes, i);
        lent.scalar_types[i] = PyTuple_GetItem(scalar_types, i);
    }
    return PyUnicode_FromString(vecenv_version());
}

static bool read_format(const buffer_view *view, vecenv_dtype *dtype)
{
    const char *format = view->format;
    if (!format || !format[0] || format[1]) {
        return false;
    }
    int width = __builtin_ctz((unsigned)view->item_size);
    if (strchr("bhilq", *format)) {
        *dtype = (vecenv_dtype)(VECENV_INT8 + width);
    } else if (strchr("BHILQ", *format)) {
        *dtype = (vecenv_dtype)(VECENV_UINT8 + width);
    } else if (strchr("efd", *format)) {
        *dtype = (vecenv_dtype)(VECENV_FLOAT16 + width - 1);
    } else {
        *dtype = VECENV_BOOL;
        return *format == '?';
    }
    return true;
}

static bool is_numpy_number(PyObject *type)
{
    for (size_t i = DTYPE_COUNT; i-- > 0;) {
        if (type == lent.scalar_types[i]) {
            return true;
        }
    }
    return false;
}

bool view_numbers(PyObject *object, buffer_view *view, vecenv_dtype *dtype)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != lent.ndarray && !is_numpy_number(type)) {
        return false;
    }
    if (PyObject_GetBuffer(object, view, VIEW_DESCRIBED) != 0) {
        PyErr_Clear();
        return false;
    }
    if (!read_format(view, dtype)) {
        PyBuffer_Release(view);
        return false;
    }
    return true;
}

bool view_as_value(const buffer_view *view, vecenv_dtype dtype, vecenv_value *value)
{
    *value = (vecenv_value){
        .type = VECENV_ARRAY, .dtype = dtype, .data = view->data, .ndim = (uint32_t)view->ndim};
    bool fits = view->ndim <= VECENV_MAX_DIMS;
    for (int axis = 0; fits && axis < view->ndim; axis++) {
        value->shape[axis] = (uint32_t)view->shape[axis];
        fits = view->shape[axis] <= UINT32_MAX;
    }
    return fits;
}

PyObject *array_shape(Py_ssize_t rows, uint32_t ndim, const uint32_t *shape)
{
    Py_ssize_t extra = rows >= 0;
    PyObject *tuple = PyTuple_New(extra + ndim);
    for (Py_ssize_t axis = 0; tuple && axis < extra + ndim; axis++) {
        PyObject *length = PyLong_FromSsize_t(axis < extra ? rows : shape[axis - extra]);
        if (!length) {
            release(tuple);
            return NULL;
        }
        PyTuple_SetItem(tuple, axis, length);
    }
    return tuple;
}

PyObject *array_new(PyObject *constructor, PyObject *shape, vecenv_dtype dtype, void **data)
{
    PyObject *array =
        shape ? PyObject_CallFunctionObjArgs(constructor, shape, lent.dtypes[dtype], NULL) : NULL;
    buffer_view view;
    if (!array || PyObject_GetBuffer(array, &view, VIEW_BYTES) != 0) {
        release(array);
        return NULL;
    }
    /* Nobody else has the array yet, so its memory stays where it is. */
    *data = view.data;
    PyBuffer_Release(&view);
    return array;
}
