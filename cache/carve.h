/* carve.h: several arrays in one block. With no block, it only measures. */
#ifndef PSD_CACHE_CARVE_H
#define PSD_CACHE_CARVE_H

#include "core/portable.h"

typedef struct psd_carver {
    uint8_t *memory;
    size_t align, bytes;
} psd_carver;

PSD_INLINE void *psd_carve(psd_carver *carver, size_t count, size_t size)
{
    size_t start = psd_round_up(carver->bytes, carver->align);
    carver->bytes = start + count * size;
    return carver->memory ? carver->memory + start : NULL;
}

#define PSD_CARVE(carver, array, count) ((array) = psd_carve(carver, count, sizeof *(array)))

#endif
