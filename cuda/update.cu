/* update.cu: the push, a segmented sum fused with the optimizer.
 *
 * A warp takes a tile of sorted positions, and its groups of lanes take the pieces that start
 * there. Most pieces are a whole run, which the group then applies. Of a longer run's pieces, the
 * one that finishes last adds up the sums, in order, and applies them. */
#include <cuda/atomic>

#include "cuda/pass.cuh"

#define WARPS (PSD_PASS_BLOCK / PSD_WARP)
#define LEAST_TILES 8000 /* enough to fill a large GPU */

/* No rule has this kind: the rows become the sums, finite or not. */
#define BARE_SUMS ((psd_optimizer_kind)(PSD_SUMS + 1))

struct __align__(16) piece
{
    psd_run run;
    uint32_t begin, place;
};

/* Adds term(i) over a range to the sum, in order, with as many loads at once as there are terms
 * for. A term says where its row is and how to scale it. */
template <uint32_t LOADS, bool SCALED, bool REPEAT = true, class Term, class Load>
static __device__ __forceinline__ void add_terms(psd_quad *sum, psd_run range, Term term, Load load)
{
    while (range.end - range.begin >= LOADS) {
        const float *rows[LOADS];
        float scales[LOADS];
        psd_quad quads[LOADS];
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++)
            rows[i] = term((size_t)range.begin + i, scales + i);
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++)
            quads[i] = load(rows[i]);
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++)
            sum->add(SCALED ? quads[i].times(scales[i]) : quads[i]);
        range.begin += LOADS;
        if (!REPEAT)
            break;
    }
    if constexpr (LOADS > 1)
        add_terms<LOADS / 2, SCALED, false>(sum, range, term, load);
}

/* One group of lanes, at work on one piece. */
template <psd_optimizer_kind KIND, uint32_t WIDTH> struct group {
    static constexpr bool PLAIN = WIDTH != 0;
    /* Narrow rows are bound by the wait for each load, and wide ones by registers. */
    static constexpr uint32_t LOADS = PLAIN && WIDTH <= 32 ? 2 * PSD_LOADS : PSD_LOADS;
    static constexpr uint32_t SPAN = PSD_WARP * PSD_QUAD; /* columns that a warp takes at once */
    static constexpr uint32_t KEPT = PSD_MAX(WIDTH / SPAN, 1); /* spans that stay in registers */
    const psd_device_pass &pass;
    const psd_rule &rule;
    const uint32_t width, lanes, lane, mask;
    psd_run run;
    uint32_t bits, pieces;

    __device__ __forceinline__ uint32_t source_at(size_t position, float *scale) const
    {
        return PLAIN ? __ldg(pass.plan.sorted_tags + position)
                     : psd_plan_source_at(&pass.plan, (uint32_t)position, scale);
    }

    __device__ __forceinline__ psd_quad sum_gradients(psd_run range, uint32_t column) const
    {
        auto term = [&](size_t position, float *scale) -> const float * {
            uint32_t source = source_at(position, scale);
            uint32_t slot = source >> pass.bag_bits;
            if (PLAIN)
                return (float *)((float4 *)pass.first_port.data +
                                 (int32_t)(source * pass.bag_quads + slot * pass.slot_quads +
                                           column / PSD_QUAD));
            psd_port port = psd_pass_port<PLAIN>(pass, slot);
            return port.data + (size_t)(source - (slot << pass.bag_bits)) * port.stride;
        };
        psd_quad sum = {};
        add_terms<LOADS, !PLAIN>(&sum, range, term, [&](const float *row) {
            return PLAIN ? psd_quad_of(__ldg((const float4 *)row))
                         : psd_quad_load(row, column, width, pass.aligned);
        });
        return sum;
    }

    __device__ __forceinline__ uint32_t cell_of(uint32_t position) const
    {
        return position >> psd_least_piece_bits(width);
    }

    __device__ __forceinline__ float *piece_sum(uint32_t begin) const
    {
        return (float *)pass.plan.temporary + cell_of(begin) * psd_round_up(width, PSD_QUAD);
    }

    /* Saves a piece's sum. True if it was the last of its run. */
    __device__ __forceinline__ bool hand_in(uint32_t begin) const
    {
        for (uint32_t column = lane * PSD_QUAD; column < width; column += lanes * PSD_QUAD)
            __stcg((float4 *)(piece_sum(begin) + column),
                   psd_float4_of(sum_gradients(psd_piece_at(run, bits, begin), column)));
        __syncwarp(mask);
        cuda::atomic_ref<uint32_t, cuda::thread_scope_device> arrivals(
            pass.plan.arrivals[cell_of(run.begin)]);
        uint32_t earlier = lane ? 0 : arrivals.fetch_add(1, cuda::memory_order_release);
        if (__shfl_sync(mask, earlier, 0, lanes) + 1 < pieces)
            return false;
        cuda::atomic_thread_fence(cuda::memory_order_acquire, cuda::thread_scope_device);
        if (KIND == BARE_SUMS && lane == 0) /* such a plan may be summed again */
            arrivals.store(0, cuda::memory_order_relaxed);
        __syncwarp(mask);
        return true;
    }

    __device__ __forceinline__ psd_quad gradient(uint32_t column) const
    {
        psd_quad sum = {};
        if (pieces == 1)
            sum = sum_gradients(run, column);
        else if (column < width)
            add_terms<LOADS, false>(
                &sum, {0, pieces},
                [&](size_t nth, float *) { return piece_sum(run.begin + ((uint32_t)nth << bits)); },
                [&](const float *row) { return psd_quad_of(__ldcg((float4 *)(row + column))); });
        for (uint32_t i = 0; i < PSD_QUAD; i++)
            sum.at[i] = psd_rule_gradient(KIND, &rule, column + i, sum.at[i]);
        return sum;
    }

    static __device__ __forceinline__ float squares_of(psd_quad gradient, uint32_t column)
    {
        float squares = 0;
        for (uint32_t i = 0; i < PSD_QUAD; i++)
            squares += psd_rule_square(KIND, column + i, gradient.at[i]);
        return squares;
    }

    /* A quad of weights, and its moments. */
    struct cells {
        psd_quad of[3];
    };

    __device__ __forceinline__ cells load(const float *row, uint32_t column) const
    {
        cells c = {};
        for (uint32_t part = 0; part <= psd_moments_of(KIND); part++)
            c.of[part] =
                psd_quad_load(row + part * width, column, width, PLAIN || width % PSD_QUAD == 0);
        return c;
    }

    __device__ __forceinline__ void step(const psd_visit &visit, float *row, uint32_t column,
                                         psd_quad gradient, cells c) const
    {
        for (uint32_t i = 0; i < PSD_QUAD; i++)
            psd_visit_element(KIND, &rule, &visit, column + i, gradient.at[i], &c.of[0].at[i],
                              &c.of[1].at[i], &c.of[2].at[i]);
        for (uint32_t part = 0; part <= psd_moments_of(KIND); part++)
            psd_quad_store(row + part * width, column, width, PLAIN || width % PSD_QUAD == 0,
                           c.of[part]);
    }

    /* In the plain form, all that follows the columns is one quad: a row of no width. Lanes visit
     * that in a register, so that it takes one load and one store. */
    static constexpr bool QUAD_TAIL = PLAIN && KIND != PSD_CTR && KIND != PSD_SUMS;

    __device__ __forceinline__ void load_visit(const float *row, psd_visit *visit) const
    {
        if (!QUAD_TAIL)
            return psd_visit_load(KIND, &rule, row, visit);
        psd_rule narrow = rule;
        narrow.width = 0;
        const psd_quad tail = psd_quad_load(row + (1 + psd_moments_of(KIND)) * WIDTH, 0, 1, true);
        psd_visit_load(KIND, &narrow, tail.at, visit);
    }

    __device__ __forceinline__ void store_visit(const psd_visit *visit, float *row) const
    {
        if (!QUAD_TAIL)
            return psd_visit_store(KIND, &rule, visit, row);
        psd_rule narrow = rule;
        narrow.width = 0;
        psd_quad tail = {};
        psd_visit_store(KIND, &narrow, visit, tail.at);
        psd_quad_store(row + (1 + psd_moments_of(KIND)) * WIDTH, 0, 1, true, tail);
    }

    __device__ __forceinline__ void store_sums(float *row) const
    {
        for (uint32_t column = lane * PSD_QUAD; column < width; column += SPAN)
            psd_quad_store(row, column, width, PLAIN || width % PSD_QUAD == 0, gradient(column));
    }

    /* Columns beyond the kept ones are summed twice: nothing may be written before all of the
     * gradient is known to be finite. False if it is not. */
    __device__ __forceinline__ bool apply(float *row) const
    {
        const uint32_t column = lane * PSD_QUAD;
        cells kept[KEPT];
        psd_quad heads[KEPT];
#pragma unroll
        for (uint32_t i = 0; i < KEPT; i++)
            kept[i] = load(row, column + i * SPAN);
        psd_visit visit = {};
        load_visit(row, &visit);
        psd_sums sums = {run.end - run.begin};
#pragma unroll
        for (uint32_t i = 0; i < KEPT; i++) {
            heads[i] = gradient(column + i * SPAN);
            sums.squares += squares_of(heads[i], column + i * SPAN);
        }
        for (uint32_t later = column + SPAN; !PLAIN && later < width; later += SPAN)
            sums.squares += squares_of(gradient(later), later);
#pragma unroll
        for (uint32_t other = lanes / 2; other; other /= 2)
            sums.squares += __shfl_xor_sync(mask, sums.squares, other);
        if (psd_needs_slot(KIND)) {
            float scale;
            for (uint32_t i = 0; i < PSD_CTR_VECTOR; i++)
                sums.head[i] = __shfl_sync(mask, heads[0].at[i], 0, lanes);
            uint32_t slot = source_at(run.begin, &scale) >> pass.bag_bits;
            sums.slot_id = psd_pass_port<PLAIN>(pass, slot).slot_id;
            sums.key = pass.plan.keys[pass.plan.sorted_leaders[run.begin]];
        }
        if (!psd_visit_decide(KIND, &rule, &sums, &visit))
            return false;
        __syncwarp(mask); /* every lane has read what lane 0 now writes */
        if (lane == 0)
            store_visit(&visit, row);
        if (!visit.learns)
            return true;
#pragma unroll
        for (uint32_t i = 0; i < KEPT; i++)
            step(visit, row, column + i * SPAN, heads[i], kept[i]);
        for (uint32_t later = column + SPAN; !PLAIN && later < width; later += SPAN)
            step(visit, row, later, gradient(later), load(row, later));
        return true;
    }
};

/* Whether a piece starts at this position. */
static __device__ __forceinline__ bool find_piece(const psd_device_pass &pass, uint32_t position,
                                                  piece *found)
{
    const uint32_t leader = pass.plan.sorted_leaders[position];
    if (leader == pass.plan.shape.keys)
        return false;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(pass.plan.sorted_tags + position));
    const psd_run run = pass.plan.runs[leader];
    const uint32_t size = 1U << psd_piece_bits(pass.width, run.end - run.begin);
    *found = {run, position, pass.plan.places[leader]};
    return position == run.begin ||
           (((position - run.begin) & (size - 1)) == 0 && run.end - position >= size);
}

/* As many as the kernel's registers allow without spilling. */
static constexpr int blocks_per_sm(psd_optimizer_kind kind, uint32_t width)
{
    const bool light = kind == PSD_SGD || kind == PSD_ROWWISE_ADAGRAD || kind == BARE_SUMS;
    if (width > PSD_WARP * PSD_QUAD)
        return light ? 8 : 6;
    if (light)
        return width >= 64 ? 10 : 8;
    return width ? 8 : 6;
}

/* A WIDTH other than 0 is the plain form, for rows that just fill their lanes. */
template <psd_optimizer_kind KIND, uint32_t WIDTH>
static __global__ void __launch_bounds__(PSD_PASS_BLOCK, blocks_per_sm(KIND, WIDTH))
    update_tiles(const __grid_constant__ psd_device_pass pass, psd_rule rule, uint32_t uses,
                 uint32_t tile, unsigned long long *skipped)
{
    __shared__ piece tiles[WARPS][PSD_WARP];
    piece *pieces = tiles[threadIdx.x / PSD_WARP];
    const uint32_t in_warp = threadIdx.x % PSD_WARP;
    const uint32_t position = (blockIdx.x * WARPS + threadIdx.x / PSD_WARP) * tile + in_warp;
    piece found;
    const bool starts = in_warp < tile && position < uses && find_piece(pass, position, &found);
    const uint32_t starters = __ballot_sync(PSD_WHOLE_WARP, starts);
    if (starts)
        pieces[__popc(starters & ((1U << in_warp) - 1))] = found;
    __syncwarp();

    const uint32_t width = rule.width = WIDTH ? WIDTH : pass.width;
    const uint32_t lanes = WIDTH ? PSD_MIN(WIDTH / PSD_QUAD, PSD_WARP) : 1U << pass.lane_bits;
    const uint32_t groups = PSD_WARP / lanes;
    const uint32_t count = __popc(starters);
    group<KIND, WIDTH> g = {pass, rule, width, lanes, in_warp & (lanes - 1), psd_group_mask(lanes)};
    uint32_t refused = 0;
    for (uint32_t nth = in_warp / lanes; nth < count; nth += groups) {
        const piece p = pieces[nth];
        const uint32_t length = p.run.end - p.run.begin;
        g.run = p.run;
        g.pieces = 1;
        if (length >= 2U << psd_least_piece_bits(width)) {
            g.bits = psd_piece_bits(width, length);
            g.pieces = length >> g.bits;
            if (!g.hand_in(p.begin))
                continue;
        }
        if constexpr (KIND == BARE_SUMS)
            g.store_sums(psd_pass_row(pass, p.place));
        else
            refused += !g.apply(psd_pass_row(pass, p.place));
    }
    if (refused && g.lane == 0)
        atomicAdd(skipped, refused);
}

template <psd_optimizer_kind KIND> static auto kernel_for(const psd_device_pass *pass)
{
    switch (psd_pass_is_plain(pass) && pass->compact ? pass->width : 0) {
    case 8:
        return update_tiles<KIND, 8>;
    case 16:
        return update_tiles<KIND, 16>;
    case 32:
        return update_tiles<KIND, 32>;
    case 64:
        return update_tiles<KIND, 64>;
    case 128:
        return update_tiles<KIND, 128>;
    case 256:
        return update_tiles<KIND, 256>;
    default:
        return update_tiles<KIND, 0>;
    }
}

static int update(psd_backend *backend, const psd_pass *from, const psd_rule *rule,
                  uint64_t *skipped)
{
    const uint32_t uses = from->head->report.uses;
    if (!uses)
        return 0;
    if (from->head->report.unsorted)
        PSD_TRY(psd_cuda_sort(backend, from->plan, from->stream));
    psd_device_pass pass;
    PSD_TRY(psd_pass_prepare(backend, from, &pass));
    /* A tile's pieces take turns, so a small batch is spread more thinly. */
    uint32_t tile = PSD_WARP;
    while (tile > PSD_WARP >> pass.lane_bits && uses / tile < LEAST_TILES)
        tile /= 2;
    decltype(&kernel_for<PSD_SGD>) kinds[] = {
        kernel_for<PSD_SGD>,  kernel_for<PSD_ADAGRAD>, kernel_for<PSD_ROWWISE_ADAGRAD>,
        kernel_for<PSD_ADAM>, kernel_for<PSD_CTR>,     kernel_for<PSD_SUMS>,
        kernel_for<BARE_SUMS>};
    return psd_launch_grid(backend, from->stream, psd_div_up(uses, tile * WARPS), PSD_PASS_BLOCK,
                           kinds[rule->kind](&pass), pass, *rule, uses, tile,
                           (unsigned long long *)skipped);
}

static int sum(psd_backend *backend, const psd_pass *pass)
{
    psd_rule rule = {};
    rule.kind = BARE_SUMS;
    rule.scale = 1;
    return update(backend, pass, &rule, NULL);
}

void psd_cuda_update_ops(psd_backend_ops *ops)
{
    ops->update = update;
    ops->sum = sum;
}
