/* checkpoint.c: a rank's side of a checkpoint; server/round.c tells the whole story. */
#include <inttypes.h>
#include <poll.h>

#include "client/client.h"

#define TURN_MS 10

/* Until the server knows that this rank gave up, another could cut while this one writes again.
 * So a rank that cannot tell it must stop for good, unless it is the only one. */
static int give_up(psd_client *client, psd_channel *channel, int code)
{
    psd_error error;
    psd_error_save(&error, code);
    PsdLease cause = PSD_LEASE__INIT;
    cause.code = code;
    cause.message = error.message;
    PsdRequest request = PSD_REQUEST__INIT;
    request.phase = PSD_PHASE__FAILED;
    request.sequence = client->arrivals;
    request.lease = &cause;
    channel->hasty = code == PSD_ENETWORK || code == PSD_ETIMEDOUT || code == PSD_EINTERRUPTED;
    bool told = psd_call(channel, PSD_OP__REPORT, &request, NULL) == 0;
    channel->hasty = false;
    psd_error_raise(&error);
    if (!told && client->ranks > 1)
        psd_client_note(client, PSD_ESTALE);
    return code;
}

/* The wait for the disks has no deadline here: the leader has its own, and its lease. */
static int await_phase(psd_channel *channel, PsdPhase phase)
{
    const psd_cluster *cluster = channel->cluster;
    uint64_t deadline = psd_deadline_ns(cluster);
    PsdRequest request = PSD_REQUEST__INIT;
    request.phase = phase;
    for (;;) {
        PSD_TRY(psd_call(channel, PSD_OP__AWAIT, &request, NULL));
        if (channel->reply->phase >= phase)
            return 0;
        if (phase == PSD_PHASE__SAVING && psd_now_ns() > deadline)
            return psd_fail(PSD_ETIMEDOUT, "%s did not come to the checkpoint within %u ms",
                            channel->reply->message, cluster->timeout_ms);
    }
}

static int commit(psd_client *client, psd_channel *channels)
{
    size_t count = client->cluster.count;
    PsdPart *parts[PSD_MAX_SERVERS];
    PsdCommit record = PSD_COMMIT__INIT;
    PsdRequest request = PSD_REQUEST__INIT;
    request.id = client->draft;
    PSD_TRY(psd_call_all(channels, PSD_OP__SAVED, &request));
    PsdReply *first = psd_take_reply(channels);
    int rc = 0;
    for (size_t i = 0; i < count; i++) {
        parts[i] = i ? channels[i].reply->part : first->part;
        rc = parts[i] ? rc : psd_fail(PSD_EPROTOCOL, "a server did not describe its part");
    }
    record.parts = parts;
    record.n_parts = count;
    request.commit = &record;
    if (rc == 0)
        rc = psd_call(channels, PSD_OP__COMMIT, &request, NULL);
    psd_message_free(first);
    PSD_TRY(rc);
    PsdReply *reply = psd_take_reply(channels);
    if (reply->commit)
        client->cluster.durable_step = reply->commit->step;
    (void)psd_settle(channels, reply); /* the checkpoint stands, and the next one prunes */
    psd_message_free(reply);
    return 0;
}

static void *follow(void *context)
{
    psd_client *client = context;
    psd_channel *channels = client->follower.channels;
    int rc = client->draft ? commit(client, channels) : await_phase(channels, PSD_PHASE__DONE);
    if (rc < 0 && client->draft)
        give_up(client, channels, rc);
    pthread_mutex_lock(&client->shared_lock);
    psd_error_save(&client->save_error, rc);
    client->saving = false;
    pthread_cond_broadcast(&client->shared_changed);
    pthread_mutex_unlock(&client->shared_lock);
    return NULL;
}

static int await_follower(psd_client *client)
{
    int rc = 0;
    pthread_mutex_lock(&client->shared_lock);
    while (client->saving && rc == 0) {
        psd_wait_locked(&client->shared_changed, &client->shared_lock, PSD_SLICE_MS);
        rc = client->saving ? psd_check_interrupt(&client->cluster) : 0;
    }
    pthread_mutex_unlock(&client->shared_lock);
    return rc;
}

static int take_outcome(psd_client *client)
{
    psd_helper_stop(client, &client->follower);
    int rc = psd_error_raise(&client->save_error);
    client->save_error.code = 0;
    return rc;
}

int psd_round_wait(psd_client *client)
{
    PSD_TRY(await_follower(client));
    return take_outcome(client);
}

int psd_round_news(psd_client *client)
{
    int rc = client->follower.started && !client->saving ? take_outcome(client) : 0;
    return rc < 0 ? psd_fail(rc, "an earlier checkpoint failed: %s", psd_last_error()) : 0;
}

static int describe_tables(psd_client *client, PsdRequest *request)
{
    int rc = 0;
    for (psd_table *table = client->tables; table && rc == 0; table = table->next) {
        psd_table_message message = {.table = PSD_TABLE__INIT};
        if (!table->cache)
            continue;
        psd_table_put_spec(&message, &table->spec);
        message.table.id = table->id;
        message.table.name = table->name;
        message.table.pushes = table->pushes;
        pthread_mutex_lock(&table->constants_lock);
        message.table.slot_constants = (uint64_t *)table->constants.data;
        message.table.n_slot_constants = table->constants.size / sizeof(uint64_t);
        rc = PSD_APPEND(request, tables, &message.table);
        pthread_mutex_unlock(&table->constants_lock);
    }
    return rc;
}

static int arrive(psd_client *client, PsdLease news, uint64_t plan)
{
    uint64_t state_size = client->state.size;
    news.step = client->step;
    news.stepped = client->stepped;
    news.changed = client->changed;
    news.uneven = client->uneven || (client->pushed && client->step);
    news.state_sizes = client->imported ? client->imported->state_sizes : &state_size;
    news.n_state_sizes = client->imported ? client->imported->n_state_sizes : 1;
    PsdRequest request = PSD_REQUEST__INIT;
    request.lease = &news;
    request.id = plan;
    request.sequence = ++client->arrivals;
    int rc = describe_tables(client, &request);
    while (rc == 0) {
        rc = psd_call(client->cluster.control, PSD_OP__ARRIVE, &request, &client->state);
        if (rc != PSD_EBUSY || !psd_mode_shares(client->sharing.mode))
            break;
        /* Another trainer leads one, within its own deadlines and its lease. */
        poll(NULL, 0, TURN_MS);
        rc = psd_check_interrupt(&client->cluster);
    }
    PSD_CLEAR(&request, tables);
    client->changed &= rc < 0;
    return rc;
}

/* Returns once the servers are cut, or once it is clear that there is nothing to wait for. */
static int meet(psd_client *client, PsdLease news, uint64_t plan)
{
    psd_channel *control = client->cluster.control;
    PSD_TRY(arrive(client, news, plan));
    client->draft = control->reply->id;
    if (client->draft) {
        PsdRequest request = PSD_REQUEST__INIT;
        request.id = client->draft;
        request.phase = PSD_PHASE__SAVING;
        if (psd_mode_shares(client->sharing.mode) && client->cluster.count > 1)
            PSD_TRY(psd_call_all(control, PSD_OP__HOLD, &request));
        PSD_TRY(psd_call_all(control, PSD_OP__CUT, &request));
        PSD_TRY(psd_call(control, PSD_OP__REPORT, &request, NULL));
    } else if (news.closed || control->reply->phase == PSD_PHASE__DONE) {
        return 0;
    } else {
        PSD_TRY(await_phase(control, PSD_PHASE__SAVING));
    }
    client->saving = true;
    client->follower.started =
        psd_thread_start("psd-checkpoint", follow, client, &client->follower.thread) == 0;
    if (!client->follower.started)
        follow(client);
    return client->follower.started ? 0 : take_outcome(client);
}

static int flush_tables(psd_client *client)
{
    for (psd_table *table = client->tables; table; table = table->next) {
        int rc = table->cache ? psd_cache_flush(table->cache) : 0;
        if (rc == PSD_ENOTFOUND) /* another rank has dropped it */
            psd_table_end(table);
        else
            PSD_TRY(rc);
    }
    return 0;
}

int psd_round_begin(psd_client *client, const char *name, uint64_t plan, bool closing)
{
    /* All ranks must come, whatever each has yet to tell its caller. */
    psd_error earlier;
    PSD_TRY(await_follower(client));
    psd_error_save(&earlier, psd_round_news(client));
    PSD_TRY(psd_client_check(client));
    PSD_TRY(flush_tables(client));
    PsdLease news = PSD_LEASE__INIT;
    news.name = (char *)name;
    news.automatic = plan;
    news.closed = closing;
    int rc = meet(client, news, plan);
    if (rc < 0)
        return give_up(client, client->cluster.control, rc);
    return closing ? 0 : psd_error_raise(&earlier);
}

static int begin(psd_client *client, const char *name)
{
    PSD_TRY(psd_check_writer(client));
    if (name)
        PSD_TRY(psd_name_check("checkpoint", name));
    if (client->pushed && client->step)
        return psd_fail(PSD_EINVAL,
                        "there have been pushes since step %" PRIu64 ": call psd_step "
                        "before a checkpoint",
                        client->step);
    return psd_round_begin(client, name, 0, false);
}

int psd_checkpoint_begin(psd_client *client, const char *name)
{
    PSD_CLIENT_CALL(client, begin(client, name));
}

int psd_checkpoint_wait(psd_client *client)
{
    PSD_CLIENT_CALL(client, psd_round_wait(client));
}

static int save(psd_client *client, const char *name)
{
    psd_error error;
    uint64_t arrivals = client->arrivals;
    psd_error_save(&error, begin(client, name));
    if (client->arrivals != arrivals)
        PSD_TRY(psd_round_wait(client));
    return psd_error_raise(&error);
}

int psd_checkpoint(psd_client *client, const char *name)
{
    PSD_CLIENT_CALL(client, save(client, name));
}

static int is_due(psd_client *client, bool *due)
{
    uint64_t plan;
    PSD_TRY(psd_require(due));
    PSD_TRY(psd_plan_at(client, client->step + 1, &plan));
    *due = plan;
    return 0;
}

int psd_checkpoint_due(psd_client *client, bool *due)
{
    PSD_CLIENT_CALL(client, is_due(client, due));
}
