/* cpu.h: the parts of the CPU backend. It also runs every client's host cache. */
#ifndef PSD_CACHE_CPU_CPU_H
#define PSD_CACHE_CPU_CPU_H

#include "cache/backend.h"
#include "core/pool.h"

#define PSD_CPU_AHEAD 32   /* random visits that a loop asks memory for before it needs them */
#define PSD_CPU_GRAIN 2048 /* and that a thread takes at a time */

typedef struct psd_cpu {
    psd_backend base;
    psd_pool *pool;
} psd_cpu;

PSD_INLINE psd_pool *psd_cpu_pool(psd_backend *backend)
{
    return ((psd_cpu *)backend)->pool;
}

/* Runs `early` for each i in [begin, end), and `late` for it PSD_CPU_AHEAD turns afterwards. */
#define PSD_STAGGER(i, begin, end, early, late)                                                    \
    for (size_t i##_turn = (begin); i##_turn < (end) + PSD_CPU_AHEAD; i##_turn++) {                \
        size_t i = i##_turn;                                                                       \
        if ((i) < (end))                                                                           \
            (early);                                                                               \
        (i) -= PSD_CPU_AHEAD;                                                                      \
        if (i##_turn >= (begin) + PSD_CPU_AHEAD)                                                   \
            (late);                                                                                \
    }

/* Sets i to the first number below `count` for which `reached` holds, as it does for all later
 * ones; or else to `count`. */
#define PSD_BISECT(i, count, reached)                                                              \
    for (uint32_t low = 0, high = (count); (i) = low + (high - low) / 2, low < high;)              \
    (reached) ? (high = (i)) : (low = (i) + 1)

PSD_INLINE uint32_t psd_cpu_slot_of_bag(const psd_plan *plan, size_t bag)
{
    uint32_t slot;
    PSD_BISECT(slot, plan->shape.slots, plan->slots[slot + 1].first_bag > bag);
    return slot;
}

int psd_cpu_plan(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                 const psd_plan_head *head, psd_event *after, psd_event *planned);

int psd_cpu_probe(psd_backend *backend, const psd_tier *tier, const psd_plan *plan,
                  psd_plan_report *report);
int psd_cpu_list_misses(psd_backend *backend, const psd_plan *plan, uint32_t first,
                        const psd_roster *roster);
int psd_cpu_choose(psd_backend *backend, const psd_tier *tier, const psd_choice *choice,
                   uint32_t *chosen);
int psd_cpu_admit(psd_backend *backend, const psd_tier *tier, const psd_plan *plan, uint32_t first,
                  const psd_roster *roster, const uint8_t *uses);
int psd_cpu_locate(psd_backend *backend, const psd_tier *tier, const psd_roster *roster);
int psd_cpu_reindex(psd_backend *backend, const psd_tier *tier, uint32_t *rows);
int psd_cpu_list_changed(psd_backend *backend, const psd_tier *tier, uint32_t first,
                         const psd_roster *roster, uint32_t *changed);

int psd_cpu_exchange(psd_backend *backend, const psd_tier *tier, const psd_exchange *exchange);
int psd_cpu_ferry(psd_backend *backend, const psd_tier *tier, const psd_roster *roster,
                  uint8_t *stage, bool inward);
int psd_cpu_create(psd_backend *backend, const psd_tier *tier, const psd_roster *roster,
                   const psd_origin *origin);
int psd_cpu_mark_clean(psd_backend *backend, const psd_tier *tier, const psd_roster *roster);

int psd_cpu_pool_rows(psd_backend *backend, const psd_pass *pass, bool existing_only);
int psd_cpu_update(psd_backend *backend, const psd_pass *pass, const psd_rule *rule,
                   uint64_t *skipped);
int psd_cpu_sum(psd_backend *backend, const psd_pass *pass);

int psd_cpu_deal(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                 const psd_plan_head *head, const psd_deal *deal, psd_stream stream);
int psd_cpu_route(psd_backend *backend, const uint64_t *keys, size_t count, uint32_t ranks,
                  int32_t *owners, psd_stream stream);

#endif
