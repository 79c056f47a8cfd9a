/* pipeline.c: gets tickets planned and placed, ahead of time on a thread, or else on demand.
 *
 * Plans depend on keys alone, so several run at once. Placing is one ticket at a time, in order.
 * The look-ahead never takes pins: when the device cache is full of them, it stalls. */
#include "cache/state.h"
#include "core/system.h"

/* This lasts until the ticket loses its places. */
static bool is_behind_locked(const psd_cache_ticket *ticket)
{
    return ticket->placed || ticket->ended || ticket->id <= ticket->table->horizon;
}

/* The oldest ticket that the look-ahead may work on, or NULL. */
static psd_cache_ticket *first_ahead_locked(psd_cache *cache, bool unplanned)
{
    while (cache->ahead && is_behind_locked(cache->ahead))
        cache->ahead = TAILQ_NEXT(cache->ahead, in_cache);
    psd_cache_ticket *ticket = cache->ahead;
    while (ticket &&
           (is_behind_locked(ticket) || ticket->closing || ticket->error.code ||
            ticket->table->stalled_at == cache->progress || (unplanned && ticket->workspace)))
        ticket = TAILQ_NEXT(ticket, in_cache);
    return ticket;
}

/* The caller has made it the cache's `planning`. */
static int plan(psd_cache_ticket *ticket, psd_effort effort)
{
    psd_cache *cache = ticket->table->cache;
    uint64_t start = psd_now_ns();
    psd_workspace *workspace = NULL;
    int rc = psd_workspace_get(ticket, effort, &workspace);
    if (rc == 0)
        rc = psd_break(cache, PSD_CALL(cache->backend, plan, workspace->planner, &workspace->plan,
                                       ticket->batch.head, ticket->input, ticket->indexed));
    if (ticket == cache->placing)
        ticket->table->stats.plan_ns += psd_now_ns() - start;
    psd_lock(cache);
    ticket->workspace = workspace;
    cache->planning = NULL;
    psd_unlock_and_tell(cache);
    return rc;
}

/* Starts the next plan while the device works on an earlier ticket. */
static void plan_arrival(psd_cache *cache)
{
    psd_lock(cache);
    psd_cache_ticket *ticket = cache->planning = first_ahead_locked(cache, true);
    psd_unlock(cache);
    if (ticket)
        plan(ticket, PSD_SPARE);
}

static int ensure_planned(psd_cache_ticket *ticket, psd_effort effort)
{
    psd_cache *cache = ticket->table->cache;
    psd_lock(cache);
    bool closing = ticket->closing;
    bool planned = ticket->workspace;
    if (!closing && !planned)
        cache->planning = ticket;
    psd_unlock(cache);
    if (closing)
        return PSD_ECROWDED;
    return planned ? 0 : plan(ticket, effort);
}

static int probe(psd_cache_ticket *ticket)
{
    psd_cache_table *table = ticket->table;
    psd_cache *cache = table->cache;
    psd_backend *backend = cache->backend;
    psd_level *level = &table->levels[PSD_DEVICE];
    uint64_t start = psd_now_ns();
    psd_level_tick(level);
    ticket->stamp = level->tier.touches ? level->clock : 0;
    PSD_TRY(PSD_CALL(backend, follow, backend->index_stream, ticket->indexed));
    PSD_TRY(
        PSD_CALL(backend, probe, &level->tier, &ticket->workspace->plan, &cache->results->report));
    PSD_TRY(PSD_CALL(backend, record, ticket->indexed, backend->index_stream));
    PSD_TRY(psd_await(cache, ticket->indexed, plan_arrival));
    psd_plan_report report = ticket->batch.head->report = cache->results->report;
    table->stats.plan_ns += psd_now_ns() - start;
    PSD_TRY(psd_batch_fault(ticket->batch.head));
    if (!ticket->counted) {
        ticket->counted = true;
        ticket->uncounted = report.misses;
        table->stats.batches++;
        table->stats.keys += report.uses;
        table->stats.distinct_keys += report.distinct;
        table->stats.device_hits += report.distinct - report.misses;
    }
    return 0;
}

static int try_to_place(psd_cache_ticket *ticket, psd_effort effort)
{
    psd_cache *cache = ticket->table->cache;
    psd_backend *backend = cache->backend;
    PSD_TRY(probe(ticket));
    const psd_plan_report *report = &ticket->batch.head->report;
    if (!backend->is_host) /* whose probes are too small a part of its step to repay the pause */
        PSD_TRY(psd_level_tend(&ticket->table->levels[PSD_DEVICE], report->distinct));
    int rc = report->misses ? psd_swap_in(ticket, effort) : 0;
    /* Even a row that hit may still be on its way, for an earlier ticket. */
    PSD_TRY(psd_break(cache, PSD_CALL(backend, record, ticket->ready, backend->swap_stream)));
    return rc;
}

/* The caller holds the baton, and has made it the cache's `placing`. */
static int place(psd_cache_ticket *ticket, psd_effort effort)
{
    psd_cache *cache = ticket->table->cache;
    psd_tickets_retire(cache);
    PSD_TRY(ensure_planned(ticket, effort));
    for (;;) {
        int rc = try_to_place(ticket, effort);
        if (rc != PSD_ECROWDED)
            return rc;
        int waited = psd_tickets_await_ended(cache);
        PSD_TRY(waited);
        psd_tickets_retire(cache);
        if (!waited && effort != PSD_NEEDED)
            return rc;
        if (!waited)
            PSD_TRY(psd_tickets_revoke(ticket->table));
    }
}

/* Unlocks meanwhile. */
static int place_locked(psd_cache_ticket *ticket, psd_effort effort)
{
    psd_cache *cache = ticket->table->cache;
    cache->busy = true;
    cache->placing = ticket;
    psd_unlock(cache);
    int rc = place(ticket, effort);
    psd_lock(cache);
    cache->busy = false;
    cache->placing = NULL;
    ticket->placed = rc == 0;
    ticket->awaited = false;
    return rc;
}

static psd_cache_ticket *next_ahead_locked(psd_cache *cache)
{
    if (cache->busy || cache->baton_wanted || cache->broken.code ||
        (cache->wanted && !cache->wanted->placed))
        return NULL;
    return first_ahead_locked(cache, false);
}

void *psd_look_ahead(void *context)
{
    psd_cache *cache = context;
    if (PSD_CALL(cache->backend, enter, cache->backend->index_stream) < 0)
        return NULL; /* callers will meet the same failure, and report it */
    psd_lock(cache);
    while (!cache->closing) {
        psd_cache_ticket *ticket = next_ahead_locked(cache);
        if (!ticket) {
            psd_await_news_locked(cache);
            continue;
        }
        uint64_t progress = cache->progress;
        int rc = place_locked(ticket, PSD_FAIR);
        if (rc < 0)
            ticket->table->stalled_at = progress;
        /* A lack of room may be over by the time of the pull, which can also take more. */
        if (rc < 0 && rc != PSD_ECROWDED && rc != PSD_ETOOSMALL && rc != PSD_ENOMEM)
            psd_error_save(&ticket->error, rc);
        psd_signal_raise(&cache->news);
    }
    psd_unlock(cache);
    cache->backend->ops->leave(cache->backend);
    return NULL;
}

int psd_ticket_hold(psd_cache_ticket *ticket)
{
    psd_cache_table *table = ticket->table;
    psd_cache *cache = table->cache;
    psd_lock(cache);
    uint64_t start = ticket->placed ? 0 : psd_now_ns();
    cache->wanted = ticket;
    while (!ticket->placed && !ticket->error.code && cache->busy)
        psd_await_news_locked(cache);
    cache->wanted = NULL;
    int rc = psd_error_raise(cache->broken.code ? &cache->broken : &ticket->error);
    ticket->error.code = 0; /* the next call tries again */
    if (!ticket->merged)
        table->horizon = PSD_MAX(table->horizon, ticket->id);
    if (rc == 0 && !ticket->placed) {
        rc = place_locked(ticket, PSD_NEEDED);
        cache->progress++;
    }
    if (rc == 0) {
        ticket->keys_gone = true;
        cache->active = ticket;
    }
    psd_unlock(cache);
    if (start) {
        psd_signal_raise(&cache->news);
        table->wait_ns += psd_now_ns() - start;
    }
    return rc;
}
