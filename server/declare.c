/* declare.c: adding, cloning, renaming and dropping the tables of a job's live rows. */
#include "server/job.h"

typedef struct cloning {
    psd_server *server;
    psd_rowset *from, *to;
} cloning;

static int copy_partition(const cloning *c, uint32_t partition, psd_buffer *entries,
                          psd_key_order *order)
{
    size_t stride = PSD_KEY_BYTES + psd_rowset_row_bytes(c->from);
    entries->size = 0;
    PSD_TRY(psd_rowset_collect(c->from, partition, 0, PSD_HASH_END, entries));
    size_t count = entries->size / stride;
    c->server->progress_bytes += entries->size;
    PSD_TRY(psd_key_order_sort(order, entries->data, stride, count, partition, partition + 1));
    PSD_TRY(psd_rowset_expect(c->to, partition, count));
    return psd_rowset_write(c->to, order);
}

static int copy_run(void *context, size_t table, uint32_t first, uint32_t end)
{
    (void)table;
    psd_buffer entries = {0};
    psd_key_order order = {0};
    int rc = 0;
    for (uint32_t partition = first; partition < end && rc == 0; partition++)
        rc = copy_partition(context, partition, &entries, &order);
    psd_buffer_free(&entries);
    psd_key_order_free(&order);
    return rc;
}

static int copy_rows(psd_server *server, psd_rowset *from, psd_rowset *to)
{
    if (psd_rowset_row_bytes(to) != psd_rowset_row_bytes(from))
        return psd_fail(PSD_EMISMATCH, "a clone's rows must be of the same size");
    return psd_runs_visit(&(psd_runs){copy_run, &(cloning){server, from, to}, 1, server->first,
                                      server->end, psd_rowset_count(from).bytes,
                                      server->options.threads});
}

static int declare(psd_call *call)
{
    const PsdRequest *request = call->request;
    psd_job *job = call->session->job;
    psd_rowset *source = NULL;
    psd_rowset *set = psd_job_rowset(job, request->table->id);
    if (set)
        return psd_string_set(&psd_rowset_table(set)->name, request->table->name);
    if (job->set_count == PSD_MAX_TABLES)
        return psd_fail(PSD_EFULL, "the job has its limit of %d tables", PSD_MAX_TABLES);
    if (request->table_id)
        PSD_TRY(psd_job_writable(call->session, request->table_id, &source));
    PSD_TRY(psd_job_make_room(job, 1));
    PSD_TRY(psd_rowset_open(request->table, &call->server->memory, &set));
    int rc = source ? copy_rows(call->server, source, set) : 0;
    if (rc < 0) {
        psd_rowset_release(set);
        return rc;
    }
    job->pristine = 0;
    job->sets[job->set_count++] = set;
    return 0;
}

int psd_serve_declare(psd_call *call)
{
    PSD_TRY(psd_table_get_spec(call->request->table, NULL));
    return psd_job_exclusively(call, declare);
}

static int undeclare(psd_call *call)
{
    psd_job *job = call->session->job;
    for (size_t i = 0; i < job->set_count; i++)
        if (psd_rowset_table(job->sets[i])->id == call->request->table_id) {
            job->pristine = 0;
            psd_rowset_release(job->sets[i]);
            job->sets[i] = job->sets[--job->set_count];
        }
    return 0;
}

int psd_serve_undeclare(psd_call *call)
{
    return psd_job_exclusively(call, undeclare);
}
