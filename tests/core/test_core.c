/* test_core.c: the hash, the index, initial values and parallel loops. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/index.h"
#include "core/initial.h"
#include "core/pool.h"
#include "core/tags.h"
#include "support/random.h"

#define KEYS 1000
#define DRAWS 200000

static void the_key_hash_is_xxh3(void **state)
{
    (void)state;
    uint64_t random = 1;
    for (uint64_t i = 0; i < DRAWS; i++) {
        uint64_t key = i < KEYS ? i - KEYS / 2 : support_random(&random);
        assert_int_equal(psd_key_hash(key), XXH3_64bits(&key, sizeof key));
    }
}

static void the_index_matches_an_array_and_empties_without_a_trace(void **state)
{
    (void)state;
    static psd_bucket buckets[KEYS / PSD_BUCKET_KEYS];
    static bool held[KEYS];
    psd_index index = {buckets, PSD_COUNT_OF(buckets)};
    uint64_t random = 2;
    for (size_t turn = 0; turn < DRAWS; turn++) {
        uint64_t key = support_random(&random) % KEYS;
        uint32_t expected = held[key] ? (uint32_t)key + 7 : PSD_NO_PLACE;
        assert_int_equal(psd_index_find(index, key, psd_key_hash(key)), expected);
        if (support_one_in(&random, 10)) {
            assert_int_equal(psd_index_erase(index, key, psd_key_hash(key)), expected);
            held[key] = false;
        } else if (!held[key]) {
            psd_index_insert(index, key, psd_key_hash(key), (uint32_t)key + 7);
            held[key] = true;
        }
    }
    for (uint64_t key = 0; key < KEYS; key++)
        psd_index_erase(index, key, psd_key_hash(key));
    for (size_t i = 0; i < PSD_COUNT_OF(buckets); i++)
        assert_int_equal(buckets[i].state, 0);
}

/* A key is its own place here, and has one of four tags, so that searches meet strangers. */
static uint64_t clashing_hash(uint32_t key)
{
    return psd_key_hash(key) & ~((uint64_t)0xfc << 32);
}

static unsigned times_found(psd_tags tags, uint32_t key)
{
    unsigned times = 0;
    for (psd_search search = psd_search_start(tags, clashing_hash(key));
         psd_search_next(tags, &search);)
        times += psd_search_place(&search) == key;
    return times;
}

static void tags_match_an_array_and_empty_without_a_trace(void **state)
{
    (void)state;
    static psd_tag_bucket buckets[KEYS / PSD_TAG_SLOTS + 1];
    static bool held[KEYS];
    psd_tags tags = {buckets, PSD_COUNT_OF(buckets)};
    uint64_t random = 3;
    for (size_t turn = 0; turn < DRAWS; turn++) {
        uint32_t key = (uint32_t)(support_random(&random) % KEYS);
        assert_int_equal(times_found(tags, key), held[key]);
        if (support_one_in(&random, 10)) {
            psd_search_erase_place(tags, psd_search_start(tags, clashing_hash(key)), key);
            held[key] = false;
        } else if (!held[key]) {
            psd_tags_insert(tags, clashing_hash(key), key);
            held[key] = true;
        }
    }
    for (uint32_t key = 0; key < KEYS; key++)
        psd_search_erase_place(tags, psd_search_start(tags, clashing_hash(key)), key);
    for (size_t i = 0; i < PSD_COUNT_OF(buckets); i++)
        assert_memory_equal(&buckets[i], &(psd_tag_bucket){0}, offsetof(psd_tag_bucket, places));
}

static void normal_weights_have_the_moments_of_a_normal(void **state)
{
    (void)state;
    double moments[5] = {0};
    for (uint32_t i = 0; i < DRAWS; i++) {
        psd_initializer init = {PSD_INIT_NORMAL, 3, 2};
        double z = (psd_initial_weight(init, psd_row_sequence(5, i / 8), i % 8) - 3) / 2;
        for (int power = 1; power <= 4; power++)
            moments[power] += pow(z, power) / DRAWS;
    }
    assert_true(fabs(moments[1]) <= 0.01);
    assert_true(fabs(moments[2] - 1) <= 0.02);
    assert_true(fabs(moments[3]) <= 0.04);
    assert_true(fabs(moments[4] - 3) <= 0.1);
}

static void count_visits(void *context, size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++)
        ((unsigned *)context)[i]++;
}

static void a_loop_visits_each_index_once(void **state)
{
    (void)state;
    static unsigned visits[KEYS];
    psd_pool *pool;
    assert_int_equal(psd_pool_open(3, &pool), 0);
    for (size_t count = 0; count < KEYS; count++)
        psd_pool_run(pool, count, 1 + count % 50, count_visits, visits);
    psd_pool_close(pool);
    for (size_t i = 0; i < KEYS; i++)
        assert_int_equal(visits[i], KEYS - 1 - i);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_key_hash_is_xxh3),
        cmocka_unit_test(the_index_matches_an_array_and_empties_without_a_trace),
        cmocka_unit_test(tags_match_an_array_and_empty_without_a_trace),
        cmocka_unit_test(normal_weights_have_the_moments_of_a_normal),
        cmocka_unit_test(a_loop_visits_each_index_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
