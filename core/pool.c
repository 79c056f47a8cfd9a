#include "core/pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "core/error.h"
#include "core/portable.h"
#include "core/signal.h"
#include "core/system.h"

#define MAX_LOOPS 4 /* at once; a further one runs on its caller alone */

struct __attribute__((aligned(PSD_CACHE_LINE))) psd_loop {
    atomic_bool taken;   /* a caller owns this entry */
    atomic_bool open;    /* workers may join */
    atomic_uint helpers; /* workers that have joined, or are about to look */
    atomic_size_t next;
    size_t count, grain;
    psd_loop_body *body;
    void *context;
};

struct psd_pool {
    psd_loop loops[MAX_LOOPS];
    psd_signal news;
    atomic_bool closing;
    uint32_t worker_count;
    pthread_t workers[];
};

static void take_part(psd_loop *loop)
{
    size_t begin;
    while ((begin = atomic_fetch_add(&loop->next, loop->grain)) < loop->count)
        loop->body(loop->context, begin, PSD_MIN(begin + loop->grain, loop->count));
}

static void *work(void *context)
{
    psd_pool *pool = context;
    for (;;) {
        unsigned seen = pool->news.count;
        if (pool->closing)
            return NULL;
        for (psd_loop *loop = pool->loops; loop < pool->loops + MAX_LOOPS; loop++) {
            if (!loop->open)
                continue;
            loop->helpers++;
            if (loop->open)
                take_part(loop);
            loop->helpers--;
        }
        psd_signal_await(&pool->news, seen);
    }
}

int psd_pool_open(uint32_t threads, psd_pool **out)
{
    size_t bytes = psd_round_up(sizeof(psd_pool) + threads * sizeof(pthread_t), _Alignof(psd_pool));
    psd_pool *pool = aligned_alloc(_Alignof(psd_pool), bytes);
    if (!pool)
        return psd_fail(PSD_ENOMEM, "no memory for a thread pool");
    memset(pool, 0, bytes);
    psd_signal_init(&pool->news);
    for (; pool->worker_count + 1 < threads; pool->worker_count++) {
        int rc = psd_thread_start("psd-worker", work, pool, &pool->workers[pool->worker_count]);
        if (rc < 0) {
            psd_pool_close(pool);
            return rc;
        }
    }
    *out = pool;
    return 0;
}

void psd_pool_close(psd_pool *pool)
{
    if (!pool)
        return;
    pool->closing = true;
    psd_signal_raise(&pool->news);
    for (uint32_t i = 0; i < pool->worker_count; i++)
        pthread_join(pool->workers[i], NULL);
    psd_signal_fini(&pool->news);
    free(pool);
}

uint32_t psd_pool_threads(const psd_pool *pool)
{
    return pool->worker_count + 1;
}

static psd_loop *claim(psd_pool *pool)
{
    for (psd_loop *loop = pool->loops; loop < pool->loops + MAX_LOOPS; loop++)
        if (!atomic_exchange(&loop->taken, true))
            return loop;
    return NULL;
}

psd_loop *psd_pool_begin(psd_pool *pool, size_t count, size_t grain, psd_loop_body *body,
                         void *context)
{
    psd_loop *loop = count > grain && pool->worker_count ? claim(pool) : NULL;
    if (!loop) {
        for (size_t begin = 0; begin < count; begin += grain)
            body(context, begin, PSD_MIN(begin + grain, count));
        return NULL;
    }
    loop->next = 0;
    loop->count = count;
    loop->grain = grain;
    loop->body = body;
    loop->context = context;
    loop->open = true;
    psd_signal_raise(&pool->news);
    return loop;
}

void psd_pool_end(psd_loop *loop)
{
    if (!loop)
        return;
    take_part(loop);
    loop->open = false;
    for (unsigned turn = 0; loop->helpers; turn++)
        psd_relax(turn);
    loop->taken = false;
}

void psd_pool_run(psd_pool *pool, size_t count, size_t grain, psd_loop_body *body, void *context)
{
    psd_pool_end(psd_pool_begin(pool, count, grain, body, context));
}
