/* decimal.c: both directions compute in doubles, whose 29 spare bits absorb the error of scaling
 * by a power of ten. Writing stays clear of the ends of a float's rounding interval by more than
 * that error, and reading leaves to strtof what falls that close to one. */
#include "cli/decimal.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/portable.h"

/* clang-format off */
#define TEN(sign, tens) 1e##sign##tens##0, 1e##sign##tens##1, 1e##sign##tens##2, 1e##sign##tens##3, \
    1e##sign##tens##4, 1e##sign##tens##5, 1e##sign##tens##6, 1e##sign##tens##7,                    \
    1e##sign##tens##8, 1e##sign##tens##9
#define SIXTY(sign) TEN(sign, 0), TEN(sign, 1), TEN(sign, 2), TEN(sign, 3), TEN(sign, 4), TEN(sign, 5)
/* clang-format on */

enum { POWERS = 60, DIGITS = 9, MAX_EXACT_DIGITS = 19, MAX_NUMBER_BYTES = 400 };

static double power_of_ten(int exponent)
{
    static const double powers[2][POWERS] = {{SIXTY(+)}, {SIXTY(-)}};
    return powers[exponent < 0][abs(exponent)];
}

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* The eight digits of a value below 10^8, the first in the lowest byte. */
static uint64_t eight_digits(uint32_t value)
{
    uint64_t fours = value / 10000 | (uint64_t)(value % 10000) << 32;
    uint64_t high = fours * 10486 >> 20 & 0x7f0000007f;
    uint64_t twos = high | (fours - high * 100) << 16;
    high = twos * 103 >> 10 & 0xf000f000f000f;
    return high | (twos - high * 10) << 8;
}

/* Nine digits, as many of them trailing zeros as can be, that times 10^(*exponent - 8) round to
 * the positive float. */
static uint32_t shortest_digits(uint32_t bits, int *exponent)
{
    double value = float_of_bits(bits);
    double below = float_of_bits(bits - 1);
    double above = value == FLT_MAX ? 0x1p128 : float_of_bits(bits + 1);
    uint64_t wide;
    memcpy(&wide, &value, sizeof wide);
    int power = ((int)(wide >> 52) - 1023) * 1233 >> 12; /* 1233 / 4096 is log10(2) */
    power += value >= power_of_ten(power + 1);

    double scale = power_of_ten(DIGITS - 1 - power);
    uint32_t low = (uint32_t)((value + below) * scale * (0.5 + 0x1p-50));
    uint32_t high = (uint32_t)((value + above) * scale * (0.5 - 0x1p-50));
    uint32_t unit = 1;
    for (; high / 10 > low / 10; low /= 10, high /= 10)
        unit *= 10;
    uint32_t nearest = (uint32_t)(value * scale / unit + 0.5);
    uint32_t digits = PSD_MIN(PSD_MAX(nearest, low + 1), high) * unit;
    bool carried = digits >= 1000000000;
    *exponent = power + carried;
    return carried ? digits / 10 : digits;
}

char *decimal_put_float(char *to, float value)
{
    if (!isfinite(value))
        return to + snprintf(to, DECIMAL_SLACK_BYTES, "%g", value);
    uint32_t bits = bits_of_float(value);
    *to = '-';
    to += bits >> 31;
    if (value == 0) {
        *to = '0';
        return to + 1;
    }
    int exponent;
    uint32_t digits = shortest_digits(bits & INT32_MAX, &exponent);
    char first = (char)('0' + digits / 100000000);
    uint64_t rest = eight_digits(digits % 100000000);
    int count = rest ? 8 - __builtin_clzll(rest) / 8 : 0; /* of the rest, less trailing zeros */
    rest += 0x3030303030303030;

    if (exponent < 0 && exponent >= -4) {
        memcpy(to, "0.00000", 8);
        to += 1 - exponent;
        *to++ = first;
        memcpy(to, &rest, sizeof rest);
        return to + count;
    }
    bool plain = exponent >= 0 && exponent < DIGITS;
    int whole = plain ? exponent : 0;
    *to++ = first;
    memcpy(to, &rest, sizeof rest);
    to += whole;
    if (count > whole) {
        *to = '.';
        rest >>= 8 * whole;
        memcpy(to + 1, &rest, sizeof rest);
        to += 1 + count - whole;
    }
    if (plain)
        return to;
    *to++ = 'e';
    *to++ = exponent < 0 ? '-' : '+';
    *to++ = (char)('0' + abs(exponent) / 10);
    *to++ = (char)('0' + abs(exponent) % 10);
    return to;
}

char *decimal_put_key(char *to, uint64_t key)
{
    char digits[2 * DECIMAL_KEY_BYTES] = {0};
    size_t start = DECIMAL_KEY_BYTES;
    do {
        digits[--start] = (char)('0' + key % 10);
        key /= 10;
    } while (key);
    memcpy(to, digits + start, DECIMAL_KEY_BYTES);
    return to + DECIMAL_KEY_BYTES - start;
}

static const char *get_slowly(const char *text, const char *end, float *value)
{
    char copy[MAX_NUMBER_BYTES + 1];
    size_t length = (size_t)(end - text);
    if (length > MAX_NUMBER_BYTES)
        return NULL;
    for (size_t i = 0; i < length; i++)
        copy[i] = (char)(text[i] == ',' ? '.' : text[i]);
    copy[length] = 0;
    *value = strtof(copy, NULL);
    return end;
}

const char *decimal_get_float(const char *text, char mark, float *value)
{
    const char *at = text + (*text == '-' || *text == '+');
    const char *start = at;
    uint64_t number = 0;
    for (; is_digit(*at); at++)
        number = number * 10 + (uint64_t)(*at - '0');
    ptrdiff_t digits = at - start;
    ptrdiff_t exponent = 0;
    if (*at == mark) {
        for (start = ++at; is_digit(*at); at++)
            number = number * 10 + (uint64_t)(*at - '0');
        exponent = start - at;
        digits -= exponent;
    }
    if (!digits)
        return NULL;
    if (*at == 'e' || *at == 'E') {
        bool negative = *++at == '-';
        at += negative || *at == '+';
        if (!is_digit(*at))
            return NULL;
        ptrdiff_t written = 0;
        for (; is_digit(*at); at++)
            written = PSD_MIN(written * 10 + (*at - '0'), 100000);
        exponent += negative ? -written : written;
    }
    if (digits > MAX_EXACT_DIGITS || exponent <= -POWERS || exponent >= POWERS)
        return get_slowly(text, at, value);

    double wide = (double)number * power_of_ten((int)exponent);
    uint64_t bits;
    memcpy(&bits, &wide, sizeof bits);
    const uint64_t halfway = 1U << 28;
    const uint64_t error = 8;
    bool near_tie = (bits & (2 * halfway - 1)) - (halfway - error) <= 2 * error;
    if (near_tie || (number && wide < FLT_MIN) || wide > FLT_MAX)
        return get_slowly(text, at, value);
    *value = copysignf((float)wide, (float)(1 - 2 * (*text == '-')));
    return at;
}

/* A key such as "260.0" or "2.6e+02" has been through a double, and perhaps been rounded for show.
 * It is still whole if it is small, or has all its digits and is below 2^53. */
static const char *get_key_from_real(const char *text, uint64_t *key)
{
    char *end;
    double value = strtod(text, &end);
    int digits = 0;
    for (const char *at = text; at < end && (*at | ' ') != 'e'; at++)
        digits += is_digit(*at);
    double limit = digits < 16 ? power_of_ten(PSD_MAX(digits, 6)) : 0x1p53;
    if (value != trunc(value) || fabs(value) >= limit)
        return NULL;
    *key = (uint64_t)(int64_t)value;
    return end;
}

const char *decimal_get_key(const char *text, uint64_t *key)
{
    bool negative = *text == '-';
    const char *at = text + (negative || *text == '+');
    if (!is_digit(*at))
        return NULL;
    uint64_t number = 0;
    for (; is_digit(*at); at++)
        if (__builtin_mul_overflow(number, 10, &number) ||
            __builtin_add_overflow(number, (uint64_t)(*at - '0'), &number))
            return NULL;
    if (*at == '.' || *at == 'e' || *at == 'E')
        return get_key_from_real(text, key);
    if (negative && number > 1ULL << 63)
        return NULL;
    *key = negative ? 0 - number : number;
    return at;
}
