/* heap.h: the memory of one table's records and indexes, in huge pages once it is large.
 *
 * The heap maps regions and cuts them into blocks. A shelf is a list of blocks, whose records have
 * numbers and never move. Its owner locks a shelf, and the heap locks itself.
 *
 * A shelf's blocks double in size, with 64 of each, so that their list stays in a core's cache. */
#ifndef PSD_SERVER_HEAP_H
#define PSD_SERVER_HEAP_H

#include <pthread.h>

#include "proto/buffer.h"

#define PSD_RECORD_NUMBER_BITS 29
#define PSD_BLOCKS_PER_SIZE_BITS 6

typedef struct psd_heap {
    uint32_t row_bytes;
    uint32_t block_bits; /* the smallest blocks have 2^block_bits records */
    char apart[64];      /* those two are read for every row, and the rest is written */
    pthread_mutex_t lock;
    psd_buffer regions, racks;
    uint8_t *unused;
    size_t unused_bytes, mapped_bytes;
} psd_heap;

/* A zeroed one is empty. */
typedef struct psd_shelf {
    psd_buffer blocks;             /* pointers */
    uint32_t capacity;             /* in records */
    uint32_t numbered;             /* records that have ever been handed out */
    uint32_t vacant, vacant_count; /* a list of freed records, linked through their first word */
} psd_shelf;

/* The memory of the fewest blocks that hold this many records. */
uint64_t psd_heap_bytes_for(uint32_t row_bytes, uint64_t records);

void psd_heap_init(psd_heap *heap, uint32_t row_bytes);
void psd_heap_fini(psd_heap *heap);

/* Zeroed memory for one partition's index, aligned to a cache line; NULL if there is none. */
void *psd_heap_take_index(psd_heap *heap, size_t bytes);
void psd_heap_give_index(psd_heap *heap, void *index, size_t bytes);

/* Adds one block. */
int psd_shelf_grow(psd_heap *heap, psd_shelf *shelf);

/* The block of that record has 2^bits records. */
PSD_INLINE uint32_t psd_block_bits_at(uint32_t smallest_bits, uint32_t number)
{
    return PSD_MAX(psd_bit_width(number >> PSD_BLOCKS_PER_SIZE_BITS | 1) - 1, smallest_bits);
}

PSD_INLINE uint8_t *psd_shelf_record(const psd_heap *heap, const psd_shelf *shelf, uint32_t number)
{
    uint32_t bits = psd_block_bits_at(heap->block_bits, number);
    uint32_t at = (number >> bits) + ((bits - heap->block_bits) << PSD_BLOCKS_PER_SIZE_BITS);
    uint8_t *block = ((uint8_t **)shelf->blocks.data)[at];
    return block + (size_t)(number & ((1U << bits) - 1)) * heap->row_bytes;
}

PSD_INLINE size_t psd_shelf_spare(const psd_shelf *shelf)
{
    return shelf->capacity - shelf->numbered + shelf->vacant_count;
}

/* The number of a spare record, of which there must be one. */
PSD_INLINE uint32_t psd_shelf_take(const psd_heap *heap, psd_shelf *shelf)
{
    if (!shelf->vacant_count)
        return shelf->numbered++;
    uint32_t number = shelf->vacant;
    shelf->vacant = *(uint32_t *)psd_shelf_record(heap, shelf, number);
    shelf->vacant_count--;
    return number;
}

PSD_INLINE void psd_shelf_give(const psd_heap *heap, psd_shelf *shelf, uint32_t number)
{
    *(uint32_t *)psd_shelf_record(heap, shelf, number) = shelf->vacant;
    shelf->vacant = number;
    shelf->vacant_count++;
}

#endif
