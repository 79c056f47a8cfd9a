/* group.c: four passes, each of whose tasks fits a core's own cache and locks nothing.
 *
 *   tally    Each block of uses counts its keys, and deals the tallies into shares by hash.
 *   join     Each share goes through the blocks in order. A key's first tally becomes its head.
 *   number   Each block gives its heads their numbers and runs.
 *   scatter  Each block puts its uses into those runs.
 *
 * A key's tallies are in the order of its uses, so the sort is stable however the batch is cut. */
#include "cache/cpu/group.h"

#include <stdatomic.h>

#include "cache/carve.h"

#define LEAST_BLOCK_USES 2048
#define RECENT_BITS 14
#define MOST_SHARE_BITS 6
#define FENCES ((1U << MOST_SHARE_BITS) + 1)
#define SEGMENTS_AHEAD 4
#define HALF_BITS 16 /* meanwhile, a use's `leader` is its tally, above its rank in that */

/* Some uses of one key in one block. */
typedef struct psd_tally {
    union {
        uint64_t key;
        struct { /* of a head, once it is numbered */
            uint32_t number, position;
        };
    };
    uint32_t head;
    uint32_t uses; /* once joined: for a head, all the key's; otherwise, those before its own */
} psd_tally;

static size_t lay_out(uint32_t keys, void *memory, psd_grouping *g)
{
    psd_carver carver = {memory, PSD_CACHE_LINE, 0};
    PSD_CARVE(&carver, g->tallies, keys);
    PSD_CARVE(&carver, g->cells, 2 * (size_t)keys);
    PSD_CARVE(&carver, g->fences, psd_div_up(keys, LEAST_BLOCK_USES) * FENCES);
    return carver.bytes;
}

size_t psd_grouping_bytes(uint32_t keys)
{
    return lay_out(keys, NULL, &(psd_grouping){0});
}

uint64_t *psd_group_keys(const psd_plan *plan)
{
    psd_grouping g;
    lay_out(plan->shape.keys, plan->temporary, &g);
    return (uint64_t *)g.cells;
}

psd_grouping psd_grouping_of(const psd_plan *plan, uint32_t threads)
{
    psd_grouping g = {.plan = plan, .uses = plan->head->report.uses};
    g.block_uses = PSD_MOST_BLOCK_USES;
    while (g.block_uses > LEAST_BLOCK_USES && g.uses < 2 * threads * g.block_uses)
        g.block_uses /= 2;
    g.blocks = (uint32_t)psd_div_up(g.uses, g.block_uses);
    g.share_bits = PSD_MIN(psd_bit_width(g.blocks / 2), MOST_SHARE_BITS);
    lay_out(plan->shape.keys, plan->temporary, &g);
    return g;
}

static uint16_t *fences_of(const psd_grouping *g, size_t block)
{
    return g->fences + block * FENCES;
}

static uint32_t tallies_in(const psd_grouping *g, size_t begin)
{
    return fences_of(g, begin / g->block_uses)[1U << g->share_bits];
}

/* Cheap, because a collision only costs time. */
static uint32_t recent_cell(uint64_t key)
{
    return (uint32_t)((key ^ key >> 32) * 0x9e3779b97f4a7c15ULL >> (64 - RECENT_BITS));
}

/* The first key to reach a cell keeps it, and each use of a later one is a tally of its own.
 * Frequent keys come early, so that finds most repeats, and takes no branch. */
void psd_group_block(const psd_grouping *grouping, size_t begin, size_t end)
{
    const uint64_t *keys = grouping->plan->keys + begin;
    const uint32_t uses = (uint32_t)(end - begin);
    const uint32_t shift = RECENT_BITS - grouping->share_bits;
    uint16_t recent[1 << RECENT_BITS];
    uint16_t cell_of[PSD_MOST_BLOCK_USES];
    for (uint32_t use = uses; use--;)
        recent[cell_of[use] = (uint16_t)recent_cell(keys[use])] = (uint16_t)use;

    uint32_t *leaders = grouping->plan->leaders + begin;
    uint16_t firsts[PSD_MOST_BLOCK_USES];
    uint32_t count = 0;
    for (uint32_t use = 0; use < uses; use++) {
        uint32_t first = recent[cell_of[use]];
        leaders[use] = first = use + ((first - use) & -(uint32_t)(keys[first] == keys[use]));
        firsts[count] = (uint16_t)use;
        count += first == use;
    }

    uint32_t next[FENCES] = {0};
    for (uint32_t i = 0; i < count; i++)
        next[(cell_of[firsts[i]] >> shift) + 1]++;
    uint16_t *fences = fences_of(grouping, begin / grouping->block_uses);
    for (uint32_t share = 0, sum = 0; share < FENCES; share++)
        fences[share] = (uint16_t)(next[share] = sum += next[share]);

    psd_tally *tallies = grouping->tallies + begin;
    uint16_t *tally_of = recent;
    memset(tallies, 0, count * sizeof *tallies);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t at = next[cell_of[firsts[i]] >> shift]++;
        tallies[at].key = keys[firsts[i]];
        tallies[at].head = (uint32_t)begin + at;
        tally_of[firsts[i]] = (uint16_t)at;
    }
    for (uint32_t use = 0; use < uses; use++) {
        uint32_t at = tally_of[leaders[use]];
        leaders[use] = at << HALF_BITS | tallies[at].uses++;
    }
}

static psd_run segment_of(const psd_grouping *g, uint32_t block, size_t share)
{
    const uint16_t *fence = fences_of(g, block) + share;
    return (psd_run){block * g->block_uses + fence[0], block * g->block_uses + fence[1]};
}

/* Each cell is zero, or 1 + a head. */
PSD_INLINE void join_tally(psd_tally *tallies, uint32_t at, uint32_t *cells, uint32_t cell_count)
{
    psd_tally *tally = &tallies[at];
    uint32_t cell = psd_hash_bucket(psd_key_hash(tally->key), cell_count);
    for (; cells[cell]; cell = cell + 1 == cell_count ? 0 : cell + 1) {
        psd_tally *head = &tallies[cells[cell] - 1];
        if (head->key == tally->key) {
            uint32_t before = head->uses;
            head->uses += tally->uses;
            tally->head = cells[cell] - 1;
            tally->uses = before;
            return;
        }
    }
    cells[cell] = at + 1;
}

static void join(void *context, size_t share, size_t next_share)
{
    const psd_grouping *g = context;
    size_t before = 0, through = 0, all = 0;
    for (uint32_t block = 0; block < g->blocks; block++) {
        before += fences_of(g, block)[share];
        through += fences_of(g, block)[next_share];
        all += fences_of(g, block)[FENCES - 1];
    }
    const size_t cells_each = PSD_MIN(2 * (size_t)g->plan->shape.keys / all, 8);
    const uint32_t cell_count = (uint32_t)((through - before) * cells_each);
    uint32_t *cells = memset(g->cells + before * cells_each, 0, cell_count * sizeof *cells);
    for (uint32_t block = 0; block < g->blocks; block++) {
        psd_run soon = segment_of(g, PSD_MIN(block + SEGMENTS_AHEAD, g->blocks - 1), share);
        for (; soon.begin < soon.end; soon.begin += PSD_CACHE_LINE / sizeof(psd_tally))
            psd_prefetch_line(&g->tallies[soon.begin]);
        for (psd_run segment = segment_of(g, block, share); segment.begin < segment.end;)
            join_tally(g->tallies, segment.begin++, cells, cell_count);
    }
}

/* The padding key has no number, and its uses go last. */
static void number(void *context, size_t begin, size_t end)
{
    psd_grouping *g = context;
    const psd_plan plan = *g->plan;
    const psd_plan_head head = *plan.head;
    psd_tally *tallies = g->tallies + begin;
    uint16_t heads[PSD_MOST_BLOCK_USES];
    uint32_t count = 0;
    uint32_t uses = 0;
    (void)end;
    for (uint32_t at = 0, last = tallies_in(g, begin); at < last; at++) {
        uint32_t is_head = tallies[at].head == begin + at;
        if (psd_plan_is_padding(&head, tallies[at].key) && is_head) {
            tallies[at].number = plan.shape.keys;
            tallies[at].position = g->uses - tallies[at].uses;
            continue;
        }
        heads[count] = (uint16_t)at;
        count += is_head;
        uses += tallies[at].uses & -is_head;
    }
    const uint64_t claim = atomic_fetch_add(&g->claimed, (uint64_t)count << 32 | uses);
    uint64_t *keys = psd_group_keys(&plan);
    psd_run run = {0, (uint32_t)claim};
    for (uint32_t i = 0, next = (uint32_t)(claim >> 32); i < count; i++, next++) {
        psd_tally *tally = &tallies[heads[i]];
        run = (psd_run){run.end, run.end + tally->uses};
        keys[next] = tally->key;
        if (plan.runs)
            plan.runs[next] = run;
        tally->number = next;
        tally->position = run.begin;
    }
}

static void scatter(void *context, size_t begin, size_t end)
{
    const psd_grouping *g = context;
    const psd_plan plan = *g->plan;
    const psd_tally *all = g->tallies;
    const psd_tally *tallies = all + begin;
    struct {
        uint32_t number, position;
    } goals[PSD_MOST_BLOCK_USES];
    const uint32_t count = tallies_in(g, begin);
    for (uint32_t at = 0; at < count; at++) {
        psd_prefetch_line(&all[tallies[PSD_MIN(at + PSD_CPU_AHEAD, count - 1)].head]);
        const psd_tally *head = &all[tallies[at].head];
        goals[at].number = head->number;
        goals[at].position =
            head->position + (tallies[at].uses & -(uint32_t)(head != tallies + at));
        if (plan.runs)
            psd_prefetch_line(&plan.sorted_tags[goals[at].position]);
    }
    for (size_t use = begin; use < end; use++) {
        const uint32_t at = plan.leaders[use] >> HALF_BITS;
        const uint32_t position = goals[at].position + (uint16_t)plan.leaders[use];
        plan.leaders[use] = goals[at].number;
        if (plan.runs)
            plan.sorted_tags[position] = plan.tags[use];
    }
}

void psd_group_finish(psd_grouping *grouping, psd_pool *pool)
{
    psd_pool_run(pool, grouping->uses ? 1U << grouping->share_bits : 0, 1, join, grouping);
    psd_pool_run(pool, grouping->uses, grouping->block_uses, number, grouping);
    psd_pool_run(pool, grouping->uses, grouping->block_uses, scatter, grouping);
    grouping->plan->head->report.distinct = (uint32_t)(grouping->claimed >> 32);
}
