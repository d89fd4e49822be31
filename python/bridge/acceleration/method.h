#ifndef ACCELERATION_METHOD_H
#define ACCELERATION_METHOD_H

#include "call.h"

/* Takes an AcceleratedMethod. Returns its kernel's context, borrowed; or NULL if a call on this
 * instance would be left to Python because of a patch or a subclass. */
PyObject *context_unless_patched(PyObject *stand_in, PyObject *instance);

#endif
