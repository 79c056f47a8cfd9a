/* budget.c: shares each level's bytes among the tables and the scratch.
 *
 * A level grows when it would otherwise evict. Once the budget is spent, a table takes from one
 * that holds more than twice as much, but leaves it room for a few batches. Only a batch that
 * cannot otherwise run takes more. */
#include <inttypes.h>

#include "cache/footprint.h"
#include "cache/state.h"

/* Shares of a level's size. It takes the first from others at once, since they must index anew.
 * Room below the second is left to the scratch, which comes and goes. */
#define TAKEN_SHARE 4
#define SPARE_SHARE 64

#define BATCHES_KEPT 5

static const char *const names[PSD_LEVELS] = {"device", "host"};

static psd_budget *budget_of(const psd_level *level)
{
    return &level->table->cache->budgets[level->which];
}

static uint64_t bytes_of(const psd_level *level)
{
    return psd_level_bytes(level, level->tier.capacity);
}

uint64_t psd_budget_room(const psd_budget *budget)
{
    return budget->usable - PSD_MIN(budget->usable, budget->rows_bytes + budget->scratch_bytes);
}

/* The system would not give these bytes, so others hold more than the budget counted on. */
void psd_budget_refused(psd_budget *budget, uint64_t bytes)
{
    budget->usable = budget->rows_bytes + budget->scratch_bytes + bytes / 2;
}

int psd_budget_too_small(psd_cache_table *table, int which, uint32_t rows, uint64_t scratch_bytes)
{
    psd_budget *budget = &table->cache->budgets[which];
    uint64_t bytes = psd_footprint_rows(table->levels[which].tier.layout, rows) +
                     budget->scratch_bytes + scratch_bytes;
    if (budget->usable < budget->limit) {
        budget->usable = budget->limit;
        return psd_fail(PSD_ENOMEM,
                        "the batch needs %" PRIu64 " bytes of %s memory, and that "
                        "much is not free",
                        bytes, names[which]);
    }
    return psd_fail(PSD_ETOOSMALL,
                    "the batch needs %" PRIu64 " bytes of %s cache for %u keys and its scratch, but"
                    " the budget is %" PRIu64 "; raise %s_cache_bytes, or use smaller batches",
                    bytes, names[which], rows, budget->limit, names[which]);
}

static uint64_t bytes_kept(const psd_level *donor, const psd_level *taker, psd_effort effort)
{
    if (effort == PSD_NEEDED)
        return 0;
    uint64_t kept =
        psd_footprint_rows(donor->tier.layout, (size_t)BATCHES_KEPT * donor->most_needed);
    if (!taker)
        return kept;
    uint64_t its = bytes_of(donor);
    uint64_t mine = bytes_of(taker) + psd_budget_room(budget_of(taker));
    return its > 2 * mine ? PSD_MAX(kept, (its + mine) / 2) : its;
}

/* Frees up to about `bytes` from the table with the most to spare; 0 if none has any. */
int psd_budget_trim(psd_cache *cache, int which, const psd_level *taker, uint64_t bytes,
                    psd_effort effort)
{
    psd_level *donor = NULL;
    uint64_t most = 0;
    for (psd_cache_table *table = cache->tables; table; table = table->next) {
        psd_level *level = &table->levels[which];
        uint64_t kept = bytes_kept(level, taker, effort);
        if (level != taker && bytes_of(level) > kept + most) {
            donor = level;
            most = bytes_of(level) - kept;
        }
    }
    if (!donor)
        return 0;
    PSD_TRY(psd_level_shrink(donor,
                             psd_level_rows_cut_to(donor, bytes_of(donor) - PSD_MIN(bytes, most))));
    return 1;
}

/* One step towards room for a batch's rows, the cheapest first; 0 if there is none left. */
static int reclaim(psd_level *level, uint64_t bytes)
{
    psd_cache *cache = level->table->cache;
    int rc = 0;
    if (level->which == PSD_DEVICE) {
        rc = psd_workspace_drop_idle(cache);
        if (rc == 0)
            rc = psd_tickets_await_ended(cache);
        if (rc == 0)
            rc = psd_tickets_yield_workspace(cache);
    }
    return rc ? rc : psd_budget_trim(cache, level->which, level, bytes, PSD_NEEDED);
}

static uint64_t bytes_within_reach(const psd_level *level)
{
    return bytes_of(level) + psd_budget_room(budget_of(level));
}

static int make_room(psd_level *level, uint32_t target, uint32_t needed, psd_effort effort)
{
    psd_cache *cache = level->table->cache;
    for (;;) {
        uint64_t reach = bytes_within_reach(level);
        uint64_t target_bytes = psd_level_bytes(level, target);
        uint64_t needed_bytes = psd_level_bytes(level, needed);
        int rc = 0;
        if (reach < target_bytes)
            rc = psd_budget_trim(cache, level->which, level, target_bytes - reach, PSD_FAIR);
        if (rc == 0 && reach < needed_bytes && effort == PSD_NEEDED &&
            needed_bytes <= budget_of(level)->usable)
            rc = reclaim(level, needed_bytes - reach);
        if (rc <= 0)
            return rc;
    }
}

static uint32_t target_for(const psd_level *level, uint64_t wanted)
{
    const uint64_t capacity = level->tier.capacity;
    wanted = PSD_MAX(wanted, capacity + psd_level_step(level));
    if (wanted > psd_level_rows_in(level, bytes_within_reach(level)))
        wanted = PSD_MAX(wanted, capacity + capacity / TAKEN_SHARE);
    return (uint32_t)PSD_MIN(wanted, level->most_rows);
}

/* Grows towards `wanted` places, and fails unless there are `needed`. */
int psd_budget_grow(psd_level *level, uint64_t wanted, uint32_t needed, psd_effort effort)
{
    const uint32_t capacity = level->tier.capacity;
    if (needed > level->most_rows)
        return psd_fail(PSD_ETOOSMALL,
                        "the batch needs %u rows in the %s cache, but the table is limited to %u",
                        needed, names[level->which], level->most_rows);
    level->most_needed = PSD_MAX(level->most_needed, needed);
    if (capacity >= PSD_MIN(wanted, level->most_rows))
        return 0;
    for (;;) {
        const uint32_t target = target_for(level, wanted);
        PSD_TRY(make_room(level, target, needed, effort));
        const uint32_t reached =
            PSD_MIN(target, psd_level_rows_in(level, bytes_within_reach(level)));
        if (reached < needed && effort != PSD_NEEDED)
            return PSD_ECROWDED;
        if (reached < needed)
            return psd_budget_too_small(level->table, level->which, needed, 0);
        if (capacity >= needed && reached < target && reached <= capacity + capacity / SPARE_SHARE)
            return 0;
        int rc = psd_level_extend(level, reached);
        if (rc != PSD_ENOMEM)
            return rc;
        psd_budget_refused(budget_of(level), psd_level_bytes(level, reached) - bytes_of(level));
    }
}
