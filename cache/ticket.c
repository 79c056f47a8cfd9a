/* ticket.c: the life of a ticket: queued, planned, placed, ended, and retired once the device is
 * done with it. Retired tickets are reused, so a pointer to one's event never dangles. */
#include <inttypes.h>
#include <stdlib.h>

#include "cache/state.h"

static void destroy(psd_cache *cache, psd_cache_ticket *ticket)
{
    psd_event *events[] = {ticket->input, ticket->indexed, ticket->ready, ticket->used};
    for (size_t i = 0; i < PSD_COUNT_OF(events); i++)
        if (events[i])
            PSD_CALL(cache->backend, event_close, events[i]);
    free(ticket->head);
    free(ticket);
}

static int obtain(psd_cache *cache, psd_cache_ticket **out)
{
    psd_lock(cache);
    psd_cache_ticket *ticket = cache->spare;
    if (ticket)
        cache->spare = ticket->next;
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

static void shelve_locked(psd_cache *cache, psd_cache_ticket *ticket)
{
    ticket->next = cache->spare;
    cache->spare = ticket;
}

/* The link that leads to the ticket; for NULL, the list's end. */
static psd_cache_ticket **link_to(psd_cache *cache, const psd_cache_ticket *ticket)
{
    psd_cache_ticket **link = &cache->tickets;
    while (*link != ticket)
        link = &(*link)->next;
    return link;
}

int psd_ticket_open(psd_cache_table *table, const psd_batch *batch, psd_stream stream, bool merged,
                    psd_cache_ticket **out)
{
    psd_cache *cache = table->cache;
    psd_cache_ticket *ticket;
    PSD_TRY(obtain(cache, &ticket));
    ticket->next = NULL;
    ticket->table = table;
    ticket->merged = ticket->counted = merged;
    ticket->uncounted = 0;
    ticket->placed = ticket->keys_gone = ticket->closing = ticket->ended = false;
    ticket->error.code = 0;
    int rc = psd_batch_describe(ticket, batch);
    if (rc == 0)
        rc = PSD_CALL(cache->backend, record, ticket->input, stream);

    psd_lock(cache);
    if (rc == 0)
        rc = psd_error_raise(&cache->broken);
    if (rc == 0 && !merged && cache->open_tickets >= PSD_MAX_TICKETS)
        rc = psd_fail(PSD_EINVAL, "%d tickets are open, which is the limit; push or release them",
                      PSD_MAX_TICKETS);
    if (rc < 0) {
        shelve_locked(cache, ticket);
    } else {
        ticket->id = ++cache->last_id;
        cache->open_tickets++;
        *link_to(cache, NULL) = *out = ticket;
    }
    psd_unlock_and_tell(cache);
    return rc;
}

int psd_ticket_find(psd_cache_table *table, psd_ticket id, psd_cache_ticket **out)
{
    psd_lock(table->cache);
    psd_cache_ticket *ticket = table->cache->tickets;
    while (ticket && ticket->id != id)
        ticket = ticket->next;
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
    *link_to(cache, ticket) = ticket->next;
    shelve_locked(cache, ticket);
}

void psd_ticket_end_locked(psd_cache_ticket *ticket)
{
    psd_cache *cache = ticket->table->cache;
    ticket->closing = ticket->ended = true;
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

/* The first ended ticket after `after`, or of all. Only the baton's holder removes those. */
static psd_cache_ticket *next_ended(psd_cache *cache, const psd_cache_ticket *after)
{
    psd_lock(cache);
    psd_cache_ticket *ticket = after ? after->next : cache->tickets;
    while (ticket && (!ticket->ended || ticket == cache->placing))
        ticket = ticket->next;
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
    for (psd_cache_ticket *ticket; (ticket = next_ended(cache, running));) {
        if (PSD_CALL(backend, done, ticket->used) > 0 &&
            PSD_CALL(backend, done, ticket->ready) > 0 &&
            PSD_CALL(backend, done, ticket->indexed) > 0)
            retire(cache, ticket);
        else
            running = ticket;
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

/* Takes the pins of all the table's tickets, once their kernels are done. */
int psd_tickets_revoke(psd_cache_table *table)
{
    psd_cache *cache = table->cache;
    int rc = 0;
    psd_lock(cache);
    for (psd_cache_ticket *ticket = cache->tickets; ticket && rc == 0; ticket = ticket->next) {
        if (ticket->table != table || !ticket->placed)
            continue;
        while (cache->active == ticket)
            psd_await_news_locked(cache);
        ticket->placed = false;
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
    psd_cache_ticket *newest = NULL;
    psd_lock(cache);
    for (psd_cache_ticket *ticket = cache->tickets; ticket; ticket = ticket->next)
        if (ticket->workspace && !ticket->keys_gone && !ticket->ended && ticket != cache->placing)
            newest = ticket;
    psd_unlock(cache);
    if (!newest)
        return 0;
    PSD_TRY(await_device(cache, newest));
    psd_lock(cache);
    psd_workspace_put(cache, newest->workspace);
    newest->workspace = NULL;
    newest->placed = false;
    psd_unlock(cache);
    return 1;
}

uint32_t psd_tickets_pinned_age(psd_cache_table *table)
{
    uint64_t age = 0;
    psd_lock(table->cache);
    for (psd_cache_ticket *ticket = table->cache->tickets; ticket; ticket = ticket->next)
        if (ticket->table == table && ticket->placed)
            age = PSD_MAX(age, table->levels[PSD_DEVICE].clock - ticket->stamp);
    psd_unlock(table->cache);
    return (uint32_t)PSD_MIN(age, UINT32_MAX);
}

/* Removes them all. After a failure, the device may still be using their memory. */
int psd_tickets_close(psd_cache_table *table)
{
    psd_cache *cache = table->cache;
    int rc = 0;
    psd_lock(cache);
    for (psd_cache_ticket *ticket = cache->tickets, *next; ticket; ticket = next) {
        if (ticket->table == table && rc == 0) {
            psd_unlock(cache);
            rc = await_device(cache, ticket);
            psd_lock(cache);
        }
        next = ticket->next;
        if (ticket->table == table) {
            cache->open_tickets -= !ticket->ended;
            retire_locked(cache, ticket);
        }
    }
    psd_unlock(cache);
    return rc;
}

void psd_tickets_free_spare(psd_cache *cache)
{
    for (psd_cache_ticket *ticket; (ticket = cache->spare);) {
        cache->spare = ticket->next;
        destroy(cache, ticket);
    }
}
