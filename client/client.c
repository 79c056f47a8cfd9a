#include "client/client.h"

#include <stdlib.h>
#include <strings.h>

#include "core/hash.h"
#include "cuda/backend.h"

#define DEFAULT_THREADS 8
#define MAX_THREADS 256
#define DEFAULT_INTERVAL_MS (10 * 60 * 1000)
#define DEFAULT_STALENESS 2
#define DEFAULT_MAX_AGE_MS 1000
#define GRACE_MS 200 /* for the other clients of a local server to close */

static atomic_uint forks, open_clients;

static void count_fork(void)
{
    forks++;
    open_clients = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

unsigned psd_forks(void)
{
    return forks;
}

int psd_client_check_handle(psd_client *client)
{
    PSD_TRY(psd_require(client));
    if (client->forks != forks)
        return psd_fail(PSD_EFORKED, "this client belongs to the parent process; open another");
    return 0;
}

int psd_client_check(psd_client *client)
{
    PSD_TRY(psd_client_check_handle(client));
    return client->lost ? psd_error_raise(&client->loss) : 0;
}

int psd_check_writer(const psd_client *client)
{
    return client->cluster.writer ? 0 : psd_fail(PSD_EREADONLY, "the client is read-only");
}

int psd_client_note(psd_client *client, int code)
{
    if (code == PSD_ESTALE) {
        pthread_mutex_lock(&client->shared_lock);
        if (!client->lost)
            psd_error_save(&client->loss, code);
        client->lost = true;
        pthread_mutex_unlock(&client->shared_lock);
    }
    return code;
}

int psd_client_lose(psd_client *client, int code)
{
    if (code < 0)
        psd_client_note(client, PSD_ESTALE);
    return code;
}

static int check_options(const psd_options *options)
{
    bool reader = options->mode == PSD_MODE_READ_ONLY;
    if ((unsigned)options->mode > PSD_MODE_SYNCHRONOUS)
        return psd_fail(PSD_EINVAL, "%d is not a mode", (int)options->mode);
    if (options->ranks > PSD_PARTITIONS || options->rank >= PSD_MAX(options->ranks, 1))
        return psd_fail(PSD_EINVAL,
                        "there is no rank %u of %u: ranks count from 0, and are at most %u",
                        options->rank, options->ranks, PSD_PARTITIONS);
    if (options->ranks > 1 &&
        (options->mode == PSD_MODE_SHARED || options->mode == PSD_MODE_DIRECT))
        return psd_fail(PSD_EINVAL,
                        "shared and direct trainers have no ranks: any number may join");
    if (options->staleness && options->mode != PSD_MODE_SHARED)
        return psd_fail(PSD_EINVAL, "`staleness` is for shared mode");
    if (options->max_age_ms && !options->live)
        return psd_fail(PSD_EINVAL, "`max_age_ms` is for clients that read live rows");
    if (options->threads > MAX_THREADS)
        return psd_fail(PSD_EINVAL, "threads must be at most %d", MAX_THREADS);
    if (!reader && (options->checkpoint || options->live))
        return psd_fail(PSD_EINVAL, "`checkpoint` and `live` are for read-only clients; a writer "
                                    "restores or forks a checkpoint instead");
    if (reader && (options->warm_start || options->checkpoint_interval_ms))
        return psd_fail(PSD_EINVAL, "`warm_start` and `checkpoint_interval_ms` are for writers");
    if (options->checkpoint && options->live)
        return psd_fail(PSD_EINVAL, "a client reads either a checkpoint or the live rows");
    return options->checkpoint ? psd_name_check("checkpoint", options->checkpoint) : 0;
}

static int open_backend(psd_client *client, const char *device, psd_backend **backend)
{
    uint32_t timeout_ms = client->cluster.timeout_ms;
    bool any = !device || strcasecmp(device, "auto") == 0;
    if (any || strcasecmp(device, "cuda") == 0) {
        int rc = psd_cuda_backend_open(PSD_CUDA_CURRENT_DEVICE, timeout_ms, backend);
        if (rc != PSD_EDEVICE || !any)
            return rc;
    }
    if (any || strcasecmp(device, "cpu") == 0)
        return psd_cpu_backend_open(client->pool, backend);
    size_t digits = strncasecmp(device, "cuda:", 5) ? 0 : strspn(device + 5, "0123456789");
    if (!digits || digits > 4 || device[5 + digits])
        return psd_fail(PSD_EINVAL, "\"%.64s\" is not a device: write cpu, cuda:N or auto", device);
    return psd_cuda_backend_open((int)strtol(device + 5, NULL, 10), timeout_ms, backend);
}

static int start(psd_client *client, const psd_options *options)
{
    psd_cluster *cluster = &client->cluster;
    PSD_TRY(psd_cluster_init(cluster, options));
    PSD_TRY(check_options(options));
    cluster->writer = options->mode != PSD_MODE_READ_ONLY;
    cluster->live = options->live;
    bool shares = psd_mode_shares(options->mode);
    client->sharing = (psd_sharing){options->mode, options->staleness};
    if (options->mode == PSD_MODE_SHARED && !options->staleness)
        client->sharing.staleness = DEFAULT_STALENESS;
    if (options->live && options->max_age_ms != PSD_NEVER)
        client->max_age_ms = options->max_age_ms ? options->max_age_ms : DEFAULT_MAX_AGE_MS;
    client->turn = options->rank;
    client->turns = PSD_MAX(options->ranks, 1);
    client->rank = shares ? 0 : client->turn;
    client->ranks = shares ? 1 : client->turns;
    /* Independent trainers each count their own steps. */
    client->warm_start = options->warm_start || (shares && options->mode != PSD_MODE_SYNCHRONOUS);
    client->interval_ms =
        options->checkpoint_interval_ms ? options->checkpoint_interval_ms : DEFAULT_INTERVAL_MS;

    uint32_t threads =
        options->threads ? options->threads : PSD_MIN(psd_core_count(), DEFAULT_THREADS);
    PSD_TRY(psd_pool_open(threads, &client->pool));
    psd_cache_options cache = {.pool = client->pool,
                               .device_bytes = options->device_cache_bytes,
                               .host_bytes = options->host_cache_bytes,
                               .local_ranks = options->local_ranks,
                               .store_bytes =
                                   options->mode == PSD_MODE_SHARED ? &client->base_budget : NULL};
    PSD_TRY(open_backend(client, options->device, &cache.backend));
    PSD_TRY(psd_cache_open(&cache, &client->cache));

    PSD_TRY(psd_cluster_assemble(cluster));
    if (cluster->writer)
        PSD_TRY(psd_cluster_form(cluster));
    PSD_TRY(psd_store_open(client, threads));
    PSD_TRY(psd_channels_open(cluster, 1, false, &client->heart.cancel, &client->heart.channels));
    PSD_TRY(
        psd_channels_open(cluster, 1, false, &client->follower.cancel, &client->follower.channels));
    return psd_lease_take(client, options->checkpoint);
}

/* Returns `code`, with its message, or else a failure to stop the local server. */
static int destroy(psd_client *client, int code, bool still_leased)
{
    psd_cluster *cluster = &client->cluster;
    psd_error error;
    psd_error_save(&error, code);
    psd_helper_stop(client, &client->follower);
    psd_helper_stop(client, &client->heart);
    for (psd_table *table = client->tables; table; table = table->next)
        psd_cache_device_free(client->cache, table->dense_memory);
    if (client->cache)
        psd_cache_close(client->cache);
    if (still_leased)
        psd_lease_drop(client);
    psd_pool_close(client->pool);
    for (psd_table *table = client->tables, *next; table; table = next) {
        next = table->next;
        psd_share_end(table);
        psd_buffer_free(&table->constants);
        free(table);
    }
    psd_channels_close(client->lanes, client->lanes_each * cluster->count);
    psd_channels_close(client->heart.channels, cluster->count);
    psd_channels_close(client->follower.channels, cluster->count);
    /* A local server waits for the other ranks, unless they may be this thread's to close. */
    bool patient = --open_clients == 0 && client->ranks > 1 && !still_leased;
    int stopped = psd_cluster_close(cluster, patient ? cluster->timeout_ms : GRACE_MS);
    /* A rank that closed before the others has its rows only in the local server. */
    if (code == 0 && (client->ranks > 1 || psd_mode_shares(client->sharing.mode)))
        psd_error_save(&error, stopped);
    psd_message_free(client->origin);
    psd_buffer_free(&client->routes);
    psd_buffer_free(&client->jobs);
    psd_buffer_free(&client->state);
    free(client);
    return psd_error_raise(&error);
}

int psd_open(const psd_options *options, psd_client **out)
{
    PSD_TRY(psd_require(out));
    psd_client *client = malloc(sizeof *client);
    if (!client)
        return psd_no_memory();
    *client = (psd_client){.forks = forks,
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .transfer_lock = PTHREAD_MUTEX_INITIALIZER,
                           .shared_lock = PTHREAD_MUTEX_INITIALIZER,
                           .shared_changed = PTHREAD_COND_INITIALIZER};
    open_clients++;
    int rc = start(client, options);
    if (rc < 0)
        return destroy(client, rc, true);
    *out = client;
    return 0;
}

static int save_at_close(psd_client *client)
{
    PSD_TRY(psd_client_check(client));
    if (client->refused && client->pushed)
        return psd_fail(PSD_EMISMATCH,
                        "nothing was saved, since the steps did not continue the job's");
    if (client->pushed && client->sharing.mode == PSD_MODE_SYNCHRONOUS)
        PSD_TRY(psd_meet(client, client->step));
    PSD_TRY(psd_round_begin(client, NULL, 0, true));
    return psd_round_wait(client);
}

int psd_close(psd_client *client)
{
    if (!client || client->forks != forks)
        return 0;
    if (!client->cluster.writer)
        return destroy(client, 0, true);
    pthread_mutex_lock(&client->lock);
    int rc = save_at_close(client);
    bool saved = rc == 0;
    rc = saved ? psd_report_skipped(client) : rc;
    pthread_mutex_unlock(&client->lock);
    return destroy(client, rc, !saved);
}

void psd_abandon(psd_client *client)
{
    /* The caller may be about to print why it gave up. */
    if (client && client->forks == forks)
        destroy(client, PSD_EINTERRUPTED, true);
}

const char *psd_device(const psd_client *client)
{
    return client ? psd_cache_device(client->cache) : "";
}

int psd_device_alloc(psd_client *client, size_t bytes, void **memory)
{
    PSD_TRY(psd_client_check_handle(client));
    PSD_TRY(psd_require(memory));
    return psd_cache_device_alloc(client->cache, bytes, memory);
}

void psd_device_free(psd_client *client, void *memory)
{
    if (client && client->forks == forks)
        psd_cache_device_free(client->cache, memory);
}

int psd_device_copy(psd_client *client, void *to, const void *from, size_t bytes, psd_stream stream)
{
    PSD_TRY(psd_client_check_handle(client));
    return psd_cache_device_copy(client->cache, to, from, bytes, stream);
}
