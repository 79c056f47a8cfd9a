/* footprint.h: the memory that the caches take, for those who plan ahead. */
#ifndef PSD_CACHE_FOOTPRINT_H
#define PSD_CACHE_FOOTPRINT_H

#include "core/row.h"

/* A device or host cache of this many rows, with its index. */
size_t psd_footprint_rows(psd_layout layout, size_t rows);

/* Device memory for one ticket of an unweighted batch, on the CPU, which takes more than a GPU.
 * Training holds about look-ahead + 3. */
size_t psd_footprint_ticket(psd_layout layout, uint32_t keys, uint32_t bags, uint32_t slots);

/* The part of a host budget that is set aside for rows on their way. */
size_t psd_footprint_staging(uint64_t host_budget_bytes);

#endif
