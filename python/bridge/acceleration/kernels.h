#ifndef ACCELERATION_KERNELS_H
#define ACCELERATION_KERNELS_H

#include "mujoco_step.h"

/* mujoco_kernel.c */
PyObject *mujoco_step(method_call *call);
task *task_named(const char *class_name);

/* normalization.c. The last takes the result of the inner env's step, as does stack_frames. */
PyObject *normalize_observation(method_call *call);
PyObject *normalize_reward(method_call *call);

/* atari.c */
PyObject *atari_observation(method_call *call);

/* wrappers.c */
PyObject *clip_action(method_call *call);
PyObject *stack_frames(method_call *call);

#endif
