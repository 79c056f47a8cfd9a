#include "bench/measure.h"

#include <unistd.h>

#include "bench/check.h"
#include "bench/machine.h"

enum {
    LEAST_STEPS = 100,
    MOST_STEPS = 2000,
    LEAST_WARMUP = 150,
    MOST_WARMUP = 20000,
    LEAD_IN = 8,     /* untimed steps that wake the device and the threads */
    PHASE_STEPS = 5, /* in which pull and push are timed alone */
    CREATION_KEYS = 1 << 19,
};

/* The filled table, which outlives a case. */
static struct {
    bench_case made_for;
    psd_client *client;
    psd_table *table;
    uint64_t device_rows, host_rows; /* 0: no cap */
    uint64_t step, next_batch;
    size_t warmup;
} session;

typedef struct run {
    const workload *load;
    size_t lookahead;
    support_stream stream;
    size_t batch_count;
    uint8_t *drawn, *batches; /* in host and in device memory */
    float *output, *gradient;
    psd_matrix outputs[MAX_SLOTS], gradients[MAX_SLOTS];
    psd_slot *slots; /* of every batch, made before the clock starts */
} run;

static bench_case with_shares(bench_case chosen)
{
    static const double shares[REGIMES][2] = {{1, 0}, {0.1, 1}, {0.05, 0.25}};
    chosen.device_share = chosen.device_share > 0 ? chosen.device_share : shares[chosen.regime][0];
    chosen.host_share = chosen.host_share > 0 ? chosen.host_share : shares[chosen.regime][1];
    return chosen;
}

/* A cache that has learned one distribution of keys would bring that knowledge to another. */
static bool session_suits(const bench_case *next)
{
    const bench_case *last = &session.made_for;
    const workload_options *a = &last->workload;
    const workload_options *b = &next->workload;
    bool same_rows = (a->kind == NARROW) == (b->kind == NARROW) && a->width == b->width &&
                     a->scale == b->scale && a->optimizer == b->optimizer && !a->cold && !b->cold;
    bool same_keys =
        a->kind == b->kind && a->batch == b->batch && a->skew == b->skew && a->drift == b->drift;
    return session.client && same_rows && (same_keys || next->device_share == 1) &&
           last->regime == next->regime && last->device_share == next->device_share &&
           last->host_share == next->host_share && last->threads == next->threads &&
           !strcmp(last->device, next->device) && last->servers.count == next->servers.count &&
           last->servers.threads == next->servers.threads && last->servers.tls == next->servers.tls;
}

void end_measuring(void)
{
    if (session.client)
        psd_abandon(session.client);
    stop_cluster();
    memset(&session, 0, sizeof session);
}

static void open_session(const bench_case *chosen, const workload *load)
{
    end_measuring();
    session.made_for = *chosen;
    double rows = (double)load->rows;
    session.device_rows =
        chosen->device_share < 1 ? (uint64_t)ceil(rows * chosen->device_share) : 0;
    session.host_rows = chosen->host_share < 1 ? (uint64_t)ceil(rows * chosen->host_share) : 0;

    /* The caps in rows decide. The budgets only have to be large enough, with room for scratch. */
    double table_bytes =
        rows * (double)cached_row_bytes(&load->spec) * (load->options.cold ? 1.2 : 1);
    uint64_t scratch = 2 * GIB + 16 * (chosen->lookahead + 2) * load->batch_bytes;
    cluster *servers =
        start_cluster(chosen->regime == REMOTE ? chosen->servers : (cluster_options){0});
    psd_options options = options_for(servers, chosen->device);
    options.threads = chosen->threads;
    options.device_cache_bytes = (uint64_t)(table_bytes * chosen->device_share) + scratch;
    options.host_cache_bytes = (uint64_t)(table_bytes * chosen->host_share) + scratch;
    MUST(psd_open(&options, &session.client));

    double memory = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    bool on_gpu = strcmp(psd_device(session.client), "cpu") != 0;
    if (table_bytes * (on_gpu ? 1 - chosen->device_share : 1) > memory)
        die("the table takes about %.0f GB, and this machine has %.0f; use --scale",
            table_bytes * 1e-9, memory * 1e-9);
    MUST(psd_table_create(session.client, "bench", &load->spec, &session.table));
    MUST(psd_table_limit_cache(session.table, session.device_rows, session.host_rows));
    size_t keys = session.device_rows ? session.device_rows / 4 + 1 : CREATION_KEYS;
    if (!load->options.cold)
        create_rows(load, session.client, session.table, smaller(keys, CREATION_KEYS));
}

static psd_stats take_stats(void)
{
    psd_stats stats = {.size = sizeof stats};
    MUST(psd_table_stats(session.table, &stats));
    return stats;
}

/* Draws the next `count` batches, which no step has seen. */
static void draw(run *r, size_t count)
{
    const workload *load = r->load;
    draw_batches(load, session.next_batch, count, r->drawn);
    session.next_batch += count;
    MUST(psd_device_copy(session.client, r->batches, r->drawn, count * load->batch_bytes,
                         r->stream.handle));
    for (size_t i = 0; i < count * load->slot_count; i++) {
        size_t at = i / load->slot_count * load->batch_bytes;
        r->slots[i] = slot_of(load, r->drawn + at, r->batches + at, i % load->slot_count);
    }
}

static psd_ticket prefetch(const run *r, size_t number)
{
    psd_batch batch = {.size = sizeof batch,
                       .slots = r->slots + number * r->load->slot_count,
                       .slot_count = r->load->slot_count,
                       .offsets_32 = r->load->varying_bags};
    psd_ticket ticket;
    MUST(psd_prefetch(session.table, &batch, r->stream.handle, &ticket));
    return ticket;
}

static void pull(const run *r, psd_ticket ticket)
{
    MUST(psd_pull(session.table, ticket, r->outputs, r->stream.handle));
}

static void push_and_step(const run *r, psd_ticket ticket)
{
    psd_push_options options = push_options_of(r->load);
    psd_gradient gradient = {.ticket = ticket, .slots = r->gradients};
    MUST(psd_push(session.table, &gradient, 1, &options, r->stream.handle));
    MUST(psd_step(session.client, ++session.step, NULL, 0));
}

/* Trains on some of the drawn batches, and returns the time at which the last call returned. */
static double train(const run *r, size_t begin, size_t end)
{
    psd_ticket tickets[MAX_LOOKAHEAD + 1];
    for (size_t step = begin, fetched = begin; step < end; step++) {
        for (; fetched < end && fetched <= step + r->lookahead; fetched++)
            tickets[fetched % COUNT_OF(tickets)] = prefetch(r, fetched);
        pull(r, tickets[step % COUNT_OF(tickets)]);
        push_and_step(r, tickets[step % COUNT_OF(tickets)]);
    }
    double returned = support_seconds();
    support_stream_wait(r->stream);
    return returned;
}

/* Creating the rows left the caches full of arbitrary ones. They count as filled by the warm-up
 * once it has brought in as many rows as they hold. */
static bool caches_are_full(const psd_stats *start)
{
    psd_stats now = take_stats();
    uint64_t brought =
        now.distinct_keys - now.device_hits - (start->distinct_keys - start->device_hits);
    uint64_t fetched = brought - (now.host_hits - start->host_hits);
    return brought >= session.device_rows && (!now.host_evictions || fetched >= session.host_rows);
}

/* Leaves the batches to be timed drawn, and returns the steps that the caches have learned from. */
static size_t warm_up(run *r, size_t asked)
{
    const size_t least = asked ? asked : r->load->options.cold ? 0 : LEAST_WARMUP;
    if (!session.device_rows && !r->load->options.cold) {
        /* No cache learns anything here, so batches may repeat. */
        draw(r, r->batch_count);
        for (size_t done = 0; done < least; done += r->batch_count)
            train(r, 0, smaller(r->batch_count, least - done));
        return least;
    }
    psd_stats start = take_stats();
    bool until_full = !asked && !r->load->options.cold && !session.warmup;
    while (session.warmup < least ||
           (until_full && session.warmup < MOST_WARMUP && !caches_are_full(&start))) {
        size_t count = smaller(r->batch_count, session.warmup < least ? least - session.warmup
                                                                      : session.warmup / 4);
        draw(r, count);
        train(r, 0, count);
        session.warmup += count;
    }
    draw(r, r->batch_count);
    return session.warmup;
}

static int compare_doubles(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    return values[count / 2];
}

static void time_phases(const run *r, measurement *result)
{
    double pulls[PHASE_STEPS];
    double pushes[PHASE_STEPS];
    for (size_t i = 0; i < PHASE_STEPS; i++) {
        psd_ticket ticket = prefetch(r, i);
        pull(r, ticket);
        support_stream_wait(r->stream);
        if (i == 0)
            result->wrong +=
                check_output(r->load, session.client, session.table, r->drawn, r->output);
        double start = support_seconds();
        pull(r, ticket);
        support_stream_wait(r->stream);
        double middle = support_seconds();
        push_and_step(r, ticket);
        support_stream_wait(r->stream);
        pulls[i] = middle - start;
        pushes[i] = support_seconds() - middle;
    }
    result->pull_s = median(pulls, PHASE_STEPS);
    result->push_s = median(pushes, PHASE_STEPS);
}

/* The bytes that a step must move, over the rate of the slowest of the three paths. */
static double floor_of(const measurement *m, regime_kind regime)
{
    const psd_table_spec *spec = &m->load.spec;
    double weight_bytes = (double)spec->width * sizeof(float);
    double row_bytes = weight_bytes + (double)psd_state_width(spec) * sizeof(float);
    double bags = m->load.options.unpooled ? PER_STEP(m, keys) : (double)m->load.output_rows;
    double memory_bytes = PER_STEP(m, keys) * sizeof(uint64_t) + 2 * bags * weight_bytes +
                          PER_STEP(m, distinct_keys) * (weight_bytes + 2 * row_bytes);
    double seconds = memory_bytes / device_memory_rate(session.client);
    double link_rows = fmax(PER_STEP(m, host_hits) + PER_STEP(m, server_to_host_rows),
                            PER_STEP(m, device_to_host_rows));
    if (link_rows > 0)
        seconds = fmax(seconds, link_rows * row_bytes / device_link_rate(session.client));
    double server_rows = PER_STEP(m, server_to_host_rows) + PER_STEP(m, host_to_server_rows);
    if (regime == REMOTE)
        seconds = fmax(seconds, server_rows * row_bytes / loopback_rate());
    return seconds;
}

/* Light steps are many, so that the time is long enough to measure. */
static size_t steps_for(const workload *load, bool on_gpu)
{
    if (!on_gpu || load->options.cold)
        return LEAST_STEPS;
    return larger(LEAST_STEPS, smaller(MOST_STEPS, GIB / load->batch_bytes));
}

measurement measure_case(const bench_case *asked)
{
    double began = support_seconds();
    measurement m = {.load = make_workload(asked->workload)};
    const workload *load = &m.load;
    bench_case chosen = with_shares(*asked);
    chosen.workload = load->options;
    if (!session_suits(&chosen))
        open_session(&chosen, load);
    psd_client *client = session.client;
    support_format(m.device, "%s", psd_device(client));
    m.device_share = chosen.device_share;
    m.host_share = chosen.host_share;

    run r = {.load = load, .lookahead = chosen.lookahead, .stream = support_stream_open(m.device)};
    m.steps = chosen.steps ? chosen.steps : steps_for(load, r.stream.cuda);
    r.batch_count = LEAD_IN + m.steps;
    r.drawn = allocate(r.batch_count, load->batch_bytes);
    r.batches = device_copy_of(client, NULL, r.batch_count * load->batch_bytes);
    r.slots = allocate(r.batch_count * load->slot_count, sizeof *r.slots);
    size_t output_bytes = load->output_rows * load->spec.width * sizeof(float);
    sample rows = {.load = load,
                   .table = session.table,
                   .batches = r.drawn,
                   .batch_count = r.batch_count,
                   .gradients = draw_gradients(&load->spec, load->output_rows)};
    r.output = device_copy_of(client, NULL, output_bytes);
    r.gradient = device_copy_of(client, rows.gradients, output_bytes);
    for (size_t s = 0; s < load->slot_count; s++) {
        r.outputs[s] = matrix_of(load, r.output, s);
        r.gradients[s] = matrix_of(load, r.gradient, s);
    }
    m.warmup = warm_up(&r, chosen.warmup);
    sample_begin(&rows, client);

    train(&r, 0, LEAD_IN);
    m.before = take_stats();
    double start = support_seconds();
    m.calls_s = (train(&r, LEAD_IN, r.batch_count) - start) / (double)m.steps;
    m.step_s = (support_seconds() - start) / (double)m.steps;
    m.after = take_stats();
    m.setup_s = start - began;

    m.wrong = sample_end(&rows);
    time_phases(&r, &m);
    m.floor_s = floor_of(&m, chosen.regime);
    support_stream_close(r.stream);
    psd_device_free(client, r.gradient);
    psd_device_free(client, r.output);
    psd_device_free(client, r.batches);
    free(rows.gradients);
    free(r.slots);
    free(r.drawn);
    return m;
}
