/* The object that takes a method's place in its class. It checks at every call that nothing which
 * the method relies on has been patched, and otherwise calls the method itself. */
#include "method.h"

#include "kernels.h"

/* Python's limited API lacks them, but every version has them. */
PyObject *PyMethod_New(PyObject *function, PyObject *self);
#define IS_METHOD_DESCRIPTOR (1UL << 17)

typedef struct method {
    PyObject base;
    PyObject *parts; /* holds the references below */
    PyObject *owner; /* the class */
    PyObject *original;
    PyObject *context;
    PyObject *members;  /* (class or module, name, value) for all that the original relies on */
    PyObject *shadowed; /* the names among them that an instance's attribute would hide */
    PyObject *on_refusal;
    /* For a wrapper's step whose kernel takes the inner env's result: has the original go on from
     * that result. Otherwise None. */
    PyObject *finish;
    Py_ssize_t arity; /* with the instance */
    kernel *run;
    const char *last_refusal;
} method;

static bool is_patched(const method *self, PyObject *instance)
{
    bool is_found = false;
    for (Py_ssize_t i = PyTuple_Size(self->members); !is_found && i-- > 0;) {
        PyObject *member = PyTuple_GetItem(self->members, i);
        PyObject *now = PyObject_GetAttr(PyTuple_GetItem(member, 0), PyTuple_GetItem(member, 1));
        if (!now) {
            PyErr_Clear();
        }
        is_found = now != PyTuple_GetItem(member, 2);
        release(now);
    }
    Py_ssize_t count = PyTuple_Size(self->shadowed);
    PyObject *attributes = count > 0 ? attribute_of(instance, "__dict__") : NULL;
    while (attributes && !is_found && count-- > 0) {
        is_found = PyDict_GetItem(attributes, PyTuple_GetItem(self->shadowed, count)) != NULL;
    }
    release(attributes);
    return is_found;
}

PyObject *context_unless_patched(PyObject *stand_in, PyObject *instance)
{
    const method *self = (const method *)stand_in;
    bool is_exact = (PyObject *)Py_TYPE(instance) == self->owner;
    return is_exact && !is_patched(self, instance) ? self->context : NULL;
}

static bool report_refusal(method *self, const char *reason)
{
    if (!*reason || reason == self->last_refusal) {
        return true;
    }
    self->last_refusal = reason;
    PyObject *result = PyObject_CallFunction(self->on_refusal, "s", reason);
    release(result);
    return result != NULL;
}

static PyObject *step_inner_env(PyObject *wrapper, PyObject *action)
{
    PyObject *env = PyObject_GetAttr(wrapper, name_of("env"));
    PyObject *result = env ? PyObject_CallMethodObjArgs(env, name_of("step"), action, NULL) : NULL;
    release(env);
    return result;
}

static PyObject *run_after_step(method *self, method_call *call)
{
    call->argument = step_inner_env(call->self, call->argument);
    if (!call->argument) {
        return NULL;
    }
    PyObject *result = PyTuple_CheckExact(call->argument) && PyTuple_Size(call->argument) == 5
                           ? self->run(call)
                           : refuse(call, "its env's step does not return a tuple of five");
    if (call->refusal && report_refusal(self, call->refusal)) {
        result = PyObject_CallFunctionObjArgs(self->finish, self->original, call->self,
                                              call->argument, NULL);
    }
    release(call->argument);
    return result;
}

static PyObject *call_method(PyObject *object, PyObject *arguments, PyObject *keywords)
{
    method *self = (method *)object;
    if (keywords || PyTuple_Size(arguments) != self->arity ||
        (PyObject *)Py_TYPE(PyTuple_GetItem(arguments, 0)) != self->owner) {
        return PyObject_Call(self->original, arguments, keywords);
    }
    method_call call = {.self = PyTuple_GetItem(arguments, 0),
                        .argument = self->arity > 1 ? PyTuple_GetItem(arguments, 1) : NULL,
                        .context = self->context};
    if (is_patched(self, call.self)) {
        call.refusal = "something that it calls has been patched";
    } else if (self->finish != Py_None) {
        return run_after_step(self, &call);
    } else {
        PyObject *result = self->run(&call);
        if (!call.refusal) {
            return result;
        }
    }
    return report_refusal(self, call.refusal) ? PyObject_Call(self->original, arguments, NULL)
                                              : NULL;
}

static PyObject *bind_method(PyObject *self, PyObject *instance, PyObject *owner)
{
    (void)owner;
    return instance && instance != Py_None ? PyMethod_New(self, instance) : new_reference(self);
}

/* It has the original's name, docstring and signature. */
static PyObject *get_attribute(PyObject *object, PyObject *name)
{
    PyObject *original = ((method *)object)->original;
    if (PyUnicode_CompareWithASCIIString(name, "__wrapped__") == 0) {
        return new_reference(original);
    }
    return PyUnicode_CompareWithASCIIString(name, "__class__") == 0 ||
                   PyUnicode_CompareWithASCIIString(name, "__reduce_ex__") == 0 ||
                   PyUnicode_CompareWithASCIIString(name, "__get__") == 0
               ? PyObject_GenericGetAttr(object, name)
               : PyObject_GetAttr(original, name);
}

/* Like a function, it is pickled by its name, and is its own copy. */
static PyObject *reduce_method(PyObject *self, PyObject *protocol)
{
    (void)protocol;
    return PyObject_GetAttr(((method *)self)->original, name_of("__qualname__"));
}

static void free_method(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    release(((method *)self)->parts);
    PyObject_Free(self);
    release(type);
}

/* The context is a function of the instance and the argument, which may return NotImplemented. */
static PyObject *call_python(method_call *call)
{
    PyObject *result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(call->context, 0), call->self,
                                                    call->argument, NULL);
    if (result == Py_NotImplemented) {
        release(result);
        return refuse(call, "");
    }
    return result;
}

static kernel *kernel_named(const char *name)
{
    static const struct {
        const char *name;
        kernel *run;
    } kernels[] = {{"mujoco_step", mujoco_step},
                   {"normalize_observation", normalize_observation},
                   {"normalize_reward", normalize_reward},
                   {"clip_action", clip_action},
                   {"stack_frames", stack_frames},
                   {"atari_observation", atari_observation},
                   {"call_python", call_python}};
    for (size_t i = 0; i < sizeof kernels / sizeof kernels[0]; i++) {
        if (strcmp(kernels[i].name, name) == 0) {
            return kernels[i].run;
        }
    }
    PyErr_Format(PyExc_ValueError, "there is no kernel called %s", name);
    return NULL;
}

/* Takes a tuple of the kernel's name and the fields of `method`, from `owner` to `arity`. */
EXPORT PyObject *bridge_accelerated_method(PyObject *parts)
{
    static PyMethodDef methods[] = {{"__reduce_ex__", reduce_method, METH_O, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_call, call_method},      {Py_tp_methods, methods},
                                  {Py_tp_descr_get, bind_method}, {Py_tp_getattro, get_attribute},
                                  {Py_tp_dealloc, free_method},   {0}};
    static PyType_Spec spec = {"vecenv.AcceleratedMethod", sizeof(method), 0,
                               Py_TPFLAGS_DEFAULT | IS_METHOD_DESCRIPTOR, slots};
    static PyObject *type;
    type = type ? type : PyType_FromSpec(&spec);
    method *self = type ? (method *)PyType_GenericAlloc((PyTypeObject *)type, 0) : NULL;
    if (!self) {
        return NULL;
    }
    const char *name;
    self->parts = new_reference(parts);
    if (PyArg_ParseTuple(parts, "sOOO!O!O!OOn", &name, &self->owner, &self->original, &PyTuple_Type,
                         &self->context, &PyTuple_Type, &self->members, &PyTuple_Type,
                         &self->shadowed, &self->on_refusal, &self->finish, &self->arity)) {
        self->run = kernel_named(name);
    }
    if (!self->run) {
        release(&self->base);
        return NULL;
    }
    return &self->base;
}
