/* step.c: the calls of a training step. In exclusive mode, and short of a checkpoint, none of them
 * reaches a server or makes a system call here. */
#include <inttypes.h>

#include "client/client.h"

/* Remembers what the slots add to their keys, for whoever reads a dump. */
static int note_constants(psd_table *table, const psd_batch *batch)
{
    uint64_t any = 0;
    for (size_t i = 0; i < batch->slot_count; i++)
        any |= batch->slots[i].key_add;
    size_t count = any ? batch->slot_count : 0;
    pthread_mutex_lock(&table->constants_lock);
    int rc = psd_buffer_reset(&table->constants, count * sizeof any);
    for (size_t i = 0; i < count && rc == 0; i++)
        ((uint64_t *)table->constants.data)[i] = batch->slots[i].key_add;
    pthread_mutex_unlock(&table->constants_lock);
    return rc;
}

int psd_prefetch(psd_table *table, const psd_batch *batch, psd_stream stream, psd_ticket *ticket)
{
    PSD_TRY(psd_table_check(table));
    PSD_TRY(psd_check_size(batch));
    PSD_TRY(psd_require(ticket));
    psd_batch own = *batch;
    own.evaluate |= !table->client->cluster.writer;
    if (!own.evaluate && own.slots && own.slot_count <= PSD_MAX_SLOTS)
        PSD_TRY(note_constants(table, &own));
    return psd_cache_prefetch(table->cache, &own, stream, ticket);
}

int psd_table_pull(psd_table *table, psd_ticket ticket, const psd_matrix *outputs,
                   psd_stream stream)
{
    if (table->sharing.mode != PSD_MODE_EXCLUSIVE)
        PSD_TRY(psd_share_freshen(table));
    return psd_cache_pull(table->cache, ticket, outputs, stream);
}

int psd_pull(psd_table *table, psd_ticket ticket, const psd_matrix *outputs, psd_stream stream)
{
    PSD_TABLE_CALL(table, psd_table_pull(table, ticket, outputs, stream));
}

int psd_table_push(psd_table *table, const psd_gradient *gradients, size_t count,
                   const psd_push_options *options, psd_stream stream)
{
    psd_client *client = table->client;
    psd_update update = {&table->spec.optimizer, table->pushes + 1, client->step + 1,
                         .options.size = sizeof *options};
    PSD_TRY(psd_check_writer(client));
    if (options) {
        PSD_TRY(psd_check_size(options));
        update.options = *options;
    }
    PSD_TRY(table->sharing.mode == PSD_MODE_EXCLUSIVE
                ? psd_cache_push(table->cache, gradients, count, &update, stream)
                : psd_share_push(table, gradients, count, update, stream));
    if (!table->staged) /* or else the ranks count it together */
        table->pushes = update.push_number;
    client->changed = client->pushed = true;
    return 0;
}

int psd_push(psd_table *table, const psd_gradient *gradients, size_t count,
             const psd_push_options *options, psd_stream stream)
{
    PSD_TABLE_CALL(table, psd_table_push(table, gradients, count, options, stream));
}

int psd_release(psd_table *table, psd_ticket ticket)
{
    PSD_IN_TURN(psd_table_check_handle(table), table->client,
                psd_cache_release(table->cache, ticket));
}

static int report_skipped_in(psd_table *table)
{
    uint64_t fresh = table->cache ? psd_cache_skipped(table->cache) - table->skipped : 0;
    table->skipped += fresh;
    return fresh ? psd_fail(PSD_ENONFINITE,
                            "table \"%s\": %" PRIu64 " updates had a gradient that "
                            "is not finite, and their rows were left as they were",
                            table->name, fresh)
                 : 0;
}

int psd_report_skipped(psd_client *client)
{
    int rc = 0;
    for (psd_table *table = client->tables; table; table = table->next)
        rc = report_skipped_in(table) < 0 ? PSD_ENONFINITE : rc;
    return rc;
}

static int check_step(const psd_client *client, uint64_t step)
{
    bool next = step == client->step + 1;
    bool repeated = step == client->step;
    if (client->advanced)
        return next || repeated
                   ? 0
                   : psd_fail(PSD_EMISMATCH, "step %" PRIu64 " does not follow step %" PRIu64, step,
                              client->step);
    if (client->warm_start)
        return 0;
    if (!next && (!repeated || (client->pushed && step)))
        return psd_fail(PSD_EMISMATCH,
                        "job \"%s\" is at step %" PRIu64 ", which step %" PRIu64
                        " does not follow: "
                        "resume from its state, or ask for a warm start",
                        client->cluster.job, client->step, step);
    if (next && client->uneven)
        return psd_fail(PSD_EMISMATCH,
                        "job \"%s\" was closed with rows that are not all of step %" PRIu64
                        ": restore an earlier checkpoint, or ask for a warm start",
                        client->cluster.job, client->step);
    return 0;
}

static int keep_state(psd_client *client, const void *state, size_t bytes)
{
    psd_buffer *kept = &client->state;
    if (bytes == kept->size && (!bytes || memcmp(state, kept->data, bytes) == 0))
        return 0;
    PSD_TRY(psd_buffer_reserve(kept, bytes - PSD_MIN(bytes, kept->size)));
    if (bytes)
        memmove(kept->data, state, bytes);
    kept->size = bytes;
    client->changed = true;
    return 0;
}

static int end_step(psd_client *client, uint64_t step, const void *state, size_t state_bytes)
{
    PSD_TRY(psd_check_writer(client));
    if ((state_bytes && !state) || state_bytes > PSD_MAX_STATE_BYTES)
        return psd_fail(PSD_EINVAL, "the state is NULL, or over the limit of %u bytes",
                        PSD_MAX_STATE_BYTES);
    int rc = check_step(client, step);
    client->refused = rc < 0 && !client->advanced;
    PSD_TRY(rc);
    uint64_t plan = 0;
    bool advances = step != client->step || (client->pushed && step);
    if (step != client->step)
        PSD_TRY(psd_plan_at(client, step, &plan));
    PSD_TRY(keep_state(client, state, state_bytes));
    if (psd_mode_shares(client->sharing.mode) && (advances || client->pushed))
        PSD_TRY(psd_share_step(client, step));
    pthread_mutex_lock(&client->shared_lock);
    client->step = step;
    client->advanced |= advances;
    if (plan) {
        client->last_plan = plan;
        client->plan = 0;
    }
    pthread_mutex_unlock(&client->shared_lock);
    client->changed |= advances;
    client->uneven &= !advances;
    client->stepped = true;
    client->pushed = false;
    PSD_TRY(plan ? psd_round_begin(client, NULL, plan, false) : psd_round_news(client));
    return psd_report_skipped(client);
}

int psd_step(psd_client *client, uint64_t step, const void *state, size_t state_bytes)
{
    PSD_CLIENT_CALL(client, end_step(client, step, state, state_bytes));
}

static int last_step(const psd_client *client, uint64_t *step, const void **state, size_t *bytes)
{
    if (step)
        *step = client->step;
    if (state)
        *state = client->state.size ? client->state.data : NULL;
    if (bytes)
        *bytes = client->state.size;
    return 0;
}

int psd_last_step(psd_client *client, uint64_t *step, const void **state, size_t *state_bytes)
{
    PSD_CLIENT_CALL(client, last_step(client, step, state, state_bytes));
}

static int flush(psd_table *table)
{
    PSD_TRY(psd_cache_flush(table->cache));
    return report_skipped_in(table);
}

int psd_flush(psd_table *table)
{
    PSD_TABLE_CALL(table, flush(table));
}

static int get(psd_table *table, const uint64_t *keys, size_t count, float *weights, float *state,
               bool *found)
{
    PSD_TRY(psd_share_freshen(table));
    return psd_cache_get(table->cache, keys, count, weights, state, found);
}

int psd_get(psd_table *table, const uint64_t *keys, size_t count, float *weights, float *state,
            bool *found)
{
    PSD_TABLE_CALL(table, get(table, keys, count, weights, state, found));
}

static int set(psd_table *table, const uint64_t *keys, size_t count, const float *weights,
               const float *state)
{
    psd_client *client = table->client;
    PSD_TRY(psd_check_writer(client));
    if (psd_mode_shares(table->sharing.mode))
        return psd_store_rows(table, &(psd_rows){count, keys, weights, state}, PSD_MERGE__REPLACE);
    for (size_t i = 0; keys && client->ranks > 1 && i < count; i++)
        PSD_TRY(psd_check_slice(client, keys[i]));
    int rc = psd_cache_set(table->cache, keys, count, weights, state, client->step + 1);
    client->changed |= count && rc != PSD_EINVAL;
    return rc;
}

int psd_set(psd_table *table, const uint64_t *keys, size_t count, const float *weights,
            const float *state)
{
    PSD_TABLE_CALL(table, set(table, keys, count, weights, state));
}
