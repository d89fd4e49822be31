/* Gymnasium's MuJoCo tasks, v5 and v4. The order of operations and of an info's keys is part of the
 * result, and so is each number's type: see numbers.h. */
#ifndef ACCELERATION_MUJOCO_TASKS_H
#define ACCELERATION_MUJOCO_TASKS_H

#include <math.h>

#include "mujoco_step.h"

static const range speed_limits = {-10, 10};

static inline bool are_finite(reals own)
{
    bool all = true;
    for (size_t i = 0; i < own.count; i++) {
        all &= isfinite(real_at(own, i));
    }
    return all;
}

static inline reals from(const task_step *self, physics_array array, size_t first)
{
    return slice(self, array, first, SIZE_MAX);
}

static inline number norm_of(const double *vector, size_t count)
{
    return float64(sqrt(dot_product(vector, vector, count)));
}

/* mujoco_locomotion.c */
void step_half_cheetah(task_step *self);
void step_swimmer(task_step *self);
void step_hopper(task_step *self);
void step_walker(task_step *self);
void step_ant(task_step *self);
void step_humanoid(task_step *self);
void step_humanoid_standup(task_step *self);

#endif
