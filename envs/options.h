/* Typed options for the built-in envs. A bad value fails the request and says what was wanted. */
#ifndef ENVS_OPTIONS_H
#define ENVS_OPTIONS_H

#include <vecenv/plugin.h>

/* False unless the value is a number, of any type. */
bool value_as_number(const vecenv_value *value, double *number);

/* These leave the output as it is if the option was not given, and are false for a bad value. */
bool option_real(vecenv_host *host, const char *name, double low, double high, double *number);
bool option_integer(vecenv_host *host, const char *name, int64_t low, int64_t high,
                    int64_t *number);
bool option_flag(vecenv_host *host, const char *name, bool *flag);

/* `choices` ends with NULL. */
bool option_choice(vecenv_host *host, const char *name, const char *const *choices, int *index);

#endif
