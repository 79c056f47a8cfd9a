/* table.c: a job's catalogue, and the handles of its tables. */
#include <stdio.h>
#include <stdlib.h>

#include "client/client.h"
#include "core/spec.h"

int psd_table_check_handle(psd_table *table)
{
    PSD_TRY(psd_require(table));
    PSD_TRY(psd_client_check_handle(table->client));
    return table->cache ? 0 : psd_fail(PSD_ENOTFOUND, "table \"%s\" is gone", table->name);
}

int psd_table_check(psd_table *table)
{
    PSD_TRY(psd_table_check_handle(table));
    return psd_client_check(table->client);
}

/* All tables if `name` is empty. The caller frees the reply. */
static int read_catalogue(psd_client *client, const char *name, PsdReply **catalogue)
{
    psd_cluster *cluster = &client->cluster;
    if (!cluster->writer && !cluster->live) {
        PsdReply fixed = PSD_REPLY__INIT;
        psd_reply_tables(&fixed, client->origin->tables, client->origin->n_tables, name);
        return psd_message_copy(&fixed, catalogue);
    }
    PsdRequest request = PSD_REQUEST__INIT;
    request.live = cluster->live;
    request.name = (char *)name;
    PSD_TRY(psd_call(cluster->control, PSD_OP__CATALOGUE, &request, NULL));
    *catalogue = psd_take_reply(cluster->control);
    return 0;
}

/* The caller frees the record. */
static int find_record(psd_client *client, const char *name, PsdTable **record)
{
    PsdReply *catalogue;
    PSD_TRY(psd_name_check("table", name));
    PSD_TRY(read_catalogue(client, name, &catalogue));
    const PsdTable *found = psd_table_by_name(catalogue->tables, catalogue->n_tables, name);
    int rc = found ? psd_message_copy(found, record)
                   : psd_fail(PSD_ENOTFOUND, "job \"%s\" has no table \"%s\"", client->cluster.job,
                              name);
    psd_message_free(catalogue);
    return rc;
}

static psd_table *handle_of(const psd_client *client, uint64_t id)
{
    psd_table *table = client->tables;
    while (table && (table->id != id || !table->cache))
        table = table->next;
    return table;
}

int psd_table_set_constants(psd_table *table, const uint64_t *constants, size_t count)
{
    pthread_mutex_lock(&table->constants_lock);
    table->constants.size = 0;
    int rc = psd_buffer_append(&table->constants, constants, count * sizeof *constants);
    pthread_mutex_unlock(&table->constants_lock);
    return rc;
}

int psd_table_adopt(psd_table *table, const PsdTable *record)
{
    PSD_TRY(psd_table_get_spec(record, &table->spec));
    (void)snprintf(table->name, sizeof table->name, "%s", record->name);
    table->pushes = record->pushes;
    return psd_table_set_constants(table, record->slot_constants, record->n_slot_constants);
}

void psd_table_end(psd_table *table)
{
    psd_cache_table_close(table->cache);
    table->cache = NULL;
    psd_share_end(table);
}

/* Makes the table, or its new name, known to every server; with `source`, as a copy of that. */
static int declare(psd_client *client, PsdTable *record, uint64_t source)
{
    PsdRequest request = PSD_REQUEST__INIT;
    request.table = record;
    request.table_id = source;
    return psd_call_all(client->cluster.control, PSD_OP__DECLARE, &request);
}

static int undeclare(psd_client *client, uint64_t id)
{
    PsdRequest request = PSD_REQUEST__INIT;
    request.table_id = id;
    return psd_call_all(client->cluster.control, PSD_OP__UNDECLARE, &request);
}

/* The servers have all of a table before the catalogue does. */
static int add(psd_client *client, PsdTable *record, uint64_t source)
{
    PSD_TRY(psd_check_writer(client));
    PSD_TRY(psd_random_id(&record->id));
    PsdRequest request = PSD_REQUEST__INIT;
    request.table = record;
    int rc = declare(client, record, source);
    bool unlisted = rc < 0;
    if (rc == 0)
        rc = psd_call(client->cluster.control, PSD_OP__CREATE, &request, NULL);
    if (unlisted ? rc == PSD_EFULL || rc == PSD_ENOMEM : rc == PSD_EEXIST) {
        psd_error error;
        psd_error_save(&error, rc);
        (void)undeclare(client, record->id);
        psd_error_raise(&error);
    }
    return rc;
}

static int new_handle(psd_client *client, const PsdTable *record, psd_sharing sharing,
                      psd_table **out)
{
    psd_table *table = malloc(sizeof *table);
    if (!table)
        return psd_no_memory();
    *table = (psd_table){client->tables, client, .id = record->id,
                         .constants_lock = PTHREAD_MUTEX_INITIALIZER, .sharing = sharing};
    int rc = psd_table_adopt(table, record);
    if (rc == 0) {
        table->layout = psd_table_layout(record);
        table->row_bytes = psd_row_bytes(table->layout);
        rc = psd_cache_table_open(client->cache, &table->spec, psd_share_store(table),
                                  &table->cache);
    }
    if (rc < 0) {
        psd_buffer_free(&table->constants);
        free(table);
        return rc;
    }
    *out = client->tables = table;
    return 0;
}

static int open_record(psd_client *client, const PsdTable *record, const psd_table_spec *wanted,
                       psd_sharing sharing, psd_table **out)
{
    psd_table_spec stored;
    PSD_TRY(psd_table_get_spec(record, &stored));
    if (wanted)
        PSD_TRY(psd_spec_match(record->name, &stored, wanted));
    psd_table *table = handle_of(client, record->id);
    if (!table) {
        PSD_TRY(psd_share_check(record->name, &stored, sharing));
        PSD_TRY(new_handle(client, record, sharing, &table));
    }
    if (wanted)
        table->spec.optimizer = wanted->optimizer;
    *out = table;
    return 0;
}

static int open_table(psd_client *client, const char *name, const psd_table_spec *given,
                      bool must_create, psd_sharing sharing, psd_table **table)
{
    psd_table_spec spec;
    PSD_TRY(psd_require(table));
    if (given || must_create) {
        PSD_TRY(psd_check_size(given));
        spec = *given;
        PSD_TRY(psd_spec_check(&spec));
    }
    if (must_create)
        PSD_TRY(psd_check_writer(client));
    PsdTable *record = NULL;
    int rc = find_record(client, name, &record);
    if (rc == PSD_ENOTFOUND && given && client->cluster.writer) {
        PSD_TRY(psd_share_check(name, &spec, sharing));
        psd_table_message fresh = {.table = PSD_TABLE__INIT};
        fresh.table.name = (char *)name;
        psd_table_put_spec(&fresh, &spec);
        rc = add(client, &fresh.table, 0);
        if (rc != PSD_EEXIST) /* or else another rank was quicker */
            return rc < 0 ? rc : open_record(client, &fresh.table, &spec, sharing, table);
        rc = find_record(client, name, &record);
    }
    if (rc == 0 && must_create)
        rc = psd_fail(PSD_EEXIST, "job \"%s\" has a table \"%s\" already", client->cluster.job,
                      name);
    if (rc == 0)
        rc = open_record(client, record, given ? &spec : NULL, sharing, table);
    psd_message_free(record);
    return rc;
}

int psd_table_open_as(psd_client *client, const char *name, const psd_table_spec *spec,
                      psd_sharing sharing, psd_table **table)
{
    return open_table(client, name, spec, false, sharing, table);
}

int psd_table_open(psd_client *client, const char *name, const psd_table_spec *spec,
                   psd_table **table)
{
    PSD_CLIENT_CALL(client, open_table(client, name, spec, false, client->sharing, table));
}

int psd_table_create(psd_client *client, const char *name, const psd_table_spec *spec,
                     psd_table **table)
{
    PSD_CLIENT_CALL(client, open_table(client, name, spec, true, client->sharing, table));
}

static int clone_record(psd_client *client, const PsdTable *source, const char *to, bool with_rows)
{
    psd_table_message copy = {.table = *source};
    const psd_table *open = handle_of(client, source->id);
    if (open) {
        psd_table_put_spec(&copy, &open->spec);
        copy.table.pushes = open->pushes;
    }
    if (open && with_rows)
        PSD_TRY(psd_cache_flush(open->cache));
    copy.table.name = (char *)to;
    copy.table.pushes = with_rows ? copy.table.pushes : 0;
    return add(client, &copy.table, with_rows ? source->id : 0);
}

static int clone_table(psd_client *client, const char *from, const char *to, bool with_rows)
{
    PsdTable *source;
    PSD_TRY(psd_check_writer(client));
    PSD_TRY(psd_name_check("table", to));
    if (with_rows && client->ranks > 1)
        return psd_fail(PSD_EINVAL,
                        "only a job's sole rank can clone rows: others may have newer ones");
    PSD_TRY(find_record(client, from, &source));
    int rc = clone_record(client, source, to, with_rows);
    psd_message_free(source);
    return rc;
}

int psd_table_clone(psd_client *client, const char *from, const char *to, bool with_rows)
{
    PSD_CLIENT_CALL(client, clone_table(client, from, to, with_rows));
}

static int rename_record(psd_client *client, PsdTable record, const char *to)
{
    PsdRequest request = PSD_REQUEST__INIT;
    request.table_id = record.id;
    request.name = record.name = (char *)to;
    PSD_TRY(psd_call(client->cluster.control, PSD_OP__RENAME, &request, NULL));
    psd_table *open = handle_of(client, record.id);
    if (open)
        (void)snprintf(open->name, sizeof open->name, "%s", to);
    return declare(client, &record, 0);
}

static int rename_table(psd_client *client, const char *from, const char *to)
{
    PsdTable *record;
    PSD_TRY(psd_check_writer(client));
    PSD_TRY(psd_name_check("table", to));
    PSD_TRY(find_record(client, from, &record));
    int rc = rename_record(client, *record, to);
    psd_message_free(record);
    return rc;
}

int psd_table_rename(psd_client *client, const char *from, const char *to)
{
    PSD_CLIENT_CALL(client, rename_table(client, from, to));
}

static int drop_table(psd_client *client, const char *name)
{
    PsdTable *record;
    PsdRequest request = PSD_REQUEST__INIT;
    PSD_TRY(psd_check_writer(client));
    PSD_TRY(find_record(client, name, &record));
    request.table_id = record->id;
    psd_message_free(record);
    PSD_TRY(psd_call(client->cluster.control, PSD_OP__DROP, &request, NULL));
    psd_table *open = handle_of(client, request.table_id);
    if (open)
        psd_table_end(open);
    return undeclare(client, request.table_id);
}

int psd_table_drop(psd_client *client, const char *name)
{
    PSD_CLIENT_CALL(client, drop_table(client, name));
}

static int describe(const psd_table *table, psd_table_spec *spec)
{
    PSD_TRY(psd_check_size(spec));
    *spec = table->spec;
    return 0;
}

int psd_table_describe(psd_table *table, psd_table_spec *spec)
{
    PSD_TABLE_CALL(table, describe(table, spec));
}

static int set_optimizer(psd_table *table, const psd_optimizer *optimizer)
{
    PSD_TRY(psd_check_writer(table->client));
    PSD_TRY(psd_require(optimizer));
    psd_table_spec spec = table->spec;
    spec.optimizer = *optimizer;
    PSD_TRY(psd_spec_check(&spec));
    PSD_TRY(psd_spec_match(table->name, &table->spec, &spec));
    for (const psd_setting *s = psd_settings; s < psd_settings + psd_setting_count; s++)
        table->client->changed |=
            *psd_setting_in(optimizer, s) != *psd_setting_in(&table->spec.optimizer, s);
    table->spec.optimizer = *optimizer;
    return 0;
}

int psd_table_set_optimizer(psd_table *table, const psd_optimizer *optimizer)
{
    PSD_TABLE_CALL(table, set_optimizer(table, optimizer));
}

static int set_rate(psd_table *table, double rate)
{
    psd_optimizer optimizer = table->spec.optimizer;
    if (optimizer.kind == PSD_CTR)
        optimizer.ctr.scalar.rate = optimizer.ctr.vector.rate = rate;
    else
        optimizer.rate = rate;
    return set_optimizer(table, &optimizer);
}

int psd_table_set_rate(psd_table *table, double rate)
{
    PSD_TABLE_CALL(table, set_rate(table, rate));
}

uint64_t psd_table_pushes(psd_table *table)
{
    return table ? table->pushes : 0;
}

static int set_pushes(psd_table *table, uint64_t pushes)
{
    PSD_TRY(psd_check_writer(table->client));
    table->client->changed |= table->pushes != pushes;
    table->pushes = pushes;
    return 0;
}

int psd_table_set_pushes(psd_table *table, uint64_t pushes)
{
    PSD_TABLE_CALL(table, set_pushes(table, pushes));
}

int psd_table_limit_cache(psd_table *table, uint64_t device_rows, uint64_t host_rows)
{
    PSD_TABLE_CALL(table, psd_cache_limit(table->cache, device_rows, host_rows));
}

static int read_stats(psd_table *table, psd_stats *stats)
{
    PSD_TRY(psd_cache_stats(table->cache, stats));
    stats->host_bytes += table->base_bytes;
    stats->host_budget_bytes += table->client->base_budget;
    stats->client_host_bytes += table->client->base_bytes;
    return 0;
}

int psd_table_stats(psd_table *table, psd_stats *stats)
{
    PSD_TRY(psd_check_size(stats));
    PSD_IN_TURN(psd_table_check_handle(table), table->client, read_stats(table, stats));
}

int psd_table_count(psd_client *client, uint64_t table, uint64_t *rows, uint64_t *bytes)
{
    psd_cluster *cluster = &client->cluster;
    PsdRequest request = PSD_REQUEST__INIT;
    request.table_id = table;
    PSD_TRY(psd_call_all(cluster->control, PSD_OP__COUNT, &request));
    *rows = *bytes = 0;
    for (size_t i = 0; i < cluster->count; i++) {
        *rows += cluster->control[i].reply->rows;
        *bytes += cluster->control[i].reply->bytes;
    }
    return 0;
}

static int survey(psd_client *client, PsdReply **catalogue, psd_buffer *infos)
{
    PSD_TRY(read_catalogue(client, "", catalogue));
    for (size_t i = 0; i < (*catalogue)->n_tables; i++) {
        const PsdTable *record = (*catalogue)->tables[i];
        const psd_table *open = handle_of(client, record->id);
        psd_table_info info = {.name = record->name};
        PSD_TRY(psd_table_get_spec(record, &info.spec));
        info.spec = open ? open->spec : info.spec;
        PSD_TRY(psd_table_count(client, record->id, &info.rows, &info.bytes));
        PSD_TRY(psd_buffer_append(infos, &info, sizeof info));
    }
    return 0;
}

static int survey_in_turn(psd_client *client, PsdReply **catalogue, psd_buffer *infos)
{
    PSD_CLIENT_CALL(client, survey(client, catalogue, infos));
}

/* The visitor runs out of turn, so it may call the library. */
int psd_table_list(psd_client *client, int (*visit)(void *, const psd_table_info *), void *context)
{
    PsdReply *catalogue = NULL;
    psd_buffer infos = {0};
    PSD_TRY(psd_require(visit));
    int rc = survey_in_turn(client, &catalogue, &infos);
    for (size_t i = 0; rc == 0 && i < catalogue->n_tables; i++)
        rc = visit(context, (const psd_table_info *)infos.data + i);
    psd_buffer_free(&infos);
    psd_message_free(catalogue);
    return rc;
}
