/* For num_workers=0: a pool's one worker, which the learner's own thread drives. */
#include "python/bridge/learner.h"
#include "steps.h"

#define WORKER_NAME "vecenv.worker"

enum { MAX_REGIONS = 8 };

/* The envs have global generators of their own, as in a process of their own: the states in these
 * regions are exchanged with `others` for as long as the envs run. */
typedef struct own_worker {
    python_driver *driver;
    size_t region_count;
    vecenv_generator regions[MAX_REGIONS];
    uint8_t others[];
} own_worker;

static void exchange_generators(own_worker *self)
{
    uint8_t *restrict other = self->others;
    for (size_t i = 0; i < self->region_count; i++) {
        uint8_t *restrict live = self->regions[i].state;
        for (size_t at = 0, size = self->regions[i].size; at < size; at++, other++) {
            uint8_t byte = live[at];
            live[at] = *other;
            *other = byte;
        }
    }
}

/* The envs' generators begin as copies of the learner's. */
static own_worker *new_own_worker(PyObject *regions)
{
    own_worker head = {0};
    size_t total = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(regions) && i < MAX_REGIONS; i++) {
        PyObject *region = PyList_GetItem(regions, i);
        vecenv_generator own = {PyLong_AsVoidPtr(PyTuple_GetItem(region, 0)),
                                PyLong_AsSize_t(PyTuple_GetItem(region, 1))};
        if (own.size > 0) {
            head.regions[head.region_count++] = own;
            total += own.size;
        }
    }
    own_worker *self = malloc(sizeof *self + total);
    if (self) {
        *self = head;
        for (size_t i = 0, at = 0; i < head.region_count; at += head.regions[i++].size) {
            memcpy(self->others + at, head.regions[i].state, head.regions[i].size);
        }
    }
    return self;
}

/* Returns a status, or the worker for the functions below. The caller keeps the host and `dumps`
 * alive until bridge_end_own_worker. */
EXPORT PyObject *bridge_launch_in_learner(PyObject *capsule, PyObject *host, PyObject *dumps,
                                          PyObject *regions)
{
    vecenv_worker_spec spec;
    vecenv_status status = vecenv_launch_in_learner(learner_of(capsule)->pool, &spec);
    if (status != VECENV_OK) {
        return PyLong_FromLong(status);
    }
    vecenv_worker *worker = vecenv_worker_in_learner(&spec);
    own_worker *self = worker ? new_own_worker(regions) : NULL;
    const vecenv_driver *driver =
        self ? python_driver_for(worker, spec.env_count, host, dumps) : NULL;
    PyObject *handle = driver ? PyCapsule_New(self, WORKER_NAME, NULL) : NULL;
    if (handle) {
        self->driver = driver->self;
        return handle;
    }
    free(driver ? driver->self : NULL);
    free(self);
    if (worker) {
        vecenv_worker_free(worker);
    }
    return PyErr_NoMemory();
}

EXPORT PyObject *bridge_lend_thread(PyObject *capsule)
{
    vecenv_lend_thread(learner_of(capsule)->pool);
    return new_reference(Py_None);
}

EXPORT PyObject *bridge_serve(PyObject *handle)
{
    own_worker *self = PyCapsule_GetPointer(handle, WORKER_NAME);
    exchange_generators(self);
    release_gil(self->driver);
    vecenv_worker_serve(self->driver->worker, &self->driver->functions);
    take_gil(self->driver);
    exchange_generators(self);
    return new_reference(Py_None);
}

EXPORT PyObject *bridge_end_own_worker(PyObject *handle, PyObject *closes_envs)
{
    own_worker *self = PyCapsule_GetPointer(handle, WORKER_NAME);
    python_driver *driver = self->driver;
    if (closes_envs == Py_True) {
        exchange_generators(self);
        release_gil(driver);
        driver->functions.close(driver);
        take_gil(driver);
        exchange_generators(self);
    }
    vecenv_worker_free(driver->worker);
    release(driver->configuration);
    free(driver);
    free(self);
    return new_reference(Py_None);
}
