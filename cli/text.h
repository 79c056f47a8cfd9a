/* text.h: what the formats with one line to a row share: a key, then numbers. */
#ifndef PSD_CLI_TEXT_H
#define PSD_CLI_TEXT_H

#include "cli/format.h"

#define TEXT_DELETED "deleted" /* stands for the values of a deleted key */
#define TEXT_MAX_VALUES (3 * PSD_MAX_WIDTH)

/* Where one row is, in a batch's arrays. */
typedef struct text_row {
    const file_shape *shape;
    float *weights, *state;
    uint32_t *unseen;
    uint32_t steps_per_day;
} text_row;

typedef struct text_dialect {
    char after_key;
    const char *parts; /* the files of a folder that hold rows, as a pattern; or NULL */

    /* Sets the width if it is zero, given the count of values on the first line and the most on
     * any of the first lines. Both are zero for an empty file. */
    int (*settle)(file_shape *shape, uint32_t first, uint32_t most);

    /* From a line's values to a row, and back. Both may run on any thread. */
    int (*to_row)(const float *values, uint32_t count, const text_row *row);
    uint32_t (*to_values)(const text_row *row, float *values);
} text_dialect;

static inline text_row text_row_in(const psd_changes *batch, size_t row, const file_shape *shape,
                                   uint32_t steps_per_day)
{
    size_t state_width = shape_state_width(shape);
    return (text_row){shape, (float *)batch->rows.weights + row * shape->width,
                      state_width ? (float *)batch->rows.state + row * state_width : NULL,
                      steps_per_day ? (uint32_t *)batch->unseen + row : NULL, steps_per_day};
}

int text_create(const text_dialect *dialect, const file_options *options, const file_shape *shape,
                row_writer **writer);
int text_open(const text_dialect *dialect, const file_options *options, file_shape *shape,
              row_reader **reader);

#endif
