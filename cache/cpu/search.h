/* search.h: many visits to a tier's index at once, so that none waits for memory by itself.
 *
 * About one key in ten lies beyond its home bucket. Those get further rounds, together. */
#ifndef PSD_CACHE_CPU_SEARCH_H
#define PSD_CACHE_CPU_SEARCH_H

#include "cache/tier.h"

#define PSD_CPU_BATCH 1024 /* the most visits of one call */

/* Starts a search for each key, takes it to its first match, and asks memory for that entry. */
void psd_cpu_search(const psd_tier *tier, const uint64_t *keys, size_t count, psd_search *searches);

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
