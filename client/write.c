/* write.c: whole rows, written straight to the servers, as psd_set and psctl do. */
#include "client/client.h"
#include "core/compose.h"

#define COMPOSED_BYTES (8U << 20) /* sent at a time */
#define GRAIN_BYTES (256U << 10)  /* of one thread's turn */

static int put_entries(psd_table *table, const psd_buffer *entries, PsdMerge merge)
{
    size_t stride = PSD_KEY_BYTES + table->row_bytes;
    size_t count = entries->size / stride;
    if (!count)
        return 0;
    psd_buffer arrays = {0};
    PSD_TRY(psd_cache_flush(table->cache));
    PSD_TRY(psd_buffer_reset(&arrays, count * (sizeof(uint64_t) + sizeof(uint32_t))));
    uint64_t *keys = (uint64_t *)arrays.data;
    uint32_t *places = (uint32_t *)(keys + count);
    for (size_t i = 0; i < count; i++) {
        keys[i] = psd_key_at(entries->data + i * stride);
        places[i] = (uint32_t)i;
    }
    table->client->changed = true;
    psd_row_list writes = {count, keys, places, entries->data + PSD_KEY_BYTES, .stride = stride};
    PsdRequest how = PSD_REQUEST__INIT;
    how.merge = merge;
    int rc = psd_store_merge(table, &how, &writes, NULL, NULL);
    psd_buffer_free(&arrays);
    return rc < 0 ? rc : psd_cache_forget(table->cache);
}

int psd_store_entries(psd_table *table, const psd_buffer *entries)
{
    return put_entries(table, entries, PSD_MERGE__REPLACE);
}

typedef struct composing {
    const psd_table *table;
    const psd_rows *rows;
    uint32_t step;
    const uint32_t *unseen;
    size_t first; /* the row that `entries` starts with */
    psd_buffer entries;
} composing;

static void compose(void *context, size_t begin, size_t end)
{
    const composing *c = context;
    for (size_t i = begin; i < end; i++) {
        uint8_t *entry = c->entries.data + i * (PSD_KEY_BYTES + c->table->row_bytes);
        psd_rows row = psd_rows_slice(&c->table->spec, c->rows, c->first + i, 1);
        memcpy(entry, row.keys, PSD_KEY_BYTES);
        psd_row_compose(&c->table->spec, row.weights, row.state,
                        c->step - (c->unseen ? c->unseen[c->first + i] : 0),
                        (float *)(entry + PSD_KEY_BYTES));
    }
}

int psd_store_aged_rows(psd_table *table, const psd_rows *rows, PsdMerge merge, uint64_t step,
                        const uint32_t *unseen)
{
    const size_t stride = PSD_KEY_BYTES + table->row_bytes;
    if (rows->count && (!rows->keys || !rows->weights))
        return psd_fail(PSD_EINVAL, "keys or weights is NULL");
    PSD_TRY(psd_rows_check(table->client->pool, &table->spec, rows));
    composing c = {table, rows, (uint32_t)step, .unseen = unseen};
    int rc = 0;
    for (size_t count; rc == 0 && c.first < rows->count; c.first += count) {
        count = PSD_MIN(rows->count - c.first, COMPOSED_BYTES / stride);
        if ((rc = psd_buffer_reset(&c.entries, count * stride)) == 0) {
            psd_pool_run(table->client->pool, count, GRAIN_BYTES / stride, compose, &c);
            rc = put_entries(table, &c.entries, merge);
        }
    }
    psd_buffer_free(&c.entries);
    return rc;
}

int psd_store_rows(psd_table *table, const psd_rows *rows, PsdMerge merge)
{
    return psd_store_aged_rows(table, rows, merge, table->client->step + 1, NULL);
}
