#include "call.h"

PyObject *name_of(const char *literal)
{
    enum { ROOM = 509 }; /* a prime, and several times the number of literals */
    static struct {
        const char *literal;
        PyObject *name;
    } known[ROOM];
    size_t at = (uintptr_t)literal % ROOM;
    while (known[at].literal && known[at].literal != literal) {
        at = (at + 1) % ROOM;
    }
    if (!known[at].literal) {
        known[at].literal = literal;
        known[at].name = PyUnicode_InternFromString(literal);
        if (!known[at].name) {
            abort();
        }
    }
    return known[at].name;
}

PyObject *attribute_of(PyObject *object, const char *literal)
{
    PyObject *found = object ? PyObject_GetAttr(object, name_of(literal)) : NULL;
    if (!found) {
        PyErr_Clear();
    }
    return found;
}

bool read_switch(PyObject *object, const char *literal, bool *is_on)
{
    PyObject *value = attribute_of(object, literal);
    bool is_switch = value == Py_True || value == Py_False;
    *is_on = value == Py_True;
    release(value);
    return is_switch;
}

bool set_attribute(PyObject *object, const char *literal, PyObject *value)
{
    bool is_set = value && PyObject_SetAttr(object, name_of(literal), value) == 0;
    release(value);
    return is_set;
}

PyObject *with_item(PyObject *tuple, Py_ssize_t index, PyObject *item)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    PyObject *copy = item ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; copy && i < count; i++) {
        PyTuple_SetItem(copy, i, new_reference(i == index ? item : PyTuple_GetItem(tuple, i)));
    }
    release(item);
    return copy;
}
