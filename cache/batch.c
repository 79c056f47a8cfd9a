/* batch.c: checks the caller's description of a batch and of its outputs, and restates it. */
#include <stdlib.h>

#include "cache/state.h"

int psd_check_array(psd_backend *backend, const char *name, const void *array, size_t align)
{
    if (!array)
        return psd_fail(PSD_EINVAL, "`%s` is NULL", name);
    if ((uintptr_t)array & (align - 1))
        return psd_fail(PSD_EINVAL, "`%s` is not aligned to %zu bytes", name, align);
    if (!PSD_CALL(backend, reaches, array))
        return psd_fail(PSD_EINVAL, "`%s` is not in memory that %s can reach", name, backend->name);
    return 0;
}

static int check_array(psd_backend *backend, size_t slot, const char *name, const void *array,
                       size_t align)
{
    int rc = psd_check_array(backend, name, array, align);
    return rc < 0 ? psd_fail(rc, "slot %zu: %s", slot, psd_last_error()) : 0;
}

static int check_slot(psd_backend *backend, const psd_batch *batch, size_t index)
{
    const psd_slot *slot = &batch->slots[index];
    if (slot->pooling != PSD_POOL_SUM && slot->pooling != PSD_POOL_MEAN)
        return psd_fail(PSD_EINVAL, "slot %zu: %d is not a pooling", index, (int)slot->pooling);
    if (slot->weights && slot->pooling != PSD_POOL_SUM)
        return psd_fail(PSD_EINVAL, "slot %zu: weights need sum pooling", index);
    if (slot->offsets && slot->bag_size)
        return psd_fail(PSD_EINVAL, "slot %zu has both offsets and a bag_size", index);
    if (!slot->offsets && slot->bags)
        return psd_fail(PSD_EINVAL, "slot %zu has `bags` but no offsets", index);
    if (slot->bag_size > 1 && slot->count % slot->bag_size)
        return psd_fail(PSD_EINVAL, "slot %zu: %zu keys do not fill bags of %zu", index,
                        slot->count, slot->bag_size);
    if (PSD_MAX(PSD_MAX(slot->count, slot->key_stride), PSD_MAX(slot->bags, slot->bag_size)) >
        PSD_MAX_BATCH_KEYS)
        return psd_fail(PSD_EINVAL,
                        "slot %zu: its count of keys, key_stride, bags or bag_size is above %u",
                        index, PSD_MAX_BATCH_KEYS);
    if (slot->count)
        PSD_TRY(check_array(backend, index, "keys", slot->keys, batch->keys_32 ? 4 : 8));
    if (slot->count && slot->weights)
        PSD_TRY(check_array(backend, index, "weights", slot->weights, sizeof(float)));
    if (slot->bags)
        PSD_TRY(check_array(backend, index, "offsets", slot->offsets, batch->offsets_32 ? 4 : 8));
    return 0;
}

static psd_plan_slot restate(const psd_slot *slot, uint32_t first_bag)
{
    uint32_t bag_size = (uint32_t)PSD_MAX(slot->bag_size, 1);
    return (psd_plan_slot){
        .keys = slot->keys,
        .offsets = slot->offsets,
        .weights = slot->weights,
        .count = slot->count,
        .key_stride = PSD_MAX(slot->key_stride, 1),
        .key_add = slot->key_add,
        .bags = slot->offsets ? (uint32_t)slot->bags : (uint32_t)slot->count / bag_size,
        .bag_size = bag_size,
        .first_bag = first_bag,
        .is_mean = slot->pooling == PSD_POOL_MEAN,
    };
}

static int make_slot_room(psd_outline *outline, uint32_t slots)
{
    if (outline->head && slots <= outline->slot_room)
        return 0;
    free(outline->head);
    outline->head = malloc(psd_plan_head_bytes(slots) + slots * sizeof(psd_port));
    if (!outline->head)
        return psd_fail(PSD_ENOMEM, "no memory for a batch's %u slots", slots);
    outline->ports = (psd_port *)(psd_plan_head_slots(outline->head) + slots + 1);
    outline->slot_room = slots;
    return 0;
}

int psd_batch_describe(psd_backend *backend, const psd_table_spec *spec, const psd_batch *batch,
                       psd_outline *outline)
{
    if (batch->slot_count > PSD_MAX_SLOTS)
        return psd_fail(PSD_EINVAL, "%zu slots are more than the limit of %d", batch->slot_count,
                        PSD_MAX_SLOTS);
    if (batch->slot_count && !batch->slots)
        return psd_fail(PSD_EINVAL, "the batch's slots are NULL");
    const uint32_t count = (uint32_t)batch->slot_count;
    PSD_TRY(make_slot_room(outline, count));

    psd_plan_slot *slots = psd_plan_head_slots(outline->head);
    size_t keys = 0;
    size_t bags = 0;
    uint32_t most_bags = 1;
    uint32_t traits = batch->evaluate ? 0 : PSD_PLAN_SORTED;
    for (uint32_t s = 0; s < count; s++) {
        PSD_TRY(check_slot(backend, batch, s));
        slots[s] = restate(&batch->slots[s], (uint32_t)bags);
        keys += slots[s].count;
        bags += slots[s].bags;
        most_bags = PSD_MAX(most_bags, slots[s].bags);
        traits |= slots[s].weights ? PSD_PLAN_SCALED : 0;
        traits |= slots[s].is_mean ? PSD_PLAN_SCALED | PSD_PLAN_MEANS : 0;
    }
    slots[count] = (psd_plan_slot){.first_bag = (uint32_t)bags};
    if (batch->key_count)
        keys = PSD_MIN(keys, batch->key_count);
    if (PSD_MAX(keys, bags) > PSD_MAX_BATCH_KEYS)
        return psd_fail(PSD_EINVAL, "the batch has %zu keys in %zu bags; the limit of each is %u",
                        keys, bags, PSD_MAX_BATCH_KEYS);
    uint32_t bag_bits = psd_bit_width(most_bags - 1);
    if ((uint64_t)count << bag_bits > UINT64_C(1) << 32)
        return psd_fail(PSD_EINVAL, "with a slot of %u bags, a batch has at most %u slots, not %u",
                        most_bags, 1U << (32 - bag_bits), count);
    *outline->head = (psd_plan_head){
        .padding_key = spec->padding_key,
        .slot_count = count,
        .key_count = (uint32_t)keys,
        .bag_count = (uint32_t)bags,
        .bag_bits = bag_bits,
        .has_padding_key = spec->has_padding_key,
        .keys_32 = batch->keys_32,
        .offsets_32 = batch->offsets_32,
        .no_last_offset = batch->no_last_offset,
        .views = batch->key_count != 0,
    };
    outline->shape = psd_plan_shape_of((uint32_t)keys, (uint32_t)bags, count, spec->width, traits);
    return 0;
}

int psd_batch_ports(psd_backend *backend, const psd_table_spec *spec, const psd_matrix *matrices,
                    const int32_t *slot_ids, const psd_outline *outline)
{
    const psd_plan_slot *slots = psd_plan_head_slots(outline->head);
    if (outline->shape.slots && !matrices)
        return psd_fail(PSD_EINVAL, "the slots' matrices are NULL");
    if (slot_ids && spec->optimizer.kind != PSD_CTR)
        return psd_fail(PSD_EINVAL, "only a push to a ctr table takes slot_ids");
    for (uint32_t s = 0; s < outline->shape.slots; s++) {
        size_t stride = matrices[s].stride ? matrices[s].stride : spec->width;
        if (stride < spec->width || stride > UINT32_MAX)
            return psd_fail(PSD_EINVAL,
                            "slot %u: the stride is %zu, and must be from the width, %u, to %u", s,
                            stride, spec->width, UINT32_MAX);
        if (slots[s].bags)
            PSD_TRY(check_array(backend, s, "data", matrices[s].data, sizeof(float)));
        int32_t id = slot_ids ? slot_ids[s] : (int32_t)s;
        if (id < 0 || id > PSD_MAX_SLOT_ID)
            return psd_fail(PSD_EINVAL, "slot %u: the slot id is %d, and must be from 0 to %d", s,
                            id, PSD_MAX_SLOT_ID);
        outline->ports[s] = (psd_port){matrices[s].data, (uint32_t)stride, id};
    }
    return 0;
}

int psd_batch_fault(const psd_plan_head *head)
{
    uint32_t fault = head->report.fault;
    if (!fault)
        return 0;
    if (fault == PSD_FAULT_KEY_COUNT)
        return psd_fail(PSD_EINVAL, "the batch's bags hold more keys than its key_count, %u",
                        head->key_count);
    return psd_fail(PSD_EINVAL, "slot %u: offsets must never decrease, and must %s its %u keys",
                    fault - 1, head->views ? "stay within" : "run from 0 to the end of",
                    (uint32_t)psd_plan_head_slots(head)[fault - 1].count);
}
