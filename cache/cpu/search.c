#include "cache/cpu/search.h"

typedef struct unlinker {
    psd_tier tier;
    uint32_t places[PSD_CPU_BATCH];
} unlinker;

static inline void unlink_one(void *context, size_t i, psd_search search)
{
    const unlinker *u = context;
    psd_search_erase_place(u->tier.index, search, u->places[i]);
}

void psd_cpu_unlink(const psd_tier *tier, const psd_entry *entries, const uint32_t *places,
                    size_t count)
{
    unlinker u;
    u.tier = *tier;
    uint64_t keys[PSD_CPU_BATCH];
    size_t linked = 0;
    for (size_t i = 0; i < count; i++) {
        keys[linked] = psd_entry_key(entries[i]);
        u.places[linked] = places[i];
        linked += psd_mark_uses(entries[i].mark) != 0;
    }
    if (linked)
        psd_cpu_search(&u.tier, keys, linked, unlink_one, &u);
}

/* True if the bucket was full. Then it has asked for the next. */
PSD_INLINE bool is_turned_away(psd_tags index, psd_tag_bucket **bucket, const psd_links *links,
                               size_t i)
{
    if (psd_tags_offer(index, bucket, links->hashes[i], links->places[i]))
        return false;
    psd_prefetch_line(*bucket);
    return true;
}

void psd_cpu_link(const psd_tier *tier, const psd_links *links)
{
    const psd_tags index = tier->index;
    psd_tag_bucket *buckets[PSD_CPU_BATCH];
    uint16_t going[PSD_CPU_BATCH];
    size_t left = 0;
    PSD_STAGGER(i, 0, links->count,
                psd_prefetch_line(buckets[i] = psd_tags_home(index, links->hashes[i])),
                (going[left] = (uint16_t)i, left += is_turned_away(index, &buckets[i], links, i)))
    while (left) {
        const size_t round = left;
        left = 0;
        for (size_t nth = 0; nth < round; nth++) {
            const size_t i = going[left] = going[nth];
            left += is_turned_away(index, &buckets[i], links, i);
        }
    }
}
