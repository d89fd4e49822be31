/* The learner's end of its workers' reports. See vecenv/_learner/reports.py. */
#include "learner.h"

EXPORT PyObject *bridge_open_reports(PyObject *capsule)
{
    int file = vecenv_open_reports(learner_of(capsule)->pool);
    return file < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(file);
}

EXPORT PyObject *bridge_mark_reports_seen(PyObject *capsule)
{
    vecenv_mark_reports_seen(learner_of(capsule)->pool);
    return new_reference(Py_None);
}

enum { LEVEL_CACHE, CACHE_KEY, WARNINGS, FILTERS_NAME, FILTERS, READ_SETTINGS };

/* `read_settings` returns the settings, and a tuple in the order of the enum above. */
static bool publish(learner *self, PyObject *read_settings)
{
    PyObject *pair = PyObject_CallNoArgs(read_settings);
    const char *data;
    Py_ssize_t size;
    PyObject *watched;
    bool is_good = pair && PyArg_ParseTuple(pair, "y#O", &data, &size, &watched);
    if (is_good && !vecenv_set_report_settings(
                       self->pool, (vecenv_bytes){(const uint8_t *)data, (size_t)size})) {
        PyErr_SetString(PyExc_ValueError, "there are too many log levels and warnings filters to "
                                          "give them to the workers");
        is_good = false;
    }
    if (is_good) {
        PyObject *before = self->watched;
        self->watched = new_reference(watched);
        release(before);
    }
    release(pair);
    return is_good;
}

EXPORT PyObject *bridge_watch_settings(PyObject *capsule, PyObject *read_settings)
{
    return publish(learner_of(capsule), read_settings) ? new_reference(Py_None) : NULL;
}

/* Neither `logging` nor `warnings` announces a change. But any change of a level empties the cache,
 * and the filters are a short list of the same objects. */
static bool have_changed(PyObject *watched)
{
    PyObject *filters = PyObject_GetAttr(PyTuple_GetItem(watched, WARNINGS),
                                         PyTuple_GetItem(watched, FILTERS_NAME));
    bool are_same =
        filters &&
        PyObject_RichCompareBool(filters, PyTuple_GetItem(watched, FILTERS), Py_EQ) == 1 &&
        PyDict_Contains(PyTuple_GetItem(watched, LEVEL_CACHE),
                        PyTuple_GetItem(watched, CACHE_KEY)) == 1;
    release(filters);
    return !are_same;
}

bool update_settings(learner *self)
{
    if (!self->watched || !have_changed(self->watched)) {
        return true;
    }
    return !PyErr_Occurred() && publish(self, PyTuple_GetItem(self->watched, READ_SETTINGS));
}
