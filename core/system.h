/* system.h: the clock, memory, cores and threads, as every part of psd uses them. */
#ifndef PSD_CORE_SYSTEM_H
#define PSD_CORE_SYSTEM_H

#include <pthread.h>
#include <stdint.h>

#define PSD_NS_PER_MS UINT64_C(1000000)

#ifdef __cplusplus
extern "C" {
#endif

/* Monotonic. */
uint64_t psd_now_ns(void);

/* The memory of this process's cgroup or of the machine, whichever is less. */
uint64_t psd_memory_limit(void);

/* Cores that this process may run on. */
uint32_t psd_core_count(void);

/* Starts a thread with every signal blocked. The name has at most 15 bytes. */
int psd_thread_start(const char *name, void *(*run)(void *), void *context, pthread_t *thread);

/* Sleeps for a tenth of a millisecond. */
void psd_nap(void);

/* One turn of a busy wait; they count from 0. */
void psd_relax(unsigned turn);

#ifdef __cplusplus
}
#endif

#endif
