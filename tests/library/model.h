/* model.h: a table in plain float64, with no caches. It reads batches as psd.h describes them,
 * but from host memory. It knows a fixed set of keys. */
#ifndef PSD_TESTS_LIBRARY_MODEL_H
#define PSD_TESTS_LIBRARY_MODEL_H

#include "support/formulas.h"
#include "tests/library/harness.h"

typedef struct model {
    psd_table_spec spec;
    size_t count, row_doubles;
    const uint64_t *keys; /* ascending */
    double *rows;
    uint64_t *seen; /* how often pushes held each key */
    uint64_t pushes;

    /* The push being summed. */
    double *sums;
    uint64_t *held;
    int32_t *slot_ids;
} model;

/* Takes the rows' first weights from a table that has had no push. */
model model_of(test_table fresh, psd_table_spec spec, const uint64_t *keys, size_t count);

size_t bags_of(const psd_slot *slot);

/* Fails unless the outputs are this batch's. */
void model_check_pull(const model *table, const psd_batch *batch, const psd_matrix *outputs);

/* A push is one model_add for each ticket, and then model_apply. */
void model_add(model *table, const psd_batch *batch, const psd_matrix *gradients,
               const int32_t *slot_ids);
void model_apply(model *table, psd_push_options options);

/* Fails unless the real table holds the model's rows and no others. */
void model_check_rows(const model *table, test_table real);

#endif
