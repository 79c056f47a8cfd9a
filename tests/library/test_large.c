/* Sizes that take tens of gigabytes or many seconds. */
#include "tests/library/harness.h"

enum { WIDTH = 16, FRESH_KEYS = 50000, BATCH = 65536, BAG = 4, LOOKAHEAD = 2 };

/* Each batch holds the next keys of a sweep over all, and a skewed draw of earlier ones. */
static const uint64_t *generate_keys(size_t steps)
{
    uint64_t *keys = NEW(uint64_t, steps * BATCH);
    uint64_t random = first_seed();
    for (size_t step = 0; step < steps; step++) {
        for (size_t i = 0; i < BATCH; i++) {
            double u = support_fraction(&random);
            double earlier = u * u * u * u * (double)((step + 1) * FRESH_KEYS);
            keys[step * BATCH + i] =
                support_mix(i < FRESH_KEYS ? step * FRESH_KEYS + i : (uint64_t)earlier);
        }
    }
    return keys;
}

static psd_stats train(test_table table, const uint64_t *host_keys, size_t steps)
{
    psd_client *client = table.client;
    const size_t floats = BATCH / BAG * WIDTH;
    const uint64_t *keys = to_device(client, host_keys, steps * BATCH * sizeof *keys);
    float *gradients = to_device(client, random_floats(floats + steps, 1), (floats + steps) * 4);
    psd_matrix output = {.data = device_memory(client, floats * sizeof(float))};
    psd_ticket *tickets = NEW(psd_ticket, steps);
    for (size_t step = 0, fetched = 0; step < steps; step++) {
        for (; fetched < steps && fetched <= step + LOOKAHEAD; fetched++) {
            psd_slot slot = {.keys = keys + fetched * BATCH, .count = BATCH, .bag_size = BAG};
            tickets[fetched] = prefetch(table, batch_of(&slot, 1));
        }
        psd_matrix gradient = {.data = gradients + step};
        OK(psd_pull(table.handle, tickets[step], &output, NULL));
        OK(psd_push(table.handle, &(psd_gradient){tickets[step], &gradient, NULL}, 1, NULL, NULL));
        OK(psd_step(client, step + 1, NULL, 0));
        psd_stats stats = stats_of(table);
        EXPECT(stats.client_device_bytes <= stats.device_budget_bytes);
        EXPECT(stats.client_host_bytes <= stats.host_budget_bytes);
    }
    return stats_of(table);
}

LARGE_TEST(twenty_million_keys_train_alike_in_one_percent_of_the_memory)
{
    const size_t rows = 20000000;
    const size_t steps = rows / FRESH_KEYS;
    const uint64_t *keys = generate_keys(steps);
    const char *servers = server_list(start_daemons(2, NULL), 2);
    psd_table_spec spec = spec_of(PSD_ROWWISE_ADAGRAD, WIDTH);

    doing("with everything resident");
    psd_client *client = OPEN_CLIENT(.servers = servers, .device_cache_bytes = 4 * GIB);
    test_table table = open_table(client, "t", spec);
    EQUAL(train(table, keys, steps).device_evictions, 0);
    uint64_t digest = digest_of(table);
    abandon_client(client);

    doing("with 1%% of the rows on the device and 5%% on the host");
    client = OPEN_CLIENT(.servers = servers, .device_cache_bytes = 64 * MIB,
                         .host_cache_bytes = 160 * MIB);
    table = open_table(client, "t", spec);
    OK(psd_table_limit_cache(table.handle, rows / 100, rows / 20));
    psd_stats stats = train(table, keys, steps);
    print_message("             %" PRIu64 " rows on the device in %" PRIu64 " MiB, %" PRIu64
                  " on the host in %" PRIu64 " MiB\n",
                  stats.device_rows, stats.client_device_bytes / MIB, stats.host_rows,
                  stats.client_host_bytes / MIB);
    EXPECT(stats.device_rows <= rows / 100 && stats.host_rows <= rows / 20);
    EXPECT(stats.host_hits && stats.server_to_host_rows && stats.host_to_server_rows);
    EQUAL(row_count(table), rows);
    EQUAL(digest_of(table), digest);
}

enum { WIDE = PSD_MAX_WIDTH, PART_ROWS = 8192, PARTS = 66, PART_BAG = 512 };
enum { PART_BAGS = PART_ROWS / PART_BAG };

/* Checks that every row has had `pushes` pushes, and then gives it one more. A row's gradient
 * depends on its part, its bag and the column, and all sums are exact. */
static void sweep(test_table table, size_t pushes)
{
    float *gradients = NEW(float, PART_BAGS *WIDE);
    float *wanted = NEW(float, PART_BAGS *WIDE);
    psd_slot slot = {.keys = to_device(table.client, key_range(0, PART_ROWS), PART_ROWS * 8),
                     .count = PART_ROWS,
                     .bag_size = PART_BAG};
    for (size_t part = 0; part < PARTS; part++) {
        doing("part %zu, after %zu pushes", part, pushes);
        for (size_t i = 0; i < PART_BAGS * WIDE; i++) {
            gradients[i] = (float)(part * 61 + i % 59);
            wanted[i] = -gradients[i] * (float)(pushes * PART_BAG);
        }
        slot.key_add = part * PART_ROWS;
        psd_ticket ticket = prefetch(table, batch_of(&slot, 1));
        SAME_FLOATS(pull_ticket(table, ticket, PART_BAGS), wanted, PART_BAGS * WIDE);
        OK(try_push_ticket(table, ticket, gradients, PART_BAGS));
    }
}

LARGE_TEST(a_table_past_two_billion_floats_reads_updates_saves_and_loads)
{
    _Static_assert((uint64_t)(PARTS - 1) * PART_ROWS * WIDE > INT32_MAX, "the table is too small");
    psd_client *client = OPEN_CLIENT(.device_cache_bytes = 12 * GIB);
    test_table table = open_table(client, "t", counter_spec(WIDE));
    sweep(table, 0);
    sweep(table, 1);
    EQUAL(stats_of(table).device_rows, PARTS * PART_ROWS);
    OK(close_client(client));

    table = existing_table(OPEN_CLIENT(.host_cache_bytes = 12 * GIB), "t");
    OK(psd_table_limit_cache(table.handle, PART_ROWS, 0));
    sweep(table, 2);
    sweep(table, 3);
    EXPECT(stats_of(table).host_rows >= (PARTS - 1) * PART_ROWS);
}

LARGE_TEST(outputs_and_gradients_may_span_two_billion_floats)
{
    enum { BAGS = 3, NARROW = 4 };
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", spec_of(PSD_SGD, NARROW));
    OK(psd_table_set_rate(table.handle, 1));
    psd_matrix matrix = {device_memory(client, (2 * GIB + NARROW) * sizeof(float)), GIB};
    const uint64_t *keys = key_range(0, BAGS);
    const float *first = pull_keys(table, keys, BAGS);
    psd_ticket ticket = prefetch_keys(table, keys, BAGS);
    OK(psd_pull(table.handle, ticket, &matrix, NULL));
    for (size_t bag = 0; bag < BAGS; bag++)
        SAME_FLOATS(to_host(client, matrix.data + bag * GIB, NARROW * sizeof(float)),
                    first + bag * NARROW, NARROW);
    OK(psd_push(table.handle, &(psd_gradient){ticket, &matrix, NULL}, 1, NULL, NULL));
    SAME_FLOATS(pull_keys(table, keys, BAGS), filled(BAGS * NARROW, 0), BAGS * NARROW);
}
