/* format.h: the files that psctl dumps and loads. A format knows no server. */
#ifndef PSD_CLI_FORMAT_H
#define PSD_CLI_FORMAT_H

#include <stdlib.h>

#include "client/admin.h"
#include "core/pool.h"
#include "core/row.h"

#ifndef FORMAT_BATCH_BYTES
#define FORMAT_BATCH_BYTES (4U << 20) /* of the rows that are read at once */
#endif

/* What one table's file holds. */
typedef struct file_shape {
    psd_optimizer_kind optimizer;
    uint32_t width;
    bool state;             /* optimizer state follows the weights */
    uint64_t rows, deleted; /* known only if the format has `counts_first` */
} file_shape;

typedef struct file_options {
    const char *path; /* NULL: standard input or output */
    psd_pool *pool;
    const char *metadata;   /* writing: text that the file carries, if its format can */
    const char *tensor;     /* reading safetensors: the weights' name */
    bool decimal_comma;     /* reading text */
    bool json;              /* writing text: a JSON object on each line */
    uint32_t steps_per_day; /* for Paddle's count of days; 0 if unknown */
} file_options;

typedef struct row_writer row_writer;
struct row_writer {
    int (*write)(row_writer *writer, const psd_changes *batch);
    /* Frees the writer. With `keep`, first completes and syncs the files. */
    int (*close)(row_writer *writer, bool keep);
};

typedef struct row_reader row_reader;
struct row_reader {
    /* A batch holds rows or deletions, and outlives the next call, but not the one after that.
     * An empty one is the end. */
    int (*next)(row_reader *reader, psd_changes *batch);
    void (*close)(row_reader *reader);
    double done;     /* the share of the input that has been read; 0 if unknown */
    uint32_t titles; /* lines above the first row that were passed over */
};

typedef struct file_format {
    const char *name;
    const char *suffix; /* of a table's file in a folder */
    bool is_folder;
    bool holds_deletions;
    bool counts_first; /* its header has the counts, and the manifest */
    enum { STATE_NEVER, STATE_OPTIONAL, STATE_ALWAYS } state;
    int (*create)(const file_options *options, const file_shape *shape, row_writer **writer);
    /* A width of zero becomes the file's. `state` is set if the file says that it has some. */
    int (*open)(const file_options *options, file_shape *shape, row_reader **reader);
} file_format;

extern const file_format text_format, paddle_format, safetensors_format, hugectr_format;

/* The metadata that a safetensors file was written with, to be freed; NULL if it has none. */
int safetensors_metadata(const char *path, char **metadata);

/* For a reader or writer that ends in large arrays: only what comes before them is zeroed. */
static inline void *format_allocate(size_t bytes, size_t zeroed_bytes)
{
    void *memory = malloc(bytes);
    return memory ? memset(memory, 0, zeroed_bytes) : NULL;
}

static inline psd_layout shape_layout(const file_shape *shape)
{
    return psd_layout_of(shape->optimizer, shape->width);
}

/* Floats of state in each row of the file. */
static inline uint32_t shape_state_width(const file_shape *shape)
{
    return shape->state ? shape_layout(shape).state_width : 0;
}

static inline uint32_t shape_floats(const file_shape *shape)
{
    return shape->width + shape_state_width(shape);
}

static inline size_t shape_batch_rows(const file_shape *shape)
{
    return FORMAT_BATCH_BYTES / (sizeof(uint64_t) + shape_floats(shape) * sizeof(float));
}

#endif
