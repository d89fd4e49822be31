/* native/MountainCar-v0 and native/MountainCarContinuous-v0: a car too weak to climb out of a
 * valley unless it rocks. */
#include <math.h>

#include "envs/builtin.h"
#include "envs/control.h"
#include "envs/options.h"

#define LEFT_WALL (-1.2)
#define RIGHT_WALL 0.6
#define TOP_SPEED 0.07
#define GRAVITY 0.0025

#define DISCRETE_POWER 0.001
#define DISCRETE_GOAL 0.5
#define CONTINUOUS_POWER 0.0015
#define CONTINUOUS_GOAL 0.45

enum { POSITION, VELOCITY, STATE_SIZE };

typedef enum precision { FLOAT64, FLOAT32 } precision;

/* A sum or product of two float32s, rounded like this, is what float32 arithmetic gives. */
static double rounded(precision to, double value)
{
    return to == FLOAT32 ? (float)value : value;
}

static double downhill_pull(precision in, double position)
{
    return GRAVITY * cos(rounded(in, 3 * position));
}

static void move(precision in, double *state, double acceleration)
{
    double top_speed = rounded(in, TOP_SPEED);
    double left_wall = rounded(in, LEFT_WALL);
    double velocity = rounded(in, state[VELOCITY] + rounded(in, acceleration));
    velocity = control_clip(velocity, -top_speed, top_speed);
    double position = rounded(in, state[POSITION] + velocity);
    state[POSITION] = control_clip(position, left_wall, rounded(in, RIGHT_WALL));
    state[VELOCITY] = state[POSITION] == left_wall && velocity < 0 ? 0 : velocity;
}

static bool has_arrived(precision in, const double *state, double goal, double goal_velocity)
{
    return state[POSITION] >= rounded(in, goal) && state[VELOCITY] >= rounded(in, goal_velocity);
}

static control_outcome step_discrete(control_env *env, double action, double goal_velocity)
{
    double *state = env->state;
    move(FLOAT64, state, (action - 1) * DISCRETE_POWER - downhill_pull(FLOAT64, state[POSITION]));
    return (control_outcome){-1, has_arrived(FLOAT64, state, DISCRETE_GOAL, goal_velocity)};
}

/* Gymnasium's state is float64 after a reset, and float32 after a step. Its force is the action's
 * float32, unless a float64 bound replaced it. */
static control_outcome step_continuous(control_env *env, double action, double goal_velocity)
{
    double *state = env->state;
    precision of_state = env->steps == 0 ? FLOAT64 : FLOAT32;
    precision of_force = fabs(action) > 1 ? FLOAT64 : FLOAT32;
    double force = control_clip(action, -1, 1);
    double thrust = rounded(of_force, force * rounded(of_force, CONTINUOUS_POWER));
    double pull = rounded(of_force, downhill_pull(of_state, state[POSITION]));
    move(of_state, state, rounded(of_force, thrust - pull));
    bool is_there = has_arrived(of_state, state, CONTINUOUS_GOAL, goal_velocity);
    state[POSITION] = rounded(FLOAT32, state[POSITION]);
    state[VELOCITY] = rounded(FLOAT32, state[VELOCITY]);
    return (control_outcome){(is_there ? 100 : 0) - action * action * 0.1, is_there};
}

static bool read_start(vecenv_host *host, control_range *ranges)
{
    return control_read_bounds(host, (control_range){-0.6, -0.4}, ranges);
}

#define VALLEY                                                                                     \
    .observation_size = STATE_SIZE, .low = {LEFT_WALL, -TOP_SPEED},                                \
    .high = {RIGHT_WALL, TOP_SPEED}, .drawn_size = 1, .read_start = read_start

static const control_task discrete = {
    .name = "MountainCar", .max_episode_steps = 200, .choices = 3, .step = step_discrete, VALLEY};

static const control_task continuous = {.name = "MountainCarContinuous",
                                        .max_episode_steps = 999,
                                        .largest_action = 1,
                                        .step = step_continuous,
                                        VALLEY};

static void *create(vecenv_host *host, const control_task *task)
{
    double goal_velocity = 0;
    if (!option_real(host, "goal_velocity", -CONTROL_LARGEST_OPTION, CONTROL_LARGEST_OPTION,
                     &goal_velocity)) {
        return NULL;
    }
    return control_create(host, task, goal_velocity, NULL);
}

static void *create_discrete(vecenv_host *host)
{
    return create(host, &discrete);
}

static void *create_continuous(vecenv_host *host)
{
    return create(host, &continuous);
}

const vecenv_plugin mountain_car_plugin = CONTROL_PLUGIN(create_discrete);
const vecenv_plugin mountain_car_continuous_plugin = CONTROL_PLUGIN(create_continuous);
