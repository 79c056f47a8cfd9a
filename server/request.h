/* request.h: a connection's requests, apart from its socket. They are served one at a time. */
#ifndef PSD_SERVER_REQUEST_H
#define PSD_SERVER_REQUEST_H

#include "server/state.h"

/* From a handler that may not block, having changed nothing: serve it again on a thread. */
#define PSD_WOULD_BLOCK 1

typedef struct psd_session {
    psd_server *server;
    uint64_t connection;
    psd_role role;
    bool greeted;

    /* From BIND. A writer has a stream, and a reader a view. */
    psd_job *job;
    uint64_t epoch;
    PsdStream *stream; /* valid while the job has that epoch */
    psd_view *view, *since;
    bool live;
    uint32_t first, end;

    psd_key_order order;
    psd_excerpt excerpt, since_excerpt;
    psd_buffer head, payload; /* of the last reply */
} psd_session;

/* The reply may borrow whatever outlives the handler, and the ledgers too. It owns its `counters`,
 * `ids`, `checkpoints` and `jobs`. */
typedef struct psd_call {
    psd_server *server;
    psd_session *session;
    const psd_frame *frame;
    PsdRequest *request;
    PsdReply reply;
    psd_buffer *payload;
    bool may_block;
    union {
        PsdPart part;
        PsdCommit commit;
        struct {
            PsdIdentity identity;
            uint64_t members[PSD_MAX_SERVERS];
        };
        char message[PSD_ERROR_BYTES];
    } room; /* for the reply to point into */
} psd_call;

typedef int psd_handler(psd_call *call);

/* For psd_link_receive, with the session as the context. */
int psd_session_admit(void *session, const psd_prefix *prefix);

/* Leaves the reply in the session, or returns PSD_WOULD_BLOCK. After a failure there is no reply,
 * and the connection must be closed. */
int psd_session_serve(psd_session *session, const psd_frame *frame, bool may_block);

/* Leaves a reply with this thread's last error. */
int psd_session_refuse(psd_session *session, int code);
int psd_check_role(const psd_session *session, psd_role role);
void psd_session_unbind(psd_session *session);
void psd_session_end(psd_session *session);

/* data.c and scan.c */
psd_handler psd_serve_bind, psd_serve_exchange, psd_serve_scan, psd_serve_count, psd_serve_shrink;
/* job.c and declare.c */
psd_handler psd_serve_load, psd_serve_discard, psd_serve_declare, psd_serve_undeclare;
/* merge.c, save.c, upkeep.c */
psd_handler psd_serve_apply, psd_serve_hold, psd_serve_cut, psd_serve_saved, psd_serve_settle,
    psd_serve_verify;

/* The rest hold ledger_lock. ledger.c, meeting.c, catalogue.c, round.c and history.c */
psd_handler psd_serve_meet, psd_serve_join, psd_serve_leave, psd_serve_jobs;
psd_handler psd_serve_catalogue, psd_serve_create, psd_serve_rename, psd_serve_drop;
psd_handler psd_serve_beat, psd_serve_arrive, psd_serve_await, psd_serve_report, psd_serve_commit;
psd_handler psd_serve_lookup, psd_serve_checkpoints, psd_serve_restore, psd_serve_fork,
    psd_serve_drop_checkpoint, psd_serve_drop_job;

#endif
