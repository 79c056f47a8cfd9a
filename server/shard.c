#include "server/shard.h"

#include <math.h>

/* Small indexes double. Large ones have four sizes to a doubling, as allocators do, which keeps
 * them between 66% and 82% full. */
static uint32_t buckets_for(size_t keys)
{
    uint32_t buckets = 1;
    while (index_capacity(buckets) < keys)
        buckets += buckets < 64 ? buckets : 1U << (psd_bit_width(buckets) - 3);
    return buckets;
}

/* Indexes and shelves grow in steps, so it matters that their shares differ by chance. */
uint64_t psd_rowset_bytes_for(uint32_t row_bytes, uint64_t rows, uint32_t partitions)
{
    const int steps = 30; /* each way, to three deviations */
    uint32_t stripes = PSD_MIN(psd_div_up(partitions, PSD_STRIPE_RUN), PSD_STRIPES);
    double in_partition = (double)rows / partitions;
    double in_stripe = (double)rows / stripes;
    double bytes = 0;
    double weights = 0;
    for (int step = -steps; step <= steps; step++) {
        double z = 3.0 * step / steps;
        double weight = exp(-z * z / 2);
        size_t keys = (size_t)fmax(in_partition + z * sqrt(in_partition) + 0.5, 0);
        size_t records = (size_t)fmax(in_stripe + z * sqrt(in_stripe) + 0.5, 0);
        uint64_t index_bytes = keys ? buckets_for(keys) * sizeof(psd_bucket) : 0;
        bytes += weight * (double)(partitions * index_bytes +
                                   stripes * psd_heap_bytes_for(row_bytes, records));
        weights += weight;
    }
    return (uint64_t)(bytes / weights);
}

size_t psd_shard_growth(const shard *h, size_t keys)
{
    return keys <= index_capacity(h->index.bucket_count)
               ? 0
               : (buckets_for(keys) - h->index.bucket_count) * sizeof(psd_bucket);
}

int psd_shard_grow(psd_rowset *set, shard *h, size_t keys)
{
    size_t growth = psd_shard_growth(h, keys);
    if (!growth)
        return 0;
    size_t bytes = h->index.bucket_count * sizeof(psd_bucket) + growth;
    psd_index grown = {psd_heap_take_index(&set->heap, bytes), buckets_for(keys)};
    if (!grown.buckets)
        return psd_fail(PSD_ENOMEM, "the system has no memory for a larger index");
    for (uint32_t i = 0; i < h->index.bucket_count; i++) {
        const psd_bucket *b = &h->index.buckets[i];
        for (uint32_t used = b->state & PSD_BUCKET_USED; used; used &= used - 1) {
            int e = __builtin_ctz(used);
            psd_index_insert(grown, b->keys[e], salted(set, psd_key_hash(b->keys[e])),
                             b->places[e]);
        }
    }
    psd_shard_free(set, h);
    h->index = grown;
    account(set, bytes);
    return 0;
}

void psd_shard_free(psd_rowset *set, shard *h)
{
    size_t bytes = h->index.bucket_count * sizeof(psd_bucket);
    if (!bytes)
        return;
    psd_heap_give_index(&set->heap, h->index.buckets, bytes);
    account(set, -bytes);
    h->index = (psd_index){0};
}

int psd_shard_erase(psd_rowset *set, stripe *s, shard *h, uint64_t key, uint32_t mark)
{
    size_t before = h->deleted.capacity;
    if (mark)
        PSD_TRY(psd_buffer_append(&h->deleted, &key, sizeof key));
    if (h->deleted.capacity != before)
        account(set, h->deleted.capacity - before);
    uint32_t place = psd_index_erase(h->index, key, salted(set, psd_key_hash(key)));
    h->changed += mark && !(place & mark);
    h->tally.records--;
    h->tally.rows -= (place & MARK_ROW) != 0;
    free_record(set, s, place);
    return 0;
}
