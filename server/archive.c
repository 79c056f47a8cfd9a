#include "server/archive.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

uint64_t psd_job_hash(const char *job)
{
    return psd_checksum(job, strlen(job));
}

void psd_id_format(uint64_t id, char text[PSD_ID_BYTES])
{
    (void)snprintf(text, PSD_ID_BYTES, "%016" PRIx64, id);
}

static void file_name(const PsdCommit *commit, char name[PSD_FILE_NAME_BYTES])
{
    (void)snprintf(name, PSD_FILE_NAME_BYTES, "%016" PRIx64 "-%016" PRIx64 ".commit", commit->id,
                   commit->job_hash);
}

/* Reads the record that has the id and the job of `named`. */
static int read_commit(const psd_folder *folder, const PsdCommit *named, PsdCommit **out,
                       psd_buffer *states)
{
    psd_file file = {.folder = folder};
    PsdCommit *commit;
    file_name(named, file.name);
    PSD_TRY(psd_record_read(folder, file.name, &psd_commit__descriptor, &commit, states));
    int rc = psd_commit_check_whole(commit, states->size);
    if (rc == 0 && (commit->id != named->id || commit->job_hash != named->job_hash ||
                    psd_job_hash(commit->job) != named->job_hash))
        rc = psd_fail(PSD_ECORRUPT, "it holds another record than its name says");
    if (rc < 0) {
        psd_message_free(commit);
        return psd_file_damaged(&file, psd_last_error());
    }
    *out = commit;
    return 0;
}

typedef struct loading {
    psd_archive archive;
    psd_buffer states;
    bool owned;
} loading;

static int load_file(void *context, const char *name)
{
    loading *load = context;
    PsdCommit stub = PSD_COMMIT__INIT;
    char *rest;
    char canonical[PSD_FILE_NAME_BYTES];
    stub.damaged = true;
    stub.id = strtoull(name, &rest, 16);
    stub.job_hash = *rest == '-' ? strtoull(rest + 1, NULL, 16) : 0;
    file_name(&stub, canonical);
    if (strncmp(name, canonical, strlen(canonical)))
        return 0;
    const char *tail = name + strlen(canonical);
    if (*tail)
        return load->owned && strcmp(tail, PSD_TEMPORARY) == 0
                   ? psd_folder_remove(load->archive.folder, name)
                   : 0;
    PsdCommit *commit = NULL;
    int rc = read_commit(load->archive.folder, &stub, &commit, &load->states);
    if (rc == 0 || rc == PSD_ECORRUPT)
        rc = PSD_APPEND(&load->archive, commits, commit ? commit : &stub);
    psd_message_free(commit);
    return rc == PSD_ENOTFOUND ? 0 : rc;
}

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = (*(PsdCommit *const *)left)->id;
    uint64_t b = (*(PsdCommit *const *)right)->id;
    return (a > b) - (a < b);
}

int psd_archive_load(psd_archive *archive, const psd_folder *folder, bool owned)
{
    loading load = {.archive.folder = folder, .owned = owned};
    int rc = psd_folder_list(folder, load_file, &load);
    psd_buffer_free(&load.states);
    psd_archive_free(rc < 0 ? &load.archive : archive);
    PSD_TRY(rc);
    *archive = load.archive;
    if (archive->n_commits)
        qsort(archive->commits, archive->n_commits, sizeof *archive->commits, compare_ids);
    return 0;
}

void psd_archive_free(psd_archive *archive)
{
    PSD_CLEAR(archive, commits);
}

/* The number of records with lower ids. */
static size_t position(const psd_archive *archive, uint64_t id)
{
    size_t low = 0;
    for (size_t high = archive->n_commits; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (archive->commits[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

PsdCommit *psd_archive_before(const psd_archive *archive, uint64_t job_hash, const PsdCommit *later)
{
    for (size_t at = later ? position(archive, later->id) : archive->n_commits; at--;)
        if (archive->commits[at]->job_hash == job_hash)
            return archive->commits[at];
    return NULL;
}

PsdCommit *psd_archive_head(const psd_archive *archive, const char *job)
{
    PsdCommit *head = psd_archive_before(archive, psd_job_hash(job), NULL);
    return head && !head->dropped ? head : NULL;
}

int psd_archive_find(const psd_archive *archive, const char *job, const char *name, PsdCommit **out)
{
    PsdCommit *commit = psd_archive_head(archive, job);
    if (!commit)
        return psd_fail(PSD_ENOTFOUND, "job \"%s\" has no checkpoint", job);
    if (*name)
        PSD_TRY(psd_name_check("checkpoint", name));
    for (; commit && !commit->dropped;
         commit = psd_archive_before(archive, commit->job_hash, commit)) {
        char id[PSD_ID_BYTES];
        psd_id_format(commit->id, id);
        if (!*name || strcmp(name, commit->name) == 0 || strcasecmp(name, id) == 0) {
            *out = commit;
            return 0;
        }
    }
    return psd_fail(PSD_ENOTFOUND, "job \"%s\" has no checkpoint \"%s\"", job, name);
}

int psd_archive_states(const psd_archive *archive, const PsdCommit *commit, psd_buffer *states)
{
    PsdCommit *again = NULL;
    int rc = read_commit(archive->folder, commit, &again, states);
    if (rc == 0 && (commit->damaged || psd_commit_check_whole(commit, states->size) < 0))
        rc = psd_fail(PSD_ECORRUPT, "a commit record has changed on disk; restart the server");
    psd_message_free(again);
    return rc == PSD_ENOTFOUND ? PSD_ECORRUPT : rc;
}

static int remove_file(psd_archive *archive, const PsdCommit *commit)
{
    char name[PSD_FILE_NAME_BYTES];
    file_name(commit, name);
    PSD_TRY(psd_folder_remove(archive->folder, name));
    return psd_folder_sync(archive->folder);
}

int psd_archive_put(psd_archive *archive, PsdCommit *commit, const psd_buffer *states)
{
    char name[PSD_FILE_NAME_BYTES];
    commit->job_hash = psd_job_hash(commit->job);
    file_name(commit, name);
    size_t at = position(archive, commit->id);
    bool replacing = at < archive->n_commits && archive->commits[at]->id == commit->id;
    /* Memory is taken first, so that nothing can fail once the record is durable. */
    PSD_TRY(PSD_APPEND(archive, commits, commit));
    int rc = psd_record_write(archive->folder, name, commit, states);
    PsdCommit *copy = archive->commits[--archive->n_commits];
    if (rc < 0) {
        psd_error error;
        psd_error_save(&error, rc);
        psd_message_free(copy);
        /* The rename may have happened. */
        archive->uncertain |= !replacing && remove_file(archive, commit) < 0;
        return psd_error_raise(&error);
    }
    if (replacing)
        psd_message_free(archive->commits[at]);
    else
        memmove(archive->commits + at + 1, archive->commits + at,
                (archive->n_commits++ - at) * sizeof copy);
    archive->commits[at] = copy;
    return 0;
}

int psd_archive_remove(psd_archive *archive, const PsdCommit *commit)
{
    PSD_TRY(remove_file(archive, commit));
    size_t at = position(archive, commit->id);
    while (archive->commits[at] != commit)
        at++;
    PSD_REMOVE(archive, commits, at);
    return 0;
}
