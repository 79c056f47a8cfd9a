#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>

#include "client/cluster.h"

#define HASTY_MS 1000
#define RETRY_MS 10

/* Requests under way. More would only wait in buffers, and leave the CPU's cache. */
#define WINDOW 4

typedef struct single {
    psd_errand errand;
    const PsdRequest *request;
    const psd_buffer *payload;
} single;

int psd_check_interrupt(const psd_cluster *cluster)
{
    return cluster->interrupted && cluster->interrupted(cluster->interrupted_context)
               ? psd_fail(PSD_EINTERRUPTED, "the wait was interrupted")
               : 0;
}

uint64_t psd_deadline_ns(const psd_cluster *cluster)
{
    return psd_now_ns() + cluster->timeout_ms * PSD_NS_PER_MS;
}

static uint32_t patience_ms(const psd_channel *channel)
{
    uint32_t timeout_ms = channel->cluster->timeout_ms;
    return channel->hasty ? PSD_MIN(timeout_ms, HASTY_MS) : timeout_ms;
}

static int check_cancelled(const psd_channel *channel)
{
    if (channel->cancel)
        return *channel->cancel ? psd_fail(PSD_EINTERRUPTED, "the client is closing") : 0;
    return channel->hasty ? 0 : psd_check_interrupt(channel->cluster);
}

static int wait_for(const psd_channel *channel, int fd, short events)
{
    uint64_t start = psd_now_ns();
    for (;;) {
        if (poll(&(struct pollfd){fd, events, 0}, 1, PSD_SLICE_MS) > 0)
            return 0;
        PSD_TRY(check_cancelled(channel));
        if ((psd_now_ns() - start) / PSD_NS_PER_MS >= patience_ms(channel))
            return psd_fail(PSD_ETIMEDOUT, "no answer within %u ms", patience_ms(channel));
    }
}

static int wait_to_connect(void *channel, int fd)
{
    return wait_for(channel, fd, POLLOUT);
}

static void disconnect(psd_channel *channel)
{
    psd_link_close(&channel->link);
    channel->bound = false;
    channel->sent = 0;
}

int psd_channel_send(psd_channel *channel, PsdOp op, const PsdRequest *request, const void *payload,
                     size_t bytes)
{
    PSD_TRY(psd_frame_begin(&channel->head, op, request, bytes));
    psd_link_send(&channel->link, &channel->head, payload, bytes);
    return 0;
}

static int build_single(psd_errand *errand, psd_channel *channel, size_t index)
{
    (void)index;
    const single *s = (const single *)errand;
    psd_cluster *cluster = channel->cluster;
    PsdRequest request = *s->request;
    request.job = cluster->job;
    request.client = cluster->client;
    request.epoch = request.epoch ? request.epoch : cluster->epoch;
    request.clock = cluster->clock;
    request.first = channel->peer->first;
    request.end = channel->peer->end;
    if (errand->op == PSD_OP__SHRINK)
        request.sequence = channel->sequence + 1;
    return psd_channel_send(channel, errand->op, &request, s->payload ? s->payload->data : NULL,
                            s->payload ? s->payload->size : 0);
}

static int take_single(psd_errand *errand, psd_channel *channel)
{
    channel->sequence += errand->op == PSD_OP__SHRINK;
    return 0;
}

static single single_of(PsdOp op, const PsdRequest *request, const psd_buffer *payload)
{
    return (single){{op, 1, 0, build_single, take_single}, request, payload};
}

PsdReply *psd_take_reply(psd_channel *channel)
{
    PsdReply *reply = channel->reply;
    channel->reply = NULL;
    return reply;
}

static int take_frame(psd_channel *channel, psd_errand *errand)
{
    const psd_frame *frame = &channel->frame;
    if (frame->op == PSD_OP__WORKING)
        return check_cancelled(channel);
    psd_message_free(psd_take_reply(channel));
    PSD_TRY(psd_message_unpack(&psd_reply__descriptor, frame->header, frame->header_bytes,
                               &channel->reply));
    if (channel->reply->code < 0)
        return psd_fail(channel->reply->code, "%s", channel->reply->message);
    if (frame->op != errand->op || errand->done == channel->sent)
        return psd_fail(PSD_EPROTOCOL, "it answered what was not asked");
    if (errand->take)
        PSD_TRY(errand->take(errand, channel));
    errand->done++;
    return 0;
}

/* Sends and receives at once, since a server reads no request until its last reply has gone. */
static int pump(psd_channel *channel, psd_errand *errand)
{
    psd_link *link = &channel->link;
    channel->sent = PSD_MAX(channel->sent, errand->done);
    while (errand->done < errand->count) {
        int flushed = psd_link_flush(link);
        const size_t limit = PSD_MIN(errand->count, errand->done + WINDOW);
        if (flushed > 0 && channel->sent < limit) {
            PSD_TRY(errand->build(errand, channel, channel->sent++));
            flushed = psd_link_flush(link);
        }
        /* A server that hangs up may have said why. */
        int received = psd_link_receive(link, NULL, NULL, &channel->frame);
        if (received > 0)
            PSD_TRY(take_frame(channel, errand));
        else if (flushed < 0 || received < 0)
            return flushed < 0 && received != PSD_EDENIED ? flushed : received;
        else if (!flushed || channel->sent >= limit)
            PSD_TRY(wait_for(channel, link->fd,
                             POLLIN | (psd_link_wants_to_write(link) ? POLLOUT : 0)));
    }
    channel->sent = 0;
    return 0;
}

static int recognize(psd_channel *channel)
{
    const psd_cluster *cluster = channel->cluster;
    const PsdReply *reply = channel->reply;
    psd_peer *peer = channel->peer;
    if (!reply->identity || !reply->identity->server || !reply->n_boots)
        return psd_fail(PSD_EPROTOCOL, "its greeting is incomplete");
    if (!peer->id) {
        peer->id = reply->identity->server;
        peer->first_boot = reply->boots[0];
    } else if (peer->id != reply->identity->server) {
        return psd_fail(PSD_ESTALE, "its data folder is empty, or another server's");
    }
    bool continuous = !peer->boot || !(cluster->writer || cluster->live);
    for (size_t i = 0; i < reply->n_boots; i++)
        continuous |= reply->boots[i] == peer->boot;
    if (!continuous)
        return psd_fail(PSD_ESTALE, "it crashed, or its data folder is stale, and rows were lost");
    peer->boot = reply->boots[reply->n_boots - 1];
    return 0;
}

static int greet(psd_channel *channel)
{
    psd_cluster *cluster = channel->cluster;
    const char *address = channel->peer->address;
    int rc = psd_address_connect(address, wait_to_connect, channel, &channel->link.fd);
    if (rc == PSD_ENETWORK && cluster->local_dir && !channel->hasty) {
        PSD_TRY(psd_cluster_start_local(cluster));
        rc = psd_address_connect(address, wait_to_connect, channel, &channel->link.fd);
    }
    PSD_TRY(rc);
    if (cluster->keys && !psd_address_path(address))
        PSD_TRY(psd_link_secure(&channel->link, cluster->keys, NULL));
    single hello = single_of(PSD_OP__HELLO, &(PsdRequest)PSD_REQUEST__INIT, NULL);
    PSD_TRY(pump(channel, &hello.errand));
    return recognize(channel);
}

static int bind_to_job(psd_channel *channel)
{
    PsdRequest request = PSD_REQUEST__INIT;
    request.id = channel->stream;
    request.commit = channel->cluster->view;
    request.live = channel->cluster->live;
    single binding = single_of(PSD_OP__BIND, &request, NULL);
    PSD_TRY(pump(channel, &binding.errand));
    if (channel->reply->sequence < channel->sequence)
        return psd_fail(PSD_ESTALE, "it has lost writes that it had acknowledged");
    if (channel->unsure)
        channel->sequence = channel->reply->sequence;
    channel->unsure = false;
    channel->bound = true;
    return 0;
}

static int prepare(psd_channel *channel, PsdOp op)
{
    if (channel->link.fd < 0)
        PSD_TRY(greet(channel));
    bool needs_binding = op >= PSD_OP__EXCHANGE && op < PSD_OP__JOIN;
    return needs_binding && !channel->bound ? bind_to_job(channel) : 0;
}

static int explain(const psd_channel *channel, int code)
{
    const psd_cluster *cluster = channel->cluster;
    if (code == PSD_ENOTFOUND || code == PSD_EEXIST || code == PSD_EBUSY || code == PSD_EINVAL ||
        code == PSD_EINTERRUPTED)
        return code;
    if (cluster->writer && cluster->epoch &&
        (code == PSD_ESTALE || code == PSD_ENETWORK || code == PSD_ETIMEDOUT))
        return psd_fail(code, "server %s: %s; open the job again to resume from step %" PRIu64,
                        channel->peer->address, psd_last_error(), (uint64_t)cluster->durable_step);
    return psd_fail(code, "server %s: %s", channel->peer->address, psd_last_error());
}

int psd_channel_run(psd_channel *channel, psd_errand *errand)
{
    uint64_t failed_ns = 0;
    size_t done_at_failure = 0;
    for (;;) {
        int rc = prepare(channel, errand->op);
        if (rc == 0 && (rc = pump(channel, errand)) == 0)
            return 0;
        /* A refused request leaves the connection in order, unless others were behind it. */
        bool answered =
            channel->reply && channel->reply->code == rc && channel->frame.op >= PSD_OP__JOIN;
        if (!answered)
            disconnect(channel);
        channel->sent = 0;
        if (!failed_ns || errand->done > done_at_failure)
            failed_ns = psd_now_ns();
        done_at_failure = errand->done;
        uint64_t waited_ms = (psd_now_ns() - failed_ns) / PSD_NS_PER_MS;
        bool known = channel->peer->id || channel->cluster->local_dir;
        if (rc == PSD_ENETWORK && known &&
            waited_ms < (channel->parting ? RETRY_MS : patience_ms(channel))) {
            poll(NULL, 0, (int)PSD_MIN(waited_ms / 4 + 1, PSD_SLICE_MS));
            if (waited_ms < RETRY_MS || (rc = check_cancelled(channel)) == 0)
                continue;
        }
        channel->unsure |= !answered;
        return explain(channel, rc);
    }
}

int psd_call(psd_channel *channel, PsdOp op, const PsdRequest *request, const psd_buffer *payload)
{
    single s = single_of(op, request, payload);
    psd_message_free(psd_take_reply(channel));
    return psd_channel_run(channel, &s.errand);
}

void psd_call_ahead(psd_channel *channel, PsdOp op, const PsdRequest *request)
{
    single s = single_of(op, request, NULL);
    bool ready = channel->link.fd >= 0 && (channel->bound || op < PSD_OP__EXCHANGE);
    if (ready && build_single(&s.errand, channel, 0) == 0) {
        channel->sent = 1;
        (void)psd_link_flush(&channel->link); /* psd_call meets the same failure */
    }
}

int psd_call_all(psd_channel *channels, PsdOp op, const PsdRequest *request)
{
    size_t count = channels->cluster->count;
    int rc = 0;
    for (size_t i = 0; i < count; i++)
        psd_call_ahead(&channels[i], op, request);
    for (size_t i = 0; i < count; i++) {
        if (rc == 0) {
            rc = psd_call(&channels[i], op, request, NULL);
        } else if (channels[i].sent) {
            disconnect(&channels[i]);
            channels[i].unsure = true;
        }
    }
    return rc;
}

int psd_call_when_free(psd_cluster *cluster, PsdOp op, const PsdRequest *request)
{
    psd_channel *channel = cluster->control;
    uint64_t deadline = psd_deadline_ns(cluster);
    uint64_t heard = 0;
    for (;;) {
        int rc = psd_call(channel, op, request, NULL);
        if (rc != PSD_EBUSY || !channel->reply || psd_now_ns() > deadline)
            return rc;
        uint64_t now_heard = channel->reply->holder_heard_ns;
        if (heard && now_heard && now_heard != heard)
            return rc;
        heard = now_heard;
        poll(NULL, 0, PSD_SLICE_MS);
        PSD_TRY(psd_check_interrupt(cluster));
    }
}

int psd_channels_open(psd_cluster *cluster, size_t each, bool writing, const atomic_bool *cancel,
                      psd_channel **out)
{
    uint64_t stream = 0;
    if (writing)
        PSD_TRY(psd_random_id(&stream));
    psd_channel *channels = malloc(each * cluster->count * sizeof *channels);
    if (!channels)
        return psd_no_memory();
    for (size_t i = 0; i < each * cluster->count; i++)
        channels[i] = (psd_channel){
            .cluster = cluster,
            .peer = cluster->control ? cluster->control[i / each].peer : &cluster->peers[i],
            .link.fd = -1,
            .stream = writing ? stream + i : 0,
            .cancel = cancel,
        };
    *out = channels;
    return 0;
}

void psd_channels_reset(psd_channel *channels, size_t count)
{
    for (size_t i = 0; channels && i < count; i++) {
        disconnect(&channels[i]);
        channels[i].sequence = 0;
    }
}

void psd_channels_close(psd_channel *channels, size_t count)
{
    psd_channels_reset(channels, count);
    for (size_t i = 0; channels && i < count; i++) {
        psd_buffer_free(&channels[i].head);
        psd_buffer_free(&channels[i].body);
        psd_message_free(channels[i].reply);
    }
    free(channels);
}
