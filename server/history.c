/* history.c: a job's checkpoints. Restoring and forking copy no rows: each writes a new commit
 * record that names the same parts. */
#include <inttypes.h>

#include "server/ledger.h"

static void retire_old_records(psd_server *server, const char *job)
{
    psd_archive *archive = &server->archive;
    const PsdCommit *newest = psd_archive_before(archive, psd_job_hash(job), NULL);
    uint32_t unnamed = 0;
    bool ended = false;
    for (const PsdCommit *commit = newest, *older; commit; commit = older) {
        older = psd_archive_before(archive, commit->job_hash, commit);
        ended |= commit->dropped;
        bool surplus = !*commit->name && !commit->damaged && ++unnamed > server->keep_checkpoints;
        /* The record that ends a job hides the older ones, so it outlasts them. */
        if (commit == newest || !(ended || surplus) || (commit->dropped && older))
            continue;
        if (psd_archive_remove(archive, commit) < 0)
            psd_log(server, PSD_LOG_WARNING, "an old checkpoint stays: %s", psd_last_error());
    }
}

static int keep(psd_buffer *ids, uint64_t id)
{
    return id ? psd_buffer_append(ids, &id, sizeof id) : 0;
}

/* 1 if the list is complete, and 0 if some record's parts are unknown. */
static int list_needed_parts(psd_server *server, psd_buffer *ids)
{
    bool complete = !server->archive.uncertain;
    for (size_t i = 0; i < server->archive.n_commits; i++) {
        const PsdCommit *commit = server->archive.commits[i];
        complete &= !commit->damaged;
        PSD_TRY(keep(ids, commit->n_parts ? commit->parts[0]->id : 0));
    }
    for (size_t i = 0; i < server->n_ledgers; i++) {
        const PsdLedger *ledger = server->ledgers[i];
        PSD_TRY(keep(ids, ledger->draft ? ledger->draft->id : 0));
        for (size_t k = 0; k < ledger->n_leases; k++)
            if (!psd_lease_expired(server, ledger, ledger->leases[k]))
                PSD_TRY(keep(ids, ledger->leases[k]->pinned));
    }
    return complete;
}

int psd_reply_settled(psd_call *call, const char *job)
{
    psd_server *server = call->server;
    psd_buffer ids = {0};
    retire_old_records(server, job);
    call->reply.commit = psd_archive_before(&server->archive, psd_job_hash(job), NULL);
    /* With a clock reading of zero, the servers prune nothing. */
    call->reply.id = list_needed_parts(server, &ids) == 1 ? psd_clock_next(server) : 0;
    call->reply.ids = (uint64_t *)ids.data;
    call->reply.n_ids = ids.size / sizeof(uint64_t);
    return 0;
}

/* Finds the checkpoint that the request names, and reads its states into the call's payload. */
static int read_named(psd_call *call, PsdCommit **commit)
{
    const PsdRequest *request = call->request;
    PSD_TRY(psd_archive_find(&call->server->archive, request->job, request->name, commit));
    return psd_archive_states(&call->server->archive, *commit, call->payload);
}

int psd_serve_lookup(psd_call *call)
{
    PSD_TRY(read_named(call, &call->reply.commit));
    if (!call->request->with_states) /* reading them has checked them */
        call->payload->size = 0;
    return 0;
}

int psd_serve_checkpoints(psd_call *call)
{
    const psd_archive *archive = &call->server->archive;
    for (const PsdCommit *commit = psd_archive_head(archive, call->request->job);
         commit && !commit->dropped;
         commit = psd_archive_before(archive, commit->job_hash, commit)) {
        PsdCheckpointEntry entry = psd_commit_entry(commit);
        PSD_TRY(PSD_APPEND(&call->reply, checkpoints, &entry));
    }
    return 0;
}

/* Only the caller may hold a lease that has not expired. */
static int check_unheld(psd_call *call, const PsdLedger *ledger)
{
    PSD_FOR_WRITERS (lease, ledger)
        if (lease->client != call->request->client && !lease->closed &&
            !psd_lease_expired(call->server, ledger, lease)) {
            call->reply.holder_heard_ns = lease->heard_ns;
            return psd_lease_busy(ledger, lease);
        }
    return 0;
}

/* A trainer may manage the checkpoints of the job that it holds. */
static int check_entitled(const psd_call *call)
{
    const PsdLease *lease =
        psd_lease_find(psd_ledger_find(call->server, call->request->job), call->request->client);
    return lease && lease->writer ? 0 : psd_check_role(call->session, PSD_ROLE_ADMIN);
}

/* Whether it is the job's head, and neither this folder nor the client knows of a later record. */
static bool stands_already(const psd_call *call, const char *job, uint64_t id)
{
    const psd_archive *archive = &call->server->archive;
    const PsdCommit *head = psd_archive_head(archive, job);
    return head && head->id == id && call->request->id <= id && !archive->uncertain;
}

/* Ends the job's run, and makes `commit` its head, with the call's payload as its states. */
static int put_head(psd_call *call, const char *job, PsdCommit commit)
{
    psd_server *server = call->server;
    PsdLedger *ledger;
    PSD_TRY(psd_ledger_get(server, job, &ledger));
    PSD_TRY(check_unheld(call, ledger));
    if (!stands_already(call, job, commit.id)) {
        commit.job = (char *)job;
        commit.parent = commit.id;
        commit.id = psd_clock_next(server);
        PSD_TRY(psd_archive_put(&server->archive, &commit, call->payload));
    }
    call->payload->size = 0;
    psd_ledger_reset(server, ledger);
    call->reply.epoch = ledger->epoch = psd_clock_next(server);
    psd_log(server, PSD_LOG_INFO, "job \"%s\" %s step %" PRIu64, job,
            commit.dropped ? "was dropped, and starts again at" : "now stands at", commit.step);
    return psd_reply_settled(call, job);
}

int psd_serve_restore(psd_call *call)
{
    PsdCommit *found;
    PSD_TRY(check_entitled(call));
    PSD_TRY(read_named(call, &found));
    PsdCommit commit = *found;
    commit.name = "";
    return put_head(call, call->request->job, commit);
}

/* The request's commit names the new job, and has the tables as they are to be. */
int psd_serve_fork(psd_call *call)
{
    const PsdCommit *wanted = call->request->commit;
    PsdCommit *found;
    PSD_TRY(psd_commit_check(wanted));
    PSD_TRY(read_named(call, &found));
    PsdCommit commit = *found;
    if (psd_archive_head(&call->server->archive, wanted->job))
        return psd_fail(PSD_EEXIST, "there is a job \"%s\" already", wanted->job);
    commit.tables = wanted->tables;
    commit.n_tables = wanted->n_tables;
    return put_head(call, wanted->job, commit);
}

int psd_serve_drop_checkpoint(psd_call *call)
{
    psd_archive *archive = &call->server->archive;
    const PsdRequest *request = call->request;
    PsdCommit *commit;
    PSD_TRY(check_entitled(call));
    PSD_TRY(psd_name_check("checkpoint", request->name));
    PSD_TRY(psd_archive_find(archive, request->job, request->name, &commit));
    if (commit != psd_archive_head(archive, request->job)) {
        PSD_TRY(psd_archive_remove(archive, commit));
    } else if (*commit->name) {
        PsdCommit unnamed = *commit;
        unnamed.name = "";
        PSD_TRY(psd_archive_states(archive, commit, call->payload));
        PSD_TRY(psd_archive_put(archive, &unnamed, call->payload));
        call->payload->size = 0;
    } else {
        return psd_fail(PSD_EBUSY,
                        "job \"%s\" stands on that checkpoint: restore another first, "
                        "or drop the job",
                        request->job);
    }
    return psd_reply_settled(call, request->job);
}

int psd_serve_drop_job(psd_call *call)
{
    const PsdRequest *request = call->request;
    const PsdLedger *ledger = psd_ledger_find(call->server, request->job);
    if (!psd_archive_head(&call->server->archive, request->job) && !request->id &&
        !(ledger && psd_writer(ledger, 0)))
        return psd_fail(PSD_ENOTFOUND, "there is no job \"%s\"", request->job);
    PsdCommit end = PSD_COMMIT__INIT;
    end.dropped = true;
    return put_head(call, request->job, end);
}
