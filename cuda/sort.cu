/* sort.cu: the second half of a plan. It sorts the uses stably by leader, and finds the runs.
 *
 * Most models' slots are small and share no keys, so that one block can sort a slot by itself. That
 * quick sort reports when it does not apply. Both sorts give every run the same order. */
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/device.cuh"

#define THREADS 1024
#define MOST_ITEMS 17
#define MOST_USES (THREADS * MOST_ITEMS)
#define USE_BITS 15
#define DIGIT_BITS 5
#define WINDOW 4096 /* slots that start within one share a block */

/* Notes whether a run begins or ends at a position of the sorted span. */
static __device__ void bound_run(const psd_plan &plan, psd_run span, uint32_t position)
{
    const uint32_t leader = plan.sorted_leaders[position];
    if (leader == plan.shape.keys)
        return;
    const bool begins = position == span.begin || plan.sorted_leaders[position - 1] != leader;
    const bool ends = position + 1 == span.end || plan.sorted_leaders[position + 1] != leader;
    if (begins && ends)
        plan.runs[leader] = {position, position + 1};
    else if (begins)
        plan.runs[leader].begin = position;
    else if (ends)
        plan.runs[leader].end = position + 1;
}

static __global__ void find_runs(psd_plan plan)
{
    if (psd_thread_index() < plan.shape.keys)
        bound_run(plan, {0, plan.shape.keys}, (uint32_t)psd_thread_index());
}

/* With no temporary memory, it only measures that. */
static cudaError_t radix_sort(psd_plan *plan, psd_stream stream)
{
    return cub::DeviceRadixSort::SortPairs(
        plan->temporary, plan->temporary_bytes, plan->leaders, plan->sorted_leaders, plan->tags,
        plan->sorted_tags, plan->shape.keys, 0, (int)psd_bit_width(plan->shape.keys),
        (cudaStream_t)stream);
}

size_t psd_cuda_sort_bytes(uint32_t keys)
{
    psd_plan plan = {};
    plan.shape.keys = keys;
    radix_sort(&plan, NULL);
    return plan.temporary_bytes;
}

int psd_cuda_sort(psd_backend *backend, const psd_plan *plan, psd_stream stream)
{
    psd_plan copy = *plan;
    PSD_TRY(psd_cuda_check(backend, radix_sort(&copy, stream), "sort keys"));
    return psd_launch_for(backend, stream, plan->shape.keys, find_runs, *plan);
}

template <uint32_t ITEMS> union sort_space {
    using Load = cub::BlockLoad<uint32_t, THREADS, ITEMS, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
    using Sort = cub::BlockRadixSort<uint32_t, THREADS, ITEMS, cub::NullType, DIGIT_BITS, false>;
    typename Load::TempStorage load;
    typename Sort::TempStorage sort;
    uint32_t tags[THREADS * ITEMS];
};

/* An item is a leader above a use, both counted from the span's beginning. False if some leader
 * lies outside. */
template <uint32_t ITEMS> static __device__ bool sort_span(const psd_plan &plan, psd_run span)
{
    using Space = sort_space<ITEMS>;
    extern __shared__ uint4 shared[];
    Space &space = *(Space *)shared;
    const uint32_t none = plan.shape.keys;
    const uint32_t count = span.end - span.begin;
    uint32_t items[ITEMS];
    typename Space::Load(space.load).Load(plan.leaders + span.begin, items, count, none);
    bool strays = false;
#pragma unroll
    for (uint32_t i = 0; i < ITEMS; i++) {
        strays |= items[i] != none && items[i] - span.begin >= count;
        items[i] = PSD_MIN(items[i] - span.begin, count) << USE_BITS | (threadIdx.x * ITEMS + i);
    }
    if (__syncthreads_or(strays))
        return false;
    typename Space::Sort(space.sort)
        .SortBlockedToStriped(items, USE_BITS, USE_BITS + psd_bit_width(count));
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < count; i += THREADS)
        space.tags[i] = plan.tags[span.begin + i];
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < ITEMS; i++) {
        const uint32_t position = span.begin + i * THREADS + threadIdx.x;
        const uint32_t leader = items[i] >> USE_BITS;
        if (position < span.end) {
            plan.sorted_leaders[position] = leader < count ? span.begin + leader : none;
            plan.sorted_tags[position] = space.tags[items[i] % (1U << USE_BITS)];
        }
    }
    __syncthreads();
    for (uint32_t position = span.begin + threadIdx.x; position < span.end; position += THREADS)
        bound_run(plan, span, position);
    return true;
}

static __global__ void __launch_bounds__(THREADS) sort_slots(psd_plan plan, uint32_t *unsorted)
{
    const psd_plan_slot *slot = &plan.slots[blockIdx.x];
    psd_run span = {slot->first_use, 0};
    if (plan.head->report.fault ||
        (blockIdx.x && slot[-1].first_use / WINDOW == span.begin / WINDOW))
        return;
    do
        span.end = (++slot)->first_use;
    while (slot < plan.slots + plan.shape.slots && span.end / WINDOW == span.begin / WINDOW);
    if (span.begin == span.end)
        return;
    const uint32_t items = (span.end - span.begin + THREADS - 1) / THREADS;
    bool sorted = items <= 5   ? sort_span<5>(plan, span)
                  : items <= 9 ? sort_span<9>(plan, span)
                               : items <= MOST_ITEMS && sort_span<MOST_ITEMS>(plan, span);
    if (!sorted && threadIdx.x == 0)
        *unsorted = plan.head->report.unsorted = 1;
}

bool psd_cuda_may_sort_quickly(psd_plan_shape shape)
{
    return shape.keys <= (size_t)shape.slots * MOST_USES;
}

int psd_cuda_sort_quickly(psd_backend *backend, const psd_plan *plan, uint32_t *unsorted,
                          psd_stream stream)
{
    const size_t bytes = sizeof(sort_space<MOST_ITEMS>);
    PSD_TRY(psd_cuda_check(
        backend,
        cudaFuncSetAttribute(sort_slots, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "sort keys"));
    sort_slots<<<plan->shape.slots, THREADS, bytes, (cudaStream_t)stream>>>(*plan, unsorted);
    return psd_cuda_check(backend, cudaPeekAtLastError(), "sort keys");
}
