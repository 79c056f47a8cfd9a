#include "proto/clock.h"

#include "core/system.h"

static uint64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * PSD_NS_PER_S + (uint64_t)now.tv_nsec;
}

uint64_t psd_wall_clock_ns(void)
{
    return read_clock(CLOCK_REALTIME);
}

struct timespec psd_deadline(clockid_t clock, uint32_t after_ms)
{
    uint64_t ns = read_clock(clock) + after_ms * PSD_NS_PER_MS;
    return (struct timespec){(time_t)(ns / PSD_NS_PER_S), (long)(ns % PSD_NS_PER_S)};
}

void psd_wait_locked(pthread_cond_t *condition, pthread_mutex_t *lock, uint32_t ms)
{
    struct timespec deadline = psd_deadline(CLOCK_MONOTONIC, ms);
    pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &deadline);
}
