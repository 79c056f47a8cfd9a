/* text.c: psd's own text: the key, a tab, the weights, and perhaps the optimizer's state. */
#include "cli/text.h"

#include "core/error.h"

static int settle(file_shape *shape, uint32_t first, uint32_t most)
{
    (void)most;
    if (shape->width)
        return 0;
    if (!first)
        return psd_fail(PSD_EINVAL, "there are no rows to take the width from; give --width");
    while (shape_floats(shape) < first || !shape->width)
        shape->width++;
    return 0;
}

static int to_row(const float *values, uint32_t count, const text_row *row)
{
    const file_shape *shape = row->shape;
    if (count != shape_floats(shape)) {
        const char *hint = "";
        if (count == psd_row_floats(shape_layout(shape)))
            hint = shape->optimizer == PSD_CTR
                       ? "; give --format paddle for Paddle's text, or --state for psd's"
                       : "; if the rest are optimizer state, give --state";
        return psd_fail(PSD_EINVAL, "the row has %u values, not %u%s", count, shape_floats(shape),
                        hint);
    }
    memcpy(row->weights, values, shape->width * sizeof *values);
    if (row->state)
        memcpy(row->state, values + shape->width, (count - shape->width) * sizeof *values);
    return 0;
}

static uint32_t to_values(const text_row *row, float *values)
{
    const file_shape *shape = row->shape;
    memcpy(values, row->weights, shape->width * sizeof *values);
    if (row->state)
        memcpy(values + shape->width, row->state, shape_state_width(shape) * sizeof *values);
    return shape_floats(shape);
}

static const text_dialect dialect = {'\t', NULL, settle, to_row, to_values};

static int create(const file_options *options, const file_shape *shape, row_writer **writer)
{
    return text_create(&dialect, options, shape, writer);
}

static int open_file(const file_options *options, file_shape *shape, row_reader **reader)
{
    return text_open(&dialect, options, shape, reader);
}

const file_format text_format = {
    .name = "text",
    .suffix = ".txt",
    .holds_deletions = true,
    .state = STATE_OPTIONAL,
    .create = create,
    .open = open_file,
};
