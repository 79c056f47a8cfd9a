/* upkeep.c: what follows a commit. Parts that nothing needs are pruned, and long chains merged.
 *
 * The holder of partition 0 lists the ids that it needs, and a clock reading. Whatever it commits
 * later has a higher id or reuses a listed one, so such a list stays safe for ever. In a shared
 * folder, a part belongs to the server that holds its first partition. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "server/job.h"

#define MERGE_AT_DEPTH 9

typedef struct found_part {
    PsdPart part;
    bool needed;
} found_part;

typedef struct listing {
    psd_server *server;
    psd_buffer parts; /* found_part */
    bool sweeping;
} listing;

static int list_file(void *context, const char *name)
{
    listing *list = context;
    psd_server *server = list->server;
    found_part found = {0};
    const char *tail = psd_part_parse_name(name, &found.part);
    if (!tail || found.part.first < server->first || found.part.first >= server->end)
        return 0;
    if (list->sweeping)
        return strcmp(tail, PSD_TEMPORARY) ? 0 : psd_folder_remove(&server->checkpoints, name);
    return *tail ? 0 : psd_buffer_append(&list->parts, &found, sizeof found);
}

int psd_sweep(psd_server *server)
{
    return psd_folder_list(&server->checkpoints, list_file, &(listing){server, .sweeping = true});
}

/* Marks the parts of that id, of any partitions, with their ancestors. */
static int need(listing *list, uint64_t id)
{
    found_part *parts = (found_part *)list->parts.data;
    for (size_t i = 0; id && i < list->parts.size / sizeof *parts; i++) {
        uint64_t parent;
        if (parts[i].part.id != id || parts[i].needed)
            continue;
        parts[i].needed = true;
        PSD_TRY(psd_part_parent(&list->server->checkpoints, &parts[i].part, &parent));
        PSD_TRY(need(list, parent));
    }
    return 0;
}

static int prune_locked(listing *list, const PsdRequest *request)
{
    psd_server *server = list->server;
    /* The files are listed before the jobs are asked, so a part that was just written is safe. */
    PSD_TRY(psd_folder_list(&server->checkpoints, list_file, list));
    for (psd_job *job = psd_jobs_first(server); job; job = job->next) {
        pthread_mutex_lock(&server->lock);
        uint64_t loaded = job->image && job->image->n_parts ? job->image->parts[0]->id : 0;
        uint64_t saving = job->saving ? job->saved.id : 0;
        pthread_mutex_unlock(&server->lock);
        PSD_TRY(need(list, loaded));
        PSD_TRY(need(list, saving));
    }
    for (size_t i = 0; i < request->n_ids; i++)
        PSD_TRY(need(list, request->ids[i]));
    const found_part *parts = (const found_part *)list->parts.data;
    size_t count = list->parts.size / sizeof *parts;
    for (size_t i = 0; i < count; i++)
        if (parts[i].part.id >= request->id)
            PSD_TRY(need(list, parts[i].part.id));
    bool synced = false;
    for (size_t i = 0; i < count; i++) {
        char name[PSD_FILE_NAME_BYTES];
        if (parts[i].needed)
            continue;
        if (!synced) /* a merged part must be durable before its parents go */
            PSD_TRY(psd_folder_sync(&server->checkpoints));
        synced = true;
        psd_part_name(&parts[i].part, name);
        PSD_TRY(psd_folder_remove(&server->checkpoints, name));
    }
    return 0;
}

static void prune(psd_server *server, const PsdRequest *request)
{
    listing list = {.server = server};
    pthread_mutex_lock(&server->files_lock);
    int rc = prune_locked(&list, request);
    pthread_mutex_unlock(&server->files_lock);
    psd_buffer_free(&list.parts);
    if (rc < 0)
        psd_log(server, PSD_LOG_WARNING, "old checkpoint parts stay for now: %s", psd_last_error());
}

typedef struct merge {
    psd_server *server;
    PsdRequest *request;
    psd_image *image;
} merge;

static int merge_table(const merge *m, const PsdTable *table, psd_part_writer *writer,
                       psd_excerpt *excerpt, psd_buffer *entries)
{
    for (uint32_t partition = writer->header.first; partition < writer->header.end; partition++) {
        PSD_TRY(psd_check_running(m->server));
        if (!psd_image_tally(m->image, table, partition).records)
            continue;
        PSD_TRY(psd_excerpt_load(excerpt, m->image, table, partition, "merging"));
        entries->size = 0;
        PSD_TRY(psd_rowset_collect(excerpt->set, partition, 0, PSD_HASH_END, entries));
        PSD_TRY(psd_part_add(writer, table, partition, psd_rowset_tally(excerpt->set, partition),
                             entries->data, entries->size));
    }
    return 0;
}

static int write_merged(const merge *m)
{
    psd_server *server = m->server;
    const PsdCommit *commit = m->request->commit;
    size_t own = 0;
    while (commit->parts[own]->first != server->first)
        own++;
    PsdPart part = *commit->parts[own];
    psd_part_writer writer;
    psd_excerpt excerpt = {0};
    psd_buffer entries = {0};
    int rc = psd_part_begin(&writer, &server->checkpoints, &part, NULL);
    for (size_t i = 0; i < commit->n_tables && rc == 0; i++)
        rc = merge_table(m, commit->tables[i], &writer, &excerpt, &entries);
    if (rc == 0 && (rc = psd_part_finish(&writer, &part)) == 0)
        rc = psd_file_publish(&writer.file);
    psd_excerpt_free(&excerpt);
    psd_buffer_free(&entries);
    psd_part_end(&writer);
    return rc;
}

static void free_merge(merge *m)
{
    psd_image_close(m->image);
    psd_message_free(m->request);
    free(m);
}

static void *run_merge(void *context)
{
    merge *m = context;
    psd_server *server = m->server;
    if (write_merged(m) == 0) {
        prune(server, m->request);
        server->counters.merges++;
        psd_log(server, PSD_LOG_INFO, "job \"%s\": merged a chain of parts", m->request->job);
    } else if (!server->stopping) {
        server->counters.failed_saves++;
        psd_log(server, PSD_LOG_ERROR, "job \"%s\": cannot merge: %s", m->request->job,
                psd_last_error());
    }
    free_merge(m);
    pthread_mutex_lock(&server->files_lock);
    server->merging = false;
    pthread_mutex_unlock(&server->files_lock);
    return NULL;
}

void psd_merger_join(psd_server *server)
{
    if (server->merger_started)
        pthread_join(server->merger, NULL);
    server->merger_started = false;
}

/* Takes over `m` if it returns 1. One merge runs at a time; a later commit asks again. */
static int start_merge(merge *m, psd_job *job, const PsdRequest *request)
{
    psd_server *server = m->server;
    PSD_TRY(psd_image_open_safely(server, request->commit, server->first, server->end, &m->image));
    psd_chain_shape shape = psd_image_shape(m->image, request->commit);
    if (!shape.extensible)
        return 0;
    bool due = shape.depth >= MERGE_AT_DEPTH || shape.increment_bytes > shape.base_bytes;
    /* A table that the commit lacks was dropped, or else was cut just before it was listed. Then
     * later parts count on rows that a merge would leave out. So a full save ends such a chain. */
    pthread_mutex_lock(&server->lock);
    if (job->saved.id == request->commit->parts[0]->id) {
        job->shape.depth = shape.depth;
        job->shape.extensible &= !(due && shape.unlisted);
    }
    pthread_mutex_unlock(&server->lock);
    if (!due || shape.unlisted)
        return 0;
    PSD_TRY(psd_message_copy(request, &m->request));
    pthread_mutex_lock(&server->files_lock);
    int rc = 0;
    if (!server->merging) {
        psd_merger_join(server);
        rc = psd_thread_start("psd-merge", run_merge, m, &server->merger);
        server->merging = server->merger_started = rc == 0;
        rc = rc < 0 ? rc : 1;
    }
    pthread_mutex_unlock(&server->files_lock);
    return rc;
}

void psd_head_name(const char *job, char name[PSD_FILE_NAME_BYTES])
{
    (void)snprintf(name, PSD_FILE_NAME_BYTES, "%016" PRIx64 PSD_HEAD_SUFFIX, psd_job_hash(job));
}

static int note_head(psd_job *job, const PsdCommit *commit)
{
    psd_server *server = job->server;
    char name[PSD_FILE_NAME_BYTES];
    psd_head_name(job->name, name);
    psd_clock_observe(server, commit->id);
    pthread_mutex_lock(&job->control);
    pthread_mutex_lock(&server->lock);
    bool newer = commit->id > job->head;
    if (newer) {
        job->head = commit->id;
        job->head_step = commit->step;
    }
    pthread_mutex_unlock(&server->lock);
    int rc = newer ? psd_record_write(&server->data, name, commit, NULL) : 0;
    pthread_mutex_unlock(&job->control);
    return rc;
}

/* The checkpoint is durable already, so what fails here is only logged. */
int psd_serve_settle(psd_call *call)
{
    psd_server *server = call->server;
    const PsdRequest *request = call->request;
    psd_job *job;
    PSD_TRY(psd_commit_check(request->commit));
    PSD_TRY(psd_job_get(server, request->job, &job));
    if (note_head(job, request->commit) < 0)
        psd_log(server, PSD_LOG_WARNING, "job \"%s\": %s", job->name, psd_last_error());
    prune(server, request);
    merge *m = calloc(1, sizeof *m);
    if (!m)
        return psd_no_memory();
    m->server = server;
    int rc = start_merge(m, job, request);
    if (rc < 0)
        psd_log(server, PSD_LOG_WARNING, "job \"%s\": %s", job->name, psd_last_error());
    if (rc != 1)
        free_merge(m);
    return 0;
}

int psd_serve_verify(psd_call *call)
{
    const PsdRequest *request = call->request;
    psd_image *image;
    PSD_TRY(psd_check_share(call->server, request));
    PSD_TRY(
        psd_image_open_safely(call->server, request->commit, request->first, request->end, &image));
    int rc = psd_image_verify(image, request->will_load, &call->reply.bytes);
    psd_image_close(image);
    return rc;
}
