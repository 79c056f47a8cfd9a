/* paddle.c: the text of Paddle's CtrCommon accessor with Adagrad, for CTR tables:
 *
 *   key slot unseen delta show click weight g2sum [vector... vector_g2sum]
 *
 * `unseen` counts days, and psd steps. Without a rate between them it is written as 0, and ignored
 * when read. */
#include <math.h>

#include "cli/text.h"
#include "core/error.h"
#include "core/spec.h"

enum { SLOT, UNSEEN, DELTA, SHOW, CLICK, SCALAR, SCALAR_G2SUM, VECTOR };
enum { PADDLE_VECTOR_WIDTH = 8 };

/* Where each of a line's fixed values stands in a row. */
static const struct {
    uint8_t value;
    bool is_state;
    uint8_t place;
} fixed[] = {
    {SLOT, true, PSD_CTR_SLOT},      {DELTA, true, PSD_CTR_DELTA},
    {SHOW, false, PSD_CTR_SHOW},     {CLICK, false, PSD_CTR_CLICK},
    {SCALAR, false, PSD_CTR_SCALAR}, {SCALAR_G2SUM, true, PSD_CTR_SCALAR_G2SUM},
};

static int check_kind(const file_shape *shape)
{
    if (shape->optimizer == PSD_CTR)
        return 0;
    return psd_fail(PSD_EINVAL, "Paddle's text holds ctr rows, and the table's optimizer is %s",
                    psd_optimizer_name(shape->optimizer));
}

static int settle(file_shape *shape, uint32_t first, uint32_t most)
{
    (void)first;
    shape->state = true;
    if (!shape->width)
        shape->width = PSD_CTR_VECTOR + (most > VECTOR ? most - VECTOR - 1 : PADDLE_VECTOR_WIDTH);
    return check_kind(shape);
}

static float *place_in(const text_row *row, size_t field)
{
    return (fixed[field].is_state ? row->state : row->weights) + fixed[field].place;
}

static int to_row(const float *values, uint32_t count, const text_row *row)
{
    uint32_t vector = row->shape->width - PSD_CTR_VECTOR;
    if (count != VECTOR && count != VECTOR + vector + 1)
        return psd_fail(PSD_EINVAL,
                        "the row has %u values, not %d or, with a vector of %u (--width %u), %u",
                        count, VECTOR, vector, row->shape->width, VECTOR + vector + 1);
    for (size_t i = 0; i < PSD_COUNT_OF(fixed); i++)
        *place_in(row, i) = values[fixed[i].value];
    bool has_vector = count > VECTOR;
    for (uint32_t i = 0; i < vector; i++)
        row->weights[PSD_CTR_VECTOR + i] = has_vector ? values[VECTOR + i] : 0;
    row->state[PSD_CTR_VECTOR_G2SUM] = has_vector ? values[VECTOR + vector] : 0;
    row->state[PSD_CTR_HAS_VECTOR] = has_vector;
    if (row->unseen)
        *row->unseen =
            (uint32_t)fmin(fmax((double)values[UNSEEN] * row->steps_per_day, 0), INT32_MAX);
    return 0;
}

static uint32_t to_values(const text_row *row, float *values)
{
    uint32_t vector = row->shape->width - PSD_CTR_VECTOR;
    uint32_t days = row->unseen ? *row->unseen / row->steps_per_day : 0;
    values[UNSEEN] = (float)days;
    for (size_t i = 0; i < PSD_COUNT_OF(fixed); i++)
        values[fixed[i].value] = *place_in(row, i);
    if (row->state[PSD_CTR_HAS_VECTOR] == 0)
        return VECTOR;
    memcpy(values + VECTOR, row->weights + PSD_CTR_VECTOR, vector * sizeof *values);
    values[VECTOR + vector] = row->state[PSD_CTR_VECTOR_G2SUM];
    return VECTOR + vector + 1;
}

static const text_dialect dialect = {' ', "part-*", settle, to_row, to_values};

static int create(const file_options *options, const file_shape *shape, row_writer **writer)
{
    PSD_TRY(check_kind(shape));
    return text_create(&dialect, options, shape, writer);
}

static int open_file(const file_options *options, file_shape *shape, row_reader **reader)
{
    return text_open(&dialect, options, shape, reader);
}

const file_format paddle_format = {
    .name = "paddle",
    .suffix = ".paddle",
    .state = STATE_ALWAYS,
    .create = create,
    .open = open_file,
};
