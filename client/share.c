/* share.c: keeps a table in step with other clients, by sending its changes and emptying its
 * caches.
 *
 * A shared table does so every few steps. It keeps the base of each row that it fetches, and sends
 * the row less the base. A direct or synchronous table does so after each push, which has left the
 * gradients in the rows' places. A live reader has nothing to send, and goes by the clock.
 *
 * The servers apply a write once however often a lane repeats it. But after a transfer has failed,
 * nobody knows how much of it they have, so the client is lost rather than send it again. */
#include "client/client.h"
#include "core/initial.h"

#define GRAIN 512
#define ROWS_AHEAD 8
#define KEYS_AHEAD 24

typedef struct batch {
    psd_table *table;
    psd_layout layout;
    psd_origin origin;
    const psd_row_list *rows;
    const bool *found; /* NULL if all are */
    uint32_t *places;  /* of their bases */
} batch;

static const float *row_of(const batch *b, size_t i)
{
    return (const float *)(b->rows->rows + b->rows->places[i] * b->rows->stride);
}

/* The base of row i, in a loop that goes on to `end`. */
PSD_INLINE float *visit_base(const batch *b, size_t i, size_t end)
{
    const psd_keymap *bases = &b->table->bases;
    if (i + ROWS_AHEAD < end) {
        psd_prefetch_bytes(row_of(b, i + ROWS_AHEAD), b->table->row_bytes);
        psd_prefetch_bytes(psd_keymap_record(bases, b->places[i + ROWS_AHEAD]),
                           b->table->row_bytes);
    }
    return psd_keymap_record(bases, b->places[i]);
}

static void place_bases(const batch *b, size_t begin, size_t end)
{
    psd_keymap *bases = &b->table->bases;
    for (size_t i = begin; i < end; i++) {
        if (i + KEYS_AHEAD < end)
            psd_keymap_prefetch(bases, b->rows->keys[i + KEYS_AHEAD]);
        b->places[i] = psd_keymap_place(bases, b->rows->keys[i]);
    }
}

/* A base without flags stands for the initial value. */
static void take_bases(void *context, size_t begin, size_t end)
{
    const batch *b = context;
    for (size_t i = begin; i < end; i++) {
        float *base = visit_base(b, i, end);
        if (!b->found || b->found[i])
            memcpy(base, row_of(b, i), b->table->row_bytes);
        else
            psd_row_tail_of(b->layout, base)->flags = 0;
    }
}

/* Leaves the differences where the bases were. A written row was fetched, so it has its base. */
PSD_VECTORISED static void subtract(void *context, size_t begin, size_t end)
{
    const batch *b = context;
    const size_t floats = psd_row_floats(b->layout);
    place_bases(b, begin, end);
    for (size_t i = begin; i < end; i++) {
        const float *row = row_of(b, i);
        float *base = visit_base(b, i, end);
        psd_row_tail *tail = psd_row_tail_of(b->layout, base);
        if (!tail->flags)
            psd_row_init(&b->origin, b->rows->keys[i], base);
        for (size_t column = 0; column < floats; column++)
            base[column] = row[column] - base[column];
        if (b->origin.optimizer == PSD_CTR)
            base[b->layout.width + PSD_CTR_SLOT] = row[b->layout.width + PSD_CTR_SLOT];
        uint32_t seen_before = tail->flags & PSD_ROW_SEEN;
        *tail = *psd_row_tail_of(b->layout, row);
        tail->flags -= tail->flags & PSD_ROW_EXISTS ? 0 : seen_before;
    }
}

static void account(psd_table *table)
{
    size_t bytes = psd_keymap_bytes(&table->bases);
    table->client->base_bytes += bytes - table->base_bytes;
    table->base_bytes = bytes;
}

static int make_room(psd_table *table, const psd_row_list *writes, const psd_row_list *fetches,
                     psd_buffer *places)
{
    size_t kept = fetches->passing ? 0 : fetches->count;
    PSD_TRY(psd_buffer_reset(places, PSD_MAX(writes->count, kept) * sizeof(uint32_t)));
    PSD_TRY(psd_keymap_reserve(&table->bases, kept));
    account(table);
    return 0;
}

static int send_merged(psd_table *table, PsdMerge merge, const psd_row_list *writes,
                       const psd_row_list *fetches, bool *found)
{
    psd_client *client = table->client;
    psd_table_message message = {.table = PSD_TABLE__INIT};
    PsdRequest how = PSD_REQUEST__INIT;
    pthread_mutex_lock(&table->constants_lock);
    psd_table_put_spec(&message, &table->pushed_spec);
    message.table.pushes = table->pushed_number;
    how.step = table->pushed_step;
    pthread_mutex_unlock(&table->constants_lock);
    message.table.name = "merged";
    message.table.id = table->id;
    how.table = &message.table;
    how.merge = merge;
    how.rank = client->turn;
    how.weights_only = merge != PSD_MERGE__ADD && !fetches->passing;
    int rc = psd_store_merge(table, &how, writes, fetches, found);
    return writes->count && rc != PSD_ENOTFOUND ? psd_client_lose(client, rc) : rc;
}

static int send_differences(void *context, const psd_row_list *writes, const psd_row_list *fetches,
                            bool *found)
{
    psd_table *table = context;
    psd_pool *pool = table->client->pool;
    psd_buffer places = {0};
    int rc = make_room(table, writes, fetches, &places);
    pthread_mutex_lock(&table->constants_lock);
    batch b = {table, table->layout, psd_origin_of(&table->pushed_spec), writes,
               .places = (uint32_t *)places.data};
    pthread_mutex_unlock(&table->constants_lock);
    if (rc == 0) {
        psd_pool_run(pool, writes->count, GRAIN, subtract, &b);
        psd_row_list differences = {writes->count, writes->keys, b.places,
                                    table->bases.entries.data + PSD_KEY_BYTES,
                                    .stride = table->bases.stride};
        rc = send_merged(table, PSD_MERGE__ADD, &differences, fetches, found);
        psd_pool_run(pool, writes->count, GRAIN, take_bases, &b);
    }
    if (rc == 0 && !fetches->passing) {
        b.rows = fetches;
        b.found = found;
        place_bases(&b, 0, fetches->count);
        psd_pool_run(pool, fetches->count, GRAIN, take_bases, &b);
    }
    psd_buffer_free(&places);
    return rc;
}

static int send_gradients(void *context, const psd_row_list *writes, const psd_row_list *fetches,
                          bool *found)
{
    psd_table *table = context;
    PsdMerge merge = table->sharing.mode == PSD_MODE_DIRECT ? PSD_MERGE__UPDATE : PSD_MERGE__STAGE;
    return send_merged(table, merge, writes, fetches, found);
}

/* Their memory grows by doubling, so past half of the budget they must not grow again. */
static bool bases_are_full(const psd_client *client)
{
    return client->base_budget && client->base_bytes > client->base_budget / 2;
}

static void drop_bases(void *context)
{
    psd_table *table = context;
    if (bases_are_full(table->client))
        psd_share_end(table);
    else
        psd_keymap_clear(&table->bases);
}

int psd_share_check(const char *name, const psd_table_spec *spec, psd_sharing sharing)
{
    return sharing.mode == PSD_MODE_SHARED && spec->optimizer.kind == PSD_ADAM
               ? psd_fail(PSD_EINVAL,
                          "table \"%s\": adam's moments cannot be added up across trainers; "
                          "use direct mode, or another optimizer",
                          name)
               : 0;
}

psd_store psd_share_store(psd_table *table)
{
    table->pushed_spec = table->spec;
    table->bases.stride = PSD_KEY_BYTES + table->row_bytes;
    table->refreshed_ns = psd_now_ns();
    if (table->sharing.mode == PSD_MODE_SHARED)
        return (psd_store){send_differences, table, drop_bases, table->sharing.staleness == 1};
    if (psd_mode_shares(table->sharing.mode))
        return (psd_store){send_gradients, table, .on_demand = true};
    return (psd_store){psd_store_exchange, .context = table};
}

void psd_share_end(psd_table *table)
{
    psd_keymap_free(&table->bases);
    account(table);
}

static int refresh(psd_table *table)
{
    uint64_t now = psd_now_ns();
    PSD_TRY(psd_cache_refresh(table->cache));
    table->refreshed_ns = now;
    table->age = 0;
    table->pulled = false;
    return 0;
}

/* Those of the shared tables that are at least `steps` old, or as old as they may get. */
static int refresh_shared(psd_client *client, uint32_t steps)
{
    for (psd_table *table = client->tables; table; table = table->next) {
        if (!table->cache || table->sharing.mode != PSD_MODE_SHARED ||
            table->age < PSD_MIN(steps, table->sharing.staleness))
            continue;
        int rc = refresh(table);
        if (rc == PSD_ENOTFOUND) /* another trainer has dropped it */
            psd_table_end(table);
        else
            PSD_TRY(rc);
    }
    return 0;
}

int psd_share_freshen(psd_table *table)
{
    psd_client *client = table->client;
    if (table->sharing.mode == PSD_MODE_SHARED) {
        PSD_TRY(bases_are_full(client) ? refresh_shared(client, 0) : 0);
        return psd_table_check_handle(table);
    }
    if (table->pulled || (client->max_age_ms &&
                          psd_now_ns() - table->refreshed_ns > client->max_age_ms * PSD_NS_PER_MS))
        PSD_TRY(refresh(table));
    table->pulled = psd_mode_shares(table->sharing.mode);
    return 0;
}

int psd_share_push(psd_table *table, const psd_gradient *gradients, size_t count, psd_update update,
                   psd_stream stream)
{
    update.sums_only = table->sharing.mode != PSD_MODE_SHARED;
    if (!update.sums_only)
        PSD_TRY(psd_share_freshen(table));
    pthread_mutex_lock(&table->constants_lock);
    table->pushed_spec = table->spec;
    table->pushed_number = update.push_number;
    table->pushed_step = update.step;
    pthread_mutex_unlock(&table->constants_lock);
    table->pulled = update.sums_only;
    PSD_TRY(psd_cache_push(table->cache, gradients, count, &update, stream));
    table->staged = table->sharing.mode == PSD_MODE_SYNCHRONOUS;
    return update.sums_only ? psd_client_lose(table->client, refresh(table)) : 0;
}

int psd_share_step(psd_client *client, uint64_t step)
{
    if (client->sharing.mode == PSD_MODE_SYNCHRONOUS)
        return psd_meet(client, step);
    for (psd_table *table = client->tables; table; table = table->next)
        table->age++;
    return refresh_shared(client, UINT32_MAX);
}

static int finish_pass(psd_client *client)
{
    return client->sharing.mode == PSD_MODE_SYNCHRONOUS ? psd_meet_after_pass(client)
                                                        : refresh_shared(client, 0);
}

int psd_finish_pass(psd_client *client)
{
    PSD_CLIENT_CALL(client, finish_pass(client));
}
