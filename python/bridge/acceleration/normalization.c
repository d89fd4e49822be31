/* NormalizeObservation and NormalizeReward. As Python does, these give the statistics new arrays at
 * each step, since a caller may hold the old ones. The first step changes the statistics' types, so
 * it is left to Python. */
#include <math.h>

#include "kernels.h"
#include "numbers.h"

static const char unusual[] = "its settings or its statistics have unusual types";

/* A wrapper's settings, and its RunningMeanStd. */
typedef struct statistics {
    PyObject *holder;
    PyObject *mean;
    PyObject *variance;
    number count;
    number epsilon;
    bool is_updating;
} statistics;

/* A NumPy scalar would widen a float32 array under one version of NumPy, and not under another. */
static bool read_plain(PyObject *object, const char *name, number *out)
{
    PyObject *value = attribute_of(object, name);
    bool is_plain = read_number(value, out) && out->type <= PLAIN_FLOAT && out->value >= 0;
    release(value);
    return is_plain;
}

/* The context is the class RunningMeanStd. Release `own` whatever it returns. */
static bool read_statistics(const method_call *call, const char *name, statistics *own)
{
    own->holder = attribute_of(call->self, name);
    own->mean = attribute_of(own->holder, "mean");
    own->variance = attribute_of(own->holder, "var");
    PyObject *attributes = attribute_of(own->holder, "__dict__");
    /* A fourth could hide a method. */
    bool is_usual = attributes && PyDict_Size(attributes) == 3 &&
                    (PyObject *)Py_TYPE(own->holder) == PyTuple_GetItem(call->context, 0);
    release(attributes);
    return is_usual && read_plain(own->holder, "count", &own->count) &&
           read_plain(call->self, "epsilon", &own->epsilon) &&
           read_switch(call->self, "_update_running_mean", &own->is_updating);
}

static void release_statistics(const statistics *own)
{
    release(own->holder);
    release(own->mean);
    release(own->variance);
}

typedef struct moments {
    double mean;
    double variance;
} moments;

/* Adds a batch of one sample, rounding each operation as `like` does. */
static inline moments with_sample(reals like, moments old, double count, double sample)
{
    double weight = rounded_for(like, count);
    double total = rounded_for(like, count + 1);
    double delta = rounded_for(like, sample - old.mean);
    double spread = rounded_for(like, rounded_for(like, delta * delta) * weight);
    double squares = rounded_for(like, old.variance * weight) + 0.0;
    squares = rounded_for(like, squares + rounded_for(like, spread / total));
    return (moments){rounded_for(like, old.mean + rounded_for(like, delta / total)),
                     rounded_for(like, squares / total)};
}

/* Takes over the two references. */
static bool store_statistics(const statistics *own, PyObject *mean, PyObject *variance)
{
    if (!mean || !variance) {
        release(mean);
        release(variance);
        return false;
    }
    bool is_stored = set_attribute(own->holder, "mean", mean);
    is_stored &= set_attribute(own->holder, "var", variance);
    return is_stored &&
           set_attribute(own->holder, "count", number_object(add(own->count, plain_int(1))));
}

static PyObject *array_like(const vecenv_value *form, vecenv_dtype dtype, reals *out)
{
    out->is_single = dtype == VECENV_FLOAT32;
    return array_new(-1, form->ndim, form->shape, dtype, &out->data);
}

static bool update_arrays(const statistics *own, const vecenv_value *form, reals samples,
                          reals *means, reals *variances)
{
    reals old_means = *means;
    reals old_variances = *variances;
    PyObject *mean = array_like(form, form->dtype, means);
    PyObject *variance = mean ? array_like(form, form->dtype, variances) : NULL;
    for (size_t i = 0; variance && i < samples.count; i++) {
        moments old = {real_at(old_means, i), real_at(old_variances, i)};
        moments now = with_sample(samples, old, own->count.value, real_at(samples, i));
        set_real(*means, i, now.mean);
        set_real(*variances, i, now.variance);
    }
    return store_statistics(own, mean, variance);
}

static PyObject *normalized_observation(method_call *call, const statistics *own)
{
    reals samples;
    reals means;
    reals variances;
    vecenv_value form;
    vecenv_value other;
    if (!read_reals(call->argument, &samples, &form) || form.ndim == 0) {
        return refuse(call, "an observation was not a contiguous array of float32 or float64");
    }
    if (!read_reals(own->mean, &means, &other) || !have_same_form(&form, &other) ||
        !read_reals(own->variance, &variances, &other) || !have_same_form(&form, &other)) {
        return refuse(call, own->count.value < 1 && own->is_updating ? "" : unusual);
    }
    if (!are_moderate(samples)) {
        return refuse(call, "");
    }
    reals out;
    PyObject *result = array_like(&form, VECENV_FLOAT32, &out);
    if (!result || (own->is_updating && !update_arrays(own, &form, samples, &means, &variances))) {
        release(result);
        return NULL;
    }
    double epsilon = rounded_for(samples, own->epsilon.value);
    for (size_t i = 0; i < samples.count; i++) {
        double offset = rounded_for(samples, real_at(samples, i) - real_at(means, i));
        double scale = sqrt(rounded_for(samples, real_at(variances, i) + epsilon));
        set_real(out, i, offset / rounded_for(samples, scale));
    }
    return result;
}

PyObject *normalize_observation(method_call *call)
{
    statistics own;
    PyObject *result = read_statistics(call, "obs_rms", &own) ? normalized_observation(call, &own)
                                                              : refuse(call, unusual);
    release_statistics(&own);
    return result;
}

static bool read_float64(PyObject *object, double *out)
{
    number own = {0};
    bool is_read = read_number(object, &own) && own.type == FLOAT64;
    *out = own.value;
    return is_read;
}

static bool read_return(const method_call *call, vecenv_value *form, double *discounted)
{
    PyObject *array = attribute_of(call->self, "discounted_reward");
    reals own;
    number gamma;
    bool is_read = read_reals(array, &own, form) && !own.is_single && form->ndim == 1 &&
                   own.count == 1 && read_plain(call->self, "gamma", &gamma);
    *discounted = is_read ? real_at(own, 0) * gamma.value : 0;
    release(array);
    return is_read;
}

static PyObject *normalized_reward(method_call *call, const statistics *own)
{
    PyObject *flag = PyTuple_GetItem(call->argument, 2);
    number reward;
    if (!read_number(PyTuple_GetItem(call->argument, 1), &reward) ||
        !(PyBool_Check(flag) || (PyObject *)Py_TYPE(flag) == package.scalar_types[VECENV_BOOL])) {
        return refuse(call, "a reward or a flag had an unusual type");
    }
    moments now;
    vecenv_value form;
    double discounted;
    if (!read_float64(own->mean, &now.mean) || !read_float64(own->variance, &now.variance) ||
        !read_return(call, &form, &discounted)) {
        return refuse(call, own->count.value < 1 && own->is_updating ? "" : unusual);
    }
    discounted = discounted * (1 - PyObject_IsTrue(flag)) + reward.value;
    reals sample = {&discounted, 1, false};
    if (!are_moderate(sample)) {
        return refuse(call, "");
    }
    form.data = &discounted;
    if (!set_attribute(call->self, "discounted_reward", decode_array(&form))) {
        return NULL;
    }
    if (own->is_updating) {
        now = with_sample(sample, now, own->count.value, discounted);
        if (!store_statistics(own, number_object(float64(now.mean)),
                              number_object(float64(now.variance)))) {
            return NULL;
        }
    }
    return with_item(
        call->argument, 1,
        number_object(float64(reward.value / sqrt(now.variance + own->epsilon.value))));
}

PyObject *normalize_reward(method_call *call)
{
    statistics own;
    PyObject *result = read_statistics(call, "return_rms", &own) ? normalized_reward(call, &own)
                                                                 : refuse(call, unusual);
    release_statistics(&own);
    return result;
}
