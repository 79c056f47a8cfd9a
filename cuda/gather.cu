/* gather.cu: the first half of a plan. It gathers the keys, and elects a leader for each. */
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>

#include "cuda/device.cuh"

#define TILE_USES 32 /* that a group of lanes pools */
#define BLOCK_BITS 10
#define BLOCK_USES (1U << BLOCK_BITS)
#define THREAD_USES (BLOCK_USES / PSD_BLOCK) /* consecutive ones */
#define NOBODY UINT32_MAX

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

/* The bag of a use, among all the batch's, given one that is no later. */
static __device__ uint32_t bag_from(const psd_plan &plan, uint32_t bags, uint32_t bag, uint32_t use)
{
    for (uint32_t step = 1; step;)
        if (bag + step < bags && plan.bag_starts[bag + step] <= use) {
            bag += step;
            step *= 2;
        } else {
            step /= 2;
        }
    return bag;
}

template <class T> struct __align__(16) thread_values
{
    T at[THREAD_USES];
};

/* Gathers the uses from `first`. Beyond the batch's end, the last one stands in. */
static __device__ thread_values<uint64_t> gather(const psd_plan &plan, const psd_plan_head &head,
                                                 uint32_t first)
{
    thread_values<uint64_t> keys;
    thread_values<uint32_t> sources;
    uint32_t slots[THREAD_USES];
    uint32_t s = psd_slot_of<&psd_plan_slot::first_use>(&plan, first);
    uint32_t bag = plan.slots[s].first_bag + bag_of(&plan, &plan.slots[s], first);
#pragma unroll
    for (uint32_t i = 0; i < THREAD_USES; i++) {
        const uint32_t use = PSD_MIN(first + i, head.report.uses - 1);
        if (i)
            bag = bag_from(plan, head.bag_count, bag, use);
        while (plan.slots[s + 1].first_use <= use)
            s++;
        slots[i] = s;
        sources.at[i] = s << head.bag_bits | (bag - plan.slots[s].first_bag);
        keys.at[i] = psd_slot_id(&head, &plan.slots[s], use);
    }
#pragma unroll
    for (uint32_t i = 0; i < THREAD_USES; i++)
        keys.at[i] = psd_slot_key(&head, &plan.slots[slots[i]], keys.at[i]);
    *(decltype(keys) *)(plan.keys + first) = keys;
    *(decltype(sources) *)(plan.sources + first) = sources;
#pragma unroll
    for (uint32_t i = 0; i < THREAD_USES; i++)
        if (plan.scales && first + i < head.report.uses)
            psd_plan_weigh(&plan, &plan.slots[slots[i]], first + i);
    return keys;
}

/* Enters a thread's uses into a set whose cells are zero or 1 + a use, all at once, and replaces
 * each with the first to have entered with its key. NOBODY stays out. */
template <class KeyOf>
static __device__ void enter(uint32_t *cells, uint32_t count, const thread_values<uint64_t> &keys,
                             thread_values<uint32_t> hashes, thread_values<uint32_t> *uses,
                             KeyOf key_of)
{
    uint32_t at[THREAD_USES];
    uint32_t held[THREAD_USES]; /* zero once it is done */
    uint32_t any = 0;
#pragma unroll
    for (uint32_t i = 0; i < THREAD_USES; i++) {
        at[i] = psd_hash_bucket(hashes.at[i], count);
        any |= held[i] = uses->at[i] + 1;
    }
    while (any) {
        uint64_t others[THREAD_USES];
#pragma unroll
        for (uint32_t i = 0; i < THREAD_USES; i++)
            if (held[i])
                held[i] = atomicCAS(cells + at[i], 0, uses->at[i] + 1);
#pragma unroll
        for (uint32_t i = 0; i < THREAD_USES; i++)
            others[i] = held[i] ? key_of(held[i] - 1) : 0;
        any = 0;
#pragma unroll
        for (uint32_t i = 0; i < THREAD_USES; i++) {
            if (held[i] && others[i] == keys.at[i]) {
                uses->at[i] = held[i] - 1;
                held[i] = 0;
            }
            at[i] = at[i] + 1 == count ? 0 : at[i] + 1;
            any |= held[i];
        }
    }
}

/* A block elects among its own uses first, so a hot key comes to the batch's set once a block. */
static __global__ void __launch_bounds__(PSD_BLOCK) elect(psd_plan plan)
{
    __shared__ thread_values<uint64_t> block_keys[PSD_BLOCK];
    __shared__ thread_values<uint32_t> cells[4 * PSD_BLOCK];
    const psd_plan_head head = *plan.head;
    const uint32_t first = (uint32_t)psd_thread_index() * THREAD_USES;
    const uint32_t uses = head.report.fault ? 0 : head.report.uses;
    for (uint32_t i = threadIdx.x; i < PSD_COUNT_OF(cells); i += PSD_BLOCK)
        cells[i] = {};
    thread_values<uint64_t> keys = {};
    if (first < uses)
        block_keys[threadIdx.x] = keys = gather(plan, head, first);
    thread_values<uint32_t> hashes;
    thread_values<uint32_t> locals;
#pragma unroll
    for (uint32_t i = 0; i < THREAD_USES; i++) {
        hashes.at[i] = (uint32_t)psd_key_hash(keys.at[i]);
        bool counts = first + i < uses && !psd_plan_is_padding(&head, keys.at[i]);
        locals.at[i] = counts ? (first + i) % BLOCK_USES : NOBODY;
    }
    __syncthreads();
    enter((uint32_t *)cells, PSD_COUNT_OF(cells) * THREAD_USES, keys, hashes, &locals,
          [&](uint32_t other) { return ((uint64_t *)block_keys)[other]; });

    thread_values<uint32_t> leaders;
#pragma unroll
    for (uint32_t i = 0; i < THREAD_USES; i++)
        leaders.at[i] = locals.at[i] == (first + i) % BLOCK_USES ? first + i : NOBODY;
    __threadfence(); /* other blocks read a use's key once they meet it in the set */
    enter((uint32_t *)plan.temporary, psd_set_cells(plan.shape.keys), keys, hashes, &leaders,
          [&](uint32_t other) {
              return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(plan.keys[other])
                  .load(cuda::memory_order_relaxed);
          });

    __syncthreads();
    cells[threadIdx.x] = leaders;
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < THREAD_USES; i++)
        leaders.at[i] =
            locals.at[i] == NOBODY ? plan.shape.keys : ((uint32_t *)cells)[locals.at[i]];
    if (first < plan.shape.keys)
        *(decltype(leaders) *)(plan.leaders + first) = leaders;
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
