/* shard.h: the inside of a rowset, for rowset.c, shard.c and partition.c alone. A shard is what a
 * rowset has of one partition. Whoever touches a shard or a stripe holds the stripe's lock. */
#ifndef PSD_SERVER_SHARD_H
#define PSD_SERVER_SHARD_H

#include "core/index.h"
#include "server/heap.h"
#include "server/rowset.h"

/* An index entry holds a record's number in its stripe, and three marks. The two that tell of a
 * change swap roles at each cut: one means "since the cut", the other "before it, and unsaved". */
#define NUMBER_MASK ((1U << PSD_RECORD_NUMBER_BITS) - 1)
#define MARK_ROW (1U << PSD_RECORD_NUMBER_BITS) /* a copy of PSD_ROW_EXISTS */
#define MARK_CHANGED_FIRST (2U << PSD_RECORD_NUMBER_BITS)
#define MARKS_CHANGED (6U << PSD_RECORD_NUMBER_BITS)

#define AHEAD 8 /* keys between a record's prefetch and its use, and as many again for a bucket */

typedef struct shard {
    psd_index index;
    psd_tally tally, cut_tally;
    uint32_t changed;
    bool unsaved;
    psd_buffer deleted, cut_deleted; /* keys */
    psd_buffer rescued;              /* entries */
} shard;

typedef struct stripe {
    pthread_mutex_t lock;
    psd_shelf shelf;
    char apart[64];
} stripe;

struct psd_rowset {
    PsdTable *table;
    psd_memory *memory;
    bool full_cut;
    uint32_t row_bytes, changed_mark;
    uint64_t salt;
    psd_heap heap;
    stripe stripes[PSD_STRIPES];
    shard shards[PSD_PARTITIONS];

    atomic_uint holders;
    _Atomic uint64_t bytes;
};

/* `bytes` may be negative, modulo 2^64. */
static inline void account(psd_rowset *set, uint64_t bytes)
{
    set->bytes += bytes;
    if (set->memory)
        set->memory->used += bytes;
}

static inline stripe *lock_partition(psd_rowset *set, uint32_t partition)
{
    stripe *s = &set->stripes[psd_partition_stripe(partition)];
    pthread_mutex_lock(&s->lock);
    return s;
}

static inline uint8_t *record_at(const psd_rowset *set, const stripe *s, uint32_t place)
{
    return psd_shelf_record(&set->heap, &s->shelf, place & NUMBER_MASK);
}

static inline void free_record(const psd_rowset *set, stripe *s, uint32_t place)
{
    psd_shelf_give(&set->heap, &s->shelf, place & NUMBER_MASK);
}

/* Each rowset orders its buckets in its own way. Otherwise keys that arrive in the order of another
 * index, as from a dump or a part, would crowd into one end of this one while it is still small. */
static inline uint64_t salted(const psd_rowset *set, uint64_t hash)
{
    return hash * set->salt >> 32;
}

static inline bool save_needs(const psd_rowset *set, uint32_t place)
{
    return !(place & set->changed_mark) && (set->full_cut || place & MARKS_CHANGED);
}

static inline size_t index_capacity(size_t buckets)
{
    return buckets * PSD_BUCKET_KEYS * 82 / 100;
}

/* The memory that the index must gain to hold this many keys. */
size_t psd_shard_growth(const shard *h, size_t keys);
int psd_shard_grow(psd_rowset *set, shard *h, size_t keys);
void psd_shard_free(psd_rowset *set, shard *h);

/* `mark` is the changed mark, or zero while loading. */
int psd_shard_erase(psd_rowset *set, stripe *s, shard *h, uint64_t key, uint32_t mark);

#endif
