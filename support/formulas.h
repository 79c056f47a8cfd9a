/* formulas.h: the optimizers in plain float64, from their definitions.
 * They share no code with the product, which is checked against them. */
#ifndef PSD_SUPPORT_FORMULAS_H
#define PSD_SUPPORT_FORMULAS_H

#include "psd.h"

typedef struct support_push {
    psd_optimizer optimizer;
    uint32_t width;
    uint64_t number; /* of this push among the table's, from 1 */
    double scale;
    double batch_size; /* CTR only */
} support_push;

/* Updates a row, which is its weights and then its state, by the sum of its gradients.
 * A new CTR vector is left zero, since its random start is the product's to choose. */
void support_update_row(const support_push *push, const double *sum, int32_t slot_id, double *row);

#endif
