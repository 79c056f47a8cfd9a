/* scan.c: all rows of a table, a server at a time, over connections of the scan's own. The next
 * piece is asked for before the caller gets this one. */
#include <stdlib.h>

#include "client/client.h"

struct psd_scan {
    psd_table *table;
    unsigned forks;
    psd_channel *channels;
    size_t count, server;
    PsdRequest request; /* it owns the commit, of `since` */
    uint32_t step;
    psd_buffer keys, weights, state, unseen, deleted;
};

static int open_scan(psd_table *table, const char *since, psd_scan **out)
{
    psd_cluster *cluster = &table->client->cluster;
    PSD_TRY(psd_require(out));
    PSD_TRY(psd_cache_flush(table->cache));
    if (since)
        PSD_TRY(psd_lookup(cluster, since));
    psd_scan *scan = malloc(sizeof *scan);
    if (!scan)
        return psd_no_memory();
    *scan = (psd_scan){table, psd_forks(), .count = cluster->count, .request = PSD_REQUEST__INIT,
                       .step = (uint32_t)table->client->step};
    scan->request.table_id = table->id;
    scan->request.name = table->name;
    int rc = psd_channels_open(cluster, 1, false, NULL, &scan->channels);
    if (rc == 0 && since)
        rc = psd_message_copy(cluster->control->reply->commit, &scan->request.commit);
    if (rc < 0)
        psd_scan_close(scan);
    else
        *out = scan;
    return rc;
}

int psd_scan_open(psd_table *table, psd_scan **scan)
{
    PSD_TABLE_CALL(table, open_scan(table, NULL, scan));
}

int psd_admin_scan_since(psd_table *table, const char *since, psd_scan **scan)
{
    PSD_TRY(psd_name_check("checkpoint", since));
    PSD_TABLE_CALL(table, open_scan(table, since, scan));
}

void psd_scan_close(psd_scan *scan)
{
    if (!scan || scan->forks != psd_forks())
        return;
    psd_channels_close(scan->channels, scan->count);
    psd_message_free(scan->request.commit);
    psd_buffer_free(&scan->keys);
    psd_buffer_free(&scan->weights);
    psd_buffer_free(&scan->state);
    psd_buffer_free(&scan->unseen);
    psd_buffer_free(&scan->deleted);
    free(scan);
}

/* Whether a server has more after its last reply. */
static bool has_more(const psd_channel *channel)
{
    return channel->reply->cursor >> 32 < channel->peer->end;
}

static int read_piece(psd_channel *channel, PsdRequest *request, size_t stride)
{
    PSD_TRY(psd_call(channel, PSD_OP__SCAN, request, NULL));
    if (channel->reply->cursor <= request->cursor || channel->frame.payload_bytes % stride)
        return psd_fail(PSD_EPROTOCOL, "server %s: its scan makes no sense",
                        channel->peer->address);
    request->cursor = channel->reply->cursor;
    if (has_more(channel))
        psd_call_ahead(channel, PSD_OP__SCAN, request);
    return 0;
}

static int next_entries(psd_scan *scan, const uint8_t **entries, size_t *count)
{
    size_t stride = PSD_KEY_BYTES + scan->table->row_bytes;
    for (*count = 0; !*count && scan->server < scan->count;) {
        psd_channel *channel = &scan->channels[scan->server];
        PSD_TRY(read_piece(channel, &scan->request, stride));
        *entries = channel->frame.payload;
        *count = channel->frame.payload_bytes / stride;
        scan->server += !has_more(channel);
    }
    return 0;
}

int psd_scan_entries(psd_scan *scan, const uint8_t **entries, size_t *count)
{
    PSD_TRY(psd_require(scan));
    PSD_TABLE_CALL(scan->table, next_entries(scan, entries, count));
}

static int unpack(psd_scan *scan, const uint8_t *entry, size_t count, psd_changes *changes)
{
    psd_layout layout = psd_layout_of(scan->table->spec.optimizer.kind, scan->table->spec.width);
    size_t weight_bytes = layout.width * sizeof(float);
    size_t state_bytes = layout.state_width * sizeof(float);
    PSD_TRY(psd_buffer_reset(&scan->keys, count * sizeof(uint64_t)));
    PSD_TRY(psd_buffer_reset(&scan->deleted, count * sizeof(uint64_t)));
    PSD_TRY(psd_buffer_reset(&scan->weights, count * weight_bytes));
    PSD_TRY(psd_buffer_reset(&scan->state, count * state_bytes));
    PSD_TRY(psd_buffer_reset(&scan->unseen, count * sizeof(uint32_t)));
    uint64_t *keys = (uint64_t *)scan->keys.data;
    uint64_t *deleted = (uint64_t *)scan->deleted.data;
    uint32_t *unseen = (uint32_t *)scan->unseen.data;
    *changes = (psd_changes){
        {0, keys, (float *)scan->weights.data, (float *)scan->state.data}, unseen, 0, deleted};
    for (; count--; entry += PSD_KEY_BYTES + scan->table->row_bytes) {
        const uint8_t *record = entry + PSD_KEY_BYTES;
        const psd_row_tail *tail = psd_row_tail_of(layout, record);
        if (!tail->flags)
            deleted[changes->deleted_count++] = psd_entry_key(entry);
        if (!(tail->flags & PSD_ROW_EXISTS))
            continue;
        size_t row = changes->rows.count++;
        keys[row] = psd_entry_key(entry);
        unseen[row] = (uint32_t)PSD_MAX((int32_t)(scan->step - tail->step), 0);
        memcpy(scan->weights.data + row * weight_bytes, record, weight_bytes);
        memcpy(scan->state.data + row * state_bytes, record + weight_bytes, state_bytes);
    }
    return 0;
}

int psd_admin_scan_next(psd_scan *scan, psd_changes *changes)
{
    const uint8_t *entries = NULL;
    size_t count;
    do {
        PSD_TRY(psd_scan_entries(scan, &entries, &count));
        PSD_TRY(unpack(scan, entries, count, changes));
    } while (count && !changes->rows.count && !changes->deleted_count);
    return 0;
}

int psd_scan_next(psd_scan *scan, psd_rows *rows)
{
    psd_changes changes;
    PSD_TRY(psd_require(rows));
    do
        PSD_TRY(psd_admin_scan_next(scan, &changes));
    while (!changes.rows.count && changes.deleted_count);
    *rows = changes.rows;
    return 0;
}

static int add_up(psd_table *table, uint64_t *digest, uint64_t *rows)
{
    psd_scan *scan;
    uint64_t sum = 0;
    uint64_t count = 0;
    PSD_TRY(open_scan(table, NULL, &scan));
    scan->request.digest = true;
    int rc = 0;
    while (rc == 0 && scan->server < scan->count) {
        psd_channel *channel = &scan->channels[scan->server];
        if ((rc = read_piece(channel, &scan->request, 1)) == 0) {
            sum += channel->reply->digest;
            count += channel->reply->rows;
            scan->server += !has_more(channel);
        }
    }
    psd_scan_close(scan);
    if (digest)
        *digest = sum;
    if (rows)
        *rows = count;
    return rc;
}

int psd_digest(psd_table *table, uint64_t *digest, uint64_t *rows)
{
    PSD_TABLE_CALL(table, add_up(table, digest, rows));
}
