/* plan.c: builds a plan on the CPU. */
#include "cache/cpu/cpu.h"

#define BAG_GRAIN 1024
#define USE_GRAIN 8192
#define RECENT_BITS 13
#define USES_PER_SORTER 32768

static void blame(const psd_plan *plan, uint32_t fault)
{
    psd_atomic_cas(&plan->head->report.fault, 0, fault);
}

static void measure(const psd_plan *plan)
{
    psd_plan_head *head = plan->head;
    uint64_t total = 0;
    for (uint32_t s = 0; s < head->slot_count; s++) {
        uint64_t uses;
        if (!psd_slot_measure(head, &plan->slots[s], &uses))
            blame(plan, s + 1);
        plan->slots[s].first_use = (uint32_t)total;
        total += uses;
    }
    if (total > head->key_count)
        blame(plan, PSD_FAULT_KEY_COUNT);
    head->report.uses = (uint32_t)total;
    plan->slots[head->slot_count].first_use = (uint32_t)total;
    plan->bag_starts[head->bag_count] = (uint32_t)total;
}

/* Faulty offsets could give two bags the same uses, so all are checked before any is gathered. */
static bool check_bags(const psd_plan *plan)
{
    for (uint32_t s = 0; s < plan->head->slot_count; s++)
        for (uint32_t bag = 0; bag < plan->slots[s].bags; bag++) {
            psd_run uses;
            if (!psd_plan_bag(plan, &plan->slots[s], bag, &uses)) {
                blame(plan, s + 1);
                return false;
            }
        }
    return true;
}

static void gather(void *context, size_t begin, size_t end)
{
    const psd_plan plan = *(const psd_plan *)context;
    const psd_plan_head head = *plan.head;
    for (uint32_t s = 0; s < head.slot_count && plan.slots[s].first_bag < end; s++) {
        const psd_plan_slot slot = plan.slots[s];
        uint32_t last = PSD_MIN((uint32_t)end, slot.first_bag + slot.bags);
        for (uint32_t bag = PSD_MAX((uint32_t)begin, slot.first_bag); bag < last; bag++) {
            psd_run uses = {plan.bag_starts[bag], plan.bag_starts[bag + 1]};
            uint32_t source = s << head.bag_bits | (bag - slot.first_bag);
            for (uint32_t use = uses.begin; use < uses.end; use++)
                psd_plan_gather(&plan, &head, &slot, source, use);
            if (slot.is_mean)
                psd_plan_weigh_mean(&plan, uses);
        }
    }
}

static void clear_cells(void *context, size_t begin, size_t end)
{
    const psd_plan *plan = context;
    memset((uint32_t *)plan->temporary + begin, 0, (end - begin) * sizeof(uint32_t));
}

/* Most repeats of a key are near each other. A small table that forgets on collision finds those
 * without a branch, and only the rest go to the shared set. */
static void elect(void *context, size_t begin, size_t end)
{
    const psd_plan plan = *(const psd_plan *)context;
    const psd_plan_head head = *plan.head;
    const uint64_t *keys = plan.keys + begin;
    uint32_t *leaders = plan.leaders + begin;
    uint16_t recent[1 << RECENT_BITS] = {0};
    uint16_t earlier[USE_GRAIN];
    uint16_t firsts[USE_GRAIN + 1];
    size_t count = 1;
    firsts[0] = earlier[0] = 0;
    for (size_t i = 1; i < end - begin; i++) {
        uint16_t *seen = &recent[psd_key_hash(keys[i]) >> (64 - RECENT_BITS)];
        uint16_t repeats = (uint16_t) - (keys[*seen] == keys[i]);
        *seen = earlier[i] = (uint16_t)((*seen & repeats) | (i & ~repeats));
        firsts[count] = (uint16_t)i;
        count += !repeats;
    }
    const uint32_t *cells = plan.temporary;
    PSD_STAGGER(n, 0, count, psd_prefetch_line(cells + psd_plan_home(&plan, keys[firsts[n]])),
                leaders[firsts[n]] = psd_plan_elect(&plan, &head, (uint32_t)begin + firsts[n]))
    for (size_t i = 0; i < end - begin; i++)
        leaders[i] = leaders[earlier[i]];
}

/* A counting sort of the uses whose leaders lie in [begin, end). It reads all leaders to find
 * them, which is cheap: a key's uses mostly share a slot, so the test is predictable. */
static void sort(void *context, size_t begin, size_t end)
{
    const psd_plan plan = *(const psd_plan *)context;
    const uint32_t uses = plan.head->report.uses;
    const uint32_t first = (uint32_t)begin;
    const uint32_t span = (uint32_t)(end - begin);
    memset(plan.runs + first, 0, span * sizeof *plan.runs);
    uint32_t position = 0;
    psd_run mine = {uses, 0};
    for (uint32_t use = 0; use < uses; use++) {
        uint32_t leader = plan.leaders[use];
        position += leader < first;
        if (leader - first < span) {
            plan.runs[leader].end++;
            mine = (psd_run){PSD_MIN(mine.begin, use), use + 1};
        }
    }
    for (psd_run *run = plan.runs + first; run < plan.runs + end; run++) {
        uint32_t count = run->end;
        *run = (psd_run){position, position};
        position += count;
    }
    for (uint32_t use = mine.begin; use < mine.end; use++) {
        uint32_t leader = plan.leaders[use];
        if (leader - first < span) {
            uint32_t at = plan.runs[leader].end++;
            plan.sorted_leaders[at] = leader;
            plan.sorted_tags[at] = plan.tags[use];
        }
    }
    for (; end == uses && position < uses; position++)
        plan.sorted_leaders[position] = plan.shape.keys;
}

int psd_cpu_plan(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                 const psd_plan_head *head, psd_event *after, psd_event *planned)
{
    (void)planner;
    (void)after;
    (void)planned;
    psd_pool *pool = psd_cpu_pool(backend);
    void *context = (void *)plan;
    memcpy(plan->head, head, psd_plan_head_bytes(head->slot_count));
    plan->head->report = (psd_plan_report){0};
    measure(plan);
    if (plan->head->report.fault || !check_bags(plan)) {
        plan->head->report.uses = 0;
        return 0;
    }
    uint32_t uses = plan->head->report.uses;
    psd_pool_run(pool, head->bag_count, BAG_GRAIN, gather, context);
    psd_pool_run(pool, psd_plan_cells(plan->shape), 16 * (size_t)USE_GRAIN, clear_cells, context);
    psd_pool_run(pool, uses, USE_GRAIN, elect, context);
    if (plan->shape.traits & PSD_PLAN_SORTED) {
        size_t share = psd_div_up(uses, psd_pool_threads(pool));
        psd_pool_run(pool, uses, PSD_MAX(share, USES_PER_SORTER), sort, context);
    }
    return 0;
}
