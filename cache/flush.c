/* flush.c: writes changed rows to the store, to save them or before a level gives up places. */
#include "cache/state.h"
#include "core/system.h"

static psd_row_list list_of(const psd_roster *roster, uint8_t *rows, size_t stride)
{
    psd_row_list list = {.stride = stride};
    list.rows = rows;
    if (roster) {
        list.count = roster->count;
        list.keys = roster->keys;
        list.places = roster->places;
    }
    return list;
}

/* Either roster may be NULL; fetches without `writes` are not for the caches. Places count rows
 * from the pointers beside them. */
int psd_store_transfer(psd_cache_table *table, const psd_roster *writes, uint8_t *written_rows,
                       const psd_roster *fetches, uint8_t *fetched_rows, bool *found)
{
    const size_t stride = table->levels[PSD_DEVICE].tier.stride;
    psd_row_list out = list_of(writes, written_rows, stride);
    psd_row_list in = list_of(fetches, fetched_rows, stride);
    in.passing = !writes;
    if (!out.count && !in.count)
        return 0;
    uint64_t start = psd_now_ns();
    PSD_TRY(table->store.transfer(table->store.context, &out, &in, found));
    uint64_t ns = psd_now_ns() - start;
    size_t fetched = 0;
    for (size_t i = 0; i < in.count; i++)
        fetched += found[i];
    PSD_COUNT_ROWS(table, host_to_server, out.count);
    PSD_COUNT_ROWS(table, server_to_host, fetched);
    table->stats.host_to_server_ns += out.count ? ns : 0;
    table->stats.server_to_host_ns += in.count ? ns : 0;
    return 0;
}

/* Waits until the device has nothing more to do with the table. The caller has its turn. */
int psd_table_settle(psd_cache_table *table)
{
    if (table->last_use)
        PSD_TRY(psd_await(table->cache, table->last_use, NULL));
    PSD_TRY(psd_await_index(table->cache));
    return psd_await_swaps(table->cache);
}

static int save_device_rows(psd_level *level, psd_shuttle *s)
{
    psd_cache_table *table = level->table;
    psd_backend *backend = table->cache->backend;
    uint64_t start = psd_now_ns();
    PSD_TRY(PSD_CALL(backend, ferry, &level->tier, &s->device, s->stage, false));
    psd_roster staged = {s->device.count, s->device.keys, s->written.places};
    for (uint32_t i = 0; i < staged.count; i++)
        staged.places[i] = i;
    PSD_TRY(psd_await_stream(table->cache, s->finished, backend->swap_stream));
    PSD_COUNT_ROWS(table, device_to_host, staged.count);
    table->stats.device_to_host_ns += psd_now_ns() - start;
    PSD_TRY(psd_store_transfer(table, &staged, s->stage, NULL, NULL, NULL));
    PSD_TRY(PSD_CALL(backend, mark_clean, &level->tier, &s->device));
    return psd_await_stream(table->cache, s->finished, backend->swap_stream);
}

static int save_host_rows(psd_level *level, psd_shuttle *s)
{
    PSD_TRY(psd_store_transfer(level->table, &s->device, level->tier.rows, NULL, NULL, NULL));
    return PSD_CALL(level->region.owner, mark_clean, &level->tier, &s->device);
}

static int save_from(psd_level *level, uint32_t first)
{
    psd_cache *cache = level->table->cache;
    uint32_t *changed = &cache->results->count;
    while (first < level->tier.used) {
        psd_shuttle *s;
        PSD_TRY(psd_shuttle_take(level->table, level->tier.used - first, UINT32_MAX, &s));
        PSD_TRY(
            PSD_CALL(level->region.owner, list_changed, &level->tier, first, &s->device, changed));
        PSD_TRY(psd_break(cache, psd_level_await(level)));
        first += s->device.count;
        s->device.count = *changed;
        if (*changed)
            PSD_TRY(level->which == PSD_DEVICE ? save_device_rows(level, s)
                                               : save_host_rows(level, s));
    }
    return 0;
}

int psd_level_shrink(psd_level *level, uint32_t capacity)
{
    if (level->which == PSD_DEVICE)
        PSD_TRY(psd_tickets_revoke(level->table));
    PSD_TRY(psd_await_index(level->table->cache));
    PSD_TRY(psd_await_swaps(level->table->cache));
    PSD_TRY(save_from(level, capacity));
    return psd_level_resize(level, capacity);
}

static int flush(psd_cache_table *table)
{
    PSD_TRY(psd_table_settle(table));
    PSD_TRY(save_from(&table->levels[PSD_DEVICE], 0));
    return save_from(&table->levels[PSD_HOST], 0);
}

int psd_cache_flush(psd_cache_table *table)
{
    PSD_TRY(psd_baton_call_begin(table->cache));
    return psd_baton_call_end(table->cache, flush(table));
}

static int empty(psd_cache_table *table, bool keep_memory)
{
    PSD_TRY(psd_tickets_revoke(table));
    PSD_TRY(psd_table_settle(table));
    for (psd_level *level = table->levels; level < table->levels + PSD_LEVELS; level++) {
        if (keep_memory && !level->tier.used)
            continue;
        level->tier.used = 0;
        PSD_TRY(psd_level_resize(level, keep_memory ? level->tier.capacity : 0));
    }
    if (table->store.forgotten)
        table->store.forgotten(table->store.context);
    return 0;
}

int psd_cache_forget(psd_cache_table *table)
{
    PSD_TRY(psd_baton_call_begin(table->cache));
    return psd_baton_call_end(table->cache, empty(table, false));
}

int psd_cache_refresh(psd_cache_table *table)
{
    PSD_TRY(psd_baton_call_begin(table->cache));
    int rc = flush(table);
    return psd_baton_call_end(table->cache, rc < 0 ? rc : empty(table, true));
}
