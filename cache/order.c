/* order.c: puts a trip's moves roughly into the order of their host places.
 *
 * A GPU reaches host memory half as fast again that way. It is a counting sort in which each thread
 * takes a span of the places, and so writes its own part of the result. */
#include "cache/state.h"

#define BIN_BITS 14
#define MOVES_PER_THREAD 4096
#define SIEVE 1024

typedef struct job {
    const psd_move *moves;
    psd_move *sorted;
    uint32_t count, shift;
    uint32_t bins; /* the last is for the moves that visit no host place */
    uint32_t total;
} job;

/* An empty move is beyond every bin. */
static uint32_t bin_of(const job *j, psd_move move)
{
    uint32_t place = PSD_MIN(move.in, move.out);
    return PSD_MIN(place >> j->shift, j->bins - 1) + (place == PSD_NO_PLACE);
}

/* Lists those of SIEVE moves that fall into the span, without a branch to mispredict. */
static uint32_t sift(const job *j, uint32_t first, psd_run span, uint32_t *mine, uint32_t *lower)
{
    uint32_t count = 0;
    uint32_t below = 0;
    for (uint32_t i = first; i < PSD_MIN(first + SIEVE, j->count); i++) {
        uint32_t bin = bin_of(j, j->moves[i]);
        mine[count] = i;
        count += bin - span.begin < span.end - span.begin;
        below += bin < span.begin;
    }
    *lower += below;
    return count;
}

static void sort_span(void *context, size_t begin, size_t end)
{
    job *shared = context;
    const job j = {shared->moves, shared->sorted, shared->count, shared->shift, shared->bins, 0};
    const psd_run span = {(uint32_t)begin, (uint32_t)end};
    uint32_t starts[(1 << BIN_BITS) + 2];
    uint32_t mine[SIEVE];
    memset(starts, 0, (end - begin + 1) * sizeof *starts);
    for (uint32_t first = 0; first < j.count; first += SIEVE)
        for (uint32_t n = sift(&j, first, span, mine, &starts[0]); n--;)
            starts[bin_of(&j, j.moves[mine[n]]) - begin + 1]++;
    for (size_t bin = 0; bin < end - begin; bin++)
        starts[bin + 1] += starts[bin];
    if (end == j.bins)
        shared->total = starts[end - begin];
    for (uint32_t first = 0, ignored = 0; first < j.count; first += SIEVE)
        for (uint32_t n = sift(&j, first, span, mine, &ignored); n--;)
            j.sorted[starts[bin_of(&j, j.moves[mine[n]]) - begin]++] = j.moves[mine[n]];
}

/* Returns how many of the moves have anything to do. */
uint32_t psd_moves_sort(psd_pool *pool, psd_shuttle *s, uint32_t host_places)
{
    const uint32_t count = s->device.count;
    const uint32_t bits = PSD_MIN(psd_bit_width(count / 2), BIN_BITS);
    const uint32_t shift = psd_bit_width(host_places >> bits);
    job j = {s->moves, s->sorted_moves, count, shift, (host_places >> shift) + 2, 0};
    size_t threads = PSD_MIN(psd_pool_threads(pool), psd_div_up(count, MOVES_PER_THREAD));
    psd_pool_run(pool, j.bins, psd_div_up(j.bins, threads), sort_span, &j);
    return j.total;
}
