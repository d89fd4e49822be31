/* What the MuJoCo tasks share. MuJoCo is called through its Python bindings, which costs 0.2 µs,
 * and turns its errors into exceptions. */
#include "mujoco_step.h"

#include <math.h>

/* The items of the context */
enum {
    CLASS_NAME,
    IS_V4,
    COPIES_TENDONS, /* Gymnasium before 1.4 puts views of them into the info */
    MJ_STEP,
    MJ_RNE_POST_CONSTRAINT,
    NUMPY,
    KNOWN_PHYSICS, /* a dict from a weak reference to each MjData to a capsule of its `physics` */
};

enum { MAX_BODIES = 3, ROW_OF_XPOS = 3 };

typedef struct physics {
    PyObject *model;
    PyObject *options; /* its MjOption */
    task *run;
    reals arrays[PHYSICS_ARRAYS];
    struct {
        const char *name;
        const double *position;
    } bodies[MAX_BODIES];
} physics;

static const char unusual_option[] = "one of its attributes has an unusual type or value";
static const char unusual_model[] = "its model lacks something that the task reads";
/* Stands for elements that are missing, until `simulate` refuses. */
static const double nothing[ROW_OF_XPOS];

static PyObject *from_context(const task_step *self, Py_ssize_t index)
{
    return PyTuple_GetItem(self->call->context, index);
}

/* Finding the arrays */

static void free_physics(PyObject *capsule)
{
    physics *own = PyCapsule_GetPointer(capsule, NULL);
    release(own->model);
    release(own->options);
    free(own);
}

static bool find_arrays(const task_step *self, physics *own)
{
    static const char *const names[PHYSICS_ARRAYS] = {
        "qpos",     "qvel",          "ctrl",
        "xpos",     "xipos",         "cinert",
        "cvel",     "qfrc_actuator", "qfrc_constraint",
        "cfrc_ext", "site_xpos",     "body_mass"};
    own->model = new_reference(self->model);
    own->options = attribute_of(self->model, "opt");
    bool is_found = own->options != NULL;
    for (size_t i = 0; is_found && i < PHYSICS_ARRAYS; i++) {
        PyObject *array = attribute_of(i == BODY_MASS ? self->model : self->data, names[i]);
        is_found =
            read_reals(array, &own->arrays[i], &(vecenv_value){0}) && !own->arrays[i].is_single;
        release(array);
    }
    return is_found && own->arrays[XIPOS].count == 3 * own->arrays[BODY_MASS].count;
}

/* Returns a borrowed capsule, which is dropped with the MjData. */
static PyObject *add_physics(const task_step *self, task_finder *find)
{
    physics *own = calloc(1, sizeof *own);
    PyObject *capsule = own ? PyCapsule_New(own, NULL, free_physics) : NULL;
    if (!capsule) {
        free(own);
        return NULL;
    }
    own->run = find(PyUnicode_AsUTF8AndSize(from_context(self, CLASS_NAME), NULL));
    PyObject *known = from_context(self, KNOWN_PHYSICS);
    PyObject *forget = attribute_of(known, "pop");
    PyObject *key =
        own->run && find_arrays(self, own) ? PyWeakref_NewRef(self->data, forget) : NULL;
    bool is_added = key && PyDict_SetItem(known, key, capsule) == 0;
    release(key);
    release(forget);
    release(capsule);
    return is_added ? capsule : NULL;
}

/* Returns a new reference to the capsule, or NULL with no exception. */
static PyObject *find_physics(const task_step *self, task_finder *find)
{
    PyObject *key = self->data ? PyWeakref_NewRef(self->data, NULL) : NULL;
    PyObject *capsule = key ? PyDict_GetItem(from_context(self, KNOWN_PHYSICS), key) : NULL;
    physics *own = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    if (key && !(own && own->model == self->model)) {
        capsule = add_physics(self, find);
    }
    release(key);
    if (!capsule) {
        PyErr_Clear();
    }
    return new_reference(capsule);
}

reals slice(const task_step *self, physics_array array, size_t from, size_t end)
{
    reals own = self->physics->arrays[array];
    end = end < own.count ? end : own.count;
    return from < end ? (reals){(double *)own.data + from, end - from, false} : (reals){0};
}

reals all_of(const task_step *self, physics_array array)
{
    return self->physics->arrays[array];
}

static void require_that(task_step *self, bool condition, const char *refusal)
{
    if (!condition) {
        self->call->refusal = refusal;
    }
}

const double *elements_at(task_step *self, physics_array array, size_t from, size_t least)
{
    reals own = slice(self, array, from, SIZE_MAX);
    require_that(self, own.count >= least, unusual_model);
    return own.count >= least ? own.data : nothing;
}

static const double *body_at(task_step *self, PyObject *key)
{
    PyObject *index = key && PyLong_CheckExact(key) ? new_reference(key) : NULL;
    if (key && !index) {
        PyObject *body = PyObject_CallMethodObjArgs(self->data, name_of("body"), key, NULL);
        PyErr_Clear();
        index = attribute_of(body, "id");
        release(body);
    }
    number own;
    bool is_found = read_number(index, &own) && own.value >= 0;
    release(index);
    require_that(self, is_found, unusual_model);
    return is_found ? elements_at(self, XPOS, (size_t)own.value * ROW_OF_XPOS, ROW_OF_XPOS)
                    : nothing;
}

const double *body_named(task_step *self, const char *name)
{
    physics *own = self->physics;
    size_t at = 0;
    while (at < MAX_BODIES - 1 && own->bodies[at].name && own->bodies[at].name != name) {
        at++;
    }
    if (own->bodies[at].name != name) {
        own->bodies[at].position = body_at(self, name_of(name));
        own->bodies[at].name = own->bodies[at].position == nothing ? NULL : name;
    }
    return own->bodies[at].position;
}

/* Options. A task reads the same ones in the same order at each step. */

static bool is_remembered(const task_step *self)
{
    return self->memory && self->memory->is_filled;
}

/* Stores the value in the memory, or if that is filled, fetches it. */
static inline void through_memory(task_step *self, void *value, size_t size)
{
    if (!self->memory) {
        return;
    }
    uint8_t *place = self->memory->bytes + self->memory_used;
    self->memory_used += size;
    if (self->memory_used > sizeof self->memory->bytes) {
        abort();
    }
    memcpy(is_remembered(self) ? value : place, is_remembered(self) ? place : value, size);
}

const double *body_option(task_step *self, const char *name)
{
    const double *position = NULL;
    if (!is_remembered(self)) {
        PyObject *key = attribute_of(self->call->self, name);
        position = body_at(self, key);
        release(key);
    }
    through_memory(self, (void *)&position, sizeof position);
    return position;
}

/* With a float32, the types of sums would depend on more than `promoted` knows. */
static number checked_number(task_step *self, PyObject *value)
{
    number own = {0};
    require_that(self, read_number(value, &own) && own.type != FLOAT32, unusual_option);
    return own;
}

number number_option(task_step *self, const char *name)
{
    number own = {0};
    if (!is_remembered(self)) {
        PyObject *value = attribute_of(self->call->self, name);
        own = checked_number(self, value);
        require_that(self, are_moderate((reals){&own.value, 1, false}), unusual_option);
        release(value);
    }
    through_memory(self, &own, sizeof own);
    return own;
}

bool switch_option(task_step *self, const char *name)
{
    bool is_on = false;
    require_that(self, is_remembered(self) || read_switch(self->call->self, name, &is_on),
                 unusual_option);
    through_memory(self, &is_on, sizeof is_on);
    return is_on;
}

range range_option(task_step *self, const char *name)
{
    double ends[2] = {0};
    if (!is_remembered(self)) {
        PyObject *pair = attribute_of(self->call->self, name);
        bool is_pair = pair && (PyTuple_CheckExact(pair) || PyList_CheckExact(pair)) &&
                       PySequence_Size(pair) == 2;
        for (Py_ssize_t i = 0; i < 2; i++) {
            PyObject *end = is_pair ? PySequence_GetItem(pair, i) : NULL;
            ends[i] = checked_number(self, end).value;
            release(end);
        }
        release(pair);
    }
    through_memory(self, ends, sizeof ends);
    return (range){ends[0], ends[1]};
}

range clip_option(task_step *self, const char *name)
{
    range own = range_option(self, name);
    require_that(self, own.low < own.high && own.low != 0 && own.high != 0, unusual_option);
    return own;
}

double item_option(task_step *self, const char *name, size_t index)
{
    double item = 0;
    if (!is_remembered(self)) {
        PyObject *array = attribute_of(self->call->self, name);
        reals own;
        vecenv_value form;
        bool is_found = read_reals(array, &own, &form) && form.ndim == 1 && index < own.count;
        item = is_found ? real_at(own, index) : 0;
        require_that(self, is_found, unusual_option);
        release(array);
    }
    through_memory(self, &item, sizeof item);
    return item;
}

/* Stepping */

static bool take_result(task_step *self, PyObject *result)
{
    self->has_failed |= !result;
    release(result);
    return result != NULL;
}

bool simulate(task_step *self)
{
    if (self->call->refusal) {
        return false;
    }
    for (size_t i = 0; i < self->action.count; i++) {
        set_real(all_of(self, CTRL), i, real_at(self->action, i));
    }
    PyObject *step = from_context(self, MJ_STEP);
    PyObject *after = from_context(self, MJ_RNE_POST_CONSTRAINT);
    return take_result(self, PyObject_CallFunctionObjArgs(step, self->model, self->data,
                                                          self->frame_skip, NULL)) &&
           take_result(self, PyObject_CallFunctionObjArgs(after, self->model, self->data, NULL));
}

/* The result */

reals observe(task_step *self, reals part)
{
    vecenv_buffer *out = &self->observation;
    size_t from = out->size;
    size_t size = part.count * sizeof(double);
    if (from + size > out->capacity) {
        size_t capacity = 2 * (from + size) + 512;
        uint8_t *larger = realloc(out->data, capacity);
        if (!larger) {
            out->failed = true;
            return (reals){0};
        }
        out->data = larger;
        out->capacity = capacity;
    }
    if (size == 0) {
        return (reals){0};
    }
    out->size += size;
    return (reals){memcpy(out->data + from, part.data, size), part.count, false};
}

reals observe_clipped(task_step *self, reals part, range bounds)
{
    reals own = observe(self, part);
    for (size_t i = 0; i < own.count; i++) {
        set_real(own, i, clipped(real_at(own, i), bounds.low, bounds.high));
    }
    return own;
}

static PyObject *array_of(reals own)
{
    return decode_array(&(vecenv_value){.type = VECENV_ARRAY,
                                        .dtype = VECENV_FLOAT64,
                                        .ndim = 1,
                                        .shape = {(uint32_t)own.count},
                                        .data = own.count > 0 ? own.data : nothing,
                                        .size = own.count * sizeof(double)});
}

/* NumPy has its own sine on some processors. */
void observe_through(task_step *self, const char *ufunc, reals part)
{
    PyObject *array = self->has_failed ? NULL : array_of(part);
    PyObject *result =
        array ? PyObject_CallMethodObjArgs(from_context(self, NUMPY), name_of(ufunc), array, NULL)
              : NULL;
    if (read_reals(result, &part, &(vecenv_value){0})) {
        observe(self, part);
    }
    release(array);
    take_result(self, result);
}

double power_of_two(task_step *self, double value)
{
    PyObject *base = self->has_failed ? NULL : number_object(float64(value));
    PyObject *two = PyLong_FromLong(2);
    PyObject *power = base ? PyNumber_Power(base, two, Py_None) : NULL;
    value = power ? PyFloat_AsDouble(power) : 0;
    release(base);
    release(two);
    take_result(self, power);
    return value;
}

void inform(task_step *self, const char *key, number value)
{
    self->info[self->info_count++] = (info_item){.key = key, .value = value};
}

void inform_of_array(task_step *self, const char *key, const char *name_in_data)
{
    PyObject *view = self->has_failed ? NULL : PyObject_GetAttr(self->data, name_of(name_in_data));
    PyObject *array = view && from_context(self, COPIES_TENDONS) == Py_True
                          ? PyObject_CallMethodObjArgs(view, name_of("copy"), NULL)
                          : new_reference(view);
    release(view);
    self->has_failed |= !array;
    self->info[self->info_count++] = (info_item){.key = key, .array = array};
}

static PyObject *info_of(const task_step *self)
{
    PyObject *info = PyDict_New();
    for (const info_item *item = self->info; info && item < self->info + self->info_count; item++) {
        PyObject *value = item->array ? new_reference(item->array) : number_object(item->value);
        if (!value || PyDict_SetItem(info, name_of(item->key), value) != 0) {
            release(info);
            info = NULL;
        }
        release(value);
    }
    return info;
}

PyObject *task_step_result(const task_step *self, bool is_truncated)
{
    reals observation = {self->observation.data, self->observation.size / sizeof(double), false};
    PyObject *result = PyTuple_New(5);
    result = result ? put_item(result, 0, array_of(observation)) : NULL;
    result = result ? put_item(result, 1, number_object(self->reward)) : NULL;
    result = result ? put_item(result, 2, PyBool_FromLong(self->is_terminated)) : NULL;
    result = result ? put_item(result, 3, PyBool_FromLong(is_truncated)) : NULL;
    return result ? put_item(result, 4, info_of(self)) : NULL;
}

/* A whole step */

static bool has_window(PyObject *env)
{
    PyObject *mode = attribute_of(env, "render_mode");
    bool is_unseen = mode == Py_None || (mode && PyUnicode_CheckExact(mode) &&
                                         PyUnicode_CompareWithASCIIString(mode, "human") != 0);
    release(mode);
    return !is_unseen;
}

task_step task_step_begin(method_call *call, task_finder *find)
{
    task_step self = {.call = call,
                      .model = attribute_of(call->self, "model"),
                      .data = attribute_of(call->self, "data"),
                      .frame_skip = attribute_of(call->self, "frame_skip")};
    self.is_v4 = from_context(&self, IS_V4) == Py_True;
    self.capsule = find_physics(&self, find);
    self.physics = self.capsule ? PyCapsule_GetPointer(self.capsule, NULL) : NULL;
    PyObject *seconds = self.physics ? attribute_of(self.physics->options, "timestep") : NULL;
    number frames = checked_number(&self, self.frame_skip);
    self.timestep = checked_number(&self, seconds).value;
    self.dt = self.timestep * frames.value;
    release(seconds);
    require_that(&self, frames.type == PLAIN_INT && self.dt > 0, unusual_option);
    require_that(&self, self.physics,
                 "its `model` and `data` are not a pair of MuJoCo's, in float64");
    require_that(&self, !has_window(call->self), "it renders to a window");
    return self;
}

static void forget_info(task_step *self)
{
    while (self->info_count > 0) {
        release(self->info[--self->info_count].array);
    }
}

void task_step_end(task_step *self)
{
    forget_info(self);
    free(self->observation.data);
    release(self->capsule);
    release(self->model);
    release(self->data);
    release(self->frame_skip);
}

bool task_step_run(task_step *self, reals action)
{
    if (self->call->refusal) {
        return false;
    }
    /* Python raises or warns. */
    if (action.count != all_of(self, CTRL).count || !are_moderate(action)) {
        return refuse(self->call, "");
    }
    forget_info(self);
    self->action = action;
    self->observation.size = self->memory_used = 0;
    self->physics->run(self);
    if (self->observation.failed && !self->has_failed) {
        self->has_failed = !PyErr_NoMemory();
    }
    return !self->has_failed && !self->call->refusal;
}
