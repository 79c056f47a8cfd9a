/* tags.h: the caches' map from keys to places, in under eight bytes a key.
 *
 * It holds no keys, only a byte of each one's hash: a search yields the places whose tag matches,
 * and the owner compares the keys that it keeps there. One search in thirty yields a stranger.
 *
 * A bucket is one cache line. A key that finds its bucket full goes on to the next, and each bucket
 * counts the keys that went past it. A search ends at a count of zero, so erasing leaves no
 * tombstones.
 *
 * The owner supplies zeroed buckets and keeps them from filling up. Many threads may insert at
 * once, or erase and search at once. */
#ifndef PSD_CORE_TAGS_H
#define PSD_CORE_TAGS_H

#include "core/hash.h"

#define PSD_TAG_WORDS 3
#define PSD_TAG_SLOTS (4 * PSD_TAG_WORDS)
#define PSD_VACANT_TAG 0

typedef struct __attribute__((aligned(PSD_CACHE_LINE))) psd_tag_bucket {
    uint32_t tags[PSD_TAG_WORDS]; /* a byte for each slot */
    uint32_t passed;
    uint32_t places[PSD_TAG_SLOTS];
} psd_tag_bucket;

typedef struct psd_tags {
    psd_tag_bucket *buckets;
    uint32_t bucket_count;
} psd_tags;

typedef struct psd_search {
    psd_tag_bucket *home, *bucket;
    uint32_t tag;
    uint32_t slot;    /* of the last match, in `bucket` */
    uint32_t matches; /* that are left there */
    bool goes_on;
} psd_search;

/* Buckets that `keys` keys fill to 70%. */
PSD_INLINE uint32_t psd_tags_buckets_for(size_t keys)
{
    return (uint32_t)(keys * 5 / 42 + 1);
}

PSD_INLINE psd_tag_bucket *psd_tags_home(psd_tags tags, uint64_t hash)
{
    return tags.buckets + psd_hash_bucket(hash, tags.bucket_count);
}

PSD_INLINE psd_tag_bucket *psd_tags_after(psd_tags tags, psd_tag_bucket *bucket)
{
    return bucket + 1 >= tags.buckets + tags.bucket_count ? tags.buckets : bucket + 1;
}

PSD_INLINE uint32_t psd_hash_tag(uint64_t hash)
{
    return PSD_MAX((uint32_t)(hash >> 32) & UINT8_MAX, PSD_VACANT_TAG + 1);
}

/* The lowest bit of each byte that equals the tag. */
PSD_INLINE uint32_t psd_tag_matches(uint32_t word, uint32_t tag)
{
    const uint32_t low_bits = 0x7f7f7f7f;
    uint32_t difference = word ^ tag * 0x01010101;
    return ~(((difference & low_bits) + low_bits) | difference | low_bits) >> 7;
}

/* Bit 8b + w of the matches stands for byte b of word w. */
PSD_INLINE void psd_search_read(psd_search *search)
{
    uint32_t words[PSD_TAG_WORDS + 1];
    psd_atomic_load_4(search->bucket, words);
    search->matches = 0;
    for (uint32_t w = 0; w < PSD_TAG_WORDS; w++)
        search->matches |= psd_tag_matches(words[w], search->tag) << w;
    search->goes_on = words[PSD_TAG_WORDS];
}

/* A search that has yet to read its home bucket. */
PSD_INLINE psd_search psd_search_aim(psd_tags tags, uint64_t hash)
{
    psd_tag_bucket *home = psd_tags_home(tags, hash);
    psd_search search = {home, home, psd_hash_tag(hash), 0, 0, false};
    return search;
}

PSD_INLINE psd_search psd_search_start(psd_tags tags, uint64_t hash)
{
    psd_search search = psd_search_aim(tags, hash);
    if (tags.bucket_count)
        psd_search_read(&search);
    return search;
}

/* To the next bucket, which it has yet to read. False at the search's end. */
PSD_INLINE bool psd_search_move_on(psd_tags tags, psd_search *search)
{
    search->bucket = psd_tags_after(tags, search->bucket);
    search->goes_on &= search->bucket != search->home;
    return search->goes_on;
}

/* Takes one of the matches that are left. */
PSD_INLINE void psd_search_take(psd_search *search)
{
    uint32_t bit = psd_bit_width(search->matches) - 1;
    search->matches ^= 1U << bit;
    search->slot = bit % 8 * 4 + bit / 8;
}

PSD_INLINE uint32_t psd_search_place(const psd_search *search)
{
    return search->bucket->places[search->slot];
}

/* Moves on to the next slot with the tag. False if there is none. */
PSD_INLINE bool psd_search_next(psd_tags tags, psd_search *search)
{
    while (!search->matches) {
        if (!psd_search_move_on(tags, search))
            return false;
        psd_search_read(search);
    }
    psd_search_take(search);
    return true;
}

PSD_INLINE uint8_t *psd_search_tag(const psd_search *search)
{
    return (uint8_t *)search->bucket->tags + search->slot;
}

/* Erases the search's last match. */
PSD_INLINE void psd_search_erase(psd_tags tags, const psd_search *search)
{
    psd_atomic_store_byte(psd_search_tag(search), PSD_VACANT_TAG);
    for (psd_tag_bucket *b = search->home; b != search->bucket; b = psd_tags_after(tags, b))
        psd_atomic_add(&b->passed, UINT32_MAX);
}

/* Goes on to the match that has this place, and erases it. */
PSD_INLINE void psd_search_erase_place(psd_tags tags, psd_search search, uint32_t place)
{
    while (psd_search_next(tags, &search))
        if (psd_search_place(&search) == place) {
            psd_search_erase(tags, &search);
            return;
        }
}

/* Inserts into the bucket; or, if it is full, moves on to the next and returns false. */
PSD_INLINE bool psd_tags_offer(psd_tags tags, psd_tag_bucket **at, uint64_t hash, uint32_t place)
{
    psd_tag_bucket *bucket = *at;
    psd_search vacancy = {bucket, bucket, PSD_VACANT_TAG, 0, 0, false};
    for (psd_search_read(&vacancy); vacancy.matches; psd_search_read(&vacancy)) {
        psd_search_take(&vacancy);
        uint32_t *word = &bucket->tags[vacancy.slot / 4];
        uint32_t shift = vacancy.slot % 4 * 8;
        uint32_t before = psd_atomic_load(word) & ~((uint32_t)UINT8_MAX << shift);
        if (psd_atomic_cas(word, before, before | psd_hash_tag(hash) << shift) == before) {
            bucket->places[vacancy.slot] = place;
            return true;
        }
    }
    psd_atomic_add(&bucket->passed, 1);
    *at = psd_tags_after(tags, bucket);
    return false;
}

PSD_INLINE void psd_tags_insert(psd_tags tags, uint64_t hash, uint32_t place)
{
    for (psd_tag_bucket *at = psd_tags_home(tags, hash); !psd_tags_offer(tags, &at, hash, place);)
        continue;
}

#endif
