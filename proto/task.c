#include "proto/task.h"

#include "core/system.h"

static void *work(void *context)
{
    psd_task *task = context;
    psd_error_save(&task->error, task->run(task->context));
    return NULL;
}

void psd_task_start(psd_task *task, const char *name, int (*run)(void *), void *context)
{
    task->run = run;
    task->context = context;
    task->running = psd_thread_start(name, work, task, &task->thread) == 0;
    if (!task->running)
        work(task);
}

void psd_task_wait(psd_task *task)
{
    if (task->running)
        pthread_join(task->thread, NULL);
    task->running = false;
}

int psd_task_join(psd_task *task)
{
    psd_task_wait(task);
    return psd_error_raise(&task->error);
}
