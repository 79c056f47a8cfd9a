/* device.c: the device, for callers that have no other way to it. */
#include "cache/state.h"

const char *psd_cache_device(const psd_cache *cache)
{
    return cache->backend->name;
}

int psd_cache_device_alloc(psd_cache *cache, size_t bytes, void **memory)
{
    psd_backend *backend = cache->backend;
    PSD_TRY(PSD_CALL(backend, enter, backend->index_stream));
    int rc = PSD_CALL(backend, alloc, PSD_MEMORY_DEVICE, PSD_MAX(bytes, 1), memory);
    backend->ops->leave(backend);
    return rc;
}

void psd_cache_device_free(psd_cache *cache, void *memory)
{
    psd_backend *backend = cache->backend;
    if (memory && PSD_CALL(backend, enter, backend->index_stream) == 0) {
        PSD_CALL(backend, free, PSD_MEMORY_DEVICE, memory);
        backend->ops->leave(backend);
    }
}

static int copy(psd_cache *cache, void *to, const void *from, size_t bytes, psd_stream stream)
{
    /* A copy to ordinary memory would wait for the stream by itself, with no deadline. */
    PSD_TRY(psd_await_stream(cache, cache->call_event, stream));
    if (!bytes)
        return 0;
    if (!to || !from)
        return psd_fail(PSD_EINVAL, "one end of the copy is NULL");
    PSD_TRY(PSD_CALL(cache->backend, copy, to, from, bytes, stream));
    return psd_await_stream(cache, cache->call_event, stream);
}

int psd_cache_device_copy(psd_cache *cache, void *to, const void *from, size_t bytes,
                          psd_stream stream)
{
    PSD_TRY(psd_call_begin(cache, stream));
    return psd_call_end(cache, copy(cache, to, from, bytes, stream));
}

static int route(psd_backend *backend, const uint64_t *keys, size_t count, uint32_t ranks,
                 int32_t *owners, psd_stream stream)
{
    if (ranks < 1 || ranks > PSD_PARTITIONS)
        return psd_fail(PSD_EINVAL, "ranks is %u, and must be from 1 to %u", ranks, PSD_PARTITIONS);
    if (!count)
        return 0;
    PSD_TRY(psd_check_array(backend, "keys", keys, sizeof *keys));
    PSD_TRY(psd_check_array(backend, "owners", owners, sizeof *owners));
    return PSD_CALL(backend, route, keys, count, ranks, owners, stream);
}

int psd_cache_route(psd_cache *cache, const uint64_t *keys, size_t count, uint32_t ranks,
                    int32_t *owners, psd_stream stream)
{
    PSD_TRY(psd_call_begin(cache, stream));
    return psd_call_end(cache, route(cache->backend, keys, count, ranks, owners, stream));
}
