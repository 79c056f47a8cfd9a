#include "server/order.h"

#include "core/hash.h"

int psd_key_order_sort(psd_key_order *order, const uint8_t *keys, size_t stride, size_t count,
                       uint32_t first, uint32_t end)
{
    PSD_TRY(psd_buffer_reset(&order->probes, count * sizeof(psd_probe)));
    PSD_TRY(psd_buffer_reset(&order->hashes, count * sizeof(uint64_t)));
    psd_probe *probes = (psd_probe *)order->probes.data;
    uint64_t *hashes = (uint64_t *)order->hashes.data;
    uint32_t next[PSD_STRIPES] = {0};
    for (size_t i = 0; i < count; i++) {
        hashes[i] = psd_key_hash(psd_key_at(keys + i * stride));
        uint32_t partition = psd_hash_partition(hashes[i]);
        if (partition - first >= end - first)
            return psd_fail(PSD_EPROTOCOL, "this server does not hold partition %u", partition);
        next[psd_partition_stripe(partition)]++;
    }
    order->starts[0] = 0;
    for (size_t s = 0; s < PSD_STRIPES; s++) {
        order->starts[s + 1] = order->starts[s] + next[s];
        next[s] = order->starts[s];
    }
    for (size_t i = 0; i < count; i++)
        probes[next[psd_partition_stripe(psd_hash_partition(hashes[i]))]++] =
            (psd_probe){psd_key_at(keys + i * stride), hashes[i], (uint32_t)i};
    order->keys = keys;
    order->stride = stride;
    return 0;
}

void psd_key_order_free(psd_key_order *order)
{
    psd_buffer_free(&order->probes);
    psd_buffer_free(&order->hashes);
}
