/* scenario.c: draws a scenario from its seed. */
#include "tests/library/scenario.h"

#define PICK(random, ...)                                                                          \
    pick(random, (const double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__})))

enum {
    TICKET_FLOATS = 12000,     /* in a ticket's outputs */
    TICKET_WORK = 600000,      /* keys times width, in the rare large ticket */
    MAX_TICKET_KEYS = 20000,   /* likewise */
    TICKET_BYTES = 1200 * 1024 /* the most that a ticket takes of either arena */
};

/* A table's keys lie on both sides of these, so they include 0, 2^63 - 1, 2^63 and 2^64 - 1. */
static const uint64_t bases[] = {0, UINT64_C(0x243f6a8885a308d3), UINT64_C(1) << 63};

typedef struct maker {
    uint64_t random;
    scenario *job;
    scenario_table *table;
    int64_t ids;       /* around each base */
    size_t *last_turn; /* for each key, the last turn that drew it, from 1 */
    size_t turn, distinct;
} maker;

static double pick(uint64_t *random, const double *choices, size_t count)
{
    return choices[support_between(random, 0, count - 1)];
}

/* Aligned to `unit` and, half of the time, to nothing more. */
static void *take(maker *m, arena *from, size_t count, size_t unit)
{
    size_t start = (from->used + 63) / 64 * 64;
    if (support_one_in(&m->random, 2))
        start += unit * support_between(&m->random, 1, 3);
    from->used = start + count * unit;
    return from->bytes + start;
}

static void store(void *array, size_t index, bool narrow, uint64_t value)
{
    if (narrow)
        ((uint32_t *)array)[index] = (uint32_t)value;
    else
        ((uint64_t *)array)[index] = value;
}

static float signed_fraction(maker *m)
{
    return (float)(2 * support_fraction(&m->random) - 1);
}

/* The settings keep every update well conditioned, so that float32 can follow float64. */
static psd_table_spec draw_spec(uint64_t *random, psd_optimizer_kind kind)
{
    uint32_t width = (uint32_t)PICK(random, 1, 2, 3, 4, 8, 8, 12, 16, 17, 32, 33, 64, 100, 128, 128,
                                    129, 256, 260, 1024, (double)support_between(random, 1, 600));
    psd_table_spec spec = spec_of(kind, kind == PSD_CTR ? width + 3 : width);
    psd_optimizer *optimizer = &spec.optimizer;
    spec.seed = support_random(random);
    spec.admit_after = (uint32_t)PICK(random, 0, 0, 0, 1, 2, 5);
    if (support_one_in(random, 2))
        spec.initializer = (psd_initializer){PSD_INIT_NORMAL, 0.1F, 0.5F};
    else if (support_one_in(random, 4))
        spec.initializer = (psd_initializer){PSD_INIT_CONSTANT, 0.25F, 0};
    spec.has_padding_key = kind == PSD_CTR || support_one_in(random, 2);
    if (kind == PSD_CTR) {
        /* Scores are exact, so that both sides cross the threshold in the same push. */
        optimizer->ctr.nonclick_weight = 0.125;
        optimizer->ctr.threshold = PICK(random, 0, 2, 10);
        optimizer->ctr.vector_range = 1e-6;
        optimizer->ctr.scalar = (psd_ctr_part){0.1, 2, -0.9, 0.8};
        optimizer->ctr.vector = (psd_ctr_part){0.07, 5, -0.25, 0.3};
        return spec;
    }
    if (spec.has_padding_key)
        spec.padding_key = (uint64_t)(int64_t)PICK(random, 0, -1, 3);
    optimizer->rate = PICK(random, 0.05, 0.1);
    if (kind != PSD_SGD)
        optimizer->epsilon = PICK(random, 0.02, 0.1);
    if (kind == PSD_ADAGRAD || kind == PSD_ROWWISE_ADAGRAD) {
        optimizer->initial_accumulator = PICK(random, 0, 0.5);
        optimizer->rate_decay = PICK(random, 0, 0.1);
    }
    if (kind == PSD_ADAM) {
        optimizer->beta1 = PICK(random, 0.9, 0.5);
        optimizer->beta2 = PICK(random, 0.999, 0.9);
    }
    return spec;
}

/* Fills a slot's keys from `begin` to `end`: uniform, skewed, or mostly one. */
static void draw_keys(maker *m, const psd_batch *batch, psd_slot *slot, size_t begin, size_t end)
{
    const psd_table_spec *spec = &m->table->spec;
    size_t base = support_between(&m->random, 0, COUNT_OF(bases) - 1);
    slot->key_add = batch->keys_32                  ? bases[base]
                    : support_one_in(&m->random, 2) ? support_random(&m->random)
                                                    : 0;
    /* A long slot is mostly one key, or the caches would have to hold every row. */
    double skew = end - begin > 200 ? PICK(&m->random, 300, 3000) : PICK(&m->random, 1, 1, 3, 30);
    size_t stride = slot->key_stride ? slot->key_stride : 1;
    for (size_t i = begin; i < end; i++) {
        int64_t rank = (int64_t)(pow(support_fraction(&m->random), skew) * (double)m->ids);
        int64_t id = rank % 2 ? -(rank + 1) / 2 : rank / 2;
        uint64_t key = bases[base] + (uint64_t)id;
        bool pad =
            spec->has_padding_key && (key == spec->padding_key || support_one_in(&m->random, 12));
        store((void *)slot->keys, i * stride, batch->keys_32,
              pad ? spec->padding_key : key - slot->key_add);
        if (slot->weights)
            ((float *)slot->weights)[i * stride] = 2 * signed_fraction(m);
        size_t *last = &m->last_turn[base * (size_t)m->ids + (size_t)rank];
        m->distinct += !pad && *last != m->turn;
        *last = pad ? *last : m->turn;
    }
}

/* Writes the offsets of bags of random lengths, some of them empty, that start at `begin`. */
static size_t draw_offsets(maker *m, const psd_batch *batch, psd_slot *slot, size_t begin,
                           size_t mean_length)
{
    void *offsets = (void *)slot->offsets;
    for (size_t bag = 0; bag < slot->bags; bag++) {
        store(offsets, bag, batch->offsets_32, begin);
        begin +=
            support_one_in(&m->random, 8) ? 0 : support_between(&m->random, 0, 2 * mean_length);
    }
    if (!batch->no_last_offset)
        store(offsets, slot->bags, batch->offsets_32, begin);
    return begin;
}

static void draw_pooling(maker *m, psd_slot *slot, const float *weights)
{
    /* What fractions of shows and clicks do to a CTR row's threshold is a matter of rounding. */
    if (m->table->spec.optimizer.kind == PSD_CTR)
        return;
    if (support_one_in(&m->random, 3))
        slot->pooling = PSD_POOL_MEAN;
    else if (support_one_in(&m->random, 2))
        slot->weights = weights;
}

static void take_keys(maker *m, const psd_batch *batch, psd_slot *slot, const float **weights)
{
    size_t elements = slot->count * (slot->key_stride ? slot->key_stride : 1);
    slot->keys = take(m, &m->job->inputs, elements, batch->keys_32 ? 4 : 8);
    *weights = take(m, &m->job->inputs, elements, sizeof(float));
}

static void draw_separate_slot(maker *m, const psd_batch *batch, psd_slot *slot, size_t bags,
                               size_t mean_length)
{
    if (support_one_in(&m->random, 2)) {
        slot->bags = bags;
        slot->offsets = take(m, &m->job->inputs, bags + 1, batch->offsets_32 ? 4 : 8);
        slot->count = draw_offsets(m, batch, slot, 0, mean_length);
    } else {
        slot->bag_size = support_one_in(&m->random, 3) ? 0 : mean_length;
        slot->count = bags * (slot->bag_size ? slot->bag_size : 1);
    }
    slot->key_stride = (size_t)PICK(&m->random, 0, 0, 1, 2);
    const float *weights;
    take_keys(m, batch, slot, &weights);
    draw_pooling(m, slot, weights);
    draw_keys(m, batch, slot, 0, slot->count);
}

/* Slots that are views of one array of keys, through one array of offsets. */
static void draw_views(maker *m, scenario_ticket *ticket, size_t bags, size_t mean_length)
{
    psd_batch *batch = &ticket->batch;
    size_t unit = batch->offsets_32 ? 4 : 8;
    uint8_t *offsets = take(m, &m->job->inputs, batch->slot_count * bags + 1, unit);
    size_t starts[MAX_BATCH_SLOTS + 1] = {0};
    for (size_t s = 0; s < batch->slot_count; s++) {
        ticket->slots[s] = (psd_slot){.offsets = offsets + s * bags * unit, .bags = bags};
        starts[s + 1] = draw_offsets(m, batch, &ticket->slots[s], starts[s], mean_length);
    }
    psd_slot whole = {.count = starts[batch->slot_count]};
    const float *weights;
    take_keys(m, batch, &whole, &weights);
    batch->key_count = whole.count;
    for (size_t s = 0; s < batch->slot_count; s++) {
        ticket->slots[s].keys = whole.keys;
        ticket->slots[s].count = whole.count;
        draw_pooling(m, &ticket->slots[s], weights);
        draw_keys(m, batch, &ticket->slots[s], starts[s], starts[s + 1]);
    }
}

/* Either one array of [bag][slot][width], or an array for each slot, perhaps with gaps. */
static span take_matrices(maker *m, arena *from, const size_t *bags, size_t slots, bool same_bags,
                          psd_matrix *matrices)
{
    size_t start = from->used;
    size_t width = m->table->spec.width;
    if (same_bags && support_one_in(&m->random, 2)) {
        float *all = take(m, from, bags[0] * slots * width + slots * width, sizeof(float));
        for (size_t s = 0; s < slots; s++)
            matrices[s] = (psd_matrix){all + s * width, slots * width};
    } else {
        for (size_t s = 0; s < slots; s++) {
            size_t gap = (size_t)PICK(&m->random, 0, 0, 1, 4);
            matrices[s].data = take(m, from, bags[s] * (width + gap), sizeof(float));
            matrices[s].stride = gap ? width + gap : 0;
        }
    }
    return (span){start, from->used - start};
}

static void draw_gradients(maker *m, psd_matrix matrix, size_t bags)
{
    const psd_table_spec *spec = &m->table->spec;
    for (size_t bag = 0; bag < bags; bag++) {
        float *gradient = matrix.data + bag * (matrix.stride ? matrix.stride : spec->width);
        for (uint32_t column = 0; column < spec->width; column++)
            gradient[column] = signed_fraction(m);
        if (spec->optimizer.kind == PSD_CTR) {
            gradient[0] = 1;
            gradient[1] = support_one_in(&m->random, 3) ? 1 : 0;
        }
    }
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static void draw_ticket(maker *m, scenario_ticket *ticket)
{
    uint64_t *random = &m->random;
    size_t width = m->table->spec.width;
    size_t slots = support_between(random, 1, MAX_BATCH_SLOTS);
    bool views = support_one_in(random, 4);
    bool same_bags = views || support_one_in(random, 2);
    bool large = support_one_in(random, 8);
    size_t slot_keys = (large ? smaller(MAX_TICKET_KEYS, TICKET_WORK / width) : 80) / slots;
    size_t most_bags = smaller(slot_keys, TICKET_FLOATS / width / slots + 1);

    psd_batch *batch = &ticket->batch;
    *batch = batch_of(ticket->slots, slots);
    batch->keys_32 = support_one_in(random, 3);
    batch->offsets_32 = support_one_in(random, 2);
    batch->no_last_offset = !views && support_one_in(random, 3);
    batch->evaluate = support_one_in(random, 6);
    ticket->pushed = !batch->evaluate && !support_one_in(random, 8);
    ticket->pulled = !support_one_in(random, 6);

    size_t bags[MAX_BATCH_SLOTS] = {0};
    ticket->key_span.start = m->job->inputs.used;
    for (size_t s = 0; s < slots; s++) {
        bags[s] = support_one_in(random, 16) ? 0 : support_between(random, 1, most_bags);
        bags[s] = same_bags ? bags[0] : bags[s];
        size_t mean_length = slot_keys / (bags[s] ? bags[s] : 1);
        if (!views)
            draw_separate_slot(m, batch, &ticket->slots[s], bags[s], mean_length);
        else if (s == 0)
            draw_views(m, ticket, bags[0], mean_length);
    }
    ticket->key_span.bytes = m->job->inputs.used - ticket->key_span.start;

    ticket->output_span =
        take_matrices(m, &m->job->outputs, bags, slots, same_bags, ticket->outputs);
    ticket->gradient_span =
        take_matrices(m, &m->job->inputs, bags, slots, same_bags, ticket->gradients);
    int32_t *slot_ids = NEW(int32_t, slots);
    for (size_t s = 0; s < slots; s++) {
        draw_gradients(m, ticket->gradients[s], bags[s]);
        slot_ids[s] = (int32_t)support_between(random, 0, 9) * 7;
    }
    if (m->table->spec.optimizer.kind == PSD_CTR && support_one_in(random, 2))
        ticket->slot_ids = slot_ids;
}

static int compare_keys(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static void draw_table(maker *m, psd_optimizer_kind kind)
{
    scenario_table *table = m->table;
    table->spec = draw_spec(&m->random, kind);
    m->ids = (int64_t)PICK(&m->random, 40, 200, table->spec.width > 200 ? 200 : 1000);
    table->key_count = COUNT_OF(bases) * (size_t)m->ids;
    table->keys = NEW(uint64_t, table->key_count);
    for (size_t i = 0; i < table->key_count; i++)
        table->keys[i] = bases[i / (size_t)m->ids] + i % (size_t)m->ids - (size_t)m->ids / 2;
    qsort(table->keys, table->key_count, sizeof *table->keys, compare_keys);
    m->last_turn = NEW(size_t, table->key_count);

    bool changing_rate = support_one_in(&m->random, 3);
    table->rows_needed = 1;
    table->turns = NEW(scenario_turn, m->job->steps);
    for (m->turn = 1; m->turn <= m->job->steps; m->turn++) {
        scenario_turn *turn = &table->turns[m->turn - 1];
        turn->ticket_count = (size_t)PICK(&m->random, 1, 1, 1, 2, 2, MAX_TURN_TICKETS);
        turn->rate = changing_rate ? PICK(&m->random, 0.02, 0.05, 0.2) : 0;
        turn->options = (psd_push_options){
            .size = sizeof turn->options,
            .batch_size = kind == PSD_CTR ? (uint32_t)support_between(&m->random, 1, 4) : 0,
            .scale = (float)PICK(&m->random, 0, 1, 0.3)};
        m->distinct = 0;
        for (size_t t = 0; t < turn->ticket_count; t++)
            draw_ticket(m, &turn->tickets[t]);
        table->rows_needed = m->distinct > table->rows_needed ? m->distinct : table->rows_needed;
    }
}

/* The pages that no ticket takes are never touched. */
static arena make_arena(const scenario *job)
{
    uint8_t *bytes = host_memory(job->steps * job->table_count * TICKET_BYTES + 8 * TICKET_BYTES);
    return (arena){bytes + (64 - (uintptr_t)bytes % 64), 0};
}

scenario *make_scenario(uint64_t seed, size_t steps)
{
    static const char *const names[MAX_TABLES] = {"first", "second", "third"};
    static const char *const kinds[] = {"sgd", "adagrad", "row-wise adagrad", "adam", "ctr"};
    scenario *job = NEW(scenario, 1);
    maker m = {.random = support_mix(seed), .job = job};
    job->seed = seed;
    job->steps = steps;
    job->table_count = (size_t)PICK(&m.random, 1, 1, 2, MAX_TABLES);
    job->inputs = make_arena(job);
    job->outputs = make_arena(job);
    support_format(job->description, "seed %" PRIu64, seed);
    for (size_t t = 0; t < job->table_count; t++) {
        size_t kind = (seed + 2 * t) % COUNT_OF(kinds);
        m.table = &job->tables[t];
        m.table->name = names[t];
        draw_table(&m, (psd_optimizer_kind)kind);
        size_t length = strlen(job->description);
        snprintf(job->description + length, sizeof job->description - length,
                 ", %s of width %u admitting after %u", kinds[kind], m.table->spec.width,
                 m.table->spec.admit_after);
    }
    return job;
}
