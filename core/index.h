/* index.h: a map from keys to places that holds the keys. The caches use tags.h instead.
 *
 * A bucket is one cache line of five entries. A key that finds its bucket full goes on to the
 * next, and each bucket counts the keys that went past it. A search ends at a count of zero, so
 * erasing leaves no tombstones, and no key value is reserved.
 *
 * The owner supplies zeroed, 64-byte aligned buckets, keeps them from filling up, and locks. */
#ifndef PSD_CORE_INDEX_H
#define PSD_CORE_INDEX_H

#include "core/hash.h"

#define PSD_BUCKET_KEYS 5
#define PSD_BUCKET_USED ((1U << PSD_BUCKET_KEYS) - 1)
#define PSD_BUCKET_PASSED (1U << PSD_BUCKET_KEYS)

typedef struct __attribute__((aligned(64))) psd_bucket {
    uint64_t keys[PSD_BUCKET_KEYS];
    uint32_t places[PSD_BUCKET_KEYS];
    uint32_t state; /* a bit per entry in use, then the count in units of PSD_BUCKET_PASSED */
} psd_bucket;

typedef struct psd_index {
    psd_bucket *buckets;
    uint32_t bucket_count;
} psd_index;

/* Buckets that `keys` keys fill to 70%, which is 18.3 bytes a key. */
PSD_INLINE uint32_t psd_index_buckets_for(size_t keys)
{
    return (uint32_t)(keys * 2 / 7 + 1);
}

/* Where a search starts: the line to prefetch. */
PSD_INLINE psd_bucket *psd_index_home(psd_index index, uint64_t hash)
{
    return index.buckets + psd_hash_bucket(hash, index.bucket_count);
}

PSD_INLINE psd_bucket *psd_index_next(psd_index index, psd_bucket *bucket)
{
    return bucket + 1 == index.buckets + index.bucket_count ? index.buckets : bucket + 1;
}

/* The bucket that holds the key, with its entry in *entry; or NULL. */
PSD_INLINE psd_bucket *psd_index_locate(psd_index index, uint64_t key, uint64_t hash,
                                        uint32_t *entry)
{
    psd_bucket *bucket = psd_index_home(index, hash);
    for (uint32_t left = index.bucket_count; left; left--) {
        const uint32_t state = bucket->state;
        uint32_t matches = 0;
        for (uint32_t i = 0; i < PSD_BUCKET_KEYS; i++)
            matches |= (uint32_t)(bucket->keys[i] == key) << i;
        if (matches & state) {
            *entry = psd_bit_width(matches & state) - 1;
            return bucket;
        }
        if (state < PSD_BUCKET_PASSED)
            break;
        bucket = psd_index_next(index, bucket);
    }
    return NULL;
}

PSD_INLINE uint32_t psd_index_find(psd_index index, uint64_t key, uint64_t hash)
{
    uint32_t entry;
    const psd_bucket *bucket = psd_index_locate(index, key, hash, &entry);
    return bucket ? bucket->places[entry] : PSD_NO_PLACE;
}

/* The key must be absent. */
PSD_INLINE void psd_index_insert(psd_index index, uint64_t key, uint64_t hash, uint32_t place)
{
    psd_bucket *bucket = psd_index_home(index, hash);
    for (; !(~bucket->state & PSD_BUCKET_USED); bucket = psd_index_next(index, bucket))
        bucket->state += PSD_BUCKET_PASSED;
    const uint32_t entry = psd_bit_width(~bucket->state & PSD_BUCKET_USED) - 1;
    bucket->state |= 1U << entry;
    bucket->keys[entry] = key;
    bucket->places[entry] = place;
}

/* Returns the place that the key had, or PSD_NO_PLACE. */
PSD_INLINE uint32_t psd_index_erase(psd_index index, uint64_t key, uint64_t hash)
{
    uint32_t entry;
    psd_bucket *holder = psd_index_locate(index, key, hash, &entry);
    if (!holder)
        return PSD_NO_PLACE;
    holder->state -= 1U << entry;
    for (psd_bucket *b = psd_index_home(index, hash); b != holder; b = psd_index_next(index, b))
        b->state -= PSD_BUCKET_PASSED;
    return holder->places[entry];
}

#endif
