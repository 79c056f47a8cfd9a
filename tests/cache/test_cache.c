/* test_cache.c: the caches over a store that fails at random, which no real server can be made to.
 *
 * Rows count their pushes: SGD at rate 1 on gradients of -1. So every value is a small integer,
 * and a lost or repeated update shows exactly. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "cache/state.h"
#include "core/error.h"
#include "core/row.h"
#include "core/spec.h"
#include "cuda/backend.h"
#include "support/random.h"
#include "tests/rounds.h"

#define KEYS 20000
#define MOST_USES 1500
#define MOST_WIDTH 70
#define AHEAD 4
#define TABLES 3

typedef struct table {
    psd_cache_table *cached;
    psd_table_spec spec;
    float *stored; /* records, by key */
    bool present[KEYS];
    uint32_t pushes[KEYS];
    uint64_t failures, fail_one_in; /* the first is a generator's state */
} table;

typedef struct batch {
    psd_ticket ticket;
    size_t count;
    uint64_t keys[MOST_USES];
    void *device_keys;
} batch;

typedef struct rig {
    psd_pool *pool;
    psd_cache *cache;
    table tables[TABLES];
    batch batches[TABLES][AHEAD + 1];
    float values[MOST_USES * MOST_WIDTH];
    void *outputs, *gradients;
    uint64_t random, retries;
} rig;

static int transfer(void *context, const psd_row_list *writes, const psd_row_list *fetches,
                    bool *found)
{
    table *t = context;
    const size_t words = t->spec.width + 2;
    bool fails = t->fail_one_in && support_one_in(&t->failures, t->fail_one_in);
    /* A failure may come after some of the writes. */
    for (size_t i = 0; i < (fails ? writes->count / 2 : writes->count); i++) {
        float *record = t->stored + writes->keys[i] * words;
        memcpy(record, writes->rows + writes->places[i] * writes->stride, words * sizeof(float));
        psd_row_tail_of((psd_layout){t->spec.width, 0}, record)->flags &= ~PSD_ROW_DIRTY;
        t->present[writes->keys[i]] = true;
    }
    if (fails)
        return psd_fail(PSD_ENETWORK, "the test's store failed");
    for (size_t i = 0; i < fetches->count; i++) {
        found[i] = t->present[fetches->keys[i]];
        if (found[i])
            memcpy(fetches->rows + fetches->places[i] * fetches->stride,
                   t->stored + fetches->keys[i] * words, words * sizeof(float));
    }
    return 0;
}

static void expect_ok(int rc)
{
    if (rc < 0)
        fail_msg("%s", psd_last_error());
}

#define RETRY(r, call)                                                                             \
    do {                                                                                           \
        int retry_rc;                                                                              \
        while ((retry_rc = (call)) == PSD_ENETWORK)                                                \
            (r)->retries++;                                                                        \
        expect_ok(retry_rc);                                                                       \
    } while (0)

static rig *rig_open(bool cuda, uint64_t seed, uint64_t device_bytes, uint64_t host_bytes)
{
    psd_cache_options options = {
        .device_bytes = device_bytes, .host_bytes = host_bytes, .relay_share = seed % 3 * 4};
    if (cuda && psd_cuda_backend_open(0, 30000, &options.backend) < 0) {
        print_message("skipped on CUDA: %s\n", psd_last_error());
        skip();
    }
    rig *r = calloc(1, sizeof *r);
    r->random = seed;
    expect_ok(psd_pool_open(1 + seed % 3, &r->pool));
    options.pool = r->pool;
    if (!cuda)
        expect_ok(psd_cpu_backend_open(r->pool, &options.backend));
    expect_ok(psd_cache_open(&options, &r->cache));
    expect_ok(psd_cache_device_alloc(r->cache, sizeof r->values, &r->outputs));
    expect_ok(psd_cache_device_alloc(r->cache, sizeof r->values, &r->gradients));
    for (size_t i = 0; i < PSD_COUNT_OF(r->values); i++)
        r->values[i] = -1;
    expect_ok(psd_cache_device_copy(r->cache, r->gradients, r->values, sizeof r->values, NULL));
    static const uint32_t widths[TABLES] = {3, MOST_WIDTH, 16};
    for (size_t n = 0; n < TABLES; n++) {
        table *t = &r->tables[n];
        t->spec = (psd_table_spec){.width = widths[n], .optimizer = {PSD_SGD, .rate = 1}};
        t->stored = calloc(KEYS, (widths[n] + 2) * sizeof(float));
        t->failures = seed + n;
        expect_ok(psd_spec_check(&t->spec));
        expect_ok(psd_cache_table_open(r->cache, &t->spec, (psd_store){transfer, .context = t},
                                       &t->cached));
        for (batch *b = r->batches[n]; b <= r->batches[n] + AHEAD; b++)
            expect_ok(psd_cache_device_alloc(r->cache, sizeof b->keys, &b->device_keys));
    }
    return r;
}

static void rig_close(rig *r)
{
    for (size_t n = 0; n < TABLES; n++) {
        psd_cache_table_close(r->tables[n].cached);
        for (batch *b = r->batches[n]; b <= r->batches[n] + AHEAD; b++)
            psd_cache_device_free(r->cache, b->device_keys);
        free(r->tables[n].stored);
    }
    psd_cache_device_free(r->cache, r->outputs);
    psd_cache_device_free(r->cache, r->gradients);
    psd_cache_close(r->cache);
    psd_pool_close(r->pool);
    free(r);
}

static void prefetch(rig *r, table *t, batch *b)
{
    expect_ok(
        psd_cache_device_copy(r->cache, b->device_keys, b->keys, b->count * sizeof *b->keys, NULL));
    psd_slot slot = {.keys = b->device_keys, .count = b->count};
    psd_batch described = {.slots = &slot, .slot_count = 1};
    expect_ok(psd_cache_prefetch(t->cached, &described, NULL, &b->ticket));
}

/* The nth run of `count` keys. */
static void prefetch_run(rig *r, table *t, batch *b, size_t nth, size_t count)
{
    b->count = count;
    for (size_t i = 0; i < count; i++)
        b->keys[i] = nth * count + i;
    prefetch(r, t, b);
}

static void prefetch_skewed(rig *r, table *t, batch *b)
{
    b->count = support_between(&r->random, 0, MOST_USES);
    for (size_t i = 0; i < b->count; i++) {
        double u = support_fraction(&r->random);
        b->keys[i] = (uint64_t)(u * u * u * u * KEYS);
    }
    prefetch(r, t, b);
}

static void train(rig *r, table *t, const batch *b)
{
    const uint32_t width = t->spec.width;
    RETRY(r, psd_cache_pull(t->cached, b->ticket, &(psd_matrix){r->outputs, 0}, NULL));
    expect_ok(psd_cache_device_copy(r->cache, r->values, r->outputs,
                                    b->count * width * sizeof(float), NULL));
    for (size_t i = 0; i < b->count * width; i++) {
        uint64_t key = b->keys[i / width];
        if (r->values[i] != (float)t->pushes[key])
            fail_msg("key %u reads %g, not %u", (unsigned)key, r->values[i], t->pushes[key]);
    }
    psd_gradient gradient = {b->ticket, &(psd_matrix){r->gradients, 0}, NULL};
    psd_update update = {.optimizer = &t->spec.optimizer, .push_number = 1};
    RETRY(r, psd_cache_push(t->cached, &gradient, 1, &update, NULL));
    for (size_t i = 0; i < b->count; i++)
        t->pushes[b->keys[i]]++;
}

static void expect_stored(rig *r, table *t)
{
    RETRY(r, psd_cache_flush(t->cached));
    for (size_t key = 0; key < KEYS; key++) {
        assert_int_equal(t->present[key], t->pushes[key] > 0);
        assert_true(t->stored[key * (t->spec.width + 2) + t->spec.width - 1] == t->pushes[key]);
    }
}

static psd_stats stats_of(table *t)
{
    psd_stats stats;
    expect_ok(psd_cache_stats(t->cached, &stats));
    return stats;
}

static void train_all(rig *r, size_t steps, size_t ahead)
{
    for (size_t step = 0; step < steps + ahead; step++)
        for (size_t n = 0; n < TABLES; n++) {
            if (step < steps)
                prefetch_skewed(r, &r->tables[n], &r->batches[n][step % (ahead + 1)]);
            if (step >= ahead)
                train(r, &r->tables[n], &r->batches[n][(step - ahead) % (ahead + 1)]);
        }
}

static void a_failing_store_loses_no_update(void **state)
{
    uint64_t retries = 0;
    for (uint64_t seed = 0; seed < scaled(12); seed++) {
        const uint64_t device_bytes = 600000 << seed % 4;
        const uint64_t host_bytes = 150000 << seed % 3;
        rig *r = rig_open(*state, seed, device_bytes, host_bytes);
        for (size_t n = 0; n < TABLES; n++)
            r->tables[n].fail_one_in = 40;
        train_all(r, 25, seed % (AHEAD + 1));
        retries += r->retries;
        for (table *t = r->tables; t < r->tables + TABLES; t++) {
            expect_stored(r, t);
            assert_in_range(stats_of(t).client_device_bytes, 1, device_bytes);
            assert_in_range(stats_of(t).client_host_bytes, 1, host_bytes);
        }
        rig_close(r);
    }
    assert_true(retries > 0);
}

static void a_late_table_gets_a_share_of_a_spent_budget(void **state)
{
    const uint64_t budget = 4000000;
    rig *r = rig_open(*state, 1, budget, budget);
    table *early = &r->tables[1];
    table *late = &r->tables[2];
    batch *b = r->batches[0];
    for (table *t = early; t <= late; t++) {
        for (size_t nth = 0; nth < KEYS / 500; nth++) {
            prefetch_run(r, t, b, nth, 500);
            train(r, t, b);
        }
        assert_in_range(stats_of(t).device_bytes, t == early ? budget * 9 / 10 : budget / 4,
                        budget);
    }
    expect_stored(r, early);
    rig_close(r);
}

static void a_growing_cache_has_few_unused_places(void **state)
{
    const size_t count = 250;
    rig *r = rig_open(*state, 1, 0, 0);
    table *t = &r->tables[1];
    batch *b = r->batches[0];
    const size_t row_bytes = psd_tier_stride((psd_layout){t->spec.width, 0}) + 20;
    expect_ok(psd_cache_limit(t->cached, KEYS / 2, 0));
    for (size_t nth = 0; nth < KEYS / count; nth++) {
        prefetch_run(r, t, b, nth, count);
        train(r, t, b);
        const psd_stats stats = stats_of(t);
        assert_int_equal(stats.device_rows + stats.host_rows, (nth + 1) * count);
        assert_true(stats.device_bytes <= stats.device_rows * row_bytes * 17 / 16);
        assert_true(stats.host_bytes <= stats.host_rows * row_bytes * 17 / 16);
        prefetch_run(r, t, b, nth / 2, count); /* from before the last growths */
        train(r, t, b);
    }
    for (size_t nth = 0; nth < KEYS / count; nth++) {
        prefetch_run(r, t, b, nth, count);
        train(r, t, b);
    }
    assert_int_equal(stats_of(t).new_rows, KEYS);
    for (int which = *state ? PSD_DEVICE : PSD_HOST; which < PSD_LEVELS; which++) {
        const psd_level *level = &t->cached->levels[which];
        assert_in_range(level->indexed, level->tier.capacity * 63 / 64, level->tier.capacity);
    }
    expect_stored(r, t);
    rig_close(r);
}

static struct {
    const psd_backend_ops *real;
    const psd_region *region;
    size_t bytes; /* that it may have */
} stingy;

static int map_stingily(psd_backend *backend, void *address, size_t bytes)
{
    const size_t offset = (uintptr_t)address - (uintptr_t)stingy.region->base;
    return offset <= stingy.bytes && offset + bytes > stingy.bytes
               ? psd_fail(PSD_ENOMEM, "the test has no memory")
               : stingy.real->map(backend, address, bytes);
}

static void a_host_cache_that_is_refused_memory_carries_on(void **state)
{
    for (size_t round = 0; round < 4; round++) {
        rig *r = rig_open(*state, round, 0, 0);
        table *t = &r->tables[1];
        const psd_level *host = &t->cached->levels[PSD_HOST];
        psd_backend_ops ops = *(stingy.real = r->cache->host->ops);
        ops.map = map_stingily;
        r->cache->host->ops = &ops;
        stingy.region = round % 2 ? &host->directory : &host->region;
        stingy.bytes = round < 2 ? 20000 : 50000;
        expect_ok(psd_cache_limit(t->cached, MOST_USES, 0));
        for (size_t step = 0; step < 12; step++) {
            prefetch_skewed(r, t, r->batches[0]);
            train(r, t, r->batches[0]);
        }
        assert_true(stats_of(t).host_evictions > 0);
        assert_in_range(stingy.region->bytes, 1, stingy.bytes);
        expect_stored(r, t);
        rig_close(r);
    }
}

static void often_used_rows_outlast_a_scan(void **state)
{
    rig *r = rig_open(*state, 1, 0, 0);
    table *t = &r->tables[0];
    batch *b = r->batches[0];
    b->count = 500;
    expect_ok(psd_cache_limit(t->cached, 4 * b->count, 0));
    const size_t firsts[] = {0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0};
    uint64_t hits = 0;
    for (size_t step = 0; step < PSD_COUNT_OF(firsts); step++) {
        hits = stats_of(t).device_hits;
        prefetch_run(r, t, b, firsts[step], b->count);
        train(r, t, b);
        expect_ok(psd_cache_flush(t->cached)); /* so that no earlier ticket pins rows */
    }
    assert_int_equal(stats_of(t).device_hits - hits, b->count);
    assert_int_equal(stats_of(t).device_rows, 4 * b->count);
    assert_int_equal(stats_of(t).host_rows, 7 * b->count);
    rig_close(r);
}

static void a_ticket_keeps_its_rows_through_the_first_eviction(void **state)
{
    const size_t count = 100;
    for (size_t steps = 20; steps < 24; steps++) {
        rig *r = rig_open(*state, 1, 0, 0);
        table *t = &r->tables[0];
        batch *held = r->batches[0];
        batch *b = held + 1;
        expect_ok(psd_cache_limit(t->cached, 3 * count, 0));
        for (size_t step = 0; step < steps; step++) {
            prefetch_run(r, t, b, step < 2 ? 0 : 1 + step % 2, count);
            train(r, t, b);
        }
        prefetch_run(r, t, held, 0, count); /* the least used rows */
        expect_ok(psd_cache_pull(t->cached, held->ticket, &(psd_matrix){r->outputs, 0}, NULL));
        prefetch_run(r, t, b, 3, count);
        train(r, t, b);
        train(r, t, held);
        expect_stored(r, t);
        rig_close(r);
    }
}

static void limits_may_move_under_open_tickets(void **state)
{
    rig *r = rig_open(*state, 2, 0, 0);
    for (size_t round = 0; round < scaled(30); round++) {
        table *t = &r->tables[round % 2];
        batch *b = r->batches[0];
        for (size_t i = 0; i <= AHEAD; i++)
            prefetch_skewed(r, t, b + i);
        train(r, t, b);
        expect_ok(psd_cache_limit(t->cached, support_between(&r->random, MOST_USES, 5000),
                                  support_between(&r->random, 50, 5000)));
        if (round % 7 == 6) {
            expect_ok(psd_cache_flush(t->cached));
            expect_ok(psd_cache_forget(t->cached));
        }
        for (size_t i = AHEAD; i > 0; i--)
            train(r, t, b + i);
    }
    expect_stored(r, &r->tables[0]);
    expect_stored(r, &r->tables[1]);
    rig_close(r);
}

#define ON_BOTH(test)                                                                              \
    {#test " (cpu)", test, NULL, NULL, NULL},                                                      \
    {                                                                                              \
#test " (cuda)", test, NULL, NULL, "cuda"                                                  \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(a_failing_store_loses_no_update),
        ON_BOTH(a_late_table_gets_a_share_of_a_spent_budget),
        ON_BOTH(a_growing_cache_has_few_unused_places),
        ON_BOTH(a_host_cache_that_is_refused_memory_carries_on),
        ON_BOTH(often_used_rows_outlast_a_scan),
        ON_BOTH(a_ticket_keeps_its_rows_through_the_first_eviction),
        ON_BOTH(limits_may_move_under_open_tickets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
