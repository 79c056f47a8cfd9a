/* lines.h: the lines of a text file, gzipped or not, a buffer at a time. */
#ifndef PSD_CLI_LINES_H
#define PSD_CLI_LINES_H

#include <zlib.h>

#include "cli/files.h"

#ifndef LINES_BUFFER_BYTES
#define LINES_BUFFER_BYTES (4U << 20) /* also the longest line */
#endif

typedef struct text_line {
    const char *start, *end; /* *end is a NUL */
    uint64_t number;
} text_line;

/* Starts as all zeros, and may open one file after another. */
typedef struct line_source {
    data_file file;
    gzFile stream;
    char *buffer;
    size_t used, filled;
    uint64_t number;
    char line_end;
    bool ended;
} line_source;

/* A NULL path is standard input. */
int lines_open(line_source *source, const char *path);
void lines_close(line_source *source);

/* Up to `most` lines, which live until the next call; none at the end of the file. */
int lines_next(line_source *source, text_line *lines, size_t most, size_t *count);

/* The share of the file that has been read; 0 if unknown. */
double lines_done(const line_source *source);

#endif
