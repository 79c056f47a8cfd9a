#include "server/ledger.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/hash.h"

/* The lease of a client whose connection has closed, and not just gone quiet. */
#define HUNG_UP_MS 1000
#define MAX_CLIENTS 4096

PsdLease *psd_writer(const PsdLedger *ledger, size_t at)
{
    return at < ledger->n_leases && ledger->leases[at]->writer ? ledger->leases[at] : NULL;
}

PsdLedger *psd_ledger_find(const psd_server *server, const char *job)
{
    for (size_t i = 0; i < server->n_ledgers; i++)
        if (strcmp(server->ledgers[i]->job, job) == 0)
            return server->ledgers[i];
    return NULL;
}

int psd_ledger_get(psd_server *server, const char *job, PsdLedger **ledger)
{
    *ledger = psd_ledger_find(server, job);
    if (*ledger)
        return 0;
    if (server->n_ledgers == PSD_MAX_JOBS)
        return psd_fail(PSD_EFULL, "it has its limit of %d jobs", PSD_MAX_JOBS);
    PsdLedger fresh = PSD_LEDGER__INIT;
    fresh.job = (char *)job;
    fresh.cut_ns = psd_now_ns();
    PSD_TRY(PSD_APPEND(server, ledgers, &fresh));
    *ledger = server->ledgers[server->n_ledgers - 1];
    return 0;
}

int psd_ledgers_load_locked(psd_server *server)
{
    psd_archive *archive = &server->archive;
    PsdLedger *ledger;
    PSD_TRY(psd_archive_load(archive, &server->checkpoints, server->ledger_lock_fd >= 0));
    for (size_t i = 0; i < archive->n_commits; i++) {
        const PsdCommit *commit = archive->commits[i];
        psd_clock_observe(server, commit->id);
        if (commit->damaged)
            psd_log(server, PSD_LOG_ERROR, "commit record %016" PRIx64 " is damaged", commit->id);
        else if (!commit->dropped)
            PSD_TRY(psd_ledger_get(server, commit->job, &ledger));
    }
    return 0;
}

PsdLease *psd_lease_find(const PsdLedger *ledger, uint64_t client)
{
    for (size_t i = 0; ledger && i < ledger->n_leases; i++)
        if (ledger->leases[i]->client == client)
            return ledger->leases[i];
    return NULL;
}

int psd_lease_of(const psd_call *call, PsdLedger **ledger, PsdLease **lease)
{
    const PsdRequest *request = call->request;
    PSD_TRY(psd_check_role(call->session, PSD_ROLE_WRITE));
    *ledger = psd_ledger_find(call->server, request->job);
    *lease = psd_lease_find(*ledger, request->client);
    if (!*lease || !(*lease)->writer || (*ledger)->epoch != request->epoch)
        return psd_fail(PSD_ESTALE, "job \"%s\" was taken over, or went back to a checkpoint%s",
                        request->job,
                        *ledger && (*ledger)->epoch == request->epoch ? (*ledger)->cause : "");
    (*lease)->heard_ns = psd_now_ns();
    return 0;
}

bool psd_lease_expired(psd_server *server, const PsdLedger *ledger, const PsdLease *lease)
{
    if (lease->closed && !psd_lease_leads(ledger, lease))
        return false;
    uint64_t silent_ms = psd_lease_silent_ms(lease);
    return silent_ms > server->lease_ms ||
           (silent_ms > HUNG_UP_MS && !psd_network_is_open(server->network, lease->connection));
}

int psd_lease_busy(const PsdLedger *ledger, const PsdLease *holder)
{
    return psd_fail(PSD_EBUSY, "job \"%s\" is held by %s, rank %u of %u", ledger->job, holder->who,
                    holder->rank, holder->ranks);
}

void psd_ledger_drop_draft(psd_server *server, PsdLedger *ledger)
{
    psd_message_free(ledger->draft);
    free(ledger->draft_states.data);
    ledger->draft = NULL;
    ledger->draft_states = (ProtobufCBinaryData){0};
    pthread_cond_broadcast(&server->ledger_changed);
}

static void remove_lease(PsdLedger *ledger, const PsdLease *lease)
{
    for (size_t i = 0; i < ledger->n_leases; i++)
        if (ledger->leases[i] == lease) {
            PSD_REMOVE(ledger, leases, i);
            return;
        }
}

void psd_ledger_reset(psd_server *server, PsdLedger *ledger)
{
    for (const PsdLease *lease; (lease = psd_writer(ledger, 0));)
        remove_lease(ledger, lease);
    PSD_CLEAR(ledger, tables);
    ledger->plan = 0;
    psd_ledger_drop_draft(server, ledger);
}

void psd_ledger_break(psd_server *server, PsdLedger *ledger, const PsdLease *rank, const char *how)
{
    char cause[PSD_ERROR_BYTES];
    (void)snprintf(cause, sizeof cause, ": rank %u, %s, %s", rank->rank, rank->who, how);
    psd_log(server, PSD_LOG_INFO, "job \"%s\"%s", ledger->job, cause);
    (void)psd_string_set(&ledger->cause, cause);
    psd_ledger_reset(server, ledger);
}

static void drop_loose(psd_server *server, PsdLedger *ledger, const PsdLease *lease)
{
    if (psd_lease_leads(ledger, lease))
        psd_ledger_drop_draft(server, ledger);
    remove_lease(ledger, lease);
    PSD_FOR_WRITERS (other, ledger)
        other->changed = true;
}

void psd_ledger_sweep(psd_server *server, PsdLedger *ledger, PsdLease *caller)
{
    for (size_t i = ledger->n_leases; i--;) {
        const PsdLease *lease = ledger->leases[i];
        if (lease == caller || !psd_lease_is_loose(lease))
            continue;
        if (psd_lease_expired(server, ledger, lease)) {
            psd_log(server, PSD_LOG_WARNING, "job \"%s\" goes on without %s", ledger->job,
                    lease->who);
            drop_loose(server, ledger, lease);
        } else if (lease->closed && !psd_lease_leads(ledger, lease) &&
                   psd_lease_silent_ms(lease) > server->lease_ms) {
            remove_lease(ledger, lease); /* it will not repeat its last request now */
        }
    }
}

static void forget_lost_readers(psd_server *server, PsdLedger *ledger)
{
    for (size_t i = ledger->n_leases; i--;)
        if (!ledger->leases[i]->writer && psd_lease_expired(server, ledger, ledger->leases[i]))
            PSD_REMOVE(ledger, leases, i);
}

/* One whose loss leaves the run without a future. */
static const PsdLease *lost_writer(psd_server *server, const PsdLedger *ledger)
{
    const PsdLease *lost = NULL;
    PSD_FOR_WRITERS (lease, ledger) {
        if (psd_lease_expired(server, ledger, lease))
            lost = lost ? lost : lease;
        else if (psd_lease_is_loose(lease) && !lease->closed)
            return NULL;
    }
    return lost;
}

PsdTable **psd_ledger_tables(psd_server *server, const PsdLedger *ledger, size_t *count)
{
    const PsdCommit *head = psd_archive_head(&server->archive, ledger->job);
    bool running = psd_writer(ledger, 0) && !lost_writer(server, ledger);
    *count = running ? ledger->n_tables : head ? head->n_tables : 0;
    return running || !head ? ledger->tables : head->tables;
}

int psd_reply_commit(psd_call *call, PsdCommit *commit, uint32_t rank, uint32_t ranks)
{
    psd_buffer *states = call->payload;
    call->reply.commit = commit;
    call->reply.step = commit->step;
    call->reply.uneven = commit->uneven;
    if (!commit->id)
        return 0;
    PSD_TRY(psd_archive_states(&call->server->archive, commit, states));
    if (!commit->n_state_sizes)
        return 0;
    rank = ranks == commit->n_state_sizes && rank < ranks ? rank : 0;
    size_t offset = 0;
    for (size_t i = 0; i < rank; i++)
        offset += commit->state_sizes[i];
    states->size = commit->state_sizes[rank];
    memmove(states->data, states->data + offset, states->size);
    return 0;
}

/* ---- Joining ---- */

/* The checkpoint that a client starts from: for a job without one, an empty commit. */
static int starting_point(psd_call *call, bool may_be_empty, PsdCommit **commit)
{
    const PsdRequest *request = call->request;
    const psd_archive *archive = &call->server->archive;
    const PsdCommit *newest = psd_archive_before(archive, psd_job_hash(request->job), NULL);
    if (!*request->name && request->id > (newest ? newest->id : 0))
        return psd_fail(PSD_ESTALE,
                        "its folder is stale or has lost a commit record: job \"%s\" is known to "
                        "have a checkpoint at step %" PRIu64
                        ". Put the folder right, or restore the "
                        "checkpoint that it has, at step %" PRIu64,
                        request->job, request->step, newest ? newest->step : 0);
    if (!may_be_empty || psd_archive_head(archive, request->job))
        return psd_archive_find(archive, request->job, request->name, commit);
    *commit = &call->room.commit;
    psd_commit__init(*commit);
    (*commit)->job = request->job;
    return 0;
}

static bool same_boots(const PsdLedger *ledger, const PsdRequest *request)
{
    return ledger->n_boots == request->n_ids && ledger->n_boots &&
           memcmp(ledger->boots, request->ids, ledger->n_boots * sizeof(uint64_t)) == 0;
}

/* Only the fields that are the client's to give are taken. */
static int add_lease(psd_call *call, PsdLedger *ledger, PsdLease lease)
{
    const PsdLease *asked = call->request->lease;
    lease.client = call->request->client;
    lease.who = asked->who;
    lease.writer = asked->writer;
    lease.mode = asked->writer ? asked->mode : 0;
    lease.rank = asked->rank;
    lease.ranks = asked->ranks;
    lease.interval_ms = asked->interval_ms;
    lease.step = call->reply.step;
    lease.connection = call->session->connection;
    lease.opened_ns = lease.heard_ns = psd_now_ns();
    call->reply.lease_ms = call->server->lease_ms;
    PSD_TRY(PSD_APPEND(ledger, leases, &lease));
    PsdLease **at = &ledger->leases[ledger->n_leases - 1];
    PsdLease *added = *at;
    for (; lease.writer && at > ledger->leases && (!at[-1]->writer || at[-1]->rank > lease.rank);
         at--)
        at[0] = at[-1];
    *at = added;
    return 0;
}

static int join_reader(psd_call *call)
{
    psd_server *server = call->server;
    const PsdRequest *request = call->request;
    PsdLedger *ledger = psd_ledger_find(server, request->job);
    PsdCommit *commit;
    bool running = ledger && psd_writer(ledger, 0);
    if (!running && !request->id && !psd_archive_head(&server->archive, request->job))
        return psd_fail(PSD_ENOTFOUND, "there is no job \"%s\"", request->job);
    PSD_TRY(starting_point(call, running && request->live, &commit));
    PSD_TRY(psd_reply_commit(call, commit, request->lease->rank, request->lease->ranks));
    PSD_TRY(psd_ledger_get(server, request->job, &ledger));
    /* The rows of a broken run are not for reading: the next run's are. */
    bool sound = running && same_boots(ledger, request) && !lost_writer(server, ledger);
    call->reply.epoch = sound ? ledger->epoch : PSD_MAX(server->clock, request->clock) + 1;
    forget_lost_readers(server, ledger);
    if (psd_lease_find(ledger, request->client))
        return 0;
    if (ledger->n_leases >= MAX_CLIENTS)
        return psd_fail(PSD_EBUSY, "the job has its limit of %d clients", MAX_CLIENTS);
    PsdLease lease = PSD_LEASE__INIT;
    lease.pinned = commit->n_parts ? commit->parts[0]->id : 0;
    return add_lease(call, ledger, lease);
}

static void take_over_if_broken(psd_call *call, PsdLedger *ledger)
{
    psd_server *server = call->server;
    const PsdLease *lost = lost_writer(server, ledger);
    if (lost && psd_lease_is_loose(lost) && psd_lease_is_loose(call->request->lease))
        lost = NULL;
    if (!lost && (!psd_writer(ledger, 0) || same_boots(ledger, call->request)))
        return;
    psd_log(server, PSD_LOG_WARNING, "job \"%s\" goes back to its last checkpoint: %s was lost",
            ledger->job, lost ? lost->who : "a server");
    server->counters.takeovers++;
    psd_ledger_reset(server, ledger);
}

static int check_vacant(psd_call *call, const PsdLedger *ledger)
{
    const PsdLease *asked = call->request->lease;
    PSD_FOR_WRITERS (lease, ledger) {
        bool clashes = lease->rank == asked->rank || lease->ranks != asked->ranks;
        if (psd_lease_is_loose(lease) && psd_lease_is_loose(asked))
            continue;
        clashes |= lease->mode != asked->mode;
        /* A synchronous rank cannot come back in the middle of the others' step. */
        bool gone =
            lease->closed && (lease->mode != PSD_MODE_SYNCHRONOUS || lease->mode != asked->mode);
        if (lease->client == call->request->client ||
            !(psd_lease_leads(ledger, lease) || (clashes && !gone)))
            continue;
        /* A joiner waits for a holder that is closing, or that it does not see renew its lease. */
        call->reply.holder_heard_ns = clashes && !lease->closed ? lease->heard_ns : 0;
        return psd_lease_busy(ledger, lease);
    }
    return 0;
}

static int begin_run(psd_call *call, PsdLedger *ledger, const PsdCommit *head)
{
    PSD_CLEAR(ledger, tables);
    for (size_t i = 0; i < head->n_tables; i++)
        PSD_TRY(PSD_APPEND(ledger, tables, head->tables[i]));
    PSD_TRY(psd_string_set(&ledger->cause, ""));
    ledger->meetings = ledger->passes = ledger->step = 0;
    ledger->epoch = psd_clock_next(call->server);
    ledger->cut_ns = psd_now_ns();
    return psd_numbers_set(&ledger->boots, &ledger->n_boots, call->request->ids,
                           call->request->n_ids);
}

static int join_writer(psd_call *call)
{
    psd_server *server = call->server;
    const PsdRequest *request = call->request;
    PsdLedger *ledger;
    PsdCommit *head;
    PSD_TRY(psd_check_role(call->session, PSD_ROLE_WRITE));
    if (!server->end || *request->name)
        return psd_fail(PSD_EPROTOCOL, "a writer starts from the head, in a formed cluster");
    PSD_TRY(psd_ledger_get(server, request->job, &ledger));
    take_over_if_broken(call, ledger);
    PSD_TRY(check_vacant(call, ledger));
    PSD_TRY(starting_point(call, true, &head));
    PSD_TRY(psd_reply_commit(call, head, request->lease->rank, request->lease->ranks));
    if (!psd_writer(ledger, 0))
        PSD_TRY(begin_run(call, ledger, head));
    call->reply.epoch = ledger->epoch;

    /* A rank that closed while others ran on takes up where it left off. */
    PsdLease lease = PSD_LEASE__INIT;
    const PsdLease *before = NULL;
    PSD_FOR_WRITERS (other, ledger)
        if (psd_lease_is_loose(other) ? other->client == request->client
                                      : other->rank == request->lease->rank)
            before = other;
    if (!before && ledger->n_leases >= MAX_CLIENTS)
        return psd_fail(PSD_EFULL, "the job has its limit of %d clients", MAX_CLIENTS);
    if (before && before->sequence) {
        lease = *before;
        lease.closed = false;
        lease.sequence = 1;
        lease.phase = PSD_PHASE__IDLE;
        call->reply.step = before->step;
        call->reply.uneven = before->uneven;
        call->payload->size = 0;
        PSD_TRY(psd_buffer_append(call->payload, before->states.data, before->states.len));
    }
    PSD_TRY(add_lease(call, ledger, lease));
    remove_lease(ledger, before);
    psd_ledger_sweep(server, ledger, psd_lease_find(ledger, request->client));
    psd_log(server, PSD_LOG_INFO, "job \"%s\": %s is rank %u of %u, at step %" PRIu64, ledger->job,
            request->lease->who, request->lease->rank, request->lease->ranks, call->reply.step);
    return 0;
}

int psd_serve_join(psd_call *call)
{
    const PsdLease *asked = call->request->lease;
    if (!asked || asked->rank >= asked->ranks || asked->ranks > PSD_PARTITIONS ||
        asked->mode > PSD_MODE_SYNCHRONOUS || (asked->writer && asked->mode == PSD_MODE_READ_ONLY))
        return psd_fail(PSD_EPROTOCOL, "a client did not give its rank and mode");
    PSD_TRY(psd_name_check("client", asked->who));
    return asked->writer ? join_writer(call) : join_reader(call);
}

static bool goes_on_without(psd_server *server, const PsdLedger *ledger, const PsdLease *leaver)
{
    PSD_FOR_WRITERS (lease, ledger)
        if (lease != leaver && psd_lease_is_loose(lease) &&
            !psd_lease_expired(server, ledger, lease) &&
            (!lease->closed || psd_lease_leads(ledger, lease)))
            return true;
    return false;
}

int psd_serve_leave(psd_call *call)
{
    PsdLedger *ledger = psd_ledger_find(call->server, call->request->job);
    PsdLease *lease = psd_lease_find(ledger, call->request->client);
    if (lease && !lease->writer) {
        remove_lease(ledger, lease);
    } else if (lease) {
        PSD_TRY(psd_check_role(call->session, PSD_ROLE_WRITE));
        if (goes_on_without(call->server, ledger, lease))
            drop_loose(call->server, ledger, lease);
        else
            psd_ledger_break(call->server, ledger, lease, "left without saving");
    }
    call->reply.running = ledger && psd_writer(ledger, 0) && ledger->epoch == call->request->epoch;
    return 0;
}

/* ---- Listing ---- */

int psd_ledger_describe(psd_server *server, PsdLedger *ledger, PsdReply *list)
{
    const PsdCommit *head = psd_archive_head(&server->archive, ledger->job);
    const PsdLease *writer = psd_writer(ledger, 0);
    if (!head && !writer)
        return 0;
    forget_lost_readers(server, ledger);
    PsdJobEntry entry = PSD_JOB_ENTRY__INIT;
    size_t tables;
    psd_ledger_tables(server, ledger, &tables);
    entry.name = ledger->job;
    entry.tables = (uint32_t)tables;
    entry.checkpoint = head ? head->id : 0;
    entry.checkpoint_step = head ? head->step : 0;
    entry.step = writer ? writer->step : entry.checkpoint_step;
    for (; head && !head->dropped;
         head = psd_archive_before(&server->archive, head->job_hash, head))
        entry.checkpoints++;
    PSD_TRY(PSD_APPEND(list, jobs, &entry));
    for (size_t i = 0; i < ledger->n_leases; i++) {
        const PsdLease *lease = ledger->leases[i];
        PsdClientEntry client = PSD_CLIENT_ENTRY__INIT;
        client.who = lease->who;
        client.writer = lease->writer;
        client.mode = lease->mode;
        client.closed = lease->closed;
        client.expired = psd_lease_expired(server, ledger, lease);
        client.rank = lease->rank;
        client.ranks = lease->ranks;
        client.step = lease->step;
        client.age_ns = psd_now_ns() - lease->opened_ns;
        client.silent_ns = psd_now_ns() - lease->heard_ns;
        PSD_TRY(PSD_APPEND(list->jobs[list->n_jobs - 1], clients, &client));
    }
    return 0;
}

int psd_serve_jobs(psd_call *call)
{
    for (size_t i = 0; i < call->server->n_ledgers; i++)
        PSD_TRY(psd_ledger_describe(call->server, call->server->ledgers[i], &call->reply));
    return 0;
}
