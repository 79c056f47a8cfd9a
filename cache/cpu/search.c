#include "cache/cpu/search.h"

#include "cache/cpu/cpu.h"

/* Reads the search's bucket, and asks for what it needs next. True if that is another bucket. */
PSD_INLINE bool advance(const psd_tier *tier, psd_search *search)
{
    psd_search_read(search);
    if (search->matches) {
        psd_search first = *search;
        psd_search_take(&first);
        const psd_entry *entry = &tier->entries[psd_search_place(&first)];
        psd_prefetch_line(entry);
        psd_prefetch_line(&entry->mark);
        return false;
    }
    if (!psd_search_move_on(tier->index, search))
        return false;
    psd_prefetch_line(search->bucket);
    return true;
}

void psd_cpu_search(const psd_tier *shared, const uint64_t *keys, size_t count,
                    psd_search *searches)
{
    const psd_tier tier = *shared;
    if (!tier.index.bucket_count) {
        for (size_t i = 0; i < count; i++)
            searches[i] = psd_search_start(tier.index, 0);
        return;
    }
    uint16_t going[PSD_CPU_BATCH];
    size_t left = 0;
    PSD_STAGGER(i, 0, count,
                (searches[i] = psd_search_aim(tier.index, psd_key_hash(keys[i])),
                 psd_prefetch_line(searches[i].bucket)),
                (going[left] = (uint16_t)i, left += advance(&tier, &searches[i])))
    while (left) {
        const size_t round = left;
        left = 0;
        for (size_t nth = 0; nth < round; nth++) {
            going[left] = going[nth];
            left += advance(&tier, &searches[going[left]]);
        }
    }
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
