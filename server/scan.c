/* scan.c: a table's rows, their digest, or their changes since a checkpoint, a piece at a time.
 * A cursor is a partition, shifted left by 32, plus the low half of a hash. */
#include "server/job.h"

#define SCAN_BYTES (1U << 20) /* that a reply aims at */
#define DIGEST_SCANS 8        /* times as many for a digest, which sends none of them */

typedef struct comparison {
    psd_buffer entries, records, found;
} comparison;

/* Collects a range of one rowset, and looks its keys up in the other. */
static int pair_up(psd_call *call, psd_rowset *one, psd_rowset *other, uint64_t cursor,
                   uint64_t high, comparison *c)
{
    uint32_t partition = (uint32_t)(cursor >> 32);
    size_t stride = PSD_KEY_BYTES + psd_rowset_row_bytes(one);
    c->entries.size = 0;
    PSD_TRY(psd_rowset_collect(one, partition, (uint32_t)cursor, high, &c->entries));
    size_t count = c->entries.size / stride;
    PSD_TRY(psd_buffer_reset(&c->found, count));
    PSD_TRY(psd_buffer_reset(&c->records, count * psd_rowset_row_bytes(other)));
    PSD_TRY(psd_key_order_sort(&call->session->order, c->entries.data, stride, count, partition,
                               partition + 1));
    psd_rowset_read(other, &call->session->order, c->records.data, c->found.data);
    return 0;
}

static bool is_row(const uint8_t *record, size_t row_bytes)
{
    return *psd_record_flags(record, row_bytes) & PSD_ROW_EXISTS;
}

/* Appends the rows that are new or differ, and an entry of zeros for each that is gone. */
static int append_changes(psd_call *call, psd_rowset *now, psd_rowset *then, uint64_t cursor,
                          uint64_t high, comparison *c)
{
    size_t bytes = psd_rowset_row_bytes(now);
    size_t old_bytes = psd_rowset_row_bytes(then);
    PSD_TRY(pair_up(call, now, then, cursor, high, c));
    for (size_t i = 0; i < c->found.size; i++) {
        const uint8_t *entry = c->entries.data + i * (PSD_KEY_BYTES + bytes);
        if (is_row(entry + PSD_KEY_BYTES, bytes) &&
            (!c->found.data[i] || bytes != old_bytes ||
             memcmp(entry + PSD_KEY_BYTES, c->records.data + i * bytes, bytes)))
            PSD_TRY(psd_buffer_append(call->payload, entry, PSD_KEY_BYTES + bytes));
    }
    PSD_TRY(pair_up(call, then, now, cursor, high, c));
    for (size_t i = 0; i < c->found.size; i++) {
        const uint8_t *entry = c->entries.data + i * (PSD_KEY_BYTES + old_bytes);
        if (is_row(entry + PSD_KEY_BYTES, old_bytes) &&
            !(c->found.data[i] && is_row(c->records.data + i * bytes, bytes)))
            PSD_TRY(psd_append_deletion(call->payload, psd_key_at(entry), bytes));
    }
    return 0;
}

/* Moves the payload's rows into the reply's digest. */
static void digest_entries(psd_call *call, size_t row_bytes)
{
    psd_buffer *entries = call->payload;
    for (size_t at = 0; at < entries->size; at += PSD_KEY_BYTES + row_bytes)
        if (is_row(entries->data + at + PSD_KEY_BYTES, row_bytes)) {
            call->reply.digest +=
                psd_checksum(entries->data + at, PSD_KEY_BYTES + row_bytes - sizeof(psd_row_tail));
            call->reply.rows++;
        }
    entries->size = 0;
}

/* The table as the `since` view has it: by its id, or else by its name. NULL without either. */
static const PsdTable *earlier_table(const psd_call *call)
{
    if (!call->request->commit)
        return NULL;
    const PsdCommit *then = call->session->since->commit;
    const PsdTable *table = psd_table_by_id(then->tables, then->n_tables, call->request->table_id);
    return table ? table : psd_table_by_name(then->tables, then->n_tables, call->request->name);
}

/* Scans from the cursor to a point in the same partition, and adds the bytes covered to *work. */
static int scan_piece(psd_call *call, psd_source from, comparison *c, uint64_t *work)
{
    psd_session *session = call->session;
    const PsdTable *earlier = earlier_table(call);
    uint64_t cursor = call->reply.cursor;
    uint32_t partition = (uint32_t)(cursor >> 32);
    size_t row_bytes = psd_row_bytes(psd_table_layout(from.table));
    if (!from.set) {
        PSD_TRY(psd_excerpt_load(&session->excerpt, session->view->image, from.table, partition,
                                 "loading"));
        from.set = session->excerpt.set;
    }
    uint64_t records = psd_rowset_tally(from.set, partition).records;
    if (earlier) {
        PSD_TRY(psd_excerpt_load(&session->since_excerpt, session->since->image, earlier, partition,
                                 "loading"));
        records += psd_rowset_tally(session->since_excerpt.set, partition).records;
    }
    uint64_t bytes = records * (PSD_KEY_BYTES + row_bytes);
    /* Each piece walks the partition's whole index, so a huge partition has larger pieces. */
    uint64_t pieces = bytes / PSD_MAX(SCAN_BYTES, 8 * records) + 1;
    uint64_t high = PSD_MIN((uint32_t)cursor + psd_div_up(PSD_HASH_END, pieces), PSD_HASH_END);
    if (earlier)
        PSD_TRY(append_changes(call, from.set, session->since_excerpt.set, cursor, high, c));
    else
        PSD_TRY(psd_rowset_collect(from.set, partition, (uint32_t)cursor, high, call->payload));
    if (call->request->digest)
        digest_entries(call, row_bytes);
    call->reply.cursor = ((uint64_t)partition << 32) + high;
    *work += bytes / pieces;
    return 0;
}

static int scan(psd_call *call, psd_source from)
{
    PsdReply *reply = &call->reply;
    uint64_t enough = call->request->digest ? DIGEST_SCANS * SCAN_BYTES : SCAN_BYTES;
    uint32_t end = call->session->end;
    end = call->request->until ? PSD_MIN(call->request->until, end) : end;
    comparison c = {0};
    int rc = 0;
    reply->cursor = PSD_MAX(call->request->cursor, (uint64_t)call->session->first << 32);
    reply->digest = reply->rows = call->payload->size = 0;
    for (uint64_t work = 0; rc == 0 && work < enough && reply->cursor >> 32 < end;)
        rc = scan_piece(call, from, &c, &work);
    psd_buffer_free(&c.entries);
    psd_buffer_free(&c.records);
    psd_buffer_free(&c.found);
    return rc;
}

int psd_serve_scan(psd_call *call)
{
    psd_session *session = call->session;
    psd_view *since;
    if (call->request->commit) {
        PSD_TRY(psd_commit_check(call->request->commit));
        PSD_TRY(psd_view_open(call->server, call->request->commit, session->first, session->end,
                              &since));
        if (since != session->since)
            psd_excerpt_free(&session->since_excerpt);
        psd_view_release(session->since);
        session->since = since;
    }
    return psd_with_source(call, scan);
}
