/* model.h: the models' tables, and a step on them: prefetch, pull, the sums, push. */
#ifndef TRAIN_MODEL_H
#define TRAIN_MODEL_H

#include "batch.h"

#define MAX_LOOKAHEAD 64
#define MAX_TABLES 3

typedef enum model_kind { MODEL_LR, MODEL_FM, MODEL_CTR } model_kind;

typedef struct model_settings {
    model_kind kind;
    uint32_t width; /* of the vectors */
    double rate;
    uint64_t seed;
} model_settings;

typedef struct model model;

/* What a step leaves in host memory, until the next one. */
typedef struct predictions {
    uint32_t count;
    uint64_t checksum; /* the batch's */
    const float *labels, *logits;
} predictions;

/* Opens the tables, creating those that are absent. At most lookahead + 1 batches may be queued. */
int model_open(psd_client *client, const model_settings *settings, uint32_t lookahead, model **out,
               failure *why);
void model_close(model *m);

/* Copies a batch to the device, and has its rows brought there. */
int model_queue(model *m, const batch *b, bool training, failure *why);
uint32_t model_queued(const model *m);

/* The two halves of the oldest queued batch's step. The first reads its rows, and changes nothing.
 * The second predicts and, if the batch is for training, updates the rows. */
int model_pull(model *m, failure *why);
int model_step(model *m, predictions *out, failure *why);

typedef struct table_stats {
    const char *name;
    psd_stats stats;
} table_stats;

typedef struct model_stats {
    uint32_t count;
    table_stats tables[MAX_TABLES]; /* the bias comes first */
} model_stats;

int model_read_stats(model *m, model_stats *out, failure *why);

/* Turns the result of a libpsd call into a failure. */
static inline int from_psd(int rc, failure *why)
{
    return rc < 0 ? fail(why, "%s", psd_last_error()) : 0;
}

#endif
