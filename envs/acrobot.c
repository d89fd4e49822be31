/* native/Acrobot-v1: two hanging links, driven only at the elbow, whose tip must swing up.
 *
 * Each link has unit mass, length and moment of inertia, and its centre halfway along; the numbers
 * in the equations come from those. The motion is chaotic, so sums and products are taken in
 * Gymnasium's order: another order would round differently. */
#include "envs/builtin.h"
#include "envs/control.h"
#include "envs/exact_math.h"

#define GRAVITY 9.8
#define TIME_STEP 0.2
#define LARGEST_SHOULDER_SPIN (4 * M_PI)
#define LARGEST_ELBOW_SPIN (9 * M_PI)
#define GOAL_HEIGHT 1.0
#define MAX_TURNS 1e5

/* Both angles are 0 when it hangs straight down. */
enum { SHOULDER, ELBOW, SHOULDER_SPIN, ELBOW_SPIN, STATE_SIZE };

static void find_rates(const double *state, double torque, double *rates)
{
    double sine = exact_sine(state[ELBOW]);
    double cosine = cos(state[ELBOW]);
    double inertia = 0.25 + (1.25 + cosine) + 1 + 1;
    double coupling = 0.25 + 0.5 * cosine + 1;

    double outer_weight = 0.5 * GRAVITY * cos(state[SHOULDER] + state[ELBOW] - M_PI / 2);
    double inner_weight = 1.5 * GRAVITY * cos(state[SHOULDER] - M_PI / 2);
    double outer_centrifugal = 0.5 * exact_square(state[ELBOW_SPIN]) * sine;
    double inner_centrifugal = 0.5 * exact_square(state[SHOULDER_SPIN]) * sine;
    double coriolis = state[ELBOW_SPIN] * state[SHOULDER_SPIN] * sine;
    double shoulder_load = -outer_centrifugal - coriolis + inner_weight + outer_weight;
    double elbow_drive =
        torque + coupling / inertia * shoulder_load - inner_centrifugal - outer_weight;

    rates[SHOULDER] = state[SHOULDER_SPIN];
    rates[ELBOW] = state[ELBOW_SPIN];
    rates[ELBOW_SPIN] = elbow_drive / (1.25 - exact_square(coupling) / inertia);
    rates[SHOULDER_SPIN] = -(coupling * rates[ELBOW_SPIN] + shoulder_load) / inertia;
}

/* One step of the classic Runge-Kutta method. */
static void integrate(double *state, double torque)
{
    static const double lookaheads[] = {TIME_STEP / 2, TIME_STEP / 2, TIME_STEP};
    double rates[4][STATE_SIZE];
    find_rates(state, torque, rates[0]);
    for (int stage = 0; stage < 3; stage++) {
        double probe[STATE_SIZE];
        for (int i = 0; i < STATE_SIZE; i++) {
            probe[i] = state[i] + lookaheads[stage] * rates[stage][i];
        }
        find_rates(probe, torque, rates[stage + 1]);
    }
    for (int i = 0; i < STATE_SIZE; i++) {
        state[i] += TIME_STEP / 6 * (rates[0][i] + 2 * rates[1][i] + 2 * rates[2][i] + rates[3][i]);
    }
}

/* Subtracts one turn at a time, to round as Gymnasium does, unless a huge angle would make that
 * hang. */
static double wrapped(double angle)
{
    if (fabs(angle) > MAX_TURNS * 2 * M_PI) {
        return remainder(angle, 2 * M_PI);
    }
    while (fabs(angle) > M_PI) {
        angle -= copysign(2 * M_PI, angle);
    }
    return angle;
}

static control_outcome step(control_env *env, double action, double setting)
{
    (void)setting;
    double *state = env->state;
    integrate(state, action - 1);
    state[SHOULDER] = wrapped(state[SHOULDER]);
    state[ELBOW] = wrapped(state[ELBOW]);
    state[SHOULDER_SPIN] =
        control_clip(state[SHOULDER_SPIN], -LARGEST_SHOULDER_SPIN, LARGEST_SHOULDER_SPIN);
    state[ELBOW_SPIN] = control_clip(state[ELBOW_SPIN], -LARGEST_ELBOW_SPIN, LARGEST_ELBOW_SPIN);
    bool is_up = -cos(state[SHOULDER]) - cos(state[SHOULDER] + state[ELBOW]) > GOAL_HEIGHT;
    return (control_outcome){is_up ? 0 : -1, is_up};
}

static bool read_start(vecenv_host *host, control_range *ranges)
{
    return control_read_bounds(host, (control_range){-0.1, 0.1}, ranges);
}

static void observe(const double *state, float *observation)
{
    observation[0] = (float)cos(state[SHOULDER]);
    observation[1] = (float)exact_sine(state[SHOULDER]);
    observation[2] = (float)cos(state[ELBOW]);
    observation[3] = (float)exact_sine(state[ELBOW]);
    observation[4] = (float)state[SHOULDER_SPIN];
    observation[5] = (float)state[ELBOW_SPIN];
}

static const control_task task = {
    .name = "Acrobot",
    .max_episode_steps = 500,
    .observation_size = 6,
    .low = {-1, -1, -1, -1, -LARGEST_SHOULDER_SPIN, -LARGEST_ELBOW_SPIN},
    .high = {1, 1, 1, 1, LARGEST_SHOULDER_SPIN, LARGEST_ELBOW_SPIN},
    .choices = 3,
    .drawn_size = STATE_SIZE,
    .starts_in_float32 = true,
    .read_start = read_start,
    .step = step,
    .observe = observe};

static void *create(vecenv_host *host)
{
    return control_create(host, &task, 0, NULL);
}

const vecenv_plugin acrobot_plugin = CONTROL_PLUGIN(create);
