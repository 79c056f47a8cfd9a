/* ticket.c: the life of a ticket: queued, planned, placed, ended, and retired once the device is
 * done with it. Retired tickets are reused, so a pointer to one's event never dangles. */
#include <inttypes.h>
#include <stdlib.h>

#include "cache/state.h"

#define MOST_RUNNING 8 /* ended tickets that a search for finished ones goes past */

static void destroy(psd_cache *cache, psd_cache_ticket *ticket)
{
    psd_event *events[] = {ticket->input, ticket->indexed, ticket->ready, ticket->used};
    for (size_t i = 0; i < PSD_COUNT_OF(events); i++)
        if (events[i])
            PSD_CALL(cache->backend, event_close, events[i]);
    free(ticket->batch.head);
    free(ticket);
}

static int obtain(psd_cache *cache, psd_cache_ticket **out)
{
    psd_lock(cache);
    psd_cache_ticket *ticket = TAILQ_FIRST(&cache->spare);
    if (ticket)
        TAILQ_REMOVE(&cache->spare, ticket, in_cache);
    psd_unlock(cache);
    *out = ticket;
    if (ticket)
        return 0;
    ticket = calloc(1, sizeof *ticket);
    if (!ticket)
        return psd_fail(PSD_ENOMEM, "no memory for a ticket");
    psd_event **events[] = {&ticket->input, &ticket->indexed, &ticket->ready, &ticket->used};
    for (size_t i = 0; i < PSD_COUNT_OF(events); i++) {
        int rc = PSD_CALL(cache->backend, event_open, false, events[i]);
        if (rc < 0) {
            destroy(cache, ticket);
            return rc;
        }
    }
    *out = ticket;
    return 0;
}

int psd_ticket_open(psd_cache_table *table, const psd_batch *batch, psd_stream stream, bool merged,
                    psd_cache_ticket **out)
{
    psd_cache *cache = table->cache;
    psd_cache_ticket *ticket;
    PSD_TRY(obtain(cache, &ticket));
    ticket->table = table;
    ticket->merged = ticket->counted = merged;
    ticket->uncounted = 0;
    ticket->placed = ticket->keys_gone = ticket->closing = ticket->ended = false;
    ticket->error.code = 0;
    int rc = psd_batch_describe(cache->backend, &table->spec, batch, &ticket->batch);
    if (rc == 0)
        rc = PSD_CALL(cache->backend, record, ticket->input, stream);

    psd_lock(cache);
    if (rc == 0)
        rc = psd_error_raise(&cache->broken);
    if (rc == 0 && !merged && cache->open_tickets >= PSD_MAX_TICKETS)
        rc = psd_fail(PSD_EINVAL, "%d tickets are open, which is the limit; push or release them",
                      PSD_MAX_TICKETS);
    if (rc < 0) {
        TAILQ_INSERT_HEAD(&cache->spare, ticket, in_cache);
    } else {
        ticket->id = ++cache->last_id;
        cache->open_tickets++;
        TAILQ_INSERT_TAIL(&cache->tickets, ticket, in_cache);
        TAILQ_INSERT_TAIL(&table->tickets, ticket, in_table);
        cache->ahead = cache->ahead ? cache->ahead : ticket;
        *out = ticket;
    }
    psd_unlock_and_tell(cache);
    return rc;
}

int psd_ticket_find(psd_cache_table *table, psd_ticket id, psd_cache_ticket **out)
{
    psd_lock(table->cache);
    psd_cache_ticket *ticket = TAILQ_FIRST(&table->tickets);
    while (ticket && ticket->id != id)
        ticket = TAILQ_NEXT(ticket, in_table);
    if (!ticket)
        ticket = TAILQ_FIRST(&table->cache->tickets);
    while (ticket && ticket->id != id)
        ticket = TAILQ_NEXT(ticket, in_cache);
    bool open = ticket && !ticket->ended;
    psd_unlock(table->cache);
    if (!open)
        return psd_fail(PSD_EINVAL,
                        "ticket %" PRIu64 " is not open: it was pushed, released or "
                        "never given out",
                        id);
    if (ticket->table != table)
        return psd_fail(PSD_EINVAL, "ticket %" PRIu64 " belongs to another table", id);
    *out = ticket;
    return 0;
}

static void retire_locked(psd_cache *cache, psd_cache_ticket *ticket)
{
    if (ticket->workspace)
        psd_workspace_put(cache, ticket->workspace);
    ticket->workspace = NULL;
    if (cache->ahead == ticket)
        cache->ahead = TAILQ_NEXT(ticket, in_cache);
    if (ticket->ended)
        TAILQ_REMOVE(&cache->ended, ticket, among_ended);
    TAILQ_REMOVE(&ticket->table->tickets, ticket, in_table);
    TAILQ_REMOVE(&cache->tickets, ticket, in_cache);
    TAILQ_INSERT_HEAD(&cache->spare, ticket, in_cache);
}

void psd_ticket_end_locked(psd_cache_ticket *ticket)
{
    psd_cache *cache = ticket->table->cache;
    ticket->closing = ticket->ended = true;
    TAILQ_INSERT_TAIL(&cache->ended, ticket, among_ended);
    cache->open_tickets--;
    cache->progress++;
    if (!ticket->workspace && ticket != cache->placing)
        retire_locked(cache, ticket);
}

/* The caller may reuse the keys' memory afterwards, so a plan under way is waited for. */
int psd_ticket_release(psd_cache_ticket *ticket)
{
    psd_cache *cache = ticket->table->cache;
    psd_lock(cache);
    ticket->closing = true;
    while (cache->planning == ticket)
        psd_await_news_locked(cache);
    bool reading = ticket->workspace && !ticket->keys_gone;
    psd_unlock(cache);
    int rc = reading ? psd_await(cache, ticket->indexed, NULL) : 0;
    psd_lock(cache);
    ticket->closing = false;
    if (rc == 0)
        psd_ticket_end_locked(ticket);
    psd_unlock_and_tell(cache);
    return rc;
}

static int await_device(psd_cache *cache, psd_cache_ticket *ticket)
{
    PSD_TRY(psd_await(cache, ticket->used, NULL));
    PSD_TRY(psd_await(cache, ticket->ready, NULL));
    return psd_await(cache, ticket->indexed, NULL);
}

/* The ticket that ended after `after`, or first. Only the baton's holder removes those. */
static psd_cache_ticket *next_ended(psd_cache *cache, const psd_cache_ticket *after)
{
    psd_lock(cache);
    psd_cache_ticket *ticket = after ? TAILQ_NEXT(after, among_ended) : TAILQ_FIRST(&cache->ended);
    if (ticket && ticket == cache->placing)
        ticket = TAILQ_NEXT(ticket, among_ended);
    psd_unlock(cache);
    return ticket;
}

static void retire(psd_cache *cache, psd_cache_ticket *ticket)
{
    psd_lock(cache);
    retire_locked(cache, ticket);
    psd_unlock(cache);
}

void psd_tickets_retire(psd_cache *cache)
{
    psd_backend *backend = cache->backend;
    psd_cache_ticket *running = NULL;
    psd_cache_ticket *ticket;
    for (int passed = 0; passed < MOST_RUNNING && (ticket = next_ended(cache, running));) {
        if (PSD_CALL(backend, done, ticket->used) > 0 &&
            PSD_CALL(backend, done, ticket->ready) > 0 &&
            PSD_CALL(backend, done, ticket->indexed) > 0) {
            retire(cache, ticket);
        } else {
            running = ticket;
            passed++;
        }
    }
}

int psd_tickets_await_ended(psd_cache *cache)
{
    psd_cache_ticket *ticket = next_ended(cache, NULL);
    if (!ticket)
        return 0;
    PSD_TRY(await_device(cache, ticket));
    retire(cache, ticket);
    return 1;
}

static void unplace_locked(psd_cache *cache, psd_cache_ticket *ticket)
{
    ticket->placed = false;
    if (!cache->ahead || ticket->id < cache->ahead->id)
        cache->ahead = ticket;
}

/* Takes the pins of all the table's tickets, once their kernels are done. */
int psd_tickets_revoke(psd_cache_table *table)
{
    psd_cache *cache = table->cache;
    int rc = 0;
    psd_lock(cache);
    psd_cache_ticket *ticket;
    TAILQ_FOREACH (ticket, &table->tickets, in_table) {
        if (rc < 0 || !ticket->placed)
            continue;
        while (cache->active == ticket)
            psd_await_news_locked(cache);
        unplace_locked(cache, ticket);
        psd_unlock(cache);
        rc = psd_await(cache, ticket->used, NULL);
        psd_lock(cache);
        ticket->placed = rc < 0;
    }
    psd_unlock(cache);
    return rc;
}

/* Sends the newest ticket that can be planned again back to the queue. Only a caller does this. */
int psd_tickets_yield_workspace(psd_cache *cache)
{
    psd_cache_ticket *newest;
    psd_lock(cache);
    TAILQ_FOREACH_REVERSE (newest, &cache->tickets, psd_ticket_list, in_cache)
        if (newest->workspace && !newest->keys_gone && !newest->ended && newest != cache->placing)
            break;
    psd_unlock(cache);
    if (!newest)
        return 0;
    PSD_TRY(await_device(cache, newest));
    psd_lock(cache);
    psd_workspace_put(cache, newest->workspace);
    newest->workspace = NULL;
    unplace_locked(cache, newest);
    psd_unlock(cache);
    return 1;
}

uint32_t psd_tickets_pinned_age(psd_cache_table *table)
{
    uint64_t age = 0;
    psd_lock(table->cache);
    const psd_cache_ticket *ticket;
    TAILQ_FOREACH (ticket, &table->tickets, in_table)
        if (ticket->placed)
            age = PSD_MAX(age, table->levels[PSD_DEVICE].clock - ticket->stamp);
    psd_unlock(table->cache);
    return (uint32_t)PSD_MIN(age, UINT32_MAX);
}

/* False if the caller waits for this ticket, and the device is done with the one before it. */
bool psd_ticket_has_time(psd_cache_ticket *ticket, psd_effort effort)
{
    psd_cache *cache = ticket->table->cache;
    psd_lock(cache);
    const bool awaited = effort == PSD_NEEDED || cache->wanted == ticket;
    const psd_cache_ticket *earlier = TAILQ_PREV(ticket, psd_ticket_list, in_table);
    psd_unlock(cache);
    return !awaited || (earlier && PSD_CALL(cache->backend, done, earlier->used) == 0);
}

/* Removes them all. After a failure, the device may still be using their memory. */
int psd_tickets_close(psd_cache_table *table)
{
    psd_cache *cache = table->cache;
    int rc = 0;
    psd_lock(cache);
    for (psd_cache_ticket *ticket; (ticket = TAILQ_FIRST(&table->tickets));) {
        if (rc == 0) {
            psd_unlock(cache);
            rc = await_device(cache, ticket);
            psd_lock(cache);
        }
        cache->open_tickets -= !ticket->ended;
        retire_locked(cache, ticket);
    }
    psd_unlock(cache);
    return rc;
}

void psd_tickets_free_spare(psd_cache *cache)
{
    for (psd_cache_ticket *ticket; (ticket = TAILQ_FIRST(&cache->spare));) {
        TAILQ_REMOVE(&cache->spare, ticket, in_cache);
        destroy(cache, ticket);
    }
}
