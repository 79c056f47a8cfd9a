/* save.c: writing a job's part, on a thread of its own, while writers go on.
 *
 * A part's parent is the last part written, whether or not a commit record names that one.
 * A failed save has spent the marks of change, so the next holds every row. */
#include <inttypes.h>
#include <stdlib.h>

#include "server/job.h"

#define BEING_SAVED 1    /* for `pristine`: the rows equal the part in the making */
#define HOLD_MS 2000     /* should the cut never come */
#define FULL_AT_DEPTH 32 /* should merging never get to finish */

typedef struct save {
    psd_job *job;
    PsdCommit *image; /* what the job's image becomes */
    PsdPart parent;
    bool full;
    uint64_t started_ns;
    psd_rowset *sets[];
} save;

/* Takes every partition, even after a failure, so that the rowsets can be cut again. */
static int write_part(save *s, PsdPart *part)
{
    psd_part_writer writer;
    int rc =
        psd_part_begin(&writer, &s->job->server->checkpoints, part, s->full ? NULL : &s->parent);
    for (size_t i = 0; i < s->image->n_tables; i++) {
        for (uint32_t partition = part->first; partition < part->end; partition++) {
            psd_tally tally;
            if (rc == 0 && s->job->cancel)
                rc = psd_fail(PSD_ESTALE, "the job went back to a checkpoint");
            int taken = psd_rowset_take(s->sets[i], partition, rc ? NULL : &writer.entries, &tally);
            if (rc == 0)
                rc = taken ? taken : psd_part_add(&writer, s->image->tables[i], partition, tally);
            part->rows += tally.rows;
        }
        psd_rowset_release(s->sets[i]);
    }
    if (rc == 0 && (rc = psd_part_finish(&writer, part)) == 0)
        rc = psd_file_publish(&writer.file);
    psd_part_end(&writer);
    return rc;
}

static void *run(void *context)
{
    save *s = context;
    psd_job *job = s->job;
    psd_server *server = job->server;
    PsdPart *part = s->image->parts[0];
    int rc = write_part(s, part);
    if (rc == 0) {
        server->counters.saves++;
        server->counters.saved_bytes += part->bytes;
        psd_histogram_add(&server->counters.save, s->started_ns);
        psd_log(server, PSD_LOG_INFO, "job \"%s\": saved %s, %" PRIu64 " bytes, in %.3f s",
                job->name, s->full ? "all rows" : "the changes", part->bytes,
                (double)(psd_now_ns() - s->started_ns) / 1e9);
    } else if (!job->cancel) {
        server->counters.failed_saves++;
        psd_log(server, PSD_LOG_ERROR, "job \"%s\": cannot save: %s", job->name, psd_last_error());
    }
    uint64_t fingerprint = rc ? 0 : psd_fingerprint(s->image, part->first, part->end);
    atomic_compare_exchange_strong(&job->pristine, &(uint64_t){BEING_SAVED}, fingerprint);

    pthread_mutex_lock(&server->lock);
    psd_error_save(&job->save_error, rc);
    job->shape = (psd_chain_shape){.depth = s->full ? 1 : job->shape.depth + 1, .extensible = !rc};
    job->saving = false;
    psd_message_free(rc ? s->image : job->image);
    if (rc == 0) {
        job->saved = *part;
        job->image = s->image;
    }
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->lock);
    free(s);
    return NULL;
}

int psd_save_join(psd_job *job)
{
    if (job->saver_started)
        pthread_join(job->saver, NULL);
    job->saver_started = false;
    return psd_error_raise(&job->save_error);
}

static int describe(psd_job *job, const PsdPart *part, PsdCommit **image)
{
    PsdCommit empty = PSD_COMMIT__INIT;
    empty.job = job->name;
    PSD_TRY(psd_message_copy(&empty, image));
    for (size_t i = 0; i < job->set_count; i++)
        PSD_TRY(PSD_APPEND(*image, tables, psd_rowset_table(job->sets[i])));
    return PSD_APPEND(*image, parts, part);
}

/* An increment of half the rows would soon cost a merge, so it saves nothing. */
static bool mostly_changed(const psd_job *job)
{
    uint64_t changed = 0;
    uint64_t all = 0;
    for (size_t i = 0; i < job->set_count; i++) {
        psd_rowset_totals totals = psd_rowset_count(job->sets[i]);
        changed += totals.changed * psd_rowset_row_bytes(job->sets[i]);
        all += totals.records * psd_rowset_row_bytes(job->sets[i]);
    }
    return 2 * changed >= all;
}

int psd_save_start(psd_job *job, uint64_t id)
{
    psd_server *server = job->server;
    PsdPart part = PSD_PART__INIT;
    part.id = id;
    part.first = server->first;
    part.end = server->end;
    psd_save_join(job);
    save *s = calloc(1, sizeof *s + job->set_count * sizeof s->sets[0]);
    if (!s)
        return psd_no_memory();
    int rc = describe(job, &part, &s->image);
    if (rc < 0) {
        psd_message_free(s->image);
        free(s);
        return rc;
    }
    s->job = job;
    s->started_ns = psd_now_ns();
    s->full = mostly_changed(job);

    pthread_mutex_lock(&server->lock);
    s->full |= !job->shape.extensible || job->shape.depth >= FULL_AT_DEPTH;
    for (size_t i = 0; !s->full && i < job->image->n_parts; i++)
        if (job->image->parts[i]->first == part.first)
            s->parent = *job->image->parts[i];
    job->saved = part;
    job->saving = true;
    pthread_mutex_unlock(&server->lock);

    for (size_t i = 0; i < job->set_count; i++)
        psd_rowset_cut(s->sets[i] = psd_rowset_hold(job->sets[i]), s->full);
    job->pristine = BEING_SAVED;
    job->saver_started = psd_thread_start("psd-save", run, s, &job->saver) == 0;
    if (!job->saver_started)
        run(s);
    return 0;
}

static int cut(psd_call *call)
{
    psd_job *job = call->session->job;
    pthread_mutex_lock(&call->server->lock);
    bool repeated = job->saved.id == call->request->id;
    pthread_mutex_unlock(&call->server->lock);
    psd_clock_observe(call->server, call->request->id);
    return repeated ? 0 : psd_save_start(job, call->request->id);
}

int psd_serve_cut(psd_call *call)
{
    int rc = psd_job_exclusively(call, cut);
    call->session->job->held_until_ns = 0;
    return rc;
}

/* Trainers that share a job do not stop for its checkpoints. So every server holds their writes
 * before any is cut, and the parts show one moment. */
static int hold(psd_call *call)
{
    call->session->job->held_until_ns = psd_now_ns() + HOLD_MS * PSD_NS_PER_MS;
    return 0;
}

int psd_serve_hold(psd_call *call)
{
    return psd_job_exclusively(call, hold);
}

int psd_serve_saved(psd_call *call)
{
    psd_server *server = call->server;
    const psd_job *job = call->session->job;
    pthread_mutex_lock(&server->lock);
    while (job->saving)
        pthread_cond_wait(&server->changed, &server->lock);
    call->room.part = job->saved;
    int rc = psd_error_raise(&job->save_error);
    pthread_mutex_unlock(&server->lock);
    if (call->room.part.id == call->request->id && call->room.part.seal) {
        call->reply.part = &call->room.part;
        return 0;
    }
    return rc < 0 ? rc : psd_fail(PSD_EIO, "its part of the checkpoint was not written");
}
