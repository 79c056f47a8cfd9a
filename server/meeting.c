/* meeting.c: where synchronous ranks wait for each other, after a step or after a pass.
 *
 * A rank stages its gradients and MEETs; once all have, each has the servers APPLY them. So no row
 * changes while any rank is within a step, which also makes one rank's checkpoint exact. Meetings
 * and passes are numbered, so that a request can be repeated. */
#include <stdio.h>

#include "server/ledger.h"

#define WAIT_MS 200

static bool has_left(const PsdLease *lease)
{
    return lease->closed && lease->phase != PSD_PHASE__ARRIVED; /* its checkpoint is cut */
}

static bool is_at_meeting(const PsdLedger *ledger, const PsdLease *lease)
{
    return lease->meetings > ledger->meetings;
}

/* The first rank that is still at work or has not joined; without one, the number of ranks. */
static uint32_t first_awaited(const PsdLedger *ledger)
{
    uint32_t rank = 0;
    PSD_FOR_WRITERS (lease, ledger)
        rank += lease->rank == rank &&
                (has_left(lease) || is_at_meeting(ledger, lease) || lease->passes > ledger->passes);
    return rank;
}

static void conclude(psd_server *server, PsdLedger *ledger)
{
    bool stepped = false;
    PSD_FOR_WRITERS (lease, ledger) {
        if (!is_at_meeting(ledger, lease))
            continue;
        stepped = true;
        ledger->step = lease->step;
        for (size_t i = 0; i + 1 < lease->n_pushes; i += 2) {
            PsdTable *table = psd_table_by_id(ledger->tables, ledger->n_tables, lease->pushes[i]);
            if (table)
                table->pushes = PSD_MAX(table->pushes, lease->pushes[i + 1]);
        }
    }
    ledger->meetings += stepped;
    ledger->passes += !stepped;
    pthread_cond_broadcast(&server->ledger_changed);
}

static bool is_over(const PsdLedger *ledger, const PsdLease *asked)
{
    return asked->meetings <= ledger->meetings && asked->passes <= ledger->passes;
}

/* Whether what the request waits for has happened. */
static bool settle(psd_call *call, PsdLedger *ledger, const PsdLease *lease)
{
    if (!is_over(ledger, call->request->lease) && first_awaited(ledger) == lease->ranks)
        conclude(call->server, ledger);
    return is_over(ledger, call->request->lease);
}

static int reply_pushes(psd_call *call, const PsdLedger *ledger)
{
    uint64_t pairs[2 * PSD_MAX_TABLES];
    for (size_t i = 0; i < ledger->n_tables; i++) {
        pairs[2 * i] = ledger->tables[i]->id;
        pairs[2 * i + 1] = ledger->tables[i]->pushes;
    }
    call->reply.phase = PSD_PHASE__DONE;
    return psd_numbers_set(&call->reply.ids, &call->reply.n_ids, pairs, 2 * ledger->n_tables);
}

int psd_serve_meet(psd_call *call)
{
    psd_server *server = call->server;
    const PsdLease *asked = call->request->lease;
    PsdLedger *ledger;
    PsdLease *lease;
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    if (!asked || lease->mode != PSD_MODE_SYNCHRONOUS || asked->meetings > ledger->meetings + 1 ||
        asked->passes > ledger->passes + 1)
        return psd_fail(PSD_EPROTOCOL, "a rank's meeting makes no sense");
    if (asked->meetings > lease->meetings) {
        PSD_TRY(psd_numbers_set(&lease->pushes, &lease->n_pushes, asked->pushes, asked->n_pushes));
        lease->meetings = asked->meetings;
        lease->step = asked->step;
    }
    lease->passes = PSD_MAX(lease->passes, asked->passes);
    bool over = settle(call, ledger, lease);
    if (!over) {
        psd_wait_locked(&server->ledger_changed, &server->ledger_lock, WAIT_MS);
        PSD_TRY(psd_lease_of(call, &ledger, &lease));
        over = settle(call, ledger, lease);
    }
    call->reply.sequence = ledger->meetings;
    call->reply.step = ledger->step;
    if (over)
        return reply_pushes(call, ledger);
    PSD_FOR_WRITERS (other, ledger)
        if (psd_lease_expired(server, ledger, other)) {
            psd_ledger_break(server, ledger, other, "was lost");
            return psd_lease_of(call, &ledger, &lease);
        }
    call->reply.message = call->room.message;
    (void)snprintf(call->room.message, PSD_ERROR_BYTES, "rank %u", first_awaited(ledger));
    return 0;
}
