/* device.cuh: what the files of the CUDA backend share. */
#ifndef PSD_CUDA_DEVICE_CUH
#define PSD_CUDA_DEVICE_CUH

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdlib.h>

#include "cache/backend.h"
#include "core/error.h"

#define PSD_WARP 32U
#define PSD_WHOLE_WARP 0xffffffffU
#define PSD_BLOCK 256
#define PSD_PLAN_STREAMS 2
#define PSD_KNOWN_PAGES 1024
#define PSD_DOCK_BYTES (16U << 20)

/* The driver is loaded by the runtime, so that libpsd also loads where there is none. */
#define PSD_DRIVER_CALLS(X)                                                                        \
    X(cuCtxPopCurrent)                                                                             \
    X(cuCtxPushCurrent)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuGetErrorString)                                                                            \
    X(cuMemAddressFree)                                                                            \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemCreate)                                                                                 \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemMap)                                                                                    \
    X(cuMemRelease)                                                                                \
    X(cuMemSetAccess)                                                                              \
    X(cuMemUnmap)

/* Device memory that the index stream's kernels count in. Each leaves it zeroed. */
struct psd_tallies {
    uint32_t first, second, blocks;
    uint32_t histogram[PSD_SCORES];
};

/* Device memory in which the swap stream sorts an exchange. A rank is a rough host place above the
 * number of a move. */
struct psd_move_order {
    psd_move moves[PSD_MOST_MOVES];
    uint32_t ranks[2][PSD_MOST_MOVES];
    uint8_t sort_space[PSD_MOST_MOVES];
};

union psd_swap_space {
    psd_move_order order;
    alignas(uint4) uint8_t dock[PSD_DOCK_BYTES];
};

struct psd_cuda {
    psd_backend base;
    psd_backend_ops ops;
    int device;
    CUcontext context;
    cudaStream_t plan_streams[PSD_PLAN_STREAMS];
    uint32_t plans;
    psd_tallies *tallies;
    psd_swap_space *swap;
    uintptr_t known_pages[PSD_KNOWN_PAGES]; /* that callers' arrays were found to be in */
#define PSD_DRIVER_MEMBER(name) decltype(&::name) name;
    PSD_DRIVER_CALLS(PSD_DRIVER_MEMBER)
#undef PSD_DRIVER_MEMBER
};

static inline psd_cuda *psd_cuda_of(psd_backend *backend)
{
    return (psd_cuda *)backend;
}

/* `what` completes "cannot ...". */
int psd_cuda_check(psd_backend *backend, cudaError_t error, const char *what);
int psd_cuda_check(psd_backend *backend, CUresult result, const char *what);

/* Queues a kernel on at least one block. */
template <class... Parameters, class... Arguments>
static int psd_launch_grid(psd_backend *backend, psd_stream stream, dim3 grid, unsigned block,
                           void (*kernel)(Parameters...), Arguments... arguments)
{
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(PSD_MAX(grid.x, 1), grid.y);
    config.blockDim = block;
    config.stream = (cudaStream_t)stream;
    return psd_cuda_check(backend, cudaLaunchKernelEx(&config, kernel, arguments...),
                          "launch a kernel");
}

/* The same, with a thread for each of `count` things. */
template <class Kernel, class... Arguments>
static int psd_launch_for(psd_backend *backend, psd_stream stream, size_t count, Kernel kernel,
                          Arguments... arguments)
{
    return psd_launch_grid(backend, stream, (unsigned)psd_div_up(count, PSD_BLOCK), PSD_BLOCK,
                           kernel, arguments...);
}

static __device__ __forceinline__ size_t psd_thread_index()
{
    return (size_t)blockIdx.x * blockDim.x + threadIdx.x;
}

/* A block's part of a list. It is gathered here first, so that the block asks for room once. */
template <unsigned MOST> struct psd_block_list {
    uint32_t count, first, items[MOST];

    __device__ void start()
    {
        if (threadIdx.x == 0)
            count = 0;
        __syncthreads();
    }

    __device__ void add(uint32_t item)
    {
        items[atomicAdd(&count, 1)] = item;
    }

    __device__ void claim(uint32_t *total)
    {
        __syncthreads();
        if (threadIdx.x == 0 && count)
            first = atomicAdd(total, count);
        __syncthreads();
    }
};

/* True in every thread of the block that gets here last. It sees the others' atomics. */
static __device__ __forceinline__ bool psd_is_last_block(psd_tallies *tallies)
{
    __syncthreads();
    __threadfence();
    return __syncthreads_or(threadIdx.x == 0 &&
                            atomicInc(&tallies->blocks, gridDim.x - 1) == gridDim.x - 1);
}

/* The last slot whose `first` is at most `value`. */
template <uint32_t psd_plan_slot::*first>
static __device__ __forceinline__ uint32_t psd_slot_of(const psd_plan *plan, uint32_t value)
{
    uint32_t slot = 0;
    for (uint32_t left = plan->shape.slots; left > 1; left -= left / 2)
        if (plan->slots[slot + left / 2].*first <= value)
            slot += left / 2;
    return slot;
}

static __device__ __forceinline__ bool psd_use_leads(const psd_plan *plan, uint32_t use)
{
    return use < plan->shape.keys && plan->leaders[use] == use;
}

/* A row is handled by a group of lanes, four columns each. This is the log2 of their number. */
PSD_INLINE uint32_t psd_lane_bits(uint32_t width)
{
    return PSD_MIN(psd_bit_width((width - 1) / 4), 5U);
}

/* The set in which a batch's keys elect their leaders has this many cells. */
PSD_INLINE uint32_t psd_set_cells(uint32_t keys)
{
    return keys + keys / 2;
}

/* The parts of a plan. `description` and `unsorted` are in pinned memory. */
int psd_cuda_gather(psd_backend *backend, const psd_plan_head *description, const psd_plan *plan,
                    psd_stream stream);
size_t psd_cuda_sort_bytes(uint32_t keys);
int psd_cuda_sort(psd_backend *backend, const psd_plan *plan, psd_stream stream);
bool psd_cuda_may_sort_quickly(psd_plan_shape shape);
int psd_cuda_sort_quickly(psd_backend *backend, const psd_plan *plan, uint32_t *unsorted,
                          psd_stream stream);

/* All of them, with no graph: the stream may be one that cannot be captured. */
int psd_cuda_plan_on(psd_backend *backend, psd_planner *planner, const psd_plan *plan,
                     const psd_plan_head *head, psd_stream stream);

/* Each file enters its phases into the table. */
void psd_cuda_memory_ops(psd_backend_ops *ops);
void psd_cuda_plan_ops(psd_backend_ops *ops);
void psd_cuda_index_ops(psd_backend_ops *ops);
void psd_cuda_choose_ops(psd_backend_ops *ops);
void psd_cuda_move_ops(psd_backend_ops *ops);
void psd_cuda_pool_ops(psd_backend_ops *ops);
void psd_cuda_update_ops(psd_backend_ops *ops);
void psd_cuda_route_ops(psd_backend_ops *ops);

/* Sets the backend's page size and its free and total bytes. */
int psd_cuda_measure_memory(psd_cuda *cuda);

#endif
