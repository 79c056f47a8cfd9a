/* store.c: the servers, as the store behind a table's caches.
 *
 * A partition always uses the same lane, which is one ordered connection. The lanes run on the
 * pool's threads, and each pipelines frames that carry both writes and fetches. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/client.h"
#include "core/hash.h"
#include "server/order.h"

/* Of records, each way. It stays in a core's cache at both ends. */
#define FRAME_BYTES (128U << 10)
#define AHEAD 8
#define HANDS 8 /* parts of a list that are dealt to the lanes at once */
#define LEAST_HAND 2048

typedef struct share {
    const psd_row_list *list;
    uint32_t *items; /* positions in the list */
    size_t count, per_frame;
} share;

typedef struct lane_job {
    psd_errand errand;
    const psd_table *table;
    const PsdRequest *how;
    psd_channel *channel;
    share writes, fetches;
    bool *found;
    psd_error error;
} lane_job;

/* The items of one frame. */
static share slice(share all, size_t frame)
{
    size_t begin = PSD_MIN(frame * all.per_frame, all.count);
    return (share){all.list, all.items + begin, PSD_MIN(all.per_frame, all.count - begin), 0};
}

static inline uint8_t *record_of(share s, size_t i)
{
    return s.list->rows + s.list->places[s.items[i]] * s.list->stride;
}

static int build_frame(psd_errand *errand, psd_channel *channel, size_t index)
{
    const lane_job *job = (const lane_job *)errand;
    size_t row_bytes = job->table->row_bytes;
    share writes = slice(job->writes, index);
    share fetches = slice(job->fetches, index);
    size_t sent_bytes = psd_written_bytes(job->how->merge, job->table->layout);
    PSD_TRY(psd_buffer_reset(&channel->body, writes.count * (PSD_KEY_BYTES + sent_bytes) +
                                                 fetches.count * PSD_KEY_BYTES));
    uint8_t *out = channel->body.data;
    for (size_t i = 0; i < writes.count; i++, out += PSD_KEY_BYTES + sent_bytes) {
        if (i + AHEAD < writes.count)
            psd_prefetch_bytes(record_of(writes, i + AHEAD), row_bytes);
        const uint8_t *record = record_of(writes, i);
        memcpy(out, &writes.list->keys[writes.items[i]], PSD_KEY_BYTES);
        memcpy(out + PSD_KEY_BYTES, record, sent_bytes - sizeof(psd_row_tail));
        psd_row_tail tail = ((const psd_row_tail *)(record + row_bytes))[-1];
        tail.flags &= ~PSD_ROW_DIRTY;
        memcpy(out + PSD_KEY_BYTES + sent_bytes - sizeof tail, &tail, sizeof tail);
    }
    for (size_t i = 0; i < fetches.count; i++, out += PSD_KEY_BYTES)
        memcpy(out, &fetches.list->keys[fetches.items[i]], PSD_KEY_BYTES);
    PsdRequest request = writes.count ? *job->how : (PsdRequest)PSD_REQUEST__INIT;
    request.weights_only = job->how->weights_only;
    request.table_id = job->table->id;
    request.row_bytes = (uint32_t)row_bytes;
    request.writes = (uint32_t)writes.count;
    request.fetches = (uint32_t)fetches.count;
    /* The frames that have writes come first, so they are numbered without gaps. */
    request.sequence = writes.count ? channel->sequence + 1 + index - errand->done : 0;
    return psd_channel_send(channel, PSD_OP__EXCHANGE, &request, channel->body.data,
                            channel->body.size);
}

static int take_frame(psd_errand *errand, psd_channel *channel)
{
    const lane_job *job = (const lane_job *)errand;
    size_t row_bytes = job->table->row_bytes;
    size_t sent_bytes = psd_fetched_bytes(job->how, job->table->layout);
    share fetches = slice(job->fetches, errand->done);
    const uint8_t *marks = channel->frame.payload;
    size_t at = psd_round_up(fetches.count, 8);
    size_t found = 0;
    for (size_t i = 0; i < fetches.count && at <= channel->frame.payload_bytes; i++)
        found += marks[i] != 0;
    if (at + found * sent_bytes != channel->frame.payload_bytes)
        return psd_fail(PSD_EPROTOCOL, "its rows do not fit their frame");
    channel->sequence += slice(job->writes, errand->done).count > 0;
    for (size_t i = 0; i < fetches.count; i++) {
        if (i + AHEAD < fetches.count && marks[i + AHEAD])
            psd_prefetch_bytes(record_of(fetches, i + AHEAD), row_bytes);
        job->found[fetches.items[i]] = marks[i];
        if (marks[i]) {
            const size_t tail = sizeof(psd_row_tail);
            memcpy(record_of(fetches, i), marks + at, sent_bytes - tail);
            at += sent_bytes;
            memcpy(record_of(fetches, i) + row_bytes - tail, marks + at - tail, tail);
        }
    }
    return 0;
}

static void run_lanes(void *context, size_t begin, size_t end)
{
    for (lane_job *job = (lane_job *)context + begin; job < (lane_job *)context + end; job++) {
        int rc = job->errand.count ? psd_channel_run(job->channel, &job->errand) : 0;
        if (rc < 0)
            psd_error_save(&job->error, rc);
    }
}

int psd_check_slice(const psd_client *client, uint64_t key)
{
    uint32_t owner = psd_key_rank(key, client->ranks);
    return owner == client->rank
               ? 0
               : psd_fail(PSD_EINVAL,
                          "key %" PRIu64 " belongs to rank %u, and this is rank %u of %u: "
                          "route keys with psd_route",
                          key, owner, client->rank, client->ranks);
}

/* A counting sort of a list's positions by lane, and then by partition. So a frame's keys share
 * few of the server's locks, and lie close together in its index. */
typedef struct dealer {
    const psd_row_list *list;
    size_t hand;
    uint32_t *items;
    uint16_t *partitions;
    uint32_t next[HANDS][PSD_PARTITIONS];
} dealer;

static void count_hand(void *context, size_t begin, size_t end)
{
    dealer *d = context;
    const uint64_t *keys = d->list->keys;
    uint32_t *counts = memset(d->next[begin / d->hand], 0, sizeof *d->next);
    for (size_t i = begin; i < end; i++)
        counts[d->partitions[i] = (uint16_t)psd_hash_partition(psd_key_hash(keys[i]))]++;
}

static void deal_hand(void *context, size_t begin, size_t end)
{
    dealer *d = context;
    uint32_t *next = d->next[begin / d->hand];
    for (size_t i = begin; i < end; i++)
        d->items[next[d->partitions[i]]++] = (uint32_t)i;
}

static share *share_in(const psd_client *client, size_t lane, bool writes)
{
    lane_job *job = (lane_job *)client->jobs.data + lane;
    return writes ? &job->writes : &job->fetches;
}

/* `items` has room for two numbers a key. */
static int deal(const psd_client *client, const psd_row_list *list, bool writes, uint32_t *items)
{
    dealer d;
    d.list = list;
    d.hand = PSD_MAX(psd_div_up(list->count, HANDS), LEAST_HAND);
    d.items = items;
    d.partitions = (uint16_t *)(items + list->count);
    psd_pool_run(client->pool, list->count, d.hand, count_hand, &d);
    const size_t hands = psd_div_up(list->count, d.hand);
    uint32_t total = 0;
    for (size_t lane = 0, nth = 0; lane < client->jobs.size / sizeof(lane_job); lane++) {
        const uint32_t first = total;
        for (; hands && nth < PSD_PARTITIONS && client->lane_of[client->by_lane[nth]] == lane;
             nth++)
            for (size_t hand = 0; hand < hands; hand++) {
                uint32_t *next = &d.next[hand][client->by_lane[nth]];
                total += *next;
                *next = total - *next;
            }
        *share_in(client, lane, writes) = (share){list, items + first, total - first, 0};
    }
    for (size_t i = 0; total < list->count && i < list->count; i++)
        PSD_TRY(psd_check_slice(client, list->keys[i]));
    psd_pool_run(client->pool, list->count, d.hand, deal_hand, &d);
    return 0;
}

static int compare_lanes(const void *left, const void *right, void *lane_of)
{
    const uint16_t a = *(const uint16_t *)left;
    const uint16_t b = *(const uint16_t *)right;
    const uint32_t *lanes = lane_of;
    return lanes[a] == lanes[b] ? a - b : lanes[a] < lanes[b] ? -1 : 1;
}

int psd_store_open(psd_client *client, uint32_t threads)
{
    psd_cluster *cluster = &client->cluster;
    client->lanes_each = psd_div_up(threads, cluster->count);
    for (uint32_t partition = 0; partition < PSD_PARTITIONS; partition++) {
        size_t server = psd_partition_server(partition, (uint32_t)cluster->count);
        size_t turn = partition / PSD_MAX(PSD_STRIPE_RUN, client->ranks) % client->lanes_each;
        bool own = psd_partition_rank(partition, client->ranks) == client->rank;
        client->lane_of[partition] =
            own ? (uint32_t)(server * client->lanes_each + turn) : UINT32_MAX;
        client->by_lane[partition] = (uint16_t)partition;
    }
    qsort_r(client->by_lane, PSD_PARTITIONS, sizeof *client->by_lane, compare_lanes,
            client->lane_of);
    PSD_TRY(
        psd_buffer_reset(&client->jobs, client->lanes_each * cluster->count * sizeof(lane_job)));
    return psd_channels_open(cluster, client->lanes_each, cluster->writer, NULL, &client->lanes);
}

static int transfer_locked(const psd_table *table, const PsdRequest *how,
                           const psd_row_list *writes, const psd_row_list *fetches, bool *found)
{
    psd_client *client = table->client;
    lane_job *jobs = (lane_job *)client->jobs.data;
    size_t lanes = client->jobs.size / sizeof *jobs;
    PSD_TRY(psd_client_check(client));
    PSD_TRY(
        psd_buffer_reset(&client->routes, 2 * (writes->count + fetches->count) * sizeof(uint32_t)));
    for (size_t lane = 0; lane < lanes; lane++)
        jobs[lane] = (lane_job){{PSD_OP__EXCHANGE, 0, 0, build_frame, take_frame},
                                table,
                                how,
                                &client->lanes[lane],
                                .found = found};
    PSD_TRY(deal(client, writes, true, (uint32_t *)client->routes.data));
    PSD_TRY(deal(client, fetches, false, (uint32_t *)client->routes.data + 2 * writes->count));
    for (lane_job *job = jobs; job < jobs + lanes; job++) {
        size_t most = PSD_MAX(job->writes.count, job->fetches.count);
        size_t frames = job->errand.count = psd_div_up(most, FRAME_BYTES / table->row_bytes);
        job->writes.per_frame = psd_div_up(job->writes.count, PSD_MAX(frames, 1));
        job->fetches.per_frame = psd_div_up(job->fetches.count, PSD_MAX(frames, 1));
    }
    psd_pool_run(client->pool, lanes, 1, run_lanes, jobs);
    const psd_error *worst = &jobs->error;
    for (const lane_job *job = jobs; job < jobs + lanes; job++)
        worst = !worst->code || job->error.code == PSD_ESTALE ? &job->error : worst;
    return psd_error_raise(worst);
}

int psd_store_merge(const psd_table *table, const PsdRequest *how, const psd_row_list *writes,
                    const psd_row_list *fetches, bool *found)
{
    psd_client *client = table->client;
    const psd_row_list none = {0};
    pthread_mutex_lock(&client->transfer_lock);
    int rc = transfer_locked(table, how, writes && !client->discarding ? writes : &none,
                             fetches ? fetches : &none, found);
    psd_client_note(client, rc);
    pthread_mutex_unlock(&client->transfer_lock);
    return rc;
}

int psd_store_exchange(void *table, const psd_row_list *writes, const psd_row_list *fetches,
                       bool *found)
{
    return psd_store_merge(table, &(PsdRequest)PSD_REQUEST__INIT, writes, fetches, found);
}
