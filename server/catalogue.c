/* catalogue.c: a running job's tables. Clients name them by id, so a request can be repeated. */
#include "server/ledger.h"

int psd_serve_catalogue(psd_call *call)
{
    const PsdRequest *request = call->request;
    PsdLedger *ledger = psd_ledger_find(call->server, request->job);
    PsdLease *lease;
    if (!request->live)
        PSD_TRY(psd_lease_of(call, &ledger, &lease));
    if (!ledger)
        return 0;
    size_t count = ledger->n_tables;
    PsdTable **tables =
        request->live ? psd_ledger_tables(call->server, ledger, &count) : ledger->tables;
    psd_reply_tables(&call->reply, tables, count, request->name);
    return 0;
}

static int check_name_free(const PsdLedger *ledger, const char *name, uint64_t id)
{
    const PsdTable *holder = psd_table_by_name(ledger->tables, ledger->n_tables, name);
    return holder && holder->id != id
               ? psd_fail(PSD_EEXIST, "job \"%s\" has a table \"%s\" already", ledger->job, name)
               : 0;
}

int psd_serve_create(psd_call *call)
{
    const PsdTable *table = call->request->table;
    PsdLedger *ledger;
    PsdLease *lease;
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    PSD_TRY(psd_table_get_spec(table, NULL));
    PSD_TRY(check_name_free(ledger, table->name, table->id));
    if (psd_table_by_id(ledger->tables, ledger->n_tables, table->id))
        return 0;
    if (ledger->n_tables == PSD_MAX_TABLES)
        return psd_fail(PSD_EFULL, "the job has its limit of %d tables", PSD_MAX_TABLES);
    lease->changed = true;
    return PSD_APPEND(ledger, tables, table);
}

int psd_serve_rename(psd_call *call)
{
    const PsdRequest *request = call->request;
    PsdLedger *ledger;
    PsdLease *lease;
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    PSD_TRY(psd_name_check("table", request->name));
    PSD_TRY(check_name_free(ledger, request->name, request->table_id));
    PsdTable *table = psd_table_by_id(ledger->tables, ledger->n_tables, request->table_id);
    if (!table)
        return psd_fail(PSD_ENOTFOUND, "the table has been dropped");
    lease->changed = true;
    return psd_string_set(&table->name, request->name);
}

int psd_serve_drop(psd_call *call)
{
    PsdLedger *ledger;
    PsdLease *lease;
    PSD_TRY(psd_lease_of(call, &ledger, &lease));
    const PsdLease *leader = ledger->draft ? psd_lease_find(ledger, ledger->leader) : NULL;
    if (leader && leader->phase == PSD_PHASE__ARRIVED)
        return psd_fail(PSD_EBUSY, "%s is cutting a checkpoint; try again", leader->who);
    lease->changed = true;
    for (size_t i = ledger->n_tables; i--;)
        if (ledger->tables[i]->id == call->request->table_id)
            PSD_REMOVE(ledger, tables, i);
    return 0;
}
