/* history.c: listing, restoring, forking and dropping checkpoints, for a trainer or an operator. */
#include "client/client.h"
#include "core/spec.h"
#include "server/archive.h"

int psd_settle(psd_channel *channels, const PsdReply *reply)
{
    PsdRequest request = PSD_REQUEST__INIT;
    request.commit = reply->commit;
    request.id = reply->id;
    request.ids = reply->ids;
    request.n_ids = reply->n_ids;
    return psd_call_all(channels, PSD_OP__SETTLE, &request);
}

int psd_lookup(psd_cluster *cluster, const char *name, psd_buffer *states)
{
    const psd_frame *frame = &cluster->control->frame;
    PsdRequest request = PSD_REQUEST__INIT;
    if (name)
        PSD_TRY(psd_name_check("checkpoint", name));
    request.name = (char *)name;
    request.with_states = states != NULL;
    PSD_TRY(psd_call(cluster->control, PSD_OP__LOOKUP, &request, NULL));
    if (!states)
        return psd_commit_check(cluster->control->reply->commit);
    PSD_TRY(psd_commit_check_whole(cluster->control->reply->commit, frame->payload_bytes));
    return psd_buffer_append(states, frame->payload, frame->payload_bytes);
}

psd_checkpoint_info psd_checkpoint_info_of(const PsdCheckpointEntry *entry, char id[PSD_ID_BYTES])
{
    psd_id_format(entry->id, id);
    return (psd_checkpoint_info){id,
                                 entry->name,
                                 entry->step,
                                 (int64_t)(entry->id / PSD_NS_PER_S),
                                 entry->rows,
                                 entry->bytes,
                                 entry->tables,
                                 entry->ranks,
                                 .damaged = entry->damaged};
}

static int fetch_list(psd_cluster *cluster, PsdReply **list)
{
    PSD_TRY(psd_call(cluster->control, PSD_OP__CHECKPOINTS, &(PsdRequest)PSD_REQUEST__INIT, NULL));
    *list = psd_take_reply(cluster->control);
    return 0;
}

/* Frees the list. */
static int visit_list(PsdReply *list, int (*visit)(void *, const psd_checkpoint_info *),
                      void *context)
{
    int rc = psd_require(visit);
    for (size_t i = list->n_checkpoints; rc == 0 && i--;) {
        char id[PSD_ID_BYTES];
        psd_checkpoint_info info = psd_checkpoint_info_of(list->checkpoints[i], id);
        info.latest = i == 0;
        rc = visit(context, &info);
    }
    psd_message_free(list);
    return rc;
}

/* A caller that will restore the checkpoint gets its id, so that it restores the one verified. */
static int verify(psd_cluster *cluster, const char *name, char *id, uint64_t *bytes)
{
    PSD_TRY(psd_lookup(cluster, name, NULL));
    PsdReply *found = psd_take_reply(cluster->control);
    PsdRequest request = PSD_REQUEST__INIT;
    request.commit = found->commit;
    request.will_load = id != NULL;
    if (id)
        psd_id_format(found->commit->id, id);
    int rc = psd_call_all(cluster->control, PSD_OP__VERIFY, &request);
    psd_message_free(found);
    *bytes = 0;
    for (size_t i = 0; rc == 0 && i < cluster->count; i++)
        *bytes += cluster->control[i].reply->bytes;
    return rc;
}

/* With `load`, the servers' rows follow at once, for the sake of memory and of live readers. */
static int change_records(psd_cluster *cluster, PsdOp op, const char *name, bool load)
{
    PsdRequest request = PSD_REQUEST__INIT;
    request.name = (char *)name;
    request.id = cluster->head;
    PSD_TRY(psd_cluster_form(cluster));
    PSD_TRY(op == PSD_OP__DROP_CHECKPOINT ? psd_call(cluster->control, op, &request, NULL)
                                          : psd_call_when_free(cluster, op, &request));
    PsdReply *reply = psd_take_reply(cluster->control);
    request.commit = reply->commit;
    request.epoch = reply->epoch;
    int rc = load ? psd_call_all(cluster->control, PSD_OP__LOAD, &request) : 0;
    if (rc == 0 || rc == PSD_ESTALE) /* a trainer has started from it already */
        rc = reply->commit && reply->commit->damaged ? 0 : psd_settle(cluster->control, reply);
    psd_message_free(reply);
    return rc;
}

static int change_optimizer(PsdTable *table, const psd_optimizer *optimizer)
{
    psd_table_spec spec;
    PSD_TRY(psd_table_get_spec(table, &spec));
    if ((spec.optimizer.kind == PSD_CTR) != (optimizer->kind == PSD_CTR))
        return psd_fail(PSD_EINVAL, "table \"%s\": ctr rows and other rows do not convert",
                        table->name);
    spec.optimizer = *optimizer;
    PSD_TRY(psd_spec_check(&spec));
    for (size_t i = 0; i < psd_setting_count; i++)
        table->settings[i] = *psd_setting_in(optimizer, &psd_settings[i]);
    table->optimizer = optimizer->kind;
    table->lineage++;
    table->pushes = 0;
    return 0;
}

static int apply_change(PsdCommit *commit, const psd_fork_change *change)
{
    if (change->table && !psd_table_by_name(commit->tables, commit->n_tables, change->table))
        return psd_fail(PSD_ENOTFOUND, "the checkpoint has no table \"%.127s\"", change->table);
    for (size_t i = 0; i < commit->n_tables; i++)
        if (!change->table || strcmp(change->table, commit->tables[i]->name) == 0)
            PSD_TRY(change_optimizer(commit->tables[i], &change->optimizer));
    return 0;
}

static int fork_job(psd_cluster *cluster, const char *name, const char *job,
                    const psd_fork_change *changes, size_t change_count)
{
    PSD_TRY(psd_name_check("job", job));
    if (change_count)
        PSD_TRY(psd_require(changes));
    PSD_TRY(psd_cluster_form(cluster));
    PSD_TRY(psd_lookup(cluster, name, NULL));
    PsdReply *found = psd_take_reply(cluster->control);
    char id[PSD_ID_BYTES];
    psd_id_format(found->commit->id, id);
    PsdRequest request = PSD_REQUEST__INIT;
    request.name = id;
    request.commit = found->commit;
    int rc = psd_string_set(&found->commit->job, job);
    for (size_t i = 0; i < change_count && rc == 0; i++)
        rc = apply_change(found->commit, &changes[i]);
    if (rc == 0)
        rc = psd_call(cluster->control, PSD_OP__FORK, &request, NULL);
    psd_message_free(found);
    return rc;
}

static int drop(psd_cluster *cluster, const char *name)
{
    PSD_TRY(psd_name_check("checkpoint", name));
    return change_records(cluster, PSD_OP__DROP_CHECKPOINT, name, false);
}

/* ---- For an operator ---- */

int psd_admin_checkpoints(psd_admin *admin, int (*visit)(void *, const psd_checkpoint_info *),
                          void *context)
{
    PsdReply *list;
    PSD_TRY(fetch_list(&admin->cluster, &list));
    return visit_list(list, visit, context);
}

int psd_admin_verify(psd_admin *admin, const char *checkpoint, uint64_t *bytes)
{
    return verify(&admin->cluster, checkpoint, NULL, bytes ? bytes : &(uint64_t){0});
}

int psd_admin_restore(psd_admin *admin, const char *checkpoint)
{
    char id[PSD_ID_BYTES];
    PSD_TRY(verify(&admin->cluster, checkpoint, id, &(uint64_t){0}));
    return change_records(&admin->cluster, PSD_OP__RESTORE, id, true);
}

int psd_admin_fork(psd_admin *admin, const char *checkpoint, const char *job,
                   const psd_fork_change *changes, size_t change_count)
{
    return fork_job(&admin->cluster, checkpoint, job, changes, change_count);
}

int psd_admin_drop_checkpoint(psd_admin *admin, const char *checkpoint)
{
    return drop(&admin->cluster, checkpoint);
}

int psd_admin_drop_job(psd_admin *admin)
{
    return change_records(&admin->cluster, PSD_OP__DROP_JOB, NULL, true);
}

/* ---- For a client ---- */

static int fetch_list_in_turn(psd_client *client, PsdReply **list)
{
    PSD_CLIENT_CALL(client, fetch_list(&client->cluster, list));
}

int psd_checkpoint_list(psd_client *client, int (*visit)(void *, const psd_checkpoint_info *),
                        void *context)
{
    PsdReply *list;
    PSD_TRY(fetch_list_in_turn(client, &list));
    return visit_list(list, visit, context);
}

static int rejoin(psd_client *client, const char *id)
{
    psd_cluster *cluster = &client->cluster;
    psd_helper_stop(client, &client->heart);
    PSD_TRY(change_records(cluster, PSD_OP__RESTORE, id, false));
    psd_channels_reset(cluster->control, cluster->count);
    psd_channels_reset(client->follower.channels, cluster->count);
    psd_channels_reset(client->lanes, client->lanes_each * cluster->count);
    return psd_lease_take(client, NULL);
}

static int refresh_tables(psd_client *client)
{
    const PsdCommit *origin = client->origin;
    for (psd_table *table = client->tables; table; table = table->next) {
        const PsdTable *record = psd_table_by_id(origin->tables, origin->n_tables, table->id);
        if (table->cache && !record)
            psd_table_end(table);
        if (!table->cache)
            continue;
        PSD_TRY(psd_cache_forget(table->cache));
        PSD_TRY(psd_table_adopt(table, record));
        table->skipped = psd_cache_skipped(table->cache);
    }
    return 0;
}

static int restore(psd_client *client, const char *name)
{
    char id[PSD_ID_BYTES];
    PSD_TRY(psd_check_writer(client));
    if (client->ranks > 1)
        return psd_fail(PSD_EINVAL, "only a job's sole rank can restore it: close the ranks first");
    if (psd_mode_shares(client->sharing.mode))
        return psd_fail(PSD_EINVAL, "only an exclusive client can restore its job");
    PSD_TRY(psd_round_wait(client));
    PSD_TRY(verify(&client->cluster, name, id, &(uint64_t){0}));
    pthread_mutex_lock(&client->transfer_lock);
    client->discarding = true;
    int rc = rejoin(client, id);
    pthread_mutex_unlock(&client->transfer_lock);
    if (rc == 0)
        rc = refresh_tables(client);
    if (rc < 0) { /* it is not known which rows the job has now */
        psd_client_note(client, PSD_ESTALE);
        return rc;
    }
    pthread_mutex_lock(&client->transfer_lock);
    client->discarding = false;
    pthread_mutex_unlock(&client->transfer_lock);
    return 0;
}

int psd_checkpoint_restore(psd_client *client, const char *name)
{
    PSD_CLIENT_CALL(client, restore(client, name));
}

int psd_checkpoint_fork(psd_client *client, const char *name, const char *job,
                        const psd_fork_change *changes, size_t change_count)
{
    PSD_CLIENT_CALL(client, fork_job(&client->cluster, name, job, changes, change_count));
}

int psd_checkpoint_drop(psd_client *client, const char *name)
{
    PSD_CLIENT_CALL(client,
                    psd_check_writer(client) < 0 ? PSD_EREADONLY : drop(&client->cluster, name));
}
