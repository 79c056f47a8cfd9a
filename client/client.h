/* client.h: what the files of the client share.
 *
 * Public calls take turns under `lock`, except psd_prefetch. Besides the callers there are the
 * cache's threads, which move rows; a heartbeat; and, while a checkpoint is written, its follower.
 */
#ifndef PSD_CLIENT_CLIENT_H
#define PSD_CLIENT_CLIENT_H

#include "cache/cache.h"
#include "client/admin.h"
#include "client/cluster.h"
#include "core/hash.h"
#include "proto/keymap.h"
#include "server/archive.h"

struct psd_admin {
    psd_cluster cluster;
};

/* How a table's rows are kept in step with other clients'. A dense array's may differ from its
 * client's. */
typedef struct psd_sharing {
    psd_mode mode;
    uint32_t staleness;
} psd_sharing;

struct psd_table {
    psd_table *next;
    psd_client *client;
    psd_cache_table *cache; /* NULL once the table is gone; its handle stays */
    uint64_t id;
    psd_layout layout; /* unlike the spec, these two never change, so any thread may read them */
    uint32_t row_bytes;
    char name[PSD_MAX_NAME + 1];
    psd_table_spec spec;
    _Atomic uint64_t pushes;
    uint64_t skipped; /* that the caller has been told of */
    pthread_mutex_t constants_lock;
    psd_buffer constants;
    psd_table_spec pushed_spec; /* these are as of the last push, and under that lock too */
    uint64_t pushed_number, pushed_step;

    psd_sharing sharing;
    psd_keymap bases; /* shared: each fetched row as it was, or as it was last sent */
    _Atomic size_t base_bytes;
    uint32_t age;          /* shared: steps since the caches were emptied */
    uint64_t refreshed_ns; /* live: when they were */
    bool pulled;           /* direct and synchronous: they hold rows */
    bool staged;           /* synchronous: it was pushed in this step */

    size_t dense_count;      /* 0 unless it was opened as a dense array */
    psd_ticket dense_ticket; /* or 0 */
    void *dense_memory;      /* on the device: the chunks' keys, and then room for two chunks */
};

/* A thread in the background. */
typedef struct psd_helper {
    pthread_t thread;
    bool started;
    atomic_bool cancel;
    psd_channel *channels;
} psd_helper;

struct psd_client {
    unsigned forks; /* of the process that opened it */
    pthread_mutex_t lock;
    psd_cluster cluster;
    uint32_t rank, ranks; /* of its slice, which in a mode that shares is everything */
    uint32_t interval_ms;
    psd_sharing sharing;
    uint32_t turn, turns; /* its rank in the job */
    uint32_t max_age_ms;
    uint64_t meetings, passes;
    uint64_t base_budget;
    _Atomic uint64_t base_bytes; /* of all tables' bases */
    bool warm_start;
    psd_pool *pool;
    psd_cache *cache;
    psd_table *tables;
    PsdCommit *origin; /* the checkpoint that it started from */
    char origin_id[PSD_ID_BYTES];

    /* Rows on their way, under transfer_lock. */
    pthread_mutex_t transfer_lock;
    psd_channel *lanes;
    size_t lanes_each;                /* to a server */
    uint32_t lane_of[PSD_PARTITIONS]; /* UINT32_MAX for another rank's */
    uint16_t by_lane[PSD_PARTITIONS]; /* the partitions, in the order of that */
    psd_buffer routes, jobs;
    bool discarding; /* the caches hold rows from before a restore */

    psd_buffer state;
    const PsdCommit *imported; /* gives the sizes of several ranks' states in `state` */
    bool changed;              /* since the last checkpoint */
    bool stepped;              /* it has called psd_step */
    bool pushed;               /* since then */
    bool uneven;               /* it started from rows that are not all of one step */
    bool refused;              /* its first step did not continue the job's */
    uint64_t arrivals;

    /* Shared with the helpers. */
    pthread_mutex_t shared_lock;
    pthread_cond_t shared_changed;
    uint64_t step;
    bool advanced;              /* it has completed a step */
    uint64_t plan, bid, target; /* of the next automatic checkpoint; see server/round.c */
    uint64_t last_plan;
    atomic_bool lost; /* nothing more can be done, for this reason: */
    psd_error loss;
    atomic_bool saving;
    uint64_t draft; /* the id of the checkpoint that this client leads, or 0 */
    psd_error save_error;
    uint32_t lease_ms;
    psd_helper heart, follower;
};

/* These refuse NULL, a forked child and a table that is gone. They guard what a caller needs to
 * wind down after the job is lost, such as releasing tickets. */
int psd_client_check_handle(psd_client *client);
int psd_table_check_handle(psd_table *table);

/* These also refuse a client that has lost its job. */
int psd_client_check(psd_client *client);
int psd_table_check(psd_table *table);
int psd_check_writer(const psd_client *client);
unsigned psd_forks(void);

/* Returns `code`. PSD_ESTALE is for good, and every later call gets it. */
int psd_client_note(psd_client *client, int code);

/* Returns `code`, and makes any failure one for good. */
int psd_client_lose(psd_client *client, int code);

static inline bool psd_mode_shares(psd_mode mode)
{
    return mode >= PSD_MODE_SHARED;
}

/* The body of a public call: runs `expression` in turn, once `check` has passed. */
#define PSD_IN_TURN(check, client, expression)                                                     \
    PSD_TRY(check);                                                                                \
    pthread_mutex_lock(&(client)->lock);                                                           \
    int psd_turn_rc = psd_client_note(client, expression);                                         \
    pthread_mutex_unlock(&(client)->lock);                                                         \
    return psd_turn_rc
#define PSD_CLIENT_CALL(client, expression)                                                        \
    PSD_IN_TURN(psd_client_check(client), client, expression)
#define PSD_TABLE_CALL(table, expression)                                                          \
    PSD_IN_TURN(psd_table_check(table), (table)->client, expression)

#define psd_require(pointer) ((pointer) ? 0 : psd_fail(PSD_EINVAL, "`%s` is NULL", #pointer))
#define psd_check_size(pointer)                                                                    \
    ((pointer) && (pointer)->size == sizeof *(pointer)                                             \
         ? 0                                                                                       \
         : psd_fail(PSD_EINVAL, "`%s` must be given, with its `size` set to its sizeof",           \
                    #pointer))

/* ---- lease.c ---- */

/* Takes a lease, has the servers load the job, and starts the heartbeat. */
int psd_lease_take(psd_client *client, const char *checkpoint);

/* Gives the job up without saving, as far as the servers can be reached soon. */
void psd_lease_drop(psd_client *client);
void psd_helper_stop(psd_client *client, psd_helper *helper);

/* The plan whose target is `step`, or 0. It waits if the ranks have yet to agree. */
int psd_plan_at(psd_client *client, uint64_t step, uint64_t *plan);

/* ---- checkpoint.c. These are called in turn. ---- */

/* With `plan`, an automatic checkpoint. */
int psd_round_begin(psd_client *client, const char *name, uint64_t plan, bool closing);
int psd_round_wait(psd_client *client);

/* The failure of a checkpoint that has ended unnoticed, once. */
int psd_round_news(psd_client *client);

/* ---- history.c ---- */

/* Passes on the reply to a request that changed a job's commit records. Servers prune and merge. */
int psd_settle(psd_channel *channels, const PsdReply *reply);

/* The reply, with its checked commit, stays in the first control channel. All ranks' states are
 * appended to `states`, unless it is NULL. */
int psd_lookup(psd_cluster *cluster, const char *name, psd_buffer *states);
psd_checkpoint_info psd_checkpoint_info_of(const PsdCheckpointEntry *entry, char id[PSD_ID_BYTES]);

/* ---- store.c ---- */

int psd_store_open(psd_client *client, uint32_t threads);
int psd_store_exchange(void *table, const psd_row_list *writes, const psd_row_list *fetches,
                       bool *found);

/* The same, with the merge and whatever it needs in `how`. */
int psd_store_merge(const psd_table *table, const PsdRequest *how, const psd_row_list *writes,
                    const psd_row_list *fetches, bool *found);

/* PSD_EINVAL for a key of another rank. */
int psd_check_slice(const psd_client *client, uint64_t key);

/* ---- write.c ---- */

/* Writes entries past the caches, which it empties. */
int psd_store_entries(psd_table *table, const psd_buffer *entries);

/* The same for rows that it checks, with REPLACE or IF_ABSENT. */
int psd_store_rows(psd_table *table, const psd_rows *rows, PsdMerge merge);

/* The same, with row i last pushed unseen[i] steps before `step`; `unseen` may be NULL. */
int psd_store_aged_rows(psd_table *table, const psd_rows *rows, PsdMerge merge, uint64_t step,
                        const uint32_t *unseen);

/* ---- share.c and meeting.c. These are called in turn. ---- */

int psd_share_check(const char *name, const psd_table_spec *spec, psd_sharing sharing);
psd_store psd_share_store(psd_table *table);
void psd_share_end(psd_table *table);

/* Empties the caches if their rows are too old to be read. */
int psd_share_freshen(psd_table *table);
int psd_share_push(psd_table *table, const psd_gradient *gradients, size_t count, psd_update update,
                   psd_stream stream);

/* What the end of a step, or of a pass, asks of a client that shares its job. */
int psd_share_step(psd_client *client, uint64_t step);
int psd_meet(psd_client *client, uint64_t step);
int psd_meet_after_pass(psd_client *client);

/* ---- table.c, step.c and scan.c. These are called in turn. ---- */

int psd_table_open_as(psd_client *client, const char *name, const psd_table_spec *spec,
                      psd_sharing sharing, psd_table **table);
int psd_table_pull(psd_table *table, psd_ticket ticket, const psd_matrix *outputs,
                   psd_stream stream);
int psd_table_push(psd_table *table, const psd_gradient *gradients, size_t count,
                   const psd_push_options *options, psd_stream stream);

/* Takes the name, the rates, the push count and the slot constants. */
int psd_table_adopt(psd_table *table, const PsdTable *record);
void psd_table_end(psd_table *table);
int psd_table_set_constants(psd_table *table, const uint64_t *constants, size_t count);

/* Leaves each server's rows and bytes in its control channel. */
int psd_table_count(psd_client *client, uint64_t table, uint64_t *rows, uint64_t *bytes);

/* PSD_ENONFINITE, once, if updates of any table have been skipped. */
int psd_report_skipped(psd_client *client);

/* The next entries of a scan, unadmitted ones and deletions included; none at the end. */
int psd_scan_entries(psd_scan *scan, const uint8_t **entries, size_t *count);

#endif
