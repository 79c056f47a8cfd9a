/* data.c: requests for rows.
 *
 * A writer reads the job's live rows. A reader has a view of a checkpoint, but reads the live rows
 * instead if it asked to and a trainer has them, or if they are known to equal the view's. */
#include <uv.h>

#include "core/hash.h"
#include "server/job.h"

#define MAX_STREAMS 65536
#define SCAN_BYTES (2U << 20) /* that a reply aims at */
#define DIGEST_SCANS 32       /* times as many for a digest, which sends none of them */

/* Where a table's rows are: in `set`, or else in the session's view. */
typedef struct source {
    psd_rowset *set;
    const PsdTable *table;
} source;

static int bind_stream(psd_call *call)
{
    psd_job *job = call->session->job;
    size_t at = 0;
    while (at < job->n_streams && job->streams[at]->id != call->request->id)
        at++;
    if (at == MAX_STREAMS)
        return psd_fail(PSD_EFULL, "the job has its limit of %d writing connections", MAX_STREAMS);
    PsdStream fresh = PSD_STREAM__INIT;
    fresh.id = call->request->id;
    if (at == job->n_streams)
        PSD_TRY(PSD_APPEND(job, streams, &fresh));
    /* Whatever is still on its way over the stream's last connection is now refused. */
    PsdStream *stream = call->session->stream = job->streams[at];
    stream->connection = call->session->connection;
    call->reply.sequence = stream->sequence;
    return 0;
}

int psd_serve_bind(psd_call *call)
{
    psd_session *session = call->session;
    const PsdRequest *request = call->request;
    psd_session_unbind(session);
    session->epoch = request->epoch;
    session->live = request->live;
    if (request->commit) {
        PSD_TRY(psd_check_share(call->server, request));
        session->first = request->first;
        session->end = request->end;
        return psd_view_open(call->server, request->commit, request->first, request->end,
                             &session->view);
    }
    PSD_TRY(psd_check_role(session, PSD_ROLE_WRITE));
    session->first = call->server->first;
    session->end = call->server->end;
    PSD_TRY(psd_job_get(call->server, request->job, &session->job));
    return psd_job_exclusively(call, bind_stream);
}

static int enter(const psd_call *call)
{
    pthread_rwlock_t *gate = &call->session->job->gate;
    return (call->may_block ? pthread_rwlock_rdlock(gate) : pthread_rwlock_tryrdlock(gate))
               ? PSD_WOULD_BLOCK
               : 0;
}

/* Calls `use` on the requested table, and again if a writer came between. */
static int with_source(psd_call *call, int (*use)(psd_call *, source))
{
    psd_session *session = call->session;
    const psd_view *view = session->view;
    uint64_t id = call->request->table_id;
    const PsdTable *saved =
        view ? psd_table_by_id(view->commit->tables, view->commit->n_tables, id) : NULL;
    if (view && !session->job)
        session->job = psd_job_find(call->server, view->commit->job);
    psd_job *job = session->job;
    bool live = !view;
    if (job && (live || session->live || job->pristine == view->fingerprint)) {
        if (enter(call))
            return PSD_WOULD_BLOCK;
        live = live || (session->live && job->epoch >= PSD_MAX(session->epoch, 1));
        psd_rowset *set = psd_job_rowset(job, id);
        int rc = view ? 0 : psd_job_check_epoch(session);
        bool shared = !live && set && saved && psd_rowset_table(set)->lineage == saved->lineage &&
                      job->pristine == view->fingerprint;
        bool served = set && (live || shared);
        if (rc == 0 && served)
            rc = use(call, (source){set, psd_rowset_table(set)});
        served = served && (live || job->pristine == view->fingerprint);
        pthread_rwlock_unlock(&job->gate);
        if (rc || served)
            return rc;
    }
    return saved && !live ? use(call, (source){NULL, saved})
                          : psd_fail(PSD_ENOTFOUND, "the table has been dropped");
}

/* 1 for the stream's next write, and 0 for one that has been applied. */
static int check_sequence(const psd_call *call)
{
    const PsdStream *stream = call->session->stream;
    if (stream->connection != call->session->connection)
        return psd_fail(PSD_ENETWORK, "another connection has taken this one's place");
    if (call->request->sequence > stream->sequence + 1 || stream->torn)
        return psd_fail(PSD_EPROTOCOL, "an earlier write has failed");
    return call->request->sequence > stream->sequence;
}

static bool rescue_buffer_full(const psd_memory *memory)
{
    return memory->rescued > PSD_MAX(memory->used / 20, 256U << 10);
}

static int write_entries(psd_call *call, psd_rowset *set)
{
    psd_session *session = call->session;
    const PsdRequest *request = call->request;
    if (!session->stream)
        return psd_fail(PSD_EREADONLY, "a reader cannot write");
    int rc = check_sequence(call);
    if (rc <= 0)
        return rc;
    psd_layout layout = psd_table_layout(psd_rowset_table(set));
    PSD_TRY(psd_key_order_sort(&session->order, call->frame->payload,
                               PSD_KEY_BYTES + psd_written_bytes(request->merge, layout),
                               request->writes, session->first, session->end));
    if (session->job->pristine)
        session->job->pristine = 0;
    rc = request->merge ? psd_merge(call, set) : psd_rowset_write(set, &session->order);
    if (rc == PSD_EFULL)
        call->server->counters.refused_writes++;
    PSD_TRY(rc);
    session->stream->sequence++;
    call->server->counters.written_rows += request->writes;
    return 0;
}

/* The reply is a byte for each key, 1 if it was found; zeros up to a multiple of 8 bytes; and the
 * records of those that were. */
static int fetch_records(psd_call *call, psd_rowset *set, const uint8_t *keys)
{
    psd_session *session = call->session;
    size_t count = call->request->fetches;
    size_t row_bytes = call->request->row_bytes;
    size_t marks = psd_round_up(count, 8);
    PSD_TRY(psd_key_order_sort(&session->order, keys, PSD_KEY_BYTES, count, session->first,
                               session->end));
    PSD_TRY(psd_buffer_reset(call->payload, marks + count * row_bytes));
    uint8_t *found = call->payload->data;
    uint8_t *records = found + marks;
    memset(found + count, 0, marks - count);
    psd_rowset_read(set, &session->order, records, found);
    const uint8_t *absent = memchr(found, 0, count);
    size_t kept = absent ? (size_t)(absent - found) : count;
    for (size_t i = kept; i < count; i++)
        if (found[i])
            memcpy(records + kept++ * row_bytes, records + i * row_bytes, row_bytes);
    call->payload->size = marks + kept * row_bytes;
    call->server->counters.fetched_rows += count;
    return 0;
}

static int exchange(psd_call *call, source from)
{
    const PsdRequest *request = call->request;
    uint64_t row_bytes = psd_row_bytes(psd_table_layout(from.table));
    uint64_t written =
        request->writes *
        (PSD_KEY_BYTES + psd_written_bytes(request->merge, psd_table_layout(from.table)));
    if (request->row_bytes != row_bytes || request->fetches * row_bytes > PSD_MAX_PAYLOAD_BYTES ||
        call->frame->payload_bytes != written + request->fetches * PSD_KEY_BYTES)
        return psd_fail(PSD_EPROTOCOL, "a request's rows do not fit their table or their frame");
    int rc =
        from.set ? 0 : psd_view_rowset(call->session->view, from.table, call->may_block, &from.set);
    if (rc)
        return rc;
    if (request->writes)
        PSD_TRY(write_entries(call, from.set));
    return request->fetches ? fetch_records(call, from.set, call->frame->payload + written) : 0;
}

static bool writes_must_wait(const psd_call *call)
{
    const psd_job *job = call->session->job;
    uint64_t held_until_ns = job ? job->held_until_ns : 0;
    return rescue_buffer_full(&call->server->memory) ||
           (held_until_ns && psd_now_ns() < held_until_ns);
}

int psd_serve_exchange(psd_call *call)
{
    if (call->request->writes && writes_must_wait(call)) {
        if (!call->may_block)
            return PSD_WOULD_BLOCK;
        while (writes_must_wait(call))
            uv_sleep(1);
    }
    return with_source(call, exchange);
}

static int count(psd_call *call, source from)
{
    const psd_session *session = call->session;
    psd_rowset_totals totals = from.set ? psd_rowset_count(from.set) : (psd_rowset_totals){0};
    for (uint32_t partition = session->first; partition < session->end && !from.set; partition++) {
        psd_tally tally = psd_image_tally(session->view->image, from.table, partition);
        totals.rows += tally.rows;
        totals.records += tally.records;
    }
    call->reply.rows = totals.rows;
    call->reply.bytes =
        totals.records * (PSD_KEY_BYTES + psd_row_bytes(psd_table_layout(from.table)));
    return 0;
}

int psd_serve_count(psd_call *call)
{
    return with_source(call, count);
}

/* ---- Scans. A cursor is a partition, shifted left by 32, plus the low half of a hash. ---- */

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
            PSD_TRY(psd_append_deletion(call->payload, psd_entry_key(entry), bytes));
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
static int scan_piece(psd_call *call, source from, comparison *c, uint64_t *work)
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
    uint64_t pieces = bytes / PSD_MAX(SCAN_BYTES, 4 * records) + 1;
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

static int scan(psd_call *call, source from)
{
    PsdReply *reply = &call->reply;
    uint64_t enough = call->request->digest ? DIGEST_SCANS * SCAN_BYTES : SCAN_BYTES;
    comparison c = {0};
    int rc = 0;
    reply->cursor = PSD_MAX(call->request->cursor, (uint64_t)call->session->first << 32);
    reply->digest = reply->rows = call->payload->size = 0;
    for (uint64_t work = 0; rc == 0 && work < enough && reply->cursor >> 32 < call->session->end;)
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
    return with_source(call, scan);
}

static int shrink(psd_call *call)
{
    const PsdRequest *request = call->request;
    psd_session *session = call->session;
    psd_rowset *set;
    PSD_TRY(psd_job_writable(session, request->table_id, &set));
    if (!request->shrink || (request->shrink->decay && psd_rowset_table(set)->optimizer != PSD_CTR))
        return psd_fail(PSD_EINVAL, "only the rows of a ctr table decay");
    int fresh = check_sequence(call);
    PSD_TRY(fresh);
    if (fresh) {
        psd_save_join(session->job);
        session->job->pristine = 0;
        session->stream->deleted = 0;
        for (uint32_t partition = session->first; partition < session->end; partition++) {
            PSD_TRY(psd_rowset_shrink(set, partition, request->shrink, request->step,
                                      &session->stream->deleted));
            call->server->progress_bytes++;
        }
        session->stream->sequence++;
    }
    call->reply.deleted = session->stream->deleted;
    call->reply.rows = psd_rowset_count(set).rows;
    return 0;
}

int psd_serve_shrink(psd_call *call)
{
    return psd_job_exclusively(call, shrink);
}
