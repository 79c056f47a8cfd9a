/* source.h: a file of examples, cut into batches in two stages: reading, by one thread at a time,
 * and parsing, by any number. */
#ifndef TRAIN_SOURCE_H
#define TRAIN_SOURCE_H

#include "format.h"
#include "reader.h"

#define MAX_BATCH_TEXT_BYTES (1 << 30)

/* Which examples of the file to use: every `period`th, or all but those. Zeroed, it takes all. */
typedef struct selection {
    uint32_t period;
    bool only;
} selection;

typedef struct source {
    const char *path;
    reader *reader;
    layout layout;
    selection selection;
    bool begun;
    uint64_t records, checksum; /* of this pass so far; the checksum covers selected records only */
} source;

/* One batch between the two stages. Starts zeroed. */
typedef struct records {
    ARRAY(char) text; /* each record ends in a NUL */
    ARRAY(uint64_t) lines;
    uint64_t checksum;
    draft draft;
} records;

void records_fini(records *r);

/* Reads the header. Keeps `path` and `f`. Call source_fini even after a failure. */
int source_init(source *s, const char *path, const format *f, selection chosen, failure *why);
void source_fini(source *s);

/* Fails if `test` lacks a column that `train` has. */
int source_check_columns(const source *train, const source *test, failure *why);

/* Goes back to the first example. */
int source_restart(source *s, failure *why);

/* Reads up to `count` examples; fewer means that the file has ended. */
int source_read(source *s, uint32_t count, records *out, failure *why);
int source_parse(const source *s, records *in, batch *out, failure *why);

#endif
