#include "core/system.h"

#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <uv.h>

#include "core/error.h"
#include "core/portable.h"

#define TURNS_PER_YIELD 64
#define TURNS_BEFORE_NAPS 100000 /* a few milliseconds */
#define NAP_NS 100000

uint64_t psd_now_ns(void)
{
    return uv_hrtime();
}

/* The least of `limit` and what a file says in a cgroup and in those above it. */
static uint64_t least_above(const char *root, char *group, const char *name, uint64_t limit)
{
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        char path[PATH_MAX + 64];
        char text[32];
        *end = 0;
        (void)snprintf(path, sizeof path, "%s%s/%s", root, group, name);
        FILE *file = fopen(path, "re");
        if (!file)
            continue;
        uint64_t bytes = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0;
        limit = bytes ? PSD_MIN(limit, bytes) : limit;
        (void)fclose(file);
    }
    return limit;
}

/* libuv 1.44 reads only the root of cgroup version 1, so it misses systemd's and Slurm's limits. */
uint64_t psd_memory_limit(void)
{
    uint64_t limit = uv_get_total_memory();
    char line[PATH_MAX];
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = 0;
        char *version_1 = strstr(line, ":memory:");
        if (!strncmp(line, "0::", strlen("0::")))
            limit = least_above("/sys/fs/cgroup", line + strlen("0::"), "memory.max", limit);
        else if (version_1)
            limit = least_above("/sys/fs/cgroup/memory", version_1 + strlen(":memory:"),
                                "memory.limit_in_bytes", limit);
    }
    if (groups)
        (void)fclose(groups);
    return limit;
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

void psd_nap(void)
{
    nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
}

void psd_relax(unsigned turn)
{
    /* Yielding keeps a spinner from starving the thread that it waits for, when cores are few. */
    if (turn > TURNS_BEFORE_NAPS)
        psd_nap();
    else if (turn % TURNS_PER_YIELD == TURNS_PER_YIELD - 1)
        sched_yield();
#ifdef __x86_64__
    else
        __builtin_ia32_pause();
#endif
}
