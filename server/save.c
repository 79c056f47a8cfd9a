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
#define MAX_THREADS 4    /* enough for a fast disk; the other cores go on serving */

/* Each thread beyond two needs this much in rows, so that its buffers add 1% to the memory. */
#define BYTES_PER_THREAD ((uint64_t)1 << 30)

typedef struct save {
    psd_job *job;
    PsdCommit *image; /* what the job's image becomes */
    PsdPart parent;
    bool full;
    uint64_t started_ns, changed_bytes, all_bytes;
    psd_part_writer writer;
    _Atomic uint64_t rows;
    psd_rowset *sets[];
} save;

static int write_run(void *context, size_t table, uint32_t first, uint32_t end)
{
    save *s = context;
    psd_buffer entries = {0};
    int rc = s->job->cancel ? psd_fail(PSD_ESTALE, "the job went back to a checkpoint") : 0;
    for (uint32_t partition = first; partition < end && rc == 0; partition++) {
        psd_tally tally;
        entries.size = 0;
        if ((rc = psd_rowset_take(s->sets[table], partition, &entries, &tally)) == 0)
            rc = psd_part_add(&s->writer, s->image->tables[table], partition, tally, entries.data,
                              entries.size);
        s->rows += tally.rows;
    }
    psd_buffer_free(&entries);
    return rc;
}

static int write_part(save *s, PsdPart *part)
{
    psd_server *server = s->job->server;
    const uint32_t threads = PSD_MIN(2 + server->memory.used / BYTES_PER_THREAD, MAX_THREADS);
    int rc = psd_part_begin(&s->writer, &server->checkpoints, part, s->full ? NULL : &s->parent);
    if (rc == 0)
        rc = psd_runs_visit(&(psd_runs){write_run, s, s->image->n_tables, part->first, part->end,
                                        s->full ? s->all_bytes : s->changed_bytes,
                                        PSD_MIN(server->options.threads, threads)});
    /* What a failure left is given up, so that the rowsets can be cut again. */
    for (size_t i = 0; i < s->image->n_tables; i++) {
        for (uint32_t partition = part->first; rc < 0 && partition < part->end; partition++)
            psd_rowset_take(s->sets[i], partition, NULL, &(psd_tally){0});
        psd_rowset_release(s->sets[i]);
    }
    part->rows = s->rows;
    if (rc == 0 && (rc = psd_part_finish(&s->writer, part)) == 0)
        rc = psd_file_publish(&s->writer.file);
    psd_part_end(&s->writer);
    return rc;
}

static int run(void *context)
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
    return rc;
}

int psd_save_join(psd_job *job)
{
    return psd_task_join(&job->saver);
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

static void weigh(save *s)
{
    for (size_t i = 0; i < s->job->set_count; i++) {
        psd_rowset_totals totals = psd_rowset_count(s->job->sets[i]);
        s->changed_bytes += totals.changed * psd_rowset_row_bytes(s->job->sets[i]);
        s->all_bytes += totals.records * psd_rowset_row_bytes(s->job->sets[i]);
    }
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
    weigh(s);
    /* An increment of half the rows would soon cost a merge, so it saves nothing. */
    s->full = 2 * s->changed_bytes >= s->all_bytes;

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
    psd_task_start(&job->saver, "psd-save", run, s);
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
