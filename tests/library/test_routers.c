/* test_routers.c: pooling and summing rows that other ranks own.
 *
 * All values are small multiples of a half, so sums are exact in any order. */
#include "tests/library/harness.h"

enum { SLOTS = 3, PADDING = 3 };

typedef struct sample {
    size_t bags, count;
    int64_t *offsets; /* of every slot's bags in turn */
    uint64_t *keys;   /* below `end` */
    float *weights;   /* or NULL */
    size_t end;
} sample;

static sample draw_sample(uint64_t *random, size_t bags, bool weighted)
{
    sample s = {bags, 0, NEW(int64_t, SLOTS * bags + 1), .end = 1 + bags};
    for (size_t bag = 0; bag < SLOTS * bags; bag++)
        s.offsets[bag + 1] = (int64_t)(s.count += support_between(random, 0, 5));
    s.keys = NEW(uint64_t, s.count);
    s.weights = weighted ? NEW(float, s.count) : NULL;
    for (size_t i = 0; i < s.count; i++) {
        s.keys[i] = (uint64_t)(pow(support_fraction(random), 4) * (double)s.end);
        if (weighted)
            s.weights[i] = (float)support_between(random, 0, 4) / 2;
    }
    return s;
}

static psd_batch sample_batch(psd_client *client, sample s)
{
    const uint64_t *keys = to_device(client, s.keys, s.count * sizeof *s.keys);
    const int64_t *offsets = to_device(client, s.offsets, (SLOTS * s.bags + 1) * sizeof *s.offsets);
    const float *weights = s.weights ? to_device(client, s.weights, s.count * sizeof(float)) : NULL;
    psd_slot *slots = NEW(psd_slot, SLOTS);
    for (size_t slot = 0; slot < SLOTS; slot++)
        slots[slot] = (psd_slot){keys, s.count, .offsets = offsets + slot * s.bags, .bags = s.bags,
                                 .weights = weights};
    psd_batch batch = batch_of(slots, SLOTS);
    batch.key_count = s.count;
    return batch;
}

static float *small_floats(uint64_t *random, size_t count)
{
    float *values = NEW(float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)support_between(random, 0, 8) - 4;
    return values;
}

/* Checks the dealt keys, and returns 1 + the position of each key among them, or else 0. */
static size_t *plan_sample(psd_client *client, psd_router *router, sample s, uint32_t ranks,
                           size_t *distinct)
{
    uint64_t *device_keys = device_memory(client, s.count * sizeof *device_keys);
    int64_t *device_counts = device_memory(client, ranks * sizeof *device_counts);
    const psd_batch batch = sample_batch(client, s);
    OK(psd_router_plan(router, &batch, device_keys, device_counts, NULL));
    const int64_t *counts = to_host(client, device_counts, ranks * sizeof *counts);
    *distinct = 0;
    for (uint32_t rank = 0; rank < ranks; rank++)
        *distinct += (size_t)counts[rank];
    EXPECT(*distinct <= s.count);
    const uint64_t *keys = to_host(client, device_keys, *distinct * sizeof *keys);
    int32_t *owners = device_memory(client, *distinct * sizeof *owners);
    OK(psd_route(client, device_keys, *distinct, ranks, owners, NULL));
    owners = to_host(client, owners, *distinct * sizeof *owners);

    bool *used = NEW(bool, s.end);
    for (size_t i = 0; i < s.count; i++)
        used[s.keys[i]] = s.keys[i] != PADDING;
    size_t *positions = NEW(size_t, s.end);
    for (size_t rank = 0, i = 0; rank < ranks; rank++)
        for (const size_t end = i + (size_t)counts[rank]; i < end; i++) {
            EXPECT(keys[i] < s.end && !positions[keys[i]]);
            EQUAL(owners[i], rank);
            positions[keys[i]] = 1 + i;
        }
    for (size_t key = 0; key < s.end; key++)
        EQUAL(positions[key] > 0, used[key]);
    return positions;
}

static void check_sample(test_table table, psd_router *router, uint32_t ranks, sample s,
                         uint64_t *random)
{
    size_t distinct;
    const size_t *positions = plan_sample(table.client, router, s, ranks, &distinct);
    const size_t width = table.width;
    const size_t stride = (width + 3) / 4 * 4;
    const size_t floats = SLOTS * s.bags * width;
    const float *rows = small_floats(random, distinct * stride);
    const float *gradients = small_floats(random, floats);
    float *outputs = NEW(float, floats);
    float *sums = NEW(float, distinct *stride);
    for (size_t bag = 0; bag < SLOTS * s.bags; bag++)
        for (int64_t i = s.offsets[bag]; i < s.offsets[bag + 1]; i++)
            for (size_t column = 0; s.keys[i] != PADDING && column < width; column++) {
                const size_t at = (positions[s.keys[i]] - 1) * stride + column;
                const float weight = s.weights ? s.weights[i] : 1;
                outputs[bag * width + column] += weight * rows[at];
                sums[at] += weight * gradients[bag * width + column];
            }

    float *data = device_memory(table.client, floats * sizeof(float));
    const psd_matrix slots[SLOTS] = {
        {data, 0}, {data + s.bags * width, 0}, {data + 2 * s.bags * width, 0}};
    const psd_matrix matrix = {device_memory(table.client, distinct * stride * sizeof(float)),
                               stride};
    for (int repeat = 0; repeat < 2; repeat++) {
        OK(psd_device_copy(table.client, matrix.data, rows, distinct * stride * sizeof(float),
                           NULL));
        OK(psd_router_pool(router, &matrix, slots, NULL));
        SAME_FLOATS(to_host(table.client, data, floats * sizeof(float)), outputs, floats);
        OK(psd_device_copy(table.client, data, gradients, floats * sizeof(float), NULL));
        OK(psd_router_sum(router, slots, &matrix, NULL));
        const float *got = to_host(table.client, matrix.data, distinct * stride * sizeof(float));
        for (size_t i = 0; i < distinct; i++)
            SAME_FLOATS(got + i * stride, sums + i * stride, width);
    }
}

TEST(a_router_deals_pools_and_sums_as_plain_loops_do)
{
    const uint32_t widths[] = {128, 5, 8, 1, 256, 48, 300};
    const uint32_t rank_counts[] = {3, 1024, 1, 8};
    const size_t bag_counts[] = {40, 0, 1500, 1, 300};
    uint64_t random = first_seed();
    for (size_t round = 0; round < 1 + scaled(COUNT_OF(widths) - 1); round++) {
        const uint32_t ranks = rank_counts[round % COUNT_OF(rank_counts)];
        psd_client *client = OPEN_CLIENT(.ranks = ranks);
        psd_table_spec spec = counter_spec(widths[round % COUNT_OF(widths)]);
        spec.has_padding_key = true;
        spec.padding_key = PADDING;
        test_table table = open_table(client, "t", spec);
        psd_router *router;
        OK(psd_router_open(table.handle, &router));
        for (size_t nth = 0; nth < 2 * COUNT_OF(bag_counts); nth++) {
            doing("width %u, %u ranks, batch %zu", table.width, ranks, nth);
            const size_t mark = memory_mark();
            sample s = draw_sample(&random, bag_counts[nth % COUNT_OF(bag_counts)], nth % 2);
            check_sample(table, router, ranks, s, &random);
            release_memory_since(mark);
        }
        if (round % 2) /* or else it ends with its client */
            psd_router_close(router);
        abandon_client(client);
    }
}

TEST(a_router_refuses_bad_input_and_goes_on)
{
    enum { WIDTH = 6, RANKS = 2, BAGS = 4 };
    test_table table = open_table(OPEN_CLIENT(.ranks = RANKS), "t", counter_spec(WIDTH));
    psd_router *router;
    REFUSED(PSD_EINVAL, "router", psd_router_open(table.handle, NULL));
    OK(psd_router_open(table.handle, &router));
    uint64_t random = 1;
    sample s = draw_sample(&random, BAGS, false);
    float *data = device_memory(table.client, KIB * sizeof(float));
    uint64_t *keys = device_memory(table.client, s.count * sizeof *keys);
    int64_t *counts = device_memory(table.client, RANKS * sizeof *counts);
    const psd_matrix slots[SLOTS] = {{data, 0}, {data + 32, 0}, {data + 64, 0}};
    const psd_matrix rows = {data + 128, 8};
    REFUSED(PSD_EINVAL, "no batch", psd_router_pool(router, &rows, slots, NULL));

    psd_batch batch = sample_batch(table.client, s);
    REFUSED(PSD_EINVAL, "keys", psd_router_plan(router, &batch, NULL, counts, NULL));
    REFUSED(PSD_EINVAL, "counts", psd_router_plan(router, &batch, keys, NULL, NULL));
    batch.evaluate = true;
    OK(psd_router_plan(router, &batch, keys, counts, NULL));
    REFUSED(PSD_EINVAL, "evaluation", psd_router_sum(router, slots, &rows, NULL));
    REFUSED(PSD_EINVAL, "multiple of 4",
            psd_router_pool(router, &(psd_matrix){rows.data, 0}, slots, NULL));
    REFUSED(PSD_EINVAL, "aligned",
            psd_router_pool(router, &(psd_matrix){rows.data + 1, 8}, slots, NULL));
    OK(psd_router_pool(router, &rows, slots, NULL));

    s.offsets[BAGS + 1] = -1;
    batch = sample_batch(table.client, s);
    OK(psd_router_plan(router, &batch, keys, counts, NULL));
    const int64_t *got = to_host(table.client, counts, RANKS * sizeof *counts);
    EXPECT(got[0] == -1 && got[1] == -1);
    REFUSED(PSD_EINVAL, "slot 1: offsets", psd_router_pool(router, &rows, slots, NULL));

    s.offsets[BAGS + 1] = s.offsets[BAGS];
    batch = sample_batch(table.client, s);
    OK(psd_router_plan(router, &batch, keys, counts, NULL));
    OK(psd_device_copy(table.client, data, filled(96, NAN), 96 * sizeof(float), NULL));
    OK(psd_router_sum(router, slots, &rows, NULL));
    EXPECT(isnan(*(float *)to_host(table.client, rows.data, sizeof(float))));
}
