/* The machine's facts, for `vecenv doctor`. */
#include "bridge.h"

/* Returns the fields of vecenv_machine. */
EXPORT PyObject *bridge_inspect_machine(PyObject *root)
{
    const char *path = PyBytes_AsString(root);
    if (!path) {
        return NULL;
    }
    vecenv_machine own = vecenv_survey(path);
    return Py_BuildValue("IIdKKNNNN", own.allowed_cores, own.usable_cores, own.cpu_quota,
                         (unsigned long long)own.memory_total, (unsigned long long)own.memory_left,
                         PyBool_FromLong(own.memory_is_limited),
                         PyBool_FromLong(own.oom_takes_group), PyBool_FromLong(own.has_memfd),
                         PyBool_FromLong(own.proc_is_emulated));
}

EXPORT PyObject *bridge_trim_heap(void)
{
    vecenv_trim_heap();
    return new_reference(Py_None);
}

EXPORT PyObject *bridge_describe_address_space(void)
{
    char sentence[256];
    vecenv_describe_address_space(sentence, sizeof sentence);
    return PyUnicode_FromString(sentence);
}

/* Returns the number of GPUs, the driver's version, and what is wrong or "". */
EXPORT PyObject *bridge_inspect_gpus(PyObject *runtimes)
{
    const char *paths = PyBytes_AsString(runtimes);
    if (!paths) {
        return NULL;
    }
    int count = 0;
    int version = 0;
    bool works = vecenv_survey_gpus(paths, &count, &version) == VECENV_OK;
    return Py_BuildValue("iiy", count, version, works ? "" : vecenv_device_error());
}
