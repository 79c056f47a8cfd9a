/* scan.c: all rows of a table, over connections of the scan's own. Each is a lane that walks some
 * of one server's partitions. Lanes take turns, and ask for their next piece before the caller
 * gets this one, so the servers gather many at once. */
#include <stdlib.h>

#include "client/client.h"

#define MAX_LANES 5                 /* to a server */
#define BYTES_FOR_LANES (16U << 20) /* a server with fewer gets one */

typedef struct lane {
    uint64_t cursor;
    uint32_t until;
} lane;

struct psd_scan {
    psd_table *table;
    unsigned forks;
    psd_channel *channels;
    size_t count, each, turn; /* of the lanes */
    PsdRequest request;       /* it owns the commit, of `since` */
    uint32_t step;
    psd_buffer keys, weights, state, unseen, deleted;
    lane lanes[];
};

/* `counted` holds the server's count of the table. */
static void split(lane *lanes, size_t count, const psd_channel *counted)
{
    const psd_peer *peer = counted->peer;
    count = counted->reply->bytes < BYTES_FOR_LANES ? 1 : count;
    for (size_t i = 0; i < count; i++) {
        lanes[i].cursor = (uint64_t)(i ? lanes[i - 1].until : peer->first) << 32;
        lanes[i].until = peer->first + (uint32_t)((peer->end - peer->first) * (i + 1) / count);
    }
}

static int open_scan(psd_table *table, const char *since, psd_scan **out)
{
    psd_cluster *cluster = &table->client->cluster;
    PSD_TRY(psd_require(out));
    PSD_TRY(psd_cache_flush(table->cache));
    /* Counting also makes the servers keep a reader's checkpoint open between its scans. */
    PSD_TRY(psd_table_count(table->client, table->id, &(uint64_t){0}, &(uint64_t){0}));
    /* An odd number of lanes are at different locks of the server, and so are the rows of a dump
     * when it is loaded. */
    size_t each = PSD_MIN(psd_div_up(psd_core_count(), cluster->count) | 1, MAX_LANES);
    psd_scan *scan = calloc(1, sizeof *scan + cluster->count * each * sizeof(lane));
    if (!scan)
        return psd_no_memory();
    *scan = (psd_scan){table,
                       psd_forks(),
                       .count = cluster->count * each,
                       .each = each,
                       .request = PSD_REQUEST__INIT,
                       .step = (uint32_t)table->client->step};
    scan->request.table_id = table->id;
    scan->request.name = table->name;
    for (size_t i = 0; i < cluster->count; i++)
        split(scan->lanes + i * each, each, &cluster->control[i]);
    int rc = psd_channels_open(cluster, each, false, NULL, &scan->channels);
    if (rc == 0 && since && (rc = psd_lookup(cluster, since, NULL)) == 0)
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

static bool has_more(const lane *l)
{
    return l->cursor >> 32 < l->until;
}

static const PsdRequest *request_of(psd_scan *scan, const lane *l)
{
    scan->request.cursor = l->cursor;
    scan->request.until = l->until;
    return &scan->request;
}

static int read_piece(psd_scan *scan, size_t at)
{
    psd_channel *channel = &scan->channels[at];
    lane *l = &scan->lanes[at];
    PSD_TRY(psd_call(channel, PSD_OP__SCAN, request_of(scan, l), NULL));
    if (channel->reply->cursor <= l->cursor ||
        channel->frame.payload_bytes % (PSD_KEY_BYTES + scan->table->row_bytes))
        return psd_fail(PSD_EPROTOCOL, "server %s: its scan makes no sense",
                        channel->peer->address);
    l->cursor = channel->reply->cursor;
    if (has_more(l))
        psd_call_ahead(channel, PSD_OP__SCAN, request_of(scan, l));
    return 0;
}

/* The channel that holds the next piece; NULL at the end. */
static int next_piece(psd_scan *scan, const psd_channel **piece)
{
    *piece = NULL;
    for (size_t tried = 0; tried < scan->count && !*piece; tried++) {
        size_t servers = scan->count / scan->each;
        size_t at = scan->turn % servers * scan->each + scan->turn / servers;
        if (has_more(&scan->lanes[at])) {
            PSD_TRY(read_piece(scan, at));
            *piece = &scan->channels[at];
        }
        scan->turn = (scan->turn + 1) % scan->count;
    }
    return 0;
}

static int next_entries(psd_scan *scan, const uint8_t **entries, size_t *count)
{
    const psd_channel *piece;
    do
        PSD_TRY(next_piece(scan, &piece));
    while (piece && !piece->frame.payload_bytes);
    *entries = piece ? piece->frame.payload : NULL;
    *count = piece ? piece->frame.payload_bytes / (PSD_KEY_BYTES + scan->table->row_bytes) : 0;
    return 0;
}

int psd_scan_entries(psd_scan *scan, const uint8_t **entries, size_t *count)
{
    PSD_TRY(psd_require(scan));
    PSD_TABLE_CALL(scan->table, next_entries(scan, entries, count));
}

static int unpack(psd_scan *scan, const uint8_t *entry, size_t count, psd_changes *changes)
{
    psd_layout layout = scan->table->layout;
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
            deleted[changes->deleted_count++] = psd_key_at(entry);
        if (!(tail->flags & PSD_ROW_EXISTS))
            continue;
        size_t row = changes->rows.count++;
        keys[row] = psd_key_at(entry);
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
    int rc;
    for (const psd_channel *piece; (rc = next_piece(scan, &piece)) == 0 && piece;) {
        sum += piece->reply->digest;
        count += piece->reply->rows;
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
