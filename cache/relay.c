/* relay.c: lets the CPU trade a share of a trip's rows, while the GPU is busy with the model.
 *
 * A kernel trades rows fastest, but it holds multiprocessors for milliseconds, and beside it the
 * trainer's matrix products take twice as long. A relayed victim is ferried to a buffer instead,
 * where the CPU trades it with the host cache; then the buffer is ferried back.
 *
 * A table's share grows while the look-ahead has time to spare, and shrinks when it has not. */
#include "cache/state.h"

#define LEAST_BYTES ((size_t)4 << 20) /* a kernel is done with less before it does harm */

int psd_relay_open(psd_cache *cache, uint32_t fixed_share)
{
    psd_relay *relay = &cache->relay;
    relay->region = psd_staging_region(cache);
    relay->fixed_share = fixed_share;
    for (size_t part = 0; part < PSD_RELAY_PARTS; part++)
        PSD_TRY(PSD_CALL(cache->backend, event_open, false, &relay->arrived[part]));
    return 0;
}

void psd_relay_close(psd_cache *cache)
{
    psd_relay *relay = &cache->relay;
    psd_region_fini(&relay->region);
    for (size_t part = 0; part < PSD_RELAY_PARTS && relay->arrived[part]; part++)
        PSD_CALL(cache->backend, event_close, relay->arrived[part]);
}

static psd_run part_of(const psd_shuttle *s, size_t part)
{
    return (psd_run){(uint32_t)(s->relayed * part / PSD_RELAY_PARTS),
                     (uint32_t)(s->relayed * (part + 1) / PSD_RELAY_PARTS)};
}

static int ferry(psd_cache_table *table, const psd_shuttle *s, psd_run part, bool inward)
{
    const psd_tier *tier = &table->levels[PSD_DEVICE].tier;
    const psd_roster roster = {part.end - part.begin, NULL, s->device.places + part.begin};
    uint8_t *rows = table->cache->relay.region.base + (size_t)part.begin * tier->stride;
    return PSD_CALL(table->cache->backend, ferry, tier, &roster, rows, inward);
}

/* Sends the first victims out, and sets the shuttle's `relayed` to their number. */
int psd_relay_start(psd_cache_table *table, psd_shuttle *s)
{
    psd_cache *cache = table->cache;
    psd_relay *relay = &cache->relay;
    const size_t stride = table->levels[PSD_DEVICE].tier.stride;
    const size_t bytes = s->device.count * stride;
    size_t share = bytes < LEAST_BYTES ? 0 : table->relay_share;
    if (relay->fixed_share)
        share = relay->fixed_share;
    if (share && PSD_MIN(bytes, relay->region.most_bytes) > relay->region.bytes) {
        PSD_TRY(psd_await_swaps(cache));
        /* If this fails, the kernel moves them all. */
        psd_region_resize(&relay->region, PSD_MIN(bytes + bytes / 2, relay->region.most_bytes));
    }
    s->relayed = (uint32_t)(PSD_MIN(bytes * share / PSD_WHOLE_SHARE, relay->region.bytes) / stride);
    for (size_t part = 0; s->relayed && part < PSD_RELAY_PARTS; part++) {
        PSD_TRY(ferry(table, s, part_of(s, part), false));
        PSD_TRY(
            PSD_CALL(cache->backend, record, relay->arrived[part], cache->backend->swap_stream));
    }
    return 0;
}

/* Makes the relayed moves, whose places are rows of the buffer. Since the ferry followed every
 * earlier trip, no kernel is still at those host places. */
int psd_relay_finish(psd_cache_table *table, const psd_shuttle *s)
{
    psd_cache *cache = table->cache;
    const psd_tier *host = &table->levels[PSD_HOST].tier;
    const psd_tier buffer = {.rows = cache->relay.region.base, .stride = host->stride};
    for (size_t nth = 0; s->relayed && nth < PSD_RELAY_PARTS; nth++) {
        const psd_run part = part_of(s, nth);
        psd_exchange exchange = {s->moves + part.begin, part.end - part.begin, host->used,
                                 host->rows, s->stage};
        PSD_TRY(psd_await(cache, cache->relay.arrived[nth], NULL));
        PSD_TRY(PSD_CALL(cache->host, exchange, &buffer, &exchange));
        PSD_TRY(ferry(table, s, part, true));
    }
    return 0;
}

void psd_relay_adapt(psd_cache_table *table, bool had_time)
{
    if (had_time && !table->cache->backend->is_host)
        table->relay_share += table->relay_share < PSD_WHOLE_SHARE;
    else
        table->relay_share -= table->relay_share > 0;
}
