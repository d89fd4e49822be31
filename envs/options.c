#include "envs/options.h"

#include <stdio.h>
#include <string.h>

static bool scalar_as_number(const vecenv_value *value, double *number)
{
    union {
        double f64;
        float f32;
        int64_t i64;
        int32_t i32;
        uint8_t flag;
    } scalar = {0};
    memcpy(&scalar, value->data, value->size < sizeof scalar ? value->size : sizeof scalar);
    switch (value->dtype) {
    case VECENV_FLOAT64:
        *number = scalar.f64;
        return true;
    case VECENV_FLOAT32:
        *number = scalar.f32;
        return true;
    case VECENV_INT64:
        *number = (double)scalar.i64;
        return true;
    case VECENV_INT32:
        *number = scalar.i32;
        return true;
    case VECENV_BOOL:
        *number = scalar.flag;
        return true;
    default:
        return false;
    }
}

bool value_as_number(const vecenv_value *value, double *number)
{
    if (value->type == VECENV_REAL) {
        *number = value->real;
        return true;
    }
    if (value->type == VECENV_INTEGER || value->type == VECENV_BOOLEAN) {
        *number = (double)value->integer;
        return true;
    }
    return value->type == VECENV_SCALAR && scalar_as_number(value, number);
}

static bool read_number(vecenv_host *host, const char *name, double low, double high, bool whole,
                        double *number)
{
    vecenv_value value;
    double given;
    if (!host->option(host, name, &value) || value.type == VECENV_NONE) {
        return true;
    }
    if (value_as_number(&value, &given) && given >= low && given <= high &&
        (!whole || given == (double)(int64_t)given)) {
        *number = given;
        return true;
    }
    char message[160];
    snprintf(message, sizeof message, "%s must be %s from %.15g to %.15g", name,
             whole ? "an integer" : "a number", low, high);
    host->fail(host, 0, message);
    return false;
}

bool option_real(vecenv_host *host, const char *name, double low, double high, double *number)
{
    return read_number(host, name, low, high, false, number);
}

bool option_integer(vecenv_host *host, const char *name, int64_t low, int64_t high, int64_t *number)
{
    double real = (double)*number;
    bool is_good = read_number(host, name, (double)low, (double)high, true, &real);
    *number = (int64_t)real;
    return is_good;
}

bool option_flag(vecenv_host *host, const char *name, bool *flag)
{
    vecenv_value value;
    double given;
    if (!host->option(host, name, &value) || value.type == VECENV_NONE) {
        return true;
    }
    if (value_as_number(&value, &given) && (given == 0 || given == 1)) {
        *flag = given == 1;
        return true;
    }
    char message[160];
    snprintf(message, sizeof message, "%s must be True or False", name);
    host->fail(host, 0, message);
    return false;
}

bool option_choice(vecenv_host *host, const char *name, const char *const *choices, int *index)
{
    vecenv_value value;
    if (!host->option(host, name, &value) || value.type == VECENV_NONE) {
        return true;
    }
    char message[256];
    snprintf(message, sizeof message, "%s must be one of:", name);
    for (int i = 0; choices[i]; i++) {
        if (value.type == VECENV_STRING && value.size == strlen(choices[i]) &&
            memcmp(value.data, choices[i], value.size) == 0) {
            *index = i;
            return true;
        }
        size_t used = strlen(message);
        snprintf(message + used, sizeof message - used, " %s", choices[i]);
    }
    host->fail(host, 0, message);
    return false;
}
