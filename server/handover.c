/* handover.c: what carries a running job across a clean restart.
 *
 * Changed rows go into an ordinary part that no commit record names, and the rest into one record.
 * That is removed, durably, before the next start serves anything: so it is good for one start.
 * A start without it has a new first boot id, by which clients know that rows were lost. */
#include <stdio.h>

#include "server/job.h"
#include "server/ledger.h"

#define HANDOVER "handover"

static int hand_over_job(psd_job *job, PsdHandover *handover)
{
    psd_save_join(job);
    if (!job->epoch)
        return 0;
    PsdPart asked = job->saved; /* a trainer may yet come for it */
    if (!job->pristine) {
        PSD_TRY(psd_save_start(job, psd_clock_next(job->server)));
        PSD_TRY(psd_save_join(job));
    }
    PsdJobImage image = PSD_JOB_IMAGE__INIT;
    image.image = job->image;
    image.epoch = job->epoch;
    image.streams = job->streams;
    image.n_streams = job->n_streams;
    image.stages = job->stages;
    image.n_stages = job->n_stages;
    image.applied = job->applied;
    image.saved = &asked;
    return PSD_APPEND(handover, jobs, &image);
}

int psd_handover_write(psd_server *server)
{
    PsdHandover handover = PSD_HANDOVER__INIT;
    handover.server = server->identity->server;
    handover.boots = server->boots;
    handover.n_boots = server->boot_count;
    handover.ledgers = server->ledgers;
    handover.n_ledgers = server->n_ledgers;
    int rc = 0;
    for (psd_job *job = server->jobs; job && rc == 0; job = job->next)
        rc = hand_over_job(job, &handover);
    if (rc == 0)
        rc = psd_record_write(&server->data, HANDOVER, &handover, NULL);
    PSD_CLEAR(&handover, jobs);
    return rc < 0 ? psd_fail(rc,
                             "cannot write the handover image, so running jobs go back to their "
                             "checkpoints: %s",
                             psd_last_error())
                  : 0;
}

static int resume_job(psd_server *server, PsdJobImage *image)
{
    psd_job *job;
    PSD_TRY(psd_commit_check(image->image));
    PSD_TRY(psd_job_get(server, image->image->job, &job));
    PSD_TRY(psd_job_load(job, image->image, image->epoch));
    for (size_t i = 0; i < image->n_streams; i++) {
        image->streams[i]->connection = 0;
        PSD_TRY(PSD_APPEND(job, streams, image->streams[i]));
    }
    for (size_t i = 0; i < image->n_stages; i++)
        PSD_TRY(psd_stage_add(job, image->stages[i]));
    job->applied = image->applied;
    if (image->saved) {
        job->saved = *image->saved;
        job->saved.base = ((PsdPart)PSD_PART__INIT).base;
    }
    return 0;
}

static int resume(psd_server *server, PsdHandover *handover)
{
    if (handover->server != server->identity->server || !handover->n_boots ||
        handover->n_boots > PSD_MAX_BOOTS)
        return psd_fail(PSD_EMISMATCH, "it is another server's");
    for (size_t i = 0; i < handover->n_jobs; i++)
        if (resume_job(server, handover->jobs[i]) < 0) {
            psd_log(server, PSD_LOG_ERROR, "a running job was lost: %s", psd_last_error());
            return psd_fail(PSD_ESTALE, "a job could not be loaded");
        }
    server->ledgers = handover->ledgers;
    server->n_ledgers = handover->n_ledgers;
    handover->ledgers = NULL;
    handover->n_ledgers = 0;
    /* The first boot stays for ever, and the latest as long as there is room. */
    size_t skipped = handover->n_boots == PSD_MAX_BOOTS;
    server->boots[server->boot_count++] = handover->boots[0];
    for (size_t i = 1 + skipped; i < handover->n_boots; i++)
        server->boots[server->boot_count++] = handover->boots[i];
    return 0;
}

/* Times start anew after the loading, and each client has a moment to connect again. */
static void renew_leases(psd_server *server, PsdLedger *ledger)
{
    psd_clock_observe(server, PSD_MAX(ledger->epoch, ledger->draft ? ledger->draft->id : 0));
    ledger->cut_ns = psd_now_ns();
    for (size_t i = 0; i < ledger->n_leases; i++) {
        PsdLease *lease = ledger->leases[i];
        lease->connection = 0;
        lease->opened_ns = lease->heard_ns = psd_now_ns();
    }
}

static int load_head(psd_server *server, const char *name, PsdCommit **head)
{
    psd_job *job;
    PSD_TRY(psd_record_read(&server->data, name, &psd_commit__descriptor, head, NULL));
    PSD_TRY(psd_commit_check(*head));
    PSD_TRY(psd_job_get(server, (*head)->job, &job));
    psd_clock_observe(server, (*head)->id);
    job->head = (*head)->id;
    job->head_step = (*head)->step;
    return job->epoch ? 0 : psd_job_load(job, *head, 0);
}

/* This only spares the first client a wait: the same failure will be reported to it. */
static int preload(void *context, const char *name)
{
    psd_server *server = context;
    const char *suffix = strrchr(name, '.');
    PsdCommit *head = NULL;
    if (suffix && strcmp(suffix, PSD_HEAD_SUFFIX) == 0 && load_head(server, name, &head) < 0)
        psd_log(server, PSD_LOG_ERROR, "cannot load job \"%s\": %s", head ? head->job : name,
                psd_last_error());
    psd_message_free(head);
    return 0;
}

int psd_handover_resume(psd_server *server)
{
    PsdHandover *handover = NULL;
    int rc = psd_record_read(&server->data, HANDOVER, &psd_handover__descriptor, &handover, NULL);
    if (rc == 0)
        rc = resume(server, handover);
    psd_message_free(handover);
    if (rc < 0 && rc != PSD_ENOTFOUND)
        psd_log(server, PSD_LOG_ERROR, "the handover image is of no use: %s", psd_last_error());
    PSD_TRY(psd_folder_list(&server->data, preload, server));
    for (size_t i = 0; i < server->n_ledgers; i++)
        renew_leases(server, server->ledgers[i]);
    if (rc == PSD_ENOTFOUND)
        return 0;
    PSD_TRY(psd_folder_remove(&server->data, HANDOVER));
    return psd_folder_sync(&server->data);
}
