#include "batch.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define TILE ((size_t)16) /* examples */

void draft_clear(draft *d)
{
    d->features.count = d->examples.count = d->fields = 0;
    memset(d->field_index, 0, sizeof d->field_index);
}

void draft_fini(draft *d)
{
    free(d->features.items);
    free(d->examples.items);
    free(d->tile.items);
}

int draft_field(draft *d, int32_t id)
{
    const uint32_t places = sizeof d->field_index / sizeof *d->field_index;
    uint32_t place = ((uint32_t)id * 0x9e3779b1U >> 16) % places;
    for (; d->field_index[place]; place = (place + 1) % places) {
        if (d->field_ids[d->field_index[place] - 1] == id)
            return d->field_index[place] - 1;
    }
    if (d->fields == MAX_FIELDS)
        return -1;
    d->field_ids[d->fields++] = id;
    d->field_index[place] = (uint16_t)d->fields;
    return (int)d->fields - 1;
}

int draft_pack(draft *d, batch *out, failure *why)
{
    if (!d->fields)
        draft_field(d, 0); /* examples without keys still train the bias */
    const size_t examples = d->examples.count, fields = d->fields;
    if (fields * examples > MAX_BATCH_BAGS)
        return fail(why, "%zu examples of %zu fields exceed %d bags; use a smaller --batch",
                    examples, fields, MAX_BATCH_BAGS);
    out->examples = (uint32_t)examples;
    out->fields = d->fields;
    out->keys = (uint32_t)d->features.count;
    memcpy(out->field_ids, d->field_ids, fields * sizeof *d->field_ids);
    out->block.count = batch_labels_at(out) + examples * sizeof(float);
    RESERVE(out->block, out->block.count);
    uint64_t *keys = (uint64_t *)out->block.items;
    int32_t *offsets = (int32_t *)(out->block.items + batch_offsets_at(out));
    float *labels = (float *)(out->block.items + batch_labels_at(out));

    /* A counting sort by field. */
    int32_t next[MAX_FIELDS + 1];
    memset(next, 0, (fields + 1) * sizeof *next);
    for (size_t i = 0; i < d->features.count; i++)
        next[d->features.items[i].field + 1]++;
    for (size_t f = 0; f < fields; f++)
        next[f + 1] += next[f];
    /* A field's offsets are written a cache line at a time: with a batch size that is a power of
     * two, those of all fields compete for one set of the cache. */
    RESERVE(d->tile, TILE * fields);
    for (size_t first = 0, i = 0; first < examples; first += TILE) {
        const size_t count = MIN(TILE, examples - first);
        for (size_t e = 0; e < count; e++) {
            const example_end *end = &d->examples.items[first + e];
            memcpy(d->tile.items + e * fields, next, fields * sizeof *next);
            for (; i < end->features_end; i++)
                keys[next[d->features.items[i].field]++] = d->features.items[i].key;
            labels[first + e] = end->label;
        }
        for (size_t f = 0; f < fields; f++)
            for (size_t e = 0; e < count; e++)
                offsets[f * examples + first + e] = d->tile.items[e * fields + f];
    }
    offsets[fields * examples] = (int32_t)out->keys;
    return 0;
}
