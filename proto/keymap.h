/* keymap.h: records of one size, found by key. A zeroed one with a `stride` is empty. */
#ifndef PSD_PROTO_KEYMAP_H
#define PSD_PROTO_KEYMAP_H

#include "core/index.h"
#include "proto/entry.h"

typedef struct psd_keymap {
    size_t stride; /* of an entry, which is a key and its record */
    psd_buffer entries;
    psd_index index;
} psd_keymap;

/* Makes room for `more` keys. Entries may move, but keep their places. */
int psd_keymap_reserve(psd_keymap *map, size_t more);

/* The key's place. If the key is new, which takes room, its record is unspecified.
 * Threads may look for keys that are there at once. */
uint32_t psd_keymap_place(psd_keymap *map, uint64_t key);

/* Keeps the memory. */
void psd_keymap_clear(psd_keymap *map);
void psd_keymap_free(psd_keymap *map);
size_t psd_keymap_bytes(const psd_keymap *map);

/* The map must have had room reserved. */
PSD_INLINE void psd_keymap_prefetch(const psd_keymap *map, uint64_t key)
{
    psd_prefetch_line(psd_index_home(map->index, psd_key_hash(key)));
}

static inline float *psd_keymap_record(const psd_keymap *map, uint32_t place)
{
    return (float *)(map->entries.data + place * map->stride + PSD_KEY_BYTES);
}

#endif
