/* data.c: requests for rows.
 *
 * A writer reads the job's live rows. A reader has a view of a checkpoint, but reads the live rows
 * instead if it asked to and a trainer has them, or if they are known to equal the view's. */
#include <uv.h>

#include "core/hash.h"
#include "server/job.h"

#define MAX_STREAMS 65536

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

int psd_with_source(psd_call *call, int (*use)(psd_call *, psd_source))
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
            rc = use(call, (psd_source){set, psd_rowset_table(set)});
        served = served && (live || job->pristine == view->fingerprint);
        pthread_rwlock_unlock(&job->gate);
        if (rc || served)
            return rc;
    }
    return saved && !live ? use(call, (psd_source){NULL, saved})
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
    return memory->rescued > PSD_MAX(memory->used / 32, 256U << 10);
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

/* Reads one key of the view by loading its partition alone. */
static int peek(psd_session *session, const PsdTable *table, const uint8_t *key, uint8_t *record,
                uint8_t *found)
{
    uint32_t partition = psd_hash_partition(psd_key_hash(psd_key_at(key)));
    PSD_TRY(psd_excerpt_load(&session->excerpt, session->view->image, table, partition, "loading"));
    PSD_TRY(psd_key_order_sort(&session->order, key, PSD_KEY_BYTES, 1, partition, partition + 1));
    psd_rowset_read(session->excerpt.set, &session->order, record, found);
    return 0;
}

/* Keeps the start and the tail of each record that was found, and returns the bytes of them all. */
static size_t close_up(uint8_t *records, const uint8_t *found, size_t count, size_t row_bytes,
                       size_t kept_bytes)
{
    const size_t tail = sizeof(psd_row_tail);
    const uint8_t *first = kept_bytes < row_bytes ? found : memchr(found, 0, count);
    size_t i = first ? (size_t)(first - found) : count;
    uint8_t *to = records + i * row_bytes;
    for (; i < count; i++) {
        if (!found[i])
            continue;
        memmove(to, records + i * row_bytes, kept_bytes - tail);
        memmove(to + kept_bytes - tail, records + (i + 1) * row_bytes - tail, tail);
        to += kept_bytes;
    }
    return (size_t)(to - records);
}

/* The reply is a byte for each key, 1 if it was found; zeros up to a multiple of 8 bytes; and the
 * records of those that were. */
static int fetch_records(psd_call *call, psd_source from, const uint8_t *keys)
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
    if (from.set)
        psd_rowset_read(from.set, &session->order, records, found);
    for (size_t i = 0; !from.set && i < count; i++)
        PSD_TRY(peek(session, from.table, keys + i * PSD_KEY_BYTES, records + i * row_bytes,
                     &found[i]));
    size_t sent_bytes = psd_fetched_bytes(call->request, psd_table_layout(from.table));
    call->payload->size = marks + close_up(records, found, count, row_bytes, sent_bytes);
    call->server->counters.fetched_rows += count;
    return 0;
}

static int exchange(psd_call *call, psd_source from)
{
    const PsdRequest *request = call->request;
    uint64_t row_bytes = psd_row_bytes(psd_table_layout(from.table));
    uint64_t written =
        request->writes *
        (PSD_KEY_BYTES + psd_written_bytes(request->merge, psd_table_layout(from.table)));
    if (request->row_bytes != row_bytes || request->fetches * row_bytes > PSD_MAX_PAYLOAD_BYTES ||
        call->frame->payload_bytes != written + request->fetches * PSD_KEY_BYTES)
        return psd_fail(PSD_EPROTOCOL, "a request's rows do not fit their table or their frame");
    int rc = from.set ? 0
                      : psd_view_rowset(call->session->view, from.table, request->fetches,
                                        call->may_block, &from.set);
    if (rc)
        return rc;
    if (request->writes)
        PSD_TRY(write_entries(call, from.set));
    return request->fetches ? fetch_records(call, from, call->frame->payload + written) : 0;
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
    return psd_with_source(call, exchange);
}

static int count(psd_call *call, psd_source from)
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
    return psd_with_source(call, count);
}

typedef struct shrinking {
    const psd_call *call;
    psd_rowset *set;
    _Atomic uint64_t deleted;
} shrinking;

static int shrink_run(void *context, size_t table, uint32_t first, uint32_t end)
{
    (void)table;
    shrinking *s = context;
    const PsdRequest *request = s->call->request;
    uint64_t deleted = 0;
    for (uint32_t partition = first; partition < end; partition++)
        PSD_TRY(psd_rowset_shrink(s->set, partition, request->shrink, request->step, &deleted));
    s->deleted += deleted;
    s->call->server->progress_bytes++;
    return 0;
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
        shrinking s = {call, set, 0};
        PSD_TRY(psd_runs_visit(&(psd_runs){shrink_run, &s, 1, session->first, session->end,
                                           psd_rowset_count(set).bytes,
                                           call->server->options.threads}));
        session->stream->deleted = s.deleted;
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
