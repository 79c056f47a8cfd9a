/* columns.h: what the binary formats share: keys, weights and state, each a plain array. */
#ifndef PSD_CLI_COLUMNS_H
#define PSD_CLI_COLUMNS_H

#include "cli/format.h"

typedef enum column_kind {
    COLUMN_KEYS,
    COLUMN_DELETED,
    COLUMN_WEIGHTS,
    COLUMN_STATE,
    COLUMN_KINDS
} column_kind;

typedef struct element_type {
    const char *name; /* as safetensors has it */
    uint32_t bytes;
    bool is_key;
    /* To 64-bit keys or to floats; NULL if they already are. */
    void (*convert)(const void *from, size_t count, void *to);
} element_type;

/* NULL if there is none. */
const element_type *element_type_named(const char *name);

typedef struct column {
    const char *path; /* NULL if absent. Absent keys are the rows' numbers. */
    uint64_t offset;
    const element_type *type; /* for reading; default: as they are written */
} column;

/* The file of the keys starts with `header`. */
int columns_create(const column columns[COLUMN_KINDS], const file_shape *shape, const void *header,
                   size_t header_bytes, row_writer **writer);

/* The shape has the counts of rows and deletions. */
int columns_open(const column columns[COLUMN_KINDS], const file_shape *shape, row_reader **reader);

#endif
