/* workspace.c: device memory for plans, reused from ticket to ticket. */
#include <stdlib.h>

#include "cache/state.h"

#define MOST_IDLE_USES PSD_MAX_TICKETS /* of others, after which an idle workspace is freed */

size_t psd_workspace_bytes(psd_cache *cache, psd_plan_shape shape)
{
    psd_plan measured;
    return psd_plan_lay_out(shape, PSD_CALL(cache->backend, temporary_bytes, shape.keys), NULL,
                            &measured);
}

void psd_workspace_shape(psd_cache *cache, psd_workspace *workspace, psd_plan_shape shape)
{
    psd_plan_lay_out(shape, PSD_CALL(cache->backend, temporary_bytes, shape.keys),
                     workspace->memory, &workspace->plan);
}

void psd_workspace_fini(psd_cache *cache, psd_workspace *workspace)
{
    if (workspace->planner)
        PSD_CALL(cache->backend, planner_close, workspace->planner);
    if (workspace->memory)
        PSD_CALL(cache->backend, free, PSD_MEMORY_DEVICE, workspace->memory);
    *workspace = (psd_workspace){0};
}

int psd_workspace_init(psd_cache *cache, size_t bytes, psd_workspace *workspace)
{
    *workspace = (psd_workspace){.bytes = bytes};
    int rc = PSD_CALL(cache->backend, planner_open, &workspace->planner);
    if (rc == 0)
        rc = PSD_CALL(cache->backend, alloc, PSD_MEMORY_DEVICE, bytes, &workspace->memory);
    if (rc < 0)
        psd_workspace_fini(cache, workspace);
    return rc;
}

static void destroy(psd_cache *cache, psd_workspace *workspace)
{
    cache->budgets[PSD_DEVICE].scratch_bytes -= workspace->bytes;
    psd_workspace_fini(cache, workspace);
    free(workspace);
}

static int create(psd_cache *cache, size_t bytes, psd_workspace **out)
{
    psd_workspace *workspace = malloc(sizeof *workspace);
    if (!workspace)
        return psd_fail(PSD_ENOMEM, "no memory for a batch's plan");
    int rc = psd_workspace_init(cache, bytes, workspace);
    if (rc < 0) {
        free(workspace);
        return rc;
    }
    cache->budgets[PSD_DEVICE].scratch_bytes += bytes;
    *out = workspace;
    return 0;
}

void psd_workspace_put(psd_cache *cache, psd_workspace *workspace)
{
    workspace->idle_since = cache->workspace_uses++;
    TAILQ_INSERT_HEAD(&cache->idle, workspace, among_idle);
}

static bool drop_idle(psd_cache *cache, uint64_t least_idle_uses)
{
    psd_workspace *oldest = TAILQ_LAST(&cache->idle, psd_workspace_list);
    if (!oldest || cache->workspace_uses - oldest->idle_since < least_idle_uses)
        return false;
    TAILQ_REMOVE(&cache->idle, oldest, among_idle);
    destroy(cache, oldest);
    return true;
}

bool psd_workspace_drop_idle(psd_cache *cache)
{
    return drop_idle(cache, 0);
}

/* With `bytes`, any that holds them without much waste; otherwise one of just this shape. */
static bool take_idle(psd_cache *cache, psd_plan_shape shape, size_t bytes, psd_workspace **out)
{
    psd_workspace *idle;
    TAILQ_FOREACH (idle, &cache->idle, among_idle) {
        if (bytes ? bytes <= idle->bytes && idle->bytes <= 2 * bytes
                  : memcmp(&idle->plan.shape, &shape, sizeof shape) == 0) {
            TAILQ_REMOVE(&cache->idle, idle, among_idle);
            *out = idle;
            return true;
        }
    }
    return false;
}

/* Plans ahead of time may take half of the budget. */
static bool is_modest(const psd_budget *budget, size_t bytes)
{
    return budget->scratch_bytes + bytes <= budget->usable / 2;
}

/* One step towards room for a plan, the cheapest first; 0 if there is none left to take. */
static int make_room(psd_cache *cache, size_t bytes, psd_effort effort)
{
    const psd_budget *budget = &cache->budgets[PSD_DEVICE];
    if (effort == PSD_SPARE || bytes > budget->usable)
        return 0;
    if (psd_workspace_drop_idle(cache))
        return 1;
    uint64_t lack = bytes - PSD_MIN(bytes, psd_budget_room(budget));
    int rc =
        is_modest(budget, bytes) ? psd_budget_trim(cache, PSD_DEVICE, NULL, lack, PSD_FAIR) : 0;
    if (rc == 0)
        rc = psd_tickets_await_ended(cache);
    if (rc == 0 && effort == PSD_NEEDED)
        rc = psd_tickets_yield_workspace(cache);
    if (rc == 0 && effort == PSD_NEEDED)
        rc = psd_budget_trim(cache, PSD_DEVICE, NULL, lack, PSD_NEEDED);
    return rc;
}

static int obtain(psd_cache_ticket *ticket, size_t bytes, psd_effort effort, psd_workspace **out)
{
    psd_cache *cache = ticket->table->cache;
    psd_budget *budget = &cache->budgets[PSD_DEVICE];
    while (!take_idle(cache, ticket->batch.shape, bytes, out)) {
        if (bytes <= psd_budget_room(budget) &&
            (effort == PSD_NEEDED || is_modest(budget, bytes))) {
            int rc = create(cache, bytes, out);
            if (rc != PSD_ENOMEM)
                return rc;
            psd_budget_refused(budget, bytes);
            continue;
        }
        int rc = make_room(cache, bytes, effort);
        PSD_TRY(rc);
        if (rc == 0 && effort != PSD_NEEDED)
            return PSD_ECROWDED;
        if (rc == 0)
            return psd_budget_too_small(ticket->table, PSD_DEVICE, ticket->batch.head->key_count,
                                        bytes);
    }
    return 0;
}

int psd_workspace_get(psd_cache_ticket *ticket, psd_effort effort, psd_workspace **out)
{
    psd_cache *cache = ticket->table->cache;
    drop_idle(cache, MOST_IDLE_USES);
    if (take_idle(cache, ticket->batch.shape, 0, out))
        return 0;
    PSD_TRY(obtain(ticket, psd_workspace_bytes(cache, ticket->batch.shape), effort, out));
    psd_workspace_shape(cache, *out, ticket->batch.shape);
    return 0;
}
