/* plan.cu: builds a plan on the GPU.
 *
 * The kernels take only what follows from the shape, and read the batch's description from memory.
 * So once a shape repeats, one launch of a CUDA graph replays them all. */
#include <cub/block/block_scan.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/device.cuh"

#define TILE_USES 16 /* that a group of lanes pools */

struct psd_planner {
    psd_plan_head *head; /* pinned */
    uint32_t slot_room;
    psd_plan_shape shape; /* of the last plan, and of the graph if there is one */
    cudaGraphExec_t graph;
};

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

static __device__ uint32_t bag_of(const psd_plan_head *head, const psd_plan_slot *slot,
                                  uint32_t use)
{
    const uint32_t nth = use - slot->first_use;
    if (!slot->offsets)
        return nth / slot->bag_size;
    const uint64_t offset = slot->base + nth;
    /* Where bags are alike, a guess is right. */
    float share = (float)slot->bags / (float)(slot[1].first_use - slot->first_use);
    uint32_t bag = PSD_MIN((uint32_t)(((float)nth + 0.5F) * share), slot->bags - 1);
    if (psd_slot_offset(head, slot, bag) <= offset && offset < psd_slot_offset(head, slot, bag + 1))
        return bag;
    bag = 0;
    for (uint32_t left = slot->bags; left > 1; left -= left / 2)
        if (psd_slot_offset(head, slot, bag + left / 2) <= offset)
            bag += left / 2;
    return bag;
}

/* Thread i takes bag i, use i, and its share of what must start as zeros. */
static __global__ void gather(psd_plan plan)
{
    const uint32_t i = (uint32_t)psd_thread_index();
    const psd_plan_head head = *plan.head;
    for (uint32_t cell = i; i < plan.shape.keys && cell < psd_plan_cells(plan.shape);
         cell += plan.shape.keys)
        ((uint32_t *)plan.temporary)[cell] = 0;
    if (plan.arrivals && i <= plan.shape.keys >> psd_least_piece_bits(plan.shape.width))
        plan.arrivals[i] = 0;
    if (i < head.report.uses) {
        uint32_t s = psd_slot_of<&psd_plan_slot::first_use>(&plan, i);
        const psd_plan_slot *slot = &plan.slots[s];
        psd_plan_gather(&plan, &head, slot, s << head.bag_bits | bag_of(&head, slot, i), i);
    }
    if (i < head.bag_count && !head.report.fault) {
        uint32_t s = psd_slot_of<&psd_plan_slot::first_bag>(&plan, i);
        psd_run uses;
        if (!psd_plan_bag(&plan, &plan.slots[s], i - plan.slots[s].first_bag, &uses))
            atomicCAS(&plan.head->report.fault, 0, s + 1);
    }
}

static __global__ void weigh_means(psd_plan plan)
{
    const uint32_t bag = (uint32_t)psd_thread_index();
    if (bag < plan.head->bag_count && !plan.head->report.fault &&
        plan.slots[psd_slot_of<&psd_plan_slot::first_bag>(&plan, bag)].is_mean)
        psd_plan_weigh_mean(&plan, {plan.bag_starts[bag], plan.bag_starts[bag + 1]});
}

static __global__ void elect(psd_plan plan)
{
    const uint32_t use = (uint32_t)psd_thread_index();
    const psd_plan_head head = *plan.head;
    if (use < plan.shape.keys)
        plan.leaders[use] = use < head.report.uses && !head.report.fault
                                ? psd_plan_elect(&plan, &head, use)
                                : plan.shape.keys;
}

static __global__ void find_runs(psd_plan plan)
{
    const uint32_t position = (uint32_t)psd_thread_index();
    const uint32_t none = plan.shape.keys;
    const uint32_t leader = position < none ? plan.sorted_leaders[position] : none;
    if (leader == none)
        return;
    if (position == 0 || plan.sorted_leaders[position - 1] != leader)
        plan.runs[leader].begin = position;
    if (position + 1 == none || plan.sorted_leaders[position + 1] != leader)
        plan.runs[leader].end = position + 1;
}

/* With no temporary memory, it only measures that. */
static cudaError_t sort(psd_plan *plan, cudaStream_t stream)
{
    return cub::DeviceRadixSort::SortPairs(
        plan->temporary, plan->temporary_bytes, plan->leaders, plan->sorted_leaders, plan->tags,
        plan->sorted_tags, plan->shape.keys, 0, (int)psd_bit_width(plan->shape.keys), stream);
}

static size_t temporary_bytes(psd_backend *, uint32_t keys)
{
    psd_plan plan = {};
    plan.shape.keys = keys;
    sort(&plan, NULL);
    return plan.temporary_bytes;
}

static int queue_kernels(psd_backend *backend, const psd_plan_head *description, psd_plan plan,
                         cudaStream_t stream)
{
    const psd_plan_shape shape = plan.shape;
    PSD_TRY(psd_launch_for(backend, stream, 1, measure, plan, description));
    PSD_TRY(psd_launch_for(backend, stream, PSD_MAX(shape.keys, shape.bags), gather, plan));
    if (shape.traits & PSD_PLAN_MEANS)
        PSD_TRY(psd_launch_for(backend, stream, shape.bags, weigh_means, plan));
    PSD_TRY(psd_launch_for(backend, stream, shape.keys, elect, plan));
    if (!(shape.traits & PSD_PLAN_SORTED))
        return 0;
    PSD_TRY(psd_cuda_check(backend, sort(&plan, stream), "sort keys"));
    return psd_launch_for(backend, stream, shape.keys, find_runs, plan);
}

static int capture(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                   cudaStream_t stream)
{
    PSD_TRY(psd_cuda_check(backend, cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed),
                           "capture a graph"));
    int rc = queue_kernels(backend, planner->head, *plan, stream);
    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(stream, &graph);
    if (rc == 0 && error == cudaSuccess)
        error = cudaGraphInstantiate(&planner->graph, graph);
    if (graph)
        cudaGraphDestroy(graph);
    return rc < 0 ? rc : psd_cuda_check(backend, error, "capture a graph");
}

static void drop_graph(psd_planner *planner)
{
    if (planner->graph)
        cudaGraphExecDestroy(planner->graph);
    planner->graph = NULL;
}

static int describe(psd_backend *backend, psd_planner *planner, const psd_plan_head *head)
{
    const size_t bytes = psd_plan_head_bytes(head->slot_count);
    if (!planner->head || planner->slot_room < head->slot_count) {
        cudaFreeHost(planner->head);
        planner->head = NULL;
        PSD_TRY(PSD_CALL(backend, alloc, PSD_MEMORY_PINNED, bytes, (void **)&planner->head));
        planner->slot_room = head->slot_count;
    }
    memcpy(planner->head, head, bytes);
    planner->head->report = {};
    return 0;
}

static int build_plan(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                      const psd_plan_head *head, psd_event *after, psd_event *planned)
{
    psd_cuda *cuda = psd_cuda_of(backend);
    cudaStream_t stream = cuda->plan_streams[cuda->plans++ % PSD_PLAN_STREAMS];
    PSD_TRY(describe(backend, planner, head));
    if (memcmp(&planner->shape, &plan->shape, sizeof plan->shape) != 0)
        drop_graph(planner);
    else if (!planner->graph)
        PSD_TRY(capture(backend, planner, plan, stream));
    planner->shape = plan->shape;
    PSD_TRY(PSD_CALL(backend, follow, stream, after));
    if (planner->graph)
        PSD_TRY(psd_cuda_check(backend, cudaGraphLaunch(planner->graph, stream), "launch a graph"));
    else
        PSD_TRY(queue_kernels(backend, planner->head, *plan, stream));
    return PSD_CALL(backend, record, planned, stream);
}

static int planner_open(psd_backend *, psd_planner **planner)
{
    *planner = (psd_planner *)calloc(1, sizeof **planner);
    return *planner ? 0 : psd_fail(PSD_ENOMEM, "no memory for a batch's plan");
}

static void planner_close(psd_backend *, psd_planner *planner)
{
    drop_graph(planner);
    cudaFreeHost(planner->head);
    free(planner);
}

void psd_cuda_plan_ops(psd_backend_ops *ops)
{
    ops->temporary_bytes = temporary_bytes;
    ops->planner_open = planner_open;
    ops->planner_close = planner_close;
    ops->plan = build_plan;
}
