/* swap.c: brings a ticket's missing rows to the device, one shuttle at a time.
 *
 * A trip picks device victims, settles the host cache and the store, and then queues the moves and
 * returns. The device trades the rows, in one visit to each host place, unless the CPU has the time
 * to relay them. */
#include "cache/state.h"
#include "core/system.h"

typedef struct trip {
    psd_cache_ticket *ticket;
    psd_shuttle *shuttle;
    uint32_t first; /* among the ticket's misses */
    uint32_t evictions, host_hits;
    uint32_t admitted;
} trip;

/* The misses that the store failed keep their victims where they are. */
static void leave_out_absent(trip *t)
{
    psd_shuttle *s = t->shuttle;
    t->admitted = t->host_hits;
    for (uint32_t i = 0; i < s->device.count; i++)
        if (s->moves[i].in == PSD_NO_PLACE) {
            s->device.places[i] = PSD_NO_PLACE;
            t->evictions -= psd_mark_uses(s->evicted[i].mark) != 0;
        }
}

static void count_trip(const trip *t)
{
    psd_cache_table *table = t->ticket->table;
    psd_shuttle *s = t->shuttle;
    table->levels[PSD_DEVICE].rows += t->admitted - t->evictions;
    table->levels[PSD_HOST].rows += t->evictions - t->host_hits;
    table->stats.relayed_rows += s->relayed;
    table->stats.device_evictions += t->evictions;
    PSD_COUNT_ROWS(table, host_to_device, t->admitted - s->absent.count);
    PSD_COUNT_ROWS(table, device_to_host, t->evictions);
    s->timed_for = table;
    s->took_in = t->admitted > s->absent.count;
    s->took_out = t->evictions;
    if (t->admitted <= t->ticket->uncounted) {
        t->ticket->uncounted -= t->admitted;
        table->stats.host_hits += t->host_hits;
        table->stats.new_rows += s->absent.count;
    }
}

static int queue_rows(const trip *t)
{
    psd_cache_table *table = t->ticket->table;
    psd_backend *backend = table->cache->backend;
    const psd_tier *device = &table->levels[PSD_DEVICE].tier;
    const psd_tier *host = &table->levels[PSD_HOST].tier;
    psd_shuttle *s = t->shuttle;
    psd_exchange exchange = {s->moves + s->relayed, s->device.count - s->relayed, host->used,
                             host->rows, s->stage};
    PSD_TRY(PSD_CALL(backend, record, s->started, backend->swap_stream));
    if (exchange.count && (s->took_in || s->took_out))
        PSD_TRY(PSD_CALL(backend, exchange, device, &exchange));
    PSD_TRY(psd_relay_finish(table, s));
    psd_origin origin = psd_origin_of(&table->spec);
    return s->absent.count ? PSD_CALL(backend, create, device, &s->absent, &origin) : 0;
}

/* From here on there is no way back. */
static int commit(trip *t, bool fetched)
{
    psd_cache_table *table = t->ticket->table;
    psd_cache *cache = table->cache;
    psd_backend *backend = cache->backend;
    psd_shuttle *s = t->shuttle;
    if (!fetched)
        leave_out_absent(t);
    count_trip(t);
    if (t->evictions)
        psd_host_put(table, s);
    PSD_TRY(PSD_CALL(backend, admit, &table->levels[PSD_DEVICE].tier, &t->ticket->workspace->plan,
                     t->first, &s->device, s->uses));
    PSD_TRY(PSD_CALL(backend, record, cache->sync_event, backend->index_stream));
    PSD_TRY(queue_rows(t));
    PSD_TRY(PSD_CALL(backend, follow, backend->swap_stream, cache->sync_event));
    return PSD_CALL(backend, record, s->finished, backend->swap_stream);
}

static int pick_victims(trip *t)
{
    psd_cache_table *table = t->ticket->table;
    psd_backend *backend = table->cache->backend;
    psd_level *level = &table->levels[PSD_DEVICE];
    psd_shuttle *s = t->shuttle;
    uint64_t start = psd_now_ns();
    PSD_TRY(PSD_CALL(backend, list_misses, &t->ticket->workspace->plan, t->first, &s->device));
    psd_choice choice = {.wanted = s->device.count,
                         .pinned_age = psd_tickets_pinned_age(table),
                         .places = s->device.places,
                         .victims = s->evicted};
    PSD_TRY(psd_level_choose(level, choice, &t->evictions));
    table->stats.evict_ns += psd_now_ns() - start;
    return 0;
}

static int make_trip(trip *t)
{
    psd_cache_table *table = t->ticket->table;
    PSD_TRY(pick_victims(t));
    if (t->evictions)
        PSD_TRY(psd_break(table->cache, psd_relay_start(table, t->shuttle)));
    uint64_t start = psd_now_ns();
    t->admitted = t->shuttle->device.count;
    psd_host_take(table, t->shuttle);
    t->host_hits = t->admitted - t->shuttle->fetched.count;
    table->stats.host_index_ns += psd_now_ns() - start;
    int rc = t->host_hits < t->admitted ? psd_host_fetch(table, t->shuttle) : 0;
    PSD_TRY(psd_break(table->cache, commit(t, rc == 0)));
    return rc;
}

int psd_swap_in(psd_cache_ticket *ticket, psd_effort effort)
{
    psd_cache_table *table = ticket->table;
    psd_level *device = &table->levels[PSD_DEVICE];
    psd_level *host = &table->levels[PSD_HOST];
    const psd_plan_report report = ticket->batch.head->report;
    uint64_t wanted = (uint64_t)device->tier.used + report.misses;
    PSD_TRY(psd_budget_grow(device, wanted, report.distinct, effort));
    uint32_t most = report.misses;
    if (wanted > device->tier.capacity) {
        device->has_filled = true;
        if (!device->tier.touches)
            return PSD_ECROWDED; /* its hits are not pinned, until it is probed again */
        PSD_TRY(psd_budget_grow(host, host->tier.used + wanted - device->tier.capacity, 1, effort));
        PSD_TRY(psd_level_tend(host, report.misses));
        most = host->tier.capacity; /* so that every victim of a trip finds a place */
    }
    const bool began_idle = psd_shuttles_are_idle(table->cache);
    for (trip t = {.ticket = ticket}; t.first < report.misses; t.first += t.admitted) {
        PSD_TRY(psd_shuttle_take(table, report.misses - t.first, most, &t.shuttle));
        PSD_TRY(make_trip(&t));
    }
    psd_relay_adapt(table, began_idle && psd_ticket_has_time(ticket, effort));
    return 0;
}
