/* clock.h: the calendar's time, and timed waits. */
#ifndef PSD_PROTO_CLOCK_H
#define PSD_PROTO_CLOCK_H

#include <pthread.h>
#include <stdint.h>
#include <time.h>

#define PSD_NS_PER_S UINT64_C(1000000000)

/* Since 1970. */
uint64_t psd_wall_clock_ns(void);
struct timespec psd_deadline(clockid_t clock, uint32_t after_ms);

/* Waits for the condition, for at most `ms`. */
void psd_wait_locked(pthread_cond_t *condition, pthread_mutex_t *lock, uint32_t ms);

#endif
