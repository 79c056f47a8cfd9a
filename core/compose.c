#include "core/compose.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "core/error.h"
#include "core/row.h"

#define CHECK_GRAIN 512

static bool all_within(const float *values, size_t count, float least)
{
    int within = 1;
    for (size_t i = 0; i < count; i++)
        within &= (values[i] >= least) & (values[i] <= FLT_MAX);
    return within;
}

/* The state from this column on holds sums of squares, or flags. */
static uint32_t first_square(const psd_table_spec *spec)
{
    if (spec->optimizer.kind == PSD_CTR)
        return PSD_CTR_SCALAR_G2SUM;
    return spec->optimizer.kind == PSD_ADAM ? spec->width : 0;
}

psd_rows psd_rows_slice(const psd_table_spec *spec, const psd_rows *rows, size_t first,
                        size_t count)
{
    const psd_layout layout = psd_layout_of(spec->optimizer.kind, spec->width);
    return (psd_rows){count, rows->keys + first, rows->weights + first * layout.width,
                      rows->state ? rows->state + first * layout.state_width : NULL};
}

static int find_fault(const psd_table_spec *spec, const psd_rows *rows)
{
    const psd_layout layout = psd_layout_of(spec->optimizer.kind, spec->width);
    const uint32_t first = first_square(spec);
    for (size_t i = 0; i < rows->count; i++) {
        const float *state = rows->state ? rows->state + i * layout.state_width : NULL;
        const char *fault = NULL;
        if (spec->has_padding_key && rows->keys[i] == spec->padding_key)
            fault = "is the padding key, which has no row";
        else if (!all_within(rows->weights + i * layout.width, layout.width, -FLT_MAX))
            fault = "has a weight that is not finite";
        else if (state && !all_within(state, layout.state_width, -FLT_MAX))
            fault = "has optimizer state that is not finite";
        else if (state && !all_within(state + first, layout.state_width - first, 0))
            fault = "has a negative sum of squares in its optimizer state";
        if (fault)
            return psd_fail(PSD_EINVAL, "key %" PRIu64 " %s", rows->keys[i], fault);
    }
    return 0;
}

typedef struct checking {
    const psd_table_spec *spec;
    const psd_rows *rows;
    uint32_t faults; /* added atomically */
} checking;

static void count_faults(void *context, size_t begin, size_t end)
{
    checking *c = context;
    const psd_rows some = psd_rows_slice(c->spec, c->rows, begin, end - begin);
    if (find_fault(c->spec, &some) < 0)
        psd_atomic_add(&c->faults, 1);
}

int psd_rows_check(psd_pool *pool, const psd_table_spec *spec, const psd_rows *rows)
{
    checking c = {spec, rows, 0};
    psd_pool_run(pool, rows->count, CHECK_GRAIN, count_faults, &c);
    /* The message must be this thread's, and name the first fault. */
    return c.faults ? find_fault(spec, rows) : 0;
}

void psd_row_compose(const psd_table_spec *spec, const float *weights, const float *state,
                     uint32_t step, float *row)
{
    const psd_layout layout = psd_layout_of(spec->optimizer.kind, spec->width);
    float *row_state = row + layout.width;
    memcpy(row, weights, layout.width * sizeof *row);
    for (uint32_t i = 0; i < layout.state_width; i++)
        row_state[i] = state ? state[i] : (float)spec->optimizer.initial_accumulator;
    if (!state && spec->optimizer.kind == PSD_CTR)
        for (uint32_t column = PSD_CTR_VECTOR; column < layout.width; column++)
            if (weights[column] != 0)
                row_state[PSD_CTR_HAS_VECTOR] = 1;
    *psd_row_tail_of(layout, row) = (psd_row_tail){step, PSD_ROW_EXISTS};
}
