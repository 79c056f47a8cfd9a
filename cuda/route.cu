/* route.cu: finds the ranks that own keys, and deals a plan's leaders out to them. */
#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"

#define THREADS PSD_PARTITIONS /* each takes a use, and a rank */

static __global__ void route_keys(const uint64_t *keys, size_t count, uint32_t ranks,
                                  int32_t *owners)
{
    size_t i = psd_thread_index();
    if (i < count)
        owners[i] = (int32_t)psd_key_rank(keys[i], ranks);
}

static int route(psd_backend *backend, const uint64_t *keys, size_t count, uint32_t ranks,
                 int32_t *owners, psd_stream stream)
{
    return psd_launch_for(backend, stream, count, route_keys, keys, count, ranks, owners);
}

/* Gives each leader a place among its owner's keys. */
static __global__ void __launch_bounds__(THREADS) count_keys(psd_plan plan, psd_deal deal)
{
    __shared__ uint32_t counts[THREADS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    const uint32_t use = (uint32_t)psd_thread_index();
    const bool leads = psd_use_leads(&plan, use);
    const uint32_t owner = leads ? psd_key_rank(plan.keys[use], deal.ranks) : 0;
    const uint32_t nth = leads ? atomicAdd(&counts[owner], 1) : 0;
    __syncthreads();
    if (const uint32_t count = counts[threadIdx.x])
        counts[threadIdx.x] =
            (uint32_t)atomicAdd((unsigned long long *)deal.counts + threadIdx.x, count);
    __syncthreads();
    if (leads)
        plan.places[use] = counts[owner] + nth;
}

/* Moves those places behind the earlier ranks' keys. */
static __global__ void __launch_bounds__(THREADS) deal_keys(psd_plan plan, psd_deal deal)
{
    using Scan = cub::BlockScan<uint32_t, THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage scan;
    __shared__ uint32_t firsts[THREADS];
    psd_plan_report report = plan.head->report;
    const uint32_t use = (uint32_t)psd_thread_index();
    const bool counted = threadIdx.x < deal.ranks && !report.fault;
    Scan(scan).ExclusiveSum(counted ? (uint32_t)deal.counts[threadIdx.x] : 0, firsts[threadIdx.x],
                            report.distinct);
    __syncthreads();
    if (use == 0)
        *deal.report = report;
    if (use < deal.ranks && report.fault)
        deal.counts[use] = -1;
    if (psd_use_leads(&plan, use)) {
        const uint64_t key = plan.keys[use];
        deal.keys[plan.places[use] += firsts[psd_key_rank(key, deal.ranks)]] = key;
    }
}

static int deal_out(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                    const psd_plan_head *head, const psd_deal *deal, psd_stream stream)
{
    const unsigned blocks = (unsigned)psd_div_up(plan->shape.keys, THREADS);
    PSD_TRY(psd_cuda_plan_on(backend, planner, plan, head, stream));
    PSD_TRY(PSD_CALL(backend, clear, deal->counts, deal->ranks * sizeof *deal->counts, stream));
    PSD_TRY(psd_launch_grid(backend, stream, blocks, THREADS, count_keys, *plan, *deal));
    return psd_launch_grid(backend, stream, blocks, THREADS, deal_keys, *plan, *deal);
}

void psd_cuda_route_ops(psd_backend_ops *ops)
{
    ops->route = route;
    ops->deal = deal_out;
}
