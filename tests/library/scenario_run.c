/* scenario_run.c: plays a scenario against the library.
 *
 * Each array holds its real values only for as long as psd.h lets the library use it, in the order
 * of the stream that it was given with. At all other times it is poison: NaN, or a key of -1. So
 * work that runs too early or too late changes the result. */
#include "tests/library/model.h"
#include "tests/library/scenario.h"

enum { POISON = 0xff, MAX_DELAY_US = 600 };
enum { PREFETCH, PULL, PUSH, STREAMS };

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int code = (call);                                                                         \
        if (code)                                                                                  \
            return code;                                                                           \
    } while (0)

typedef struct runner {
    const scenario *job;
    run_plan plan;
    psd_client *client;
    psd_table *tables[MAX_TABLES];
    support_stream streams[STREAMS];
    uint8_t *kept_inputs, *inputs, *outputs, *kept_outputs; /* in device memory */
    psd_ticket tickets[MAX_LOOKAHEAD + 1][MAX_TABLES][MAX_TURN_TICKETS];
} runner;

static void *moved(const void *pointer, const arena *from, uint8_t *to)
{
    return pointer ? to + ((const uint8_t *)pointer - from->bytes) : NULL;
}

static void move_matrices(const psd_matrix *matrices, const arena *from, uint8_t *to,
                          psd_matrix *results)
{
    for (size_t s = 0; s < MAX_BATCH_SLOTS; s++)
        results[s] = (psd_matrix){moved(matrices[s].data, from, to), matrices[s].stride};
}

static void maybe_delay(runner *r, int stream)
{
    if (r->plan.streams && support_one_in(&r->plan.seed, 4))
        support_stream_delay(r->streams[stream], support_between(&r->plan.seed, 1, MAX_DELAY_US));
}

static void reveal(runner *r, int stream, span part)
{
    maybe_delay(r, stream);
    support_stream_copy(r->streams[stream], r->inputs + part.start, r->kept_inputs + part.start,
                        part.bytes);
}

static void poison(runner *r, int stream, uint8_t *memory, span part)
{
    support_stream_fill(r->streams[stream], memory + part.start, POISON, part.bytes);
}

static bool meddles(runner *r)
{
    return r->plan.meddle && support_one_in(&r->plan.seed, 8);
}

static int limit_caches(runner *r, size_t t)
{
    uint64_t *random = &r->plan.seed;
    uint64_t least = r->job->tables[t].rows_needed;
    uint64_t rows[2];
    for (size_t i = 0; i < 2; i++)
        rows[i] = support_one_in(random, 2) ? least : support_between(random, least, 3 * least);
    return psd_table_limit_cache(r->tables[t], r->plan.small_device_cache ? rows[0] : 0,
                                 r->plan.small_host_cache ? rows[1] : 0);
}

static int prefetch_step(runner *r, size_t step)
{
    const arena *inputs = &r->job->inputs;
    for (size_t t = 0; t < r->job->table_count; t++) {
        const scenario_turn *turn = &r->job->tables[t].turns[step];
        for (size_t i = 0; i < turn->ticket_count; i++) {
            const scenario_ticket *ticket = &turn->tickets[i];
            psd_slot slots[MAX_BATCH_SLOTS];
            psd_batch batch = ticket->batch;
            batch.slots = slots;
            for (size_t s = 0; s < batch.slot_count; s++) {
                slots[s] = ticket->slots[s];
                slots[s].keys = moved(slots[s].keys, inputs, r->inputs);
                slots[s].offsets = moved(slots[s].offsets, inputs, r->inputs);
                slots[s].weights = moved(slots[s].weights, inputs, r->inputs);
            }
            reveal(r, PREFETCH, ticket->key_span);
            TRY(psd_prefetch(r->tables[t], &batch, r->streams[PREFETCH].handle,
                             &r->tickets[step % (MAX_LOOKAHEAD + 1)][t][i]));
        }
    }
    return 0;
}

static int pull(runner *r, psd_table *table, const scenario_ticket *ticket, psd_ticket handle)
{
    psd_matrix outputs[MAX_BATCH_SLOTS];
    move_matrices(ticket->outputs, &r->job->outputs, r->outputs, outputs);
    span part = ticket->output_span;
    do {
        maybe_delay(r, PULL);
        poison(r, PULL, r->outputs, part);
        TRY(psd_pull(table, handle, outputs, r->streams[PULL].handle));
        poison(r, PULL, r->inputs, ticket->key_span);
    } while (meddles(r));
    support_stream_copy(r->streams[PULL], r->kept_outputs + part.start, r->outputs + part.start,
                        part.bytes);
    return 0;
}

static int take_turn(runner *r, size_t t, size_t step)
{
    const scenario_turn *turn = &r->job->tables[t].turns[step];
    const psd_ticket *handles = r->tickets[step % (MAX_LOOKAHEAD + 1)][t];
    psd_table *table = r->tables[t];
    psd_gradient gradients[MAX_TURN_TICKETS];
    psd_matrix matrices[MAX_TURN_TICKETS][MAX_BATCH_SLOTS];
    size_t pushed = 0;
    for (size_t i = 0; i < turn->ticket_count; i++) {
        const scenario_ticket *ticket = &turn->tickets[i];
        if (ticket->pulled)
            TRY(pull(r, table, ticket, handles[i]));
        if (!ticket->pushed) {
            TRY(psd_release(table, handles[i]));
            continue;
        }
        move_matrices(ticket->gradients, &r->job->inputs, r->inputs, matrices[i]);
        gradients[pushed++] = (psd_gradient){handles[i], matrices[i], ticket->slot_ids};
        reveal(r, PUSH, ticket->gradient_span);
    }
    if (meddles(r))
        TRY(psd_flush(table));
    if (turn->rate != 0)
        TRY(psd_table_set_rate(table, turn->rate));
    if (pushed)
        TRY(psd_push(table, gradients, pushed, &turn->options, r->streams[PUSH].handle));
    for (const scenario_ticket *k = turn->tickets; k < turn->tickets + turn->ticket_count; k++) {
        poison(r, PUSH, r->inputs, k->gradient_span);
        if (k->pushed && !k->pulled)
            poison(r, PUSH, r->inputs, k->key_span);
    }
    if (meddles(r)) {
        const scenario_table *known = &r->job->tables[t];
        TRY(psd_get(table, known->keys, 20, NEW(float, (size_t)20 * known->spec.width), NULL,
                    NULL));
    }
    return meddles(r) ? limit_caches(r, t) : 0;
}

static int run_steps(runner *r, run_result *result)
{
    const scenario *job = r->job;
    size_t end = r->plan.stop_at ? r->plan.stop_at : job->steps;
    uint64_t done = 0;
    TRY(psd_last_step(r->client, &done, NULL, NULL));
    for (size_t t = 0; t < job->table_count; t++) {
        TRY(psd_table_open(r->client, job->tables[t].name, &job->tables[t].spec, &r->tables[t]));
        TRY(limit_caches(r, t));
    }
    for (size_t step = done, fetched = done; step < end; step++) {
        for (; fetched < end && fetched <= step + r->plan.lookahead; fetched++)
            TRY(prefetch_step(r, fetched));
        for (size_t t = 0; t < job->table_count; t++)
            TRY(take_turn(r, t, step));
        uint64_t number = step + 1;
        TRY(psd_step(r->client, number, &number, sizeof number));
        if (r->plan.after_step)
            TRY(r->plan.after_step(r->plan.context, r->client, number));
    }
    for (size_t t = 0; t < job->table_count; t++) {
        psd_stats stats = {.size = sizeof stats};
        TRY(psd_table_stats(r->tables[t], &stats));
        EQUAL(stats.pinned_tickets, 0);
        result->all_swaps.host_to_device_rows += stats.host_to_device_rows;
        result->all_swaps.device_to_host_rows += stats.device_to_host_rows;
        result->all_swaps.server_to_host_rows += stats.server_to_host_rows;
        result->all_swaps.host_to_server_rows += stats.host_to_server_rows;
        TRY(psd_digest(r->tables[t], &result->digests[t], &(uint64_t){0}));
    }
    return 0;
}

static uint8_t *poisoned_memory(runner *r, size_t bytes)
{
    uint8_t *memory = device_memory(r->client, bytes);
    poison(r, PULL, memory, (span){0, bytes});
    support_stream_wait(r->streams[PULL]);
    return memory;
}

int run_scenario(const scenario *job, psd_client *client, run_plan plan, run_result *result)
{
    runner r = {.job = job, .plan = plan, .client = client};
    for (size_t i = 0; i < STREAMS; i++)
        r.streams[i] =
            (plan.streams ? support_stream_open : support_stream_default)(psd_device(client));
    r.kept_inputs = to_device(client, job->inputs.bytes, job->inputs.used);
    r.inputs = poisoned_memory(&r, job->inputs.used);
    r.outputs = device_memory(client, job->outputs.used);
    r.kept_outputs = poisoned_memory(&r, job->outputs.used);
    *result = (run_result){0};
    int code = run_steps(&r, result);
    for (size_t i = 0; i < STREAMS; i++) {
        support_stream_wait(r.streams[i]);
        support_stream_close(r.streams[i]);
    }
    if (!code) {
        result->outputs = to_host(client, r.kept_outputs, job->outputs.used);
        return 0;
    }
    /* Open tickets may still read their keys, which are freed before the client is. */
    support_format(result->failure, "%.500s", psd_last_error());
    for (size_t step = 0; step <= MAX_LOOKAHEAD; step++)
        for (size_t t = 0; t < job->table_count; t++)
            for (size_t i = 0; i < MAX_TURN_TICKETS && r.tickets[step][t][i]; i++)
                psd_release(r.tables[t], r.tickets[step][t][i]);
    return code;
}

run_result finish_scenario(const scenario *job, psd_client *client, run_plan plan)
{
    run_result result;
    if (run_scenario(job, client, plan, &result))
        FAIL("the run failed: %s", result.failure);
    return result;
}

/* Checks a ticket's outputs, and then poisons them, so that only stray writes are left. */
static void check_outputs(const scenario *job, const model *table, const scenario_ticket *ticket,
                          uint8_t *pulled)
{
    psd_matrix outputs[MAX_BATCH_SLOTS];
    size_t width = table->spec.width;
    move_matrices(ticket->outputs, &job->outputs, pulled, outputs);
    model_check_pull(table, &ticket->batch, outputs);
    for (size_t s = 0; s < ticket->batch.slot_count; s++)
        for (size_t bag = 0; bag < bags_of(&ticket->slots[s]); bag++)
            memset(outputs[s].data + bag * (outputs[s].stride ? outputs[s].stride : width), POISON,
                   width * sizeof(float));
}

static void check_turn(const scenario *job, model *table, const scenario_turn *turn,
                       uint8_t *pulled)
{
    bool pushed = false;
    for (const scenario_ticket *k = turn->tickets; k < turn->tickets + turn->ticket_count; k++) {
        if (k->pulled)
            check_outputs(job, table, k, pulled);
        if (k->pushed)
            model_add(table, &k->batch, k->gradients, k->slot_ids);
        pushed |= k->pushed;
    }
    psd_optimizer *optimizer = &table->spec.optimizer;
    if (turn->rate != 0)
        optimizer->rate = optimizer->ctr.scalar.rate = optimizer->ctr.vector.rate = turn->rate;
    if (pushed)
        model_apply(table, turn->options);
}

run_result run_reference(const scenario *job)
{
    doing("%s: the reference run", job->description);
    psd_client *client = OPEN_CLIENT(.job = "reference");
    run_result result = finish_scenario(job, client, (run_plan){0});
    uint8_t *pulled = memcpy(host_memory(job->outputs.used), result.outputs, job->outputs.used);
    for (const scenario_table *t = job->tables; t < job->tables + job->table_count; t++) {
        model table =
            model_of(open_table(client, "fresh", t->spec), t->spec, t->keys, t->key_count);
        OK(psd_table_drop(client, "fresh"));
        for (size_t step = 0; step < job->steps; step++) {
            doing("%s: table %s against the model, step %zu", job->description, t->name, step + 1);
            check_turn(job, &table, &t->turns[step], pulled);
        }
        model_check_rows(&table, existing_table(client, t->name));
    }
    for (size_t i = 0; i < job->outputs.used; i++)
        if (pulled[i] != POISON)
            FAIL("a pull wrote outside its outputs, at byte %zu", i);
    abandon_client(client);
    return result;
}

void expect_same_digests(const scenario *job, const run_result *run, const run_result *reference)
{
    for (size_t t = 0; t < job->table_count; t++)
        if (run->digests[t] != reference->digests[t])
            FAIL("the digest of table %s differs from the reference", job->tables[t].name);
}

void expect_same_outputs(const scenario *job, const run_result *run, const run_result *reference)
{
    for (size_t step = 0; step < job->steps; step++) {
        for (const scenario_table *t = job->tables; t < job->tables + job->table_count; t++) {
            for (size_t i = 0; i < t->turns[step].ticket_count; i++) {
                span part = t->turns[step].tickets[i].output_span;
                if (memcmp(run->outputs + part.start, reference->outputs + part.start,
                           part.bytes) != 0)
                    FAIL("the pull of step %zu, table %s, ticket %zu differs from the reference",
                         step + 1, t->name, i);
            }
        }
    }
}
