/* route.c: finds the ranks that own keys, on the CPU. */
#include "cache/cpu/group.h"

int psd_cpu_route(psd_backend *backend, const uint64_t *keys, size_t count, uint32_t ranks,
                  int32_t *owners, psd_stream stream)
{
    (void)backend;
    (void)stream;
    for (size_t i = 0; i < count; i++)
        owners[i] = (int32_t)psd_key_rank(keys[i], ranks);
    return 0;
}

int psd_cpu_deal(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                 const psd_plan_head *head, const psd_deal *deal, psd_stream stream)
{
    psd_cpu_plan(backend, planner, plan, head, NULL, NULL);
    const psd_plan_report report = *deal->report = plan->head->report;
    const uint64_t *keys = psd_group_keys(plan);
    uint32_t *places = plan->places;
    psd_cpu_route(backend, keys, report.distinct, deal->ranks, (int32_t *)places, stream);
    uint32_t next[PSD_PARTITIONS] = {0};
    for (uint32_t i = 0; i < report.distinct; i++)
        next[places[i]]++;
    for (uint32_t rank = 0, first = 0; rank < deal->ranks; rank++) {
        const uint32_t count = next[rank];
        deal->counts[rank] = report.fault ? -1 : (int64_t)count;
        next[rank] = first;
        first += count;
    }
    for (uint32_t i = 0; i < report.distinct; i++) {
        places[i] = next[places[i]]++;
        deal->keys[places[i]] = keys[i];
    }
    return 0;
}
