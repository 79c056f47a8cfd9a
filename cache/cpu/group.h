/* group.h: finds a batch's distinct keys, and sorts their uses, on the CPU.
 *
 * The keys are numbered from 0, and a key's number stands where plan.h speaks of its leader. The
 * runs lie in the order of the numbers. */
#ifndef PSD_CACHE_CPU_GROUP_H
#define PSD_CACHE_CPU_GROUP_H

#include "cache/cpu/cpu.h"

#define PSD_MOST_BLOCK_USES 8192

typedef struct psd_grouping {
    const psd_plan *plan;
    uint32_t uses, block_uses, blocks, share_bits;
    struct psd_tally *tallies;
    uint32_t *cells;
    uint16_t *fences; /* for each block, where its shares of tallies start, and the last ends */
    _Atomic uint64_t claimed; /* numbers in the high half, and sorted positions in the low */
} psd_grouping;

/* Of a plan's temporary memory. */
size_t psd_grouping_bytes(uint32_t keys);

psd_grouping psd_grouping_of(const psd_plan *plan, uint32_t threads);

/* For each `block_uses` uses, once their keys are gathered. Blocks may go in parallel. */
void psd_group_block(const psd_grouping *grouping, size_t begin, size_t end);

/* Fills in the plan's leaders, runs and sorted tags, and the report's count of distinct keys. */
void psd_group_finish(psd_grouping *grouping, psd_pool *pool);

/* The keys by number. The temporary memory before them is free again, and holds a word a key. */
uint64_t *psd_group_keys(const psd_plan *plan);

#endif
