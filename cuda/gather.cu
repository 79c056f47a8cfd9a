/* gather.cu: the first half of a plan. It gathers the keys, and elects a leader for each. */
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>

#include "cuda/device.cuh"

#define TILE_USES 16 /* that a group of lanes pools */
#define BLOCK_BITS 10
#define BLOCK_USES (1U << BLOCK_BITS)
#define THREAD_USES (BLOCK_USES / PSD_BLOCK)

/* One block copies the description, and finds where each slot's uses and tiles start. */
static __global__ void measure(psd_plan plan, const psd_plan_head *description)
{
    using Scan = cub::BlockScan<uint64_t, PSD_BLOCK>;
    __shared__ Scan::TempStorage scan;
    for (size_t i = threadIdx.x; i < psd_plan_head_bytes(plan.shape.slots) / 8; i += PSD_BLOCK)
        ((uint64_t *)plan.head)[i] = ((const uint64_t *)description)[i];
    __syncthreads();

    psd_plan_head *head = plan.head;
    const uint32_t lanes = 1U << psd_lane_bits(plan.shape.width);
    uint64_t all_uses = 0;
    uint64_t all_tiles = 0;
    for (uint32_t first = 0; first < plan.shape.slots; first += PSD_BLOCK) {
        const uint32_t s = first + threadIdx.x;
        uint64_t uses = 0;
        uint64_t tiles = 0;
        if (s < plan.shape.slots) {
            psd_plan_slot *slot = &plan.slots[s];
            if (!psd_slot_measure(head, slot, &uses))
                atomicCAS(&head->report.fault, 0, s + 1);
            uint32_t bags = (uint32_t)((float)TILE_USES * slot->bags / PSD_MAX((float)uses, 1));
            slot->tile_bags = PSD_MIN(PSD_MAX(bags, 1), lanes);
            tiles = (slot->bags + slot->tile_bags - 1) / slot->tile_bags;
        }
        uint64_t more_uses;
        uint64_t more_tiles;
        Scan(scan).ExclusiveSum(uses, uses, more_uses);
        __syncthreads();
        Scan(scan).ExclusiveSum(tiles, tiles, more_tiles);
        __syncthreads();
        if (s < plan.shape.slots) {
            plan.slots[s].first_use = (uint32_t)(all_uses + uses);
            plan.slots[s].first_tile = (uint32_t)(all_tiles + tiles);
        }
        all_uses += more_uses;
        all_tiles += more_tiles;
    }
    if (threadIdx.x)
        return;
    if (all_uses > head->key_count)
        atomicCAS(&head->report.fault, 0, PSD_FAULT_KEY_COUNT);
    uint32_t uses = psd_atomic_load(&head->report.fault) ? 0 : (uint32_t)all_uses;
    head->report.uses = plan.slots[plan.shape.slots].first_use = uses;
    head->report.tiles = (uint32_t)all_tiles;
    plan.bag_starts[head->bag_count] = uses;
}

/* Thread i takes bag i, and its share of what must start as zeros. */
static __global__ void start_bags(psd_plan plan)
{
    const uint32_t i = (uint32_t)psd_thread_index();
    if (i < psd_set_cells(plan.shape.keys) / 4)
        ((uint4 *)plan.temporary)[i] = {};
    if (plan.arrivals && i <= plan.shape.keys >> psd_least_piece_bits(plan.shape.width))
        plan.arrivals[i] = 0;
    if (i < plan.head->bag_count && !plan.head->report.fault) {
        uint32_t s = psd_slot_of<&psd_plan_slot::first_bag>(&plan, i);
        psd_run uses;
        if (!psd_plan_bag(&plan, &plan.slots[s], i - plan.slots[s].first_bag, &uses))
            atomicCAS(&plan.head->report.fault, 0, s + 1);
    }
}

static __device__ uint32_t bag_of(const psd_plan *plan, const psd_plan_slot *slot, uint32_t use)
{
    const uint32_t nth = use - slot->first_use;
    if (!slot->offsets)
        return nth / slot->bag_size;
    /* Where bags are alike, a guess is right. */
    const uint32_t *starts = plan->bag_starts + slot->first_bag;
    float share = __fdividef((float)slot->bags, (float)(slot[1].first_use - slot->first_use));
    uint32_t bag = PSD_MIN((uint32_t)(((float)nth + 0.5F) * share), slot->bags - 1);
    if (starts[bag] <= use && use < starts[bag + 1])
        return bag;
    bag = 0;
    for (uint32_t left = slot->bags; left > 1; left -= left / 2)
        if (starts[bag + left / 2] <= use)
            bag += left / 2;
    return bag;
}

/* Enters a use into a set whose cells are zero or 1 + a use, and returns the first to have entered
 * with its key. */
template <class KeyOf>
static __device__ uint32_t enter(uint32_t *cells, uint32_t count, uint32_t cell, uint32_t use,
                                 uint64_t key, KeyOf key_of)
{
    for (;; cell = cell + 1 == count ? 0 : cell + 1) {
        uint32_t held = atomicCAS(cells + cell, 0, use + 1);
        if (!held)
            return use;
        if (key_of(held - 1) == key)
            return held - 1;
    }
}

/* A block elects among its own uses first, so a hot key comes to the batch's set once a block. */
static __global__ void __launch_bounds__(PSD_BLOCK) elect(psd_plan plan)
{
    __shared__ uint64_t keys[BLOCK_USES];
    __shared__ uint32_t cells[2 * BLOCK_USES];
    __shared__ psd_block_list<BLOCK_USES> candidates;
    const psd_plan_head head = *plan.head;
    const uint32_t first = blockIdx.x * BLOCK_USES;
    const uint32_t uses = head.report.fault ? 0 : head.report.uses;
    for (uint32_t cell = threadIdx.x; cell < PSD_COUNT_OF(cells); cell += PSD_BLOCK)
        cells[cell] = 0;
    uint32_t s = psd_slot_of<&psd_plan_slot::first_use>(&plan, first + threadIdx.x);
#pragma unroll
    for (uint32_t turn = 0; turn < THREAD_USES; turn++) {
        const uint32_t use = first + turn * PSD_BLOCK + threadIdx.x;
        if (use >= uses)
            break;
        while (plan.slots[s + 1].first_use <= use)
            s++;
        uint32_t source = s << head.bag_bits | bag_of(&plan, &plan.slots[s], use);
        keys[use - first] = psd_plan_gather(&plan, &head, &plan.slots[s], source, use);
    }
    candidates.start();

    uint32_t chosen[THREAD_USES];
#pragma unroll
    for (uint32_t turn = 0; turn < THREAD_USES; turn++) {
        const uint32_t i = turn * PSD_BLOCK + threadIdx.x;
        chosen[turn] = BLOCK_USES;
        if (first + i < uses && !psd_plan_is_padding(&head, keys[i]))
            chosen[turn] = enter(cells, PSD_COUNT_OF(cells),
                                 (uint32_t)(keys[i] * 0x9e3779b97f4a7c15ULL >> (63 - BLOCK_BITS)),
                                 i, keys[i], [&](uint32_t other) { return keys[other]; });
        if (chosen[turn] == i)
            candidates.add(i);
    }
    __threadfence(); /* other blocks read a candidate's key once they meet it in the set */
    __syncthreads();

    uint32_t *leaders = cells;
    for (uint32_t nth = threadIdx.x; nth < candidates.count; nth += PSD_BLOCK) {
        const uint32_t i = candidates.items[nth];
        const uint32_t count = psd_set_cells(plan.shape.keys);
        leaders[i] =
            enter((uint32_t *)plan.temporary, count, psd_hash_bucket(psd_key_hash(keys[i]), count),
                  first + i, keys[i], [&](uint32_t other) {
                      return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(plan.keys[other])
                          .load(cuda::memory_order_relaxed);
                  });
    }
    __syncthreads();
#pragma unroll
    for (uint32_t turn = 0; turn < THREAD_USES; turn++) {
        const uint32_t use = first + turn * PSD_BLOCK + threadIdx.x;
        if (use < plan.shape.keys)
            plan.leaders[use] = chosen[turn] < BLOCK_USES ? leaders[chosen[turn]] : plan.shape.keys;
    }
}

static __global__ void weigh_means(psd_plan plan)
{
    const uint32_t bag = (uint32_t)psd_thread_index();
    if (bag < plan.head->bag_count && !plan.head->report.fault &&
        plan.slots[psd_slot_of<&psd_plan_slot::first_bag>(&plan, bag)].is_mean)
        psd_plan_weigh_mean(&plan, {plan.bag_starts[bag], plan.bag_starts[bag + 1]});
}

int psd_cuda_gather(psd_backend *backend, const psd_plan_head *description, const psd_plan *plan,
                    psd_stream stream)
{
    const psd_plan_shape shape = plan->shape;
    PSD_TRY(psd_launch_for(backend, stream, 1, measure, *plan, description));
    PSD_TRY(psd_launch_for(backend, stream, PSD_MAX(psd_set_cells(shape.keys) / 4, shape.bags),
                           start_bags, *plan));
    PSD_TRY(psd_launch_for(backend, stream, shape.keys / THREAD_USES, elect, *plan));
    return shape.traits & PSD_PLAN_MEANS
               ? psd_launch_for(backend, stream, shape.bags, weigh_means, *plan)
               : 0;
}
