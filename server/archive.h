/* archive.h: the commit records in a folder, of all jobs. A job's newest is its head.
 *
 * A record's file is named for its job and its id, so that even an unreadable one keeps its place
 * in the job's history, and the job never falls back past it unnoticed. */
#ifndef PSD_SERVER_ARCHIVE_H
#define PSD_SERVER_ARCHIVE_H

#include "server/folder.h"

#define PSD_ID_BYTES 17

typedef struct psd_archive {
    const psd_folder *folder;
    PsdCommit **commits; /* oldest first */
    size_t n_commits;
    bool uncertain; /* the folder may hold a record that is not listed here */
} psd_archive;

uint64_t psd_job_hash(const char *job);
void psd_id_format(uint64_t id, char text[PSD_ID_BYTES]);

/* With `owned`, it also removes the temporary files of commit records. */
int psd_archive_load(psd_archive *archive, const psd_folder *folder, bool owned);
void psd_archive_free(psd_archive *archive);

/* Walks a job's records, newest first: pass NULL, and then the last result. */
PsdCommit *psd_archive_before(const psd_archive *archive, uint64_t job_hash,
                              const PsdCommit *later);

/* NULL if the job has none, or was dropped. */
PsdCommit *psd_archive_head(const psd_archive *archive, const char *job);

/* By name or by id; the head if `name` is empty. It may be a damaged one. */
int psd_archive_find(const psd_archive *archive, const char *job, const char *name,
                     PsdCommit **commit);

/* Reads the record again, for its states. This is what reports a damaged one. */
int psd_archive_states(const psd_archive *archive, const PsdCommit *commit, psd_buffer *states);

/* Makes a copy of `commit` durable, as the newest record or in place of the one with its id. */
int psd_archive_put(psd_archive *archive, PsdCommit *commit, const psd_buffer *states);
int psd_archive_remove(psd_archive *archive, const PsdCommit *commit);

#endif
