/* format.h: how a file's records become examples. */
#ifndef TRAIN_FORMAT_H
#define TRAIN_FORMAT_H

#include "batch.h"
#include "text.h"

#define MAX_IGNORED 256

typedef enum format_kind { FORMAT_CSV, FORMAT_CRITEO, FORMAT_SLOTS } format_kind;

extern const char *const format_names[]; /* by kind, and then NULL */

/* What the user says of the files. */
typedef struct format {
    format_kind kind;
    const char *label; /* the name of the label's column or slot; NULL for "label" or "click" */
    uint32_t ignored_count;
    const char *ignored[MAX_IGNORED];
} format;

typedef enum column_role {
    COLUMN_IGNORED,
    COLUMN_LABEL,
    COLUMN_TEXT,
    COLUMN_COUNT, /* Criteo's integers */
    COLUMN_HEX,   /* and its categories */
} column_role;

typedef struct column {
    column_role role;
    uint32_t field;
    uint64_t id; /* of its name; seeds the hash of its cells */
    excerpt name;
} column;

/* What the head of one file adds to that. It does not change afterwards, so threads share it. */
typedef struct layout {
    const format *format;
    uint64_t label_ids[2], ignored_ids[MAX_IGNORED];
    uint64_t header_line; /* records up to this line are not examples */
    char separator[2];    /* as a string; empty for slots */
    ARRAY(column) columns;
    uint32_t fields; /* of every example; 0 for slots, where each batch has its own */
} layout;

static inline bool layout_is_label(const layout *l, uint64_t id)
{
    return id == l->label_ids[0] || id == l->label_ids[1];
}

static inline bool layout_ignores(const layout *l, uint64_t id)
{
    for (uint32_t i = 0; i < l->format->ignored_count; i++) {
        if (l->ignored_ids[i] == id)
            return true;
    }
    return false;
}

/* header.c: finds the separator, the header and the columns in the head of a csv or criteo file. */
int header_read(layout *l, const char *path, char *head, bool whole, failure *why);

/* parse.c: adds one record to the draft, whose first fields must be the layout's. May change the
 * record's text. */
int parse_record(const layout *l, char *record, draft *d, failure *why);

#endif
