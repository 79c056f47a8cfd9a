/* ledger.h: jobs as the holder of partition 0 sees them. Everything here needs ledger_lock.
 *
 * A job is running while it has a writer's lease. The first writer raises the epoch, and starts
 * from the head checkpoint; whatever ends the run without a commit thus goes back to that one. */
#ifndef PSD_SERVER_LEDGER_H
#define PSD_SERVER_LEDGER_H

#include "server/request.h"

/* A ledger lists its writers first, by rank. This is the one at that position, or NULL. */
PsdLease *psd_writer(const PsdLedger *ledger, size_t at);

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable */
#define PSD_FOR_WRITERS(lease, ledger)                                                             \
    for (PsdLease * lease, **lease##_at = (ledger)->leases;                                        \
         ((lease) = psd_writer(ledger, (size_t)(lease##_at - (ledger)->leases))); lease##_at++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Reads the commit records, and gives each job a ledger. */
int psd_ledgers_load_locked(psd_server *server);
PsdLedger *psd_ledger_find(const psd_server *server, const char *job);
int psd_ledger_get(psd_server *server, const char *job, PsdLedger **ledger);

/* Shared and direct trainers come and go, and a run lasts as long as any of them does. */
static inline bool psd_lease_is_loose(const PsdLease *lease)
{
    return lease->mode == PSD_MODE_SHARED || lease->mode == PSD_MODE_DIRECT;
}

/* Whether it is making a checkpoint. */
static inline bool psd_lease_leads(const PsdLedger *ledger, const PsdLease *lease)
{
    return ledger->draft && ledger->leader == lease->client;
}

static inline uint64_t psd_lease_silent_ms(const PsdLease *lease)
{
    return (psd_now_ns() - lease->heard_ns) / PSD_NS_PER_MS;
}

/* Removes the loose leases that have expired, but not `caller`'s. What their holders sent stays,
 * and is the caller's to save. */
void psd_ledger_sweep(psd_server *server, PsdLedger *ledger, PsdLease *caller);

/* Ends a run that has lost a rank, and has the others told so. */
void psd_ledger_break(psd_server *server, PsdLedger *ledger, const PsdLease *rank, const char *how);

PsdLease *psd_lease_find(const PsdLedger *ledger, uint64_t client);

/* The caller's lease for writing, or PSD_ESTALE. */
int psd_lease_of(const psd_call *call, PsdLedger **ledger, PsdLease **lease);
bool psd_lease_expired(psd_server *server, const PsdLedger *ledger, const PsdLease *lease);

/* PSD_EBUSY, naming the holder. */
int psd_lease_busy(const PsdLedger *ledger, const PsdLease *holder);

/* Ends the run: all writers lose their leases. */
void psd_ledger_reset(psd_server *server, PsdLedger *ledger);
void psd_ledger_drop_draft(psd_server *server, PsdLedger *ledger);

/* The tables of the run, or else those of the head. */
PsdTable **psd_ledger_tables(psd_server *server, const PsdLedger *ledger, size_t *count);
int psd_ledger_describe(psd_server *server, PsdLedger *ledger, PsdReply *list);

/* Replies with a commit, and with the state that it has for a rank as the payload. */
int psd_reply_commit(psd_call *call, PsdCommit *commit, uint32_t rank, uint32_t ranks);

/* history.c: after a job's records have changed, removes those that it no longer keeps, and replies
 * with what a SETTLE needs. */
int psd_reply_settled(psd_call *call, const char *job);

#endif
