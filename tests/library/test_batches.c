/* Batches of unusual shapes. Gradients are small integers, so every result is exact. */
#include "tests/library/harness.h"

TEST(every_width_works_with_unaligned_arrays)
{
    enum { KEYS = 60, BAG = 3, BAGS = KEYS / BAG };
    static const uint32_t widths[] = {1, 3, 4, 17, 64, 129, 1024, PSD_MAX_WIDTH};
    psd_client *client = OPEN_CLIENT();
    for (const uint32_t *w = widths; w < widths + COUNT_OF(widths); w++) {
        size_t width = *w;
        doing("width %zu", width);
        test_table table = open_table(client, "t", counter_spec(*w));
        OK(psd_table_limit_cache(table.handle, KEYS, KEYS));
        float *gradients = NEW(float, BAGS *width + 1);
        float *wanted = filled(BAGS * width + 2, 9);
        for (size_t i = 1; i <= BAGS * width; i++) {
            gradients[i] = (float)(i % 1000);
            wanted[i] = -BAG * gradients[i];
        }
        psd_matrix in = {.data = (float *)to_device(client, gradients, (BAGS * width + 1) * 4) + 1};
        uint64_t *keys = to_device(client, key_range(0, 4 * KEYS), 4 * KEYS * sizeof *keys);
        for (size_t round = 0; round < 8; round++) {
            psd_slot slot = {.keys = keys + round % 4 * KEYS, .count = KEYS, .bag_size = BAG};
            psd_ticket ticket = prefetch(table, batch_of(&slot, 1));
            if (round < 4) {
                OK(psd_push(table.handle, &(psd_gradient){.ticket = ticket, .slots = &in}, 1, NULL,
                            NULL));
                continue;
            }
            size_t floats = BAGS * width + 2;
            float *output = to_device(client, filled(floats, 9), floats * sizeof(float));
            OK(psd_pull(table.handle, ticket, &(psd_matrix){.data = output + 1}, NULL));
            SAME_FLOATS(to_host(client, output, floats * sizeof(float)), wanted, floats);
            OK(psd_release(table.handle, ticket));
        }
        OK(psd_table_drop(client, "t"));
    }
}

TEST(batches_of_all_misses_all_hits_and_one_miss)
{
    enum { KEYS = 500, WIDTH = 4 };
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(WIDTH));
    OK(psd_table_limit_cache(table.handle, KEYS, KEYS));
    const uint64_t *keys = key_range(1, KEYS + 1);
    const float *ones = filled(KEYS * WIDTH, -1);
    PUSH_KEYS(table, keys, KEYS, ones);
    EQUAL(stats_of(table).device_hits, 0);
    PUSH_KEYS(table, keys, KEYS, ones);
    EQUAL(stats_of(table).device_hits, KEYS);
    PUSH_KEYS(table, keys + 1, KEYS, ones);
    EQUAL(stats_of(table).device_hits, 2 * KEYS - 1);
    const float *rows = get_rows(table, keys, KEYS + 1).weights;
    for (size_t i = 0; i < (KEYS + 1) * WIDTH; i++)
        NEAR(rows[i], i < WIDTH ? 2 : i < KEYS * WIDTH ? 3 : 1, 0);
}

TEST(a_batch_without_keys_pulls_zeros_and_counts_as_a_push)
{
    enum { BAGS = 5, WIDTH = 6 };
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", spec_of(PSD_ADAM, WIDTH));
    psd_slot slots[] = {
        {.keys = NULL},
        {.offsets = to_device(client, NEW(int64_t, BAGS + 1), (BAGS + 1) * 8), .bags = BAGS}};
    for (size_t i = 0; i < 4; i++) {
        psd_slot *slot = &slots[i % 2];
        slot->pooling = i < 2 ? PSD_POOL_SUM : PSD_POOL_MEAN;
        psd_ticket ticket = prefetch(table, batch_of(slot, 1));
        SAME_FLOATS(pull_ticket(table, ticket, slot->bags), filled(BAGS * WIDTH, 0),
                    slot->bags * WIDTH);
        OK(try_push_ticket(table, ticket, filled(BAGS * WIDTH, 1), slot->bags));
    }
    EQUAL(row_count(table), 0);
    EQUAL(psd_table_pushes(table.handle), 4);
}

TEST(padding_is_left_out_of_sums_means_and_the_table)
{
    psd_client *client = OPEN_CLIENT();
    psd_table_spec spec = counter_spec(1);
    spec.has_padding_key = true;
    spec.padding_key = 5;
    test_table table = open_table(client, "t", spec);
    OK(psd_set(table.handle, (uint64_t[]){101, 102}, 2, (float[]){2, 6}, NULL));
    const uint64_t keys[] = {1, 5, 2, 5, 5, 2};
    const int64_t offsets[] = {0, 3, 3, 5, 6};
    psd_slot slot = {.keys = to_device(client, keys, sizeof keys),
                     .count = COUNT_OF(keys),
                     .offsets = to_device(client, offsets, sizeof offsets),
                     .bags = 4,
                     .key_add = 100,
                     .pooling = PSD_POOL_MEAN};
    psd_ticket ticket = prefetch(table, batch_of(&slot, 1));
    SAME_FLOATS(pull_ticket(table, ticket, 4), ((float[]){4, 0, 0, 6}), 4);
    OK(try_push_ticket(table, ticket, (float[]){2, 100, 100, 3}, 4));
    test_rows rows = get_rows(table, (uint64_t[]){101, 102, 5, 105}, 4);
    SAME_FLOATS(rows.weights, ((float[]){1, 2, 0, 0}), 4);
    EQUAL(row_count(table), 2);
}

TEST(one_key_a_million_times)
{
    enum { WIDTH = 3 };
    size_t count = scaled(1000) < 1000 ? scaled(1000000) : 1000000;
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(WIDTH));
    OK(psd_table_limit_cache(table.handle, 1, 1));
    uint64_t *keys = NEW(uint64_t, count);
    PUSH_KEYS(table, keys, count, filled(count * WIDTH, -1));
    SAME_FLOATS(pull_keys(table, keys, count), filled(count * WIDTH, (float)count), count * WIDTH);

    doing("all in one bag");
    OK(psd_set(table.handle, keys, 1, filled(WIDTH, 2), NULL));
    psd_slot slot = {
        .keys = to_device(table.client, keys, count * 8), .count = count, .bag_size = count};
    psd_ticket ticket = prefetch(table, batch_of(&slot, 1));
    SAME_FLOATS(pull_ticket(table, ticket, 1), filled(WIDTH, 2 * (float)count), WIDTH);
    OK(try_push_ticket(table, ticket, filled(WIDTH, -1), 1));
    SAME_FLOATS(get_rows(table, keys, 1).weights, filled(WIDTH, 2 + (float)count), WIDTH);
}

/* A GPU sorts a small slot in one block, which has a form for each of these sizes. */
TEST(slots_of_a_few_thousand_keys_lose_no_gradient)
{
    enum { DISTINCT = 500 };
    const size_t counts[] = {5000, 9000, 15000};
    for (const size_t *count = counts; count < counts + COUNT_OF(counts); count++) {
        psd_client *client = OPEN_CLIENT();
        test_table table = open_table(client, "t", counter_spec(1));
        uint64_t *keys = NEW(uint64_t, *count);
        float *gradients = NEW(float, *count);
        float sums[DISTINCT] = {0};
        for (size_t i = 0; i < *count; i++) {
            keys[i] = i * i % DISTINCT;
            gradients[i] = (float)(i % 7);
            sums[keys[i]] -= gradients[i];
        }
        PUSH_KEYS(table, keys, *count, gradients);
        SAME_FLOATS(pull_keys(table, key_range(0, DISTINCT), DISTINCT), sums, DISTINCT);
        abandon_client(client);
    }
}

/* Sums are cut into pieces somewhere; these lengths lie on both sides of every likely cut. */
TEST(runs_of_every_length_lose_no_gradient)
{
    enum { SHORT_RUNS = 70, RUNS = SHORT_RUNS + 3 * 7, BAGS = 997 };
    size_t count = 0;
    uint64_t *keys = NEW(uint64_t, 64 * KIB);
    for (size_t key = 0; key < RUNS; key++) {
        size_t beyond = key - SHORT_RUNS;
        size_t length = key < SHORT_RUNS ? key + 1 : (128U << beyond / 3) + beyond % 3 - 1;
        for (size_t i = 0; i < length; i++)
            keys[count++] = key;
    }
    size_t bag_size = (count + BAGS - 1) / BAGS;
    while (count < bag_size * BAGS)
        keys[count++] = RUNS;
    uint64_t random = first_seed();
    for (size_t i = count - 1; i > 0; i--) {
        size_t other = support_between(&random, 0, i);
        uint64_t key = keys[i];
        keys[i] = keys[other];
        keys[other] = key;
    }
    psd_client *client = OPEN_CLIENT();
    psd_slot slot = {
        .keys = to_device(client, keys, count * 8), .count = count, .bag_size = bag_size};
    static const uint32_t widths[] = {1, 8, 17, 32, 128, 300};
    for (const uint32_t *width = widths; width < widths + COUNT_OF(widths); width++) {
        doing("width %u", *width);
        test_table table = open_table(client, "t", counter_spec(*width));
        float *gradients = NEW(float, BAGS **width);
        float *wanted = NEW(float, (RUNS + 1) * *width);
        for (size_t i = 0; i < BAGS * *width; i++)
            gradients[i] = (float)support_between(&random, 1, 200);
        for (size_t i = 0; i < count; i++)
            for (size_t column = 0; column < *width; column++)
                wanted[keys[i] * *width + column] -= gradients[i / bag_size * *width + column];
        OK(try_push_ticket(table, prefetch(table, batch_of(&slot, 1)), gradients, BAGS));
        SAME_FLOATS(get_rows(table, key_range(0, RUNS + 1), RUNS + 1).weights, wanted,
                    (RUNS + 1) * *width);
        OK(psd_table_drop(client, "t"));
    }
}

/* Threads cut a batch by its keys, so cuts fall inside long bags and among empty ones. */
TEST(a_large_ragged_batch_is_exact_however_it_is_cut)
{
    enum { KEYS = 50000, ROWS = 9000, MOST_BAGS = 4 * KEYS, WIDTH = 8, PADDING = 3 };
    uint64_t random = first_seed();
    uint64_t *keys = NEW(uint64_t, KEYS);
    int64_t *offsets = NEW(int64_t, MOST_BAGS + 1);
    float *gradients = NEW(float, MOST_BAGS *WIDTH);
    float *rows = NEW(float, ROWS *WIDTH);
    size_t bags = 0;
    for (size_t i = 0; i < KEYS; bags++) {
        size_t size = bags % 3000 < 1200 ? 0 : support_between(&random, 0, 5);
        float *gradient = gradients + bags * WIDTH;
        for (size_t column = 0; column < WIDTH; column++)
            gradient[column] = (float)support_between(&random, 1, 3);
        for (size += bags == 2000 ? 10000 : 0; size && i < KEYS; size--, i++) {
            keys[i] = support_between(&random, 0, support_one_in(&random, 4) ? 30 : ROWS - 1);
            for (size_t column = 0; keys[i] != PADDING && column < WIDTH; column++)
                rows[keys[i] * WIDTH + column] -= gradient[column];
        }
        offsets[bags + 1] = (int64_t)i;
    }
    float *pooled = NEW(float, bags *WIDTH);
    for (size_t at = 0; at < bags * WIDTH; at++)
        for (int64_t i = offsets[at / WIDTH]; i < offsets[at / WIDTH + 1]; i++)
            pooled[at] += rows[keys[i] * WIDTH + at % WIDTH];

    psd_table_spec spec = counter_spec(WIDTH);
    spec.has_padding_key = true;
    spec.padding_key = PADDING;
    for (uint32_t threads = 1; threads <= 7; threads += 3) {
        doing("%u threads", threads);
        psd_client *client = OPEN_CLIENT(.threads = threads);
        test_table table = open_table(client, "t", spec);
        psd_slot slot = {.keys = to_device(client, keys, KEYS * sizeof *keys),
                         .count = KEYS,
                         .offsets = to_device(client, offsets, (bags + 1) * sizeof *offsets),
                         .bags = bags};
        OK(try_push_ticket(table, prefetch(table, batch_of(&slot, 1)), gradients, bags));
        SAME_FLOATS(get_rows(table, key_range(0, ROWS), ROWS).weights, rows, ROWS * WIDTH);
        SAME_FLOATS(pull_ticket(table, prefetch(table, batch_of(&slot, 1)), bags), pooled,
                    bags * WIDTH);
        abandon_client(client);
    }
}

/* The CPU writes such an output past its caches, where the rows are whole cache lines. */
TEST(a_very_large_output_is_written_in_full_at_any_alignment)
{
    enum { KEYS = 7, WIDTH = 1024, BAGS = 8200, STRIDE = WIDTH + 16, FLOATS = BAGS * STRIDE };
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(WIDTH));
    const float *rows = random_floats(KEYS * WIDTH, 1);
    OK(psd_set(table.handle, key_range(0, KEYS), KEYS, rows, NULL));
    uint64_t *keys = NEW(uint64_t, BAGS);
    for (size_t bag = 0; bag < BAGS; bag++)
        keys[bag] = bag % KEYS;
    const psd_slot slot = {.keys = to_device(client, keys, BAGS * sizeof *keys), .count = BAGS};
    float *memory = device_memory(client, 2 * FLOATS * sizeof(float));
    const psd_matrix outputs[] = {{memory, STRIDE}, {memory + FLOATS + 1, STRIDE}};
    OK(psd_pull(table.handle, prefetch(table, batch_of((psd_slot[]){slot, slot}, 2)), outputs,
                NULL));
    const float *pulled = to_host(client, memory, 2 * FLOATS * sizeof(float));
    for (size_t s = 0; s < 2; s++)
        for (size_t bag = 0; bag < BAGS; bag++)
            SAME_FLOATS(pulled + (outputs[s].data - memory) + bag * STRIDE,
                        rows + bag % KEYS * WIDTH, WIDTH);
}

TEST(a_batch_may_have_the_most_slots)
{
    enum { SLOTS = PSD_MAX_SLOTS };
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(1));
    const float *values = random_floats(SLOTS, 1);
    float *matrix = to_device(client, values, SLOTS * sizeof(float));
    const uint64_t *key = to_device(client, &(uint64_t){10}, 8);
    psd_slot *slots = NEW(psd_slot, SLOTS);
    psd_matrix *matrices = NEW(psd_matrix, SLOTS);
    for (size_t s = 0; s < SLOTS; s++) {
        slots[s] = (psd_slot){.keys = key, .count = 1, .key_add = s};
        matrices[s].data = matrix + s;
    }
    psd_gradient gradient = {.ticket = prefetch(table, batch_of(slots, SLOTS)), .slots = matrices};
    OK(psd_push(table.handle, &gradient, 1, NULL, NULL));
    OK(psd_pull(table.handle, prefetch(table, batch_of(slots, SLOTS)), matrices, NULL));
    const float *pulled = to_host(client, matrix, SLOTS * sizeof(float));
    for (size_t s = 0; s < SLOTS; s++)
        NEAR(pulled[s], -values[s], 0);
}

TEST(keys_at_the_edges_of_the_range_work_in_every_tier)
{
    const uint64_t half = UINT64_C(1) << 63;
    const uint64_t keys[] = {0,          half - 1,       half,           UINT64_MAX - 3,
                             UINT32_MAX, UINT64_MAX - 2, UINT64_MAX - 1, UINT64_MAX};
    enum { KEYS = COUNT_OF(keys) };
    const float values[KEYS] = {1, 2, 3, 4, 5, 6, 7, 8};
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(1));
    OK(psd_table_limit_cache(table.handle, KEYS, 2 * KEYS));
    for (size_t round = 1; round <= 12; round++) {
        doing("round %zu", round);
        PUSH_KEYS(table, keys, KEYS, values);
        for (size_t i = 0; i < round * round / 4; i++)
            PUSH_KEYS(table, key_range(100 + i * KEYS, KEYS), KEYS, filled(KEYS, 0));
        const float *rows = pull_keys(table, keys, KEYS);
        for (size_t i = 0; i < KEYS; i++)
            NEAR(rows[i], -values[i] * (float)round, 0);
    }
    OK(close_client(client));

    doing("reading the checkpoint");
    table = existing_table(OPEN_CLIENT(.mode = PSD_MODE_READ_ONLY), "t");
    const float *rows = evaluate_keys(table, keys, KEYS);
    test_dump dump = dump_of(table);
    for (size_t i = 0; i < KEYS; i++) {
        NEAR(rows[i], -12 * values[i], 0);
        NEAR(*dumped_row(dump, keys[i]), -12 * values[i], 0);
    }
}

/* A GPU sorts a slot by itself if it is small enough and shares no key with another. */
TEST(a_rows_bits_do_not_depend_on_the_other_keys_of_its_batch)
{
    enum { SLOTS = 7, WIDTH = 4, IDS = 3000, ROWS = SLOTS * IDS, MOST = 17408, SHARED = 1 };
    static const size_t counts[SLOTS] = {MOST, 0, 700, 2, 5000, 9000, 1};
    psd_client *client = OPEN_CLIENT();
    uint64_t random = 5;
    uint64_t *ids = NEW(uint64_t, MOST);
    for (size_t i = 0; i < MOST; i++)
        ids[i] = 2 + support_random(&random) % (1 + support_random(&random) % (IDS - 2)) /
                         (1 + i % 2 * 500);
    const float *gradients = random_floats(MOST * WIDTH, 1);
    psd_slot slots[SLOTS];
    psd_matrix matrices[SLOTS];
    double *wanted = NEW(double, ROWS *WIDTH);
    for (size_t s = 0; s < SLOTS; s++) {
        slots[s] = (psd_slot){.keys = to_device(client, ids, MOST * sizeof *ids),
                              .count = counts[s],
                              .key_add = s * IDS};
        matrices[s] =
            (psd_matrix){.data = to_device(client, gradients, MOST * WIDTH * sizeof(float))};
        for (size_t i = 0; i < counts[s] * WIDTH; i++)
            wanted[(s * IDS + ids[i / WIDTH]) * WIDTH + i % WIDTH] -= gradients[i];
    }
    const float *first = NULL;
    for (size_t round = 0; round < 12; round++) {
        doing("round %zu", round);
        /* From round 6, the empty slot and the last one hold the same key. */
        psd_slot shared = {.keys = to_device(client, key_range(SHARED, 1), 8), .count = 1};
        if (round == 6)
            slots[1] = slots[SLOTS - 1] = shared;
        test_table table = open_table(client, "t", counter_spec(WIDTH));
        psd_gradient gradient = {prefetch(table, batch_of(slots, SLOTS)), matrices, NULL};
        OK(psd_push(table.handle, &gradient, 1, NULL, NULL));
        const float *rows = get_rows(table, key_range(0, ROWS), ROWS).weights;
        NEAR(rows[SHARED * WIDTH], round < 6 ? 0 : -2 * gradients[0], 0);
        for (size_t i = 0; !first && i < ROWS * WIDTH; i++)
            NEAR(rows[i], wanted[i], 1e-3);
        first = first ? first : rows;
        SAME_FLOATS(rows + 2 * WIDTH, first + 2 * WIDTH, (ROWS - IDS - 2) * WIDTH);
        OK(psd_table_drop(client, "t"));
    }
}
