/* admin.h: what psctl needs beyond psd.h. It is not installed, and only psd_static has it.
 *
 * Three kinds of handle serve an operator:
 * - psd_admin, for servers, jobs and checkpoints. It holds no lease and loads nothing.
 * - A read-only psd_client, from psd_open, for the tables and rows of a checkpoint or a live job.
 * - An editor, from psd_admin_edit, for create, clone, rename, drop, load and shrink.
 *
 * A visitor's argument lives until it returns. Anything but zero ends the walk and is returned. */
#ifndef PSD_CLIENT_ADMIN_H
#define PSD_CLIENT_ADMIN_H

#include "proto/keys.h"
#include "psd.h"
#include "server/server.h"

/* ---- Keys ---- */

/* Writes a new key to a new file that only its owner can read; PSD_EEXIST if there is one.
 * A server takes several files, or their lines joined in one. */
int psd_admin_keygen(psd_role role, const char *path);

/* ---- Servers ---- */

typedef struct psd_server_status {
    const char *address;
    int code; /* if negative, `error` says why and the rest is zero */
    const char *error;
    const char *version;
    uint64_t cluster;       /* 0 until it joins one */
    uint32_t index, count;  /* its place in the cluster */
    psd_server_stats stats; /* counters, gauges and uptime_s; no latencies, tables or jobs */
    uint64_t rows;          /* of all jobs */
} psd_server_status;

/* Asks each listed server by itself, so the list may be partial and some may be down. */
int psd_admin_status(const psd_options *options, int (*visit)(void *, const psd_server_status *),
                     void *context);

/* ---- Jobs and checkpoints ---- */

typedef struct psd_admin psd_admin;

/* Uses servers, job, key_file, timeout_ms and interrupted. The job need not exist. */
int psd_admin_open(const psd_options *options, psd_admin **admin);
void psd_admin_close(psd_admin *admin);

typedef struct psd_job_info {
    const char *name;
    uint64_t step;            /* the last that a trainer reported, or the checkpoint's */
    uint64_t checkpoint_step; /* of the last checkpoint */
    int64_t checkpoint_time;  /* seconds since 1970; 0 without a checkpoint */
    uint32_t tables, checkpoints, writers, readers;
} psd_job_info;

int psd_admin_jobs(psd_admin *admin, int (*visit)(void *, const psd_job_info *), void *context);

typedef struct psd_client_info {
    const char *job;
    const char *who;   /* program, pid and host, as the client gave them */
    const char *state; /* "active", "closed" (other ranks have yet to) or "expired" */
    psd_mode mode;
    uint32_t rank, ranks;
    uint64_t step;
    double age_s, silent_s; /* since it opened, and since it was last heard */
} psd_client_info;

/* The clients of all jobs. */
int psd_admin_clients(psd_admin *admin, int (*visit)(void *, const psd_client_info *),
                      void *context);

/* These mirror psd_checkpoint_*. `checkpoint` is a name or an id; NULL is the latest. Restoring
 * and dropping the job are PSD_EBUSY, naming the holder, while a trainer has a lease. */
int psd_admin_checkpoints(psd_admin *admin, int (*visit)(void *, const psd_checkpoint_info *),
                          void *context);
int psd_admin_restore(psd_admin *admin, const char *checkpoint);
int psd_admin_fork(psd_admin *admin, const char *checkpoint, const char *job,
                   const psd_fork_change *changes, size_t change_count);
int psd_admin_drop_checkpoint(psd_admin *admin, const char *checkpoint);
int psd_admin_drop_job(psd_admin *admin);

/* Has every server read back all that the checkpoint needs. `bytes` may be NULL. */
int psd_admin_verify(psd_admin *admin, const char *checkpoint, uint64_t *bytes);

/* ---- Exported checkpoints ---- */

/* Called now and then with the rows done and the rows in all. It may be NULL. */
typedef void psd_progress(void *context, uint64_t rows, uint64_t total_rows);

/* Writes options->checkpoint of options->job into a folder that is new or empty. */
int psd_admin_export(const psd_options *options, const char *folder, psd_progress *progress,
                     void *context);

/* Makes options->job, which must have no tables, a copy of the folder's checkpoint. */
int psd_admin_import(const psd_options *options, const char *folder, psd_progress *progress,
                     void *context);

/* Reads back an exported folder, with no server. The visitor, if any, then gets its checkpoint. */
int psd_admin_verify_folder(const char *folder, int (*visit)(void *, const psd_checkpoint_info *),
                            void *context);

/* ---- Editing a job ---- */

/* Opens options->job as its only writer, on the CPU: PSD_EBUSY, naming the holder, under a
 * trainer. psd_table_create, _clone, _rename and _drop work on it. psd_close commits all changes
 * as one checkpoint that keeps the job's step and state; psd_abandon, or a crash, undoes them. */
int psd_admin_edit(const psd_options *options, psd_client **editor);

/* Writes rows straight to the servers, on the editor's threads; give it some MB at a time.
 * rows->state may be NULL, for fresh state. A repeated key takes its last value. The padding key
 * and non-finite values are refused. `unseen` may be NULL, or holds the steps since each row's
 * last push. */
int psd_admin_load(psd_table *table, const psd_rows *rows, const uint32_t *unseen);

/* Deletes rows. An absent key is no error. */
int psd_admin_delete(psd_table *table, const uint64_t *keys, size_t count);

typedef struct psd_shrink_rule {
    bool expire; /* delete rows whose last push is more than max_unseen steps ago */
    uint32_t max_unseen;
    bool decay;        /* CTR only: multiply show and click by decay_rate, */
    double decay_rate; /* and then delete rows that score below delete_threshold */
    double delete_threshold;
} psd_shrink_rule;

int psd_admin_shrink(psd_table *table, const psd_shrink_rule *rule, uint64_t *deleted,
                     uint64_t *kept);

/* ---- Reading ---- */

/* The checkpoint that a client reads or started from; PSD_ENOTFOUND if there is none. Its strings
 * live as long as the client. `rows` and `bytes` are not filled. */
int psd_admin_checkpoint_of(psd_client *client, psd_checkpoint_info *info);

/* Like psd_scan_open, but only for rows that differ from checkpoint `since` of the same job. */
int psd_admin_scan_since(psd_table *table, const char *since, psd_scan **scan);

typedef struct psd_changes {
    psd_rows rows;
    const uint32_t *unseen; /* for each row, the steps since its last push */
    size_t deleted_count;
    const uint64_t *deleted;
} psd_changes;

/* psd_scan_next with more detail, for either kind of scan. Both counts are zero at the end. */
int psd_admin_scan_next(psd_scan *scan, psd_changes *changes);

/* The key_add of each slot in the last batch that trained the table; none if all were zero.
 * `constants` has room for PSD_MAX_SLOTS. Checkpoints keep them, and an editor may set them. */
int psd_admin_slot_constants(psd_table *table, uint64_t *constants, size_t *count);
int psd_admin_set_slot_constants(psd_table *table, const uint64_t *constants, size_t count);

typedef struct psd_share {
    const char *address;
    uint32_t partitions;
    uint64_t rows, bytes;
} psd_share;

/* Each server's share of a table. */
int psd_admin_shares(psd_table *table, int (*visit)(void *, const psd_share *), void *context);

#endif
