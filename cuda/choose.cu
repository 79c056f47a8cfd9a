/* choose.cu: picks victims on the GPU. A histogram of scores gives the score to cut at. */
#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"

#define PLACES_PER_BLOCK 2048
#define SCORES_PER_THREAD (PSD_SCORES / PSD_BLOCK)

typedef psd_block_list<PLACES_PER_BLOCK> place_list;

/* Calls visit(place, score) for the thread's part of the window. */
template <class Visit>
static __device__ void score_places(const psd_tier &tier, const psd_choice &choice, Visit visit)
{
    uint32_t places[PLACES_PER_BLOCK / PSD_BLOCK];
    uint32_t scores[PLACES_PER_BLOCK / PSD_BLOCK];
#pragma unroll
    for (uint32_t i = 0; i < PSD_COUNT_OF(places); i++) {
        uint32_t nth = blockIdx.x * PLACES_PER_BLOCK + i * PSD_BLOCK + threadIdx.x;
        places[i] = psd_choice_place(&tier, &choice, PSD_MIN(nth, choice.window - 1));
        uint32_t score = psd_choice_score(&tier, &choice, places[i]);
        scores[i] = nth < choice.window ? score : PSD_SCORE_PINNED;
    }
#pragma unroll
    for (uint32_t i = 0; i < PSD_COUNT_OF(places); i++)
        if (scores[i] != PSD_SCORE_PINNED)
            visit(places[i], scores[i]);
}

static __global__ void tally(psd_tier tier, psd_choice choice, psd_tallies *tallies)
{
    __shared__ uint32_t counts[PSD_SCORES];
    for (uint32_t s = threadIdx.x; s < PSD_SCORES; s += PSD_BLOCK)
        counts[s] = 0;
    __syncthreads();
    score_places(tier, choice, [&](uint32_t, uint32_t score) { atomicAdd(&counts[score], 1); });
    __syncthreads();
    for (uint32_t s = threadIdx.x; s < PSD_SCORES; s += PSD_BLOCK)
        if (counts[s])
            atomicAdd(&tallies->histogram[s], counts[s]);
}

/* Word by word, so that the writes to host memory coalesce. */
static __device__ void emit(const psd_tier &tier, const psd_choice &choice, const place_list &list,
                            uint32_t start)
{
    const uint32_t words = sizeof(psd_entry) / sizeof(uint32_t);
    const uint32_t first = list.count ? PSD_MIN(start + list.first, choice.wanted) : 0;
    const uint32_t count = PSD_MIN(list.count, choice.wanted - first);
    for (uint32_t i = threadIdx.x; i < count; i += PSD_BLOCK)
        choice.places[first + i] = list.items[i];
    for (uint32_t i = threadIdx.x; i < count * words; i += PSD_BLOCK)
        ((uint32_t *)(choice.victims + first))[i] =
            ((const uint32_t *)(tier.entries + list.items[i / words]))[i % words];
}

static __global__ void pick(psd_tier tier, psd_choice choice, psd_tallies *tallies,
                            uint32_t *chosen)
{
    using Scan = cub::BlockScan<uint32_t, PSD_BLOCK>;
    __shared__ Scan::TempStorage scan;
    __shared__ uint32_t cut, below_cut;
    __shared__ place_list below, at;
    uint32_t counts[SCORES_PER_THREAD];
    uint32_t lower[SCORES_PER_THREAD];
    uint32_t *mine = tallies->histogram + threadIdx.x * SCORES_PER_THREAD;
    for (uint32_t i = 0; i < SCORES_PER_THREAD; i++)
        counts[i] = mine[i];
    uint32_t candidates;
    Scan(scan).ExclusiveSum(counts, lower, candidates);
    const uint32_t total = PSD_MIN(candidates, choice.wanted);
    if (threadIdx.x == 0 && !total)
        cut = below_cut = 0;
    for (uint32_t i = 0; i < SCORES_PER_THREAD; i++)
        if (lower[i] < total && total <= lower[i] + counts[i]) {
            cut = threadIdx.x * SCORES_PER_THREAD + i;
            below_cut = lower[i];
        }
    below.start();
    at.start();
    score_places(tier, choice, [&](uint32_t place, uint32_t score) {
        if (score <= cut)
            (score < cut ? below : at).add(place);
    });
    below.claim(&tallies->first);
    at.claim(&tallies->second);
    emit(tier, choice, below, 0);
    emit(tier, choice, at, below_cut);
    if (!psd_is_last_block(tallies))
        return;
    for (uint32_t i = 0; i < SCORES_PER_THREAD; i++)
        mine[i] = 0;
    if (threadIdx.x == 0) {
        tallies->first = tallies->second = 0;
        *chosen = total;
    }
}

static int choose(psd_backend *backend, const psd_tier *tier, const psd_choice *choice,
                  uint32_t *chosen)
{
    psd_tallies *tallies = psd_cuda_of(backend)->tallies;
    unsigned blocks = (unsigned)psd_div_up(choice->window, PLACES_PER_BLOCK);
    PSD_TRY(psd_launch_grid(backend, backend->index_stream, blocks, PSD_BLOCK, tally, *tier,
                            *choice, tallies));
    return psd_launch_grid(backend, backend->index_stream, blocks, PSD_BLOCK, pick, *tier, *choice,
                           tallies, chosen);
}

void psd_cuda_choose_ops(psd_backend_ops *ops)
{
    ops->choose = choose;
}
