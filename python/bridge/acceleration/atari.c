/* The observation of AtariPreprocessing. At the usual sizes, each five rows of the screen make two
 * rows of it, whatever the others hold. Most stay the same from one step to the next, so OpenCV is
 * given only those that have changed. */
#include "kernels.h"

/* The items of the context */
enum { RESIZE, INTER_AREA, MEMOS /* a dict from a wrapper's id to a bytearray */ };
enum { SCREEN_ROWS = 210, SCREEN_WIDTH = 160, SIDE = 84, BANDS = 42, MAX_MEMOS = 1024 };
enum { ROWS_IN = SCREEN_ROWS / BANDS, ROWS_OUT = SIDE / BANDS };

/* Any screen with its observation, so it holds no state of an env's. At first both are black. */
typedef struct memo {
    uint8_t screen[BANDS][ROWS_IN * SCREEN_WIDTH];
    uint8_t observation[BANDS][ROWS_OUT * SIDE];
} memo;

static memo *memo_for(const method_call *call)
{
    PyObject *memos = PyTuple_GetItem(call->context, MEMOS);
    PyObject *key = PyLong_FromVoidPtr(call->self);
    PyObject *found = key ? PyDict_GetItem(memos, key) : NULL;
    if (key && !found && PyDict_Size(memos) < MAX_MEMOS) {
        PyObject *made = PyByteArray_FromStringAndSize(NULL, sizeof(memo));
        if (made && PyDict_SetItem(memos, key, made) == 0) {
            memset(PyByteArray_AsString(found = made), 0, sizeof(memo));
        }
        release(made);
    }
    release(key);
    PyErr_Clear();
    return found ? (memo *)PyByteArray_AsString(found) : NULL;
}

static uint8_t *pixels_of(PyObject *array, size_t rows, size_t width)
{
    vecenv_value own;
    bool fits = array && read_numbers(array, &own) && own.dtype == VECENV_UINT8 && own.ndim == 2 &&
                own.shape[0] == rows && own.shape[1] == width;
    return fits ? (uint8_t *)own.data : NULL;
}

static bool has_usual_settings(PyObject *wrapper)
{
    PyObject *frames = attribute_of(wrapper, "frame_skip");
    PyObject *size = attribute_of(wrapper, "screen_size");
    number own;
    bool is_on;
    bool is_usual = read_number(frames, &own) && own.value > 1 && size &&
                    PyTuple_CheckExact(size) && PyTuple_Size(size) == 2 &&
                    read_switch(wrapper, "scale_obs", &is_on) && !is_on &&
                    read_switch(wrapper, "grayscale_newaxis", &is_on) && !is_on;
    for (Py_ssize_t axis = 0; is_usual && axis < 2; axis++) {
        is_usual = read_number(PyTuple_GetItem(size, axis), &own) && own.value == SIDE;
    }
    release(frames);
    release(size);
    return is_usual;
}

static bool resize_bands(const method_call *call, memo *own, const uint8_t *screen,
                         const uint8_t *bands, size_t count)
{
    const size_t size_in = sizeof own->screen[0];
    const size_t size_out = sizeof own->observation[0];
    void *packed;
    PyObject *array = array_new((Py_ssize_t)(count * ROWS_IN), 1, (uint32_t[]){SCREEN_WIDTH},
                                VECENV_UINT8, &packed);
    for (size_t i = 0; array && i < count; i++) {
        memcpy((uint8_t *)packed + i * size_in, screen + bands[i] * size_in, size_in);
    }
    PyObject *small =
        array ? PyObject_CallFunction(PyTuple_GetItem(call->context, RESIZE), "O(in)OiiO", array,
                                      SIDE, count * ROWS_OUT, Py_None, 0, 0,
                                      PyTuple_GetItem(call->context, INTER_AREA))
              : NULL;
    const uint8_t *resized = pixels_of(small, count * ROWS_OUT, SIDE);
    for (size_t i = 0; resized && i < count; i++) {
        memcpy(own->screen[bands[i]], (uint8_t *)packed + i * size_in, size_in);
        memcpy(own->observation[bands[i]], resized + i * size_out, size_out);
    }
    if (small && !resized) {
        PyErr_SetString(PyExc_TypeError, "cv2.resize did not return the image that was asked for");
    }
    release(array);
    release(small);
    return resized != NULL;
}

static PyObject *observe_screens(const method_call *call, memo *own, uint8_t *restrict screen,
                                 const uint8_t *restrict earlier)
{
    for (size_t i = 0; i < sizeof own->screen; i++) {
        screen[i] = screen[i] > earlier[i] ? screen[i] : earlier[i];
    }
    uint8_t changed[BANDS];
    size_t count = 0;
    for (size_t band = 0; band < BANDS; band++) {
        size_t size = sizeof own->screen[0];
        changed[count] = (uint8_t)band;
        count += memcmp(own->screen[band], screen + band * size, size) != 0;
    }
    void *out;
    PyObject *result = count == 0 || resize_bands(call, own, screen, changed, count)
                           ? array_new(SIDE, 1, (uint32_t[]){SIDE}, VECENV_UINT8, &out)
                           : NULL;
    if (result) {
        memcpy(out, own->observation, sizeof own->observation);
    }
    return result;
}

PyObject *atari_observation(method_call *call)
{
    PyObject *buffers = attribute_of(call->self, "obs_buffer");
    bool is_pair = buffers && PyList_CheckExact(buffers) && PyList_Size(buffers) == 2;
    uint8_t *screens[2];
    for (Py_ssize_t i = 0; i < 2; i++) {
        screens[i] =
            pixels_of(is_pair ? PyList_GetItem(buffers, i) : NULL, SCREEN_ROWS, SCREEN_WIDTH);
    }
    bool is_usual =
        screens[0] && screens[1] && screens[0] != screens[1] && has_usual_settings(call->self);
    memo *own = is_usual ? memo_for(call) : NULL;
    PyObject *result = own ? observe_screens(call, own, screens[0], screens[1]) : refuse(call, "");
    release(buffers);
    return result;
}
