/* One step of one of Gymnasium's MuJoCo envs. A task reads its options, calls `simulate`, and then
 * gives the observation, the info and the reward. */
#ifndef ACCELERATION_MUJOCO_STEP_H
#define ACCELERATION_MUJOCO_STEP_H

#include "call.h"
#include "numbers.h"

/* The arrays of an MjData, and the last of its MjModel. The bindings give their addresses, so
 * nothing here depends on MuJoCo's layout. */
typedef enum physics_array {
    QPOS,
    QVEL,
    CTRL,
    XPOS,
    XIPOS,
    CINERT,
    CVEL,
    QFRC_ACTUATOR,
    QFRC_CONSTRAINT,
    CFRC_EXT,
    SITE_XPOS,
    BODY_MASS,
    PHYSICS_ARRAYS,
} physics_array;

/* What a task read of its env, for later steps in which nothing can have changed that. */
typedef struct option_memory {
    bool is_filled;
    uint8_t bytes[256];
} option_memory;

typedef struct info_item {
    const char *key;
    number value;
    PyObject *array; /* in place of the value */
} info_item;

enum { MAX_INFO_ITEMS = 12 };

/* It may be used for many steps of one env, but only with a memory. */
typedef struct task_step {
    method_call *call;
    struct physics *physics;
    PyObject *capsule; /* which owns it */
    PyObject *model;
    PyObject *data;
    PyObject *frame_skip;
    bool is_v4;
    double timestep;
    double dt;
    option_memory *memory; /* or NULL */
    size_t memory_used;

    reals action;
    vecenv_buffer observation; /* of doubles */
    info_item info[MAX_INFO_ITEMS];
    size_t info_count;
    number reward;
    bool is_terminated;
    bool has_failed; /* an exception is set */
} task_step;

typedef struct range {
    double low;
    double high;
} range;

/* These read the env's attributes, at each step since they can be set. One that C does not take
 * makes `simulate` refuse. */
number number_option(task_step *self, const char *name);
bool switch_option(task_step *self, const char *name);
range range_option(task_step *self, const char *name);
range clip_option(task_step *self, const char *name);
double item_option(task_step *self, const char *name, size_t index);

/* The elements from `from` on, of which there must be `least` for `simulate` to go ahead. They stay
 * in place as it runs. */
const double *elements_at(task_step *self, physics_array array, size_t from, size_t least);

/* A body's position, by its name, or by the index or name in an attribute. */
const double *body_named(task_step *self, const char *name);
const double *body_option(task_step *self, const char *name);

/* False if the task is to return at once. */
bool simulate(task_step *self);

/* As a Python slice does, it stops at the array's end. */
reals slice(const task_step *self, physics_array array, size_t from, size_t end);
reals all_of(const task_step *self, physics_array array);

/* These append to the observation, and return what they appended, until the next append. */
reals observe(task_step *self, reals part);
reals observe_clipped(task_step *self, reals part, range bounds);
void observe_through(task_step *self, const char *ufunc, reals part);

void inform(task_step *self, const char *key, number value);
void inform_of_array(task_step *self, const char *key, const char *name_in_data);

/* `value ** 2` of a float64, for which NumPy calls pow. That is not always `value * value`. */
double power_of_two(task_step *self, double value);

typedef void task(task_step *self);
typedef task *task_finder(const char *class_name);

/* Finds the env's simulator, and sets the call's refusal if C cannot step it. `find` may return
 * NULL. End it in any case. */
task_step task_step_begin(method_call *call, task_finder *find);
void task_step_end(task_step *self);

/* False with an exception, or with a refusal. */
bool task_step_run(task_step *self, reals action);

/* What the env's `step` returns. */
PyObject *task_step_result(const task_step *self, bool is_truncated);

#endif
