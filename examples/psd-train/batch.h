/* batch.h: examples as they are parsed, and packed field by field for the device.
 *
 * A field is a column or a slot. In each example it has a bag of keys, possibly empty. */
#ifndef TRAIN_BATCH_H
#define TRAIN_BATCH_H

#include <psd.h>

#include "common.h"

#define MAX_FIELDS PSD_MAX_SLOTS
#define MAX_BATCH_EXAMPLES (1 << 20)
#define MAX_BATCH_BAGS (1 << 28)

typedef struct batch {
    uint32_t examples, fields, keys;
    uint64_t checksum; /* of the pass's text up to and including this batch */
    int32_t field_ids[MAX_FIELDS];

    /* uint64_t keys[keys], ordered by field and then by example;
     * int32_t offsets[fields * examples + 1], where each of those bags starts;
     * float labels[examples]. */
    ARRAY(char) block;
} batch;

static inline size_t batch_offsets_at(const batch *b)
{
    return b->keys * sizeof(uint64_t);
}

static inline size_t batch_labels_at(const batch *b)
{
    return batch_offsets_at(b) + ((size_t)b->fields * b->examples + 1) * sizeof(int32_t);
}

typedef struct feature {
    uint64_t key;
    uint32_t field; /* an index into field_ids */
} feature;

typedef struct example_end {
    float label;
    uint32_t features_end;
} example_end;

/* A batch in the making. Starts zeroed. */
typedef struct draft {
    ARRAY(feature) features;
    ARRAY(example_end) examples;
    ARRAY(int32_t) tile; /* scratch of draft_pack */
    uint32_t fields;
    int32_t field_ids[MAX_FIELDS];
    uint16_t field_index[2 * MAX_FIELDS]; /* a hash table of indexes into field_ids, plus one */
} draft;

void draft_clear(draft *d);
void draft_fini(draft *d);

/* The index of the field with this id, which is added if it is new; -1 past MAX_FIELDS. */
int draft_field(draft *d, int32_t id);

static inline void draft_add_key(draft *d, uint32_t field, uint64_t key)
{
    APPEND(d->features, ((feature){key, field}));
}

static inline void draft_end_example(draft *d, float label)
{
    APPEND(d->examples, ((example_end){label, (uint32_t)d->features.count}));
}

int draft_pack(draft *d, batch *out, failure *why);

#endif
