#include "server/request.h"

#include <stdlib.h>

#include "server/job.h"
#include "server/ledger.h"

#define GREETING_BYTES 1024 /* all that a stranger may send */

static int serve_hello(psd_call *call)
{
    psd_server *server = call->server;
    psd_session *session = call->session;
    PsdReply *reply = &call->reply;
    if (session->role == PSD_ROLE_NONE)
        return psd_fail(PSD_EDENIED, "it takes only TLS: give a key file from `psctl keygen`");
    if (!session->greeted && server->connections++ >= server->max_connections) {
        server->connections--;
        return psd_fail(PSD_EFULL, "it has its limit of %u connections (max_connections)",
                        (unsigned)server->max_connections);
    }
    session->greeted = true;
    const psd_job *job = psd_job_find(server, call->request->job);
    pthread_mutex_lock(&server->lock);
    PsdIdentity *identity = reply->identity = &call->room.identity;
    *identity = *server->identity;
    identity->members = call->room.members;
    for (size_t i = 0; i < identity->n_members; i++)
        identity->members[i] = server->identity->members[i];
    reply->id = job ? job->head : 0;
    reply->step = job ? job->head_step : 0;
    pthread_mutex_unlock(&server->lock);
    reply->boots = server->boots;
    reply->n_boots = server->boot_count;
    reply->epoch = server->clock;
    return 0;
}

static int serve_status(psd_call *call)
{
    psd_server_stats stats;
    PSD_TRY(psd_server_stats_take(call->server, &stats));
    for (size_t i = 0; i < stats.table_count; i++)
        call->reply.rows += stats.tables[i].rows;
    psd_server_stats_free(&stats);
#define VALUE(name, help) stats.name,
    const uint64_t values[] = {PSD_SERVER_COUNTERS(VALUE) PSD_SERVER_GAUGES(VALUE)};
#undef VALUE
    call->reply.step = psd_now_ns() - call->server->started_ns;
    call->reply.message = (char *)psd_version();
    return psd_numbers_set(&call->reply.counters, &call->reply.n_counters, values,
                           PSD_COUNT_OF(values));
}

static int serve_form(psd_call *call)
{
    return psd_server_form(call->server, call->request->ids, call->request->n_ids);
}

enum {
    QUICK = 1,   /* tried on the loop first */
    FORMED = 2,  /* the server must have joined a cluster */
    LEDGER = 4,  /* for the holder of partition 0, under ledger_lock */
    NAMED = 8,   /* it names a job */
    READER = 16, /* after any BIND */
    WRITER = 32, /* after a writer's */
};

static const struct {
    psd_handler *serve;
    psd_role role;
    unsigned traits;
} operations[] = {
    [PSD_OP__HELLO] = {serve_hello, PSD_ROLE_NONE, QUICK},
    [PSD_OP__STATUS] = {serve_status, PSD_ROLE_READ, 0},
    [PSD_OP__FORM] = {serve_form, PSD_ROLE_WRITE, 0},
    [PSD_OP__LOAD] = {psd_serve_load, PSD_ROLE_WRITE, FORMED | NAMED},
    [PSD_OP__DISCARD] = {psd_serve_discard, PSD_ROLE_WRITE, FORMED | NAMED},
    [PSD_OP__VERIFY] = {psd_serve_verify, PSD_ROLE_READ, 0},
    [PSD_OP__SETTLE] = {psd_serve_settle, PSD_ROLE_WRITE, FORMED | NAMED},
    [PSD_OP__BIND] = {psd_serve_bind, PSD_ROLE_READ, NAMED},
    [PSD_OP__EXCHANGE] = {psd_serve_exchange, PSD_ROLE_READ, QUICK | READER},
    [PSD_OP__SCAN] = {psd_serve_scan, PSD_ROLE_READ, READER},
    [PSD_OP__COUNT] = {psd_serve_count, PSD_ROLE_READ, READER},
    [PSD_OP__DECLARE] = {psd_serve_declare, PSD_ROLE_WRITE, WRITER},
    [PSD_OP__UNDECLARE] = {psd_serve_undeclare, PSD_ROLE_WRITE, WRITER},
    [PSD_OP__SHRINK] = {psd_serve_shrink, PSD_ROLE_ADMIN, WRITER},
    [PSD_OP__CUT] = {psd_serve_cut, PSD_ROLE_WRITE, WRITER},
    [PSD_OP__SAVED] = {psd_serve_saved, PSD_ROLE_WRITE, WRITER},
    [PSD_OP__HOLD] = {psd_serve_hold, PSD_ROLE_WRITE, WRITER},
    [PSD_OP__APPLY] = {psd_serve_apply, PSD_ROLE_WRITE, WRITER},
    [PSD_OP__MEET] = {psd_serve_meet, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__JOIN] = {psd_serve_join, PSD_ROLE_READ, LEDGER | NAMED},
    [PSD_OP__BEAT] = {psd_serve_beat, PSD_ROLE_READ, LEDGER | NAMED},
    [PSD_OP__LEAVE] = {psd_serve_leave, PSD_ROLE_READ, LEDGER | NAMED},
    [PSD_OP__CATALOGUE] = {psd_serve_catalogue, PSD_ROLE_READ, LEDGER | NAMED},
    [PSD_OP__CREATE] = {psd_serve_create, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__RENAME] = {psd_serve_rename, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__DROP] = {psd_serve_drop, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__ARRIVE] = {psd_serve_arrive, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__AWAIT] = {psd_serve_await, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__REPORT] = {psd_serve_report, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__COMMIT] = {psd_serve_commit, PSD_ROLE_WRITE, LEDGER | NAMED},
    [PSD_OP__LOOKUP] = {psd_serve_lookup, PSD_ROLE_READ, LEDGER | NAMED},
    [PSD_OP__CHECKPOINTS] = {psd_serve_checkpoints, PSD_ROLE_READ, LEDGER | NAMED},
    [PSD_OP__JOBS] = {psd_serve_jobs, PSD_ROLE_READ, LEDGER},
    [PSD_OP__RESTORE] = {psd_serve_restore, PSD_ROLE_WRITE, FORMED | LEDGER | NAMED},
    [PSD_OP__FORK] = {psd_serve_fork, PSD_ROLE_WRITE, FORMED | LEDGER | NAMED},
    [PSD_OP__DROP_CHECKPOINT] = {psd_serve_drop_checkpoint, PSD_ROLE_WRITE,
                                 FORMED | LEDGER | NAMED},
    [PSD_OP__DROP_JOB] = {psd_serve_drop_job, PSD_ROLE_ADMIN, FORMED | LEDGER | NAMED},
};

int psd_session_admit(void *context, const psd_prefix *prefix)
{
    const psd_session *session = context;
    if (prefix->op >= PSD_COUNT_OF(operations) || !operations[prefix->op].serve)
        return psd_fail(PSD_EPROTOCOL, "%u is not an operation", prefix->op);
    if (!session->greeted && (prefix->op != PSD_OP__HELLO || prefix->payload_bytes ||
                              prefix->header_bytes > GREETING_BYTES))
        return psd_fail(PSD_EPROTOCOL, "a connection must begin with a greeting");
    if (prefix->payload_bytes > PSD_MAX_PAYLOAD_BYTES &&
        (prefix->op != PSD_OP__ARRIVE || session->role < PSD_ROLE_WRITE))
        return psd_fail(PSD_EPROTOCOL, "a frame is over the limit of %u bytes",
                        PSD_MAX_PAYLOAD_BYTES);
    return 0;
}

int psd_check_role(const psd_session *session, psd_role role)
{
    return session->role >= role ? 0
                                 : psd_fail(PSD_EDENIED, "this needs a key that is %s, not %s",
                                            psd_role_name(role), psd_role_name(session->role));
}

static int check_call(psd_call *call, psd_role role, unsigned traits)
{
    psd_server *server = call->server;
    const psd_session *session = call->session;
    PSD_TRY(psd_check_role(session, role));
    if (!server->ready) {
        if (!call->may_block)
            return PSD_WOULD_BLOCK;
        pthread_mutex_lock(&server->lock);
        while (!server->ready && !server->stopping)
            psd_wait_locked(&server->changed, &server->lock, 100);
        pthread_mutex_unlock(&server->lock);
        PSD_TRY(psd_check_running(server));
    }
    if (traits & NAMED)
        PSD_TRY(psd_name_check("job", call->request->job));
    if (traits & FORMED && !server->end)
        return psd_fail(PSD_EMISMATCH, "it belongs to no cluster yet");
    if (traits & LEDGER && server->first)
        return psd_fail(PSD_EMISMATCH, "it does not hold partition 0");
    if (traits & (READER | WRITER) && !session->stream && (traits & WRITER || !session->view))
        return psd_fail(PSD_EPROTOCOL, "the connection is not bound to a job for that");
    if (session->role >= PSD_ROLE_WRITE)
        psd_clock_observe(server, call->request->clock);
    return 0;
}

static int finish_reply(psd_session *session, uint32_t op, PsdReply *reply, int code)
{
    if (code < 0) {
        session->server->counters.failed_requests++;
        session->payload.size = 0;
        reply->code = code;
        reply->message = (char *)psd_last_error();
    }
    return psd_frame_begin(&session->head, op, reply, session->payload.size);
}

int psd_session_refuse(psd_session *session, int code)
{
    PsdReply reply = PSD_REPLY__INIT;
    return finish_reply(session, PSD_OP__HELLO, &reply, code);
}

static int serve(psd_call *call)
{
    psd_server *server = call->server;
    uint32_t op = call->frame->op;
    unsigned traits = operations[op].traits;
    int rc = psd_message_unpack(&psd_request__descriptor, call->frame->header,
                                call->frame->header_bytes, &call->request);
    if (rc == 0)
        rc = check_call(call, operations[op].role, traits);
    bool locked = rc == 0 && traits & LEDGER;
    if (locked) {
        pthread_mutex_lock(&server->ledger_lock);
        /* Until it joins a cluster, the checkpoint folder may be another cluster's to change. */
        rc = server->end ? 0 : psd_ledgers_load_locked(server);
    }
    if (rc == 0)
        rc = operations[op].serve(call);
    /* A failure may come of the stopping itself, so the client is left to ask again. */
    if (rc != PSD_WOULD_BLOCK && (rc == 0 || !server->stopping))
        rc = finish_reply(call->session, op, &call->reply, rc);
    if (locked)
        pthread_mutex_unlock(&server->ledger_lock);
    return rc;
}

int psd_session_serve(psd_session *session, const psd_frame *frame, bool may_block)
{
    if (!may_block && !(operations[frame->op].traits & QUICK))
        return PSD_WOULD_BLOCK;
    if (session->payload.capacity > PSD_MAX_PAYLOAD_BYTES)
        psd_buffer_free(&session->payload);
    session->payload.size = 0;
    psd_call call;
    memset(&call, 0, offsetof(psd_call, room));
    psd_reply__init(&call.reply);
    call.server = session->server;
    call.session = session;
    call.frame = frame;
    call.payload = &session->payload;
    call.may_block = may_block;
    int rc = serve(&call);
    psd_message_free(call.request);
    free(call.reply.counters);
    free(call.reply.ids);
    PSD_CLEAR(&call.reply, checkpoints);
    PSD_CLEAR(&call.reply, jobs);
    return rc;
}

void psd_session_unbind(psd_session *session)
{
    psd_excerpt_free(&session->excerpt);
    psd_excerpt_free(&session->since_excerpt);
    psd_view_release(session->view);
    psd_view_release(session->since);
    session->view = session->since = NULL;
    session->stream = NULL;
    session->job = NULL;
}

void psd_session_end(psd_session *session)
{
    session->server->connections -= session->greeted;
    psd_session_unbind(session);
    psd_key_order_free(&session->order);
    psd_buffer_free(&session->head);
    psd_buffer_free(&session->payload);
}
