/* NumPy arrays, with no NumPy header. They are reached directly under the two ABIs that are known
 * here, which is several times quicker, and otherwise through the buffer protocol. */
#include "bridge.h"

package_objects package;

enum {
    ABI_FUNCTION = 0,
    NEW_ARRAY_FUNCTION = 94,
    NUMPY_1_ABI = 0x01000009,
    NUMPY_2_ABI = 0x02000000
};

typedef struct numpy_array {
    PyObject head;
    void *data;
    int ndim;
    Py_ssize_t *shape;
    Py_ssize_t *strides;
    PyObject *base;
    PyObject *dtype;
} numpy_array;

/* PyArray_NewFromDescr, which takes over a reference to the dtype. NULL under an unknown ABI. */
static PyObject *(*new_numpy_array)(PyObject *type, PyObject *dtype, int ndim,
                                    const Py_ssize_t *shape, const Py_ssize_t *strides, void *data,
                                    int flags, PyObject *source);

/* Takes the capsule of NumPy's functions, or None. */
EXPORT PyObject *bridge_use_numpy_api(PyObject *capsule)
{
    void **functions =
        PyCapsule_IsValid(capsule, NULL) ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    unsigned abi = functions ? ((unsigned (*)(void))functions[ABI_FUNCTION])() : 0;
    new_numpy_array =
        abi == NUMPY_1_ABI || abi == NUMPY_2_ABI ? functions[NEW_ARRAY_FUNCTION] : NULL;
    return PyBool_FromLong(new_numpy_array != NULL);
}

EXPORT PyObject *bridge_init(PyObject *objects)
{
    PyObject *dtypes;
    PyObject *scalar_types;
    if (!PyArg_ParseTuple(objects, "OOOOOOO", &package.ndarray, &package.empty,
                          &package.object_dtype, &dtypes, &scalar_types, &package.loads,
                          &package.merge_mixed)) {
        return NULL;
    }
    Py_IncRef(objects);
    for (Py_ssize_t i = 0; i < DTYPE_COUNT; i++) {
        package.dtypes[i] = PyTuple_GetItem(dtypes, i);
        package.scalar_types[i] = PyTuple_GetItem(scalar_types, i);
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

static bool find_dtype(PyObject *const *table, PyObject *wanted, vecenv_dtype *dtype)
{
    for (size_t i = DTYPE_COUNT; i-- > 0;) {
        if (table[i] == wanted) {
            *dtype = (vecenv_dtype)i;
            return true;
        }
    }
    return false;
}

/* The view holds no reference. A scalar's value follows its head. */
static void view_directly(PyObject *object, bool is_array, vecenv_dtype dtype, buffer_view *view)
{
    const numpy_array *array = (const numpy_array *)object;
    Py_ssize_t item_size = (Py_ssize_t)vecenv_dtype_size(dtype);
    *view = (buffer_view){.data = object + 1, .size = item_size, .item_size = item_size};
    if (is_array) {
        view->data = array->data;
        view->ndim = array->ndim;
        view->shape = array->shape;
        view->strides = array->strides;
    }
    for (int axis = 0; axis < view->ndim; axis++) {
        view->size *= view->shape[axis];
    }
}

bool view_numbers(PyObject *object, buffer_view *view, vecenv_dtype *dtype)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    bool is_array = type == package.ndarray;
    if (!is_array && !find_dtype(package.scalar_types, type, dtype)) {
        return false;
    }
    if (new_numpy_array &&
        (!is_array || find_dtype(package.dtypes, ((numpy_array *)object)->dtype, dtype))) {
        view_directly(object, is_array, *dtype, view);
        return true;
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

PyObject *array_new(Py_ssize_t rows, uint32_t ndim, const uint32_t *shape, vecenv_dtype dtype,
                    void **data)
{
    if (new_numpy_array) {
        Py_ssize_t axes[VECENV_MAX_DIMS + 1] = {rows};
        for (uint32_t axis = 0; axis < ndim; axis++) {
            axes[axis + 1] = shape[axis];
        }
        PyObject *array =
            new_numpy_array(package.ndarray, new_reference(package.dtypes[dtype]),
                            (int)ndim + (rows >= 0), axes + (rows < 0), NULL, NULL, 0, NULL);
        *data = array ? ((numpy_array *)array)->data : NULL;
        return array;
    }
    PyObject *array = PyObject_CallFunction(package.empty, "NO", array_shape(rows, ndim, shape),
                                            package.dtypes[dtype]);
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
