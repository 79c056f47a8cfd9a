#include "cache/plan.h"

#include "cache/carve.h"
#include "cache/cpu/group.h"
#include "cache/footprint.h"

#define LEAST_STEP 32
#define ARRAY_ALIGN 128

/* At most a sixteenth more. */
static uint32_t size_class(uint32_t count)
{
    uint32_t step = PSD_MAX((1U << psd_bit_width(count)) / 32, LEAST_STEP);
    return (uint32_t)psd_round_up(PSD_MAX(count, 1), step);
}

psd_plan_shape psd_plan_shape_of(uint32_t keys, uint32_t bags, uint32_t slots, uint32_t width,
                                 uint32_t traits)
{
    return (psd_plan_shape){size_class(keys), size_class(bags), slots, width, traits};
}

size_t psd_plan_lay_out(psd_plan_shape shape, size_t temporary_bytes, void *memory, psd_plan *plan)
{
    psd_carver carver = {memory, ARRAY_ALIGN, 0};
    *plan = (psd_plan){.shape = shape};
    plan->head = psd_carve(&carver, 1, psd_plan_head_bytes(shape.slots));
    plan->slots = memory ? psd_plan_head_slots(plan->head) : NULL;
    PSD_CARVE(&carver, plan->ports, shape.slots);
    PSD_CARVE(&carver, plan->bag_starts, shape.bags + 1);
    PSD_CARVE(&carver, plan->keys, shape.keys);
    PSD_CARVE(&carver, plan->leaders, shape.keys);
    PSD_CARVE(&carver, plan->places, shape.keys);
    plan->tags = PSD_CARVE(&carver, plan->sources, shape.keys);
    if (shape.traits & PSD_PLAN_SCALED) {
        PSD_CARVE(&carver, plan->scales, shape.keys);
        PSD_CARVE(&carver, plan->tags, shape.keys);
    }
    plan->temporary_bytes = temporary_bytes;
    if (shape.traits & PSD_PLAN_SORTED) {
        size_t pieces = (shape.keys >> psd_least_piece_bits(shape.width)) + 1;
        size_t sums_bytes = pieces * psd_round_up(shape.width, 4) * sizeof(float);
        PSD_CARVE(&carver, plan->runs, shape.keys);
        PSD_CARVE(&carver, plan->sorted_leaders, shape.keys);
        PSD_CARVE(&carver, plan->sorted_tags, shape.keys);
        PSD_CARVE(&carver, plan->arrivals, pieces);
        plan->temporary_bytes = PSD_MAX(plan->temporary_bytes, sums_bytes);
    }
    plan->temporary = psd_carve(&carver, 1, plan->temporary_bytes);
    return carver.bytes;
}

size_t psd_footprint_ticket(psd_layout layout, uint32_t keys, uint32_t bags, uint32_t slots)
{
    psd_plan_shape shape = psd_plan_shape_of(keys, bags, slots, layout.width, PSD_PLAN_SORTED);
    psd_plan plan;
    return psd_plan_lay_out(shape, psd_grouping_bytes(shape.keys), NULL, &plan);
}
