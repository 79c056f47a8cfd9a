/* A table's memory, at the sizes where its blocks and its indexes change form. */
#include "server/heap.h"
#include "support/random.h"
#include "tests/server/harness.h"

static void records_keep_their_places_as_blocks_double(void **state)
{
    (void)state;
    static const uint32_t sizes[] = {12, 524, 49160};
    for (size_t i = 0; i < PSD_COUNT_OF(sizes); i++) {
        const uint32_t row_bytes = sizes[i];
        const uint32_t count = (20U << 20) / row_bytes;
        const size_t last = row_bytes / sizeof(uint32_t) - 1;
        psd_heap heap;
        psd_shelf shelf = {0};
        psd_heap_init(&heap, row_bytes);
        for (uint32_t n = 0; n < count; n++) {
            if (!psd_shelf_spare(&shelf)) {
                assert_ok(psd_shelf_grow(&heap, &shelf));
                assert_int_equal((uint64_t)shelf.capacity * row_bytes,
                                 psd_heap_bytes_for(row_bytes, n + 1));
            }
            uint32_t *record =
                (uint32_t *)psd_shelf_record(&heap, &shelf, psd_shelf_take(&heap, &shelf));
            record[0] = record[last] = n;
        }
        uint32_t intact = 0;
        for (uint32_t n = 0; n < count; n++) {
            const uint32_t *record = (uint32_t *)psd_shelf_record(&heap, &shelf, n);
            intact += record[0] == n && record[last] == n;
        }
        assert_int_equal(intact, count);
        assert_in_range(shelf.capacity, count, count + count / 64);
        psd_buffer_free(&shelf.blocks);
        psd_heap_fini(&heap);
    }
}

static void assert_filled(const uint8_t *memory, size_t bytes, uint8_t value)
{
    assert_int_equal(memory[0], value);
    assert_memory_equal(memory, memory + 1, bytes - 1);
}

static void an_index_comes_zeroed_and_outlives_its_neighbours(void **state)
{
    (void)state;
    enum { INDEXES = 64, STEP_BYTES = 2560 }; /* so that most share a page with another */
    uint8_t *indexes[INDEXES] = {0};
    size_t sizes[INDEXES] = {0};
    uint64_t random = 1;
    psd_heap heap;
    psd_heap_init(&heap, 12);
    for (size_t turn = 0; turn < 2000; turn++) {
        size_t i = support_between(&random, 0, INDEXES - 1);
        size_t bytes = (turn / 300 + support_between(&random, 1, 2)) * STEP_BYTES;
        uint8_t *grown = psd_heap_take_index(&heap, bytes);
        assert_filled(grown, bytes, 0);
        if (indexes[i]) {
            assert_filled(indexes[i], sizes[i], (uint8_t)(i + 1));
            psd_heap_give_index(&heap, indexes[i], sizes[i]);
        }
        indexes[i] = memset(grown, (int)i + 1, bytes);
        sizes[i] = bytes;
    }
    for (size_t i = 0; i < INDEXES; i++)
        psd_heap_give_index(&heap, indexes[i], sizes[i]);
    psd_heap_fini(&heap);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(records_keep_their_places_as_blocks_double),
        cmocka_unit_test(an_index_comes_zeroed_and_outlives_its_neighbours),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
