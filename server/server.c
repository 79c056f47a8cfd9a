#include "server/server.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/address.h"
#include "server/job.h"
#include "server/ledger.h"

#define IDENTITY "identity"
#define LOCK "lock"
#define LEDGER_LOCK "ledger.lock"
#define MAX_DEFAULT_THREADS 16
#define MIN_LEASE_MS 100

void psd_log(psd_server *server, psd_log_level level, const char *format, ...)
{
    if (!server->options.log)
        return;
    char line[2 * PSD_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    server->options.log(server->options.context, level, line);
}

void psd_clock_observe(psd_server *server, uint64_t id)
{
    /* Half the range is left, so that no id can make the clock wrap. */
    uint64_t seen = server->clock;
    while (seen < id && id <= INT64_MAX && !atomic_compare_exchange_weak(&server->clock, &seen, id))
        continue;
}

uint64_t psd_clock_next(psd_server *server)
{
    psd_clock_observe(server, psd_wall_clock_ns());
    return ++server->clock;
}

int psd_check_running(const psd_server *server)
{
    return server->stopping ? psd_fail(PSD_ENETWORK, "the server is stopping") : 0;
}

static int report_progress(void *context, const char *activity, uint64_t bytes)
{
    psd_server *server = context;
    uint64_t total = atomic_fetch_add(&server->progress_bytes, bytes) + bytes;
    uint64_t now = psd_now_ns();
    uint64_t last = server->progress_ns;
    if (server->options.progress && now > last + PSD_NS_PER_S &&
        atomic_compare_exchange_strong(&server->progress_ns, &last, now))
        server->options.progress(server->options.context, activity, total);
    return strcmp(activity, "saving") ? psd_check_running(server) : 0;
}

/* ---- Options ---- */

static bool given(const char *text)
{
    return text && *text;
}

static int check_listeners(const psd_server_options *options)
{
    psd_words addresses;
    PSD_TRY(psd_words_split(options->listen, &addresses));
    int rc = addresses.count ? 0 : psd_fail(PSD_EINVAL, "listen names no address");
    for (size_t i = 0; i < addresses.count && rc == 0; i++) {
        const char *address = addresses.items[i];
        rc = psd_address_check(address);
        if (rc == 0 && !psd_address_path(address) && !options->insecure &&
            !given(options->key_file))
            rc = psd_fail(PSD_EINVAL,
                          "listening on %s needs a key file from `psctl keygen`, or --insecure to "
                          "let in anyone who can reach it",
                          address);
    }
    free(addresses.items);
    return rc;
}

static int check_limits(const psd_server_options *options)
{
    if (options->max_memory && options->max_memory < PSD_MIN_MEMORY)
        return psd_fail(PSD_EINVAL, "max_memory must be at least 8M");
    if (options->lease_ms && options->lease_ms < MIN_LEASE_MS)
        return psd_fail(PSD_EINVAL, "a lease must last at least %d ms", MIN_LEASE_MS);
    return 0;
}

int psd_server_check(const psd_server_options *options)
{
    if (!given(options->data_dir))
        return psd_fail(PSD_EINVAL, "a server needs a data folder");
    if (options->threads > PSD_MAX_SERVER_THREADS)
        return psd_fail(PSD_EINVAL, "threads must be at most %d", PSD_MAX_SERVER_THREADS);
    if (options->insecure && given(options->key_file))
        return psd_fail(PSD_EINVAL, "a server is either insecure or has a key file, not both");
    PSD_TRY(check_limits(options));
    if (given(options->listen))
        PSD_TRY(check_listeners(options));
    psd_keyring *keys = NULL;
    if (given(options->key_file))
        PSD_TRY(psd_keyring_open(options->key_file, &keys));
    psd_keyring_close(keys);
    return 0;
}

static uint64_t or_default(uint64_t value, uint64_t fallback)
{
    return value ? value : fallback;
}

static void set_limits(psd_server *server, const psd_server_options *o)
{
    server->memory.limit = or_default(o->max_memory, psd_memory_limit() / 10 * 9);
    server->max_connections = or_default(o->max_connections, PSD_DEFAULT_MAX_CONNECTIONS);
    server->lease_ms = or_default(o->lease_ms, PSD_DEFAULT_LEASE_MS);
    server->handshake_ms = or_default(o->handshake_ms, PSD_DEFAULT_HANDSHAKE_MS);
    server->keep_checkpoints = or_default(o->keep_checkpoints, PSD_DEFAULT_KEEP_CHECKPOINTS);
}

int psd_server_reload(psd_server *server, const psd_server_options *options)
{
    PSD_TRY(check_limits(options));
    if (given(options->key_file) != (server->keys != NULL))
        return psd_fail(PSD_EINVAL, "turning TLS on or off takes a restart");
    if (server->keys)
        PSD_TRY(psd_keyring_reload(server->keys, options->key_file));
    set_limits(server, options);
    return 0;
}

/* ---- The cluster ---- */

/* Takes up the server's place among the members. The caller holds ledger_lock. */
static int take_place(psd_server *server, const PsdIdentity *identity, bool record)
{
    size_t count = identity->n_members;
    size_t index = 0;
    while (index < count && identity->members[index] != identity->server)
        index++;
    if (index == count || count > PSD_MAX_SERVERS)
        return psd_fail(PSD_EMISMATCH, "the server is not among its cluster's members");
    if (index == 0) {
        if (server->ledger_lock_fd < 0)
            PSD_TRY(psd_folder_lock(&server->checkpoints, LEDGER_LOCK, &server->ledger_lock_fd));
        if (record)
            PSD_TRY(psd_ledgers_load_locked(server));
    }
    if (record) {
        PsdIdentity *copy;
        PSD_TRY(psd_message_copy(identity, &copy));
        int rc = psd_record_write(&server->data, IDENTITY, identity, NULL);
        pthread_mutex_lock(&server->lock);
        psd_message_free(rc < 0 ? copy : server->identity);
        server->identity = rc < 0 ? server->identity : copy;
        pthread_mutex_unlock(&server->lock);
        PSD_TRY(rc);
    }
    server->first = psd_first_partition(index, count);
    server->end = psd_first_partition(index + 1, count);
    psd_log(server, PSD_LOG_INFO, "server %zu of %zu, with partitions %u to %u", index + 1, count,
            (unsigned)server->first, server->end - 1);
    return 0;
}

int psd_server_form(psd_server *server, const uint64_t *members, size_t count)
{
    pthread_mutex_lock(&server->ledger_lock);
    PsdIdentity identity = *server->identity;
    int rc = 0;
    if (!identity.n_members) {
        identity.members = (uint64_t *)members;
        identity.n_members = count;
        rc = take_place(server, &identity, true);
    } else if (identity.n_members != count ||
               memcmp(identity.members, members, count * sizeof *members)) {
        rc = psd_fail(PSD_EMISMATCH, "it has just joined another cluster, or in another order");
    }
    pthread_mutex_unlock(&server->ledger_lock);
    return rc;
}

static int load_identity(psd_server *server)
{
    int rc = psd_record_read(&server->data, IDENTITY, &psd_identity__descriptor, &server->identity,
                             NULL);
    if (rc != PSD_ENOTFOUND)
        return rc < 0 || !server->identity->n_members ? rc
                                                      : take_place(server, server->identity, false);
    PsdIdentity fresh = PSD_IDENTITY__INIT;
    PSD_TRY(psd_random_id(&fresh.server));
    PSD_TRY(psd_record_write(&server->data, IDENTITY, &fresh, NULL));
    return psd_message_copy(&fresh, &server->identity);
}

/* ---- Starting and stopping ---- */

/* `value`, or else `name` in the data folder after `scheme`. The caller frees it. */
static char *or_in_data(const psd_server *server, const char *value, const char *scheme,
                        const char *name)
{
    char *text;
    if (given(value))
        return strdup(value);
    return asprintf(&text, "%s%s/%s", scheme, server->data.path, name) < 0 ? NULL : text;
}

static void announce(psd_server *server, atomic_bool *flag)
{
    pthread_mutex_lock(&server->lock);
    *flag = true;
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->lock);
}

static int start(psd_server *server, const psd_server_options *options)
{
    if (given(options->key_file))
        PSD_TRY(psd_keyring_open(options->key_file, &server->keys));
    PSD_TRY(psd_folder_open(&server->data, options->data_dir, true));
    PSD_TRY(psd_folder_lock(&server->data, LOCK, &server->data_lock_fd));
    char *text = or_in_data(server, options->checkpoint_dir, "", "checkpoints");
    int rc = text ? psd_folder_open(&server->checkpoints, text, true) : psd_no_memory();
    free(text);
    PSD_TRY(rc);
    server->checkpoints.progress = report_progress;
    server->checkpoints.context = server;
    PSD_TRY(load_identity(server));

    /* Clients that come during a long load are told to wait, and so do not time out. */
    text = or_in_data(server, options->listen, "unix:", PSD_SERVER_SOCKET);
    rc = text ? psd_network_open(server, text, given(options->listen)) : psd_no_memory();
    free(text);
    PSD_TRY(rc);
    if (server->end) {
        PSD_TRY(psd_sweep(server));
        PSD_TRY(psd_handover_resume(server));
    }
    if (server->ledger_lock_fd >= 0)
        PSD_TRY(psd_ledgers_load_locked(server));
    PSD_TRY(psd_random_id(&server->boots[server->boot_count++]));
    announce(server, &server->ready);
    return 0;
}

int psd_server_stop(psd_server *server)
{
    announce(server, &server->stopping);
    psd_network_stop(server->network);
    psd_merger_join(server);
    int rc = server->ready && server->end ? psd_handover_write(server) : 0;
    psd_error error;
    psd_error_save(&error, rc);
    psd_jobs_free(server);
    psd_network_close(server->network);
    PSD_CLEAR(server, ledgers);
    psd_archive_free(&server->archive);
    psd_message_free(server->identity);
    psd_folder_unlock(server->ledger_lock_fd);
    psd_folder_unlock(server->data_lock_fd);
    psd_folder_close(&server->checkpoints);
    psd_folder_close(&server->data);
    psd_keyring_close(server->keys);
    free(server);
    return psd_error_raise(&error);
}

int psd_server_open(const psd_server_options *options, psd_server **out)
{
    PSD_TRY(psd_server_check(options));
    psd_server *server = malloc(sizeof *server);
    if (!server)
        return psd_no_memory();
    *server = (psd_server){
        .options = {.insecure = options->insecure,
                    .threads = or_default(options->threads,
                                          PSD_MIN(psd_core_count(), MAX_DEFAULT_THREADS)),
                    .log = options->log,
                    .progress = options->progress,
                    .context = options->context},
        .data_lock_fd = -1,
        .ledger_lock_fd = -1,
        .started_ns = psd_now_ns(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .files_lock = PTHREAD_MUTEX_INITIALIZER,
        .ledger_lock = PTHREAD_MUTEX_INITIALIZER,
        .ledger_changed = PTHREAD_COND_INITIALIZER,
    };
    set_limits(server, options);
    psd_error error;
    psd_error_save(&error, start(server, options));
    if (error.code < 0)
        psd_server_stop(server);
    else
        *out = server;
    return psd_error_raise(&error);
}
