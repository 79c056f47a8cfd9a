#include "cache/region.h"

#include <stdlib.h>

#include "core/error.h"

#define LEAST_CHUNKS 8
#define LEAST_CHUNK ((size_t)4096)
#define HUGE_PAGE ((size_t)2 << 20)
#define PINNED_CHUNKS 3 /* of one growth */
#define LEAST_PINNED_CHUNK (7 * HUGE_PAGE)

/* Where the pages under the first `bytes` end. Large regions keep to huge pages. */
static size_t page_end(const psd_region *region, size_t bytes)
{
    size_t page = region->owner->page_bytes;
    return psd_round_up(bytes, bytes < 16 * HUGE_PAGE ? page : PSD_MAX(page, HUGE_PAGE));
}

/* Pinning is ten times faster on pages that are there already. */
static void touch(void *context, size_t begin, size_t end)
{
    for (size_t at = begin; at < end; at += LEAST_CHUNK)
        ((volatile uint8_t *)context)[at] = 0;
}

/* A GPU unmaps only what it mapped in one call, and unpins only what it pinned in one. */
static int add_chunk(psd_region *region, size_t end)
{
    uint8_t *start = region->base + page_end(region, region->bytes);
    size_t bytes = page_end(region, end) - page_end(region, region->bytes);
    if (bytes)
        PSD_TRY(region->pinner ? PSD_CALL(region->pinner, pin, start, bytes)
                               : PSD_CALL(region->owner, map, start, bytes));
    region->bytes = region->ends[region->chunks++] = end;
    return 0;
}

static int add_chunks(psd_region *region, size_t bytes, size_t chunk)
{
    while (region->bytes < bytes)
        PSD_TRY(add_chunk(region, PSD_MIN(region->bytes + chunk, bytes)));
    return 0;
}

/* The pool touches the later chunks while this thread pins the earlier ones. */
static int add_pinned_chunks(psd_region *region, size_t bytes, size_t chunk)
{
    const size_t begin = page_end(region, region->bytes);
    const size_t end = page_end(region, bytes);
    const size_t first_end = page_end(region, PSD_MIN(region->bytes + chunk, bytes));
    PSD_TRY(PSD_CALL(region->owner, map, region->base + begin, end - begin));
    psd_pool_run(region->pool, first_end - begin, HUGE_PAGE, touch, region->base + begin);
    psd_loop *touching =
        psd_pool_begin(region->pool, end - first_end, HUGE_PAGE, touch, region->base + first_end);
    int rc = add_chunks(region, bytes, chunk);
    psd_pool_end(touching);
    const size_t pinned = page_end(region, region->bytes);
    if (rc < 0)
        PSD_CALL(region->owner, unmap, region->base + pinned, end - pinned);
    return rc;
}

static void shrink(psd_region *region, size_t bytes)
{
    while (region->bytes > bytes) {
        const size_t begin = region->chunks > 1 ? region->ends[region->chunks - 2] : 0;
        if (begin < bytes && !region->exact)
            return;
        const size_t end = PSD_MAX(begin, bytes);
        uint8_t *start = region->base + page_end(region, end);
        size_t mapped = page_end(region, region->bytes) - page_end(region, end);
        if (mapped && region->pinner)
            PSD_CALL(region->pinner, unpin, start);
        if (mapped)
            PSD_CALL(region->owner, unmap, start, mapped);
        region->bytes = region->ends[region->chunks - 1] = end;
        region->chunks -= end == begin;
    }
}

static size_t chunk_for(const psd_region *region, size_t bytes)
{
    if (region->one_piece)
        return bytes;
    if (region->exact && !region->owner->is_host)
        return region->owner->page_bytes;
    const size_t most = PSD_MAX(psd_div_up(bytes, LEAST_CHUNKS), LEAST_CHUNK);
    const size_t growth = bytes - region->bytes;
    return region->pinner
               ? PSD_MIN(most, PSD_MAX(psd_div_up(growth, PINNED_CHUNKS), LEAST_PINNED_CHUNK))
               : most;
}

int psd_region_resize(psd_region *region, size_t bytes)
{
    size_t before = region->bytes;
    if (bytes <= before) {
        shrink(region, bytes);
        return 0;
    }
    if (bytes > region->most_bytes)
        return psd_fail(PSD_ENOMEM, "%s has less than %zu bytes", region->owner->name, bytes);
    const size_t chunk = chunk_for(region, bytes);
    const size_t chunks = region->chunks + psd_div_up(bytes - before, chunk);
    size_t *ends = realloc(region->ends, chunks * sizeof *ends);
    if (!ends)
        return psd_fail(PSD_ENOMEM, "no memory to grow a cache");
    region->ends = ends;
    if (!region->base) {
        void *base;
        PSD_TRY(PSD_CALL(region->owner, reserve, page_end(region, region->most_bytes), &base));
        region->base = base;
    }
    if (region->one_piece)
        shrink(region, before = 0);
    int rc = (region->pinner ? add_pinned_chunks : add_chunks)(region, bytes, chunk);
    if (rc < 0)
        shrink(region, before);
    return rc;
}

size_t psd_region_floor(const psd_region *region, size_t bytes)
{
    size_t chunks = region->chunks;
    while (chunks && region->ends[chunks - 1] > bytes)
        chunks--;
    return chunks ? region->ends[chunks - 1] : 0;
}

void psd_region_fini(psd_region *region)
{
    shrink(region, 0);
    if (region->base)
        PSD_CALL(region->owner, unreserve, region->base, page_end(region, region->most_bytes));
    free(region->ends);
}
