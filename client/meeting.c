/* meeting.c: a synchronous rank's side of server/meeting.c. A meeting that fails may yet take
 * place without the rank's knowing, so any failure here is for good. */
#include "client/client.h"

/* The reply stays in the first control channel. */
static int wait_for_all(psd_client *client, PsdLease *news)
{
    psd_cluster *cluster = &client->cluster;
    psd_channel *channel = cluster->control;
    PsdRequest request = PSD_REQUEST__INIT;
    request.lease = news;
    for (uint64_t deadline = psd_deadline_ns(cluster);;) {
        PSD_TRY(psd_call(channel, PSD_OP__MEET, &request, NULL));
        const PsdReply *reply = channel->reply;
        if (reply->sequence != client->meetings)
            deadline = psd_deadline_ns(cluster);
        client->meetings = reply->sequence;
        if (reply->phase == PSD_PHASE__DONE)
            break;
        PSD_TRY(psd_check_interrupt(cluster));
        if (psd_now_ns() > deadline)
            return psd_fail(PSD_ETIMEDOUT, "%s did not finish its step within %u ms",
                            reply->message, cluster->timeout_ms);
    }
    const PsdReply *reply = channel->reply;
    for (psd_table *table = client->tables; table; table = table->next) {
        table->staged = false;
        for (size_t i = 0; i + 1 < reply->n_ids; i += 2)
            if (reply->ids[i] == table->id)
                table->pushes = reply->ids[i + 1];
    }
    return 0;
}

static int meet(psd_client *client, uint64_t step)
{
    uint64_t pushes[2 * PSD_MAX_TABLES];
    PsdLease news = PSD_LEASE__INIT;
    news.meetings = client->meetings + 1;
    news.step = step;
    news.pushes = pushes;
    for (const psd_table *table = client->tables; table; table = table->next)
        if (table->cache && news.n_pushes < PSD_COUNT_OF(pushes)) {
            pushes[news.n_pushes++] = table->id;
            pushes[news.n_pushes++] = table->pushes + table->staged;
        }
    PSD_TRY(wait_for_all(client, &news));
    PsdRequest request = PSD_REQUEST__INIT;
    request.id = client->meetings;
    request.step = step;
    return psd_call_all(client->cluster.control, PSD_OP__APPLY, &request);
}

int psd_meet(psd_client *client, uint64_t step)
{
    return psd_client_lose(client, meet(client, step));
}

int psd_meet_after_pass(psd_client *client)
{
    if (client->pushed)
        return psd_fail(PSD_EINVAL, "there have been pushes since the last step: call psd_step "
                                    "before the pass ends");
    uint64_t meetings = client->meetings;
    PsdLease news = PSD_LEASE__INIT;
    news.passes = ++client->passes;
    PSD_TRY(psd_client_lose(client, wait_for_all(client, &news)));
    if (client->meetings == meetings)
        return 0;
    pthread_mutex_lock(&client->shared_lock);
    client->step = client->cluster.control->reply->step;
    client->advanced = true;
    pthread_mutex_unlock(&client->shared_lock);
    client->uneven = false;
    return 0;
}
