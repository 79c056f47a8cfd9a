/* Holds decimal.c to the C library. PSD_TEST_EVERY_FLOAT=1 tries every float, for some minutes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/decimal.h"
#include "support/random.h"

enum { INFINITY_BITS = 0x7f800000 };

static void check_read(const char *text)
{
    float value;
    assert_ptr_equal(decimal_get_float(text, '.', &value), text + strlen(text));
    if (bits_of_float(value) != bits_of_float(strtof(text, NULL)))
        fail_msg("%s was read as %a", text, value);
}

static void check_round_trip(uint32_t bits)
{
    char text[DECIMAL_SLACK_BYTES];
    *decimal_put_float(text, float_of_bits(bits)) = 0;
    float value;
    decimal_get_float(text, '.', &value);
    if (strlen(text) > DECIMAL_FLOAT_BYTES || bits_of_float(value) != bits ||
        bits_of_float(strtof(text, NULL)) != bits ||
        bits_of_float((float)strtod(text, NULL)) != bits)
        fail_msg("%a was written as %s", float_of_bits(bits), text);
}

static void floats_read_back_exactly(void **state)
{
    (void)state;
    uint32_t stride = getenv("PSD_TEST_EVERY_FLOAT") ? 1 : 10007;
    for (uint32_t bits = 0; bits < INFINITY_BITS; bits += stride)
        check_round_trip(bits | bits << 31);
    for (uint32_t power = 1U << 23; power < INFINITY_BITS; power += 1U << 23)
        for (uint32_t bits = power - 2; bits <= power + 2; bits++)
            check_round_trip(bits);
    for (int exponent = -44; exponent <= 38; exponent++)
        for (int step = -2; step <= 2; step++)
            check_round_trip(bits_of_float((float)pow(10, exponent)) + (uint32_t)step);
    check_round_trip(bits_of_float(FLT_MAX));
    check_round_trip(bits_of_float(-0.0F));
}

static void floats_are_short(void **state)
{
    (void)state;
    static const char *const texts[] = {"0",      "-0",        "1",      "0.1",
                                        "-2.5",   "100000000", "1000.5", "1e+09",
                                        "0.0001", "1e-05",     "1e-45",  "3.4028235e+38"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        char text[DECIMAL_SLACK_BYTES];
        *decimal_put_float(text, strtof(texts[i], NULL)) = 0;
        assert_string_equal(text, texts[i]);
    }
}

static void numbers_beside_a_tie_round_as_strtof_does(void **state)
{
    (void)state;
    uint64_t random = 7;
    for (int i = 0; i < 50000; i++) {
        uint32_t bits = (uint32_t)support_between(&random, 0, INFINITY_BITS - 2);
        double tie = ((double)float_of_bits(bits) + float_of_bits(bits + 1)) / 2;
        char text[128];
        snprintf(text, sizeof text, i % 2 ? "%.*e" : "%.*f", (int)support_between(&random, 0, 24),
                 tie);
        check_read(text);
    }
    static const char *const odd[] = {"+.5",  "5.",  "1E3", "1e-99999999999999999999",
                                      "1e39", "0e99"};
    for (size_t i = 0; i < sizeof odd / sizeof *odd; i++)
        check_read(odd[i]);
}

static void what_is_no_number_is_refused(void **state)
{
    (void)state;
    static const char *const texts[] = {"", "-", ".", "e5", "1e", "1e+", "nan", "inf", "--1"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        assert_null(decimal_get_float(texts[i], '.', &(float){0}));
    assert_null(decimal_get_key("18446744073709551616", &(uint64_t){0}));
    assert_null(decimal_get_key("-9223372036854775809", &(uint64_t){0}));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(floats_read_back_exactly),
        cmocka_unit_test(floats_are_short),
        cmocka_unit_test(numbers_beside_a_tie_round_as_strtof_does),
        cmocka_unit_test(what_is_no_number_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
