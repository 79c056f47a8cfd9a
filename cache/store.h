/* store.h: what lies behind a table's caches. */
#ifndef PSD_CACHE_STORE_H
#define PSD_CACHE_STORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Rows in a cache's memory. The record of keys[i] is at rows + places[i] * stride. */
typedef struct psd_row_list {
    size_t count;
    const uint64_t *keys;
    const uint32_t *places;
    uint8_t *rows;
    size_t stride;
    bool passing; /* these fetches are only read, and no cache will hold them */
} psd_row_list;

typedef struct psd_store {
    /* Stores `writes`, without their PSD_ROW_DIRTY, and fills `fetches`, setting found[i] and
     * leaving an absent key's record alone. Either may be empty; a written key appears just once.
     * Returns once the writes are acknowledged. After a failure the cache keeps the rows and may
     * write them again. A cache makes one call at a time, from any thread. */
    int (*transfer)(void *context, const psd_row_list *writes, const psd_row_list *fetches,
                    bool *found);
    void *context;

    /* Optional: the caches have dropped every row. It takes its turn with the transfers. */
    void (*forgotten)(void *context);
    bool on_demand; /* rows go stale so soon that fetching ahead would be wasted */
} psd_store;

#endif
