/* psd.h: the public interface of libpsd, a GPU-cached sparse embedding store.
 *
 * Calls return zero or a negative PSD_E* code; psd_last_error() then names the cause.
 * The library never exits, prints or installs signal handlers, and every wait has a deadline.
 * Any thread may call; calls on one client take turns, but psd_prefetch never waits for one.
 * In a forked child, calls on the parent's client are refused and closing it does nothing.
 *
 * "Device memory" is memory of the client's device: ordinary memory for "cpu", and memory that
 * kernels can reach for "cuda:N". A stream is a cudaStream_t, and is ignored on the CPU.
 * Structs that begin with `size` are zeroed, then given their sizeof; zero means the default. */
#ifndef PSD_H
#define PSD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PSD_API __attribute__((visibility("default")))

#define PSD_MAX_WIDTH 4096
#define PSD_MAX_NAME 127              /* bytes in the name of a job, table or checkpoint */
#define PSD_MAX_SLOTS 4096            /* slots in a batch, and in all the batches of one push */
#define PSD_MAX_BATCH_KEYS (1U << 30) /* keys in a batch, and bags in a batch */
#define PSD_MAX_TICKETS 4096          /* open tickets of a client */
#define PSD_MAX_SLOT_ID (1 << 24)
#define PSD_MAX_ADMIT_AFTER 65535
#define PSD_MAX_SERVERS 1024
#define PSD_MAX_TABLES 1024            /* in a job */
#define PSD_MAX_CHECKPOINTS 4096       /* named ones in a job */
#define PSD_MAX_STATE_BYTES (1U << 30) /* of all ranks together, at a checkpoint */

#define PSD_DEFAULT_SERVERS "unix:/run/psd/psd.sock"
#define PSD_NEVER UINT32_MAX

typedef struct psd_client psd_client;
typedef struct psd_table psd_table;
typedef uint64_t psd_ticket; /* never zero, never reused */
typedef void *psd_stream;

/* ---- Errors ---- */

#define PSD_ERRORS(X)                                                                              \
    X(EINVAL, -1, "invalid argument")                                                              \
    X(ENOMEM, -2, "out of memory")                                                                 \
    X(ENOTFOUND, -3, "no such job, table or checkpoint")                                           \
    X(EEXIST, -4, "the name is taken")                                                             \
    X(EMISMATCH, -5, "does not match what is stored")                                              \
    X(EBUSY, -6, "held by another client")                                                         \
    X(EREADONLY, -7, "the client is read-only")                                                    \
    X(ETOOSMALL, -8, "the cache budget is too small")                                              \
    X(EDEVICE, -9, "device error")                                                                 \
    X(ENETWORK, -10, "a server cannot be reached")                                                 \
    X(ETIMEDOUT, -11, "the deadline passed")                                                       \
    X(EPROTOCOL, -12, "malformed message")                                                         \
    X(EIO, -13, "disk error")                                                                      \
    X(ECORRUPT, -14, "stored data is damaged")                                                     \
    X(ESTALE, -15, "the job went back to a checkpoint, or was taken over")                         \
    X(EFULL, -16, "a server is out of memory")                                                     \
    X(EDENIED, -17, "access denied")                                                               \
    X(ENONFINITE, -18, "updates with non-finite gradients were skipped")                           \
    X(EFORKED, -19, "the client belongs to the parent process")                                    \
    X(EINTERRUPTED, -20, "interrupted")

enum {
#define PSD_ERROR_CODE(name, code, text) PSD_##name = (code),
    PSD_ERRORS(PSD_ERROR_CODE)
#undef PSD_ERROR_CODE
};

/* The message of this thread's last failed call. Any later call but psd_abandon may replace it. */
PSD_API const char *psd_last_error(void);
PSD_API const char *psd_strerror(int code);
PSD_API const char *psd_version(void);

/* ---- Clients ---- */

typedef enum psd_mode {
    PSD_MODE_EXCLUSIVE, /* the only writer of its slice: exact and cached */
    PSD_MODE_READ_ONLY, /* evaluation and serving */
    /* Any number of trainers may write the same keys in the next three; see docs/sharing.md. */
    PSD_MODE_SHARED,      /* cached: the servers add up the trainers' changes */
    PSD_MODE_DIRECT,      /* uncached: the servers run the optimizer on each push as it arrives */
    PSD_MODE_SYNCHRONOUS, /* the same, but on the sum of all ranks' pushes, at psd_step */
} psd_mode;

typedef struct psd_options {
    size_t size;
    /* "unix:PATH" or "HOST:PORT", separated by commas; or "local:DIR". The default is the
     * environment's PSD_SERVERS, or else PSD_DEFAULT_SERVERS. */
    const char *servers;
    const char *job;    /* default "default" */
    const char *device; /* "cpu", "cuda:N" or "auto" (the default) */
    psd_mode mode;
    uint32_t rank, ranks; /* its slice, or its turn in a synchronous sum; default 0 of 1 */
    uint32_t local_ranks; /* clients on this machine, which divide the default host budget */

    /* Budgets for all tables together. They cover rows, indexes and scratch. */
    uint64_t device_cache_bytes, host_cache_bytes;
    uint32_t threads;    /* default: the number of cores, at most 8 */
    uint32_t timeout_ms; /* the deadline of each wait; default 60 seconds */

    const char *checkpoint; /* read-only: the checkpoint to read; default the latest */
    bool live;              /* read-only: read the servers' current rows instead */
    bool warm_start;        /* accept a first step that does not continue the job's */

    /* Between automatic checkpoints; default 10 minutes, or PSD_NEVER. Rank 0's counts. */
    uint32_t checkpoint_interval_ms;

    /* From `psctl keygen`, for TLS on TCP; default: the environment's PSD_KEY_FILE, or no TLS. */
    const char *key_file;

    /* Asked every 50 ms while a call waits for a server or a rank; true ends that call with
     * PSD_EINTERRUPTED. It runs on the waiting thread, which for rows is one of the library's,
     * and must not call the library. */
    bool (*interrupted)(void *context);
    void *interrupted_context;

    /* Shared: a change reaches the servers, and a cached row is read anew, within this many of the
     * client's steps; default 2. */
    uint32_t staleness;

    /* Live: a row is read from the servers at most this long before its pull or get; default 1
     * second, or PSD_NEVER. */
    uint32_t max_age_ms;
} psd_options;

PSD_API int psd_open(const psd_options *options, psd_client **client);

/* A writer flushes, and the last rank to close makes a checkpoint if anything has changed. If that
 * holds pushes made after the last psd_step, or ranks at different steps, stepping on from it takes
 * a warm start. A trainer that shares its job makes its own. Frees the client and its tables even
 * on failure. */
PSD_API int psd_close(psd_client *client);

/* Closes without saving: the job goes back to its last checkpoint, unless other shared or direct
 * trainers go on. */
PSD_API void psd_abandon(psd_client *client);

/* "cpu" or "cuda:N". */
PSD_API const char *psd_device(const psd_client *client);

/* Device memory for callers that have no allocator of their own; it is outside the budget.
 * psd_device_copy copies in any direction after the stream's earlier work, and waits for it. */
PSD_API int psd_device_alloc(psd_client *client, size_t bytes, void **memory);
PSD_API void psd_device_free(psd_client *client, void *memory);
PSD_API int psd_device_copy(psd_client *client, void *to, const void *from, size_t bytes,
                            psd_stream stream);

/* ---- Tables ---- */

typedef enum psd_optimizer_kind {
    PSD_SGD,             /* no state */
    PSD_ADAGRAD,         /* state: an accumulator per weight */
    PSD_ROWWISE_ADAGRAD, /* state: one accumulator */
    PSD_ADAM,            /* state: all first moments, then all second moments */
    PSD_CTR,             /* weights: show, click, scalar, vector[width - 3];
                          * state: slot, delta, the two accumulators, 1 if the vector exists */
} psd_optimizer_kind;

typedef struct psd_ctr_part {
    double rate, initial_g2sum, min, max;
} psd_ctr_part;

/* Start from psd_optimizer_defaults(). A setting that the kind does not use must stay zero. */
typedef struct psd_optimizer {
    psd_optimizer_kind kind;
    double rate;                /* all but CTR */
    double epsilon;             /* both Adagrads, Adam */
    double initial_accumulator; /* both Adagrads; fixed when the table is created */
    double rate_decay;          /* both Adagrads: push t uses rate / (1 + (t - 1) * rate_decay) */
    double beta1, beta2;        /* Adam */
    struct {
        double nonclick_weight, click_weight; /* of the score */
        double threshold;                     /* the score at which the vector is created */
        double vector_range;                  /* it starts uniform in (0, vector_range] */
        psd_ctr_part scalar, vector;
    } ctr;
} psd_optimizer;

PSD_API int psd_optimizer_defaults(psd_optimizer_kind kind, psd_optimizer *optimizer);

typedef enum psd_initializer_kind {
    PSD_INIT_CONSTANT, /* a */
    PSD_INIT_UNIFORM,  /* from a to b */
    PSD_INIT_NORMAL,   /* mean a, standard deviation b */
} psd_initializer_kind;

typedef struct psd_initializer {
    psd_initializer_kind kind;
    float a, b;
} psd_initializer;

/* What the servers record about a table. */
typedef struct psd_table_spec {
    size_t size;
    uint32_t width; /* floats that a pull returns for a key */
    psd_optimizer optimizer;
    psd_initializer initializer; /* of a CTR row, the scalar weight only */
    uint64_t seed;
    bool has_padding_key; /* that key reads as zeros and is never stored; CTR tables pad with 0 */
    uint64_t padding_key;
    uint32_t admit_after; /* a key's row exists, and learns, once pushes held it this many times */
} psd_table_spec;

/* Floats of optimizer state in each row. */
PSD_API uint32_t psd_state_width(const psd_table_spec *spec);

/* Opens a table. With a spec, a writer creates it if absent; if present, a difference in anything
 * but the optimizer's rates is PSD_EMISMATCH. Without one, it must exist. Opening a name again
 * returns the same handle, which lives until the table is dropped or the client is closed. */
PSD_API int psd_table_open(psd_client *client, const char *name, const psd_table_spec *spec,
                           psd_table **table);

/* Like psd_table_open, but PSD_EEXIST if the name is taken. */
PSD_API int psd_table_create(psd_client *client, const char *name, const psd_table_spec *spec,
                             psd_table **table);
PSD_API int psd_table_clone(psd_client *client, const char *from, const char *to, bool with_rows);
PSD_API int psd_table_rename(psd_client *client, const char *from, const char *to);
PSD_API int psd_table_drop(psd_client *client, const char *name);
PSD_API int psd_table_describe(psd_table *table, psd_table_spec *spec);

/* Change the settings of later pushes. The kind is fixed. A CTR table takes the rate twice. */
PSD_API int psd_table_set_optimizer(psd_table *table, const psd_optimizer *optimizer);
PSD_API int psd_table_set_rate(psd_table *table, double rate);

/* The number of pushes so far, which Adam and rate_decay count by. Checkpoints keep it. */
PSD_API uint64_t psd_table_pushes(psd_table *table);
PSD_API int psd_table_set_pushes(psd_table *table, uint64_t pushes);

/* Caps the rows that this table keeps in each cache, within the client's budgets; 0 is no cap. */
PSD_API int psd_table_limit_cache(psd_table *table, uint64_t device_rows, uint64_t host_rows);

typedef struct psd_table_info {
    const char *name;
    psd_table_spec spec;
    uint64_t rows, bytes; /* on the servers */
} psd_table_info;

/* A visitor's argument lives until it returns. Anything but zero ends the walk and is returned. */
PSD_API int psd_table_list(psd_client *client, int (*visit)(void *, const psd_table_info *),
                           void *context);

/* ---- A training step ---- */

typedef enum psd_pooling { PSD_POOL_SUM, PSD_POOL_MEAN } psd_pooling;

/* One feature of a batch: keys grouped into bags, each of which gives one output row.
 * With neither offsets nor bag_size, every key is its own bag, so rows come unpooled. */
typedef struct psd_slot {
    const void *keys;
    size_t count;         /* elements of `keys` (and `weights`) that may be read */
    size_t key_stride;    /* distance between them, in elements; default 1 */
    const void *offsets;  /* bag b holds keys offsets[b] up to offsets[b + 1] */
    size_t bags;          /* with offsets only */
    size_t bag_size;      /* without offsets: keys in every bag; default 1 */
    const float *weights; /* optional, one per key; sum pooling only */
    uint64_t key_add;     /* added to each key but the padding key, modulo 2^64 */
    psd_pooling pooling;  /* a mean does not count padding keys */
} psd_slot;

typedef struct psd_batch {
    size_t size;
    const psd_slot *slots; /* in host memory; the arrays that they point to are in device memory */
    size_t slot_count;
    size_t key_count;    /* keys in all bags together; default: the sum of the slots' counts.
                          * Give it when slots are views of one array, each through its offsets. */
    bool keys_32;        /* keys are int32_t, sign-extended, instead of 64 bits */
    bool offsets_32;     /* offsets are int32_t instead of int64_t */
    bool no_last_offset; /* offsets hold `bags` entries, and the last bag ends at `count` */
    bool evaluate;       /* rows that do not exist read as zeros, and the ticket takes no push;
                          * always so for a read-only client */
} psd_batch;

/* A slot's output or gradient in device memory: bag b starts at data + b * stride. */
typedef struct psd_matrix {
    float *data;
    size_t stride; /* in floats; default: the width */
} psd_matrix;

/* Starts to bring a batch's rows to the device, and returns at once. The slots are copied. Their
 * arrays are read after the stream's earlier work, and must stay unchanged until the ticket's
 * first pull, its push or its release returns. */
PSD_API int psd_prefetch(psd_table *table, const psd_batch *batch, psd_stream stream,
                         psd_ticket *ticket);

/* Queues the writing of outputs[slot] on the stream. The rows reflect every push made before this
 * call, whenever the prefetch was. Reports the prefetch's errors; then nothing has changed, and
 * the ticket stays open. A ticket may be pulled again. */
PSD_API int psd_pull(psd_table *table, psd_ticket ticket, const psd_matrix *outputs,
                     psd_stream stream);

typedef struct psd_gradient {
    psd_ticket ticket;
    const psd_matrix *slots; /* shaped like the ticket's outputs; only read */
    const int32_t *slot_ids; /* CTR only, in host memory; default: 0, 1, 2 and so on */
} psd_gradient;

typedef struct psd_push_options {
    size_t size;
    uint32_t batch_size; /* CTR only, and required there: the batch that the loss is a mean of */
    float scale;         /* multiplies each key's summed gradient; default 1 */
} psd_push_options;

/* Queues one optimizer step per distinct key, on the sum of its gradients over all these tickets,
 * and ends them. They need not have been pulled. On failure nothing has changed, and they stay
 * open. `options` may be NULL. A row whose gradient is not finite is left as it was; the next
 * psd_step or psd_flush after the device has met it returns PSD_ENONFINITE, having done its job. */
PSD_API int psd_push(psd_table *table, const psd_gradient *gradients, size_t count,
                     const psd_push_options *options, psd_stream stream);

/* Ends a ticket that gets no push. */
PSD_API int psd_release(psd_table *table, psd_ticket ticket);

/* Declares step `step` complete; a new job's first is 1. `state` is copied, and is saved with a
 * checkpoint of this step. Repeating the last step number only replaces the state. */
PSD_API int psd_step(psd_client *client, uint64_t step, const void *state, size_t state_bytes);

/* For a synchronous rank that has run out of batches: the others step on without it. Returns once
 * all have called it or closed, at the step that they reached; its deadline is for each of their
 * steps. A shared trainer sends its changes and empties its caches. Others do nothing. */
PSD_API int psd_finish_pass(psd_client *client);

/* The last complete step and its state; after psd_open, those of the checkpoint that the job
 * stands at. The state lives until the next psd_step. Any output may be NULL. */
PSD_API int psd_last_step(psd_client *client, uint64_t *step, const void **state,
                          size_t *state_bytes);

/* Returns once the servers hold every update so far. */
PSD_API int psd_flush(psd_table *table);

/* ---- Between ranks. The caller moves the keys, rows and sums, for instance by all-to-all. ---- */

/* Writes the rank that owns each key, among `ranks`. Both arrays are in device memory. */
PSD_API int psd_route(psd_client *client, const uint64_t *keys, size_t count, uint32_t ranks,
                      int32_t *owners, psd_stream stream);

/* A router does a pull's pooling and a push's sums for rows that come from their owners. It holds
 * one batch at a time, in device memory outside the budget, and lives at most as long as its
 * client. Of the table it takes only the width and the padding key. */
typedef struct psd_router psd_router;
PSD_API int psd_router_open(psd_table *table, psd_router **router);
PSD_API void psd_router_close(psd_router *router);

/* Queues the reading of a batch, and the writing of two arrays in device memory. `keys`, which has
 * room for all the batch's, gets the distinct ones but for padding: rank 0's, then rank 1's and so
 * on, each in no fixed order. counts[rank] gets their numbers, or -1 if the offsets are bad. */
PSD_API int psd_router_plan(psd_router *router, const psd_batch *batch, uint64_t *keys,
                            int64_t *counts, psd_stream stream);

/* `rows` has a row for each of those keys. It is aligned to 16 bytes, and its stride is a multiple
 * of 4. The first call pools it into outputs[slot], and the second overwrites it with each key's
 * summed gradient. Both wait for the plan, report bad offsets, and may be repeated. */
PSD_API int psd_router_pool(psd_router *router, const psd_matrix *rows, const psd_matrix *outputs,
                            psd_stream stream);
PSD_API int psd_router_sum(psd_router *router, const psd_matrix *gradients, const psd_matrix *rows,
                           psd_stream stream);

/* ---- Rows by key. These arrays are in host memory, and the calls wait. ---- */

/* Fills weights[count][width], and state[count][state width] and found[count] unless NULL.
 * A row that does not exist reads as zeros. */
PSD_API int psd_get(psd_table *table, const uint64_t *keys, size_t count, float *weights,
                    float *state, bool *found);

/* Writes whole rows, with fresh optimizer state if `state` is NULL. A repeated key takes its last
 * value. The padding key and non-finite values are refused before anything is written. */
PSD_API int psd_set(psd_table *table, const uint64_t *keys, size_t count, const float *weights,
                    const float *state);

typedef struct psd_rows {
    size_t count;
    const uint64_t *keys;
    const float *weights; /* [count][width] */
    const float *state;   /* [count][state width] */
} psd_rows;

typedef struct psd_scan psd_scan;

/* Streams every row in no fixed order, in constant memory; a writer flushes first. Each batch of
 * rows lives until the next call, and an empty one is the end. */
PSD_API int psd_scan_open(psd_table *table, psd_scan **scan);
PSD_API int psd_scan_next(psd_scan *scan, psd_rows *rows);
PSD_API void psd_scan_close(psd_scan *scan);

/* A hash of all keys, weights and state that depends on neither order nor sharding. */
PSD_API int psd_digest(psd_table *table, uint64_t *digest, uint64_t *rows);

/* ---- Dense parameters: arrays of floats, stored in chunks as the rows of a table ---- */

#define PSD_DENSE_CHUNK 1024 /* floats in a row; a shorter array is one row */

typedef struct psd_dense_spec {
    size_t size;
    size_t count;            /* floats, at most 2^32 */
    psd_optimizer optimizer; /* SGD, Adagrad or Adam */
    const float *initial;    /* in host memory, for chunks that do not exist yet; default zeros */

    /* For a shared or direct client: 0 has the servers run the optimizer on each push. Otherwise it
     * runs here, and the changes are sent every so many steps. */
    uint32_t send_every;
} psd_dense_spec;

/* Opens the array, which a writer creates if absent. An exclusive client must be the only rank. */
PSD_API int psd_dense_open(psd_client *client, const char *name, const psd_dense_spec *spec,
                           psd_table **table);

/* `values` and `gradient` are `count` floats in device memory. Both calls may wait for the stream.
 * Each array is pushed by itself, as soon as its gradient is ready. `options` may be NULL. */
PSD_API int psd_dense_pull(psd_table *table, float *values, psd_stream stream);
PSD_API int psd_dense_push(psd_table *table, const float *gradient, const psd_push_options *options,
                           psd_stream stream);

/* ---- Checkpoints ---- */

/* Saves the whole job as of the last psd_step, and returns once it is durable. Every exclusive
 * rank calls it, before any further push; in the other modes, any one trainer does.
 * A named checkpoint stays until it is dropped; `name` may be NULL. */
PSD_API int psd_checkpoint(psd_client *client, const char *name);

/* The same in two halves. Training may go on after the first, while the disks write. The second
 * reports how the last checkpoint ended, an automatic one too; a failure that nobody has waited
 * for is returned by a later psd_step or psd_checkpoint_begin, having done its own job. */
PSD_API int psd_checkpoint_begin(psd_client *client, const char *name);
PSD_API int psd_checkpoint_wait(psd_client *client);

/* Whether the coming psd_step may cut an automatic checkpoint. A caller whose state is costly to
 * gather can pass it only then, and repeat the step with it before psd_checkpoint and psd_close. */
PSD_API int psd_checkpoint_due(psd_client *client, bool *due);

typedef struct psd_checkpoint_info {
    const char *id;   /* 16 hex digits, accepted wherever a name is */
    const char *name; /* empty if it has none */
    uint64_t step;
    int64_t time;   /* seconds since 1970 */
    uint64_t rows;  /* in all its tables */
    uint64_t bytes; /* that were written for it */
    uint32_t tables, ranks;
    bool latest;  /* the job resumes from this one */
    bool damaged; /* its commit record cannot be read; only id, time and latest are known */
} psd_checkpoint_info;

/* Visits the job's checkpoints, oldest first. */
PSD_API int psd_checkpoint_list(psd_client *client,
                                int (*visit)(void *, const psd_checkpoint_info *), void *context);

/* Takes the job back to a checkpoint (NULL: the latest), with its tables, step and state, and
 * empties the caches. The client is the job's only rank. The handle of a table that the checkpoint
 * lacks ends as if dropped. Later named checkpoints stay. */
PSD_API int psd_checkpoint_restore(psd_client *client, const char *name);

/* Gives a table of a fork another optimizer, with fresh state and a push count of zero. */
typedef struct psd_fork_change {
    const char *table; /* NULL: every table */
    psd_optimizer optimizer;
} psd_fork_change;

/* Makes a new job from a checkpoint (NULL: the latest). It copies no rows on disk. */
PSD_API int psd_checkpoint_fork(psd_client *client, const char *name, const char *job,
                                const psd_fork_change *changes, size_t change_count);

/* The latest checkpoint only loses its name, since the job stands on it. */
PSD_API int psd_checkpoint_drop(psd_client *client, const char *name);

/* ---- Statistics ---- */

#define PSD_SWAP_STATS(X, swap)                                                                    \
    X(swap##_rows, "rows moved")                                                                   \
    X(swap##_bytes, "their bytes")                                                                 \
    X(swap##_ns, "time of the transfers that they were part of")

#define PSD_STATS(X)                                                                               \
    X(batches, "batches whose rows were brought to the device")                                    \
    X(keys, "keys in them")                                                                        \
    X(distinct_keys, "distinct keys, summed over batches")                                         \
    X(device_hits, "distinct keys found in the device cache")                                      \
    X(host_hits, "distinct keys found in the host cache")                                          \
    X(new_rows, "distinct keys found nowhere")                                                     \
    PSD_SWAP_STATS(X, host_to_device)                                                              \
    PSD_SWAP_STATS(X, device_to_host)                                                              \
    PSD_SWAP_STATS(X, server_to_host)                                                              \
    PSD_SWAP_STATS(X, host_to_server)                                                              \
    X(relayed_rows, "device misses that the CPU traded, so as not to slow the GPU")                \
    X(device_evictions, "rows that lost their device place")                                       \
    X(host_evictions, "rows that lost their host place")                                           \
    X(skipped_rows, "updates skipped for a non-finite gradient")                                   \
    X(plan_ns, "time to group keys and probe the device cache")                                    \
    X(evict_ns, "time to choose device victims")                                                   \
    X(host_index_ns, "time in the host cache's index")                                             \
    X(wait_ns, "time that pulls and pushes waited for rows")                                       \
    X(pinned_tickets, "tickets that pin rows now")                                                 \
    X(device_rows, "rows in the device cache now")                                                 \
    X(host_rows, "rows in the host cache now")                                                     \
    X(device_bytes, "device memory of this table's rows and index")                                \
    X(host_bytes, "host memory of this table's rows and index")                                    \
    X(client_device_bytes, "device memory of all tables, with scratch")                            \
    X(client_host_bytes, "host memory of all tables, with scratch")                                \
    X(device_budget_bytes, "the client's device budget")                                           \
    X(host_budget_bytes, "the client's host budget")                                               \
    X(device_start_ns, "time that the device took to start")

/* Counters run from the opening of the table. */
typedef struct psd_stats {
    size_t size;
#define PSD_STAT_FIELD(name, help) uint64_t name;
    PSD_STATS(PSD_STAT_FIELD)
#undef PSD_STAT_FIELD
    double device_hit_rate; /* device_hits / distinct_keys */
    double host_hit_rate;   /* host_hits / (distinct_keys - device_hits) */
} psd_stats;

PSD_API int psd_table_stats(psd_table *table, psd_stats *stats);

/* Values and gradients are absolute. A rate is what a weight's next step is scaled by. */
typedef struct psd_summary {
    size_t size;
    uint64_t weights; /* counted; a CTR row's show, click and absent vector are not */
    double mean_value, max_value;
    double mean_gradient, max_gradient;
    double min_rate, mean_rate, max_rate;
} psd_summary;

/* Scans the whole table. `gradient` is any `count` floats, in host or device memory, such as those
 * of the coming push; `count` may be 0. */
PSD_API int psd_table_summarize(psd_table *table, const float *gradient, size_t count,
                                psd_stream stream, psd_summary *summary);

#ifdef __cplusplus
}
#endif

#endif
