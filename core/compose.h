/* compose.h: rows from values that a user gives. */
#ifndef PSD_CORE_COMPOSE_H
#define PSD_CORE_COMPOSE_H

#include "core/pool.h"
#include "psd.h"

psd_rows psd_rows_slice(const psd_table_spec *spec, const psd_rows *rows, size_t first,
                        size_t count);

/* Refuses the padding key, values that are not finite, and negative sums of squares.
 * The state may be NULL. */
int psd_rows_check(psd_pool *pool, const psd_table_spec *spec, const psd_rows *rows);

/* Writes a record that exists. Without `state` it gets a new row's, except that a CTR vector
 * which is not all zeros counts as created. */
void psd_row_compose(const psd_table_spec *spec, const float *weights, const float *state,
                     uint32_t step, float *row);

#endif
