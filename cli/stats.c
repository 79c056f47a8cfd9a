/* stats.c: the spread of a table's weights and norms, in one pass and constant memory. */
#include <float.h>
#include <math.h>

#include "cli/decimal.h"
#include "cli/files.h"
#include "cli/report.h"
#include "core/hash.h"
#include "core/row.h"

/* A bucket holds the floats that share their top 16 bits, so a quantile is right to 0.4%. */
enum { BUCKETS = 1 << 16, BUCKET_SHIFT = 16 };

typedef struct spread {
    uint64_t count, zeros;
    float min, max;
    double origin, sum, squares; /* about the first value, so that the variance does not cancel */
    uint64_t buckets[BUCKETS];
} spread;

/* Sums that run side by side, as the lanes of a vector. */
enum { LANES = 8 };

PSD_INLINE double sum_of_squares(const float *values, size_t count, double origin, double *sum)
{
    double sums[LANES] = {0};
    double squares[LANES] = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (size_t k = 0; k < LANES; k++) {
            sums[k] += values[i + k] - origin;
            squares[k] += (values[i + k] - origin) * (values[i + k] - origin);
        }
    for (; i < count; i++) {
        sums[0] += values[i] - origin;
        squares[0] += (values[i] - origin) * (values[i] - origin);
    }
    double total = 0;
    for (size_t k = 0; k < LANES; k++) {
        *sum += sums[k];
        total += squares[k];
    }
    return total;
}

/* Orders floats as integers, which vectorises where a comparison of floats does not. */
static inline int32_t rank_of(uint32_t bits)
{
    return (int32_t)(bits ^ (uint32_t)((int32_t)bits >> 31) >> 1);
}

PSD_VECTORISED static void spread_add(spread *s, const float *values, size_t count)
{
    if (!s->count)
        s->origin = s->min = s->max = values[0];
    s->count += count;
    s->squares += sum_of_squares(values, count, s->origin, &s->sum);
    int32_t min = rank_of(bits_of_float(s->min));
    int32_t max = rank_of(bits_of_float(s->max));
    uint32_t zeros = 0;
    for (size_t i = 0; i < count; i++) {
        zeros += values[i] == 0;
        min = PSD_MIN(min, rank_of(bits_of_float(values[i])));
        max = PSD_MAX(max, rank_of(bits_of_float(values[i])));
    }
    s->zeros += zeros;
    s->min = float_of_bits((uint32_t)rank_of((uint32_t)min));
    s->max = float_of_bits((uint32_t)rank_of((uint32_t)max));
    for (size_t i = 0; i < count; i++)
        s->buckets[bits_of_float(values[i]) >> BUCKET_SHIFT]++;
}

static json_t *quantile(const spread *s, double share)
{
    uint64_t seen = 0;
    uint32_t bucket = 0;
    for (uint32_t i = 0; i < BUCKETS && (double)seen < share * (double)s->count; i++) {
        bucket = i < BUCKETS / 2 ? BUCKETS - 1 - i : i - BUCKETS / 2; /* negatives run backwards */
        seen += s->buckets[bucket];
    }
    uint32_t middle = bucket % (BUCKETS / 2) ? 1U << (BUCKET_SHIFT - 1) : 0;
    return json_float(fminf(fmaxf(float_of_bits(bucket << BUCKET_SHIFT | middle), s->min), s->max));
}

static json_t *spread_to_json(const char *name, const spread *s)
{
    if (!s->count)
        return json_pack("{s:s, s:i}", "of", name, "count", 0);
    double mean = s->sum / (double)s->count;
    double variance = fmax(s->squares / (double)s->count - mean * mean, 0);
    return json_pack("{s:s, s:I, s:I, s:f, s:f, s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "of", name,
                     "count", (json_int_t)s->count, "zeros", (json_int_t)s->zeros, "mean",
                     s->origin + mean, "deviation", sqrt(variance), "min", json_float(s->min), "p1",
                     quantile(s, 0.01), "p10", quantile(s, 0.1), "p50", quantile(s, 0.5), "p90",
                     quantile(s, 0.9), "p99", quantile(s, 0.99), "max", json_float(s->max));
}

typedef struct survey {
    uint32_t first, width; /* the columns that are weights; a ctr row starts with two counts */
    spread weights, norms;
} survey;

PSD_VECTORISED static float norm_of(const float *values, size_t count)
{
    return (float)PSD_MIN(sqrt(sum_of_squares(values, count, 0, &(double){0})), FLT_MAX);
}

static int survey_rows(void *context, const psd_changes *batch)
{
    survey *s = context;
    const size_t count = s->width - s->first;
    const size_t most = PSD_MAX_WIDTH / count; /* rows at once, which stay in the cache */
    float weights[PSD_MAX_WIDTH];
    float norms[PSD_MAX_WIDTH];
    for (size_t done = 0; done < batch->rows.count; done += most) {
        size_t rows = PSD_MIN(batch->rows.count - done, most);
        for (size_t i = 0; i < rows; i++) {
            const float *row = batch->rows.weights + (done + i) * s->width + s->first;
            memcpy(weights + i * count, row, count * sizeof *row);
            norms[i] = norm_of(row, count);
        }
        spread_add(&s->weights, weights, rows * count);
        spread_add(&s->norms, norms, rows);
    }
    return 0;
}

typedef struct balance {
    json_t *servers;
    uint64_t rows;
} balance;

static int add_share(void *context, const psd_share *share)
{
    balance *b = context;
    double fair = (double)b->rows * share->partitions / PSD_PARTITIONS;
    return report_add(b->servers,
                      json_pack("{s:s, s:i, s:I, s:I, s:f}", "address", share->address,
                                "partitions", share->partitions, "rows", (json_int_t)share->rows,
                                "bytes", (json_int_t)share->bytes, "of_fair_share",
                                fair > 0 ? round(1000 * (double)share->rows / fair) / 1000 : 1.0));
}

static int stats(const request *r, psd_client *client, psd_table *table)
{
    static survey s;
    psd_table_info info;
    PSD_TRY(table_info(client, r->arguments[0], &info));
    s.width = info.spec.width;
    s.first = info.spec.optimizer.kind == PSD_CTR ? PSD_CTR_SCALAR : 0;
    progress shown = progress_start("reading", info.name);
    PSD_TRY(scan_rows(table, NULL, info.rows, &shown, survey_rows, &s));

    balance b = {json_array(), s.norms.count};
    json_t *spreads =
        json_pack("[oo]", spread_to_json("weights", &s.weights), spread_to_json("norms", &s.norms));
    json_t *result = json_pack("{s:s, s:I, s:O, s:O, s:o}", "table", info.name, "rows",
                               (json_int_t)s.norms.count, "weights", json_array_get(spreads, 0),
                               "norms", json_array_get(spreads, 1), "servers", b.servers);
    int rc = result ? psd_admin_shares(table, add_share, &b) : psd_no_memory();
    if (rc == 0 && !r->values[OPT_JSON]) {
        report_print_table(spreads, "of count zeros mean deviation min p1 p10 p50 p90 p99 max");
        putchar('\n');
        report_print_table(b.servers, "address partitions rows bytes of_fair_share");
        json_decref(result);
    } else {
        rc = report_json(rc, result);
    }
    json_decref(spreads);
    return rc;
}

int run_stats(const request *r)
{
    return with_table(r, stats);
}
