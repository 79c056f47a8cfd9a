/* words.h: numbers and names as people type and read them, for the programs. */
#ifndef PSD_CORE_WORDS_H
#define PSD_CORE_WORDS_H

#include <stddef.h>
#include <stdint.h>

typedef enum psd_unit {
    PSD_UNIT_COUNT, /* K, M, G and T are powers of 1000 */
    PSD_UNIT_BYTES, /* K, M, G and T are powers of 1024, and B or iB may follow */
    PSD_UNIT_MS,    /* written with ms, s, m, h or d */
} psd_unit;

typedef struct psd_word {
    char text[32];
} psd_word;

/* Reads "64", "1.5G" or "10 min", in any letter case. */
int psd_quantity_parse(const char *text, psd_unit unit, uint64_t *value);

/* Reads back as exactly `value`. */
psd_word psd_quantity_exact(uint64_t value, psd_unit unit);

/* Short, in the largest unit that fits. */
psd_word psd_quantity_rounded(double value, psd_unit unit);

/* Finds the name most like a misspelt one: set `typed`, then offer each name. */
typedef struct psd_nearest {
    const char *typed, *name;
    size_t distance;
} psd_nearest;

void psd_nearest_offer(psd_nearest *nearest, const char *name);

#endif
