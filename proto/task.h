/* task.h: one call that runs beside its owner, who goes on meanwhile. A zeroed task is idle. */
#ifndef PSD_PROTO_TASK_H
#define PSD_PROTO_TASK_H

#include <pthread.h>
#include <stdbool.h>

#include "core/error.h"

typedef struct psd_task {
    pthread_t thread;
    bool running;
    int (*run)(void *context);
    void *context;
    psd_error error;
} psd_task;

/* The task must be idle. If no thread can be had, the call runs at once. */
void psd_task_start(psd_task *task, const char *name, int (*run)(void *), void *context);

/* Returns once it is idle. */
void psd_task_wait(psd_task *task);

/* Waits likewise, and returns how its last call ended. */
int psd_task_join(psd_task *task);

#endif
