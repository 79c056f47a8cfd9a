/* decimal.h: floats to text and back, exactly, at several times the speed of printf and strtof. */
#ifndef PSD_CLI_DECIMAL_H
#define PSD_CLI_DECIMAL_H

#include <stdint.h>
#include <string.h>

#define DECIMAL_FLOAT_BYTES 15 /* the longest float */
#define DECIMAL_KEY_BYTES 20
#define DECIMAL_SLACK_BYTES 32 /* what a writer may touch, from where it starts */

static inline float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Both return the end of the text, and add no NUL. A float gets the fewest digits that read back
 * as the same bits, whether as a float or through a double. */
char *decimal_put_float(char *to, float value);
char *decimal_put_key(char *to, uint64_t key);

/* Reads a decimal number whose fraction follows `mark`, and rounds it as strtof does.
 * Returns its end, or NULL if there is none. */
const char *decimal_get_float(const char *text, char mark, float *value);

/* Reads an unsigned key, or a signed one as its two's complement. NULL if there is none. */
const char *decimal_get_key(const char *text, uint64_t *key);

#endif
