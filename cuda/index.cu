/* index.cu: the phases that read and change the device cache's index. */
#include "cuda/device.cuh"

#define PROBES_PER_BLOCK 512

static __global__ void probe_leaders(psd_tier tier, psd_plan plan, psd_tallies *tallies,
                                     psd_plan_report *report)
{
    __shared__ psd_block_list<PROBES_PER_BLOCK> leaders, misses;
    leaders.start();
    misses.start();
    for (uint32_t i = threadIdx.x; i < PROBES_PER_BLOCK; i += PSD_BLOCK) {
        uint32_t use = blockIdx.x * PROBES_PER_BLOCK + i;
        if (psd_use_leads(&plan, use))
            leaders.add(use);
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < leaders.count; i += PSD_BLOCK) {
        uint32_t leader = leaders.items[i];
        uint32_t place = plan.places[leader] = psd_tier_find(&tier, plan.keys[leader]);
        if (place == PSD_NO_PLACE)
            misses.add(leader);
        else
            psd_tier_touch(&tier, place);
    }
    if (threadIdx.x == 0)
        atomicAdd(&tallies->first, leaders.count);
    misses.claim(&tallies->second);
    for (uint32_t i = threadIdx.x; i < misses.count; i += PSD_BLOCK)
        ((uint32_t *)plan.temporary)[misses.first + i] = misses.items[i];
    if (psd_is_last_block(tallies) && threadIdx.x == 0) {
        psd_plan_report found = plan.head->report;
        found.distinct = atomicExch(&tallies->first, 0);
        found.misses = atomicExch(&tallies->second, 0);
        *report = found;
    }
}

static int probe(psd_backend *backend, const psd_tier *tier, const psd_plan *plan,
                 psd_plan_report *report)
{
    return psd_launch_grid(backend, backend->index_stream,
                           psd_div_up(plan->shape.keys, PROBES_PER_BLOCK), PSD_BLOCK, probe_leaders,
                           *tier, *plan, psd_cuda_of(backend)->tallies, report);
}

static const uint32_t *misses_from(const psd_plan *plan, uint32_t first)
{
    return (const uint32_t *)plan->temporary + first;
}

static __global__ void copy_keys(const uint64_t *keys, const uint32_t *misses, psd_roster roster)
{
    size_t i = psd_thread_index();
    if (i < roster.count)
        roster.keys[i] = keys[misses[i]];
}

static int list_misses(psd_backend *backend, const psd_plan *plan, uint32_t first,
                       const psd_roster *roster)
{
    return psd_launch_for(backend, backend->index_stream, roster->count, copy_keys, plan->keys,
                          misses_from(plan, first), *roster);
}

static __global__ void unlink_occupants(psd_tier tier, psd_plan plan, const uint32_t *misses,
                                        psd_roster roster)
{
    size_t i = psd_thread_index();
    if (i >= roster.count)
        return;
    uint32_t place = plan.places[misses[i]] = roster.places[i];
    if (place != PSD_NO_PLACE)
        psd_tier_unlink(&tier, tier.entries[place], place);
}

static __global__ void link_misses(psd_tier tier, psd_plan plan, const uint32_t *misses,
                                   uint32_t count, const uint8_t *uses)
{
    size_t i = psd_thread_index();
    uint32_t place = i < count ? plan.places[misses[i]] : PSD_NO_PLACE;
    if (place == PSD_NO_PLACE)
        return;
    psd_entry entry = psd_entry_of(plan.keys[misses[i]], psd_mark_now(&tier, uses[i]));
    tier.entries[place] = entry;
    psd_tier_link(&tier, entry, place);
}

static int admit(psd_backend *backend, const psd_tier *tier, const psd_plan *plan, uint32_t first,
                 const psd_roster *roster, const uint8_t *uses)
{
    PSD_TRY(psd_launch_for(backend, backend->index_stream, roster->count, unlink_occupants, *tier,
                           *plan, misses_from(plan, first), *roster));
    return psd_launch_for(backend, backend->index_stream, roster->count, link_misses, *tier, *plan,
                          misses_from(plan, first), roster->count, uses);
}

static __global__ void find_keys(psd_tier tier, psd_roster roster)
{
    size_t i = psd_thread_index();
    if (i < roster.count)
        roster.places[i] = psd_tier_find(&tier, roster.keys[i]);
}

static int locate(psd_backend *backend, const psd_tier *tier, const psd_roster *roster)
{
    return psd_launch_for(backend, backend->index_stream, roster->count, find_keys, *tier, *roster);
}

static __device__ void publish_count(psd_tallies *tallies, uint32_t *count)
{
    if (psd_is_last_block(tallies) && threadIdx.x == 0)
        *count = atomicExch(&tallies->first, 0);
}

static __global__ void link_entries(psd_tier tier, psd_tallies *tallies, uint32_t *rows)
{
    const uint32_t place = (uint32_t)psd_thread_index();
    const psd_entry entry = place < tier.used ? tier.entries[place] : psd_entry{};
    psd_tier_link(&tier, entry, place);
    uint32_t count = __syncthreads_count(psd_mark_uses(entry.mark));
    if (threadIdx.x == 0)
        atomicAdd(&tallies->first, count);
    publish_count(tallies, rows);
}

static int reindex(psd_backend *backend, const psd_tier *tier, uint32_t *rows)
{
    return psd_launch_for(backend, backend->index_stream, tier->used, link_entries, *tier,
                          psd_cuda_of(backend)->tallies, rows);
}

static __global__ void find_changed(psd_tier tier, uint32_t first, psd_roster roster,
                                    psd_tallies *tallies, uint32_t *changed)
{
    __shared__ psd_block_list<PSD_BLOCK> places;
    places.start();
    const uint32_t i = (uint32_t)psd_thread_index();
    if (i < roster.count && psd_tier_changed(&tier, first + i))
        places.add(first + i);
    places.claim(&tallies->first);
    if (threadIdx.x < places.count) {
        uint32_t place = roster.places[places.first + threadIdx.x] = places.items[threadIdx.x];
        roster.keys[places.first + threadIdx.x] = psd_entry_key(tier.entries[place]);
    }
    publish_count(tallies, changed);
}

static int list_changed(psd_backend *backend, const psd_tier *tier, uint32_t first,
                        const psd_roster *roster, uint32_t *changed)
{
    return psd_launch_for(backend, backend->index_stream, roster->count, find_changed, *tier, first,
                          *roster, psd_cuda_of(backend)->tallies, changed);
}

void psd_cuda_index_ops(psd_backend_ops *ops)
{
    ops->probe = probe;
    ops->list_misses = list_misses;
    ops->admit = admit;
    ops->locate = locate;
    ops->reindex = reindex;
    ops->list_changed = list_changed;
}
