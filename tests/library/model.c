#include "tests/library/model.h"

#define PADDING SIZE_MAX

/* Generous for float32 rounding, and far below the effect of one wrong gradient. */
#define WEIGHT_TOLERANCE 1e-4
#define STATE_TOLERANCE 1e-3

/* Thousands of gradients can cancel to a small weight that keeps their rounding errors. */
#define TOLERANCE_PER_GRADIENT 2e-7

model model_of(test_table fresh, psd_table_spec spec, const uint64_t *keys, size_t count)
{
    model table = {.spec = spec, .count = count, .keys = keys};
    table.row_doubles = spec.width + fresh.state_width;
    table.rows = NEW(double, count *table.row_doubles);
    table.sums = NEW(double, count *spec.width);
    table.seen = NEW(uint64_t, count);
    table.held = NEW(uint64_t, count);
    table.slot_ids = NEW(int32_t, count);
    const float *first = pull_keys(fresh, keys, count);
    for (size_t row = 0; row < count; row++)
        for (size_t i = 0; i < table.row_doubles; i++)
            table.rows[row * table.row_doubles + i] =
                i < spec.width ? first[row * spec.width + i] : spec.optimizer.initial_accumulator;
    return table;
}

static size_t or_one(size_t value)
{
    return value ? value : 1;
}

size_t bags_of(const psd_slot *slot)
{
    return slot->offsets ? slot->bags : slot->count / or_one(slot->bag_size);
}

static size_t bag_start(const psd_batch *batch, const psd_slot *slot, size_t bag)
{
    if (!slot->offsets)
        return bag * or_one(slot->bag_size);
    if (batch->no_last_offset && bag == slot->bags)
        return slot->count;
    return (size_t)(batch->offsets_32 ? ((const int32_t *)slot->offsets)[bag]
                                      : ((const int64_t *)slot->offsets)[bag]);
}

static size_t row_at(const model *table, const psd_batch *batch, const psd_slot *slot, size_t i)
{
    i *= or_one(slot->key_stride);
    uint64_t key = batch->keys_32 ? (uint64_t)(int64_t)((const int32_t *)slot->keys)[i]
                                  : ((const uint64_t *)slot->keys)[i];
    if (table->spec.has_padding_key && key == table->spec.padding_key)
        return PADDING;
    key += slot->key_add;
    size_t low = 0;
    for (size_t high = table->count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(table->keys[middle] <= key ? &low : &high) = middle;
    }
    EQUAL(table->keys[low], key);
    return low;
}

static bool exists(const model *table, size_t row)
{
    return table->seen[row] >= or_one(table->spec.admit_after);
}

static double tolerance(const model *table, size_t row, double base, double value)
{
    return base * (1 + fabs(value)) + TOLERANCE_PER_GRADIENT * (double)table->seen[row];
}

typedef struct term {
    size_t row;
    double factor;
} term;

/* The rows that a bag adds up, each with its factor. The caller frees them. */
static term *terms_of(const model *table, const psd_batch *batch, const psd_slot *slot, size_t bag,
                      size_t *count)
{
    size_t begin = bag_start(batch, slot, bag);
    size_t end = bag_start(batch, slot, bag + 1);
    term *terms = calloc(end - begin + 1, sizeof *terms);
    EXPECT(terms);
    size_t used = 0;
    for (size_t i = begin; i < end; i++) {
        terms[used].row = row_at(table, batch, slot, i);
        terms[used].factor = slot->weights ? slot->weights[i * or_one(slot->key_stride)] : 1;
        used += terms[used].row != PADDING;
    }
    for (size_t i = 0; slot->pooling == PSD_POOL_MEAN && i < used; i++)
        terms[i].factor /= (double)used;
    *count = used;
    return terms;
}

static const float *bag_in(const model *table, psd_matrix matrix, size_t bag)
{
    return matrix.data + bag * (matrix.stride ? matrix.stride : table->spec.width);
}

void model_check_pull(const model *table, const psd_batch *batch, const psd_matrix *outputs)
{
    for (size_t s = 0; s < batch->slot_count; s++) {
        for (size_t bag = 0; bag < bags_of(&batch->slots[s]); bag++) {
            size_t count;
            term *terms = terms_of(table, batch, &batch->slots[s], bag, &count);
            const float *output = bag_in(table, outputs[s], bag);
            for (uint32_t column = 0; column < table->spec.width; column++) {
                double sum = 0;
                double allowed = 0;
                for (const term *t = terms; t < terms + count; t++) {
                    if (batch->evaluate && !exists(table, t->row))
                        continue;
                    double weight = table->rows[t->row * table->row_doubles + column];
                    sum += t->factor * weight;
                    allowed += fabs(t->factor) * tolerance(table, t->row, WEIGHT_TOLERANCE, weight);
                }
                if (!(fabs(output[column] - sum) <= allowed))
                    FAIL("slot %zu, bag %zu of %zu keys, column %u: pulled %.9g, not %.9g", s, bag,
                         count, column, output[column], sum);
            }
            free(terms);
        }
    }
}

void model_add(model *table, const psd_batch *batch, const psd_matrix *gradients,
               const int32_t *slot_ids)
{
    for (size_t s = 0; s < batch->slot_count; s++) {
        for (size_t bag = 0; bag < bags_of(&batch->slots[s]); bag++) {
            size_t count;
            term *terms = terms_of(table, batch, &batch->slots[s], bag, &count);
            const float *gradient = bag_in(table, gradients[s], bag);
            for (const term *t = terms; t < terms + count; t++) {
                if (!table->held[t->row]++)
                    table->slot_ids[t->row] = slot_ids ? slot_ids[s] : (int32_t)s;
                for (uint32_t column = 0; column < table->spec.width; column++)
                    table->sums[t->row * table->spec.width + column] +=
                        t->factor * gradient[column];
            }
            free(terms);
        }
    }
}

void model_apply(model *table, psd_push_options options)
{
    support_push push = {table->spec.optimizer, table->spec.width, ++table->pushes,
                         options.scale != 0 ? options.scale : 1, options.batch_size};
    for (size_t row = 0; row < table->count; row++) {
        if (!table->held[row])
            continue;
        double *sum = table->sums + row * push.width;
        table->seen[row] += table->held[row];
        if (exists(table, row))
            support_update_row(&push, sum, table->slot_ids[row],
                               table->rows + row * table->row_doubles);
        table->held[row] = 0;
        memset(sum, 0, push.width * sizeof *sum);
    }
}

void model_check_rows(const model *table, test_table real)
{
    test_rows got = get_rows(real, table->keys, table->count);
    size_t existing = 0;
    for (size_t row = 0; row < table->count; row++) {
        existing += exists(table, row);
        if (got.found[row] != exists(table, row))
            FAIL("key %" PRIu64 ", pushed %" PRIu64 " times, %s", table->keys[row],
                 table->seen[row], got.found[row] ? "exists" : "is missing");
        for (size_t i = 0; i < table->row_doubles; i++) {
            bool weight = i < real.width;
            double wanted = exists(table, row) ? table->rows[row * table->row_doubles + i] : 0;
            double value = weight ? got.weights[row * real.width + i]
                                  : got.state[row * real.state_width + i - real.width];
            double base = weight ? WEIGHT_TOLERANCE : STATE_TOLERANCE;
            if (!(fabs(value - wanted) <= tolerance(table, row, base, wanted)))
                FAIL("key %" PRIu64 ", pushed %" PRIu64 " times, has %.9g in float %zu, not %.9g",
                     table->keys[row], table->seen[row], value, i, wanted);
        }
    }
    EQUAL(row_count(real), existing);
    EQUAL(psd_table_pushes(real.handle), table->pushes);
}
