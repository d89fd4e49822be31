/* What a kernel works with. A kernel does the work of a method of one of Gymnasium's classes, with
 * the same bits. python/vecenv/_worker/acceleration installs them. */
#ifndef ACCELERATION_CALL_H
#define ACCELERATION_CALL_H

#include "python/bridge/bridge.h"

/* One call of a method that takes one argument, or none. */
typedef struct method_call {
    PyObject *self;
    PyObject *argument;
    PyObject *context; /* a tuple, whose items each kernel names */
    /* Set by a kernel that leaves the call to Python. Empty if that is not worth telling. */
    const char *refusal;
} method_call;

/* Returns a new reference. Or NULL with an exception; or NULL with a refusal, having changed
 * nothing. */
typedef PyObject *kernel(method_call *call);

static inline PyObject *refuse(method_call *call, const char *reason)
{
    call->refusal = reason;
    return NULL;
}

/* The interned string of a literal, which is found by its address. */
PyObject *name_of(const char *literal);

/* A new reference, or NULL with no exception. `object` may be NULL. */
PyObject *attribute_of(PyObject *object, const char *literal);

/* False unless it is True or False. */
bool read_switch(PyObject *object, const char *literal, bool *is_on);

/* Takes over the reference to `value`, which may be NULL after an error. */
bool set_attribute(PyObject *object, const char *literal, PyObject *value);

/* A copy of the tuple with one item replaced. It takes over the reference to that, or NULL. */
PyObject *with_item(PyObject *tuple, Py_ssize_t index, PyObject *item);

#endif
