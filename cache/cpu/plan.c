/* plan.c: builds a plan on the CPU: checks the bags, and gathers their keys for group.c. */
#include "cache/cpu/group.h"

#define BAG_GRAIN 8192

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

static void start_bags(void *context, size_t begin, size_t end)
{
    psd_plan plan = *(const psd_plan *)context;
    psd_plan_head head = {.offsets_32 = plan.head->offsets_32,
                          .no_last_offset = plan.head->no_last_offset};
    plan.head = &head; /* copies, which no store below can alias */
    for (uint32_t s = psd_cpu_slot_of_bag(&plan, begin); plan.slots[s].first_bag < end; s++) {
        const psd_plan_slot slot[2] = {plan.slots[s], plan.slots[s + 1]};
        const uint32_t last = PSD_MIN((uint32_t)end, slot[1].first_bag);
        uint32_t bag = PSD_MAX((uint32_t)begin, slot->first_bag);
        bool good = true;
        psd_run uses;
        for (; !slot->offsets && bag < last; bag++) /* which leaves nothing to check */
            psd_plan_bag(&plan, slot, bag - slot->first_bag, &uses);
        for (; bag < last; bag++)
            good &= psd_plan_bag(&plan, slot, bag - slot->first_bag, &uses);
        if (!good)
            blame(context, s + 1);
    }
}

/* A loop over a bag's uses would end in a mispredicted branch. So each bag marks its first use,
 * over the marks of empty bags, and a use belongs to the latest mark. */
PSD_VECTORISED static void gather(void *context, size_t begin, size_t end)
{
    const psd_grouping *grouping = context;
    const psd_plan plan = *grouping->plan;
    const psd_plan_head head = *plan.head;
    uint32_t bag;
    PSD_BISECT(bag, head.bag_count, plan.bag_starts[bag + 1] > begin);
    const uint32_t first_bag = bag;
    uint32_t marks[PSD_MOST_BLOCK_USES];
    memset(marks, 0, (end - begin) * sizeof *marks);
    while (plan.bag_starts[++bag] < end)
        marks[plan.bag_starts[bag] - begin] = bag;

    bag = first_bag;
    for (uint32_t use = (uint32_t)begin, s = psd_cpu_slot_of_bag(&plan, bag); use < end; s++) {
        const psd_plan_slot slot = plan.slots[s];
        const uint32_t to_source = (s << head.bag_bits) - slot.first_bag;
        for (uint32_t last = PSD_MIN((uint32_t)end, plan.slots[s + 1].first_use); use < last;
             use++) {
            bag = PSD_MAX(bag, marks[use - begin]);
            plan.keys[use] = psd_slot_key(&head, &slot, psd_slot_id(&head, &slot, use));
            plan.sources[use] = to_source + bag;
            if (plan.scales)
                psd_plan_weigh(&plan, &slot, use);
        }
    }
    psd_group_block(grouping, begin, end);
}

static void weigh_means(void *context, size_t begin, size_t end)
{
    const psd_plan plan = *(const psd_plan *)context;
    const psd_plan_slot *slot = plan.slots + psd_cpu_slot_of_bag(&plan, begin);
    for (size_t bag = begin; bag < end; bag++) {
        while (slot[1].first_bag <= bag)
            slot++;
        if (slot->is_mean)
            psd_plan_weigh_mean(&plan, (psd_run){plan.bag_starts[bag], plan.bag_starts[bag + 1]});
    }
}

int psd_cpu_plan(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                 const psd_plan_head *head, psd_event *after, psd_event *planned)
{
    (void)planner;
    (void)after;
    (void)planned;
    psd_pool *pool = psd_cpu_pool(backend);
    psd_plan_report *report = &plan->head->report;
    memcpy(plan->head, head, psd_plan_head_bytes(head->slot_count));
    *report = (psd_plan_report){0};
    measure(plan);
    /* Faulty offsets could give two bags the same uses, so all are checked before any is read. */
    if (!report->fault)
        psd_pool_run(pool, head->bag_count, BAG_GRAIN, start_bags, (void *)plan);
    if (report->fault) {
        report->uses = 0;
        return 0;
    }
    psd_grouping grouping = psd_grouping_of(plan, psd_pool_threads(pool));
    psd_pool_run(pool, report->uses, grouping.block_uses, gather, &grouping);
    psd_group_finish(&grouping, pool);
    if (plan->shape.traits & PSD_PLAN_MEANS)
        psd_pool_run(pool, head->bag_count, BAG_GRAIN, weigh_means, (void *)plan);
    return 0;
}
