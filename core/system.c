#include "core/system.h"

#include <sched.h>
#include <signal.h>
#include <time.h>
#include <uv.h>

#include "core/error.h"
#include "core/portable.h"

#define TURNS_PER_YIELD 64

uint64_t psd_now_ns(void)
{
    return uv_hrtime();
}

uint64_t psd_memory_limit(void)
{
    uint64_t machine = uv_get_total_memory();
    uint64_t cgroup = uv_get_constrained_memory();
    return cgroup ? PSD_MIN(cgroup, machine) : machine;
}

uint32_t psd_core_count(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? CPU_SETSIZE : (uint32_t)CPU_COUNT(&cores);
}

int psd_thread_start(const char *name, void *(*run)(void *), void *context, pthread_t *thread)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return psd_fail(PSD_ENOMEM, "cannot start thread %s: %s", name, strerror(error));
    pthread_setname_np(*thread, name);
    return 0;
}

void psd_relax(unsigned turn)
{
    /* Yielding keeps a spinner from starving the thread that it waits for, when cores are few. */
    if (turn % TURNS_PER_YIELD == TURNS_PER_YIELD - 1)
        sched_yield();
#ifdef __x86_64__
    else
        __builtin_ia32_pause();
#endif
}
