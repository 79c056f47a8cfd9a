/* cache.c: opens and closes a cache and its tables, and answers questions about them. */
#include <stdlib.h>

#include "cache/state.h"
#include "core/system.h"

#define HOST_PER_DEVICE_BYTE 10

/* Half of the device is left for the dense model. Of the host's memory the ranks take a quarter,
 * since a local server may hold every row there too. */
static void set_budgets(psd_cache *cache, const psd_cache_options *options)
{
    uint32_t ranks = PSD_MAX(options->local_ranks, 1);
    uint64_t device = options->device_bytes;
    uint64_t host = options->host_bytes;
    if (!device)
        device = cache->backend->free_bytes / 2 / (cache->backend->is_host ? ranks : 1);
    if (!host) {
        host = cache->host->total_bytes / 4 / ranks;
        if (device < host / HOST_PER_DEVICE_BYTE)
            host = device * HOST_PER_DEVICE_BYTE;
    }
    if (options->store_bytes) {
        *options->store_bytes = host / 2;
        host -= host / 2;
    }
    cache->budgets[PSD_DEVICE] = (psd_budget){.limit = device, .usable = device};
    cache->budgets[PSD_HOST] = (psd_budget){.limit = host, .usable = host};
}

static int start(psd_cache *cache, const psd_cache_options *options)
{
    psd_backend *backend = cache->backend;
    PSD_TRY(psd_cpu_backend_open(cache->pool, &cache->host));
    set_budgets(cache, options);
    PSD_TRY(PSD_CALL(backend, event_open, false, &cache->call_event));
    PSD_TRY(PSD_CALL(backend, event_open, false, &cache->sync_event));
    void *results;
    PSD_TRY(PSD_CALL(backend, alloc, PSD_MEMORY_PINNED, sizeof(psd_results), &results));
    cache->results = results;
    PSD_TRY(psd_shuttles_open(cache));
    PSD_TRY(psd_relay_open(cache, options->relay_share));
    PSD_TRY(psd_thread_start("psd-look-ahead", psd_look_ahead, cache, &cache->thread));
    cache->has_thread = true;
    return 0;
}

int psd_cache_open(const psd_cache_options *options, psd_cache **out)
{
    psd_backend *backend = options->backend;
    psd_cache *cache = calloc(1, sizeof *cache);
    if (!cache) {
        backend->ops->close(backend);
        return psd_fail(PSD_ENOMEM, "no memory for a cache");
    }
    cache->backend = backend;
    cache->pool = options->pool;
    cache->progress = 1;
    TAILQ_INIT(&cache->tickets);
    TAILQ_INIT(&cache->ended);
    TAILQ_INIT(&cache->spare);
    TAILQ_INIT(&cache->idle);
    pthread_mutex_init(&cache->calls, NULL);
    pthread_mutex_init(&cache->lock, NULL);
    psd_signal_init(&cache->news);
    int rc = PSD_CALL(backend, enter, backend->index_stream);
    if (rc == 0) {
        rc = start(cache, options);
        backend->ops->leave(backend);
    }
    if (rc < 0)
        psd_cache_close(cache);
    else
        *out = cache;
    return rc;
}

/* Memory that a stuck device may yet write is left alone. */
static void destroy_table(psd_cache_table *table)
{
    psd_cache *cache = table->cache;
    int rc = psd_tickets_close(table);
    bool idle = psd_break(cache, rc < 0 ? rc : psd_table_settle(table)) != PSD_ETIMEDOUT;
    for (psd_shuttle *s = cache->shuttles; s < cache->shuttles + PSD_SHUTTLES; s++)
        if (s->timed_for == table)
            s->timed_for = NULL;
    for (int which = 0; which < PSD_LEVELS && idle; which++)
        psd_level_fini(&table->levels[which]);
    if (idle)
        PSD_CALL(cache->backend, free, PSD_MEMORY_PINNED, table->skipped);
    psd_cache_table **link = &cache->tables;
    while (*link != table)
        link = &(*link)->next;
    *link = table->next;
    free(table);
}

void psd_cache_close(psd_cache *cache)
{
    if (!cache)
        return;
    psd_backend *backend = cache->backend;
    psd_lock(cache);
    cache->closing = true;
    psd_unlock_and_tell(cache);
    if (cache->has_thread)
        pthread_join(cache->thread, NULL);
    psd_host_settle(cache);
    bool entered = PSD_CALL(backend, enter, backend->index_stream) == 0;
    psd_routers_close(cache);
    while (cache->tables)
        destroy_table(cache->tables);
    /* Freeing device memory waits for the device, with no deadline. */
    if (cache->broken.code != PSD_ETIMEDOUT) {
        while (psd_workspace_drop_idle(cache))
            continue;
        psd_shuttles_close(cache);
        psd_relay_close(cache);
        if (cache->results)
            PSD_CALL(backend, free, PSD_MEMORY_PINNED, cache->results);
    }
    psd_tickets_free_spare(cache);
    if (cache->call_event)
        PSD_CALL(backend, event_close, cache->call_event);
    if (cache->sync_event)
        PSD_CALL(backend, event_close, cache->sync_event);
    if (entered)
        backend->ops->leave(backend);
    if (cache->broken.code != PSD_ETIMEDOUT)
        backend->ops->close(backend);
    if (cache->host)
        cache->host->ops->close(cache->host);
    psd_signal_fini(&cache->news);
    pthread_mutex_destroy(&cache->lock);
    pthread_mutex_destroy(&cache->calls);
    free(cache->merger);
    free(cache);
}

static int add_table(psd_cache *cache, const psd_table_spec *spec, psd_store store,
                     psd_cache_table **out)
{
    psd_cache_table *table = calloc(1, sizeof *table);
    if (!table)
        return psd_fail(PSD_ENOMEM, "no memory for a table's caches");
    void *skipped;
    int rc = PSD_CALL(cache->backend, alloc, PSD_MEMORY_PINNED, sizeof *table->skipped, &skipped);
    if (rc < 0) {
        free(table);
        return rc;
    }
    table->skipped = skipped;
    *table->skipped = 0;
    table->cache = cache;
    table->spec = *spec;
    table->store = store;
    TAILQ_INIT(&table->tickets);
    table->horizon = store.on_demand ? UINT64_MAX : 0;
    for (int which = 0; which < PSD_LEVELS; which++)
        psd_level_init(&table->levels[which], table, which);
    table->next = cache->tables;
    *out = cache->tables = table;
    return 0;
}

int psd_cache_table_open(psd_cache *cache, const psd_table_spec *spec, psd_store store,
                         psd_cache_table **table)
{
    PSD_TRY(psd_baton_call_begin(cache));
    return psd_baton_call_end(cache, add_table(cache, spec, store, table));
}

void psd_cache_table_close(psd_cache_table *table)
{
    /* A cache that refuses calls moves no more rows, and frees the table when it closes. */
    psd_cache *cache = table ? table->cache : NULL;
    if (cache && psd_baton_call_begin(cache) == 0) {
        destroy_table(table);
        psd_baton_call_end(cache, 0);
    }
}

static int limit(psd_level *level, uint64_t rows)
{
    uint32_t most = rows && rows < PSD_TIER_MAX_ROWS ? (uint32_t)rows : PSD_TIER_MAX_ROWS - 1;
    if (level->tier.capacity > most)
        PSD_TRY(psd_level_shrink(level, most));
    level->most_rows = most;
    return 0;
}

int psd_cache_limit(psd_cache_table *table, uint64_t device_rows, uint64_t host_rows)
{
    PSD_TRY(psd_baton_call_begin(table->cache));
    int rc = limit(&table->levels[PSD_DEVICE], device_rows);
    return psd_baton_call_end(table->cache,
                              rc < 0 ? rc : limit(&table->levels[PSD_HOST], host_rows));
}

uint64_t psd_cache_skipped(psd_cache_table *table)
{
    return __atomic_load_n(table->skipped, __ATOMIC_RELAXED);
}

static double share(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}

static uint64_t mapped_bytes(const psd_level *level)
{
    return level->region.bytes + level->directory.bytes;
}

int psd_cache_stats(psd_cache_table *table, psd_stats *stats)
{
    psd_cache *cache = table->cache;
    const psd_budget *budgets = cache->budgets;
    PSD_TRY(psd_baton_call_begin(cache));
    psd_shuttles_account(cache);
    *stats = table->stats;
    stats->size = sizeof *stats;
    stats->skipped_rows = psd_cache_skipped(table);
    stats->wait_ns = table->wait_ns;
    psd_lock(cache);
    const psd_cache_ticket *ticket;
    TAILQ_FOREACH (ticket, &table->tickets, in_table)
        stats->pinned_tickets += ticket->placed && !ticket->ended;
    psd_unlock(cache);
    stats->device_rows = table->levels[PSD_DEVICE].rows;
    stats->host_rows = table->levels[PSD_HOST].rows;
    stats->device_bytes = mapped_bytes(&table->levels[PSD_DEVICE]);
    stats->host_bytes = mapped_bytes(&table->levels[PSD_HOST]);
    stats->client_device_bytes = budgets[PSD_DEVICE].rows_bytes + budgets[PSD_DEVICE].scratch_bytes;
    stats->client_host_bytes = budgets[PSD_HOST].rows_bytes + cache->relay.region.bytes;
    for (const psd_shuttle *s = cache->shuttles; s < cache->shuttles + PSD_SHUTTLES; s++)
        stats->client_host_bytes += s->region.bytes;
    stats->device_budget_bytes = budgets[PSD_DEVICE].limit;
    stats->host_budget_bytes = budgets[PSD_HOST].limit;
    stats->device_start_ns = cache->backend->start_ns;
    stats->device_hit_rate = share(stats->device_hits, stats->distinct_keys);
    stats->host_hit_rate = share(stats->host_hits, stats->distinct_keys - stats->device_hits);
    return psd_baton_call_end(cache, 0);
}
