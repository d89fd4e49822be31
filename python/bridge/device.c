/* Batches on a GPU, DLPack capsules, and pinned memory. Every call into CUDA lets go of the GIL,
 * since it may wait for work that needs it. */

#include "learner.h"

#define BATCH "vecenv.batch"
#define DEVICE_POOL "vecenv.device_pool"
#define PINNED "vecenv.pinned"
#define LEGACY "dltensor"
#define VERSIONED "dltensor_versioned"

#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *thread = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(thread);                                                              \
    } while (0)

static PyObject *raise_failure(vecenv_status status)
{
    if (status == VECENV_E_NO_MEMORY) {
        return PyErr_NoMemory();
    }
    const char *text = vecenv_device_error();
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    PyObject *errors = message ? PyImport_ImportModule("vecenv._common.errors") : NULL;
    const char *name = status == VECENV_E_MEMORY_BUDGET ? "MemoryBudgetError" : "DeviceError";
    PyObject *kind = errors ? PyObject_GetAttrString(errors, name) : NULL;
    if (kind) {
        PyErr_SetObject(kind, message);
    }
    release(kind);
    release(errors);
    release(message);
    return NULL;
}

static PyObject *none_unless_failed(vecenv_status status)
{
    return status == VECENV_OK ? new_reference(Py_None) : raise_failure(status);
}

/* Takes a GPU's index, or -1 for the current one, and the paths of CUDA runtimes to try. Returns
 * the index. */
EXPORT PyObject *bridge_gpu_start(PyObject *fields)
{
    int32_t index;
    const char *runtimes;
    vecenv_status status;
    if (!PyArg_ParseTuple(fields, "iy", &index, &runtimes)) {
        return NULL;
    }
    WITHOUT_GIL(status = vecenv_gpu_start(&index, runtimes));
    return status == VECENV_OK ? PyLong_FromLong(index) : raise_failure(status);
}

EXPORT PyObject *bridge_cuda_is_started(void)
{
    return PyBool_FromLong(vecenv_cuda_is_started());
}

EXPORT PyObject *bridge_memory_left(void)
{
    return PyLong_FromUnsignedLongLong(vecenv_memory_left());
}

/* Takes a GPU's index, the addresses to copy to and from, and a size. */
EXPORT PyObject *bridge_download(PyObject *fields)
{
    int32_t index;
    PyObject *addresses[2];
    Py_ssize_t size;
    vecenv_status status;
    if (!PyArg_ParseTuple(fields, "iOOn", &index, &addresses[0], &addresses[1], &size)) {
        return NULL;
    }
    void *to = PyLong_AsVoidPtr(addresses[0]);
    const void *from = PyLong_AsVoidPtr(addresses[1]);
    WITHOUT_GIL(status = vecenv_gpu_download(index, to, from, (size_t)size));
    return none_unless_failed(status);
}

/* Pinned memory */

typedef struct pinned {
    int32_t index;
    void *memory;
} pinned;

static void end_pinned(PyObject *capsule)
{
    pinned *self = PyCapsule_GetPointer(capsule, PINNED);
    WITHOUT_GIL(vecenv_pinned_free(self->index, self->memory));
    free(self);
}

/* Takes a GPU's index and a size, and returns the memory's owner and its address. */
EXPORT PyObject *bridge_pinned(PyObject *index, PyObject *size)
{
    pinned *self = calloc(1, sizeof *self);
    PyObject *owner = self ? PyCapsule_New(self, PINNED, end_pinned) : NULL;
    if (!owner) {
        free(self);
        return PyErr_NoMemory();
    }
    self->index = (int32_t)PyLong_AsLong(index);
    size_t bytes = PyLong_AsSize_t(size);
    vecenv_status status;
    WITHOUT_GIL(status = vecenv_pinned_new(self->index, bytes, &self->memory));
    if (status != VECENV_OK) {
        release(owner);
        return raise_failure(status);
    }
    return Py_BuildValue("NN", owner, PyLong_FromVoidPtr(self->memory));
}

/* Batches */

static void end_batch(PyObject *capsule)
{
    vecenv_batch_release(PyCapsule_GetPointer(capsule, BATCH));
}

static PyObject *hold(vecenv_status status, vecenv_batch *batch)
{
    PyObject *capsule =
        status == VECENV_OK ? PyCapsule_New(batch, BATCH, end_batch) : raise_failure(status);
    if (!capsule) {
        vecenv_batch_release(batch);
    }
    return capsule;
}

EXPORT PyObject *bridge_use_device(PyObject *capsule, PyObject *fields)
{
    vecenv_pool *pool = learner_of(capsule)->pool;
    vecenv_device_config config = {.size = sizeof config};
    vecenv_status status;
    if (!PyArg_ParseTuple(fields, "iI", &config.index, &config.buffers)) {
        return NULL;
    }
    WITHOUT_GIL(status = vecenv_use_device(pool, &config));
    learner_of(capsule)->has_device |= status == VECENV_OK;
    return PyLong_FromLong(status);
}

PyObject *deliver_to_device(vecenv_pool *pool)
{
    vecenv_batch *batch;
    vecenv_status status;
    WITHOUT_GIL(status = vecenv_deliver(pool, &batch));
    return hold(status, batch);
}

/* Takes a device pool, or a pool's handle. True for a closed pool, whose next call says so. */
EXPORT PyObject *bridge_has_room(PyObject *capsule)
{
    const vecenv_device_pool *device_pool = PyCapsule_IsValid(capsule, DEVICE_POOL)
                                                ? PyCapsule_GetPointer(capsule, DEVICE_POOL)
                                                : vecenv_device_pool_of(learner_of(capsule)->pool);
    return PyBool_FromLong(!device_pool || vecenv_device_pool_has_room(device_pool));
}

/* Device pools, for a Rollout's minibatches */

static void end_device_pool(PyObject *capsule)
{
    vecenv_device_pool *device_pool = PyCapsule_GetPointer(capsule, DEVICE_POOL);
    WITHOUT_GIL(vecenv_device_pool_close(device_pool));
}

/* Describes one row of a column, and counts its rows. */
static bool read_leaf(PyObject *column, vecenv_leaf *leaf, size_t *rows)
{
    vecenv_value value;
    if (!read_numbers(column, &value) || value.ndim == 0 || value.shape[0] == 0) {
        return false;
    }
    *rows = value.shape[0];
    leaf->dtype = value.dtype;
    leaf->ndim = value.ndim - 1;
    leaf->row_size = value.size / *rows;
    memcpy(leaf->shape, value.shape + 1, leaf->ndim * sizeof *leaf->shape);
    return true;
}

/* Takes a GPU's index, a list of columns like those that will be sent, and a number of buffers. */
EXPORT PyObject *bridge_device_pool_open(PyObject *fields)
{
    int32_t index;
    PyObject *columns;
    uint32_t buffers;
    if (!PyArg_ParseTuple(fields, "iO!I", &index, &PyList_Type, &columns, &buffers)) {
        return NULL;
    }
    size_t count = (size_t)PyList_Size(columns);
    size_t rows = 0;
    vecenv_leaf *leaves = calloc(count + 1, sizeof *leaves);
    if (!leaves) {
        return PyErr_NoMemory();
    }
    for (size_t i = 0; i < count; i++) {
        if (!read_leaf(PyList_GetItem(columns, (Py_ssize_t)i), &leaves[i], &rows)) {
            free(leaves);
            return PyErr_Format(PyExc_ValueError, "a column has too many axes or elements");
        }
    }
    vecenv_device_pool *device_pool;
    vecenv_status status;
    WITHOUT_GIL(status =
                    vecenv_device_pool_open(index, leaves, count, rows, buffers, &device_pool));
    free(leaves);
    PyObject *capsule = device_pool ? PyCapsule_New(device_pool, DEVICE_POOL, end_device_pool)
                                    : raise_failure(status);
    if (!capsule) {
        WITHOUT_GIL(vecenv_device_pool_close(device_pool));
    }
    return capsule;
}

/* `addresses` is the bytes of an array of pointers, one for each column. */
EXPORT PyObject *bridge_device_pool_send(PyObject *capsule, PyObject *addresses, PyObject *rows)
{
    vecenv_device_pool *device_pool = PyCapsule_GetPointer(capsule, DEVICE_POOL);
    const void *const *columns = (const void *const *)PyBytes_AsString(addresses);
    size_t count = PyLong_AsSize_t(rows);
    vecenv_batch *batch;
    vecenv_status status;
    WITHOUT_GIL(status = vecenv_device_pool_send(device_pool, columns, count, &batch));
    return hold(status, batch);
}

EXPORT PyObject *bridge_device_pool_drain(PyObject *capsule)
{
    vecenv_device_pool *device_pool = PyCapsule_GetPointer(capsule, DEVICE_POOL);
    vecenv_status status;
    WITHOUT_GIL(status = vecenv_device_pool_drain(device_pool));
    return none_unless_failed(status);
}

/* DLPack */

/* A consumer that takes the tensor renames the capsule, and calls the deleter itself. */
static void end_tensor(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, VERSIONED)) {
        dlpack_versioned *tensor = PyCapsule_GetPointer(capsule, VERSIONED);
        tensor->deleter(tensor);
    } else if (PyCapsule_IsValid(capsule, LEGACY)) {
        dlpack_legacy *tensor = PyCapsule_GetPointer(capsule, LEGACY);
        tensor->deleter(tensor);
    }
}

static PyObject *export_leaf(vecenv_batch *batch, size_t leaf, PyObject *number, bool is_versioned,
                             uint64_t flags)
{
    void *stream = number == Py_None ? NULL : PyLong_AsVoidPtr(number);
    vecenv_status status = VECENV_OK;
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (number == Py_None) {
        vecenv_batch_use_unordered(batch);
    } else {
        WITHOUT_GIL(status = vecenv_batch_use(batch, stream));
    }
    if (status != VECENV_OK) {
        return raise_failure(status);
    }
    dlpack_versioned *versioned =
        is_versioned ? (dlpack_versioned *)vecenv_batch_export(batch, leaf) : NULL;
    dlpack_legacy *legacy = is_versioned ? NULL : vecenv_batch_export_legacy(batch, leaf);
    if (versioned) {
        versioned->flags = flags;
    }
    PyObject *tensor = versioned ? PyCapsule_New(versioned, VERSIONED, end_tensor)
                       : legacy  ? PyCapsule_New(legacy, LEGACY, end_tensor)
                                 : PyErr_NoMemory();
    if (!tensor && versioned) {
        versioned->deleter(versioned);
    } else if (!tensor && legacy) {
        legacy->deleter(legacy);
    }
    return tensor;
}

/* Takes a leaf, a stream or None for no wait, whether the consumer knows DLPack 1, and whether it
 * wants a copy. */
EXPORT PyObject *bridge_export(PyObject *capsule, PyObject *fields)
{
    vecenv_batch *batch = PyCapsule_GetPointer(capsule, BATCH);
    Py_ssize_t leaf;
    PyObject *number;
    int is_versioned;
    int copies;
    if (!batch || !PyArg_ParseTuple(fields, "nOpp", &leaf, &number, &is_versioned, &copies)) {
        return NULL;
    }
    if (!copies) {
        return export_leaf(batch, (size_t)leaf, number, is_versioned, 0);
    }
    vecenv_batch *copy;
    vecenv_status status;
    WITHOUT_GIL(status = vecenv_batch_copy(batch, (size_t)leaf, &copy));
    PyObject *tensor = status == VECENV_OK
                           ? export_leaf(copy, 0, number, is_versioned, DLPACK_IS_COPIED)
                           : raise_failure(status);
    vecenv_batch_release(copy);
    return tensor;
}

/* The address, dtype, shape and strides of a tensor, which stays in its capsule. The last two are
 * the bytes of int64s, and the strides may be None. */
EXPORT PyObject *bridge_inspect_tensor(PyObject *capsule)
{
    const dlpack_tensor *tensor = NULL;
    if (PyCapsule_IsValid(capsule, VERSIONED)) {
        const dlpack_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
        tensor = managed->major == 1 ? &managed->tensor : NULL;
    } else if (PyCapsule_IsValid(capsule, LEGACY)) {
        tensor = &((const dlpack_legacy *)PyCapsule_GetPointer(capsule, LEGACY))->tensor;
    }
    vecenv_dtype dtype;
    if (!tensor || tensor->device_type != DLPACK_CUDA || tensor->ndim < 0) {
        return PyErr_Format(PyExc_BufferError, "`__dlpack__` gave no CUDA tensor of DLPack 0 or 1");
    }
    if (!vecenv_dtype_from_dlpack(tensor->dtype, &dtype)) {
        return PyErr_Format(PyExc_TypeError,
                            "no space has this array's dtype (DLPack code %d, of %d bits). Cast it "
                            "first.",
                            tensor->dtype.code, tensor->dtype.bits);
    }
    Py_ssize_t size = tensor->ndim * (Py_ssize_t)sizeof(int64_t);
    unsigned long long address = (uintptr_t)tensor->data;
    return Py_BuildValue("KOy#y#", address + tensor->byte_offset, package.dtypes[dtype],
                         size ? (const char *)tensor->shape : "", size,
                         (const char *)tensor->strides, size);
}
