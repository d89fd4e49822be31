/* ClipAction and FrameStackObservation. */
#include <math.h>

#include "kernels.h"
#include "numbers.h"

/* The space that the wrapper's own function clips to. The context is that function's code. */
static PyObject *space_to_clip_to(const method_call *call)
{
    PyObject *function = attribute_of(call->self, "func");
    PyObject *code = attribute_of(function, "__code__");
    PyObject *cells =
        code == PyTuple_GetItem(call->context, 0) ? attribute_of(function, "__closure__") : NULL;
    PyObject *env = cells ? attribute_of(PyTuple_GetItem(cells, 0), "cell_contents") : NULL;
    PyObject *space = attribute_of(env, "action_space");
    release(function);
    release(code);
    release(cells);
    release(env);
    return space;
}

static bool is_other_zero(double value, double bound)
{
    return value == bound && !signbit(value) != !signbit(bound);
}

static PyObject *clip_between(method_call *call, PyObject *low, PyObject *high)
{
    reals action;
    reals lows;
    reals highs;
    vecenv_value form;
    vecenv_value bounds;
    vecenv_value other;
    if (!read_reals(low, &lows, &bounds) || !read_reals(high, &highs, &other) ||
        !have_same_form(&bounds, &other) || bounds.ndim == 0) {
        return refuse(call, "its function or its bounds are unusual");
    }
    bool is_read = read_reals(call->argument, &action, &form);
    /* The result has the wider of the two types. */
    form.dtype = bounds.dtype = is_read && action.is_single ? bounds.dtype : VECENV_FLOAT64;
    if (!is_read || !have_same_form(&form, &bounds)) {
        return refuse(call, "an action was not a contiguous array of floats in the space's shape");
    }
    for (size_t i = 0; i < action.count; i++) {
        double value = real_at(action, i);
        if (isnan(value) || !(real_at(lows, i) < real_at(highs, i)) ||
            is_other_zero(value, real_at(lows, i)) || is_other_zero(value, real_at(highs, i))) {
            return refuse(call, "");
        }
    }
    reals out = {.is_single = form.dtype == VECENV_FLOAT32};
    PyObject *result = array_new(-1, form.ndim, form.shape, form.dtype, &out.data);
    for (size_t i = 0; result && i < action.count; i++) {
        set_real(out, i, clipped(real_at(action, i), real_at(lows, i), real_at(highs, i)));
    }
    return result;
}

PyObject *clip_action(method_call *call)
{
    PyObject *space = space_to_clip_to(call);
    PyObject *low = attribute_of(space, "low");
    PyObject *high = attribute_of(space, "high");
    PyObject *result = clip_between(call, low, high);
    release(space);
    release(low);
    release(high);
    return result;
}

/* Copies a frame into its row, if it has the row's dtype and shape. */
static bool copy_frame(PyObject *frame, const vecenv_value *stack, size_t row, void *out)
{
    vecenv_value own;
    bool fits = frame && read_numbers(frame, &own) && own.type == VECENV_ARRAY &&
                own.dtype == stack->dtype && own.ndim + 1 == stack->ndim &&
                memcmp(own.shape, stack->shape + 1, own.ndim * sizeof *own.shape) == 0;
    if (fits) {
        memcpy((char *)out + row * own.size, own.data, own.size);
    }
    return fits;
}

/* The context is the class deque. */
static PyObject *stack_with(method_call *call, PyObject *queue, PyObject *buffer)
{
    static const char unusual[] = "its frames are not contiguous arrays of the space's dtype";
    PyObject *limit = attribute_of(queue, "maxlen");
    vecenv_value stack;
    number size;
    bool is_usual = read_number(limit, &size) &&
                    (PyObject *)Py_TYPE(queue) == PyTuple_GetItem(call->context, 0) && buffer &&
                    read_numbers(buffer, &stack) && stack.ndim > 0 && stack.shape[0] > 0 &&
                    stack.shape[0] == size.value && PySequence_Size(queue) == stack.shape[0];
    release(limit);
    if (!is_usual) {
        return refuse(call, unusual);
    }
    void *out;
    PyObject *result = array_new(-1, stack.ndim, stack.shape, stack.dtype, &out);
    if (!result) {
        return NULL;
    }
    PyObject *newest = PyTuple_GetItem(call->argument, 0);
    is_usual = copy_frame(newest, &stack, stack.shape[0] - 1, out);
    for (size_t row = 1; is_usual && row < stack.shape[0]; row++) {
        PyObject *frame = PySequence_GetItem(queue, (Py_ssize_t)row);
        is_usual = copy_frame(frame, &stack, row - 1, out);
        release(frame);
    }
    PyObject *none =
        is_usual ? PyObject_CallMethodObjArgs(queue, name_of("append"), newest, NULL) : NULL;
    if (!none) {
        release(result);
        return is_usual ? NULL : refuse(call, unusual);
    }
    release(none);
    memcpy((void *)stack.data, out, stack.size);
    return with_item(call->argument, 0, result);
}

PyObject *stack_frames(method_call *call)
{
    PyObject *queue = attribute_of(call->self, "obs_queue");
    PyObject *buffer = attribute_of(call->self, "stacked_obs");
    PyObject *result = stack_with(call, queue, buffer);
    release(queue);
    release(buffer);
    return result;
}
