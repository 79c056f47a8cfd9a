/* hash.h: the key hash, and who owns a key. Stored data depends on both. */
#ifndef PSD_CORE_HASH_H
#define PSD_CORE_HASH_H

#include "core/portable.h"

#define PSD_NO_PLACE UINT32_MAX /* what an index gives for a key that it lacks */
#define PSD_PARTITION_BITS 10
#define PSD_PARTITIONS (1U << PSD_PARTITION_BITS)

PSD_INLINE uint64_t psd_rotate_left(uint64_t value, unsigned bits)
{
    return value << bits | value >> (64 - bits);
}

/* XXH3 with seed 0 of the key's eight little-endian bytes. xxhash.h does not compile as device
 * code, so this one input length is spelled out, and a test holds it to the library. */
PSD_INLINE uint64_t psd_key_hash(uint64_t key)
{
    const uint64_t multiplier = 0x9fb21c651e98df25ULL;
    uint64_t hash = psd_rotate_left(key, 32) ^ 0xc73ab174c5ecd5a2ULL;
    hash ^= psd_rotate_left(hash, 49) ^ psd_rotate_left(hash, 24);
    hash *= multiplier;
    hash ^= (hash >> 35) + sizeof key;
    hash *= multiplier;
    return hash ^ hash >> 28;
}

/* The top bits choose the partition, the low 32 a bucket and the next 8 a tag, so the three are
 * independent. */
PSD_INLINE uint32_t psd_hash_partition(uint64_t hash)
{
    return (uint32_t)(hash >> (64 - PSD_PARTITION_BITS));
}

PSD_INLINE uint32_t psd_hash_bucket(uint64_t hash, uint32_t buckets)
{
    return (uint32_t)((hash & UINT32_MAX) * buckets >> 32);
}

/* Servers hold runs of partitions and ranks take turns, so each rank uses every server. */
PSD_INLINE uint32_t psd_partition_server(uint32_t partition, uint32_t servers)
{
    return partition * servers / PSD_PARTITIONS;
}

PSD_INLINE uint32_t psd_partition_rank(uint32_t partition, uint32_t ranks)
{
    return partition % ranks;
}

PSD_INLINE uint32_t psd_key_rank(uint64_t key, uint32_t ranks)
{
    return psd_partition_rank(psd_hash_partition(psd_key_hash(key)), ranks);
}

#endif
