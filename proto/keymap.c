#include "proto/keymap.h"

#include <stdlib.h>

#define MOST_KEYS (1U << 31)

int psd_keymap_reserve(psd_keymap *map, size_t more)
{
    size_t count = map->entries.size / map->stride;
    if (count + more > MOST_KEYS)
        return psd_fail(PSD_ENOMEM, "more than %u rows are being merged", MOST_KEYS);
    PSD_TRY(psd_buffer_reserve(&map->entries, more * map->stride));
    if (psd_index_buckets_for(count + more) <= map->index.bucket_count)
        return 0;
    psd_index grown = {.bucket_count = psd_index_buckets_for(2 * count + more)};
    grown.buckets = aligned_alloc(sizeof(psd_bucket), grown.bucket_count * sizeof(psd_bucket));
    if (!grown.buckets)
        return psd_no_memory();
    memset(grown.buckets, 0, grown.bucket_count * sizeof(psd_bucket));
    for (uint32_t place = 0; place < count; place++) {
        uint64_t key = psd_key_at(map->entries.data + place * map->stride);
        psd_index_insert(grown, key, psd_key_hash(key), place);
    }
    free(map->index.buckets);
    map->index = grown;
    return 0;
}

uint32_t psd_keymap_place(psd_keymap *map, uint64_t key)
{
    uint64_t hash = psd_key_hash(key);
    uint32_t place = psd_index_find(map->index, key, hash);
    if (place != PSD_NO_PLACE)
        return place;
    place = (uint32_t)(map->entries.size / map->stride);
    memcpy(map->entries.data + map->entries.size, &key, sizeof key);
    map->entries.size += map->stride;
    psd_index_insert(map->index, key, hash, place);
    return place;
}

void psd_keymap_clear(psd_keymap *map)
{
    if (map->entries.size)
        memset(map->index.buckets, 0, map->index.bucket_count * sizeof(psd_bucket));
    map->entries.size = 0;
}

void psd_keymap_free(psd_keymap *map)
{
    psd_buffer_free(&map->entries);
    free(map->index.buckets);
    *map = (psd_keymap){.stride = map->stride};
}

size_t psd_keymap_bytes(const psd_keymap *map)
{
    return map->entries.capacity + map->index.bucket_count * sizeof(psd_bucket);
}
