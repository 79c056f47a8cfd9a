/* step.c: pooling and the update, on the CPU. Both are sums of rows in a fixed order. */
#include "cache/cpu/cpu.h"

#define BAG_GRAIN 256
#define POSITION_GRAIN 2048
#define ROWS_AHEAD 16
#define MOST_TERMS 16
#define LANES 8
#define MOST_FIXED_WIDTH 32

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

typedef struct term_list {
    bool started;
    uint32_t count;
    const float *terms[MOST_TERMS];
    float scales[MOST_TERMS];
} term_list;

/* A sum on its way into `out`. One of a FIXED width is kept in registers. The terms of any other
 * wait in a list, so that they can be added a block of columns at a time. Both give the same bits.
 */
typedef struct adder {
    float *out;
    size_t width, vectors; /* the second is 0 unless the width is fixed */
    lanes sums[MOST_FIXED_WIDTH / LANES];
    term_list *list;
} adder;

PSD_INLINE void add_columns(const adder *a, size_t column, size_t vectors)
{
    const term_list *list = a->list;
    lanes sums[LANES];
    lanes *out = (lanes *)(a->out + column);
    for (size_t v = 0; v < vectors; v++)
        sums[v] = list->started ? out[v] : (lanes){0};
    for (uint32_t t = 0; t < list->count; t++)
        for (size_t v = 0; v < vectors; v++)
            sums[v] += ((const lanes *)(list->terms[t] + column))[v] * list->scales[t];
    for (size_t v = 0; v < vectors; v++)
        out[v] = sums[v];
}

PSD_INLINE void adder_settle(adder *a)
{
    for (size_t v = 0; v < a->vectors; v++)
        ((lanes *)a->out)[v] = a->sums[v];
    if (a->vectors)
        return;
    term_list *list = a->list;
    size_t column = 0;
    for (; column + 8 * (size_t)LANES <= a->width; column += 8 * (size_t)LANES)
        add_columns(a, column, 8);
    for (; column + LANES <= a->width; column += LANES)
        add_columns(a, column, 1);
    for (; column < a->width; column++) {
        float sum = list->started ? a->out[column] : 0;
        for (uint32_t t = 0; t < list->count; t++)
            sum += list->terms[t][column] * list->scales[t];
        a->out[column] = sum;
    }
    list->started = true;
    list->count = 0;
}

PSD_INLINE adder adder_of(float *out, uint32_t width, bool fixed, term_list *list)
{
    list->started = false;
    list->count = 0;
    return (adder){out, width, fixed ? width / LANES : 0, .list = list};
}

PSD_INLINE void adder_add(adder *a, const float *term, float scale)
{
    for (size_t v = 0; v < a->vectors; v++)
        a->sums[v] += ((const lanes *)term)[v] * scale;
    if (a->vectors)
        return;
    if (a->list->count == MOST_TERMS)
        adder_settle(a);
    a->list->terms[a->list->count] = term;
    a->list->scales[a->list->count++] = scale;
}

/* Calls loop(..., width, fixed). For a narrow row, a loop's set-up would cost more than its work.
 */
#define WITH_WIDTH(width, loop, ...)                                                               \
    ((width) == 8    ? loop(__VA_ARGS__, 8, true)                                                  \
     : (width) == 16 ? loop(__VA_ARGS__, 16, true)                                                 \
     : (width) == 32 ? loop(__VA_ARGS__, 32, true)                                                 \
                     : loop(__VA_ARGS__, width, false))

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

PSD_INLINE void pool_bag(const job *j, uint32_t bag, float *out, uint32_t width, bool fixed)
{
    const psd_plan *plan = &j->plan;
    term_list list;
    adder a = adder_of(out, width, fixed, &list);
    for (uint32_t use = plan->bag_starts[bag], end = plan->bag_starts[bag + 1]; use < end; use++) {
        uint32_t soon = plan->leaders[PSD_MIN(use + ROWS_AHEAD, j->uses - 1)];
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

PSD_INLINE void pool_loop(const job j, size_t begin, size_t end, uint32_t width, bool fixed)
{
    const psd_plan_slot *slot = j.plan.slots;
    for (uint32_t bag = (uint32_t)begin; bag < end; bag++) {
        while (slot[1].first_bag <= bag)
            slot++;
        const psd_port *port = &j.ports[slot - j.plan.slots];
        float *out = port->data + (size_t)(bag - slot->first_bag) * port->stride;
        if (bag + ROWS_AHEAD / 2 < slot[1].first_bag)
            psd_prefetch_bytes(out + ROWS_AHEAD / 2 * (size_t)port->stride, width * sizeof(float));
        pool_bag(&j, bag, out, width, fixed);
    }
}

PSD_VECTORISED static void pool_bags(void *context, size_t begin, size_t end)
{
    const job *j = context;
    WITH_WIDTH(j->tier.layout.width, pool_loop, *j, begin, end);
}

int psd_cpu_pool_rows(psd_backend *backend, const psd_pass *pass, bool existing_only)
{
    job j = job_of(pass);
    j.existing_only = existing_only;
    psd_pool_run(psd_cpu_pool(backend), pass->head->bag_count, BAG_GRAIN, pool_bags, &j);
    return 0;
}

PSD_INLINE void prefetch_position(const job *j, uint32_t position, uint32_t width, bool fixed)
{
    const uint32_t *leaders = j->plan.sorted_leaders;
    if (position >= j->uses || leaders[position] == j->plan.shape.keys)
        return;
    float scale;
    psd_prefetch_bytes(port_row(j, psd_plan_source_at(&j->plan, position, &scale)),
                       width * sizeof(float));
    if (fixed || leaders[position] != leaders[position - 1]) /* a test costs more than a line */
        psd_prefetch_bytes(row_of(j, leaders[position]), j->tier.stride);
}

PSD_INLINE void sum_run(const job *j, psd_run run, float *sum, float *part, uint32_t width,
                        bool fixed)
{
    const uint32_t bits = psd_piece_bits(width, run.end - run.begin);
    for (psd_run piece = {run.begin, run.begin}; piece.end < run.end;) {
        piece = psd_piece_at(run, bits, piece.end);
        term_list list;
        adder a = adder_of(piece.begin == run.begin ? sum : part, width, fixed, &list);
        for (uint32_t position = piece.begin; position < piece.end; position++) {
            prefetch_position(j, position + ROWS_AHEAD, width, fixed);
            float scale;
            const float *gradient = port_row(j, psd_plan_source_at(&j->plan, position, &scale));
            adder_add(&a, gradient, scale);
        }
        adder_settle(&a);
        for (uint32_t column = 0; piece.begin != run.begin && column < width; column++)
            sum[column] += part[column];
    }
}

/* Takes the runs that start among these sorted positions. */
PSD_INLINE void update_loop(const job j, size_t begin, size_t end, uint32_t width, bool fixed)
{
    psd_rule rule = *j.rule;
    rule.width = width;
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
        sum_run(&j, run, sum, part, width, fixed);
        psd_sums sums = {.uses = run.end - run.begin};
        if (psd_needs_slot(rule.kind)) {
            float scale;
            uint32_t source = psd_plan_source_at(&j.plan, run.begin, &scale);
            sums.slot_id = j.ports[source >> j.bag_bits].slot_id;
            sums.key = j.plan.keys[leader];
        }
        if (!psd_rule_apply(&rule, &sums, sum, row_of(&j, leader)))
            __atomic_fetch_add(j.skipped, 1, __ATOMIC_RELAXED);
    }
}

PSD_VECTORISED static void update_runs(void *context, size_t begin, size_t end)
{
    const job *j = context;
    WITH_WIDTH(j->rule->width, update_loop, *j, begin, end);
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
