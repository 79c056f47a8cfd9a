#include <stdlib.h>

#include "core/hash.h"
#include "server/job.h"

#define MAX_PEEKS (PSD_PARTITIONS / 8)

int psd_check_share(const psd_server *server, const PsdRequest *request)
{
    PSD_TRY(psd_commit_check(request->commit));
    bool fits = server->end ? request->first == server->first && request->end == server->end
                            : request->first < request->end && request->end <= PSD_PARTITIONS;
    return fits ? 0
                : psd_fail(PSD_EMISMATCH, "it does not hold partitions %u up to %u", request->first,
                           request->end);
}

static void free_view(psd_view *view)
{
    for (size_t i = 0; view->commit && i < view->commit->n_tables; i++)
        psd_rowset_release(view->sets[i]);
    psd_image_close(view->image);
    psd_message_free(view->commit);
    pthread_mutex_destroy(&view->lock);
    free(view);
}

/* Holds the view of that key if there is one, and otherwise lists `fresh`, which may be NULL. */
static psd_view *share(psd_server *server, uint64_t key, psd_view *fresh)
{
    pthread_mutex_lock(&server->lock);
    psd_view *view = server->views;
    while (view && view->key != key)
        view = view->next;
    if (!view && fresh) {
        fresh->next = server->views;
        view = server->views = fresh;
    }
    if (view)
        view->holders++;
    pthread_mutex_unlock(&server->lock);
    return view;
}

int psd_view_open(psd_server *server, const PsdCommit *commit, uint32_t first, uint32_t end,
                  psd_view **out)
{
    /* The key covers all that the client said, so that one reader cannot mislead another. */
    psd_buffer packed = {0};
    PSD_TRY(psd_message_pack(commit, &packed));
    uint64_t fingerprint = psd_fingerprint(commit, first, end);
    uint64_t key = psd_checksum(packed.data, packed.size) ^ fingerprint;
    psd_buffer_free(&packed);
    *out = share(server, key, NULL);
    if (*out)
        return 0;
    psd_view *view = calloc(1, sizeof *view + commit->n_tables * sizeof view->sets[0]);
    if (!view)
        return psd_no_memory();
    *view = (psd_view){
        .server = server, .key = key, .fingerprint = fingerprint, .first = first, .end = end};
    pthread_mutex_init(&view->lock, NULL);
    int rc = psd_message_copy(commit, &view->commit);
    if (rc == 0 && (rc = psd_image_open_safely(server, commit, first, end, &view->image)) == 0)
        *out = share(server, key, view);
    if (*out != view)
        free_view(view);
    return rc;
}

void psd_view_release(psd_view *view)
{
    if (!view)
        return;
    psd_server *server = view->server;
    pthread_mutex_lock(&server->lock);
    bool last = --view->holders == 0;
    psd_view **link = &server->views;
    while (*link != view)
        link = &(*link)->next;
    if (last)
        *link = view->next;
    pthread_mutex_unlock(&server->lock);
    if (last)
        free_view(view);
}

int psd_view_rowset(psd_view *view, const PsdTable *table, size_t keys, bool may_block,
                    psd_rowset **set)
{
    size_t at = 0;
    while (view->commit->tables[at] != table)
        at++;
    *set = view->sets[at];
    if (*set || !may_block)
        return *set ? 0 : PSD_WOULD_BLOCK;
    if (atomic_fetch_add(&view->peeks, keys) + keys <= MAX_PEEKS)
        return 0;
    pthread_mutex_lock(&view->lock);
    *set = view->sets[at];
    int rc = *set ? 0
                  : psd_rowsets_load(view->server, view->image, view->commit->tables + at, 1,
                                     view->first, view->end, set);
    view->sets[at] = *set;
    pthread_mutex_unlock(&view->lock);
    return rc;
}
