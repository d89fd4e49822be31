/* Zero-copy observations: arrays over a slot of the pool's shared memory. Their NumPy base is a
 * view_owner, which gives the slot back once the last array over it is freed. */
#include "learner.h"

/* Py_bf_getbuffer, which works in 3.9 but is in the limited API only from 3.11. */
enum { GET_BUFFER_SLOT = 1 };

typedef struct view_owner {
    PyObject head;
    vecenv_view *view;
} view_owner;

static int get_buffer(PyObject *self, void *buffer, int flags)
{
    vecenv_bytes memory = vecenv_view_memory(((view_owner *)self)->view);
    return PyBuffer_FillInfo(buffer, self, (void *)memory.data, (Py_ssize_t)memory.size, 0, flags);
}

static void dealloc(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    vecenv_view_release(((view_owner *)self)->view);
    PyObject_Free(self);
    release(type);
}

static PyObject *refuse_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)arguments, (void)keywords;
    return PyErr_Format(PyExc_TypeError, "only a vector env can make a %R", type);
}

static PyTypeObject *view_owner_type(void)
{
    static PyType_Slot slots[] = {{GET_BUFFER_SLOT, get_buffer},
                                  {Py_tp_dealloc, dealloc},
                                  {Py_tp_new, refuse_new},
                                  {0, NULL}};
    static PyType_Spec spec = {"vecenv.ViewOwner", sizeof(view_owner), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    static PyObject *type;
    type = type ? type : PyType_FromSpec(&spec);
    return (PyTypeObject *)type;
}

PyObject *take_view(vecenv_pool *pool)
{
    PyTypeObject *type = view_owner_type();
    vecenv_view *view = type ? vecenv_take_view(pool) : NULL;
    PyObject *self = view ? PyType_GenericAlloc(type, 0) : NULL;
    if (self) {
        ((view_owner *)self)->view = view;
    } else if (view) {
        vecenv_view_release(view);
    }
    return self;
}

PyObject *view_column(PyObject *owner, const vecenv_pool *pool, size_t leaf)
{
    size_t offset;
    if (!vecenv_view_offset(pool, leaf, &offset)) {
        return NULL;
    }
    const vecenv_leaf *own = vecenv_observation_leaf(pool, leaf);
    PyObject *shape = PyTuple_New(own->ndim + 1);
    for (uint32_t axis = 0; shape && axis <= own->ndim; axis++) {
        shape = put_item(shape, axis,
                         PyLong_FromLong(axis ? own->shape[axis - 1] : vecenv_num_envs(pool)));
    }
    return PyObject_CallFunction(package.ndarray, "NOOn", shape, package.dtypes[own->dtype], owner,
                                 (Py_ssize_t)offset);
}
