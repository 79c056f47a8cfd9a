#include "tests/library/counting.h"

test_table counting_table(psd_client *client)
{
    test_table table = open_table(client, "t", counter_spec(1));
    OK(psd_table_limit_cache(table.handle, PART, 2 * PART));
    return table;
}

int try_count_step(test_table table, uint64_t step)
{
    int code = 0;
    for (size_t first = 0; first < KEYS && !code; first += PART)
        code = try_push_keys(table, key_range(first, PART), PART, filled(PART, -1));
    return code ? code : psd_step(table.client, step, &step, sizeof step);
}

void count_step(test_table table, uint64_t step)
{
    OK(try_count_step(table, step));
}

void expect_step(test_table table, uint64_t wanted)
{
    uint64_t step = 0;
    const void *state = NULL;
    size_t bytes = 0;
    OK(psd_last_step(table.client, &step, &state, &bytes));
    EQUAL(step, wanted);
    EXPECT(bytes == sizeof step && !memcmp(state, &step, bytes));
    for (size_t end = KEYS; end; end -= PART)
        SAME_FLOATS(pull_keys(table, key_range(end - PART, PART), PART),
                    filled(PART, (float)wanted), PART);
    EQUAL(row_count(table), KEYS);
}
