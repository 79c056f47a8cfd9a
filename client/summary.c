/* summary.c: statistics of a table's parameters, from a scan of its rows. */
#include "client/client.h"
#include "core/optimizer.h"

#define PIECE 4096 /* floats of a gradient that are copied at once */

typedef struct tally {
    uint64_t count;
    double sum, min, max;
} tally;

static void note(tally *t, float value)
{
    double size = fabsf(value);
    t->min = t->count++ ? PSD_MIN(t->min, size) : size;
    t->max = isnan(size) || size > t->max ? size : t->max;
    t->sum += size;
}

static double mean_of(tally t)
{
    return t.count ? t.sum / (double)t.count : 0;
}

/* What the next push would multiply the column's gradient by; for Adam, its first moment. */
static float rate_of(const psd_rule *rule, const float *state, uint32_t column)
{
    switch (rule->kind) {
    case PSD_SGD:
        return rule->rate;
    case PSD_CTR:
        return column == PSD_CTR_SCALAR ? psd_ctr_rate(&rule->scalar, state[PSD_CTR_SCALAR_G2SUM])
                                        : psd_ctr_rate(&rule->vector, state[PSD_CTR_VECTOR_G2SUM]);
    case PSD_ROWWISE_ADAGRAD:
        return rule->rate / psd_rule_damping(rule, state[0]);
    default:
        column += rule->kind == PSD_ADAM ? rule->width : 0;
        return rule->rate / psd_rule_damping(rule, state[column]);
    }
}

static void note_rows(const psd_rule *rule, const psd_rows *rows, size_t dense_count, tally *values,
                      tally *rates)
{
    const psd_layout layout = psd_layout_of(rule->kind, rule->width);
    const bool ctr = rule->kind == PSD_CTR;
    for (size_t i = 0; i < rows->count; i++) {
        const float *state = rows->state + i * layout.state_width;
        size_t end = ctr && state[PSD_CTR_HAS_VECTOR] == 0 ? PSD_CTR_VECTOR : layout.width;
        if (dense_count && rows->keys[i] == dense_count / layout.width)
            end = dense_count % layout.width;
        for (uint32_t column = ctr ? PSD_CTR_SCALAR : 0; column < end; column++) {
            note(values, rows->weights[i * layout.width + column]);
            note(rates, rate_of(rule, state, column));
        }
    }
}

static int next_rule(const psd_table *table, psd_rule *rule, size_t *dense_count)
{
    const psd_optimizer *optimizer = &table->spec.optimizer;
    psd_push_options options = {.batch_size = optimizer->kind == PSD_CTR};
    *dense_count = table->dense_count;
    return psd_rule_of(&table->spec, optimizer, table->pushes + 1, 0, &options, rule);
}

static int next_rule_in_turn(psd_table *table, psd_rule *rule, size_t *dense_count)
{
    PSD_TABLE_CALL(table, next_rule(table, rule, dense_count));
}

int psd_table_summarize(psd_table *table, const float *gradient, size_t count, psd_stream stream,
                        psd_summary *summary)
{
    psd_rule rule;
    size_t dense_count;
    tally values = {0};
    tally rates = {0};
    tally gradients = {0};
    PSD_TRY(psd_check_size(summary));
    PSD_TRY(next_rule_in_turn(table, &rule, &dense_count));
    if (count)
        PSD_TRY(psd_require(gradient));
    for (size_t at = 0; at < count; at += PIECE) {
        float piece[PIECE];
        size_t floats = PSD_MIN(count - at, PIECE);
        PSD_TRY(
            psd_device_copy(table->client, piece, gradient + at, floats * sizeof *piece, stream));
        for (size_t i = 0; i < floats; i++)
            note(&gradients, piece[i]);
    }
    psd_scan *scan;
    psd_rows rows;
    int rc;
    PSD_TRY(psd_scan_open(table, &scan));
    while ((rc = psd_scan_next(scan, &rows)) == 0 && rows.count)
        note_rows(&rule, &rows, dense_count, &values, &rates);
    psd_scan_close(scan);
    PSD_TRY(rc);
    *summary = (psd_summary){sizeof *summary, values.count,       mean_of(values),
                             values.max,      mean_of(gradients), gradients.max,
                             rates.min,       mean_of(rates),     rates.max};
    return 0;
}
