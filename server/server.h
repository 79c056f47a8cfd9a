/* server.h: a psd server as a library. The daemon and `local:DIR` are thin callers of it.
 *
 * It runs on threads of its own, which block every signal. It never exits or prints. */
#ifndef PSD_SERVER_SERVER_H
#define PSD_SERVER_SERVER_H

#include "psd.h"

#define PSD_SERVER_SOCKET "psd.sock" /* in the data folder, when `listen` is NULL */
#define PSD_DEFAULT_MAX_CONNECTIONS 1024
#define PSD_DEFAULT_LEASE_MS 20000
#define PSD_DEFAULT_HANDSHAKE_MS 10000
#define PSD_DEFAULT_KEEP_CHECKPOINTS 2
#define PSD_MAX_SERVER_THREADS 256
#define PSD_MIN_MEMORY (UINT64_C(8) << 20)

typedef struct psd_server psd_server;

/* The values are syslog's. */
typedef enum psd_log_level {
    PSD_LOG_ERROR = 3,
    PSD_LOG_WARNING = 4,
    PSD_LOG_INFO = 6,
    PSD_LOG_DEBUG = 7,
} psd_log_level;

/* Zero means the default. Strings are copied. */
typedef struct psd_server_options {
    const char *listen;         /* "unix:PATH" or "HOST:PORT", separated by commas; port 0 is any */
    const char *data_dir;       /* created if absent, and locked; PSD_EBUSY if another has it */
    const char *checkpoint_dir; /* default: data_dir/checkpoints; a cluster may share one */
    bool insecure;              /* serve TCP without TLS; otherwise TCP needs key_file */
    uint32_t threads;           /* event loops; default: the number of cores, at most 16 */

    /* psd_server_reload changes these. */
    const char *key_file;      /* files of accepted keys, separated by commas */
    uint64_t max_memory;       /* bytes; default: 90% of the cgroup's or the machine's */
    uint32_t max_connections;  /* further clients are told so, and closed */
    uint32_t lease_ms;         /* the silence after which a trainer may be taken over */
    uint32_t handshake_ms;     /* for a new connection to say who it is */
    uint32_t keep_checkpoints; /* unnamed ones, for each job */

    /* Called from any thread, with a message that may quote a client's control characters. */
    void (*log)(void *context, psd_log_level level, const char *message);
    /* Called from any thread, about once a second while a load or a save moves on.
     * `activity` is "loading", "saving", "merging" or "verifying"; `bytes` counts all of them. */
    void (*progress)(void *context, const char *activity, uint64_t bytes);
    void *context;
} psd_server_options;

/* Validates the options and reads the key files, touching nothing. */
int psd_server_check(const psd_server_options *options);

/* Listens, loads the handover image or each job's last checkpoint, and returns when ready. */
int psd_server_open(const psd_server_options *options, psd_server **server);

/* Closes the connections, writes a handover image if a job is running, and frees the server even
 * on failure. No other call on it may be in progress. */
int psd_server_stop(psd_server *server);

/* Applies what can change, and reads the key files again; connections whose key is gone are
 * closed. The other members are ignored. On failure nothing has changed. */
int psd_server_reload(psd_server *server, const psd_server_options *options);

/* The listeners as a list like `listen`, with the ports that were chosen. */
const char *psd_server_address(const psd_server *server);

uint32_t psd_server_connections(const psd_server *server);

/* Whether every event loop has turned within `within_ms`; an idle one turns every 100 ms.
 * It takes no lock, so it suits a watchdog. */
bool psd_server_alive(const psd_server *server, uint32_t within_ms);

/* ---- Statistics ---- */

#define PSD_SERVER_COUNTERS(X)                                                                     \
    X(accepted_connections, "Connections accepted")                                                \
    X(refused_connections, "Connections refused for a limit, a bad key or a malformed frame")      \
    X(received_bytes, "Bytes of requests")                                                         \
    X(sent_bytes, "Bytes of replies")                                                              \
    X(failed_requests, "Requests answered with an error")                                          \
    X(fetched_rows, "Keys looked up")                                                              \
    X(written_rows, "Rows written")                                                                \
    X(refused_writes, "Writes refused for lack of memory")                                         \
    X(saves, "Checkpoint parts written")                                                           \
    X(failed_saves, "Checkpoint parts, merges and commit records that could not be written")       \
    X(saved_bytes, "Bytes of checkpoint parts written")                                            \
    X(merges, "Chains of checkpoint parts merged")                                                 \
    X(takeovers, "Times that a job went back to a checkpoint because a trainer or server was "     \
                 "lost")

#define PSD_SERVER_GAUGES(X)                                                                       \
    X(connections, "Open connections")                                                             \
    X(memory_bytes, "Memory of rows, indexes and checkpoint buffers")                              \
    X(max_memory_bytes, "The limit on memory")                                                     \
    X(partitions, "Partitions held, of 1024; 0 until the server joins a cluster")

/* Bucket i counts durations of at most PSD_LATENCY_BOUND_NS(i) that no earlier bucket holds.
 * The last has no bound. */
#define PSD_LATENCY_BUCKETS 24
#define PSD_LATENCY_BOUND_NS(bucket) (UINT64_C(16000) << (bucket))

typedef struct psd_latency {
    uint64_t buckets[PSD_LATENCY_BUCKETS];
    uint64_t count, sum_ns;
} psd_latency;

/* "rows" is a request that writes or fetches rows, and "save" a part from its cut to its sync. */
#define PSD_LATENCIES(X) X(rows) X(scan) X(control) X(save)

typedef struct psd_table_stats_entry {
    char job[PSD_MAX_NAME + 1], table[PSD_MAX_NAME + 1];
    uint64_t rows, bytes; /* on this server */
} psd_table_stats_entry;

/* Only the holder of partition 0 has these. */
typedef struct psd_job_stats_entry {
    char job[PSD_MAX_NAME + 1];
    uint32_t leases, expired_leases, readers, checkpoints;
    uint64_t step;            /* the last that a trainer reported */
    uint64_t checkpoint_step; /* of the last checkpoint */
    double checkpoint_age_s;  /* without a checkpoint, the time since the job was opened */
} psd_job_stats_entry;

typedef struct psd_server_stats {
#define PSD_SERVER_FIELD(name, help) uint64_t name;
    PSD_SERVER_COUNTERS(PSD_SERVER_FIELD)
    PSD_SERVER_GAUGES(PSD_SERVER_FIELD)
#undef PSD_SERVER_FIELD
#define PSD_LATENCY_FIELD(name) psd_latency name##_latency;
    PSD_LATENCIES(PSD_LATENCY_FIELD)
#undef PSD_LATENCY_FIELD
    double uptime_s;
    size_t table_count, job_count;
    psd_table_stats_entry *tables;
    psd_job_stats_entry *jobs;
} psd_server_stats;

/* A snapshot, from any thread. */
int psd_server_stats_take(psd_server *server, psd_server_stats *stats);
void psd_server_stats_free(psd_server_stats *stats);

/* The memory that this many of a table's rows take on a server with this many partitions. */
uint64_t psd_server_table_bytes(const psd_table_spec *spec, uint64_t rows, uint32_t partitions);

#endif
