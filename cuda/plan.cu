/* plan.cu: builds a plan on the GPU.
 *
 * The kernels take only what follows from the shape, and read the batch's description from memory.
 * So once a shape repeats, one launch of a CUDA graph replays them all. */
#include "cuda/device.cuh"

struct psd_planner {
    psd_plan_head *head; /* pinned; the quick sort reports to it too */
    uint32_t slot_room;
    psd_plan_shape shape; /* of the last plan, and of the graph if there is one */
    bool sorts_quickly;   /* until that fails for a batch with these slots */
    cudaGraphExec_t graph;
};

static int queue_kernels(psd_backend *backend, const psd_planner *planner, const psd_plan *plan,
                         cudaStream_t stream)
{
    PSD_TRY(psd_cuda_gather(backend, planner->head, plan, stream));
    if (!(plan->shape.traits & PSD_PLAN_SORTED))
        return 0;
    return planner->sorts_quickly && psd_cuda_may_sort_quickly(plan->shape)
               ? psd_cuda_sort_quickly(backend, plan, &planner->head->report.unsorted, stream)
               : psd_cuda_sort(backend, plan, stream);
}

static int capture(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                   cudaStream_t stream)
{
    PSD_TRY(psd_cuda_check(backend, cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed),
                           "capture a graph"));
    int rc = queue_kernels(backend, planner, plan, stream);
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

/* Takes the batch's description. `same` says whether the last plan's kernels would serve again. */
static int describe(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                    const psd_plan_head *head, bool *same)
{
    const bool failed = planner->head && planner->head->report.unsorted;
    const size_t bytes = psd_plan_head_bytes(head->slot_count);
    if (!planner->head || planner->slot_room < head->slot_count) {
        cudaFreeHost(planner->head);
        planner->head = NULL;
        PSD_TRY(PSD_CALL(backend, alloc, PSD_MEMORY_PINNED, bytes, (void **)&planner->head));
        planner->slot_room = head->slot_count;
    }
    memcpy(planner->head, head, bytes);
    planner->head->report = {};
    planner->sorts_quickly =
        planner->shape.slots != plan->shape.slots || (planner->sorts_quickly && !failed);
    *same = !failed && memcmp(&planner->shape, &plan->shape, sizeof plan->shape) == 0;
    planner->shape = plan->shape;
    return 0;
}

int psd_cuda_plan_on(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                     const psd_plan_head *head, psd_stream stream)
{
    bool same;
    PSD_TRY(describe(backend, planner, plan, head, &same));
    return queue_kernels(backend, planner, plan, (cudaStream_t)stream);
}

static int build_plan(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                      const psd_plan_head *head, psd_event *after, psd_event *planned)
{
    psd_cuda *cuda = psd_cuda_of(backend);
    cudaStream_t stream = cuda->plan_streams[cuda->plans++ % PSD_PLAN_STREAMS];
    bool same;
    PSD_TRY(describe(backend, planner, plan, head, &same));
    if (!same)
        drop_graph(planner);
    else if (!planner->graph)
        PSD_TRY(capture(backend, planner, plan, stream));
    PSD_TRY(PSD_CALL(backend, follow, stream, after));
    if (planner->graph)
        PSD_TRY(psd_cuda_check(backend, cudaGraphLaunch(planner->graph, stream), "launch a graph"));
    else
        PSD_TRY(queue_kernels(backend, planner, plan, stream));
    return PSD_CALL(backend, record, planned, stream);
}

static size_t temporary_bytes(psd_backend *, uint32_t keys)
{
    return PSD_MAX(psd_set_cells(keys) * sizeof(uint32_t), psd_cuda_sort_bytes(keys));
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
