/* round.c: how the ranks of a job make a checkpoint together.
 *
 * Each rank flushes and ARRIVEs, and the last to do so leads. It CUTs every server and REPORTs,
 * which lets the others write again; then it collects the parts and COMMITs. A rank that has closed
 * counts as arrived.
 *
 * An automatic checkpoint starts as a plan, announced in the replies to heartbeats. Each rank bids
 * a step that it has not reached, and waits there until it knows the target, the highest bid.
 *
 * In the other modes a trainer waits for nobody: it leads a round of its own, with its step and its
 * state, and a plan goes to the first that comes for it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/hash.h"
#include "server/ledger.h"

#define AWAIT_MS 200

typedef struct census {
    uint32_t ranks, writers, waiting, closed, stepped, changed;
    uint64_t lowest_step, highest_step;
} census;

static bool is_waiting(const PsdLease *lease)
{
    return lease->phase == PSD_PHASE__ARRIVED && !lease->closed;
}

static census count_writers(const PsdLedger *ledger)
{
    census c = {.lowest_step = UINT64_MAX};
    PSD_FOR_WRITERS (lease, ledger) {
        c.ranks = lease->ranks;
        c.writers++;
        c.waiting += is_waiting(lease);
        c.closed += lease->closed;
        c.stepped += lease->stepped;
        c.changed += lease->changed;
        c.lowest_step = PSD_MIN(c.lowest_step, lease->step);
        c.highest_step = PSD_MAX(c.highest_step, lease->step);
    }
    return c;
}

static void plan(psd_server *server, PsdLedger *ledger)
{
    census c = count_writers(ledger);
    uint32_t interval_ms = psd_writer(ledger, 0)->interval_ms;
    bool ready =
        psd_writer(ledger, 0)->mode ? c.stepped : c.stepped == c.ranks && !c.closed && !c.waiting;
    if (!ledger->plan && !ledger->draft && ready && interval_ms != PSD_NEVER &&
        (psd_now_ns() - ledger->cut_ns) / PSD_NS_PER_MS >= interval_ms) {
        ledger->plan = psd_clock_next(server);
        PSD_FOR_WRITERS (lease, ledger)
            lease->bid = 0;
    }
    ledger->target = 0;
    PSD_FOR_WRITERS (lease, ledger) {
        ledger->target = lease->bid ? PSD_MAX(ledger->target, lease->bid) : 0;
        if (!ledger->target)
            return;
    }
}

int psd_serve_beat(psd_call *call)
{
    const PsdRequest *request = call->request;
    PsdLedger *ledger = psd_ledger_find(call->server, request->job);
    PsdLease *lease = psd_lease_find(ledger, request->client);
    if (!request->lease)
        return psd_fail(PSD_EPROTOCOL, "a heartbeat is incomplete");
    if (!lease || lease->writer)
        PSD_TRY(psd_lease_of(call, &ledger, &lease));
    lease->heard_ns = psd_now_ns();
    lease->connection = call->session->connection;
    call->reply.lease_ms = call->server->lease_ms;
    if (!lease->writer || lease->closed)
        return 0;
    if (lease->phase != PSD_PHASE__ARRIVED && lease->meetings <= ledger->meetings)
        lease->step = request->lease->step;
    lease->stepped |= request->lease->stepped;
    if (ledger->plan && request->id == ledger->plan)
        lease->bid = request->lease->bid;
    if (ledger->draft && psd_lease_is_loose(lease)) /* its leader may be lost */
        psd_ledger_sweep(call->server, ledger, lease);
    plan(call->server, ledger);
    const PsdCommit *head = psd_archive_head(&call->server->archive, ledger->job);
    call->reply.id = ledger->plan;
    call->reply.target = ledger->target;
    call->reply.step = head ? head->step : 0;
    return 0;
}

/* Tells the ranks that take part. Once all have closed, the run is over either way. */
static void end_round(psd_server *server, PsdLedger *ledger, int code, const char *message)
{
    PSD_FOR_WRITERS (lease, ledger) {
        lease->changed |= code < 0;
        if (lease->phase != PSD_PHASE__ARRIVED && lease->phase != PSD_PHASE__SAVING)
            continue;
        lease->phase = code < 0 ? PSD_PHASE__FAILED : PSD_PHASE__DONE;
        lease->code = code;
        (void)psd_string_set(&lease->message, message);
    }
    if (code < 0)
        psd_log(server, PSD_LOG_ERROR, "job \"%s\": no checkpoint: %s", ledger->job, message);
    census c = count_writers(ledger);
    if (c.closed == c.writers)
        psd_ledger_reset(server, ledger);
    else
        psd_ledger_drop_draft(server, ledger);
}

/* Without a new step, the job keeps the head's states, however many ranks those are of. */
static int gather_states(psd_server *server, PsdLedger *ledger, census c, psd_buffer *states)
{
    PsdCommit *draft = ledger->draft;
    const PsdCommit *head = psd_archive_head(&server->archive, ledger->job);
    draft->parent = head ? head->id : 0;
    draft->uneven |= c.writers < c.ranks && draft->step != (head ? head->step : 0);
    const PsdLease *leader = psd_lease_find(ledger, ledger->leader);
    if (!c.stepped && head) {
        if (leader->mode)
            draft->step = head->step;
        PSD_TRY(psd_archive_states(&server->archive, head, states));
        return psd_numbers_set(&draft->state_sizes, &draft->n_state_sizes, head->state_sizes,
                               head->n_state_sizes);
    }
    uint64_t sizes[PSD_PARTITIONS] = {0};
    PSD_FOR_WRITERS (lease, ledger) {
        if (leader->mode && lease != leader)
            continue;
        sizes[lease->rank] = lease->states.len;
        if (states->size + lease->states.len > PSD_MAX_STATE_BYTES)
            return psd_fail(PSD_EINVAL, "the ranks' states are over the limit of %u bytes",
                            PSD_MAX_STATE_BYTES);
        PSD_TRY(psd_buffer_append(states, lease->states.data, lease->states.len));
    }
    const PsdLease *only = c.ranks == 1 ? leader : NULL; /* an import's may be several */
    return psd_numbers_set(&draft->state_sizes, &draft->n_state_sizes,
                           only ? only->state_sizes : sizes, only ? only->n_state_sizes : c.ranks);
}

static int make_draft(psd_server *server, PsdLedger *ledger, census c)
{
    PsdCommit draft = PSD_COMMIT__INIT;
    draft.job = ledger->job;
    draft.tables = ledger->tables;
    draft.n_tables = ledger->n_tables;
    draft.step = c.lowest_step;
    draft.uneven = c.lowest_step != c.highest_step;
    if (c.waiting && draft.uneven)
        return psd_fail(PSD_EMISMATCH, "the ranks are at different steps, %" PRIu64 " to %" PRIu64,
                        c.lowest_step, c.highest_step);
    const char *name = NULL;
    PSD_FOR_WRITERS (lease, ledger) {
        if (is_waiting(lease) && name && strcmp(name, lease->name))
            return psd_fail(PSD_EMISMATCH, "the ranks give the checkpoint different names");
        if (is_waiting(lease))
            name = draft.name = lease->name;
        draft.uneven |= lease->uneven || (psd_lease_is_loose(lease) && draft.step);
        lease->changed = false;
    }
    draft.id = psd_clock_next(server);
    PSD_TRY(psd_message_copy(&draft, &ledger->draft));
    psd_buffer states = {0};
    int rc = gather_states(server, ledger, c, &states);
    ledger->draft_states = (ProtobufCBinaryData){states.size, states.data};
    return rc;
}

static int start_round_alone(psd_call *call, PsdLedger *ledger, const PsdLease *lease)
{
    census c = {1, 1, .stepped = lease->stepped, .lowest_step = lease->step,
                .highest_step = lease->step};
    bool wanted = !lease->closed || lease->changed;
    ledger->leader = lease->client;
    if (wanted) {
        ledger->plan = 0;
        ledger->cut_ns = psd_now_ns();
    }
    int rc = wanted ? make_draft(call->server, ledger, c) : 0;
    if (rc < 0 || !wanted)
        end_round(call->server, ledger, rc, rc < 0 ? psd_last_error() : "");
    pthread_cond_broadcast(&call->server->ledger_changed);
    return rc;
}

static int start_round_if_complete(psd_call *call, PsdLedger *ledger)
{
    census c = count_writers(ledger);
    if (c.waiting + c.closed < c.writers || (c.waiting && c.writers < c.ranks))
        return 0;
    ledger->plan = 0;
    ledger->cut_ns = psd_now_ns();
    ledger->leader = call->request->client;
    bool wanted = !c.waiting && c.changed;
    PSD_FOR_WRITERS (lease, ledger)
        wanted |= is_waiting(lease) && (!lease->automatic || c.lowest_step == c.highest_step);
    int rc = wanted ? make_draft(call->server, ledger, c) : 0;
    if (rc < 0 || !wanted)
        end_round(call->server, ledger, rc, rc < 0 ? psd_last_error() : "");
    /* Only those that wait need to hear of it, unless nobody is left. */
    return c.waiting ? 0 : rc;
}

static int check_checkpoint_name(const psd_call *call, const char *name)
{
    const psd_archive *archive = &call->server->archive;
    const char *job = call->request->job;
    PsdCommit *commit;
    PSD_TRY(psd_name_check("checkpoint", name));
    if (psd_archive_find(archive, job, name, &commit) == 0)
        return psd_fail(PSD_EEXIST, "job \"%s\" has a checkpoint \"%s\" already", job, name);
    size_t named = 0;
    for (commit = NULL; (commit = psd_archive_before(archive, psd_job_hash(job), commit));)
        named += *commit->name != 0;
    return named < PSD_MAX_CHECKPOINTS ? 0
                                       : psd_fail(PSD_EFULL,
                                                  "the job has its limit of %d named "
                                                  "checkpoints",
                                                  PSD_MAX_CHECKPOINTS);
}

/* Takes what only trainers know of the tables. The first rank to arrive sets the push counts. */
static int update_tables(PsdLedger *ledger, const PsdRequest *request)
{
    census c = count_writers(ledger);
    for (size_t i = 0; i < request->n_tables; i++) {
        const PsdTable *news = request->tables[i];
        PsdTable *table = psd_table_by_id(ledger->tables, ledger->n_tables, news->id);
        PSD_TRY(psd_table_get_spec(news, NULL));
        if (!table || table->optimizer != news->optimizer)
            continue;
        PSD_TRY(psd_numbers_set(&table->slot_constants, &table->n_slot_constants,
                                news->slot_constants, news->n_slot_constants));
        memcpy(table->settings, news->settings, news->n_settings * sizeof(double));
        table->pushes = PSD_MAX(
            news->pushes, c.waiting + c.closed || psd_writer(ledger, 0)->mode ? table->pushes : 0);
    }
    return 0;
}

static int arrive(psd_call *call, PsdLedger *ledger, PsdLease *lease)
{
    const PsdRequest *request = call->request;
    const PsdLease *news = request->lease;
    if (!news || lease->closed)
        return psd_fail(PSD_EPROTOCOL, "a rank's arrival makes no sense");
    if (psd_lease_leads(ledger, lease))
        end_round(call->server, ledger, PSD_ENETWORK, "its leader lost touch with the servers");
    psd_ledger_sweep(call->server, ledger, lease);
    if (ledger->draft && !(lease->mode && news->automatic))
        return psd_fail(PSD_EBUSY, "the last checkpoint is still being written");
    lease->phase = PSD_PHASE__DONE;
    if (news->automatic && request->id != ledger->plan) { /* it has been called off */
        lease->changed |= news->changed;
        return 0;
    }
    if (*news->name)
        PSD_TRY(check_checkpoint_name(call, news->name));
    PSD_TRY(psd_states_check(news->state_sizes, news->n_state_sizes, call->frame->payload_bytes));
    PSD_TRY(update_tables(ledger, request));
    PSD_TRY(psd_string_set(&lease->name, news->name));
    PSD_TRY(psd_numbers_set(&lease->state_sizes, &lease->n_state_sizes, news->state_sizes,
                            news->n_state_sizes));
    psd_buffer states = {0};
    PSD_TRY(psd_buffer_append(&states, call->frame->payload, call->frame->payload_bytes));
    free(lease->states.data);
    lease->states = (ProtobufCBinaryData){states.size, states.data};
    lease->sequence = request->sequence;
    lease->step = news->step;
    lease->stepped |= news->stepped;
    lease->changed |= news->changed;
    lease->uneven = news->uneven;
    lease->closed = news->closed;
    lease->automatic = news->automatic;
    lease->phase = PSD_PHASE__ARRIVED;
    if (!news->automatic)
        ledger->plan = 0;
    return lease->mode ? start_round_alone(call, ledger, lease)
                       : start_round_if_complete(call, ledger);
}

/* The reply has the draft's id if the caller leads. */
static int reply_phase(psd_call *call, const PsdLedger *ledger)
{
    const PsdLease *lease = psd_lease_find(ledger, call->request->client);
    call->reply.phase = lease ? lease->phase : PSD_PHASE__DONE;
    if (ledger->draft && ledger->leader == call->request->client)
        call->reply.id = ledger->draft->id;
    return call->reply.phase == PSD_PHASE__FAILED ? psd_fail(lease->code, "%s", lease->message) : 0;
}

int psd_serve_arrive(psd_call *call)
{
    PsdLedger *ledger;
    PsdLease *lease;
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    if (call->request->sequence > lease->sequence)
        PSD_TRY(arrive(call, ledger, lease));
    return reply_phase(call, ledger);
}

/* Ends the round if it waits for a rank that has fallen silent, and says whom it waits for. */
static void look_at_absentees(psd_call *call, PsdLedger *ledger)
{
    char *note = call->reply.message = call->room.message;
    uint32_t next_rank = 0;
    PSD_FOR_WRITERS (lease, ledger) {
        bool awaited = ledger->draft ? lease->client == ledger->leader
                                     : !lease->closed && lease->phase != PSD_PHASE__ARRIVED;
        if (awaited && psd_lease_silent_ms(lease) > call->server->lease_ms) {
            (void)snprintf(note, PSD_ERROR_BYTES, "rank %u, %s, has fallen silent", lease->rank,
                           lease->who);
            end_round(call->server, ledger, PSD_ETIMEDOUT, note);
            return;
        }
        next_rank += lease->rank == next_rank && !awaited;
    }
    (void)snprintf(note, PSD_ERROR_BYTES, "rank %u", next_rank);
}

int psd_serve_await(psd_call *call)
{
    psd_server *server = call->server;
    PsdLedger *ledger;
    PsdLease *lease;
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    if (lease->phase < call->request->phase) {
        psd_wait_locked(&server->ledger_changed, &server->ledger_lock, AWAIT_MS);
        PSD_TRY(psd_lease_of(call, &ledger, &lease));
    }
    if (lease->phase < call->request->phase)
        look_at_absentees(call, ledger);
    return reply_phase(call, ledger);
}

static int check_leader(const psd_call *call, const PsdLedger *ledger, const PsdLease *lease)
{
    if (psd_lease_leads(ledger, lease) && ledger->draft->id == call->request->id)
        return 0;
    return psd_fail(lease->code < 0 ? lease->code : PSD_EPROTOCOL,
                    "the checkpoint was called off: %s", lease->message);
}

/* From the leader, that all servers are cut; or from any rank, that it gives up. */
int psd_serve_report(psd_call *call)
{
    const PsdRequest *request = call->request;
    PsdLedger *ledger;
    PsdLease *lease;
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    if (request->phase == PSD_PHASE__SAVING) {
        PSD_TRY(check_leader(call, ledger, lease));
        PSD_FOR_WRITERS (other, ledger)
            if (other->phase == PSD_PHASE__ARRIVED)
                other->phase = PSD_PHASE__SAVING;
        pthread_cond_broadcast(&call->server->ledger_changed);
        return 0;
    }
    if (!request->lease || request->lease->code >= 0)
        return psd_fail(PSD_EPROTOCOL, "a report of failure has no cause");
    lease->sequence = PSD_MAX(lease->sequence, request->sequence); /* should ARRIVE come late */
    if (ledger->draft && (ledger->leader == lease->client || is_waiting(lease)))
        end_round(call->server, ledger, request->lease->code, request->lease->message);
    else if (is_waiting(lease))
        lease->phase = PSD_PHASE__IDLE;
    return 0;
}

int psd_serve_commit(psd_call *call)
{
    psd_server *server = call->server;
    const PsdRequest *request = call->request;
    const PsdCommit *head = psd_archive_head(&server->archive, request->job);
    PsdLedger *ledger = psd_ledger_find(server, request->job);
    PsdLease *lease = psd_lease_find(ledger, request->client);
    if ((head && head->id == request->id) ||
        (lease && lease->committed && lease->committed == request->id))
        return psd_reply_settled(call, request->job); /* a repeated request */
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    PSD_TRY(check_leader(call, ledger, lease));
    if (!request->commit)
        return psd_fail(PSD_EPROTOCOL, "a commit has no parts");
    PsdCommit commit = *ledger->draft;
    commit.parts = request->commit->parts;
    commit.n_parts = request->commit->n_parts;
    psd_buffer states = {ledger->draft_states.data, .size = ledger->draft_states.len};
    int rc = psd_commit_check_whole(&commit, states.size);
    if (rc == 0 && (rc = psd_archive_put(&server->archive, &commit, &states)) == 0)
        psd_log(server, PSD_LOG_INFO, "job \"%s\": checkpoint %016" PRIx64 " at step %" PRIu64,
                ledger->job, commit.id, commit.step);
    server->counters.failed_saves += rc < 0;
    lease->committed = rc < 0 ? 0 : commit.id;
    end_round(server, ledger, rc, rc < 0 ? psd_last_error() : "");
    return rc < 0 ? rc : psd_reply_settled(call, request->job);
}
