/* pool.h: parallel loops. Several threads may run loops on one pool at once. */
#ifndef PSD_CORE_POOL_H
#define PSD_CORE_POOL_H

#include <stddef.h>
#include <stdint.h>

typedef struct psd_pool psd_pool;
typedef struct psd_loop psd_loop;
typedef void psd_loop_body(void *context, size_t begin, size_t end);

/* `threads` counts the thread that runs a loop, so 1 starts none. */
int psd_pool_open(uint32_t threads, psd_pool **pool);
void psd_pool_close(psd_pool *pool);
uint32_t psd_pool_threads(const psd_pool *pool);

/* Calls `body` on each [k * grain, (k + 1) * grain) cut to `count`, and returns when all are done.
 * The caller takes part and may run them all, so one must not wait for another. */
void psd_pool_run(psd_pool *pool, size_t count, size_t grain, psd_loop_body *body, void *context);

/* The same in two halves, between which the workers go on alone. Any thread may end the loop.
 * One that is done at once is NULL, which may be ended too. */
psd_loop *psd_pool_begin(psd_pool *pool, size_t count, size_t grain, psd_loop_body *body,
                         void *context);
void psd_pool_end(psd_loop *loop);

#endif
