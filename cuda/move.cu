/* move.cu: the phases that move, create and mark whole rows.
 *
 * Rows cross the link by a kernel that reads and writes pinned host memory. A few thousand threads
 * fill the link. They sit in a few large blocks, since a multiprocessor that holds one is lost to
 * the trainer's matrix products. Many rows that lie side by side on the host go by the copy engine
 * instead, through a dock in device memory. */
#include <cub/device/device_radix_sort.cuh>

#include "cuda/device.cuh"

#define CARRY_BLOCKS 8
#define DOCK_BLOCKS 64
#define CARRY_THREADS 1024
#define TURNS_PER_ROUND 4 /* short rounds keep all blocks near one host address */
#define MOST_ROWS_PER_ROUND 512
#define ROWS_PER_BLOCK 64 /* that it creates */
#define UNITS_PER_LINE 8  /* of 16 bytes, in the 128 that cross the link together */
#define IN_FLIGHT 2
#define LEAST_DOCKED_BYTES (256U << 10)
#define LEAST_SORTED 4096 /* fewer moves are too far apart to gain */

/* A device row, and where it comes from and goes. Any may be NULL. */
struct route {
    uint4 *row, *out;
    const uint4 *in;
};

struct exchange_routes {
    psd_exchange exchange;
    const uint32_t *ranks; /* or NULL */

    __device__ route operator()(const psd_tier &tier, uint32_t i) const
    {
        const psd_move move = exchange.moves[ranks ? ranks[i] % PSD_MOST_MOVES : i];
        route r = {(uint4 *)psd_tier_row(&tier, move.place), NULL, NULL};
        if (move.out != PSD_NO_PLACE)
            r.out = (uint4 *)(exchange.host_rows + (size_t)move.out * tier.stride);
        if (move.in < PSD_STAGED)
            r.in = (uint4 *)(exchange.host_rows + (size_t)move.in * tier.stride);
        else if (move.in != PSD_NO_PLACE)
            r.in = (uint4 *)(exchange.stage + (size_t)(move.in - PSD_STAGED) * tier.stride);
        return r;
    }
};

struct ferry_routes {
    const uint32_t *places;
    uint8_t *stage;
    bool inward;

    __device__ route operator()(const psd_tier &tier, uint32_t i) const
    {
        const uint32_t place = places[i];
        uint4 *staged = (uint4 *)(stage + (size_t)i * tier.stride);
        if (place == PSD_NO_PLACE)
            return {};
        return {(uint4 *)psd_tier_row(&tier, place), inward ? NULL : staged,
                inward ? staged : NULL};
    }
};

/* Threads take 16-byte units, `span` to a row. With a span above the row's units, they line up
 * with the host's cache lines, so that each line is one request. */
template <class Routes>
static __global__ void __launch_bounds__(CARRY_THREADS)
    carry(psd_tier tier, Routes routes_of, uint32_t count, uint32_t span, uint32_t rows_per_round)
{
    __shared__ route routes[MOST_ROWS_PER_ROUND];
    const uint32_t units = tier.stride / sizeof(uint4);
    for (uint32_t first = blockIdx.x * rows_per_round; first < count;
         first += gridDim.x * rows_per_round) {
        const uint32_t rows = PSD_MIN(count - first, rows_per_round);
        __syncthreads();
        for (uint32_t row = threadIdx.x; row < rows; row += CARRY_THREADS)
            routes[row] = routes_of(tier, first + row);
        __syncthreads();
        for (uint32_t next = threadIdx.x; next < rows * span; next += IN_FLIGHT * CARRY_THREADS) {
            uint4 coming[IN_FLIGHT];
            uint4 going[IN_FLIGHT];
            route r[IN_FLIGHT];
            uint32_t unit[IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; i++) {
                uint32_t at = next + i * CARRY_THREADS;
                r[i] = at < rows * span ? routes[at / span] : route{};
                unit[i] = at % span;
                if (span > units)
                    unit[i] -=
                        (uintptr_t)(r[i].out ? r[i].out : r[i].in) / sizeof(uint4) % UNITS_PER_LINE;
                if (unit[i] >= units)
                    r[i] = {};
                if (r[i].in)
                    coming[i] = r[i].in[unit[i]];
                if (r[i].out)
                    going[i] = r[i].row[unit[i]];
            }
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; i++) {
                if (r[i].in)
                    r[i].row[unit[i]] = coming[i];
                if (r[i].out)
                    r[i].out[unit[i]] = going[i];
            }
        }
    }
}

template <class Routes>
static int queue_carry(psd_backend *backend, const psd_tier *tier, Routes routes, uint32_t count,
                       uint32_t span, uint32_t most_blocks)
{
    size_t rows = PSD_MAX(CARRY_THREADS * IN_FLIGHT * TURNS_PER_ROUND / span, 1);
    rows = PSD_MIN(PSD_MIN(rows, MOST_ROWS_PER_ROUND), psd_div_up(count, most_blocks));
    return psd_launch_grid(backend, backend->swap_stream, PSD_MIN(most_blocks, count),
                           CARRY_THREADS, carry<Routes>, *tier, routes, count, span,
                           (uint32_t)rows);
}

static __global__ void rank_moves(psd_exchange exchange, uint32_t shift, psd_move_order *order)
{
    const uint32_t i = (uint32_t)psd_thread_index();
    if (i >= exchange.count)
        return;
    const psd_move move = order->moves[i] = exchange.moves[i];
    uint32_t place = PSD_MIN(PSD_MIN(move.in, move.out), exchange.host_places);
    order->ranks[0][i] = place >> shift << PSD_MOVE_BITS | i;
}

/* A GPU reaches host memory half as fast again in address order. */
static int sort_moves(psd_backend *backend, exchange_routes *routes)
{
    psd_move_order *order = &psd_cuda_of(backend)->swap->order;
    const psd_exchange exchange = routes->exchange;
    const uint32_t shift = psd_bit_width(exchange.host_places >> (32 - PSD_MOVE_BITS));
    PSD_TRY(psd_launch_for(backend, backend->swap_stream, exchange.count, rank_moves, exchange,
                           shift, order));
    cub::DoubleBuffer<uint32_t> ranks(order->ranks[0], order->ranks[1]);
    size_t bytes = sizeof order->sort_space;
    PSD_TRY(psd_cuda_check(backend,
                           cub::DeviceRadixSort::SortKeys(order->sort_space, bytes, ranks,
                                                          exchange.count, PSD_MOVE_BITS, 32,
                                                          (cudaStream_t)backend->swap_stream),
                           "sort moves"));
    routes->exchange.moves = order->moves;
    routes->ranks = ranks.Current();
    return 0;
}

static int exchange_rows(psd_backend *backend, const psd_tier *tier, const psd_exchange *exchange)
{
    exchange_routes routes = {*exchange, NULL};
    if (exchange->count >= LEAST_SORTED)
        PSD_TRY(sort_moves(backend, &routes));
    uint32_t span = tier->stride / sizeof(uint4);
    if (span > UNITS_PER_LINE)
        span = psd_round_up(span + UNITS_PER_LINE - 1, UNITS_PER_LINE);
    return queue_carry(backend, tier, routes, exchange->count, span, CARRY_BLOCKS);
}

static int ferry(psd_backend *backend, const psd_tier *tier, const psd_roster *roster,
                 uint8_t *stage, bool inward)
{
    const size_t stride = tier->stride;
    const uint32_t span = tier->stride / sizeof(uint4);
    if (roster->count * stride < LEAST_DOCKED_BYTES)
        return queue_carry(backend, tier, ferry_routes{roster->places, stage, inward},
                           roster->count, span, CARRY_BLOCKS);
    /* The places go there too: the kernel would hold its multiprocessors to wait for the link. */
    const uint32_t room = PSD_DOCK_BYTES / (stride + sizeof *roster->places);
    uint8_t *dock = psd_cuda_of(backend)->swap->dock;
    uint32_t *places = (uint32_t *)(dock + room * stride);
    const psd_stream stream = backend->swap_stream;
    for (uint32_t first = 0; first < roster->count; first += room) {
        const uint32_t count = PSD_MIN(room, roster->count - first);
        uint8_t *rows = stage + first * stride;
        PSD_TRY(PSD_CALL(backend, copy, places, roster->places + first, count * sizeof *places,
                         stream));
        if (inward)
            PSD_TRY(PSD_CALL(backend, copy, dock, rows, count * stride, stream));
        PSD_TRY(queue_carry(backend, tier, ferry_routes{places, dock, inward}, count, span,
                            DOCK_BLOCKS));
        if (!inward)
            PSD_TRY(PSD_CALL(backend, copy, rows, dock, count * stride, stream));
    }
    return 0;
}

static __global__ void create_rows(psd_tier tier, psd_roster roster, psd_origin origin)
{
    __shared__ uint64_t sequences[ROWS_PER_BLOCK];
    __shared__ float *rows[ROWS_PER_BLOCK];
    const uint32_t first = blockIdx.x * ROWS_PER_BLOCK;
    const uint32_t count = PSD_MIN(roster.count - first, ROWS_PER_BLOCK);
    if (threadIdx.x < count) {
        sequences[threadIdx.x] = psd_row_sequence(origin.seed, roster.keys[first + threadIdx.x]);
        rows[threadIdx.x] = (float *)psd_tier_row(&tier, roster.places[first + threadIdx.x]);
    }
    __syncthreads();
    const uint32_t words = tier.stride / sizeof(float);
    for (uint32_t at = threadIdx.x; at < count * words; at += PSD_BLOCK) {
        uint32_t column = at % words;
        rows[at / words][column] = column < psd_row_floats(tier.layout)
                                       ? psd_initial_value(&origin, sequences[at / words], column)
                                       : 0;
    }
}

static int create(psd_backend *backend, const psd_tier *tier, const psd_roster *roster,
                  const psd_origin *origin)
{
    return psd_launch_grid(backend, backend->swap_stream, psd_div_up(roster->count, ROWS_PER_BLOCK),
                           PSD_BLOCK, create_rows, *tier, *roster, *origin);
}

static __global__ void clear_dirty(psd_tier tier, psd_roster roster)
{
    size_t i = psd_thread_index();
    if (i < roster.count)
        *psd_tier_flags(&tier, roster.places[i]) &= ~PSD_ROW_DIRTY;
}

static int mark_clean(psd_backend *backend, const psd_tier *tier, const psd_roster *roster)
{
    return psd_launch_for(backend, backend->swap_stream, roster->count, clear_dirty, *tier,
                          *roster);
}

void psd_cuda_move_ops(psd_backend_ops *ops)
{
    ops->exchange = exchange_rows;
    ops->ferry = ferry;
    ops->create = create;
    ops->mark_clean = mark_clean;
}
