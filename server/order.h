/* order.h: a batch's keys, hashed and sorted by stripe, so that a table takes each lock once. */
#ifndef PSD_SERVER_ORDER_H
#define PSD_SERVER_ORDER_H

#include "proto/entry.h"

#define PSD_STRIPES 32
#define PSD_STRIPE_RUN 8 /* partitions in a row that share a stripe */

PSD_INLINE uint32_t psd_partition_stripe(uint32_t partition)
{
    return partition / PSD_STRIPE_RUN % PSD_STRIPES;
}

typedef struct psd_probe {
    uint64_t key, hash;
    uint32_t position; /* in the batch */
} psd_probe;

/* A zeroed one is empty. Reuse one, from one thread at a time. */
typedef struct psd_key_order {
    psd_buffer probes, hashes;
    uint32_t starts[PSD_STRIPES + 1]; /* of each stripe's probes */
    const uint8_t *keys;
    size_t stride;
} psd_key_order;

/* PSD_EPROTOCOL if a key is outside partitions first up to end. The keys must outlive the order. */
int psd_key_order_sort(psd_key_order *order, const uint8_t *keys, size_t stride, size_t count,
                       uint32_t first, uint32_t end);
void psd_key_order_free(psd_key_order *order);

#endif
