/* lease.c: joining a job, and the heartbeat that keeps the lease and plans automatic checkpoints.
 */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "client/client.h"
#include "server/archive.h"

#define BEAT_MS 250
#define EAGER_BEAT_MS 5 /* while the ranks are bidding */

/* A bid leaves room for one step that psd_checkpoint_due has already said no to. */
#define BID_AHEAD 2

static void hear_locked(psd_client *client, const PsdReply *reply)
{
    client->lease_ms = reply->lease_ms;
    if (!client->cluster.writer)
        return;
    client->cluster.durable_step = reply->step;
    uint64_t plan = reply->id == client->last_plan || !client->advanced ? 0 : reply->id;
    if (plan != client->plan)
        client->bid = client->step + BID_AHEAD;
    client->plan = plan;
    client->target = psd_mode_shares(client->sharing.mode) ? client->bid : reply->target;
    pthread_cond_broadcast(&client->shared_changed);
}

static void *beat(void *context)
{
    psd_client *client = context;
    psd_channel *channel = client->heart.channels;
    PsdLease news = PSD_LEASE__INIT;
    PsdRequest request = PSD_REQUEST__INIT;
    request.lease = &news;
    pthread_mutex_lock(&client->shared_lock);
    for (int rc = 0; rc != PSD_ESTALE;) {
        uint32_t pause_ms = PSD_MIN(BEAT_MS, PSD_MIN(client->lease_ms, client->interval_ms) / 4);
        if (client->plan && !client->target)
            pause_ms = 0;
        uint64_t until = psd_now_ns() + PSD_MAX(pause_ms, EAGER_BEAT_MS) * PSD_NS_PER_MS;
        for (uint64_t now; !client->heart.cancel && (now = psd_now_ns()) < until;)
            psd_wait_locked(&client->shared_changed, &client->shared_lock,
                            (uint32_t)psd_div_up(until - now, PSD_NS_PER_MS));
        if (client->heart.cancel)
            break;
        news.step = client->step;
        news.stepped = client->advanced;
        news.bid = client->bid;
        request.id = client->plan;
        pthread_mutex_unlock(&client->shared_lock);
        rc = psd_call(channel, PSD_OP__BEAT, &request, NULL);
        if (client->cluster.writer) /* a reader loses nothing with its lease */
            psd_client_note(client, rc);
        pthread_mutex_lock(&client->shared_lock);
        if (rc == 0)
            hear_locked(client, channel->reply);
    }
    pthread_mutex_unlock(&client->shared_lock);
    return NULL;
}

void psd_helper_stop(psd_client *client, psd_helper *helper)
{
    if (!helper->started)
        return;
    pthread_mutex_lock(&client->shared_lock);
    helper->cancel = true;
    pthread_cond_broadcast(&client->shared_changed);
    pthread_mutex_unlock(&client->shared_lock);
    pthread_join(helper->thread, NULL);
    helper->started = false;
    helper->cancel = false;
}

int psd_plan_at(psd_client *client, uint64_t step, uint64_t *plan)
{
    int rc = 0;
    pthread_mutex_lock(&client->shared_lock);
    for (uint64_t deadline = 0; client->plan && step >= client->bid && !client->target && !rc;) {
        deadline = deadline ? deadline : psd_deadline_ns(&client->cluster);
        psd_wait_locked(&client->shared_changed, &client->shared_lock, PSD_SLICE_MS);
        rc = client->lost ? psd_error_raise(&client->loss) : psd_check_interrupt(&client->cluster);
        if (rc == 0 && psd_now_ns() > deadline)
            rc = psd_fail(PSD_ETIMEDOUT, "server %s: the ranks did not agree on a step to save",
                          client->cluster.control->peer->address);
    }
    *plan = client->target && step >= client->target ? client->plan : 0;
    pthread_mutex_unlock(&client->shared_lock);
    return rc;
}

static void describe_process(char who[PSD_MAX_NAME + 1])
{
    char host[256] = "";
    (void)gethostname(host, sizeof host - 1);
    (void)snprintf(who, PSD_MAX_NAME + 1, "%.32s (pid %d on %.64s)", program_invocation_short_name,
                   (int)getpid(), host);
    for (char *c = who; *c; c++)
        if (*c < ' ' || *c > '~')
            *c = '?';
}

static int join(psd_client *client, const char *checkpoint)
{
    psd_cluster *cluster = &client->cluster;
    char who[PSD_MAX_NAME + 1];
    uint64_t boots[PSD_MAX_SERVERS];
    describe_process(who);
    for (size_t i = 0; i < cluster->count; i++)
        boots[i] = cluster->control[i].peer->first_boot;
    PsdLease lease = PSD_LEASE__INIT;
    lease.who = who;
    lease.writer = cluster->writer;
    lease.mode = cluster->writer ? client->sharing.mode : 0;
    lease.rank = client->turn;
    lease.ranks = client->turns;
    lease.interval_ms = client->interval_ms;
    PsdRequest request = PSD_REQUEST__INIT;
    request.lease = &lease;
    request.ids = boots;
    request.n_ids = cluster->count;
    request.id = cluster->head;
    request.step = cluster->head_step;
    request.name = (char *)checkpoint;
    request.live = cluster->live;
    return psd_call_when_free(cluster, PSD_OP__JOIN, &request);
}

int psd_lease_take(psd_client *client, const char *checkpoint)
{
    psd_cluster *cluster = &client->cluster;
    PSD_TRY(join(client, checkpoint));
    PsdReply *reply = cluster->control->reply;
    const psd_frame *frame = &cluster->control->frame;
    cluster->epoch = reply->epoch;
    PSD_TRY(psd_commit_check(reply->commit));
    psd_message_free(client->origin);
    client->origin = reply->commit;
    reply->commit = NULL;
    psd_id_format(client->origin->id, client->origin_id);
    cluster->durable_step = client->origin->step;
    client->step = reply->step;
    client->uneven = reply->uneven;
    client->lease_ms = reply->lease_ms;
    client->plan = 0;
    client->changed = client->stepped = client->advanced = client->pushed = client->refused = false;
    client->arrivals = 1;
    client->state.size = 0;
    PSD_TRY(psd_buffer_append(&client->state, frame->payload, frame->payload_bytes));
    if (!cluster->writer)
        PSD_TRY(psd_message_copy(client->origin, &cluster->view));

    /* The heart beats during the load, which may outlast a lease. */
    PSD_TRY(psd_thread_start("psd-heart", beat, client, &client->heart.thread));
    client->heart.started = true;
    PsdRequest request = PSD_REQUEST__INIT;
    request.commit = client->origin;
    return cluster->writer ? psd_call_all(cluster->control, PSD_OP__LOAD, &request) : 0;
}

void psd_lease_drop(psd_client *client)
{
    psd_cluster *cluster = &client->cluster;
    const PsdRequest request = PSD_REQUEST__INIT;
    if (!cluster->epoch)
        return;
    for (size_t i = 0; i < cluster->count; i++)
        cluster->control[i].hasty = cluster->control[i].parting = true;
    /* What does not get through is left to the lease's expiry. */
    if (psd_call(cluster->control, PSD_OP__LEAVE, &request, NULL) == 0 && cluster->writer &&
        !cluster->control->reply->running)
        (void)psd_call_all(cluster->control, PSD_OP__DISCARD, &request);
}
