/* turns.c: taking turns, and waiting for the device. state.h says what guards what. */
#include "cache/state.h"
#include "core/system.h"

#define SPIN_NS (4 * PSD_NS_PER_MS)

void psd_lock(psd_cache *cache)
{
    psd_lock_briefly(&cache->lock);
}

void psd_unlock(psd_cache *cache)
{
    pthread_mutex_unlock(&cache->lock);
}

void psd_unlock_and_tell(psd_cache *cache)
{
    psd_unlock(cache);
    psd_signal_raise(&cache->news);
}

/* Whoever is waited for is bound by the deadlines of its own waits. */
void psd_await_news_locked(psd_cache *cache)
{
    unsigned seen = cache->news.count;
    psd_unlock(cache);
    psd_signal_await(&cache->news, seen);
    psd_lock(cache);
}

int psd_break(psd_cache *cache, int rc)
{
    if (rc < 0) {
        psd_lock(cache);
        if (!cache->broken.code)
            psd_error_save(&cache->broken, rc);
        psd_unlock(cache);
    }
    return rc;
}

static int check_whole(psd_cache *cache)
{
    psd_lock(cache);
    int rc = psd_error_raise(&cache->broken);
    psd_unlock(cache);
    return rc;
}

int psd_call_begin(psd_cache *cache, psd_stream stream)
{
    PSD_TRY(PSD_CALL(cache->backend, enter, stream));
    pthread_mutex_lock(&cache->calls);
    int rc = check_whole(cache);
    return rc < 0 ? psd_call_end(cache, rc) : 0;
}

int psd_call_end(psd_cache *cache, int rc)
{
    pthread_mutex_unlock(&cache->calls);
    cache->backend->ops->leave(cache->backend);
    return rc;
}

void psd_baton_take(psd_cache *cache)
{
    psd_lock(cache);
    cache->baton_wanted = true;
    while (cache->busy)
        psd_await_news_locked(cache);
    cache->baton_wanted = false;
    cache->busy = true;
    psd_unlock(cache);
    psd_host_settle(cache);
}

void psd_baton_give(psd_cache *cache)
{
    psd_lock(cache);
    cache->busy = false;
    cache->progress++;
    psd_unlock_and_tell(cache);
}

int psd_baton_call_begin(psd_cache *cache)
{
    PSD_TRY(psd_call_begin(cache, cache->backend->index_stream));
    psd_baton_take(cache);
    int rc = check_whole(cache);
    return rc < 0 ? psd_baton_call_end(cache, rc) : 0;
}

int psd_baton_call_end(psd_cache *cache, int rc)
{
    psd_baton_give(cache);
    return psd_call_end(cache, rc);
}

int psd_await(psd_cache *cache, psd_event *event, void (*meanwhile)(psd_cache *))
{
    psd_backend *backend = cache->backend;
    uint64_t start = psd_now_ns();
    for (unsigned turn = 0;; turn++) {
        int done = PSD_CALL(backend, done, event);
        if (done)
            return PSD_MIN(done, 0);
        uint64_t waited = psd_now_ns() - start;
        if (waited > backend->timeout_ms * PSD_NS_PER_MS)
            return psd_fail(PSD_ETIMEDOUT, "%s did not finish its queued work within %u ms",
                            backend->name, backend->timeout_ms);
        if (meanwhile)
            meanwhile(cache);
        if (waited > SPIN_NS)
            psd_nap();
        else
            psd_relax(turn);
    }
}

int psd_await_stream(psd_cache *cache, psd_event *event, psd_stream stream)
{
    PSD_TRY(PSD_CALL(cache->backend, record, event, stream));
    return psd_await(cache, event, NULL);
}

int psd_await_index(psd_cache *cache)
{
    return psd_await_stream(cache, cache->sync_event, cache->backend->index_stream);
}

int psd_await_swaps(psd_cache *cache)
{
    return psd_await_stream(cache, cache->sync_event, cache->backend->swap_stream);
}
