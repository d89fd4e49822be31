/* The envs that are linked into vecenv-worker. */
#ifndef ENVS_BUILTIN_H
#define ENVS_BUILTIN_H

#include <vecenv/plugin.h>

typedef struct builtin_env {
    const char *name;
    const vecenv_plugin *plugin;
    bool is_known; /* the tests prove it deterministic, and its snapshots complete */
} builtin_env;

/* Ends with an entry that has no name. */
extern const builtin_env builtin_envs[];

extern const vecenv_plugin acrobot_plugin;
extern const vecenv_plugin cartpole_plugin;
extern const vecenv_plugin mountain_car_plugin;
extern const vecenv_plugin mountain_car_continuous_plugin;
extern const vecenv_plugin pendulum_plugin;
extern const vecenv_plugin synthetic_plugin;

#endif
