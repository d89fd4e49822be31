/* The tasks in which a body runs, swims or stands up. */
#include "mujoco_tasks.h"

/* The elements for each body; the first body is the world. */
enum { CINERT_ROW = 10, FORCE_ROW = 6, FREE_JOINT = 6 };

static bool is_inside(double value, range own)
{
    return own.low < value && value < own.high;
}

typedef struct motion {
    number forward_weight;
    number control_weight;
    size_t first_position; /* in the observation */
    double before[2];
    double velocity[2];
} motion;

static motion begin_motion(task_step *self, const double *place, size_t axes, bool has_weight)
{
    return (motion){
        .forward_weight = has_weight ? number_option(self, "_forward_reward_weight") : plain_int(1),
        .control_weight = number_option(self, "_ctrl_cost_weight"),
        .first_position = axes * switch_option(self, "_exclude_current_positions_from_observation"),
        .before = {place[0], place[axes - 1]}};
}

/* Returns the reward for it. */
static number end_motion(const task_step *self, motion *own, const double *place, size_t axes)
{
    for (size_t axis = 0; axis < axes; axis++) {
        own->velocity[axis] = (place[axis] - own->before[axis]) / self->dt;
    }
    return multiply(own->forward_weight, float64(own->velocity[0]));
}

static void inform_of_place(task_step *self, const double *place)
{
    inform(self, "x_position", float64(place[0]));
    inform(self, "y_position", float64(place[1]));
}

static void inform_of_travel(task_step *self, const double *place, const motion *own)
{
    inform(self, "distance_from_origin", norm_of(place, 2));
    inform(self, "x_velocity", float64(own->velocity[0]));
    inform(self, "y_velocity", float64(own->velocity[1]));
}

typedef struct health {
    number reward;
    bool ends_episode;
    range heights;
} health;

static health read_health(task_step *self)
{
    return (health){number_option(self, "_healthy_reward"),
                    switch_option(self, "_terminate_when_unhealthy"),
                    range_option(self, "_healthy_z_range")};
}

/* Returns the reward. `truth` is the integer type that the env's `is_healthy` multiplies as. */
static number judge_health(task_step *self, health own, bool is_healthy, number_type truth)
{
    self->is_terminated = !is_healthy && own.ends_episode;
    return multiply(self->is_v4 ? plain_float(is_healthy || own.ends_episode)
                                : (number){is_healthy, truth},
                    own.reward);
}

/* The tasks */

void step_half_cheetah(task_step *self)
{
    const double *qpos = elements_at(self, QPOS, 0, 1);
    motion own = begin_motion(self, qpos, 1, true);
    if (!simulate(self)) {
        return;
    }
    number forward = end_motion(self, &own, qpos, 1);
    number control = multiply(own.control_weight, sum_of_squares(self->action));
    self->reward = subtract(forward, control);
    observe(self, from(self, QPOS, own.first_position));
    observe(self, all_of(self, QVEL));
    inform(self, "x_position", float64(qpos[0]));
    inform(self, "x_velocity", float64(own.velocity[0]));
    inform(self, self->is_v4 ? "reward_run" : "reward_forward", forward);
    inform(self, "reward_ctrl", negate(control));
}

void step_swimmer(task_step *self)
{
    const double *qpos = elements_at(self, QPOS, 0, 2);
    motion own = begin_motion(self, qpos, 2, true);
    if (!simulate(self)) {
        return;
    }
    number forward = end_motion(self, &own, qpos, 2);
    number control = multiply(own.control_weight, sum_of_squares(self->action));
    self->reward = subtract(forward, control);
    observe(self, from(self, QPOS, own.first_position));
    observe(self, all_of(self, QVEL));
    if (self->is_v4) {
        inform(self, "reward_fwd", forward);
        inform(self, "reward_ctrl", negate(control));
    }
    inform_of_place(self, qpos);
    inform_of_travel(self, qpos, &own);
    inform(self, self->is_v4 ? "forward_reward" : "reward_forward", forward);
    inform(self, "reward_ctrl", negate(control));
}

static bool are_inside(reals values, range own)
{
    bool all = true;
    for (size_t i = 0; i < values.count; i++) {
        all &= is_inside(real_at(values, i), own);
    }
    return all;
}

static void upright_in_a_plane(task_step *self, bool is_hopper)
{
    const double *qpos = elements_at(self, QPOS, 0, 3);
    motion own = begin_motion(self, qpos, 1, true);
    health limits = read_health(self);
    range angles = range_option(self, "_healthy_angle_range");
    range states = is_hopper ? range_option(self, "_healthy_state_range") : (range){0};
    double first_height = item_option(self, "init_qpos", 1);
    if (!simulate(self)) {
        return;
    }
    bool is_healthy = is_inside(qpos[1], limits.heights) && is_inside(qpos[2], angles) &&
                      (!is_hopper || (are_inside(from(self, QPOS, 2), states) &&
                                      are_inside(all_of(self, QVEL), states)));
    number survival = judge_health(self, limits, is_healthy, is_hopper ? PLAIN_INT : INT64);
    number forward = end_motion(self, &own, qpos, 1);
    number control = multiply(own.control_weight, sum_of_squares(self->action));
    self->reward = subtract(add(forward, survival), control);
    observe(self, from(self, QPOS, own.first_position));
    observe_clipped(self, all_of(self, QVEL), speed_limits);
    inform(self, "x_position", float64(qpos[0]));
    if (self->is_v4) {
        inform(self, "x_velocity", float64(own.velocity[0]));
        return;
    }
    inform(self, "z_distance_from_origin", float64(qpos[1] - first_height));
    inform(self, "x_velocity", float64(own.velocity[0]));
    inform(self, "reward_forward", forward);
    inform(self, "reward_ctrl", negate(control));
    inform(self, "reward_survive", survival);
}

void step_hopper(task_step *self)
{
    upright_in_a_plane(self, true);
}

void step_walker(task_step *self)
{
    upright_in_a_plane(self, false);
}

void step_ant(task_step *self)
{
    const double *qpos = elements_at(self, QPOS, 0, 3);
    const double *torso = self->is_v4 ? body_named(self, "torso") : body_option(self, "_main_body");
    motion own = begin_motion(self, torso, 2, !self->is_v4);
    health limits = read_health(self);
    number contact_weight = number_option(self, "_contact_cost_weight");
    range forces = clip_option(self, "_contact_force_range");
    bool shows_forces = switch_option(self, self->is_v4 ? "_use_contact_forces"
                                                        : "_include_cfrc_ext_in_observation");
    if (!simulate(self)) {
        return;
    }
    bool is_healthy = are_finite(all_of(self, QPOS)) && are_finite(all_of(self, QVEL)) &&
                      limits.heights.low <= qpos[2] && qpos[2] <= limits.heights.high;
    number survival = judge_health(self, limits, is_healthy, INT64);
    number forward = end_motion(self, &own, torso, 2);
    number control = multiply(own.control_weight, sum_of_squares(self->action));
    number contact = multiply(
        contact_weight, sum_of_squares(observe_clipped(self, all_of(self, CFRC_EXT), forces)));
    /* That used the observation as scratch space. */
    self->observation.size = 0;
    bool has_contact = shows_forces || !self->is_v4;
    self->reward = subtract(add(forward, survival), has_contact ? add(control, contact) : control);
    observe(self, from(self, QPOS, own.first_position));
    observe(self, all_of(self, QVEL));
    if (shows_forces) {
        observe_clipped(self, from(self, CFRC_EXT, self->is_v4 ? 0 : FORCE_ROW), forces);
    }
    if (self->is_v4) {
        inform(self, "reward_forward", forward);
        inform(self, "reward_ctrl", negate(has_contact ? contact : control));
        inform(self, "reward_survive", survival);
        inform_of_place(self, torso);
        inform_of_travel(self, torso, &own);
        inform(self, "forward_reward", forward);
        return;
    }
    inform_of_place(self, qpos);
    inform_of_travel(self, qpos, &own);
    inform(self, "reward_forward", forward);
    inform(self, "reward_ctrl", negate(control));
    inform(self, "reward_contact", negate(contact));
    inform(self, "reward_survive", survival);
}

enum { HUMANOID_PARTS = 4 };

static const struct {
    const char *option;
    physics_array array;
    size_t left_out; /* by v5, since they are always zero */
} humanoid_parts[HUMANOID_PARTS] = {
    {"_include_cinert_in_observation", CINERT, CINERT_ROW},
    {"_include_cvel_in_observation", CVEL, FORCE_ROW},
    {"_include_qfrc_actuator_in_observation", QFRC_ACTUATOR, FREE_JOINT},
    {"_include_cfrc_ext_in_observation", CFRC_EXT, FORCE_ROW}};

static void choose_humanoid_parts(task_step *self, reals parts[HUMANOID_PARTS])
{
    for (size_t i = 0; i < HUMANOID_PARTS; i++) {
        bool is_shown = self->is_v4 || switch_option(self, humanoid_parts[i].option);
        size_t first = self->is_v4 ? 0 : humanoid_parts[i].left_out;
        parts[i] = is_shown ? from(self, humanoid_parts[i].array, first) : (reals){0};
    }
}

static void observe_humanoid(task_step *self, size_t first_position,
                             const reals parts[HUMANOID_PARTS])
{
    observe(self, from(self, QPOS, first_position));
    observe(self, all_of(self, QVEL));
    for (size_t i = 0; i < HUMANOID_PARTS; i++) {
        observe(self, parts[i]);
    }
}

static void inform_of_tendons(task_step *self)
{
    inform_of_array(self, "tendon_length", "ten_length");
    inform_of_array(self, "tendon_velocity", "ten_velocity");
}

static void find_mass_center(const task_step *self, double center[2])
{
    reals masses = all_of(self, BODY_MASS);
    for (size_t axis = 0; axis < 2; axis++) {
        double moment = 0;
        for (size_t body = 0; body < masses.count; body++) {
            moment += real_at(masses, body) * real_at(all_of(self, XIPOS), 3 * body + axis);
        }
        center[axis] = moment / sum_of(masses).value;
    }
}

void step_humanoid(task_step *self)
{
    const double *qpos = elements_at(self, QPOS, 0, 3);
    double center[2];
    find_mass_center(self, center);
    motion own = begin_motion(self, center, 2, true);
    health limits = read_health(self);
    number contact_weight = self->is_v4 ? (number){0} : number_option(self, "_contact_cost_weight");
    range costs = self->is_v4 ? (range){0} : clip_option(self, "_contact_cost_range");
    reals parts[HUMANOID_PARTS];
    choose_humanoid_parts(self, parts);
    if (!simulate(self)) {
        return;
    }
    find_mass_center(self, center);
    number survival = judge_health(self, limits, is_inside(qpos[2], limits.heights), INT64);
    number forward = end_motion(self, &own, center, 2);
    number control = multiply(own.control_weight, sum_of_squares(all_of(self, CTRL)));
    observe_humanoid(self, own.first_position, parts);
    if (self->is_v4) {
        self->reward = subtract(add(forward, survival), control);
        inform(self, "reward_linvel", forward);
        inform(self, "reward_quadctrl", negate(control));
        inform(self, "reward_alive", survival);
        inform_of_place(self, center);
        inform_of_travel(self, center, &own);
        inform(self, "forward_reward", forward);
        return;
    }
    number contact = multiply(contact_weight, sum_of_squares(all_of(self, CFRC_EXT)));
    contact.value = clipped(contact.value, costs.low, costs.high);
    self->reward = subtract(add(forward, survival), add(control, contact));
    inform_of_place(self, qpos);
    inform_of_tendons(self);
    inform_of_travel(self, qpos, &own);
    inform(self, "reward_survive", survival);
    inform(self, "reward_forward", forward);
    inform(self, "reward_ctrl", negate(control));
    inform(self, "reward_contact", negate(contact));
}

void step_humanoid_standup(task_step *self)
{
    const bool is_v4 = self->is_v4;
    const double *qpos = elements_at(self, QPOS, 0, 3);
    number control = is_v4 ? plain_float(0.1) : number_option(self, "_ctrl_cost_weight");
    number impact = is_v4 ? plain_float(0.5e-6) : number_option(self, "_impact_cost_weight");
    range costs = is_v4 ? (range){-INFINITY, 10} : clip_option(self, "_impact_cost_range");
    bool hides_place = is_v4 || switch_option(self, "_exclude_current_positions_from_observation");
    double first_height = item_option(self, "init_qpos", 2);
    reals parts[HUMANOID_PARTS];
    choose_humanoid_parts(self, parts);
    if (!simulate(self)) {
        return;
    }
    number rise = float64(qpos[2] / self->timestep);
    control = multiply(control, sum_of_squares(all_of(self, CTRL)));
    impact = multiply(impact, sum_of_squares(all_of(self, CFRC_EXT)));
    impact = is_v4 && impact.value > costs.high
                 ? plain_int((int)costs.high)
                 : float64(clipped(impact.value, costs.low, costs.high));
    self->reward = add(subtract(subtract(rise, control), impact), plain_int(1));
    observe_humanoid(self, hides_place ? 2 : 0, parts);
    if (!is_v4) {
        inform_of_place(self, qpos);
        inform(self, "z_distance_from_origin", float64(qpos[2] - first_height));
        inform_of_tendons(self);
    }
    inform(self, "reward_linup", rise);
    inform(self, "reward_quadctrl", negate(control));
    inform(self, "reward_impact", negate(impact));
}
