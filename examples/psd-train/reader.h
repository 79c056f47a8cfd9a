/* reader.h: the records of a plain or gzipped text file, for one thread at a time. */
#ifndef TRAIN_READER_H
#define TRAIN_READER_H

#include "text.h"

#define MAX_RECORD_BYTES (4 << 20)
#define HEAD_BYTES (1 << 20)

typedef struct reader reader;

int reader_open(const char *path, reader **out, failure *why);
void reader_close(reader *in);

/* A copy of the file's first HEAD_BYTES or so, for the caller to free; `whole` tells whether that
 * is all of it. Valid only before the first record is read. */
char *reader_head(const reader *in, bool *whole);

/* False for a pipe. */
bool reader_can_rewind(const reader *in);
int reader_rewind(reader *in, failure *why);

/* The next record that is not blank, valid until the next call, and the line where it starts. At
 * the end of the file its length is zero. See record_end for `separators`. */
int reader_next(reader *in, const char *separators, span *record, uint64_t *line, failure *why);

#endif
