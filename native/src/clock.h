/* Time, in seconds on the monotonic clock. */
#ifndef P2PD_CLOCK_H
#define P2PD_CLOCK_H

#include <math.h>
#include <time.h>

#define NEVER ((double)INFINITY)
#define NANOSECONDS_PER_SECOND 1e9

static inline double clock_now(void)
{
    struct timespec now = {0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / NANOSECONDS_PER_SECOND;
}

static inline double earlier(double a, double b)
{
    return a < b ? a : b;
}

/* Anything past a century comes out as that, and anything below 0 as 0. */
static inline struct timespec timespec_of(double seconds)
{
    const double century = 3.2e9;
    double clamped = seconds > 0 ? earlier(seconds, century) : 0;
    time_t whole = (time_t)clamped;
    return (struct timespec){.tv_sec = whole, .tv_nsec = (long)((clamped - (double)whole) * NANOSECONDS_PER_SECOND)};
}

#endif
