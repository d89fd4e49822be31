/* The tasks of the pendulums and the arms, and the choice among all tasks. */
#include "kernels.h"
#include "mujoco_tasks.h"

static reals some(const double *first, size_t count)
{
    return (reals){(double *)first, count, false};
}

static number distance_between(const double *one, const double *other)
{
    return norm_of((double[]){one[0] - other[0], one[1] - other[1], one[2] - other[2]}, 3);
}

static void inverted_pendulum(task_step *self)
{
    const double *angle = elements_at(self, QPOS, 1, 1);
    if (!simulate(self)) {
        return;
    }
    self->is_terminated = !are_finite(observe(self, all_of(self, QPOS))) | (fabs(*angle) > 0.2);
    self->is_terminated |= !are_finite(observe(self, all_of(self, QVEL)));
    self->reward = self->is_v4 ? plain_float(1) : plain_int(!self->is_terminated);
    if (!self->is_v4) {
        inform(self, "reward_survive", self->reward);
    }
}

static void inverted_double_pendulum(task_step *self)
{
    const double *tip = elements_at(self, SITE_XPOS, 0, 3);
    const double *turns = elements_at(self, QVEL, 1, 2);
    number survival = self->is_v4 ? plain_int(10) : number_option(self, "_healthy_reward");
    if (!simulate(self)) {
        return;
    }
    self->is_terminated = tip[2] <= 1;
    survival = multiply(survival, plain_int(self->is_v4 || !self->is_terminated));
    number distance = float64(0.01 * power_of_two(self, tip[0]) + power_of_two(self, tip[2] - 2));
    number speed =
        float64(1e-3 * power_of_two(self, turns[0]) + 5e-3 * power_of_two(self, turns[1]));
    self->reward = subtract(subtract(survival, distance), speed);
    observe(self, slice(self, QPOS, 0, 1));
    observe_through(self, "sin", from(self, QPOS, 1));
    observe_through(self, "cos", from(self, QPOS, 1));
    observe_clipped(self, all_of(self, QVEL), speed_limits);
    observe_clipped(self, slice(self, QFRC_CONSTRAINT, 0, self->is_v4 ? SIZE_MAX : 1),
                    speed_limits);
    if (!self->is_v4) {
        inform(self, "reward_survive", survival);
        inform(self, "distance_penalty", negate(distance));
        inform(self, "velocity_penalty", negate(speed));
    }
}

/* In v4, this task and the next measure their distances before the step. */
static void reacher(task_step *self)
{
    const bool is_v4 = self->is_v4;
    const double *finger = body_named(self, "fingertip");
    const double *target = body_named(self, "target");
    number distance = is_v4 ? distance_between(finger, target) : (number){0};
    number distance_weight = is_v4 ? (number){0} : number_option(self, "_reward_dist_weight");
    number control_weight = is_v4 ? (number){0} : number_option(self, "_reward_control_weight");
    if (!simulate(self)) {
        return;
    }
    number control = negate(sum_of_squares(self->action));
    control = is_v4 ? control : multiply(control, control_weight);
    distance = is_v4 ? negate(distance)
                     : multiply(negate(distance_between(finger, target)), distance_weight);
    self->reward = add(distance, control);
    observe_through(self, "cos", slice(self, QPOS, 0, 2));
    observe_through(self, "sin", slice(self, QPOS, 0, 2));
    observe(self, from(self, QPOS, 2));
    observe(self, slice(self, QVEL, 0, 2));
    double gap[] = {finger[0] - target[0], finger[1] - target[1], finger[2] - target[2]};
    observe(self, some(gap, is_v4 ? 3 : 2));
    inform(self, "reward_dist", distance);
    inform(self, "reward_ctrl", control);
}

static void pusher(task_step *self)
{
    enum { ARM_JOINTS = 7 };
    const bool is_v4 = self->is_v4;
    const double *arm = body_named(self, "tips_arm");
    const double *object = body_named(self, "object");
    const double *goal = body_named(self, "goal");
    number near_weight = is_v4 ? plain_float(0.5) : number_option(self, "_reward_near_weight");
    number distance_weight = is_v4 ? plain_int(1) : number_option(self, "_reward_dist_weight");
    number control_weight =
        is_v4 ? plain_float(0.1) : number_option(self, "_reward_control_weight");
    number near = distance_between(object, arm);
    number distance = distance_between(object, goal);
    if (!simulate(self)) {
        return;
    }
    near = multiply(negate(is_v4 ? near : distance_between(object, arm)), near_weight);
    distance = multiply(negate(is_v4 ? distance : distance_between(object, goal)), distance_weight);
    number effort = negate(sum_of_squares(self->action));
    number control = multiply(effort, control_weight);
    self->reward = add(add(distance, control), near);
    observe(self, slice(self, QPOS, 0, ARM_JOINTS));
    observe(self, slice(self, QVEL, 0, ARM_JOINTS));
    observe(self, some(arm, 3));
    observe(self, some(object, 3));
    observe(self, some(goal, 3));
    inform(self, "reward_dist", distance);
    inform(self, "reward_ctrl", is_v4 ? effort : control);
    if (!is_v4) {
        inform(self, "reward_near", near);
    }
}

task *task_named(const char *class_name)
{
    static const struct {
        const char *name;
        task *run;
    } tasks[] = {{"AntEnv", step_ant},
                 {"HalfCheetahEnv", step_half_cheetah},
                 {"HopperEnv", step_hopper},
                 {"HumanoidEnv", step_humanoid},
                 {"HumanoidStandupEnv", step_humanoid_standup},
                 {"InvertedDoublePendulumEnv", inverted_double_pendulum},
                 {"InvertedPendulumEnv", inverted_pendulum},
                 {"PusherEnv", pusher},
                 {"ReacherEnv", reacher},
                 {"SwimmerEnv", step_swimmer},
                 {"Walker2dEnv", step_walker}};
    for (size_t i = 0; class_name && i < sizeof tasks / sizeof tasks[0]; i++) {
        if (strcmp(tasks[i].name, class_name) == 0) {
            return tasks[i].run;
        }
    }
    return NULL;
}

PyObject *mujoco_step(method_call *call)
{
    task_step own = task_step_begin(call, task_named);
    reals action = {0};
    vecenv_value form;
    if (!read_reals(call->argument, &action, &form)) {
        refuse(call, "an action was not a contiguous array of float32 or float64");
    } else if (form.ndim != 1) {
        refuse(call, "");
    }
    PyObject *result = task_step_run(&own, action) ? task_step_result(&own, false) : NULL;
    task_step_end(&own);
    return result;
}
