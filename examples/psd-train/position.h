/* position.h: where training stands in its file. Every step hands this to libpsd as the caller's
 * state, so a checkpoint's rows and its position always belong together. */
#ifndef TRAIN_POSITION_H
#define TRAIN_POSITION_H

#include "options.h"
#include "source.h"

#define POSITION_VERSION 1

/* Stored as it is, little-endian and without padding. */
typedef struct position {
    char magic[8]; /* "psdtrain" */
    uint32_t version;
    uint32_t model, format, batch, holdout; /* settings that a resumed run must repeat */
    uint32_t epoch;                         /* from 1 */
    uint64_t fields;                        /* a checksum of --label and --ignore */
    uint64_t examples;                      /* trained on in this pass */
    uint64_t checksum;                      /* of their text */
    double loss;                            /* the sum of their log-losses */
} position;

/* Finds the job's last step, and where this run starts: at the top, unless it resumes. */
int position_find(psd_client *client, const options *o, uint64_t *step, position *at, failure *why);

/* Restarts the source and reads up to the position. Fails if the text up to there has changed. */
int position_seek(const position *at, source *s, failure *why);

#endif
