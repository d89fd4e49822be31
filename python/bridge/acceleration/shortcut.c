#include "shortcut.h"

#include "kernels.h"
#include "method.h"

enum { MAX_ACTUATORS = 128 };

typedef struct shortcut {
    PyObject *way; /* holds the objects below */
    PyObject *time_limit;
    number elapsed;
    number limit;
    method_call call; /* its context is NULL unless the env is MuJoCo's */
    option_memory memory;
    task_step step;
} shortcut;

struct shortcut_set {
    vecenv_worker *worker;
    const vecenv_leaf *observation;
    PyObject *find_way;
    uint64_t epoch; /* from 1 */
    struct {
        shortcut *open;
        uint64_t epoch; /* in which `open` was found, or found to be NULL */
    } envs[];
};

static bool read_count(PyObject *wrapper, const char *name, number *out)
{
    PyObject *value = attribute_of(wrapper, name);
    bool is_count = read_number(value, out) && out->type == PLAIN_INT;
    release(value);
    return is_count;
}

static void shortcut_close(shortcut *self)
{
    if (self) {
        task_step_end(&self->step);
        release(self->way);
    }
    free(self);
}

/* NULL, with no exception, if the env cannot be stepped so. */
static shortcut *shortcut_open(PyObject *way)
{
    shortcut *self = calloc(1, sizeof *self);
    if (!self) {
        return NULL;
    }
    self->way = new_reference(way);
    self->call.self = PyTuple_GetItem(way, 1);
    self->time_limit = PyTuple_GetItem(way, 2);
    if (self->time_limit != Py_None &&
        !(read_count(self->time_limit, "_elapsed_steps", &self->elapsed) &&
          read_count(self->time_limit, "_max_episode_steps", &self->limit))) {
        shortcut_close(self);
        return NULL;
    }
    PyObject *stand_in = PyTuple_GetItem(way, 0);
    self->call.context =
        stand_in == Py_None ? NULL : context_unless_patched(stand_in, self->call.self);
    if (!self->call.context) {
        return self;
    }
    self->step = task_step_begin(&self->call, task_named);
    self->step.memory = &self->memory;
    return self;
}

/* It is copied, since a command's bytes are not aligned. */
static bool take_action(const vecenv_value *column, uint32_t env, reals *out)
{
    if (column->ndim != 2 || column->dtype < VECENV_FLOAT32 || column->shape[1] > MAX_ACTUATORS) {
        return false;
    }
    size_t size = column->size / column->shape[0];
    memcpy(out->data, (const char *)column->data + env * size, size);
    out->count = column->shape[1];
    out->is_single = column->dtype == VECENV_FLOAT32;
    return true;
}

static bool write_info(const task_step *step, vecenv_buffer *out)
{
    vecenv_write(out, &(vecenv_value){.type = VECENV_MAP, .size = step->info_count});
    for (const info_item *item = step->info; item < step->info + step->info_count; item++) {
        vecenv_value value = {.type = VECENV_STRING, .data = item->key, .size = strlen(item->key)};
        vecenv_write(out, &value);
        if (!item->array) {
            number_write(out, item->value);
        } else if (read_numbers(item->array, &value)) {
            vecenv_write(out, &value);
        } else {
            return false;
        }
    }
    return !out->failed;
}

/* False with an exception. */
static bool count_step(shortcut *self, bool *is_truncated)
{
    *is_truncated = self->time_limit != Py_None && ++self->elapsed.value >= self->limit.value;
    return self->time_limit == Py_None ||
           set_attribute(self->time_limit, "_elapsed_steps", number_object(self->elapsed));
}

static bool write_step(shortcut *self, vecenv_worker *worker, const vecenv_work *work,
                       const vecenv_leaf *leaf, uint32_t env, PyObject **result)
{
    task_step *step = &self->step;
    double room[MAX_ACTUATORS];
    reals action = {.data = room};
    bool is_truncated;
    if (!take_action(work->actions, env, &action) || !task_step_run(step, action)) {
        return step->has_failed;
    }
    self->memory.is_filled = true;
    if (!count_step(self, &is_truncated)) {
        return true;
    }
    bool is_plain = !(work->keep_final && (step->is_terminated || is_truncated)) &&
                    leaf->dtype == VECENV_FLOAT64 && leaf->ndim == 1 &&
                    leaf->row_size == step->observation.size;
    if (is_plain && step->info_count > 0) {
        is_plain = write_info(step, vecenv_worker_begin(worker, env, VECENV_PART_INFO));
        if (is_plain) {
            vecenv_worker_end(worker);
        }
    }
    if (!is_plain) {
        *result = task_step_result(step, is_truncated);
        return true;
    }
    vecenv_worker_copy_row(worker, env, 0, (char *)work->observations[0] + env * leaf->row_size,
                           step->observation.data);
    work->rewards[env] = step->reward.value;
    write_flag(&work->terminated[env], step->is_terminated);
    write_flag(&work->truncated[env], is_truncated);
    return true;
}

shortcut_set *shortcuts_new(vecenv_worker *worker, const vecenv_leaf *observation,
                            uint32_t env_count, PyObject *find_way)
{
    shortcut_set *self = calloc(1, sizeof *self + env_count * sizeof *self->envs);
    if (self) {
        *self = (shortcut_set){worker, observation, find_way, 1};
    }
    return self;
}

void shortcuts_close(shortcut_set *self, uint32_t env)
{
    if (self) {
        self->envs[env].epoch = 0;
    }
}

void shortcuts_close_all(shortcut_set *self)
{
    if (self) {
        self->epoch++;
    }
}

static void open_again(shortcut_set *self, uint32_t env)
{
    PyObject *way = PyObject_CallFunction(self->find_way, "I", env);
    PyErr_Clear();
    shortcut_close(self->envs[env].open);
    self->envs[env].open = way && PyTuple_CheckExact(way) ? shortcut_open(way) : NULL;
    self->envs[env].epoch = way == Py_NotImplemented ? 0 : self->epoch;
    release(way);
}

static shortcut *shortcut_of(shortcut_set *self, uint32_t env)
{
    if (self && self->envs[env].epoch != self->epoch) {
        open_again(self, env);
    }
    return self ? self->envs[env].open : NULL;
}

bool shortcuts_write_step(shortcut_set *self, const vecenv_work *work, uint32_t env,
                          PyObject **result)
{
    shortcut *own = shortcut_of(self, env);
    if (!own || !own->call.context || !self->observation || work->action_count != 1) {
        return false;
    }
    bool is_stepped = write_step(own, self->worker, work, self->observation, env, result);
    if (own->call.refusal || own->step.has_failed) {
        shortcuts_close(self, env);
    }
    return is_stepped;
}

PyObject *shortcuts_call_step(shortcut_set *self, uint32_t env, PyObject *wrapped, PyObject *action)
{
    shortcut *own = shortcut_of(self, env);
    PyObject *result =
        PyObject_CallMethodObjArgs(own ? own->call.self : wrapped, name_of("step"), action, NULL);
    bool is_truncated = false;
    /* The driver raises an error for any other result. */
    if (!own || !result || !(PyTuple_Check(result) || PyList_Check(result)) ||
        PySequence_Size(result) != 5 || (count_step(own, &is_truncated) && !is_truncated)) {
        return result;
    }
    PyObject *tuple = PyErr_Occurred() ? NULL : PySequence_Tuple(result);
    release(result);
    result = tuple ? with_item(tuple, 3, new_reference(Py_True)) : NULL;
    release(tuple);
    return result;
}
