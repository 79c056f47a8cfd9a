/* text.h: records, cells and the values in them. Every text ends in a NUL. */
#ifndef TRAIN_TEXT_H
#define TRAIN_TEXT_H

#include "common.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

typedef struct span {
    const char *start;
    size_t length;
} span;

/* The end of the record that starts at `text`: its line break, or a NUL. A quote opens a cell,
 * which may hold line breaks, only at the start or after one of `separators`; with none, it never
 * does. Counts the line breaks inside the record. */
char *record_end(char *text, const char *separators, uint64_t *breaks);

/* The start of the next record, given the end of one. */
char *record_next(char *end);

/* Whether a record holds nothing but empty cells. */
bool record_is_blank(const char *start, const char *end, const char *separators);

/* Reads a cell that starts with a quote, at *cursor; see next_cell. */
int quoted_cell(char **cursor, char separator, span *cell, failure *why);

static inline bool is_padding(char c, char separator)
{
    return (c == ' ' || c == '\t') && c != separator;
}

static inline span trimmed(const char *start, const char *end)
{
    while (start < end && is_padding(*start, 0))
        start++;
    while (start < end && is_padding(end[-1], 0))
        end--;
    return (span){start, (size_t)(end - start)};
}

/* Reads the cell at *cursor, without quotes or surrounding spaces, and moves to the next one, or to
 * NULL after the record's last. Quotes are removed in place. */
static inline int next_cell(char **cursor, char separator, span *cell, failure *why)
{
    while (is_padding(**cursor, separator))
        ++*cursor;
    if (**cursor == '"')
        return quoted_cell(cursor, separator, cell, why);
    char *end = *cursor;
    while (*end && *end != separator)
        end++;
    *cell = trimmed(*cursor, end);
    *cursor = *end ? end + 1 : NULL;
    return 0;
}

/* The hash of a cell's text. It is the same for 260 and 260.0, and for all the ways in which
 * Unicode can spell an accented letter. */
uint64_t text_hash(span cell, uint64_t seed);

bool read_label(span cell, float *label);
bool read_unsigned(span cell, uint64_t *value);

/* Any finite number, such as -1, 260.0 or 2.6e2. */
bool read_number(span cell, double *value);

/* Identifies a column or slot by its name, whatever the letter case and whether words are joined by
 * spaces, hyphens or underscores. */
uint64_t name_id(span name);
uint64_t name_id_of(const char *name);

/* A cell as it may be shown on a terminal: short, and without control characters. */
typedef struct excerpt {
    char text[64];
} excerpt;

excerpt excerpt_of(span cell);

#endif
