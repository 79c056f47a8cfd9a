#include "bench/check.h"

#include "support/formulas.h"

/* The first term covers the random start of a CTR vector, which the reference lacks. */
static bool close_to(double value, double wanted, double size)
{
    return fabs(value - wanted) <= 2e-4 + 5e-4 * size;
}

static size_t row_doubles(const sample *rows)
{
    return rows->load->spec.width + psd_state_width(&rows->load->spec);
}

static psd_slot host_slot(const sample *rows, size_t batch, size_t slot)
{
    const uint8_t *drawn = rows->batches + batch * rows->load->batch_bytes;
    return slot_of(rows->load, drawn, drawn, slot);
}

/* A pull gives the weights, because it also knows those of a row that does not exist yet. */
static void read_rows(const sample *rows, psd_client *client, float *weights, float *state)
{
    bool found[SAMPLES];
    MUST(psd_get(rows->table, rows->keys, SAMPLES, weights, state, found));
    for (size_t i = 0; i < SAMPLES; i++) {
        if (found[i] == rows->load->options.cold)
            die("key %" PRIu64 " %s before the run", rows->keys[i],
                found[i] ? "exists" : "is absent");
    }
    if (!rows->load->options.cold)
        return;
    size_t bytes = SAMPLES * rows->load->spec.width * sizeof *weights;
    psd_slot slot = {.keys = device_copy_of(client, rows->keys, sizeof rows->keys),
                     .count = SAMPLES};
    psd_batch batch = {.size = sizeof batch, .slots = &slot, .slot_count = 1};
    psd_matrix output = {.data = device_copy_of(client, NULL, bytes)};
    psd_ticket ticket;
    MUST(psd_prefetch(rows->table, &batch, NULL, &ticket));
    MUST(psd_pull(rows->table, ticket, &output, NULL));
    MUST(psd_release(rows->table, ticket));
    MUST(psd_device_copy(client, weights, output.data, bytes, NULL));
    psd_device_free(client, output.data);
    psd_device_free(client, (void *)slot.keys);
}

/* Float `column` of row `row`, in arrays as psd_get fills them. */
static float value_in(const sample *rows, const float *floats, size_t row, size_t column)
{
    size_t width = rows->load->spec.width;
    return column < width
               ? floats[row * width + column]
               : floats[SAMPLES * width + row * (row_doubles(rows) - width) + column - width];
}

void sample_begin(sample *rows, psd_client *client)
{
    /* Keys are taken where they occur, so both hot and cold ones are among them. */
    uint64_t random = 1;
    for (size_t i = 0; i < SAMPLES; i++) {
        psd_slot slot;
        do {
            rows->slots[i] = support_between(&random, 0, rows->load->slot_count - 1);
            slot =
                host_slot(rows, support_between(&random, 0, rows->batch_count - 1), rows->slots[i]);
        } while (!slot.count);
        rows->keys[i] = ((const uint64_t *)slot.keys)[support_between(&random, 0, slot.count - 1)];
    }
    size_t doubles = row_doubles(rows);
    float *floats = allocate(SAMPLES * doubles, sizeof *floats);
    read_rows(rows, client, floats, floats + SAMPLES * rows->load->spec.width);
    rows->rows = allocate(SAMPLES * doubles, sizeof *rows->rows);
    for (size_t i = 0; i < SAMPLES * doubles; i++)
        rows->rows[i] = value_in(rows, floats, i / doubles, i % doubles);
    free(floats);
    rows->pushes_before = psd_table_pushes(rows->table);
}

static void replay_row(void *context, size_t row)
{
    const sample *rows = context;
    const workload *load = rows->load;
    size_t width = load->spec.width;
    psd_matrix gradients = matrix_of(load, rows->gradients, rows->slots[row]);
    support_push push = {load->spec.optimizer, load->spec.width, rows->pushes_before, 1,
                         push_options_of(load).batch_size};
    double *sum = allocate(width, sizeof *sum);
    for (size_t batch = 0; batch < rows->batch_count; batch++) {
        psd_slot slot = host_slot(rows, batch, rows->slots[row]);
        bool held = false;
        for (size_t i = 0, bag = 0; i < slot.count; i++) {
            if (((const uint64_t *)slot.keys)[i] != rows->keys[row])
                continue;
            while (bag_start(&slot, bag + 1) <= i)
                bag++;
            for (size_t column = 0; column < width; column++)
                sum[column] += gradients.data[bag * gradients.stride + column];
            held = true;
        }
        push.number++;
        if (held)
            support_update_row(&push, sum, (int32_t)rows->slots[row],
                               rows->rows + row * row_doubles(rows));
        memset(sum, 0, width * sizeof *sum);
    }
    free(sum);
}

size_t sample_end(sample *rows)
{
    parallel_for(SAMPLES, replay_row, rows);
    size_t doubles = row_doubles(rows);
    float *floats = allocate(SAMPLES * doubles, sizeof *floats);
    MUST(psd_get(rows->table, rows->keys, SAMPLES, floats,
                 floats + SAMPLES * rows->load->spec.width, NULL));
    size_t wrong = 0;
    for (size_t row = 0; row < SAMPLES; row++) {
        for (size_t column = 0; column < doubles; column++) {
            double wanted = rows->rows[row * doubles + column];
            float value = value_in(rows, floats, row, column);
            if (close_to(value, wanted, fabs(wanted)))
                continue;
            fprintf(stderr,
                    "psd-bench: float %zu of key %" PRIu64 " (slot %zu) is %.9g, not %.9g\n",
                    column, rows->keys[row], rows->slots[row], value, wanted);
            wrong++;
            break;
        }
    }
    free(floats);
    free(rows->rows);
    return wrong;
}

size_t check_output(const workload *load, psd_client *client, psd_table *table,
                    const uint8_t *batch, float *output)
{
    size_t width = load->spec.width;
    size_t wrong = 0;
    for (size_t s = 0; s < load->slot_count; s++) {
        psd_slot slot = slot_of(load, batch, batch, s);
        size_t bags = load->options.unpooled ? slot.count : load->options.batch;
        if (!bags)
            continue;
        size_t bag = support_mix(s) % bags;
        size_t count = bag_start(&slot, bag + 1) - bag_start(&slot, bag);
        float *pulled = allocate((count + 1) * width, sizeof *pulled);
        float *weights = pulled + width;
        psd_matrix matrix = matrix_of(load, output, s);
        MUST(psd_device_copy(client, pulled, matrix.data + bag * matrix.stride,
                             width * sizeof *pulled, NULL));
        MUST(psd_get(table, (const uint64_t *)slot.keys + bag_start(&slot, bag), count, weights,
                     NULL, NULL));
        for (size_t column = 0; column < width; column++) {
            double sum = 0;
            double size = 0;
            for (size_t i = 0; i < count; i++) {
                sum += weights[i * width + column];
                size += fabsf(weights[i * width + column]);
            }
            if (close_to(pulled[column], sum, size))
                continue;
            fprintf(stderr, "psd-bench: column %zu of bag %zu (slot %zu) is %.9g, not %.9g\n",
                    column, bag, s, pulled[column], sum);
            wrong++;
            break;
        }
        free(pulled);
    }
    return wrong;
}
