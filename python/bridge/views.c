/* Arrays over a lent slot. Each has a borrower as its base, as has every view of it, so the
 * borrower ends when the last of them does. */
#include "learner.h"

/* Py_bf_getbuffer, which works in 3.9 but is in the limited API only from 3.11. */
enum { GET_BUFFER_SLOT = 1 };

typedef struct borrower {
    PyObject head;
    vecenv_view *loan;
} borrower;

static int get_buffer(PyObject *self, buffer_view *view, int flags)
{
    vecenv_bytes memory = vecenv_view_memory(((borrower *)self)->loan);
    return PyBuffer_FillInfo(view, self, (void *)memory.data, (Py_ssize_t)memory.size, 0, flags);
}

static void end(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    vecenv_view_release(((borrower *)self)->loan);
    PyObject_Free(self);
    release(type);
}

static PyObject *refuse_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)arguments, (void)keywords;
    return PyErr_Format(PyExc_TypeError, "only a vector env can make a %R", type);
}

static PyTypeObject *borrower_type(void)
{
    static PyType_Slot slots[] = {
        {GET_BUFFER_SLOT, get_buffer}, {Py_tp_dealloc, end}, {Py_tp_new, refuse_new}, {0, NULL}};
    static PyType_Spec spec = {"vecenv.Loan", sizeof(borrower), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyObject *type;
    type = type ? type : PyType_FromSpec(&spec);
    return (PyTypeObject *)type;
}

PyObject *borrow_batch(vecenv_pool *pool)
{
    PyTypeObject *type = borrower_type();
    vecenv_view *loan = type ? vecenv_take_view(pool) : NULL;
    PyObject *self = loan ? PyType_GenericAlloc(type, 0) : NULL;
    if (self) {
        ((borrower *)self)->loan = loan;
    } else if (loan) {
        vecenv_view_release(loan);
    }
    return self;
}

PyObject *borrowed_column(PyObject *self, const vecenv_pool *pool, size_t leaf)
{
    size_t offset;
    if (!vecenv_view_offset(pool, leaf, &offset)) {
        return NULL;
    }
    const vecenv_leaf *own = vecenv_observation_leaf(pool, leaf);
    return PyObject_CallFunction(package.ndarray, "NOOn",
                                 array_shape(vecenv_num_envs(pool), own->ndim, own->shape),
                                 package.dtypes[own->dtype], self, (Py_ssize_t)offset);
}
