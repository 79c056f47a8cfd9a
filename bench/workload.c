#include "bench/workload.h"

const char *const workload_names[WORKLOADS] = {"multihot", "onehot", "narrow", "small"};

/* MLPerf DLRM's features: their rows, capped at ten million, and their keys in a bag. */
static const struct {
    uint32_t rows, bag_size;
} dlrm[] = {{10000000, 3},   {39060, 2},     {17295, 1},   {7424, 2},  {20265, 6},
            {3, 1},          {7122, 1},      {1543, 1},    {63, 1},    {10000000, 7},
            {3067956, 3},    {405282, 8},    {10, 1},      {2209, 6},  {11938, 9},
            {155, 5},        {4, 1},         {976, 1},     {14, 1},    {10000000, 12},
            {10000000, 100}, {10000000, 27}, {590152, 10}, {12973, 3}, {108, 1},
            {36, 1}};

static const struct {
    uint32_t batch, width;
} shapes[WORKLOADS] = {{8192, 128}, {16384, 128}, {4096, 8}, {1024, 32}};

enum { NARROW_ROWS = 500000, NARROW_BAG = 4, SLOT_SHIFT = 40, COLD_SHIFT = 48, GRAIN = 1 << 16 };

static size_t aligned(size_t bytes)
{
    return (bytes + 255) / 256 * 256;
}

workload make_workload(workload_options options)
{
    options.batch = options.batch ? options.batch : shapes[options.kind].batch;
    options.width = options.width ? options.width : shapes[options.kind].width;
    workload load = {.options = options, .varying_bags = options.kind == NARROW};
    load.slot_count = load.varying_bags ? MAX_SLOTS : COUNT_OF(dlrm);
    for (size_t s = 0; s < load.slot_count; s++) {
        workload_slot *slot = &load.slots[s];
        slot->rows =
            (uint64_t)ceil((load.varying_bags ? NARROW_ROWS : dlrm[s].rows) * options.scale);
        slot->bag_size = load.varying_bags          ? NARROW_BAG
                         : options.kind == MULTIHOT ? dlrm[s].bag_size
                                                    : 1;
        slot->keys_at = load.batch_bytes;
        load.batch_bytes += aligned(options.batch * slot->bag_size * sizeof(uint64_t));
        slot->offsets_at = load.batch_bytes;
        load.batch_bytes += load.varying_bags ? aligned((options.batch + 1) * sizeof(int32_t)) : 0;
        slot->first_bag = load.output_rows;
        load.output_rows += options.batch * (options.unpooled ? slot->bag_size : 1);
        load.rows += slot->rows;
    }
    load.spec = (psd_table_spec){.size = sizeof load.spec,
                                 .width = options.width,
                                 .initializer = {PSD_INIT_UNIFORM, -0.05F, 0.05F}};
    psd_optimizer *optimizer = &load.spec.optimizer;
    MUST(psd_optimizer_defaults(options.optimizer, optimizer));
    if (options.optimizer == PSD_CTR) {
        /* Exact scores, so that the check creates each vector in the same step. */
        optimizer->ctr.nonclick_weight = 0.125;
    } else {
        optimizer->rate = 0.01;
        optimizer->epsilon = options.optimizer == PSD_SGD ? 0 : 1e-8;
    }
    return load;
}

uint64_t key_of(size_t slot, uint64_t index)
{
    return support_mix((uint64_t)slot << SLOT_SHIFT | index);
}

typedef struct drawing {
    const workload *load;
    uint64_t first;
    uint8_t *batches;
} drawing;

/* Ranks come from the inverse of the continuous Zipf distribution over [1, rows + 1). */
static void draw_slot(void *context, size_t item)
{
    const drawing *job = context;
    const workload *load = job->load;
    const workload_options *options = &load->options;
    size_t s = item % load->slot_count;
    const workload_slot *slot = &load->slots[s];
    uint64_t number = job->first + item / load->slot_count;
    uint8_t *batch = job->batches + item / load->slot_count * load->batch_bytes;
    uint64_t random = support_mix(number * MAX_SLOTS + s);

    size_t count = options->batch * slot->bag_size;
    if (load->varying_bags) {
        int32_t *offsets = (int32_t *)(batch + slot->offsets_at);
        offsets[0] = 0;
        for (size_t bag = 0; bag < options->batch; bag++)
            offsets[bag + 1] = offsets[bag] + (int32_t)support_between(&random, 0, slot->bag_size);
        count = (size_t)offsets[options->batch];
    }
    uint64_t *keys = (uint64_t *)(batch + slot->keys_at);
    double end = (double)slot->rows + 1;
    double power = 1 - options->skew;
    double range = pow(end, power) - 1;
    uint64_t shift = slot->rows - number * options->drift % slot->rows;
    uint64_t novelty = options->cold ? (number + 1) << COLD_SHIFT : 0;
    for (size_t i = 0; i < count; i++) {
        double u = support_fraction(&random);
        double place = power == 0 ? pow(end, u) : pow(range * u + 1, 1 / power);
        uint64_t index = smaller(slot->rows - 1, (uint64_t)place - 1) + shift;
        keys[i] = key_of(s, (index < slot->rows ? index : index - slot->rows) | novelty);
    }
}

void draw_batches(const workload *load, uint64_t first, size_t count, uint8_t *batches)
{
    parallel_for(count * load->slot_count, draw_slot, &(drawing){load, first, batches});
}

psd_slot slot_of(const workload *load, const uint8_t *drawn, const uint8_t *copy, size_t slot)
{
    const workload_slot *shape = &load->slots[slot];
    size_t bags = load->options.batch;
    psd_slot result = {.keys = copy + shape->keys_at, .count = bags * shape->bag_size};
    if (load->varying_bags)
        result.count = (size_t)((const int32_t *)(drawn + shape->offsets_at))[bags];
    if (load->options.unpooled)
        return result;
    if (load->varying_bags) {
        result.offsets = copy + shape->offsets_at;
        result.bags = bags;
    } else {
        result.bag_size = shape->bag_size;
    }
    return result;
}

size_t bag_start(const psd_slot *slot, size_t bag)
{
    return slot->offsets ? (size_t)((const int32_t *)slot->offsets)[bag]
                         : bag * larger(slot->bag_size, 1);
}

psd_matrix matrix_of(const workload *load, float *all, size_t slot)
{
    size_t width = load->spec.width;
    if (load->options.unpooled)
        return (psd_matrix){all + load->slots[slot].first_bag * width, width};
    return (psd_matrix){all + slot * width, load->slot_count * width};
}

typedef struct gradient_job {
    const psd_table_spec *spec;
    size_t rows;
    float *gradients;
} gradient_job;

enum { GRADIENT_ROWS = 1024 };

static void draw_gradient_rows(void *context, size_t part)
{
    const gradient_job *job = context;
    uint64_t random = support_mix(~part);
    for (size_t r = part * GRADIENT_ROWS; r < smaller(job->rows, (part + 1) * GRADIENT_ROWS); r++) {
        float *row = job->gradients + r * job->spec->width;
        for (size_t column = 0; column < job->spec->width; column++)
            row[column] = (float)(2 * support_fraction(&random) - 1);
        if (job->spec->optimizer.kind == PSD_CTR) {
            row[0] = 1;
            row[1] = support_one_in(&random, 4) ? 1 : 0;
        }
    }
}

float *draw_gradients(const psd_table_spec *spec, size_t rows)
{
    gradient_job job = {spec, rows, allocate(rows, spec->width * sizeof(float))};
    parallel_for(rows / GRADIENT_ROWS + 1, draw_gradient_rows, &job);
    return job.gradients;
}

psd_push_options push_options_of(const workload *load)
{
    /* The gradients are not those of a mean, so a CTR row has no batch size to undo. */
    return (psd_push_options){.size = sizeof(psd_push_options),
                              .batch_size = load->spec.optimizer.kind == PSD_CTR};
}

/* A bijection of the numbers below `count`: one of the next power of two, repeated until it fits.
 */
static uint64_t shuffled(uint64_t value, uint64_t count)
{
    int bits = 64 - __builtin_clzll(count);
    uint64_t mask = (UINT64_C(1) << bits) - 1;
    do {
        for (int round = 0; round < 3; round++) {
            value = (value + 1) * SUPPORT_GOLDEN & mask;
            value ^= value >> (bits + 1) / 2;
        }
    } while (value >= count);
    return value;
}

typedef struct listing {
    const workload *load;
    uint64_t *keys;
} listing;

static void list_keys(void *context, size_t part)
{
    const listing *job = context;
    const workload *load = job->load;
    uint64_t index = part * GRAIN;
    size_t slot = 0;
    for (uint64_t row = index; row < smaller(load->rows, (part + 1) * GRAIN); row++, index++) {
        while (index >= load->slots[slot].rows)
            index -= load->slots[slot++].rows;
        job->keys[shuffled(row, load->rows)] = key_of(slot, index);
    }
}

void create_rows(const workload *load, psd_client *client, psd_table *table, size_t batch_keys)
{
    /* Keys share gradients in bags, which keeps that array small. */
    enum { BAG = 64, IN_FLIGHT = 3 };
    listing job = {load, allocate(load->rows, sizeof(uint64_t))};
    parallel_for(load->rows / GRAIN + 1, list_keys, &job);
    uint64_t *keys = device_copy_of(client, job.keys, load->rows * sizeof *keys);
    free(job.keys);
    size_t bags = larger(batch_keys / BAG, BAG);
    float *drawn = draw_gradients(&load->spec, bags);
    float *gradients = device_copy_of(client, drawn, bags * load->spec.width * sizeof *drawn);
    free(drawn);

    const psd_matrix matrices[] = {{.data = gradients}, {.data = gradients}};
    psd_push_options options = push_options_of(load);
    psd_ticket tickets[IN_FLIGHT];
    size_t batches = (load->rows + batch_keys - 1) / batch_keys;
    for (size_t pushed = 0, fetched = 0; pushed < batches; pushed++) {
        for (; fetched < smaller(batches, pushed + IN_FLIGHT); fetched++) {
            size_t count = smaller(batch_keys, load->rows - fetched * batch_keys);
            const uint64_t *first = keys + fetched * batch_keys;
            psd_slot slots[] = {
                {.keys = first, .count = count % BAG},
                {.keys = first + count % BAG, .count = count / BAG * BAG, .bag_size = BAG}};
            psd_batch batch = {.size = sizeof batch, .slots = slots, .slot_count = 2};
            MUST(psd_prefetch(table, &batch, NULL, &tickets[fetched % IN_FLIGHT]));
        }
        psd_gradient gradient = {.ticket = tickets[pushed % IN_FLIGHT], .slots = matrices};
        MUST(psd_push(table, &gradient, 1, &options, NULL));
    }
    support_stream_wait(support_stream_default(psd_device(client)));
    psd_device_free(client, keys);
    psd_device_free(client, gradients);
}
