/* plan.h: all that follows from a batch's keys, in device memory.
 *
 * A use is one occurrence of a key; uses are numbered in slot order. A leader is a number that
 * stands for a distinct key: on a GPU one of its uses, and on the CPU a dense number. Which may
 * differ from run to run. That changes no result, because the uses of a key are sorted stably, and
 * so keep the batch's order.
 *
 * A backend builds a plan in the order of the functions below, and owns the loops. */
#ifndef PSD_CACHE_PLAN_H
#define PSD_CACHE_PLAN_H

#include "core/hash.h"
#include "psd.h"

/* Sizes, rounded up so that similar batches share a layout and a CUDA graph. */
typedef struct psd_plan_shape {
    uint32_t keys, bags, slots, width;
    uint32_t traits; /* PSD_PLAN_* */
} psd_plan_shape;

enum {
    PSD_PLAN_SORTED = 1, /* it can be pushed */
    PSD_PLAN_SCALED = 2, /* some slot has weights, or takes means */
    PSD_PLAN_MEANS = 4,
};

typedef struct psd_plan_slot {
    const void *keys, *offsets;
    const float *weights;
    uint64_t count, key_stride, key_add;
    uint32_t bags, bag_size, first_bag, is_mean;
    /* Found by the backend: */
    uint64_t base; /* the first offset */
    uint32_t first_use;
    uint32_t first_tile, tile_bags; /* how CUDA shares out the pooling */
} psd_plan_slot;

#define PSD_FAULT_KEY_COUNT UINT32_MAX

typedef struct psd_plan_report {
    uint32_t fault; /* 0; 1 + a slot with bad offsets; or PSD_FAULT_KEY_COUNT */
    uint32_t uses, tiles;
    uint32_t unsorted;         /* CUDA's quick sort did not apply, so the push has to sort */
    uint32_t distinct, misses; /* of the last probe */
} psd_plan_report;

/* Followed by slot_count + 1 slots, the last of which only marks the ends. */
typedef struct psd_plan_head {
    uint64_t padding_key;
    uint32_t slot_count, key_count, bag_count;
    uint32_t bag_bits; /* a source is its slot, shifted by this, and its bag */
    bool has_padding_key, keys_32, offsets_32, no_last_offset;
    bool views; /* a slot's bags need not cover its keys */
    psd_plan_report report;
} psd_plan_head;

typedef struct __attribute__((aligned(8))) psd_run {
    uint32_t begin, end;
} psd_run;

/* A slot's output or gradient. */
typedef struct psd_port {
    float *data;
    uint32_t stride;
    int32_t slot_id;
} psd_port;

typedef struct psd_plan {
    psd_plan_shape shape;
    psd_plan_head *head;
    psd_plan_slot *slots;
    psd_port *ports;
    uint32_t *bag_starts; /* the first use of each bag, then the end of the last */

    /* By use: */
    uint64_t *keys;
    uint32_t *leaders; /* shape.keys for padding, and beyond the batch */
    uint32_t *sources;
    float *scales;  /* NULL unless scaled */
    uint32_t *tags; /* what the sort carries: the use itself if scaled, or else `sources` */

    /* By leader: */
    uint32_t *places;
    psd_run *runs;

    /* In sorted order: */
    uint32_t *sorted_tags;
    uint32_t *sorted_leaders; /* a GPU's only */
    uint32_t *arrivals;       /* likewise: for each long run, the pieces that are summed */

    /* In turn: the space for sorting keys, the leaders that missed, the pieces' sums. */
    void *temporary;
    size_t temporary_bytes;
} psd_plan;

PSD_INLINE size_t psd_plan_head_bytes(uint32_t slots)
{
    return sizeof(psd_plan_head) + (slots + 1) * sizeof(psd_plan_slot);
}

PSD_INLINE psd_plan_slot *psd_plan_head_slots(const psd_plan_head *head)
{
    return (psd_plan_slot *)(head + 1);
}

/* A negative offset comes out larger than any count. */
PSD_INLINE uint64_t psd_slot_offset(const psd_plan_head *head, const psd_plan_slot *slot,
                                    uint32_t bag)
{
    if (!slot->offsets)
        return (uint64_t)bag * slot->bag_size;
    if (bag == slot->bags && head->no_last_offset)
        return slot->count;
    if (head->offsets_32)
        return (uint64_t)(int64_t)((const int32_t *)slot->offsets)[bag];
    return ((const uint64_t *)slot->offsets)[bag];
}

PSD_INLINE bool psd_slot_spans(const psd_plan_slot *slot, uint64_t begin, uint64_t end)
{
    return slot->base <= begin && begin <= end && end <= slot->count;
}

/* Sets the slot's base, and gives its number of uses. False if its offsets are bad. */
PSD_INLINE bool psd_slot_measure(const psd_plan_head *head, psd_plan_slot *slot, uint64_t *uses)
{
    slot->base = slot->bags ? psd_slot_offset(head, slot, 0) : 0;
    uint64_t end = slot->bags ? psd_slot_offset(head, slot, slot->bags) : 0;
    bool good =
        psd_slot_spans(slot, slot->base, end) && (head->views || end - slot->base == slot->count);
    *uses = good ? PSD_MIN(end - slot->base, (uint64_t)PSD_MAX_BATCH_KEYS + 1) : 0;
    return good;
}

/* Records where a bag starts, and gives its uses. False if its offsets are bad. */
PSD_INLINE bool psd_plan_bag(const psd_plan *plan, const psd_plan_slot *slot, uint32_t bag,
                             psd_run *uses)
{
    uint64_t begin = psd_slot_offset(plan->head, slot, bag);
    uint64_t end = psd_slot_offset(plan->head, slot, bag + 1);
    uses->begin = slot->first_use + (uint32_t)(begin - slot->base);
    uses->end = slot->first_use + (uint32_t)(end - slot->base);
    plan->bag_starts[slot->first_bag + bag] = uses->begin;
    return psd_slot_spans(slot, begin, end) &&
           end - slot->base <= slot[1].first_use - slot->first_use;
}

PSD_INLINE bool psd_plan_is_padding(const psd_plan_head *head, uint64_t key)
{
    return head->has_padding_key && key == head->padding_key;
}

/* Where a use's key and weight are in its slot's arrays. */
PSD_INLINE uint64_t psd_slot_element(const psd_plan_slot *slot, uint32_t use)
{
    return (slot->base + (use - slot->first_use)) * slot->key_stride;
}

PSD_INLINE uint64_t psd_slot_id(const psd_plan_head *head, const psd_plan_slot *slot, uint32_t use)
{
    const uint64_t at = psd_slot_element(slot, use);
    return head->keys_32 ? (uint64_t)(int64_t)((const int32_t *)slot->keys)[at]
                         : ((const uint64_t *)slot->keys)[at];
}

PSD_INLINE uint64_t psd_slot_key(const psd_plan_head *head, const psd_plan_slot *slot, uint64_t id)
{
    return psd_plan_is_padding(head, id) ? id : id + slot->key_add;
}

/* For a plan that is scaled. */
PSD_INLINE void psd_plan_weigh(const psd_plan *plan, const psd_plan_slot *slot, uint32_t use)
{
    plan->scales[use] = slot->weights ? slot->weights[psd_slot_element(slot, use)] : 1;
    plan->tags[use] = use;
}

/* A mean is a sum with weights. */
PSD_INLINE void psd_plan_weigh_mean(const psd_plan *plan, psd_run bag)
{
    uint32_t count = 0;
    for (uint32_t use = bag.begin; use < bag.end; use++)
        count += !psd_plan_is_padding(plan->head, plan->keys[use]);
    for (uint32_t use = bag.begin; use < bag.end; use++)
        plan->scales[use] = 1 / (float)PSD_MAX(count, 1);
}

/* The source of the use at a sorted position, and its scale. */
PSD_INLINE uint32_t psd_plan_source_at(const psd_plan *plan, uint32_t position, float *scale)
{
    uint32_t tag = plan->sorted_tags[position];
    *scale = plan->scales ? plan->scales[tag] : 1;
    return plan->scales ? plan->sources[tag] : tag;
}

/* A long run is summed in pieces counted from its own start, and then the pieces are. That keeps
 * the rounding error small, and lets many threads share a hot key. A piece has about as many uses
 * as the run has pieces; the last takes the remainder too. These are the pieces' log2. */

PSD_INLINE uint32_t psd_least_piece_bits(uint32_t width)
{
    return psd_bit_width(PSD_MAX(width, 64U) - 1) - 2;
}

PSD_INLINE uint32_t psd_piece_bits(uint32_t width, uint32_t uses)
{
    return PSD_MAX(psd_least_piece_bits(width), psd_bit_width(uses / 2) / 2);
}

PSD_INLINE psd_run psd_piece_at(psd_run run, uint32_t bits, uint32_t begin)
{
    psd_run piece = {begin, run.end - begin < 2U << bits ? run.end : begin + (1U << bits)};
    return piece;
}

#ifdef __cplusplus
extern "C" {
#endif

psd_plan_shape psd_plan_shape_of(uint32_t keys, uint32_t bags, uint32_t slots, uint32_t width,
                                 uint32_t traits);

/* Lays the arrays out from `memory`, which may be NULL, and returns their bytes. */
size_t psd_plan_lay_out(psd_plan_shape shape, size_t temporary_bytes, void *memory, psd_plan *plan);

#ifdef __cplusplus
}
#endif

#endif
