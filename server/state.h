/* state.h: what the files of the server share.
 *
 * Locks, outermost first: ledger_lock; a job's `control`; its `gate`; a view's `lock`; files_lock;
 * the server's `lock`; a rowset's own. The loops never wait for any but the last two. */
#ifndef PSD_SERVER_STATE_H
#define PSD_SERVER_STATE_H

#include "core/system.h"
#include "proto/clock.h"
#include "proto/link.h"
#include "proto/task.h"
#include "server/archive.h"
#include "server/excerpt.h"
#include "server/server.h"

#define PSD_MAX_JOBS 4096
#define PSD_MAX_BOOTS 256

typedef struct psd_job psd_job;
typedef struct psd_view psd_view;
typedef struct psd_network psd_network;

typedef struct psd_histogram {
    _Atomic uint64_t buckets[PSD_LATENCY_BUCKETS], sum_ns;
} psd_histogram;

typedef struct psd_counters {
#define PSD_COUNTER(name, help) _Atomic uint64_t name;
    PSD_SERVER_COUNTERS(PSD_COUNTER)
#undef PSD_COUNTER
#define PSD_HISTOGRAM(name) psd_histogram name;
    PSD_LATENCIES(PSD_HISTOGRAM)
#undef PSD_HISTOGRAM
} psd_counters;

struct psd_server {
    psd_server_options options; /* without its strings */
    atomic_uint max_connections, lease_ms, handshake_ms, keep_checkpoints;
    psd_folder data, checkpoints;
    int data_lock_fd, ledger_lock_fd;
    psd_keyring *keys;
    psd_network *network;
    psd_memory memory;
    psd_counters counters;
    uint64_t started_ns;
    atomic_bool ready, stopping;
    atomic_uint connections;                      /* that have been greeted */
    atomic_uint first, end;                       /* its partitions; end is 0 until it has joined */
    _Atomic uint64_t clock;                       /* the highest id or epoch seen */
    _Atomic uint64_t progress_bytes, progress_ns; /* of long work, and its last report */

    pthread_mutex_t lock;
    pthread_cond_t changed; /* the server is ready or stopping, or a save has ended */
    PsdIdentity *identity;
    uint64_t boots[PSD_MAX_BOOTS]; /* a random id for each start since the last crash */
    size_t boot_count, job_count;
    psd_job *jobs; /* it only grows, at the front */
    psd_view *views;

    pthread_mutex_t files_lock; /* keeps pruning away from a chain that is being opened */
    pthread_t merger;
    bool merger_started, merging;

    pthread_mutex_t ledger_lock; /* of what only the holder of partition 0 has */
    pthread_cond_t ledger_changed;
    psd_archive archive;
    PsdLedger **ledgers;
    size_t n_ledgers;
};

__attribute__((format(printf, 3, 4))) void psd_log(psd_server *server, psd_log_level level,
                                                   const char *format, ...);

/* Nanoseconds since 1970, or more if needed to pass every id that the server has seen. */
uint64_t psd_clock_next(psd_server *server);
void psd_clock_observe(psd_server *server, uint64_t id);

/* What long work returns once the server is stopping. No client sees it. */
int psd_check_running(const psd_server *server);
void psd_histogram_add(psd_histogram *histogram, uint64_t started_ns);

/* Records the server's place in a cluster, or checks it against the recorded one. */
int psd_server_form(psd_server *server, const uint64_t *members, size_t count);

/* ---- network.c ---- */

/* `listen` is one address, or a list of them. */
int psd_network_open(psd_server *server, const char *listen, bool is_list);

/* Returns once no request is being served. */
void psd_network_stop(psd_network *network);
void psd_network_close(psd_network *network);
bool psd_network_is_open(psd_network *network, uint64_t connection);

/* ---- handover.c ---- */

/* Takes up the handover image if there is one, and loads the last checkpoint of any other job. */
int psd_handover_resume(psd_server *server);
int psd_handover_write(psd_server *server);

#endif
