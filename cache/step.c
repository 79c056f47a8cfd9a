/* step.c: the calls of a training step: prefetch, pull, push and release. */
#include <inttypes.h>
#include <stdlib.h>

#include "cache/state.h"

int psd_cache_prefetch(psd_cache_table *table, const psd_batch *batch, psd_stream stream,
                       psd_ticket *id)
{
    psd_backend *backend = table->cache->backend;
    PSD_TRY(PSD_CALL(backend, enter, stream));
    psd_cache_ticket *ticket;
    int rc = psd_ticket_open(table, batch, stream, false, &ticket);
    if (rc == 0)
        *id = ticket->id;
    backend->ops->leave(backend);
    return rc;
}

/* With no rule, it is a pull. */
static int queue_pass(psd_cache_ticket *ticket, const psd_rule *rule, psd_stream stream)
{
    psd_cache_table *table = ticket->table;
    psd_backend *backend = table->cache->backend;
    /* The baton's holder may be changing the rest of the tier. */
    const psd_tier *tier = &table->levels[PSD_DEVICE].tier;
    psd_tier rows = {.layout = tier->layout, .stride = tier->stride};
    if (ticket->batch.head->report.distinct)
        rows.rows = table->levels[PSD_DEVICE].region.base;
    psd_pass pass = {&ticket->workspace->plan, ticket->batch.head, ticket->batch.ports, &rows,
                     stream};
    const uint64_t stream_id = PSD_CALL(backend, stream_id, stream);
    if (!ticket->awaited)
        PSD_TRY(PSD_CALL(backend, follow, stream, ticket->ready));
    if (table->last_use && (!stream_id || stream_id != table->last_stream))
        PSD_TRY(PSD_CALL(backend, follow, stream, table->last_use));
    if (rule)
        PSD_TRY(PSD_CALL(backend, update, &pass, rule, table->skipped));
    else
        PSD_TRY(PSD_CALL(backend, pool, &pass, !(ticket->batch.shape.traits & PSD_PLAN_SORTED)));
    table->last_use = ticket->used;
    table->last_stream = stream_id;
    ticket->awaited = true;
    return psd_break(table->cache, PSD_CALL(backend, record, ticket->used, stream));
}

static void let_go(psd_cache_ticket *ticket, bool end)
{
    psd_cache *cache = ticket->table->cache;
    psd_lock(cache);
    cache->active = NULL;
    if (end)
        psd_ticket_end_locked(ticket);
    psd_unlock_and_tell(cache);
}

static int run_pass(psd_cache_ticket *ticket, const psd_rule *rule, psd_stream stream)
{
    PSD_TRY(psd_ticket_hold(ticket));
    int rc = queue_pass(ticket, rule, stream);
    let_go(ticket, rule && rc == 0);
    return rc;
}

static int pull(psd_cache_table *table, psd_ticket id, const psd_matrix *outputs, psd_stream stream)
{
    psd_cache_ticket *ticket;
    PSD_TRY(psd_ticket_find(table, id, &ticket));
    PSD_TRY(psd_batch_ports(table->cache->backend, &table->spec, outputs, NULL, &ticket->batch));
    return run_pass(ticket, NULL, stream);
}

int psd_cache_pull(psd_cache_table *table, psd_ticket ticket, const psd_matrix *outputs,
                   psd_stream stream)
{
    PSD_TRY(psd_call_begin(table->cache, stream));
    return psd_call_end(table->cache, pull(table, ticket, outputs, stream));
}

static int find_part(psd_cache_table *table, const psd_gradient *gradient, psd_cache_ticket **part)
{
    PSD_TRY(psd_ticket_find(table, gradient->ticket, part));
    if (!((*part)->batch.shape.traits & PSD_PLAN_SORTED))
        return psd_fail(PSD_EINVAL, "ticket %" PRIu64 " is for evaluation, and takes no push",
                        gradient->ticket);
    return psd_batch_ports(table->cache->backend, &table->spec, gradient->slots, gradient->slot_ids,
                           &(*part)->batch);
}

/* Several tickets make one batch, whose slots are views of the keys that their plans gathered. */
typedef struct psd_merger {
    psd_cache_ticket *parts[PSD_MAX_TICKETS];
    psd_slot slots[PSD_MAX_SLOTS];
    psd_port ports[PSD_MAX_SLOTS];
    psd_batch batch;
} merger;

static int add_part(merger *m, psd_cache_ticket *part)
{
    if (m->batch.slot_count + part->batch.shape.slots > PSD_MAX_SLOTS)
        return psd_fail(PSD_EINVAL, "the tickets of one push have more than %d slots together",
                        PSD_MAX_SLOTS);
    psd_lock(part->table->cache);
    bool planned = part->keys_gone;
    psd_unlock(part->table->cache);
    if (!planned) {
        PSD_TRY(psd_ticket_hold(part));
        let_go(part, false);
    }
    const psd_plan *plan = &part->workspace->plan;
    const psd_plan_slot *slots = psd_plan_head_slots(part->batch.head);
    for (uint32_t s = 0; s < part->batch.shape.slots; s++) {
        m->ports[m->batch.slot_count] = part->batch.ports[s];
        m->slots[m->batch.slot_count++] = (psd_slot){
            .keys = plan->keys,
            .count = part->batch.head->key_count,
            .offsets = plan->bag_starts + slots[s].first_bag,
            .bags = slots[s].bags,
            .weights = plan->scales,
        };
    }
    m->batch.key_count += part->batch.head->key_count;
    return 0;
}

static int push_merged(psd_cache_table *table, merger *m, const psd_gradient *gradients,
                       size_t count, const psd_rule *rule, psd_stream stream)
{
    psd_cache *cache = table->cache;
    for (size_t i = 0; i < count; i++) {
        PSD_TRY(find_part(table, &gradients[i], &m->parts[i]));
        for (size_t earlier = 0; earlier < i; earlier++)
            if (m->parts[earlier] == m->parts[i])
                return psd_fail(PSD_EINVAL, "ticket %" PRIu64 " is in the push twice",
                                gradients[i].ticket);
    }
    m->batch = (psd_batch){.size = sizeof m->batch, .slots = m->slots, .offsets_32 = true};
    for (size_t i = 0; i < count; i++)
        PSD_TRY(add_part(m, m->parts[i]));

    /* Its keys are there already, so it need not wait for the caller's stream. */
    psd_cache_ticket *merged;
    PSD_TRY(psd_ticket_open(table, &m->batch, cache->backend->index_stream, true, &merged));
    memcpy(merged->batch.ports, m->ports, m->batch.slot_count * sizeof *m->ports);
    int rc = run_pass(merged, rule, stream);
    if (rc < 0) {
        psd_break(cache, psd_ticket_release(merged));
        return rc;
    }
    psd_lock(cache);
    for (size_t i = 0; i < count; i++)
        psd_ticket_end_locked(m->parts[i]);
    psd_unlock_and_tell(cache);
    return 0;
}

static int push(psd_cache_table *table, const psd_gradient *gradients, size_t count,
                const psd_update *update, psd_stream stream)
{
    if (!gradients || count < 1 || count > PSD_MAX_TICKETS)
        return psd_fail(PSD_EINVAL, "a push takes the gradients of 1 to %d tickets",
                        PSD_MAX_TICKETS);
    psd_rule rule;
    PSD_TRY(psd_rule_of(&table->spec, update->optimizer, update->push_number, update->step,
                        &update->options, &rule));
    if (update->sums_only)
        psd_rule_keep_sums(&rule);
    if (count == 1) {
        psd_cache_ticket *ticket;
        PSD_TRY(find_part(table, gradients, &ticket));
        return run_pass(ticket, &rule, stream);
    }
    if (!table->cache->merger && !(table->cache->merger = malloc(sizeof(merger))))
        return psd_fail(PSD_ENOMEM, "no memory to merge tickets");
    return push_merged(table, table->cache->merger, gradients, count, &rule, stream);
}

int psd_cache_push(psd_cache_table *table, const psd_gradient *gradients, size_t count,
                   const psd_update *update, psd_stream stream)
{
    PSD_TRY(psd_call_begin(table->cache, stream));
    return psd_call_end(table->cache, push(table, gradients, count, update, stream));
}

int psd_cache_release(psd_cache_table *table, psd_ticket id)
{
    PSD_TRY(psd_call_begin(table->cache, table->cache->backend->index_stream));
    psd_cache_ticket *ticket;
    int rc = psd_ticket_find(table, id, &ticket);
    return psd_call_end(table->cache, rc < 0 ? rc : psd_ticket_release(ticket));
}
