/* tier.h: one cache of one table as a backend sees it, and the rule that picks its victims.
 *
 * A place holds a row and an entry. The entry's mark is a 24-bit stamp, the tier's clock at the
 * row's last use, above an 8-bit count of uses. A count of zero is an empty place.
 *
 * Stamps are also the pins: a row is pinned while its stamp is no older than that of the oldest
 * ticket that holds rows. So nothing is ever unpinned, and no pin can leak.
 *
 * Until a tier first has to evict, most probes save the write of the mark. Their tickets then pin
 * the whole tier. */
#ifndef PSD_CACHE_TIER_H
#define PSD_CACHE_TIER_H

#include "core/row.h"
#include "core/tags.h"

#define PSD_TIER_MAX_ROWS (1U << 31)
#define PSD_ROW_ALIGN 16
#define PSD_MARK_USES 0xffU
#define PSD_MARK_SHIFT 8
#define PSD_SCORES 1024
#define PSD_SCORE_PINNED PSD_SCORES
#define PSD_SCORE_OCTAVE 32 /* what doubling the uses adds, and a half-life takes away */

/* Twelve bytes, so that one visit to memory finds both the key and the mark. */
typedef struct psd_entry {
    uint32_t key_low, key_high, mark;
} psd_entry;

typedef struct psd_tier {
    uint8_t *rows;
    psd_entry *entries;
    psd_tags index;
    psd_layout layout;
    uint32_t stride;
    uint32_t capacity;
    uint32_t used; /* places from here on have never held a row */
    uint32_t now;  /* the clock */
    float fade;    /* half-lives per tick */
    bool touches;  /* in this tick */
} psd_tier;

/* A request for the `wanted` worst unpinned rows among `window` places, from `start` and around. */
typedef struct psd_choice {
    uint32_t wanted, start, window;
    uint32_t pinned_age; /* rows of at most this age stay */
    uint32_t *places;
    psd_entry *victims;
} psd_choice;

PSD_INLINE uint32_t psd_tier_stride(psd_layout layout)
{
    return (uint32_t)psd_round_up(psd_row_bytes(layout), PSD_ROW_ALIGN);
}

PSD_INLINE uint8_t *psd_tier_row(const psd_tier *tier, uint32_t place)
{
    return tier->rows + (size_t)place * tier->stride;
}

PSD_INLINE uint32_t *psd_tier_flags(const psd_tier *tier, uint32_t place)
{
    return &psd_row_tail_of(tier->layout, psd_tier_row(tier, place))->flags;
}

PSD_INLINE psd_entry psd_entry_of(uint64_t key, uint32_t mark)
{
    psd_entry entry = {(uint32_t)key, (uint32_t)(key >> 32), mark};
    return entry;
}

PSD_INLINE uint64_t psd_entry_key(psd_entry entry)
{
    return (uint64_t)entry.key_high << 32 | entry.key_low;
}

PSD_INLINE uint32_t psd_mark_uses(uint32_t mark)
{
    return mark & PSD_MARK_USES;
}

PSD_INLINE uint32_t psd_mark_now(const psd_tier *tier, uint32_t uses)
{
    return tier->now << PSD_MARK_SHIFT | uses;
}

PSD_INLINE uint32_t psd_mark_age(const psd_tier *tier, uint32_t mark)
{
    return (psd_mark_now(tier, PSD_MARK_USES) - mark) >> PSD_MARK_SHIFT;
}

/* The count after one more use. Each half-life of neglect halves what went before. */
PSD_INLINE uint32_t psd_uses_after(uint32_t mark, uint32_t age, float fade)
{
    float halvings = PSD_MIN((float)age * fade, (float)PSD_MARK_SHIFT);
    uint32_t uses = psd_mark_uses(mark) >> (uint32_t)halvings;
    return PSD_MIN(uses + 1, PSD_MARK_USES);
}

/* The lowest score goes first: log2(uses) less the age in half-lives, and 0 for an empty place. */
PSD_INLINE uint32_t psd_mark_score(const psd_tier *tier, uint32_t mark, uint32_t pinned_age)
{
    const uint32_t oldest = PSD_SCORES - PSD_MARK_SHIFT * PSD_SCORE_OCTAVE - 1;
    uint32_t age = psd_mark_age(tier, mark);
    float uses = (float)(int32_t)psd_mark_uses(mark);
    uint32_t bits; /* a float's exponent and first digits are a piecewise linear log2 */
    memcpy(&bits, &uses, sizeof bits);
    uint32_t level = (bits - 0x3f800000) / ((1U << 23) / PSD_SCORE_OCTAVE);
    int32_t faded = (int32_t)((float)(int32_t)age * tier->fade * PSD_SCORE_OCTAVE);
    uint32_t score = bits ? 1 + level + oldest - PSD_MIN((uint32_t)faded, oldest) : 0;
    return age <= pinned_age ? PSD_SCORE_PINNED : score;
}

PSD_INLINE uint32_t psd_choice_place(const psd_tier *tier, const psd_choice *choice, uint32_t nth)
{
    uint32_t place = choice->start + nth;
    return place < tier->used ? place : place - tier->used;
}

PSD_INLINE uint32_t psd_choice_score(const psd_tier *tier, const psd_choice *choice, uint32_t place)
{
    return psd_mark_score(tier, tier->entries[place].mark, choice->pinned_age);
}

/* Counts a use of the row, which pins it; if this is a tick that touches. */
PSD_INLINE void psd_tier_touch(const psd_tier *tier, uint32_t place)
{
    uint32_t *mark = &tier->entries[place].mark;
    if (tier->touches)
        *mark = psd_mark_now(tier, psd_uses_after(*mark, psd_mark_age(tier, *mark), tier->fade));
}

PSD_INLINE psd_search psd_tier_search(const psd_tier *tier, uint64_t key)
{
    return psd_search_start(tier->index, psd_key_hash(key));
}

/* Ends a search for the key. */
PSD_INLINE uint32_t psd_tier_place(const psd_tier *tier, psd_search search, uint64_t key)
{
    while (psd_search_next(tier->index, &search))
        if (psd_entry_key(tier->entries[psd_search_place(&search)]) == key)
            return psd_search_place(&search);
    return PSD_NO_PLACE;
}

PSD_INLINE uint32_t psd_tier_find(const psd_tier *tier, uint64_t key)
{
    return psd_tier_place(tier, psd_tier_search(tier, key), key);
}

/* Many threads may link at once, or unlink at once. Both pass over an empty entry. */

PSD_INLINE void psd_tier_link(const psd_tier *tier, psd_entry entry, uint32_t place)
{
    if (psd_mark_uses(entry.mark))
        psd_tags_insert(tier->index, psd_key_hash(psd_entry_key(entry)), place);
}

PSD_INLINE void psd_tier_unlink(const psd_tier *tier, psd_entry entry, uint32_t place)
{
    if (psd_mark_uses(entry.mark))
        psd_search_erase_place(tier->index, psd_tier_search(tier, psd_entry_key(entry)), place);
}

PSD_INLINE bool psd_tier_changed(const psd_tier *tier, uint32_t place)
{
    return psd_mark_uses(tier->entries[place].mark) && *psd_tier_flags(tier, place) & PSD_ROW_DIRTY;
}

#endif
