#include "server/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/hash.h"

psd_job *psd_jobs_first(psd_server *server)
{
    pthread_mutex_lock(&server->lock);
    psd_job *job = server->jobs;
    pthread_mutex_unlock(&server->lock);
    return job;
}

static psd_job *find_from(psd_job *job, const char *name)
{
    while (job && strcmp(job->name, name))
        job = job->next;
    return job;
}

psd_job *psd_job_find(psd_server *server, const char *name)
{
    return find_from(psd_jobs_first(server), name);
}

static int add_locked(psd_server *server, const char *name, psd_job **out)
{
    if (server->job_count == PSD_MAX_JOBS)
        return psd_fail(PSD_EFULL, "it has its limit of %d jobs", PSD_MAX_JOBS);
    psd_job *job = calloc(1, sizeof *job);
    if (!job)
        return psd_no_memory();
    job->server = server;
    job->next = server->jobs;
    (void)snprintf(job->name, sizeof job->name, "%s", name);
    psd_part__init(&job->saved);
    pthread_rwlockattr_t kind;
    pthread_rwlockattr_init(&kind);
    pthread_rwlockattr_setkind_np(&kind, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&job->gate, &kind);
    pthread_mutex_init(&job->control, NULL);
    pthread_mutex_init(&job->stage_lock, NULL);
    server->job_count++;
    *out = server->jobs = job;
    return 0;
}

int psd_job_get(psd_server *server, const char *name, psd_job **job)
{
    pthread_mutex_lock(&server->lock);
    *job = find_from(server->jobs, name);
    int rc = *job ? 0 : add_locked(server, name, job);
    pthread_mutex_unlock(&server->lock);
    return rc;
}

/* Takes over `image`, which may be NULL. */
static void set_image(psd_job *job, PsdCommit *image, psd_chain_shape shape)
{
    psd_server *server = job->server;
    pthread_mutex_lock(&server->lock);
    psd_message_free(job->image);
    job->image = image;
    job->shape = shape;
    pthread_mutex_unlock(&server->lock);
    job->pristine = image ? psd_fingerprint(image, server->first, server->end) : 0;
}

static void drop_rows(psd_job *job)
{
    set_image(job, NULL, (psd_chain_shape){0});
    while (job->set_count)
        psd_rowset_release(job->sets[--job->set_count]);
}

/* Refuses the writers of every epoch below `fence`, and ends their save. */
static void fence_off(psd_job *job, uint64_t fence)
{
    job->fence = fence;
    job->epoch = 0;
    job->applied = 0;
    PSD_CLEAR(job, streams);
    psd_stages_clear(job);
    job->cancel = true;
    psd_save_join(job);
    job->cancel = false;
}

void psd_jobs_free(psd_server *server)
{
    for (psd_job *job = server->jobs, *next; job; job = next) {
        next = job->next;
        fence_off(job, 0);
        drop_rows(job);
        free(job->sets);
        pthread_rwlock_destroy(&job->gate);
        pthread_mutex_destroy(&job->control);
        pthread_mutex_destroy(&job->stage_lock);
        free(job);
    }
}

static void lock_job(psd_job *job)
{
    pthread_mutex_lock(&job->control);
    pthread_rwlock_wrlock(&job->gate);
}

static void unlock_job(psd_job *job)
{
    pthread_rwlock_unlock(&job->gate);
    pthread_mutex_unlock(&job->control);
}

psd_rowset *psd_job_rowset(const psd_job *job, uint64_t table)
{
    for (size_t i = 0; i < job->set_count; i++)
        if (psd_rowset_table(job->sets[i])->id == table)
            return job->sets[i];
    return NULL;
}

int psd_job_make_room(psd_job *job, size_t more)
{
    psd_rowset **sets = realloc(job->sets, (job->set_count + more + 1) * sizeof *sets);
    job->sets = sets ? sets : job->sets;
    return sets ? 0 : psd_no_memory();
}

static int superseded(const psd_job *job)
{
    return psd_fail(PSD_ESTALE, "job \"%s\" was taken over, or went back to a checkpoint",
                    job->name);
}

int psd_job_check_epoch(const psd_session *session)
{
    return session->epoch && session->job->epoch == session->epoch ? 0 : superseded(session->job);
}

int psd_job_writable(const psd_session *session, uint64_t table, psd_rowset **set)
{
    PSD_TRY(psd_job_check_epoch(session));
    *set = psd_job_rowset(session->job, table);
    return *set ? 0 : psd_fail(PSD_ENOTFOUND, "the table has been dropped");
}

int psd_job_exclusively(psd_call *call, psd_handler *change)
{
    lock_job(call->session->job);
    int rc = psd_job_check_epoch(call->session);
    if (rc == 0)
        rc = change(call);
    unlock_job(call->session->job);
    return rc;
}

/* ---- Loading ---- */

uint64_t psd_fingerprint(const PsdCommit *commit, uint32_t first, uint32_t end)
{
    uint64_t hash = psd_key_hash((uint64_t)first << 32 | end);
    for (size_t i = 0; i < commit->n_parts; i++)
        if (commit->parts[i]->first < end && first < commit->parts[i]->end)
            hash = psd_key_hash(psd_key_hash(hash ^ commit->parts[i]->id) ^ commit->parts[i]->seal);
    return hash | 2;
}

int psd_image_open_safely(psd_server *server, const PsdCommit *commit, uint32_t first, uint32_t end,
                          psd_image **image)
{
    pthread_mutex_lock(&server->files_lock);
    int rc = psd_image_open(&server->checkpoints, commit, first, end, image);
    pthread_mutex_unlock(&server->files_lock);
    return rc;
}

typedef struct loading {
    psd_server *server;
    const psd_image *image;
    psd_rowset **sets;
} loading;

static int load_run(void *context, size_t table, uint32_t first, uint32_t end)
{
    const loading *load = context;
    PSD_TRY(psd_check_running(load->server));
    for (uint32_t partition = first; partition < end; partition++)
        PSD_TRY(psd_partition_load(load->sets[table], load->image, partition, "loading"));
    return 0;
}

int psd_rowsets_load(psd_server *server, const psd_image *image, PsdTable *const *tables,
                     size_t count, uint32_t first, uint32_t end, psd_rowset **sets)
{
    psd_runs runs = {load_run, &(loading){server, image, sets},   0, first,
                     end,      .threads = server->options.threads};
    int rc = 0;
    while (runs.tables < count &&
           (rc = psd_rowset_open(tables[runs.tables], &server->memory, &sets[runs.tables])) == 0) {
        uint64_t records = psd_image_tally(image, tables[runs.tables], first).records;
        runs.bytes += records * (end - first) * psd_rowset_row_bytes(sets[runs.tables++]);
    }
    if (rc == 0)
        rc = psd_runs_visit(&runs);
    for (size_t i = 0; rc < 0 && i < runs.tables; i++) {
        psd_rowset_release(sets[i]);
        sets[i] = NULL;
    }
    return rc;
}

static bool holds_already(const psd_job *job, const PsdCommit *commit)
{
    if (job->pristine != psd_fingerprint(commit, job->server->first, job->server->end) ||
        job->set_count != commit->n_tables)
        return false;
    for (size_t i = 0; i < commit->n_tables; i++) {
        const psd_rowset *set = psd_job_rowset(job, commit->tables[i]->id);
        if (!set || psd_rowset_table(set)->lineage != commit->tables[i]->lineage)
            return false;
    }
    return true;
}

static int reload(psd_job *job, const PsdCommit *commit)
{
    psd_server *server = job->server;
    uint64_t started = psd_now_ns();
    psd_image *image;
    PsdCommit *copy;
    drop_rows(job);
    PSD_TRY(psd_job_make_room(job, commit->n_tables));
    PSD_TRY(psd_image_open_safely(server, commit, server->first, server->end, &image));
    int rc = psd_rowsets_load(server, image, commit->tables, commit->n_tables, server->first,
                              server->end, job->sets);
    job->set_count = rc == 0 ? commit->n_tables : 0;
    if (rc == 0 && (rc = psd_message_copy(commit, &copy)) == 0)
        set_image(job, copy, psd_image_shape(image, commit));
    else
        drop_rows(job);
    psd_image_close(image);
    if (rc == 0 && commit->n_tables)
        psd_log(server, PSD_LOG_INFO, "job \"%s\": loaded %zu tables in %.3f s", job->name,
                commit->n_tables, (double)(psd_now_ns() - started) / 1e9);
    return rc;
}

int psd_job_load(psd_job *job, const PsdCommit *commit, uint64_t epoch)
{
    psd_clock_observe(job->server, PSD_MAX(epoch, commit->id));
    lock_job(job);
    int rc = epoch < job->fence ? superseded(job) : 0;
    if (rc == 0 && (!epoch || epoch != job->epoch)) {
        fence_off(job, epoch);
        rc = holds_already(job, commit) ? 0 : reload(job, commit);
        job->epoch = rc == 0 ? epoch : 0;
    }
    unlock_job(job);
    return rc;
}

int psd_serve_load(psd_call *call)
{
    const PsdRequest *request = call->request;
    psd_job *job;
    PSD_TRY(psd_commit_check(request->commit));
    PSD_TRY(psd_job_get(call->server, request->job, &job));
    int rc = psd_job_load(job, request->commit, request->epoch);
    if (rc == 0 || rc == PSD_ESTALE)
        return rc;
    return psd_fail(rc, "cannot load job \"%s\" at step %" PRIu64 ": %s", job->name,
                    request->commit->step, psd_last_error());
}

int psd_serve_discard(psd_call *call)
{
    psd_job *job = psd_job_find(call->server, call->request->job);
    if (!job)
        return 0;
    lock_job(job);
    if (job->epoch && job->epoch == call->request->epoch) {
        fence_off(job, job->epoch + 1);
        if (!job->pristine)
            drop_rows(job);
    }
    unlock_job(job);
    return 0;
}
