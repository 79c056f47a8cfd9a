/* step.c: pooling and the update, on the CPU. Both are sums of rows in a fixed order.
 *
 * The addresses of the terms are worked out a window at a time. That keeps the loops that add them
 * short, and lets those ask for memory well ahead. */
#include "cache/cpu/group.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define TASKS_PER_THREAD 6
#define LEAST_TASK_FLOATS 32768
#define TERM_BYTES_AHEAD 16384 /* most terms are repeats, so this is further than for rows */
#define ROW_BYTES_AHEAD 4096
#define MOST_AHEAD 96
#define WINDOW 1024
#define MOST_AT_ONCE 4
#define ZERO_TERM (WINDOW + MOST_AHEAD + MOST_AT_ONCE)
#define STREAM_BYTES ((size_t)64 << 20) /* an output this large would not stay in the caches */
#define LANES 8
#define MOST_VECTORS 8

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

static float zeros[3 * PSD_MAX_WIDTH + 2]; /* never written; also a row that does not exist */

typedef struct job {
    psd_plan plan;
    psd_tier tier;
    const psd_port *ports;
    uint32_t distinct, bag_bits;
    uint32_t terms_ahead, rows_ahead;
    bool existing_only;
    const psd_rule *rule; /* NULL: the rows become the sums */
    uint64_t *skipped;
} job;

/* What is known when a loop is compiled. */
typedef struct form {
    bool of_gradients; /* by sorted position; or else the terms are rows, by use */
    bool fixed;        /* the width is known too */
    uint32_t width;
} form;

typedef struct window {
    psd_run held;   /* it has further terms, only to prefetch */
    uint32_t limit; /* the end of the task's terms */
    size_t ahead;
    const float *terms[ZERO_TERM + 1];
    float scales[ZERO_TERM + 1];
} window;

static job job_of(const psd_pass *pass)
{
    const uint32_t bytes = pass->tier->layout.width * (uint32_t)sizeof(float);
    return (job){.plan = *pass->plan,
                 .tier = *pass->tier,
                 .ports = pass->ports,
                 .distinct = pass->head->report.distinct,
                 .bag_bits = pass->head->bag_bits,
                 .terms_ahead = PSD_MIN(TERM_BYTES_AHEAD / bytes, MOST_AHEAD),
                 .rows_ahead = PSD_MIN(ROW_BYTES_AHEAD / pass->tier->stride + 1, PSD_CPU_AHEAD)};
}

PSD_INLINE float *row_of(const job *j, uint32_t leader)
{
    return (float *)psd_tier_row(&j->tier, j->plan.places[leader]);
}

PSD_INLINE float *port_row(const psd_port *port, uint32_t bag)
{
    return port->data + (size_t)bag * port->stride;
}

PSD_INLINE void list_gradients(const job *j, window *w, uint32_t count)
{
    for (uint32_t i = 0, first = w->held.begin; i < count; i++) {
        uint32_t source = psd_plan_source_at(&j->plan, first + i, &w->scales[i]);
        w->terms[i] =
            port_row(&j->ports[source >> j->bag_bits], source & ((1U << j->bag_bits) - 1));
    }
}

PSD_INLINE void zero_if_absent(const job *j, window *w, size_t i)
{
    const bool exists = psd_row_tail_of(j->tier.layout, w->terms[i])->flags & PSD_ROW_EXISTS;
    w->terms[i] = exists ? w->terms[i] : zeros;
    w->scales[i] = exists ? w->scales[i] : 1;
}

PSD_INLINE void list_rows(const job *j, window *w, uint32_t count)
{
    const psd_plan *plan = &j->plan;
    for (uint32_t i = 0, first = w->held.begin; i < count; i++) {
        const uint32_t leader = plan->leaders[first + i];
        const bool padding = leader == plan->shape.keys;
        w->terms[i] = padding ? zeros : row_of(j, leader);
        w->scales[i] = padding || !plan->scales ? 1 : plan->scales[first + i];
    }
    if (j->existing_only)
        PSD_STAGGER(i, 0, count, psd_prefetch_line(psd_row_tail_of(j->tier.layout, w->terms[i])),
                    zero_if_absent(j, w, i))
}

PSD_INLINE void window_advance(const job *j, window *w, form f)
{
    const uint32_t first = w->held.end;
    const uint32_t count = PSD_MIN(WINDOW + j->terms_ahead, w->limit - first);
    w->held = (psd_run){first, first + PSD_MIN(count, WINDOW)};
    if (f.of_gradients)
        list_gradients(j, w, count);
    else
        list_rows(j, w, count);
    for (uint32_t i = count; i < PSD_MIN(count, WINDOW) + j->terms_ahead + MOST_AT_ONCE; i++)
        w->terms[i] = zeros;
    const uint32_t *list = f.of_gradients ? j->plan.sorted_tags : j->plan.leaders;
    for (uint32_t soon = first + count; soon < PSD_MIN(first + 2 * count, w->limit);
         soon += PSD_CACHE_LINE / sizeof *list)
        psd_prefetch_line(list + soon);
}

PSD_INLINE void window_open(const job *j, window *w, psd_run terms, form f)
{
    w->held = (psd_run){terms.begin, terms.begin};
    w->limit = terms.end;
    w->ahead = j->terms_ahead;
    w->terms[ZERO_TERM] = zeros;
    w->scales[ZERO_TERM] = 0;
    window_advance(j, w, f);
    for (size_t i = 0; i < w->ahead; i++)
        psd_prefetch_bytes(w->terms[i], f.width * sizeof(float));
}

/* The narrowest rows are added several at once, padded with zeros: most sums are short, and a
 * mispredicted end of the loop would cost more than those. */
PSD_INLINE void add_vectors(const window *w, psd_run terms, form f, size_t column, size_t vectors,
                            const float *start, lanes *sums)
{
    const uint32_t at_once = f.fixed && f.width <= 2 * LANES ? MOST_AT_ONCE : 1;
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; v++)
        sums[v] = ((const lanes *)(start + column))[v];
    do {
#pragma GCC unroll 4
        for (uint32_t k = 0; k < at_once; k++, terms.begin++) {
            const uint32_t t = terms.begin < terms.end ? terms.begin : ZERO_TERM;
            psd_prefetch_bytes(w->terms[terms.begin + w->ahead] + column, vectors * sizeof(lanes));
#pragma GCC unroll 8
            for (size_t v = 0; v < vectors; v++)
                sums[v] += ((const lanes *)(w->terms[t] + column))[v] * w->scales[t];
        }
    } while (terms.begin < terms.end);
}

/* Takes as many blocks of so many vectors as fit, and returns the column after them. */
PSD_INLINE size_t add_blocks(const window *w, psd_run terms, form f, size_t column, size_t vectors,
                             const float *start, float *out)
{
    for (; column + vectors * LANES <= f.width; column += vectors * LANES) {
        lanes sums[MOST_VECTORS];
        add_vectors(w, terms, f, column, vectors, start, sums);
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; v++)
            ((lanes *)(out + column))[v] = sums[v];
    }
    return column;
}

/* out = start + these of the window's terms. The two may be the same. */
PSD_INLINE void add_terms(const window *w, psd_run terms, form f, const float *start, float *out)
{
    if (f.fixed) {
        add_blocks(w, terms, f, 0, f.width / LANES, start, out);
    } else if (f.width >= LANES) {
        lanes last = {0}; /* which overlaps the whole vectors */
        if (f.width % LANES)
            add_vectors(w, terms, f, f.width - LANES, 1, start, &last);
        size_t column = add_blocks(w, terms, f, 0, MOST_VECTORS, start, out);
        column = add_blocks(w, terms, f, column, 2, start, out);
        add_blocks(w, terms, f, column, 1, start, out);
        if (f.width % LANES)
            *(lanes *)(out + f.width - LANES) = last;
    } else {
        for (uint32_t t = terms.begin; t < terms.end; t++)
            psd_prefetch_bytes(w->terms[t + w->ahead], f.width * sizeof(float));
        for (size_t column = 0; column < f.width; column++) {
            float sum = start[column];
            for (uint32_t t = terms.begin; t < terms.end; t++)
                sum += w->terms[t][column] * w->scales[t];
            out[column] = sum;
        }
    }
}

/* Each call's terms follow the last one's. */
PSD_INLINE void sum_terms(const job *j, window *w, psd_run terms, form f, float *out)
{
    const float *start = zeros;
    for (; __builtin_expect(terms.end > w->held.end, 0); start = out) {
        add_terms(w, (psd_run){terms.begin - w->held.begin, WINDOW}, f, start, out);
        terms.begin = w->held.end;
        window_advance(j, w, f);
    }
    add_terms(w, (psd_run){terms.begin - w->held.begin, terms.end - w->held.begin}, f, start, out);
}

/* For a narrow row, the set-up of loops over its columns would cost more than their work. */
#define WITH_WIDTH(loop, j, begin, end, of_gradients)                                              \
    switch ((j)->tier.layout.width) {                                                              \
    case 8:                                                                                        \
        loop(*(j), begin, end, (form){of_gradients, true, 8});                                     \
        break;                                                                                     \
    case 16:                                                                                       \
        loop(*(j), begin, end, (form){of_gradients, true, 16});                                    \
        break;                                                                                     \
    case 32:                                                                                       \
        loop(*(j), begin, end, (form){of_gradients, true, 32});                                    \
        break;                                                                                     \
    default:                                                                                       \
        loop(*(j), begin, end, (form){of_gradients, false, (j)->tier.layout.width});               \
    }

/* The work is a list of `rows`: each sum's terms, and then its result. A task takes the sums that
 * start in its part of that. */
static void run_tasks(psd_backend *backend, size_t rows, psd_loop_body *body, job *j)
{
    psd_pool *pool = psd_cpu_pool(backend);
    size_t share = psd_div_up(rows, TASKS_PER_THREAD * (size_t)psd_pool_threads(pool));
    size_t least = PSD_MIN(LEAST_TASK_FLOATS / j->tier.layout.width, WINDOW);
    psd_pool_run(pool, rows, PSD_MAX(share, least), body, j);
}

/* Pools bags of one port past the caches, which saves reading the lines that it overwrites. Returns
 * the bag after those that it took: none, unless the rows are whole lines of a large output. */
PSD_INLINE uint32_t stream_bags(const job *j, window *w, psd_port port, uint32_t first,
                                psd_run bags, form f)
{
#ifdef __SSE__
    const size_t bytes = f.width * sizeof(float);
    if (f.fixed || j->plan.head->bag_count * bytes < STREAM_BYTES ||
        ((uintptr_t)port.data | port.stride * sizeof(float) | bytes) % PSD_CACHE_LINE)
        return bags.begin;
    const uint32_t *starts = j->plan.bag_starts;
    float sum[PSD_MAX_WIDTH] __attribute__((aligned(PSD_CACHE_LINE)));
    for (; bags.begin < bags.end; bags.begin++) {
        sum_terms(j, w, (psd_run){starts[bags.begin], starts[bags.begin + 1]}, f, sum);
        float *out = port_row(&port, bags.begin - first);
        for (size_t column = 0; column < f.width; column += sizeof(__m128) / sizeof(float))
            _mm_stream_ps(out + column, _mm_load_ps(sum + column));
    }
    _mm_sfence();
#else
    (void)j, (void)w, (void)port, (void)first, (void)f;
#endif
    return bags.begin;
}

PSD_INLINE void pool_loop(const job j, size_t begin, size_t end, form f)
{
    const uint32_t *starts = j.plan.bag_starts;
    uint32_t bag;
    uint32_t last;
    PSD_BISECT(bag, j.plan.head->bag_count, starts[bag] + bag >= begin);
    PSD_BISECT(last, j.plan.head->bag_count, starts[last] + last >= end);
    window w;
    window_open(&j, &w, (psd_run){starts[bag], starts[last]}, f);
    for (uint32_t s = psd_cpu_slot_of_bag(&j.plan, bag); bag < last; s++) {
        const psd_port port = j.ports[s];
        const uint32_t first = j.plan.slots[s].first_bag;
        const uint32_t stop = PSD_MIN(last, j.plan.slots[s + 1].first_bag);
        for (bag = stream_bags(&j, &w, port, first, (psd_run){bag, stop}, f); bag < stop; bag++) {
            psd_prefetch_bytes(port_row(&port, PSD_MIN(bag + j.rows_ahead, stop - 1) - first),
                               f.width * sizeof(float));
            sum_terms(&j, &w, (psd_run){starts[bag], starts[bag + 1]}, f,
                      port_row(&port, bag - first));
        }
    }
}

PSD_VECTORISED static void pool_bags(void *context, size_t begin, size_t end)
{
    const job *j = context;
    WITH_WIDTH(pool_loop, j, begin, end, false);
}

int psd_cpu_pool_rows(psd_backend *backend, const psd_pass *pass, bool existing_only)
{
    job j = job_of(pass);
    j.existing_only = existing_only;
    run_tasks(backend, (size_t)pass->head->report.uses + pass->head->bag_count, pool_bags, &j);
    return 0;
}

PSD_INLINE void sum_run(const job *j, window *w, psd_run run, form f, float *sum, float *part)
{
    if (__builtin_expect(run.end - run.begin <= 1U << psd_least_piece_bits(f.width), 1)) {
        sum_terms(j, w, run, f, sum);
        return;
    }
    const uint32_t bits = psd_piece_bits(f.width, run.end - run.begin);
    memset(sum, 0, f.width * sizeof *sum);
    for (psd_run piece = {run.begin, run.begin}; piece.end < run.end;) {
        piece = psd_piece_at(run, bits, piece.end);
        sum_terms(j, w, piece, f, part);
        for (uint32_t column = 0; column < f.width; column++)
            sum[column] += part[column];
    }
}

PSD_INLINE void update_loop(const job j, size_t begin, size_t end, form f)
{
    const psd_run *runs = j.plan.runs;
    uint32_t leader;
    uint32_t last;
    PSD_BISECT(leader, j.distinct, runs[leader].begin + leader >= begin);
    PSD_BISECT(last, j.distinct, runs[last].begin + last >= end);
    if (leader == last)
        return;
    for (uint32_t soon = leader; soon < PSD_MIN(leader + j.rows_ahead, last); soon++)
        psd_prefetch_bytes(row_of(&j, soon), j.tier.stride);
    window w;
    window_open(&j, &w, (psd_run){runs[leader].begin, runs[last - 1].end}, f);
    psd_rule rule = j.rule ? *j.rule : (psd_rule){0};
    rule.width = f.width;
    const uint64_t *keys = psd_group_keys(&j.plan);
    float sum[PSD_MAX_WIDTH] __attribute__((aligned(PSD_CACHE_LINE)));
    float part[PSD_MAX_WIDTH] __attribute__((aligned(PSD_CACHE_LINE)));
    for (; leader < last; leader++) {
        psd_prefetch_bytes(row_of(&j, PSD_MIN(leader + j.rows_ahead, last - 1)), j.tier.stride);
        const psd_run run = runs[leader];
        sum_run(&j, &w, run, f, sum, part);
        if (!j.rule) {
            memcpy(row_of(&j, leader), sum, f.width * sizeof *sum);
            continue;
        }
        psd_sums sums = {.uses = run.end - run.begin};
        if (psd_needs_slot(rule.kind)) {
            float scale;
            uint32_t source = psd_plan_source_at(&j.plan, run.begin, &scale);
            sums.slot_id = j.ports[source >> j.bag_bits].slot_id;
            sums.key = keys[leader];
        }
        if (!psd_rule_apply(&rule, &sums, sum, row_of(&j, leader)))
            __atomic_fetch_add(j.skipped, 1, __ATOMIC_RELAXED);
    }
}

PSD_VECTORISED static void update_runs(void *context, size_t begin, size_t end)
{
    const job *j = context;
    WITH_WIDTH(update_loop, j, begin, end, true);
}

int psd_cpu_update(psd_backend *backend, const psd_pass *pass, const psd_rule *rule,
                   uint64_t *skipped)
{
    job j = job_of(pass);
    j.rule = rule;
    j.skipped = skipped;
    run_tasks(backend, (size_t)pass->head->report.uses + j.distinct, update_runs, &j);
    return 0;
}

int psd_cpu_sum(psd_backend *backend, const psd_pass *pass)
{
    return psd_cpu_update(backend, pass, NULL, NULL);
}
