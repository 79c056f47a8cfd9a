#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/client.h"

int psd_admin_keygen(psd_role role, const char *path)
{
    char line[PSD_KEY_LINE_BYTES];
    PSD_TRY(psd_key_generate(role, line));
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return psd_fail(errno == EEXIST ? PSD_EEXIST : PSD_EIO, "cannot create %s: %s", path,
                        strerror(errno));
    errno = ENOSPC; /* what a short write means */
    bool written = write(fd, line, strlen(line)) == (ssize_t)strlen(line) && fsync(fd) == 0;
    if (close(fd) == 0 && written)
        return 0;
    int rc = psd_fail(PSD_EIO, "cannot write %s: %s", path, strerror(errno));
    unlink(path);
    return rc;
}

/* ---- Servers, jobs and clients ---- */

static int ask_status(psd_channel *channel, psd_server_status *status)
{
    const PsdRequest request = PSD_REQUEST__INIT;
    PSD_TRY(psd_call(channel, PSD_OP__HELLO, &request, NULL));
    const PsdIdentity *identity = channel->reply->identity;
    for (size_t i = 0; identity && i < identity->n_members; i++) {
        status->cluster = psd_checksum(identity->members, identity->n_members * sizeof(uint64_t));
        status->count = (uint32_t)identity->n_members;
        status->index = identity->members[i] == identity->server ? (uint32_t)i : status->index;
    }
    PSD_TRY(psd_call(channel, PSD_OP__STATUS, &request, NULL));
    const PsdReply *reply = channel->reply;
#define FIELD(name, help) &status->stats.name,
    uint64_t *const fields[] = {PSD_SERVER_COUNTERS(FIELD) PSD_SERVER_GAUGES(FIELD)};
#undef FIELD
    for (size_t i = 0; i < PSD_MIN(PSD_COUNT_OF(fields), reply->n_counters); i++)
        *fields[i] = reply->counters[i];
    status->stats.uptime_s = (double)reply->step / 1e9;
    status->version = reply->message;
    status->rows = reply->rows;
    return 0;
}

/* Returns `code`, with its message. */
static int close_cluster(psd_cluster *cluster, int code)
{
    psd_error error;
    psd_error_save(&error, code);
    (void)psd_cluster_close(cluster, 0);
    return psd_error_raise(&error);
}

int psd_admin_status(const psd_options *options, int (*visit)(void *, const psd_server_status *),
                     void *context)
{
    psd_cluster cluster;
    int rc = psd_cluster_init(&cluster, options);
    for (size_t i = 0; rc == 0 && i < cluster.count; i++) {
        psd_server_status status = {cluster.peers[i].address, .error = ""};
        psd_error error;
        psd_error_save(&error, ask_status(&cluster.control[i], &status));
        if (error.code < 0)
            status = (psd_server_status){status.address, error.code, error.message, .version = ""};
        rc = visit(context, &status);
    }
    return close_cluster(&cluster, rc);
}

int psd_admin_open(const psd_options *options, psd_admin **out)
{
    psd_admin *admin = malloc(sizeof *admin);
    if (!admin)
        return psd_no_memory();
    int rc = psd_cluster_init(&admin->cluster, options);
    if (rc == 0 && (rc = psd_cluster_assemble(&admin->cluster)) == 0) {
        *out = admin;
        return 0;
    }
    close_cluster(&admin->cluster, rc);
    free(admin);
    return rc;
}

void psd_admin_close(psd_admin *admin)
{
    if (admin)
        close_cluster(&admin->cluster, PSD_EINTERRUPTED);
    free(admin);
}

static int fetch_jobs(psd_admin *admin, PsdReply **list)
{
    PSD_TRY(psd_call(admin->cluster.control, PSD_OP__JOBS, &(PsdRequest)PSD_REQUEST__INIT, NULL));
    *list = psd_take_reply(admin->cluster.control);
    return 0;
}

int psd_admin_jobs(psd_admin *admin, int (*visit)(void *, const psd_job_info *), void *context)
{
    PsdReply *list;
    PSD_TRY(fetch_jobs(admin, &list));
    int rc = 0;
    for (size_t i = 0; i < list->n_jobs && rc == 0; i++) {
        const PsdJobEntry *job = list->jobs[i];
        psd_job_info info = {job->name,
                             job->step,
                             job->checkpoint_step,
                             (int64_t)(job->checkpoint / PSD_NS_PER_S),
                             job->tables,
                             .checkpoints = job->checkpoints};
        for (size_t k = 0; k < job->n_clients; k++)
            *(job->clients[k]->writer ? &info.writers : &info.readers) += 1;
        rc = visit(context, &info);
    }
    psd_message_free(list);
    return rc;
}

int psd_admin_clients(psd_admin *admin, int (*visit)(void *, const psd_client_info *),
                      void *context)
{
    PsdReply *list;
    PSD_TRY(fetch_jobs(admin, &list));
    int rc = 0;
    for (size_t i = 0; i < list->n_jobs; i++)
        for (size_t k = 0; k < list->jobs[i]->n_clients && rc == 0; k++) {
            const PsdClientEntry *c = list->jobs[i]->clients[k];
            psd_client_info info = {
                .job = list->jobs[i]->name,
                .who = c->who,
                .state = c->expired  ? "expired"
                         : c->closed ? "closed"
                                     : "active",
                .mode = c->writer ? (psd_mode)c->mode : PSD_MODE_READ_ONLY,
                .rank = c->rank,
                .ranks = c->ranks,
                .step = c->step,
                .age_s = (double)c->age_ns / 1e9,
                .silent_s = (double)c->silent_ns / 1e9,
            };
            rc = visit(context, &info);
        }
    psd_message_free(list);
    return rc;
}

/* ---- Editing ---- */

int psd_admin_edit(const psd_options *options, psd_client **editor)
{
    PSD_TRY(psd_check_size(options));
    psd_options own = *options;
    own.mode = PSD_MODE_EXCLUSIVE;
    own.device = "cpu";
    own.rank = own.ranks = 0;
    own.checkpoint_interval_ms = PSD_NEVER;
    return psd_open(&own, editor);
}

static int load(psd_table *table, const psd_rows *rows, const uint32_t *unseen)
{
    PSD_TRY(psd_check_writer(table->client));
    return psd_store_aged_rows(table, rows, PSD_MERGE__REPLACE, table->client->step, unseen);
}

int psd_admin_load(psd_table *table, const psd_rows *rows, const uint32_t *unseen)
{
    PSD_TABLE_CALL(table, load(table, rows, unseen));
}

static int delete_rows(psd_table *table, const uint64_t *keys, size_t count)
{
    const size_t batch_bytes = 16 << 20;
    psd_buffer entries = {0};
    int rc = psd_check_writer(table->client);
    for (size_t i = 0; i < count && rc == 0; i++) {
        rc = psd_append_deletion(&entries, keys[i], table->row_bytes);
        if (rc == 0 && (entries.size > batch_bytes || i + 1 == count)) {
            rc = psd_store_entries(table, &entries);
            entries.size = 0;
        }
    }
    psd_buffer_free(&entries);
    return rc;
}

int psd_admin_delete(psd_table *table, const uint64_t *keys, size_t count)
{
    PSD_TABLE_CALL(table, delete_rows(table, keys, count));
}

static int shrink(psd_table *table, const psd_shrink_rule *rule, uint64_t *deleted, uint64_t *kept)
{
    psd_client *client = table->client;
    psd_cluster *cluster = &client->cluster;
    PSD_TRY(psd_check_writer(client));
    if (client->ranks > 1)
        return psd_fail(PSD_EINVAL, "only a job's sole rank can shrink a table");
    if (rule->decay &&
        !(rule->decay_rate >= 0 && rule->decay_rate <= 1 && isfinite(rule->delete_threshold)))
        return psd_fail(PSD_EINVAL, "the decay rate must be from 0 to 1, and the threshold finite");
    PsdShrink message = PSD_SHRINK__INIT;
    message.expire = rule->expire;
    message.max_unseen = rule->max_unseen;
    message.decay = rule->decay;
    message.decay_rate = (float)rule->decay_rate;
    message.delete_threshold = (float)rule->delete_threshold;
    message.nonclick_weight = (float)table->spec.optimizer.ctr.nonclick_weight;
    message.click_weight = (float)table->spec.optimizer.ctr.click_weight;
    PsdRequest request = PSD_REQUEST__INIT;
    request.table_id = table->id;
    request.step = client->step;
    request.shrink = &message;
    PSD_TRY(psd_cache_flush(table->cache));
    PSD_TRY(psd_call_all(cluster->control, PSD_OP__SHRINK, &request));
    *deleted = *kept = 0;
    for (size_t i = 0; i < cluster->count; i++) {
        *deleted += cluster->control[i].reply->deleted;
        *kept += cluster->control[i].reply->rows;
    }
    client->changed = true;
    return psd_cache_forget(table->cache);
}

int psd_admin_shrink(psd_table *table, const psd_shrink_rule *rule, uint64_t *deleted,
                     uint64_t *kept)
{
    PSD_TABLE_CALL(table, shrink(table, rule, deleted, kept));
}

static int set_constants(psd_table *table, const uint64_t *constants, size_t count)
{
    PSD_TRY(psd_check_writer(table->client));
    if (count > PSD_MAX_SLOTS)
        return psd_fail(PSD_EINVAL, "a table has at most %d slot constants", PSD_MAX_SLOTS);
    table->client->changed = true;
    return psd_table_set_constants(table, constants, count);
}

int psd_admin_set_slot_constants(psd_table *table, const uint64_t *constants, size_t count)
{
    PSD_TABLE_CALL(table, set_constants(table, constants, count));
}

/* ---- Reading ---- */

int psd_admin_slot_constants(psd_table *table, uint64_t *constants, size_t *count)
{
    PSD_TRY(psd_table_check(table));
    pthread_mutex_lock(&table->constants_lock);
    *count = table->constants.size / sizeof *constants;
    if (*count)
        memcpy(constants, table->constants.data, table->constants.size);
    pthread_mutex_unlock(&table->constants_lock);
    return 0;
}

int psd_admin_checkpoint_of(psd_client *client, psd_checkpoint_info *info)
{
    PSD_TRY(psd_client_check(client));
    if (!client->origin->id)
        return psd_fail(PSD_ENOTFOUND, "job \"%s\" has no checkpoint", client->cluster.job);
    PsdCheckpointEntry entry = psd_commit_entry(client->origin);
    *info = psd_checkpoint_info_of(&entry, client->origin_id);
    return 0;
}

static int count_shares(psd_table *table, psd_share *shares)
{
    const psd_cluster *cluster = &table->client->cluster;
    PSD_TRY(psd_table_count(table->client, table->id, &shares->rows, &shares->bytes));
    for (size_t i = 0; i < cluster->count; i++) {
        const psd_channel *c = &cluster->control[i];
        shares[i] = (psd_share){c->peer->address, c->peer->end - c->peer->first, c->reply->rows,
                                c->reply->bytes};
    }
    return 0;
}

static int count_shares_in_turn(psd_table *table, psd_share *shares)
{
    PSD_TABLE_CALL(table, count_shares(table, shares));
}

int psd_admin_shares(psd_table *table, int (*visit)(void *, const psd_share *), void *context)
{
    psd_share shares[PSD_MAX_SERVERS];
    int rc = count_shares_in_turn(table, shares);
    for (size_t i = 0; rc == 0 && i < table->client->cluster.count; i++)
        rc = visit(context, &shares[i]);
    return rc;
}
