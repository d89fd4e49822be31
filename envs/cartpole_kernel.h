/* CartPole's step for LANES envs at a time. Include one of the lanes_*.h headers before this. */
#ifndef ENVS_CARTPOLE_KERNEL_H
#define ENVS_CARTPOLE_KERNEL_H

#include "envs/cartpole_motion.h"

/* One vector's step is a chain of operations too long for a processor to overlap with the next.
 * So each stage runs over a strip of groups before the next stage begins. */
enum { STRIP_GROUPS = 8, GROUP_VECTORS = CONTROL_GROUP_SIZE / LANES };

/* A copy of what every vector needs, which the compiler knows that no store can change. */
typedef struct columns {
    const uint8_t *active;
    const int64_t *actions;
    float *observations;
    double *rewards;
    uint8_t *terminated;
    uint8_t *truncated;
    cartpole_rewards earned;
    int64_t max_episode_steps;
} columns;

/* Whether some env has a bad action or needs libm. An inactive one counts too. */
INLINE bool is_unusual(const control_group *group, const int64_t *actions)
{
    mask is_tilted = {0};
    integers all_actions = {0};
    for (size_t lane = 0; lane < CONTROL_GROUP_SIZE; lane += LANES) {
        is_tilted |= is_beyond(load_reals(&group->state[ANGLE][lane]), SMALL_ANGLE);
        all_actions |= load_integers(actions + lane);
    }
    return any(is_tilted) || any_bit(all_actions & ~1);
}

INLINE void finish_step(const columns *all, size_t row, control_group *group, size_t lane,
                        accelerations of)
{
    mask active = load_flags(all->active + row);
    reals state[STATE_SIZE];
    for (int i = 0; i < STATE_SIZE; i++) {
        state[i] = load_reals(&group->state[i][lane]);
    }
    integrate(state, of);
    for (int i = 0; i < STATE_SIZE; i++) {
        store_reals(&group->state[i][lane], active, state[i]);
    }
    store_rows_of_four(all->observations + row * STATE_SIZE, active, state);

    mask is_down = is_beyond(state[X], LARGEST_X) | is_beyond(state[ANGLE], LARGEST_ANGLE);
    mask has_fallen = is_one(load_integers(&group->has_terminated[lane]));
    reals if_down = choose(has_fallen, spread(all->earned.fallen), spread(all->earned.falling));
    store_reals(all->rewards + row, active, choose(is_down, if_down, spread(all->earned.standing)));
    store_integers(&group->has_terminated[lane], as_integers(has_fallen | (active & is_down)));
    store_flags(all->terminated + row, active, is_down);

    integers steps = load_integers(&group->steps[lane]) + as_integers(active);
    store_integers(&group->steps[lane], steps);
    store_flags(all->truncated + row, active, is_above(steps, all->max_episode_steps - 1));
}

/* Returns a bit for each group that it left to be stepped one env at a time. */
INLINE unsigned step_strip(const columns *all, size_t first_row, control_group *groups,
                           size_t count)
{
    reals sines[STRIP_GROUPS][GROUP_VECTORS];
    reals cosines[STRIP_GROUPS][GROUP_VECTORS];
    accelerations of[STRIP_GROUPS][GROUP_VECTORS];
    for (size_t at = 0; at < count; at++) {
        for (size_t vector = 0; vector < GROUP_VECTORS; vector++) {
            reals angle = load_reals(&groups[at].state[ANGLE][vector * LANES]);
            sines[at][vector] = small_sine(angle);
            cosines[at][vector] = small_cosine(angle);
        }
    }
    for (size_t at = 0, row = first_row; at < count; at++) {
        for (size_t vector = 0; vector < GROUP_VECTORS; vector++, row += LANES) {
            mask is_right = is_one(load_integers(all->actions + row));
            of[at][vector] = accelerate(choose(is_right, spread(FORCE), spread(-FORCE)),
                                        sines[at][vector], cosines[at][vector],
                                        load_reals(&groups[at].state[SPIN][vector * LANES]));
        }
    }
    unsigned left = 0;
    for (size_t at = 0, row = first_row; at < count; at++, row += CONTROL_GROUP_SIZE) {
        if (is_unusual(&groups[at], all->actions + row)) {
            left |= 1U << at;
            continue;
        }
        for (size_t vector = 0; vector < GROUP_VECTORS; vector++) {
            finish_step(all, row + vector * LANES, &groups[at], vector * LANES, of[at][vector]);
        }
    }
    return left;
}

INLINE void step_block(control_block *block, const vecenv_io *io)
{
    const columns all = {.active = io->active,
                         .actions = io->actions[0],
                         .observations = io->observations[0],
                         .rewards = io->rewards,
                         .terminated = io->terminated,
                         .truncated = io->truncated,
                         .earned = cartpole_rewards_for(block->setting),
                         .max_episode_steps = block->max_episode_steps};
    size_t groups = block->host->num_envs / CONTROL_GROUP_SIZE;
    for (size_t first = 0; first < groups; first += STRIP_GROUPS) {
        size_t count = groups - first < STRIP_GROUPS ? groups - first : STRIP_GROUPS;
        unsigned left = step_strip(&all, first * CONTROL_GROUP_SIZE, &block->groups[first], count);
        for (; left; left &= left - 1) {
            size_t row = (first + (size_t)__builtin_ctz(left)) * CONTROL_GROUP_SIZE;
            control_step_rows(block, io, row, row + CONTROL_GROUP_SIZE);
        }
    }
    control_step_rows(block, io, groups * CONTROL_GROUP_SIZE, block->host->num_envs);
}

#endif
