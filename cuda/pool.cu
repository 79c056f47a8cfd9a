/* pool.cu: the pull.
 *
 * A group of lanes takes a tile: consecutive bags of one slot, with about the same number of uses
 * whatever the slot. Its lanes look up the uses' places together, and then stream through the rows.
 * Slots go in order, so a slot's hot rows stay in the cache. Each layer of the grid takes 128
 * columns. */
#include "cuda/pass.cuh"

/* PSD_NO_PLACE for a use that counts as zeros. */
static __device__ __forceinline__ uint32_t place_of(const psd_device_pass &pass, uint32_t leader,
                                                    bool existing_only)
{
    if (leader == pass.plan.shape.keys)
        return PSD_NO_PLACE;
    const uint32_t place = pass.plan.places[leader];
    const psd_row_tail *tail = psd_row_tail_of(pass.layout, psd_pass_row(pass, place));
    return !existing_only || tail->flags & PSD_ROW_EXISTS ? place : PSD_NO_PLACE;
}

template <uint32_t LANES, bool PLAIN>
static __global__ void __launch_bounds__(PSD_PASS_BLOCK)
    pool_tiles(const psd_device_pass pass, uint32_t tiles, bool existing_only)
{
    const psd_plan &plan = pass.plan;
    constexpr uint32_t HELD = PSD_MAX(PSD_LOADS / LANES, 1); /* uses that a lane looks up at once */
    const size_t tile = psd_thread_index() / LANES;
    if (tile >= tiles)
        return;
    const uint32_t lane = threadIdx.x % LANES;
    const uint32_t mask = psd_group_mask(LANES);
    const uint32_t column = (blockIdx.y * LANES + lane) * PSD_QUAD;
    const uint32_t s = psd_slot_of<&psd_plan_slot::first_tile>(&plan, (uint32_t)tile);
    const psd_plan_slot *slot = &plan.slots[s];
    const uint32_t first_bag = ((uint32_t)tile - slot->first_tile) * slot->tile_bags;
    const uint32_t bags = PSD_MIN(slot->tile_bags, slot->bags - first_bag);
    const uint32_t *starts = plan.bag_starts + slot->first_bag + first_bag;
    const uint32_t ends = starts[PSD_MIN(lane + 1, bags)]; /* lane b holds bag b's */
    const uint32_t begin = starts[0];
    const uint32_t end = __shfl_sync(mask, ends, LANES - 1, LANES);
    const psd_port port = psd_pass_port<PLAIN>(pass, s);

    float *out = port.data + (size_t)first_bag * port.stride;
    uint32_t bag = 0;
    uint32_t bag_end = __shfl_sync(mask, ends, 0, LANES);
    psd_quad sum = {};
    auto finish_bag = [&] {
        psd_quad_store(out, column, pass.width, PLAIN || pass.aligned, sum);
        sum = {};
        out += port.stride;
        bag_end = __shfl_sync(mask, ends, ++bag, LANES);
    };
    for (uint32_t first = begin; first < end; first += HELD * LANES) {
        uint32_t places[HELD];
        float scales[HELD];
#pragma unroll
        for (uint32_t i = 0; i < HELD; i++) {
            const uint32_t use = first + i * LANES + lane;
            places[i] =
                place_of(pass, use < end ? plan.leaders[use] : plan.shape.keys, existing_only);
            scales[i] = !PLAIN && plan.scales && places[i] != PSD_NO_PLACE ? plan.scales[use] : 1;
        }
        for (uint32_t nth = 0; nth < PSD_MIN(LANES, end - first); nth += PSD_LOADS) {
            psd_quad rows[PSD_LOADS];
#pragma unroll
            for (uint32_t i = 0; i < PSD_LOADS; i++) {
                uint32_t place = __shfl_sync(mask, places[i / LANES], nth + i, LANES);
                /* A cached row is padded, so its last columns can always be read as a quad. */
                rows[i] = psd_quad_load(psd_pass_row(pass, place), column,
                                        place == PSD_NO_PLACE ? 0 : pass.width, true);
            }
#pragma unroll
            for (uint32_t i = 0; i < PSD_LOADS; i++) {
                const uint32_t use = first + nth + i;
                while (use >= bag_end && use < end)
                    finish_bag();
                sum.add(PLAIN
                            ? rows[i]
                            : rows[i].times(__shfl_sync(mask, scales[i / LANES], nth + i, LANES)));
            }
        }
    }
    while (bag < bags)
        finish_bag();
}

template <bool PLAIN> static auto kernel_for(uint32_t lane_bits)
{
    decltype(&pool_tiles<1, PLAIN>) kernels[] = {pool_tiles<1, PLAIN>,  pool_tiles<2, PLAIN>,
                                                 pool_tiles<4, PLAIN>,  pool_tiles<8, PLAIN>,
                                                 pool_tiles<16, PLAIN>, pool_tiles<32, PLAIN>};
    return kernels[lane_bits];
}

static int pool(psd_backend *backend, const psd_pass *from, bool existing_only)
{
    const uint32_t tiles = from->head->report.tiles;
    if (!tiles)
        return 0;
    psd_device_pass pass;
    PSD_TRY(psd_pass_prepare(backend, from, &pass));
    dim3 grid(psd_div_up((size_t)tiles << pass.lane_bits, PSD_PASS_BLOCK),
              psd_div_up(pass.width, PSD_WARP * PSD_QUAD));
    return psd_launch_grid(backend, from->stream, grid, PSD_PASS_BLOCK,
                           psd_pass_is_plain(&pass) ? kernel_for<true>(pass.lane_bits)
                                                    : kernel_for<false>(pass.lane_bits),
                           pass, tiles, existing_only);
}

void psd_cuda_pool_ops(psd_backend_ops *ops)
{
    ops->pool = pool;
}
