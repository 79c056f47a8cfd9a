#include "server/heap.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/hash.h"

#define BLOCK_BYTES (64U << 10) /* of the smallest, at most */
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define MAX_REGION_BYTES ((size_t)256 << 20)
#define MIN_RACKED_BYTES (4U << 10) /* a smaller index comes from malloc */
#define MAX_SPARES 8

typedef struct region {
    uint8_t *start;
    size_t bytes;
} region;

/* A region of indexes of one size. All partitions outgrow a size at about the same time, so a rack
 * fills, empties and is unmapped. Meanwhile it keeps a few vacant places, and returns the rest. */
typedef struct rack {
    region region;
    uint8_t *unused;
    size_t index_bytes, unused_bytes;
    uint32_t holders, spare_count;
    uint8_t *spares[MAX_SPARES];
} rack;

static uint32_t block_bits_for(uint32_t row_bytes)
{
    return psd_bit_width(BLOCK_BYTES / row_bytes) - 1;
}

uint64_t psd_heap_bytes_for(uint32_t row_bytes, uint64_t records)
{
    uint32_t bits = psd_block_bits_at(block_bits_for(row_bytes), PSD_MIN(records, UINT32_MAX));
    return psd_round_up(records, (size_t)1 << bits) * row_bytes;
}

void psd_heap_init(psd_heap *heap, uint32_t row_bytes)
{
    *heap = (psd_heap){row_bytes, block_bits_for(row_bytes), .lock = PTHREAD_MUTEX_INITIALIZER};
}

void psd_heap_fini(psd_heap *heap)
{
    const rack *racks = (const rack *)heap->racks.data;
    for (size_t i = 0; i < heap->racks.size / sizeof(rack); i++)
        munmap(racks[i].region.start, racks[i].region.bytes);
    const region *regions = (const region *)heap->regions.data;
    for (size_t i = 0; i < heap->regions.size / sizeof(region); i++)
        munmap(regions[i].start, regions[i].bytes);
    psd_buffer_free(&heap->regions);
    psd_buffer_free(&heap->racks);
    pthread_mutex_destroy(&heap->lock);
}

/* The first `small_bytes` have small pages, so that what stays small takes little. */
static uint8_t *map_region(size_t usable, size_t small_bytes, region *r)
{
    r->bytes = usable + HUGE_PAGE_BYTES;
    r->start = mmap(NULL, r->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (r->start == MAP_FAILED)
        return NULL;
    size_t skipped = -(uintptr_t)r->start & (HUGE_PAGE_BYTES - 1);
    madvise(r->start, r->bytes, MADV_DONTFORK); /* a trainer's children share a local server's */
    madvise(r->start, r->bytes, MADV_HUGEPAGE);
    if (small_bytes)
        madvise(r->start, skipped + small_bytes, MADV_NOHUGEPAGE);
    return r->start + skipped;
}

/* ---- Records ---- */

/* Regions double in size. */
static int add_region_locked(psd_heap *heap, size_t block_bytes)
{
    PSD_TRY(psd_buffer_reserve(&heap->regions, sizeof(region)));
    size_t usable = PSD_MIN(PSD_MAX(heap->mapped_bytes, HUGE_PAGE_BYTES), MAX_REGION_BYTES);
    usable = PSD_MAX(usable, block_bytes);
    region r;
    uint8_t *memory = map_region(usable, heap->mapped_bytes ? 0 : HUGE_PAGE_BYTES, &r);
    if (!memory)
        return psd_fail(PSD_ENOMEM, "the system has no memory for more rows");
    heap->unused = memory;
    heap->unused_bytes = usable;
    heap->mapped_bytes += usable;
    return psd_buffer_append(&heap->regions, &r, sizeof r);
}

int psd_shelf_grow(psd_heap *heap, psd_shelf *shelf)
{
    uint32_t records = 1U << psd_block_bits_at(heap->block_bits, shelf->capacity);
    size_t bytes = (size_t)records * heap->row_bytes;
    if (shelf->capacity + records >= (1U << PSD_RECORD_NUMBER_BITS) - 1)
        return psd_fail(PSD_EFULL, "a table has too many rows for one server");
    PSD_TRY(psd_buffer_reserve(&shelf->blocks, sizeof(uint8_t *)));
    pthread_mutex_lock(&heap->lock);
    int rc = heap->unused_bytes < bytes ? add_region_locked(heap, bytes) : 0;
    if (rc == 0) {
        rc = psd_buffer_append(&shelf->blocks, &heap->unused, sizeof heap->unused);
        shelf->capacity += records;
        heap->unused += bytes;
        heap->unused_bytes -= bytes;
    }
    pthread_mutex_unlock(&heap->lock);
    return rc;
}

/* ---- Indexes ---- */

static rack *racks_end(const psd_heap *heap)
{
    return (rack *)heap->racks.data + heap->racks.size / sizeof(rack);
}

static rack *rack_with_room_locked(psd_heap *heap, size_t bytes)
{
    if (psd_buffer_reserve(&heap->racks, sizeof(rack)) < 0)
        return NULL;
    rack *r = (rack *)heap->racks.data;
    for (; r < racks_end(heap); r++)
        if (r->index_bytes == bytes && (r->spare_count || r->unused_bytes >= bytes))
            return r;
    *r = (rack){.index_bytes = bytes,
                .unused_bytes = PSD_MAX(PSD_MIN(PSD_PARTITIONS * bytes, MAX_REGION_BYTES), bytes)};
    r->unused = map_region(r->unused_bytes, HUGE_PAGE_BYTES, &r->region);
    heap->racks.size += r->unused ? sizeof *r : 0;
    return r->unused ? r : NULL;
}

void *psd_heap_take_index(psd_heap *heap, size_t bytes)
{
    uint8_t *index = NULL;
    if (bytes < MIN_RACKED_BYTES) {
        index = aligned_alloc(PSD_CACHE_LINE, bytes);
    } else {
        pthread_mutex_lock(&heap->lock);
        rack *r = rack_with_room_locked(heap, bytes);
        if (r && r->spare_count) {
            index = r->spares[--r->spare_count];
        } else if (r) {
            index = r->unused;
            r->unused += bytes;
            r->unused_bytes -= bytes;
        }
        if (r)
            r->holders++;
        pthread_mutex_unlock(&heap->lock);
    }
    return index ? memset(index, 0, bytes) : NULL;
}

static void return_pages(const rack *r, uint8_t *index)
{
    size_t page = (size_t)getpagesize();
    size_t skipped = -(uintptr_t)index % page;
    madvise(r->region.start, r->region.bytes, MADV_NOHUGEPAGE); /* or the system fills the hole */
    if (r->index_bytes >= skipped + page)
        madvise(index + skipped, (r->index_bytes - skipped) / page * page, MADV_DONTNEED);
}

void psd_heap_give_index(psd_heap *heap, void *index, size_t bytes)
{
    if (bytes < MIN_RACKED_BYTES) {
        free(index);
        return;
    }
    pthread_mutex_lock(&heap->lock);
    rack *r = (rack *)heap->racks.data;
    while ((uintptr_t)index - (uintptr_t)r->region.start >= r->region.bytes)
        r++;
    r->holders--;
    if (r->spare_count < MAX_SPARES) {
        r->spares[r->spare_count++] = index;
    } else if (!r->holders) {
        munmap(r->region.start, r->region.bytes);
        *r = racks_end(heap)[-1];
        heap->racks.size -= sizeof *r;
    } else {
        return_pages(r, index);
    }
    pthread_mutex_unlock(&heap->lock);
}
