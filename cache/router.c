/* router.c: a plan whose rows are in the caller's matrix, since other ranks own them.
 *
 * It touches no cache, so it needs neither the baton nor the look-ahead. All its work is on the
 * caller's stream, where a collective can follow it without a wait. */
#include <stdlib.h>

#include "cache/state.h"

#define HEADROOM 8 /* an eighth, for the next batches */

struct psd_router {
    LIST_ENTRY(psd_router) in_cache;
    psd_cache *cache;
    psd_client *client;
    psd_table_spec spec;
    psd_outline batch;
    bool holds_batch;
    psd_workspace workspace;
    psd_plan_report *report; /* pinned */
    psd_event *planned, *used;
};

psd_client *psd_cache_router_client(const psd_router *router)
{
    return router->client;
}

/* Memory that a stuck device may yet write is left alone. */
static void destroy(psd_router *router)
{
    psd_cache *cache = router->cache;
    psd_backend *backend = cache->backend;
    LIST_REMOVE(router, in_cache);
    if (router->used && psd_break(cache, psd_await(cache, router->used, NULL)) != PSD_ETIMEDOUT) {
        psd_workspace_fini(cache, &router->workspace);
        if (router->report)
            PSD_CALL(backend, free, PSD_MEMORY_PINNED, router->report);
        if (router->planned)
            PSD_CALL(backend, event_close, router->planned);
        PSD_CALL(backend, event_close, router->used);
    }
    free(router->batch.head);
    free(router);
}

void psd_routers_close(psd_cache *cache)
{
    while (!LIST_EMPTY(&cache->routers))
        destroy(LIST_FIRST(&cache->routers));
}

static int start(psd_router *router)
{
    psd_backend *backend = router->cache->backend;
    PSD_TRY(PSD_CALL(backend, event_open, false, &router->used));
    PSD_TRY(PSD_CALL(backend, event_open, false, &router->planned));
    return PSD_CALL(backend, alloc, PSD_MEMORY_PINNED, sizeof *router->report,
                    (void **)&router->report);
}

static int create(psd_cache_table *table, psd_client *client, psd_router **out)
{
    psd_router *router = malloc(sizeof *router);
    if (!router)
        return psd_fail(PSD_ENOMEM, "no memory for a router");
    *router = (psd_router){.cache = table->cache, .client = client, .spec = table->spec};
    LIST_INSERT_HEAD(&table->cache->routers, router, in_cache);
    int rc = start(router);
    if (rc < 0)
        destroy(router);
    else
        *out = router;
    return rc;
}

int psd_cache_router_open(psd_cache_table *table, psd_client *client, psd_router **router)
{
    PSD_TRY(psd_call_begin(table->cache, table->cache->backend->index_stream));
    return psd_call_end(table->cache, create(table, client, router));
}

/* A cache that refuses calls frees the router when it closes. */
void psd_cache_router_close(psd_router *router)
{
    psd_cache *cache = router->cache;
    if (psd_call_begin(cache, cache->backend->index_stream) == 0) {
        destroy(router);
        psd_call_end(cache, 0);
    }
}

static int make_room(psd_router *router)
{
    psd_cache *cache = router->cache;
    const size_t bytes = psd_workspace_bytes(cache, router->batch.shape);
    if (bytes > router->workspace.bytes) {
        PSD_TRY(psd_await(cache, router->used, NULL));
        psd_workspace_fini(cache, &router->workspace);
        PSD_TRY(psd_workspace_init(cache, bytes + bytes / HEADROOM, &router->workspace));
    }
    psd_workspace_shape(cache, &router->workspace, router->batch.shape);
    return 0;
}

static int plan(psd_router *router, const psd_batch *batch, psd_deal deal, psd_stream stream)
{
    psd_cache *cache = router->cache;
    psd_backend *backend = cache->backend;
    router->holds_batch = false;
    PSD_TRY(psd_batch_describe(backend, &router->spec, batch, &router->batch));
    if (router->batch.head->key_count)
        PSD_TRY(psd_check_array(backend, "keys", deal.keys, sizeof *deal.keys));
    PSD_TRY(psd_check_array(backend, "counts", deal.counts, sizeof *deal.counts));
    /* The last plan reads the planner's pinned memory, and writes the report. */
    PSD_TRY(psd_await(cache, router->planned, NULL));
    PSD_TRY(make_room(router));
    PSD_TRY(PSD_CALL(backend, follow, stream, router->used));
    int rc = PSD_CALL(backend, deal, router->workspace.planner, &router->workspace.plan,
                      router->batch.head, &deal, stream);
    PSD_TRY(psd_break(cache, PSD_CALL(backend, record, router->planned, stream)));
    PSD_TRY(psd_break(cache, PSD_CALL(backend, record, router->used, stream)));
    router->holds_batch = rc == 0;
    return rc;
}

int psd_cache_router_plan(psd_router *router, const psd_batch *batch, uint32_t ranks,
                          uint64_t *keys, int64_t *counts, psd_stream stream)
{
    psd_deal deal = {.ranks = ranks, .report = router->report};
    deal.keys = keys;
    deal.counts = counts;
    PSD_TRY(psd_call_begin(router->cache, stream));
    return psd_call_end(router->cache, plan(router, batch, deal, stream));
}

static int tier_of(const psd_router *router, const psd_matrix *rows, psd_tier *tier)
{
    const uint32_t width = router->spec.width;
    const size_t unit = PSD_ROW_ALIGN / sizeof(float);
    const size_t stride = rows->stride ? rows->stride : width;
    if (stride < width || stride % unit || stride > UINT32_MAX / sizeof(float))
        return psd_fail(PSD_EINVAL,
                        "the stride of `rows` is %zu, and must be a multiple of %zu from the "
                        "width, %u, to below 2^30",
                        stride, unit, width);
    *tier = (psd_tier){.rows = (uint8_t *)rows->data,
                       .layout = {.width = width},
                       .stride = (uint32_t)(stride * sizeof(float))};
    return router->report->distinct
               ? psd_check_array(router->cache->backend, "rows", rows->data, PSD_ROW_ALIGN)
               : 0;
}

static int queue_pass(psd_router *router, const psd_matrix *rows, const psd_matrix *slots,
                      bool sums, psd_stream stream)
{
    psd_cache *cache = router->cache;
    psd_backend *backend = cache->backend;
    if (!router->holds_batch)
        return psd_fail(PSD_EINVAL, "the router holds no batch: plan one first");
    if (sums && !(router->batch.shape.traits & PSD_PLAN_SORTED))
        return psd_fail(PSD_EINVAL, "the router's batch is for evaluation, and has no gradients");
    PSD_TRY(psd_batch_ports(backend, &router->spec, slots, NULL, &router->batch));
    PSD_TRY(psd_await(cache, router->planned, NULL));
    router->batch.head->report = *router->report;
    PSD_TRY(psd_batch_fault(router->batch.head));
    psd_tier tier;
    PSD_TRY(tier_of(router, rows, &tier));
    psd_pass pass = {&router->workspace.plan, router->batch.head, router->batch.ports, &tier,
                     stream};
    PSD_TRY(PSD_CALL(backend, follow, stream, router->used));
    int rc = sums ? PSD_CALL(backend, sum, &pass) : PSD_CALL(backend, pool, &pass, false);
    PSD_TRY(psd_break(cache, PSD_CALL(backend, record, router->used, stream)));
    return rc;
}

int psd_cache_router_pass(psd_router *router, const psd_matrix *rows, const psd_matrix *slots,
                          bool sums, psd_stream stream)
{
    PSD_TRY(psd_call_begin(router->cache, stream));
    return psd_call_end(router->cache, queue_pass(router, rows, slots, sums, stream));
}
