#include "server/heap.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define BLOCK_BYTES (64U << 10) /* at most */
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define MAX_REGION_BYTES ((size_t)256 << 20)

typedef struct region {
    uint8_t *start;
    size_t bytes;
} region;

static uint32_t block_bits_for(uint32_t row_bytes)
{
    return psd_bit_width(BLOCK_BYTES / row_bytes) - 1;
}

uint64_t psd_heap_bytes_for(uint32_t row_bytes, uint64_t records)
{
    return psd_round_up(records, (size_t)1 << block_bits_for(row_bytes)) * row_bytes;
}

void psd_heap_init(psd_heap *heap, uint32_t row_bytes)
{
    *heap = (psd_heap){row_bytes, block_bits_for(row_bytes), .lock = PTHREAD_MUTEX_INITIALIZER};
}

void psd_heap_fini(psd_heap *heap)
{
    const region *regions = (const region *)heap->regions.data;
    for (size_t i = 0; i < heap->regions.size / sizeof(region); i++)
        munmap(regions[i].start, regions[i].bytes);
    psd_buffer_free(&heap->regions);
    pthread_mutex_destroy(&heap->lock);
}

void psd_free_pages(void *memory, size_t bytes)
{
    size_t page = (size_t)getpagesize();
    size_t skipped = -(uintptr_t)memory % page;
    if (bytes >= skipped + page)
        madvise((char *)memory + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
    free(memory);
}

/* Regions double in size. The first has small pages, so that a small table stays small. */
static int map_region_locked(psd_heap *heap)
{
    PSD_TRY(psd_buffer_reserve(&heap->regions, sizeof(region)));
    size_t usable = PSD_MIN(PSD_MAX(heap->mapped_bytes, HUGE_PAGE_BYTES), MAX_REGION_BYTES);
    region r = {.bytes = usable + HUGE_PAGE_BYTES};
    r.start = mmap(NULL, r.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (r.start == MAP_FAILED)
        return psd_fail(PSD_ENOMEM, "the system has no memory for more rows");
    madvise(r.start, r.bytes, heap->mapped_bytes ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    madvise(r.start, r.bytes, MADV_DONTFORK); /* a trainer's children share a local server's */
    heap->unused = r.start + (-(uintptr_t)r.start & (HUGE_PAGE_BYTES - 1));
    heap->unused_bytes = usable;
    heap->mapped_bytes += usable;
    return psd_buffer_append(&heap->regions, &r, sizeof r);
}

int psd_shelf_grow(psd_heap *heap, psd_shelf *shelf)
{
    size_t bytes = (size_t)heap->row_bytes << heap->block_bits;
    if (shelf->numbered + (1U << heap->block_bits) >= (1U << PSD_RECORD_NUMBER_BITS) - 1)
        return psd_fail(PSD_EFULL, "a table has too many rows for one server");
    PSD_TRY(psd_buffer_reserve(&shelf->blocks, sizeof(uint8_t *)));
    pthread_mutex_lock(&heap->lock);
    int rc = heap->unused_bytes < bytes ? map_region_locked(heap) : 0;
    if (rc == 0) {
        rc = psd_buffer_append(&shelf->blocks, &heap->unused, sizeof heap->unused);
        heap->unused += bytes;
        heap->unused_bytes -= bytes;
    }
    pthread_mutex_unlock(&heap->lock);
    return rc;
}
