#include "client/cluster.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define DEFAULT_TIMEOUT_MS 60000
#define LOCAL "local:"
#define LOCAL_THREADS 8

static const char *setting(const char *value, const char *variable, const char *fallback)
{
    if (!value || !*value)
        value = variable ? secure_getenv(variable) : NULL;
    return value && *value ? value : fallback;
}

/* The folder is made absolute, so that the program may change its own. */
static int name_local(psd_cluster *cluster, const char *folder)
{
    if (!*folder)
        return psd_fail(PSD_EINVAL, "the address \"local:\" has no folder");
    char *current = *folder == '/' ? NULL : realpath(".", NULL);
    size_t bytes =
        strlen(folder) + (current ? strlen(current) : 0) + sizeof "unix://" PSD_SERVER_SOCKET;
    char **items = cluster->addresses.items = malloc(sizeof *items + 2 * bytes);
    if (items) {
        cluster->addresses.count = 1;
        items[0] = (char *)(items + 1);
        cluster->local_dir = items[0] + bytes;
        (void)snprintf(cluster->local_dir, bytes, "%s%s%s", current ? current : "",
                       current ? "/" : "", folder);
        stpcpy(stpcpy(stpcpy(items[0], "unix:"), cluster->local_dir), "/" PSD_SERVER_SOCKET);
    }
    free(current);
    return items ? 0 : psd_no_memory();
}

static int name_servers(psd_cluster *cluster, const char *servers)
{
    if (strncasecmp(servers, LOCAL, strlen(LOCAL)) == 0 && !strchr(servers, ','))
        return name_local(cluster, servers + strlen(LOCAL));
    PSD_TRY(psd_words_split(servers, &cluster->addresses));
    if (!cluster->addresses.count || cluster->addresses.count > PSD_MAX_SERVERS)
        return psd_fail(PSD_EINVAL, "the list of servers must have 1 to %d addresses",
                        PSD_MAX_SERVERS);
    for (size_t i = 0; i < cluster->addresses.count; i++) {
        if (strncasecmp(cluster->addresses.items[i], LOCAL, strlen(LOCAL)) == 0)
            return psd_fail(PSD_EINVAL, "a local: address stands alone, and has no comma");
        PSD_TRY(psd_address_check(cluster->addresses.items[i]));
    }
    return 0;
}

int psd_cluster_init(psd_cluster *cluster, const psd_options *options)
{
    *cluster = (psd_cluster){.local_lock = PTHREAD_MUTEX_INITIALIZER};
    if (!options || options->size != sizeof *options)
        return psd_fail(PSD_EINVAL, "psd_options must be given, with its `size` set to its sizeof");
    cluster->timeout_ms = options->timeout_ms ? options->timeout_ms : DEFAULT_TIMEOUT_MS;
    cluster->interrupted = options->interrupted;
    cluster->interrupted_context = options->interrupted_context;
    const char *job = options->job ? options->job : "default";
    PSD_TRY(psd_name_check("job", job));
    (void)snprintf(cluster->job, sizeof cluster->job, "%s", job);
    PSD_TRY(psd_random_id(&cluster->client));
    PSD_TRY(name_servers(cluster, setting(options->servers, "PSD_SERVERS", PSD_DEFAULT_SERVERS)));
    cluster->peers = calloc(cluster->addresses.count, sizeof *cluster->peers);
    if (!cluster->peers)
        return psd_no_memory();
    cluster->count = cluster->addresses.count;
    for (size_t i = 0; i < cluster->count; i++)
        cluster->peers[i].address = cluster->addresses.items[i];
    const char *key_file = setting(options->key_file, "PSD_KEY_FILE", NULL);
    if (key_file)
        PSD_TRY(psd_keyring_open(key_file, &cluster->keys));
    return psd_channels_open(cluster, 1, true, NULL, &cluster->control);
}

int psd_cluster_start_local(psd_cluster *cluster)
{
    psd_server_options options = {.data_dir = cluster->local_dir,
                                  .threads = PSD_MIN(psd_core_count(), LOCAL_THREADS)};
    pthread_mutex_lock(&cluster->local_lock);
    int rc = cluster->local ? 0 : psd_server_open(&options, &cluster->local);
    pthread_mutex_unlock(&cluster->local_lock);
    return rc == PSD_EBUSY ? PSD_ENETWORK : rc;
}

static int not_a_member(const psd_peer *peer, const psd_peer *witness)
{
    return psd_fail(PSD_EMISMATCH,
                    "server %s is not of the cluster of server %s: its data folder is empty, or "
                    "another cluster's",
                    peer->address, witness->address);
}

/* Puts the channels in the order that one of the servers remembers. */
static int arrange(psd_cluster *cluster, const PsdIdentity *known, const psd_peer *witness)
{
    psd_channel *control = cluster->control;
    for (size_t i = 0; i < cluster->count; i++) {
        const PsdIdentity *own = control[i].reply->identity;
        size_t at = 0;
        while (at < known->n_members && known->members[at] != own->server)
            at++;
        if (at == known->n_members ||
            (own->n_members &&
             (own->n_members != known->n_members ||
              memcmp(own->members, known->members, own->n_members * sizeof(uint64_t)))))
            return not_a_member(control[i].peer, witness);
    }
    if (known->n_members != cluster->count)
        return psd_fail(PSD_EMISMATCH,
                        "server %s is one of %zu, but the list has %zu: name them all",
                        witness->address, known->n_members, cluster->count);
    for (size_t i = 0; i < cluster->count; i++)
        for (size_t k = i; k < cluster->count; k++)
            if (control[k].peer->id == known->members[i]) {
                psd_channel moved = control[i];
                control[i] = control[k];
                control[k] = moved;
            }
    return 0;
}

int psd_cluster_assemble(psd_cluster *cluster)
{
    const psd_channel *witness = NULL;
    for (psd_channel *c = cluster->control; c < cluster->control + cluster->count; c++) {
        PSD_TRY(psd_call(c, PSD_OP__HELLO, &(PsdRequest)PSD_REQUEST__INIT, NULL));
        const PsdReply *reply = c->reply;
        if (!reply->identity)
            return psd_fail(PSD_EPROTOCOL, "server %s: its greeting is incomplete",
                            c->peer->address);
        for (const psd_channel *other = cluster->control; other < c; other++)
            if (other->peer->id == c->peer->id)
                return psd_fail(PSD_EINVAL, "%s and %s are the same server", other->peer->address,
                                c->peer->address);
        c->peer->formed = reply->identity->n_members;
        witness = !witness && c->peer->formed ? c : witness;
        cluster->clock = PSD_MAX(cluster->clock, reply->epoch);
        if (reply->id > cluster->head) {
            cluster->head = reply->id;
            cluster->head_step = reply->step;
        }
    }
    if (witness)
        PSD_TRY(arrange(cluster, witness->reply->identity, witness->peer));
    for (size_t i = 0; i < cluster->count; i++) {
        cluster->control[i].peer->first = psd_first_partition(i, cluster->count);
        cluster->control[i].peer->end = psd_first_partition(i + 1, cluster->count);
    }
    return 0;
}

/* Every client asks the server with the lowest id first, so two that race cannot split them. */
static int propose_order(psd_cluster *cluster)
{
    uint64_t members[PSD_MAX_SERVERS];
    psd_channel *lowest = cluster->control;
    bool formed = true;
    for (size_t i = 0; i < cluster->count; i++) {
        members[i] = cluster->control[i].peer->id;
        formed &= cluster->control[i].peer->formed;
        lowest = members[i] < lowest->peer->id ? &cluster->control[i] : lowest;
    }
    if (formed)
        return 0;
    PsdRequest request = PSD_REQUEST__INIT;
    request.ids = members;
    request.n_ids = cluster->count;
    PSD_TRY(psd_call(lowest, PSD_OP__FORM, &request, NULL));
    return psd_call_all(cluster->control, PSD_OP__FORM, &request);
}

int psd_cluster_form(psd_cluster *cluster)
{
    int rc = propose_order(cluster);
    if (rc != PSD_EMISMATCH)
        return rc;
    PSD_TRY(psd_cluster_assemble(cluster));
    return propose_order(cluster);
}

int psd_cluster_close(psd_cluster *cluster, uint32_t grace_ms)
{
    psd_channels_close(cluster->control, cluster->count);
    int rc = 0;
    if (cluster->local) {
        for (uint32_t ms = 1; ms <= grace_ms && psd_server_connections(cluster->local); ms++) {
            poll(NULL, 0, 1);
            if (ms % PSD_SLICE_MS == 0 && psd_check_interrupt(cluster) < 0)
                break;
        }
        rc = psd_server_stop(cluster->local);
    }
    psd_message_free(cluster->view);
    psd_keyring_close(cluster->keys);
    free(cluster->peers);
    free(cluster->addresses.items);
    return rc;
}
