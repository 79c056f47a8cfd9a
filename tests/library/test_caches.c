/* The tiers: pins, evictions, budgets, and the statistics that describe them. */
#include <pthread.h>
#include <unistd.h>

#include "tests/library/harness.h"

/* One table is cached in two rows and the other whole; they must never differ. */
TEST(a_key_cycled_through_every_tier_stays_exact)
{
    enum { WIDTH = 5, KEYS = 9 };
    psd_client *client = OPEN_CLIENT();
    test_table tiny = open_table(client, "tiny", spec_of(PSD_ADAM, WIDTH));
    test_table whole = open_table(client, "whole", spec_of(PSD_ADAM, WIDTH));
    OK(psd_table_limit_cache(tiny.handle, 1, 1));
    size_t cycles = scaled(1000);
    const uint64_t *keys = key_range(1, KEYS);
    const uint64_t *device_keys = to_device(client, keys, KEYS * sizeof *keys);
    float *gradients = to_device(client, random_floats(100 + WIDTH, 1), (100 + WIDTH) * 4);
    for (size_t push = 0; push < 3 * cycles; push++) {
        /* Two other keys drive the first to the host, and then to the server. */
        psd_slot slot = {.keys = device_keys + (push % 3 ? 1 + push % (KEYS - 1) : 0), .count = 1};
        psd_matrix matrix = {.data = gradients + push % 100};
        for (int i = 0; i < 2; i++) {
            test_table table = i ? whole : tiny;
            psd_gradient gradient = {prefetch(table, batch_of(&slot, 1)), &matrix, NULL};
            OK(psd_push(table.handle, &gradient, 1, NULL, NULL));
        }
    }
    EXPECT(stats_of(tiny).server_to_host_rows >= cycles - 1);
    test_rows got = get_rows(tiny, keys, KEYS);
    test_rows wanted = get_rows(whole, keys, KEYS);
    SAME_FLOATS(got.weights, wanted.weights, KEYS * WIDTH);
    SAME_FLOATS(got.state, wanted.state, KEYS * WIDTH * 2);
    EQUAL(digest_of(tiny), digest_of(whole));
}

TEST(a_batch_larger_than_the_cache_is_refused_and_changes_nothing)
{
    enum { FITS = 100, NEEDED = 137, WIDTH = 4 };
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(WIDTH));
    OK(psd_table_limit_cache(table.handle, FITS, 0));
    const uint64_t *keys = key_range(1, NEEDED);
    const float *ones = filled(NEEDED * WIDTH, 1);
    PUSH_KEYS(table, keys, FITS, ones);
    uint64_t digest = digest_of(table);

    psd_ticket ticket = prefetch_keys(table, keys, NEEDED);
    psd_matrix output = {.data = to_device(client, ones, NEEDED * WIDTH * sizeof(float))};
    REFUSED(PSD_ETOOSMALL, "137", psd_pull(table.handle, ticket, &output, NULL));
    SAME_FLOATS(to_host(client, output.data, NEEDED * WIDTH * sizeof(float)), ones, NEEDED * WIDTH);
    REFUSED(PSD_ETOOSMALL, "137", try_push_ticket(table, ticket, ones, NEEDED));
    EQUAL(digest_of(table), digest);
    EQUAL(psd_table_pushes(table.handle), 1);
    SAME_FLOATS(pull_keys(table, keys, FITS), filled(FITS * WIDTH, -1), FITS * WIDTH);

    doing("the same ticket, in a larger cache");
    OK(psd_table_limit_cache(table.handle, NEEDED, 0));
    OK(try_push_ticket(table, ticket, ones, NEEDED));
    EQUAL(row_count(table), NEEDED);
}

TEST(a_batch_larger_than_the_budget_is_refused)
{
    enum { KEYS = 20000, WIDTH = 1024 };
    psd_client *client = OPEN_CLIENT(.device_cache_bytes = 32 * MIB);
    test_table table = open_table(client, "t", counter_spec(WIDTH));
    psd_slot slot = {
        .keys = to_device(client, key_range(0, KEYS), KEYS * 8), .count = KEYS, .bag_size = KEYS};
    psd_ticket ticket = prefetch(table, batch_of(&slot, 1));
    REFUSED(PSD_ETOOSMALL, "20000", try_push_ticket(table, ticket, filled(WIDTH, 1), 1));
    OK(psd_release(table.handle, ticket));
    PUSH_KEYS(table, key_range(0, 10), 10, filled(10 * WIDTH, 1));
    EQUAL(row_count(table), 10);
}

TEST(pulled_tickets_keep_their_rows_and_unpulled_ones_give_way)
{
    enum { KEYS = 50 };
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(1));
    OK(psd_table_limit_cache(table.handle, KEYS, 0));
    psd_ticket tickets[4];
    for (size_t i = 0; i < 4; i++)
        tickets[i] = prefetch_keys(table, key_range(i % 3 * KEYS, KEYS), KEYS);
    const float *ones = filled(KEYS, 1);
    for (size_t i = 4; i-- > 0;) {
        doing("ticket %zu, out of order", i);
        SAME_FLOATS(pull_ticket(table, tickets[i], KEYS), filled(KEYS, i ? 0 : -1), KEYS);
        OK(try_push_ticket(table, tickets[i], ones, KEYS));
    }
    EQUAL(row_count(table), 3 * KEYS);
}

TEST(tickets_that_get_no_push_leave_no_pins)
{
    enum { KEYS = 16, STARTS = 200 };
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(2));
    OK(psd_table_limit_cache(table.handle, 4 * KEYS, 8 * KEYS));
    const uint64_t *keys = to_device(client, key_range(0, STARTS + KEYS), (STARTS + KEYS) * 8);
    psd_matrix output = {.data = device_memory(client, KEYS * 2 * sizeof(float))};
    for (size_t i = 0; i < scaled(10000); i++) {
        psd_slot slot = {.keys = keys + i / 4 % STARTS, .count = KEYS};
        psd_ticket pulled = prefetch(table, batch_of(&slot, 1));
        if (i % 8 == 0) {
            slot.keys = keys + i * 37 % STARTS;
            OK(psd_release(table.handle, prefetch(table, batch_of(&slot, 1))));
        }
        OK(psd_pull(table.handle, pulled, &output, NULL));
        OK(psd_release(table.handle, pulled));
    }
    EQUAL(stats_of(table).pinned_tickets, 0);
    EQUAL(row_count(table), 0);
    doing("a batch that needs every place");
    PUSH_KEYS(table, key_range(1000, 4 * KEYS), 4 * KEYS, filled(4 * KEYS * 2, 1));
}

TEST(reading_never_changes_the_table)
{
    enum { KEYS = 64, WIDTH = 3 };
    test_table table = open_table(OPEN_CLIENT(), "t", spec_of(PSD_ADAGRAD, WIDTH));
    OK(psd_table_limit_cache(table.handle, KEYS, KEYS));
    const uint64_t *known = key_range(0, KEYS);
    PUSH_KEYS(table, known, KEYS, random_floats(KEYS * WIDTH, 1));
    uint64_t digest = digest_of(table);
    const float *zeros = filled(KEYS * WIDTH, 0);
    for (size_t round = 1; round < 6; round++) {
        const uint64_t *unseen = key_range(round * KEYS, KEYS);
        SAME_FLOATS(evaluate_keys(table, unseen, KEYS), zeros, KEYS * WIDTH);
        EXPECT(pull_keys(table, unseen, KEYS)[0] != 0);
        SAME_FLOATS(evaluate_keys(table, unseen, KEYS), zeros, KEYS * WIDTH);
        test_rows rows = get_rows(table, unseen, KEYS);
        SAME_FLOATS(rows.weights, zeros, KEYS * WIDTH);
        EXPECT(!memchr(rows.found, true, KEYS));
    }
    SAME_FLOATS(evaluate_keys(table, known, KEYS), get_rows(table, known, KEYS).weights,
                KEYS * WIDTH);
    EQUAL(digest_of(table), digest);
    EQUAL(row_count(table), KEYS);
}

TEST(a_reused_place_starts_with_fresh_weights_and_state)
{
    enum { KEYS = 32, WIDTH = 7 };
    psd_client *client = OPEN_CLIENT();
    for (psd_optimizer_kind kind = PSD_SGD; kind <= PSD_CTR; kind++) {
        doing("optimizer %d", kind);
        test_table used = open_table(client, "used", spec_of(kind, WIDTH));
        test_table fresh = open_table(client, "fresh", spec_of(kind, WIDTH));
        OK(psd_table_limit_cache(used.handle, KEYS, KEYS));
        for (size_t round = 1; round <= 4; round++)
            PUSH_KEYS(used, key_range(round * 1000, KEYS), KEYS, filled(KEYS * WIDTH, 20));
        OK(psd_table_set_pushes(used.handle, 0));
        const uint64_t *keys = key_range(1, KEYS);
        SAME_FLOATS(pull_keys(used, keys, KEYS), pull_keys(fresh, keys, KEYS), KEYS * WIDTH);
        PUSH_KEYS(used, keys, KEYS, filled(KEYS * WIDTH, 1));
        PUSH_KEYS(fresh, keys, KEYS, filled(KEYS * WIDTH, 1));
        test_rows got = get_rows(used, keys, KEYS);
        test_rows wanted = get_rows(fresh, keys, KEYS);
        SAME_FLOATS(got.weights, wanted.weights, KEYS * WIDTH);
        SAME_FLOATS(got.state, wanted.state, KEYS * used.state_width);
        OK(psd_table_drop(client, "used"));
        OK(psd_table_drop(client, "fresh"));
    }
}

TEST(a_set_reaches_every_tier_and_open_tickets)
{
    enum { KEYS = 40, ALL = 5 * KEYS };
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(1));
    OK(psd_table_limit_cache(table.handle, KEYS, KEYS));
    const uint64_t *keys = key_range(0, ALL);
    for (size_t first = 0; first < ALL - KEYS; first += KEYS)
        PUSH_KEYS(table, keys + first, KEYS, filled(KEYS, 1));
    psd_ticket early = prefetch_keys(table, keys + KEYS / 2, KEYS);
    pull_ticket(table, early, KEYS);
    const float *values = random_floats(ALL, 1);
    OK(psd_set(table.handle, keys, ALL, values, NULL));
    SAME_FLOATS(pull_ticket(table, early, KEYS), values + KEYS / 2, KEYS);
    OK(psd_release(table.handle, early));
    for (size_t first = 0; first < ALL; first += KEYS)
        SAME_FLOATS(evaluate_keys(table, keys + first, KEYS), values + first, KEYS);
    EQUAL(row_count(table), ALL);
}

TEST(eviction_keeps_frequent_rows_through_a_scan)
{
    enum { HOT = 200, COLD = 200, CACHE = 1000 };
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(1));
    OK(psd_table_limit_cache(table.handle, CACHE, 0));
    const uint64_t *hot = key_range(0, HOT);
    for (size_t round = 0; round < 30; round++)
        PUSH_KEYS(table, hot, HOT, filled(HOT, 1));
    for (size_t round = 1; round <= 2 * CACHE / COLD; round++)
        PUSH_KEYS(table, key_range(round * 1000, COLD), COLD, filled(COLD, 1));
    uint64_t hits = stats_of(table).device_hits;
    PUSH_KEYS(table, hot, HOT, filled(HOT, 1));
    EXPECT(stats_of(table).device_hits - hits > HOT / 2);
}

TEST(tables_share_the_budgets_and_stay_within_them)
{
    enum { KEYS = 512, WIDTH = 1000, TABLES = 2 };
    const uint64_t device_budget = 32 * MIB;
    const uint64_t host_budget = 40 * MIB;
    const uint64_t allowance = 24 * MIB; /* for code, stacks and socket buffers */
    psd_client *client =
        OPEN_CLIENT(.servers = start_daemons(1, NULL)->address, .device_cache_bytes = device_budget,
                    .host_cache_bytes = host_budget);
    test_table tables[TABLES] = {open_table(client, "a", counter_spec(WIDTH)),
                                 open_table(client, "b", counter_spec(WIDTH))};
    const float *ones = filled(KEYS * WIDTH, 1);
    PUSH_KEYS(tables[0], key_range(0, KEYS), KEYS, ones);
    support_stream stream = support_stream_default(psd_device(client));
    uint64_t host_before = support_resident_bytes(getpid());
    uint64_t device_before = support_gpu_bytes(stream);

    /* The second table starts late, when the first has taken all that it can. */
    const size_t steps = 3 * (device_budget + host_budget) / (KEYS * WIDTH * sizeof(float));
    for (size_t step = 1; step <= steps; step++) {
        doing("step %zu", step);
        test_table table = tables[step > steps / 2 ? step % TABLES : 0];
        PUSH_KEYS(table, key_range(step * KEYS, KEYS), KEYS, ones);
        OK(psd_step(client, step, NULL, 0));
        if (step == steps)
            OK(psd_checkpoint(client, NULL));
        psd_stats stats = stats_of(table);
        EQUAL(stats.device_budget_bytes, device_budget);
        EQUAL(stats.host_budget_bytes, host_budget);
        EXPECT(stats.client_device_bytes <= device_budget);
        EXPECT(stats.client_host_bytes <= host_budget);
        EXPECT(support_gpu_bytes(stream) <= device_before + device_budget + allowance);
        EXPECT(SANITIZED || support_resident_bytes(getpid()) <=
                                host_before + host_budget + !on_gpu() * device_budget + allowance);
    }
    psd_stats a = stats_of(tables[0]);
    psd_stats b = stats_of(tables[1]);
    EXPECT(a.device_bytes + b.device_bytes <= a.client_device_bytes);
    EXPECT(a.device_bytes + b.device_bytes > device_budget / 2);
    EXPECT(a.host_bytes + b.host_bytes > host_budget / 2);
    EQUAL(row_count(tables[0]) + row_count(tables[1]), (steps + 1) * KEYS);
}

TEST(statistics_count_what_happened)
{
    enum { KEYS = 100, WIDTH = 8 };
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(WIDTH));
    OK(psd_table_limit_cache(table.handle, KEYS, KEYS));
    const float *ones = filled(2 * KEYS * WIDTH, 1);
    uint64_t *twice = key_range(0, 2 * KEYS);
    memcpy(twice + KEYS, twice, KEYS * sizeof *twice);
    PUSH_KEYS(table, twice, 2 * KEYS, ones);             /* new */
    PUSH_KEYS(table, twice, KEYS, ones);                 /* on the device */
    PUSH_KEYS(table, key_range(1000, KEYS), KEYS, ones); /* new */
    PUSH_KEYS(table, twice, KEYS, ones);                 /* on the host */
    PUSH_KEYS(table, key_range(2000, KEYS), KEYS, ones); /* new */
    PUSH_KEYS(table, key_range(1000, KEYS), KEYS, ones); /* on the server */

    psd_stats stats = stats_of(table);
    EQUAL(stats.batches, 6);
    EQUAL(stats.keys, 7 * KEYS);
    EQUAL(stats.distinct_keys, 6 * KEYS);
    EQUAL(stats.device_hits, KEYS);
    EQUAL(stats.host_hits, KEYS);
    EQUAL(stats.new_rows, 3 * KEYS);
    EQUAL(stats.server_to_host_rows, KEYS);
    EQUAL(stats.host_to_server_rows, 2 * KEYS);
    EQUAL(stats.device_to_host_rows, 4 * KEYS);
    EXPECT(stats.host_to_device_rows >= 2 * KEYS && stats.host_to_device_rows <= 5 * KEYS);
    EQUAL(stats.device_evictions, 4 * KEYS);
    EQUAL(stats.host_evictions, 2 * KEYS);
    EQUAL(stats.device_rows, KEYS);
    EQUAL(stats.host_rows, KEYS);
    NEAR(stats.device_hit_rate, 1 / 6.0, 1e-12);
    NEAR(stats.host_hit_rate, 1 / 5.0, 1e-12);
    const uint64_t row_bytes = WIDTH * sizeof(float);
#define EXPECT_SWAP(swap)                                                                          \
    EXPECT(stats.swap##_bytes >= stats.swap##_rows * row_bytes && stats.swap##_ns > 0)
    EXPECT_SWAP(host_to_device);
    EXPECT_SWAP(device_to_host);
    EXPECT_SWAP(server_to_host);
    EXPECT_SWAP(host_to_server);
    EXPECT(stats.device_bytes >= KEYS * row_bytes && stats.host_bytes >= KEYS * row_bytes);
    EXPECT(stats.plan_ns > 0 && stats.wait_ns > 0);
    EXPECT(stats.device_start_ns > 0 || !on_gpu());

    psd_ticket ticket = prefetch_keys(table, twice, KEYS);
    pull_ticket(table, ticket, KEYS);
    EQUAL(stats_of(table).pinned_tickets, 1);
    OK(psd_release(table.handle, ticket));
    EQUAL(stats_of(table).pinned_tickets, 0);
}

TEST(rows_that_the_cpu_relays_for_a_gpu_arrive_whole)
{
    enum { KEYS = 5000, WIDTH = 250, SETS = 3, STEPS = 5 * SETS };
    psd_client *client =
        OPEN_CLIENT(.device_cache_bytes = 256 * MIB, .host_cache_bytes = 256 * MIB);
    test_table table = open_table(client, "t", counter_spec(WIDTH));
    OK(psd_table_limit_cache(table.handle, KEYS, 3 * KEYS / 2));
    const uint64_t *keys = key_range(0, SETS * KEYS);
    const size_t floats = KEYS * WIDTH;
    float *gradients = NEW(float, floats + SETS);
    for (size_t i = 0; i < floats + SETS; i++)
        gradients[i] = -(float)(i % 9973);
    for (size_t step = 0; step < STEPS; step++) {
        doing("step %zu", step);
        const size_t mark = memory_mark();
        const size_t set = step % SETS;
        const size_t pushes = step / SETS;
        psd_ticket ticket = prefetch_keys(table, keys + set * KEYS, KEYS);
        /* The look-ahead has time to spare as long as no pull waits for it. */
        for (double end = support_seconds() + 60; !stats_of(table).pinned_tickets; usleep(1000))
            EXPECT(support_seconds() < end);
        const float *rows = pull_ticket(table, ticket, KEYS);
        for (size_t i = 0; i < floats; i++)
            if (rows[i] != -gradients[set + i] * (float)pushes)
                FAIL("float %zu is %g", i, rows[i]);
        OK(try_push_ticket(table, ticket, gradients + set, KEYS));
        release_memory_since(mark);
    }
    EQUAL(stats_of(table).relayed_rows > STEPS * KEYS / 2, on_gpu());
    EXPECT(stats_of(table).host_hits > 0 && stats_of(table).server_to_host_rows > 0);
}

enum { WORKERS = 4, WORKER_KEYS = 30 };

typedef struct worker {
    psd_table *table;
    psd_slot slot;
    psd_matrix gradient;
    size_t pushes;
    int code;
} worker;

static void *push_repeatedly(void *context)
{
    worker *self = context;
    psd_batch batch = batch_of(&self->slot, 1);
    for (size_t i = 0; i < self->pushes && !self->code; i++) {
        psd_gradient gradient = {.slots = &self->gradient};
        self->code = psd_prefetch(self->table, &batch, NULL, &gradient.ticket);
        if (!self->code)
            self->code = psd_push(self->table, &gradient, 1, NULL, NULL);
    }
    return NULL;
}

TEST(threads_that_share_a_table_lose_no_update)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(1));
    OK(psd_table_limit_cache(table.handle, WORKER_KEYS, WORKER_KEYS));
    worker workers[WORKERS];
    pthread_t threads[WORKERS];
    for (size_t i = 0; i < WORKERS; i++) {
        uint64_t *keys = key_range(i * 100, WORKER_KEYS);
        keys[0] = 0;
        workers[i] = (worker){.table = table.handle, .pushes = scaled(100)};
        workers[i].slot.keys = to_device(client, keys, WORKER_KEYS * 8);
        workers[i].slot.count = WORKER_KEYS;
        workers[i].gradient.data = to_device(client, filled(WORKER_KEYS, -1), WORKER_KEYS * 4);
    }
    for (size_t i = 0; i < WORKERS; i++)
        EQUAL(pthread_create(&threads[i], NULL, push_repeatedly, &workers[i]), 0);
    for (size_t i = 0; i < WORKERS; i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < WORKERS; i++) {
        OK(workers[i].code);
        SAME_FLOATS(
            get_rows(table, key_range(i * 100 + 1, WORKER_KEYS - 1), WORKER_KEYS - 1).weights,
            filled(WORKER_KEYS, (float)scaled(100)), WORKER_KEYS - 1);
    }
    NEAR(get_rows(table, &(uint64_t){0}, 1).weights[0], WORKERS * scaled(100), 0);
}
