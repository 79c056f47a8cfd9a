/* region.h: memory that grows and shrinks at its end, and never moves.
 *
 * Kernels may thus read a cache's rows while it grows. Memory is mapped in chunks of at most an
 * eighth of the region, and only whole chunks go back, unless the region is exact. */
#ifndef PSD_CACHE_REGION_H
#define PSD_CACHE_REGION_H

#include "cache/backend.h"
#include "core/pool.h"

/* Zeroed, then given the members above `base`. */
typedef struct psd_region {
    psd_backend *owner;
    psd_backend *pinner; /* the device that must reach this host memory, or NULL */
    psd_pool *pool;
    bool one_piece; /* as the copy engine needs of pinned memory. It loses its contents to grow. */
    bool exact;     /* it shrinks to any size, for which a GPU maps it page by page. Not pinned. */
    size_t most_bytes;

    uint8_t *base;
    size_t bytes;
    size_t *ends; /* of the chunks */
    size_t chunks;
} psd_region;

/* Grows to exactly `bytes`, or shrinks to the first end of a chunk at or above it.
 * After a failure it is as it was, or empty if it is of one piece. */
int psd_region_resize(psd_region *region, size_t bytes);

/* The last end of a chunk at or below `bytes`. */
size_t psd_region_floor(const psd_region *region, size_t bytes);

void psd_region_fini(psd_region *region);

#endif
