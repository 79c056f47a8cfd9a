/* job.h: a job's rows on one server, live and as of checkpoints. */
#ifndef PSD_SERVER_JOB_H
#define PSD_SERVER_JOB_H

#include "server/request.h"

struct psd_job {
    psd_job *next;
    psd_server *server;
    char name[PSD_MAX_NAME + 1];

    /* Held by whatever loads, cuts or changes the set of tables, and guards the saver. */
    pthread_mutex_t control;
    psd_task saver;
    atomic_bool cancel;

    /* Shared by requests for rows, and exclusive to change what follows. */
    pthread_rwlock_t gate;
    uint64_t epoch; /* of the writers that may write; 0 for none */
    uint64_t fence; /* no lower epoch may load */
    psd_rowset **sets;
    size_t set_count;
    PsdStream **streams;
    size_t n_streams;
    uint64_t applied; /* the last synchronous step's meeting */

    pthread_mutex_t stage_lock; /* taken with the gate shared */
    PsdStage **stages;          /* by rank, and then by arrival */
    size_t n_stages;

    _Atomic uint64_t held_until_ns; /* writes wait, for a cut */

    /* The fingerprint of `image` while the rows equal it. A writer zeroes it before it writes. */
    _Atomic uint64_t pristine;

    /* Under the server's lock. */
    PsdCommit *image; /* the parts last loaded or written, committed or not; NULL for none */
    psd_chain_shape shape;
    bool saving;
    PsdPart saved; /* the last cut; it has a seal once it is durable */
    psd_error save_error;
    uint64_t head, head_step; /* the last checkpoint that this server was told of */
};

psd_job *psd_job_find(psd_server *server, const char *name);

/* Finds it or adds it. */
int psd_job_get(psd_server *server, const char *name, psd_job **job);
psd_job *psd_jobs_first(psd_server *server);
void psd_jobs_free(psd_server *server);

/* Makes the rows those of a checked commit, for writers of `epoch`; 0 admits none. */
int psd_job_load(psd_job *job, const PsdCommit *commit, uint64_t epoch);

/* These three need the gate. The second is PSD_ESTALE if the session's epoch has passed. */
psd_rowset *psd_job_rowset(const psd_job *job, uint64_t table);
int psd_job_check_epoch(const psd_session *session);
int psd_job_writable(const psd_session *session, uint64_t table, psd_rowset **set);

/* Makes room in `sets` for more, with the gate held exclusively. */
int psd_job_make_room(psd_job *job, size_t more);

/* Runs `change` with `control` and the gate held, if the session's epoch is the job's. */
int psd_job_exclusively(psd_call *call, psd_handler *change);

/* Names the parts that a commit has for these partitions. It is above 1. */
uint64_t psd_fingerprint(const PsdCommit *commit, uint32_t first, uint32_t end);

/* psd_image_open, kept apart from pruning. */
int psd_image_open_safely(psd_server *server, const PsdCommit *commit, uint32_t first, uint32_t end,
                          psd_image **image);

/* Loads partitions first up to end of each table, on several threads; all or none. */
int psd_rowsets_load(psd_server *server, const psd_image *image, PsdTable *const *tables,
                     size_t count, uint32_t first, uint32_t end, psd_rowset **sets);

/* ---- runs.c ---- */

typedef struct psd_runs {
    /* Gets a few partitions of one table. After a failure, the rest are passed by. */
    int (*visit)(void *context, size_t table, uint32_t first, uint32_t end);
    void *context;
    size_t tables;
    uint32_t first, end;
    uint64_t bytes;   /* roughly, of all the work */
    uint32_t threads; /* at most */
} psd_runs;

int psd_runs_visit(const psd_runs *runs);

/* ---- data.c ---- */

/* Where a table's rows are: in `set`, or else in the session's view. */
typedef struct psd_source {
    psd_rowset *set;
    const PsdTable *table;
} psd_source;

/* Calls `use` on the requested table, and again if a writer came between. */
int psd_with_source(psd_call *call, int (*use)(psd_call *, psd_source));

/* ---- merge.c. All need the gate. ---- */

/* Merges the request's entries, which are in the session's order. */
int psd_merge(psd_call *call, psd_rowset *set);
int psd_stage_add(psd_job *job, const PsdStage *stage);
void psd_stages_clear(psd_job *job);

/* ---- save.c. Both need `control`. ---- */

/* Cuts, which also needs the gate, and starts to write part `id`. */
int psd_save_start(psd_job *job, uint64_t id);

/* Waits for the save in progress, if any, and returns how the last one ended. */
int psd_save_join(psd_job *job);

/* ---- upkeep.c ---- */

/* The file that tells this server, at its start, what to load. */
void psd_head_name(const char *job, char name[PSD_FILE_NAME_BYTES]);
#define PSD_HEAD_SUFFIX ".head"

/* Removes the temporary files that an earlier run left. */
int psd_sweep(psd_server *server);
void psd_merger_join(psd_server *server);

/* ---- view.c: a checkpoint, opened for readers and shared among them ---- */

struct psd_view {
    psd_view *next;
    psd_server *server;
    unsigned holders;
    uint64_t key, fingerprint;
    uint32_t first, end;
    PsdCommit *commit;
    psd_image *image;
    _Atomic uint64_t peeks;
    pthread_mutex_t lock;
    _Atomic(psd_rowset *) sets[]; /* for each table, once it has been read by key */
};

/* Checks a request's commit and partitions. */
int psd_check_share(const psd_server *server, const PsdRequest *request);
int psd_view_open(psd_server *server, const PsdCommit *commit, uint32_t first, uint32_t end,
                  psd_view **view);
void psd_view_release(psd_view *view);

/* A whole table of the view, which lives as long as the view, for a request of this many keys.
 * The first few keys get NULL instead: it is cheaper to load just their partitions. */
int psd_view_rowset(psd_view *view, const PsdTable *table, size_t keys, bool may_block,
                    psd_rowset **set);

#endif
