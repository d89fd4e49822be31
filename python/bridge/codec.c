/* Python objects to encoded values and back. Every type comes back as exactly the type it was. */
#include "bridge.h"

/* A structure that holds itself, or shares its parts, can unfold without end; pickle keeps it
 * small. So plain encoding gives up past this many containers. */
enum { MAX_CONTAINERS = 1 << 20 };

typedef struct encoder {
    vecenv_buffer *out;
    int containers;
} encoder;

static bool write_span(vecenv_buffer *out, vecenv_type type, const void *data, Py_ssize_t size)
{
    vecenv_write(out, &(vecenv_value){.type = type, .data = data, .size = (size_t)size});
    return true;
}

static bool write_plain(encoder *self, PyObject *object, int depth);

static bool write_sequence(encoder *self, PyObject *items, int depth)
{
    bool is_list = PyList_CheckExact(items);
    Py_ssize_t count = is_list ? PyList_Size(items) : PyTuple_Size(items);
    write_span(self->out, is_list ? VECENV_LIST : VECENV_TUPLE, NULL, count);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = is_list ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i);
        if (!write_plain(self, item, depth + 1)) {
            return false;
        }
    }
    return true;
}

static bool write_dict(encoder *self, PyObject *dict, int depth)
{
    PyObject *key;
    PyObject *item;
    write_span(self->out, VECENV_MAP, NULL, PyDict_Size(dict));
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &item);) {
        if (!write_plain(self, key, depth + 1) || !write_plain(self, item, depth + 1)) {
            return false;
        }
    }
    return true;
}

/* False, with no exception, for what only pickle can carry. It runs no Python code. */
static bool write_plain(encoder *self, PyObject *object, int depth)
{
    vecenv_value value = {.type = VECENV_NONE};
    if (PyUnicode_CheckExact(object)) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(object, &size);
        if (!text) {
            PyErr_Clear();
        }
        return text && write_span(self->out, VECENV_STRING, text, size);
    }
    if (PyFloat_CheckExact(object)) {
        value = (vecenv_value){.type = VECENV_REAL, .real = PyFloat_AsDouble(object)};
    } else if (PyLong_CheckExact(object) || PyBool_Check(object)) {
        int overflow;
        value.type = PyBool_Check(object) ? VECENV_BOOLEAN : VECENV_INTEGER;
        value.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
        if (overflow) {
            return false;
        }
    } else if (PyBytes_CheckExact(object)) {
        return write_span(self->out, VECENV_BINARY, PyBytes_AsString(object), PyBytes_Size(object));
    } else if (PyList_CheckExact(object) || PyTuple_CheckExact(object) ||
               PyDict_CheckExact(object)) {
        return depth < MAX_VALUE_DEPTH / 2 && ++self->containers < MAX_CONTAINERS &&
               (PyDict_CheckExact(object) ? write_dict : write_sequence)(self, object, depth);
    } else if (object != Py_None && !read_numbers(object, &value)) {
        return false;
    }
    vecenv_write(self->out, &value);
    return true;
}

static bool check_written(const vecenv_buffer *out)
{
    if (out->failed) {
        PyErr_SetString(PyExc_MemoryError,
                        "a value does not fit in memory, or has a part of 4 GiB or more");
    }
    return !out->failed;
}

/* In place of a pickle, `dumps` may give a tuple that holds a plain stand-in. */
static bool write_dumped(PyObject *dumped, vecenv_buffer *out)
{
    if (PyBytes_Check(dumped)) {
        return write_span(out, VECENV_OPAQUE, PyBytes_AsString(dumped), PyBytes_Size(dumped));
    }
    bool is_plain = write_plain(&(encoder){.out = out}, PyTuple_GetItem(dumped, 0), 0);
    if (!is_plain) {
        PyErr_Format(PyExc_ValueError,
                     "a value with %d containers or more cannot cross the network", MAX_CONTAINERS);
    }
    return is_plain;
}

bool encode(PyObject *object, PyObject *dumps, vecenv_buffer *out)
{
    size_t mark = out->size;
    if (!write_plain(&(encoder){.out = out}, object, 0)) {
        out->size = mark;
        PyObject *dumped = PyObject_CallFunctionObjArgs(dumps, object, NULL);
        bool is_written = dumped && write_dumped(dumped, out);
        release(dumped);
        if (!is_written) {
            out->size = mark;
            return false;
        }
    }
    return check_written(out);
}

static bool write_info(PyObject *info, PyObject *dumps, vecenv_buffer *out, int depth)
{
    size_t mark = out->size;
    if (depth == 0 && PyDict_CheckExact(info) && write_plain(&(encoder){.out = out}, info, 0)) {
        return check_written(out);
    }
    out->size = mark;
    if (depth >= MAX_VALUE_DEPTH / 2) {
        PyErr_Format(PyExc_ValueError, "an info is nested more than %d deep", MAX_VALUE_DEPTH / 2);
        return false;
    }
    PyObject *items = PyMapping_Items(info);
    bool is_good = items && write_span(out, VECENV_MAP, NULL, PyList_Size(items));
    for (Py_ssize_t i = 0; is_good && i < PyList_Size(items); i++) {
        PyObject *key;
        PyObject *item;
        is_good = PyArg_UnpackTuple(PyList_GetItem(items, i), "info", 2, 2, &key, &item) &&
                  encode(key, dumps, out) &&
                  (PyDict_Check(item) ? write_info(item, dumps, out, depth + 1)
                                      : encode(item, dumps, out));
    }
    release(items);
    return is_good && check_written(out);
}

bool encode_info(PyObject *info, PyObject *dumps, vecenv_buffer *out)
{
    if (!PyDict_Check(info) && !PyObject_HasAttrString(info, "items")) {
        PyErr_Format(PyExc_AttributeError, "an info must be a dict, but %R has no items()",
                     (PyObject *)Py_TYPE(info));
        return false;
    }
    return write_info(info, dumps, out, 0);
}

PyObject *decode_array(const vecenv_value *value)
{
    void *data;
    PyObject *array = array_new(-1, value->ndim, value->shape, value->dtype, &data);
    if (array) {
        memcpy(data, value->data, value->size);
    }
    if (array && value->type == VECENV_SCALAR) {
        PyObject *no_index = PyTuple_New(0);
        PyObject *scalar = PyObject_GetItem(array, no_index);
        release(no_index);
        release(array);
        array = scalar;
    }
    return array;
}

static PyObject *read_value(vecenv_bytes *in, int depth);

static PyObject *read_sequence(vecenv_bytes *in, const vecenv_value *header, int depth)
{
    bool is_list = header->type == VECENV_LIST;
    PyObject *items = (is_list ? PyList_New : PyTuple_New)((Py_ssize_t)header->size);
    for (size_t i = 0; items && i < header->size; i++) {
        items = put_item(items, i, read_value(in, depth + 1));
    }
    return items;
}

static PyObject *read_dict(vecenv_bytes *in, size_t count, int depth)
{
    PyObject *dict = PyDict_New();
    for (size_t i = 0; dict && i < count; i++) {
        PyObject *key = read_value(in, depth + 1);
        PyObject *item = key ? read_value(in, depth + 1) : NULL;
        if (!item || PyDict_SetItem(dict, key, item) != 0) {
            release(dict);
            dict = NULL;
        }
        release(key);
        release(item);
    }
    return dict;
}

static PyObject *read_value(vecenv_bytes *in, int depth)
{
    vecenv_value value;
    if (depth > MAX_VALUE_DEPTH || !vecenv_read(in, &value)) {
        PyErr_SetString(PyExc_ValueError, "a value is malformed, or nested too deeply");
        return NULL;
    }
    switch (value.type) {
    case VECENV_BOOLEAN:
        return PyBool_FromLong((long)value.integer);
    case VECENV_INTEGER:
        return PyLong_FromLongLong(value.integer);
    case VECENV_REAL:
        return PyFloat_FromDouble(value.real);
    case VECENV_STRING:
        return PyUnicode_DecodeUTF8(value.data, (Py_ssize_t)value.size, "replace");
    case VECENV_BINARY:
        return PyBytes_FromStringAndSize(value.data, (Py_ssize_t)value.size);
    case VECENV_LIST:
    case VECENV_TUPLE:
        return read_sequence(in, &value, depth);
    case VECENV_MAP:
        return read_dict(in, value.size, depth);
    case VECENV_ARRAY:
    case VECENV_SCALAR:
        return decode_array(&value);
    case VECENV_OPAQUE:
        return PyObject_CallFunction(package.loads, "y#", value.data, (Py_ssize_t)value.size);
    default:
        return new_reference(Py_None);
    }
}

PyObject *decode(vecenv_bytes encoded)
{
    return encoded.size ? read_value(&encoded, 0) : new_reference(Py_None);
}

PyObject *decode_each(const vecenv_bytes *values, size_t count)
{
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        list = put_item(list, i, decode(values ? values[i] : (vecenv_bytes){0}));
    }
    return list;
}
