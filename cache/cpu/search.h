/* search.h: many visits to a tier's index at once, so that none waits for memory by itself.
 *
 * About one key in ten lies beyond its home bucket. Those come last, together. */
#ifndef PSD_CACHE_CPU_SEARCH_H
#define PSD_CACHE_CPU_SEARCH_H

#include "cache/cpu/cpu.h"

#define PSD_CPU_BATCH 1024 /* the most visits of one call */

/* Reads the search's bucket, and asks for what it needs next. True if that is another bucket. */
PSD_INLINE bool psd_search_advance(const psd_tier *tier, psd_search *search)
{
    psd_search_read(search);
    if (search->matches) {
        psd_search first = *search;
        psd_search_take(&first);
        psd_prefetch_bytes(&tier->entries[psd_search_place(&first)], sizeof(psd_entry));
        return false;
    }
    if (!psd_search_move_on(tier->index, search))
        return false;
    psd_prefetch_line(search->bucket);
    return true;
}

typedef void psd_search_visitor(void *context, size_t i, psd_search search);

/* Visits each key once, in no fixed order, with a search whose first match has its entry at hand.
 * The visits run while memory answers for later keys. */
PSD_INLINE void psd_cpu_search(const psd_tier *tier, const uint64_t *keys, size_t count,
                               psd_search_visitor *visit, void *context)
{
    psd_search searches[PSD_CPU_BATCH];
    bool moved_on[PSD_CPU_BATCH];
    uint16_t late[PSD_CPU_BATCH];
    size_t late_count = 0;
    for (size_t i = 0; i < count; i++)
        searches[i] = psd_search_aim(tier->index, psd_key_hash(keys[i]));
    for (size_t turn = 0; turn < count + 2 * (size_t)PSD_CPU_AHEAD; turn++) {
        size_t i = turn;
        if (i < count)
            psd_prefetch_line(searches[i].bucket);
        if ((i -= PSD_CPU_AHEAD) < count)
            moved_on[i] = tier->index.bucket_count && psd_search_advance(tier, &searches[i]);
        if ((i -= PSD_CPU_AHEAD) >= count)
            continue;
        if (!moved_on[i]) {
            visit(context, i, searches[i]);
            continue;
        }
        moved_on[i] = psd_search_advance(tier, &searches[i]);
        late[late_count++] = (uint16_t)i;
    }
    for (const uint16_t *i = late; i < late + late_count; i++)
        if (moved_on[*i])
            psd_search_read(&searches[*i]);
    for (const uint16_t *i = late; i < late + late_count; i++)
        visit(context, *i, searches[*i]);
}

/* Takes the entries that had these places out of the index, but for empty ones. */
void psd_cpu_unlink(const psd_tier *tier, const psd_entry *entries, const uint32_t *places,
                    size_t count);

/* Entries on their way into the index. */
typedef struct psd_links {
    uint32_t count;
    uint64_t hashes[PSD_CPU_BATCH];
    uint32_t places[PSD_CPU_BATCH];
} psd_links;

/* Passes over an empty entry, and over PSD_NO_PLACE. */
PSD_INLINE void psd_links_add(psd_links *links, psd_entry entry, uint32_t place)
{
    links->hashes[links->count] = psd_key_hash(psd_entry_key(entry));
    links->places[links->count] = place;
    links->count += (psd_mark_uses(entry.mark) != 0) & (place != PSD_NO_PLACE);
}

void psd_cpu_link(const psd_tier *tier, const psd_links *links);

#endif
