#ifndef IPC_CLOCK_H
#define IPC_CLOCK_H

#include <time.h>

/* Seconds on the monotonic clock, which runs on while a process is stopped. */
static inline double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static inline struct timespec clock_timespec(double seconds)
{
    time_t whole = (time_t)seconds;
    return (struct timespec){.tv_sec = whole, .tv_nsec = (long)((seconds - (double)whole) * 1e9)};
}

static inline void clock_sleep(double seconds)
{
    struct timespec span = clock_timespec(seconds);
    nanosleep(&span, NULL);
}

static inline double sooner(double a, double b)
{
    return a < b ? a : b;
}

static inline double later(double a, double b)
{
    return a > b ? a : b;
}

/* The lesser of a recurring job's last two durations, since any one may have been preempted. */
static inline double usual_duration(double *last, double latest)
{
    double usual = sooner(*last, latest);
    *last = latest;
    return usual;
}

#endif
