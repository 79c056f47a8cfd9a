/* shuttle.c: a ring of buffers, so that the CPU prepares one trip while the device makes others. */
#include "cache/carve.h"
#include "cache/footprint.h"
#include "cache/state.h"

#define MOST_BYTES ((size_t)128 << 20)
#define REGIONS (PSD_SHUTTLES + 1) /* with the relay's */
#define BUDGET_SHARE 4             /* all of them take at most a quarter of the host budget */

size_t psd_footprint_staging(uint64_t host_budget_bytes)
{
    return PSD_MIN(host_budget_bytes / BUDGET_SHARE, REGIONS * MOST_BYTES);
}

psd_region psd_staging_region(psd_cache *cache)
{
    return (psd_region){.owner = cache->host,
                        .pinner = cache->backend->is_host ? NULL : cache->backend,
                        .pool = cache->pool,
                        .one_piece = true,
                        .most_bytes =
                            psd_footprint_staging(cache->budgets[PSD_HOST].limit) / REGIONS};
}

int psd_shuttles_open(psd_cache *cache)
{
    psd_budget *budget = &cache->budgets[PSD_HOST];
    budget->scratch_bytes = psd_footprint_staging(budget->limit);
    for (psd_shuttle *s = cache->shuttles; s < cache->shuttles + PSD_SHUTTLES; s++) {
        s->region = psd_staging_region(cache);
        PSD_TRY(PSD_CALL(cache->backend, event_open, true, &s->started));
        PSD_TRY(PSD_CALL(cache->backend, event_open, true, &s->finished));
    }
    return 0;
}

void psd_shuttles_close(psd_cache *cache)
{
    for (psd_shuttle *s = cache->shuttles; s < cache->shuttles + PSD_SHUTTLES; s++) {
        psd_region_fini(&s->region);
        if (s->started)
            PSD_CALL(cache->backend, event_close, s->started);
        if (s->finished)
            PSD_CALL(cache->backend, event_close, s->finished);
    }
}

static void carve_roster(psd_carver *carver, psd_roster *roster, size_t count)
{
    roster->count = 0;
    PSD_CARVE(carver, roster->keys, count);
    PSD_CARVE(carver, roster->places, count);
}

static size_t lay_out(psd_shuttle *s, const psd_cache_table *table, uint8_t *memory, size_t count)
{
    const size_t stride = table->levels[PSD_DEVICE].tier.stride;
    psd_carver carver = {.align = PSD_ROW_ALIGN};
    carver.memory = memory;
    s->stage = psd_carve(&carver, count, stride);
    carve_roster(&carver, &s->device, count);
    carve_roster(&carver, &s->fetched, count);
    carve_roster(&carver, &s->absent, count);
    carve_roster(&carver, &s->written, count);
    PSD_CARVE(&carver, s->uses, count);
    PSD_CARVE(&carver, s->evicted, count);
    PSD_CARVE(&carver, s->moves, count);
    PSD_CARVE(&carver, s->fetched_for, count);
    PSD_CARVE(&carver, s->found, count);
    PSD_CARVE(&carver, s->homeless, count);
    PSD_CARVE(&carver, s->host_places, count);
    PSD_CARVE(&carver, s->host_evicted, count);
    s->device.count = (uint32_t)count;
    s->relayed = 0;
    return carver.bytes;
}

static void account(psd_cache *cache, psd_shuttle *s)
{
    uint64_t ns = PSD_CALL(cache->backend, elapsed_ns, s->started, s->finished);
    s->timed_for->stats.host_to_device_ns += s->took_in ? ns : 0;
    s->timed_for->stats.device_to_host_ns += s->took_out ? ns : 0;
    s->timed_for = NULL;
}

/* Adds the time of the trips that have ended to their tables' stats. */
void psd_shuttles_account(psd_cache *cache)
{
    for (psd_shuttle *s = cache->shuttles; s < cache->shuttles + PSD_SHUTTLES; s++)
        if (s->timed_for && PSD_CALL(cache->backend, done, s->finished) > 0)
            account(cache, s);
}

bool psd_shuttles_are_idle(psd_cache *cache)
{
    psd_shuttle *last = &cache->shuttles[(cache->next_shuttle - 1) % PSD_SHUTTLES];
    return PSD_CALL(cache->backend, done, last->finished) > 0;
}

int psd_shuttle_take(psd_cache_table *table, size_t rows, uint32_t most, psd_shuttle **out)
{
    psd_cache *cache = table->cache;
    psd_shuttle *s = &cache->shuttles[cache->next_shuttle++ % PSD_SHUTTLES];
    if (s == cache->putting)
        psd_host_settle(cache);
    PSD_TRY(psd_await(cache, s->finished, NULL));
    if (s->timed_for)
        account(cache, s);

    /* Arrays of 16 rows need no padding, and the padding of any others is less than one row's. */
    const size_t room = s->region.most_bytes;
    const size_t one_row = lay_out(s, table, NULL, 1);
    if (room < one_row)
        return psd_fail(PSD_ETOOSMALL,
                        "rows of this width need %zu bytes of host cache; raise host_cache_bytes",
                        one_row * REGIONS * BUDGET_SHARE);
    size_t fit = 1 + (room - one_row) / (lay_out(s, table, NULL, PSD_ROW_ALIGN) / PSD_ROW_ALIGN);
    size_t count = psd_div_up(rows, psd_div_up(rows, PSD_MIN(PSD_MIN(fit, most), PSD_MOST_MOVES)));
    size_t bytes = lay_out(s, table, NULL, count);
    if (bytes > s->region.bytes)
        PSD_TRY(psd_region_resize(&s->region, PSD_MIN(bytes + bytes / 2, room)));
    lay_out(s, table, s->region.base, count);
    *out = s;
    return 0;
}
