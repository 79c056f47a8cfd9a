/* step.c: pooling and the update, on the CPU. Both are sums of rows in a fixed order. */
#include "cache/cpu/cpu.h"

#define BAG_GRAIN 256
#define POSITION_GRAIN 2048
#define MOST_TERMS 16
#define LANES 8

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

/* A sum on its way into `out`. Terms wait in a list so that they can be added in registers. */
typedef struct adder {
    float *out;
    size_t width;
    bool started;
    uint32_t count;
    const float *terms[MOST_TERMS];
    float scales[MOST_TERMS];
} adder;

PSD_INLINE void add_columns(const adder *a, size_t column, size_t vectors)
{
    lanes sums[LANES];
    lanes *out = (lanes *)(a->out + column);
    for (size_t v = 0; v < vectors; v++)
        sums[v] = a->started ? out[v] : (lanes){0};
    for (uint32_t t = 0; t < a->count; t++)
        for (size_t v = 0; v < vectors; v++)
            sums[v] += ((const lanes *)(a->terms[t] + column))[v] * a->scales[t];
    for (size_t v = 0; v < vectors; v++)
        out[v] = sums[v];
}

PSD_INLINE void adder_settle(adder *a)
{
    size_t column = 0;
    for (; column + 8 * (size_t)LANES <= a->width; column += 8 * (size_t)LANES)
        add_columns(a, column, 8);
    for (; column + 4 * (size_t)LANES <= a->width; column += 4 * (size_t)LANES)
        add_columns(a, column, 4);
    for (; column + LANES <= a->width; column += LANES)
        add_columns(a, column, 1);
    for (; column < a->width; column++) {
        float sum = a->started ? a->out[column] : 0;
        for (uint32_t t = 0; t < a->count; t++)
            sum += a->terms[t][column] * a->scales[t];
        a->out[column] = sum;
    }
    a->started = true;
    a->count = 0;
}

PSD_INLINE void adder_start(adder *a, float *out, size_t width)
{
    a->out = out;
    a->width = width;
    a->started = false;
    a->count = 0;
}

PSD_INLINE void adder_add(adder *a, const float *term, float scale)
{
    if (a->count == MOST_TERMS)
        adder_settle(a);
    a->terms[a->count] = term;
    a->scales[a->count++] = scale;
}

typedef struct job {
    psd_plan plan;
    psd_tier tier;
    const psd_port *ports;
    uint32_t uses, bag_bits;
    bool existing_only;
    const psd_rule *rule;
    uint64_t *skipped;
} job;

static job job_of(const psd_pass *pass)
{
    return (job){.plan = *pass->plan,
                 .tier = *pass->tier,
                 .ports = pass->ports,
                 .uses = pass->head->report.uses,
                 .bag_bits = pass->head->bag_bits};
}

PSD_INLINE float *row_of(const job *j, uint32_t leader)
{
    return (float *)psd_tier_row(&j->tier, j->plan.places[leader]);
}

PSD_INLINE float *port_row(const job *j, uint32_t source)
{
    const psd_port *port = &j->ports[source >> j->bag_bits];
    return port->data + (size_t)(source & ((1U << j->bag_bits) - 1)) * port->stride;
}

PSD_INLINE void pool_bag(const job *j, uint32_t bag, float *out)
{
    const psd_plan *plan = &j->plan;
    const size_t width = j->tier.layout.width;
    adder a;
    adder_start(&a, out, width);
    for (uint32_t use = plan->bag_starts[bag]; use < plan->bag_starts[bag + 1]; use++) {
        uint32_t soon = plan->leaders[PSD_MIN(use + PSD_CPU_AHEAD, j->uses - 1)];
        if (soon != plan->shape.keys)
            psd_prefetch_bytes(row_of(j, soon), width * sizeof(float));
        if (plan->leaders[use] == plan->shape.keys)
            continue;
        const float *row = row_of(j, plan->leaders[use]);
        if (!j->existing_only || psd_row_tail_of(j->tier.layout, row)->flags & PSD_ROW_EXISTS)
            adder_add(&a, row, plan->scales ? plan->scales[use] : 1);
    }
    adder_settle(&a);
}

PSD_VECTORISED static void pool_bags(void *context, size_t begin, size_t end)
{
    const job j = *(const job *)context;
    const psd_plan_slot *slot = j.plan.slots;
    for (uint32_t bag = (uint32_t)begin; bag < end; bag++) {
        while (slot[1].first_bag <= bag)
            slot++;
        const psd_port *port = &j.ports[slot - j.plan.slots];
        float *out = port->data + (size_t)(bag - slot->first_bag) * port->stride;
        if (bag + PSD_CPU_AHEAD / 2 < slot[1].first_bag)
            psd_prefetch_bytes(out + PSD_CPU_AHEAD / 2 * (size_t)port->stride,
                               j.tier.layout.width * sizeof(float));
        pool_bag(&j, bag, out);
    }
}

int psd_cpu_pool_rows(psd_backend *backend, const psd_pass *pass, bool existing_only)
{
    job j = job_of(pass);
    j.existing_only = existing_only;
    psd_pool_run(psd_cpu_pool(backend), pass->head->bag_count, BAG_GRAIN, pool_bags, &j);
    return 0;
}

PSD_INLINE void prefetch_position(const job *j, uint32_t position)
{
    const uint32_t *leaders = j->plan.sorted_leaders;
    if (position >= j->uses || leaders[position] == j->plan.shape.keys)
        return;
    float scale;
    psd_prefetch_bytes(port_row(j, psd_plan_source_at(&j->plan, position, &scale)),
                       j->tier.layout.width * sizeof(float));
    if (leaders[position] != leaders[position - 1])
        psd_prefetch_bytes(row_of(j, leaders[position]), j->tier.stride);
}

PSD_INLINE void sum_run(const job *j, psd_run run, float *sum, float *part)
{
    const uint32_t width = j->tier.layout.width;
    const uint32_t bits = psd_piece_bits(width, run.end - run.begin);
    for (psd_run piece = {run.begin, run.begin}; piece.end < run.end;) {
        piece = psd_piece_at(run, bits, piece.end);
        adder a;
        adder_start(&a, piece.begin == run.begin ? sum : part, width);
        for (uint32_t position = piece.begin; position < piece.end; position++) {
            prefetch_position(j, position + PSD_CPU_AHEAD);
            float scale;
            const float *gradient = port_row(j, psd_plan_source_at(&j->plan, position, &scale));
            adder_add(&a, gradient, scale);
        }
        adder_settle(&a);
        for (uint32_t column = 0; piece.begin != run.begin && column < width; column++)
            sum[column] += part[column];
    }
}

PSD_INLINE bool update_row(const psd_rule *rule, psd_sums *sums, float *sum, float *row)
{
    switch (rule->kind) {
    case PSD_SGD:
        return psd_row_update(PSD_SGD, rule, sums, sum, row);
    case PSD_ADAGRAD:
        return psd_row_update(PSD_ADAGRAD, rule, sums, sum, row);
    case PSD_ROWWISE_ADAGRAD:
        return psd_row_update(PSD_ROWWISE_ADAGRAD, rule, sums, sum, row);
    case PSD_ADAM:
        return psd_row_update(PSD_ADAM, rule, sums, sum, row);
    default:
        return psd_row_update(PSD_CTR, rule, sums, sum, row);
    }
}

/* Takes the runs that start among these sorted positions. */
PSD_VECTORISED static void update_runs(void *context, size_t begin, size_t end)
{
    const job j = *(const job *)context;
    float sum[PSD_MAX_WIDTH] __attribute__((aligned(PSD_CACHE_LINE)));
    float part[PSD_MAX_WIDTH] __attribute__((aligned(PSD_CACHE_LINE)));
    for (uint32_t position = (uint32_t)begin; position < end;) {
        uint32_t leader = j.plan.sorted_leaders[position];
        if (leader == j.plan.shape.keys)
            return;
        psd_run run = j.plan.runs[leader];
        position = run.end;
        if (run.begin < begin)
            continue;
        sum_run(&j, run, sum, part);
        psd_sums sums = {.uses = run.end - run.begin};
        if (j.rule->kind == PSD_CTR) {
            float scale;
            uint32_t source = psd_plan_source_at(&j.plan, run.begin, &scale);
            sums.slot_id = j.ports[source >> j.bag_bits].slot_id;
            sums.key = j.plan.keys[leader];
        }
        if (!update_row(j.rule, &sums, sum, row_of(&j, leader)))
            __atomic_fetch_add(j.skipped, 1, __ATOMIC_RELAXED);
    }
}

int psd_cpu_update(psd_backend *backend, const psd_pass *pass, const psd_rule *rule,
                   uint64_t *skipped)
{
    job j = job_of(pass);
    j.rule = rule;
    j.skipped = skipped;
    psd_pool_run(psd_cpu_pool(backend), j.uses, POSITION_GRAIN, update_runs, &j);
    return 0;
}
