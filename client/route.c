/* route.c: the calls for keys that belong to other ranks. None of them reaches a server. */
#include "client/client.h"

int psd_route(psd_client *client, const uint64_t *keys, size_t count, uint32_t ranks,
              int32_t *owners, psd_stream stream)
{
    PSD_TRY(psd_client_check_handle(client));
    return psd_cache_route(client->cache, keys, count, ranks, owners, stream);
}

static int open_router(psd_table *table, psd_router **router)
{
    PSD_TRY(psd_require(router));
    return psd_cache_router_open(table->cache, table->client, router);
}

int psd_router_open(psd_table *table, psd_router **router)
{
    PSD_TABLE_CALL(table, open_router(table, router));
}

void psd_router_close(psd_router *router)
{
    if (router && psd_cache_router_client(router)->forks == psd_forks())
        psd_cache_router_close(router);
}

static int check(const psd_router *router)
{
    PSD_TRY(psd_require(router));
    return psd_client_check_handle(psd_cache_router_client(router));
}

int psd_router_plan(psd_router *router, const psd_batch *batch, uint64_t *keys, int64_t *counts,
                    psd_stream stream)
{
    PSD_TRY(check(router));
    PSD_TRY(psd_check_size(batch));
    return psd_cache_router_plan(router, batch, psd_cache_router_client(router)->ranks, keys,
                                 counts, stream);
}

int psd_router_pool(psd_router *router, const psd_matrix *rows, const psd_matrix *outputs,
                    psd_stream stream)
{
    PSD_TRY(check(router));
    PSD_TRY(psd_require(rows));
    return psd_cache_router_pass(router, rows, outputs, false, stream);
}

int psd_router_sum(psd_router *router, const psd_matrix *gradients, const psd_matrix *rows,
                   psd_stream stream)
{
    PSD_TRY(check(router));
    PSD_TRY(psd_require(rows));
    return psd_cache_router_pass(router, rows, gradients, true, stream);
}
