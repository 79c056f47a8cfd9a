/* merge.c: writes that combine with the row that is there.
 *
 *   IF_ABSENT  a whole record, for a key that has no row
 *   ADD        a record less the one that its trainer started from; its SEEN is a difference too
 *   UPDATE     a scaled gradient, then the slot id and the count of uses; the optimizer runs now
 *   STAGE      the same, kept until APPLY sums all ranks' and runs the optimizer once
 *
 * The last three bring their table, for the rates and the number of the push. */
#include <stdlib.h>

#include "core/optimizer.h"
#include "proto/keymap.h"
#include "server/job.h"

typedef struct merging {
    psd_layout layout;
    psd_origin origin;
    psd_rule rule;
} merging;

static int merging_of(const psd_rowset *set, const PsdTable *given, uint64_t step, merging *m)
{
    const PsdTable *own = psd_rowset_table(set);
    psd_table_spec spec;
    if (!given || given->width != own->width || given->optimizer != own->optimizer)
        return psd_fail(PSD_EPROTOCOL, "a merge does not describe its table");
    PSD_TRY(psd_table_get_spec(given, &spec));
    psd_push_options options = {.batch_size = spec.optimizer.kind == PSD_CTR};
    PSD_TRY(
        psd_rule_of(&spec, &spec.optimizer, PSD_MAX(given->pushes, 1), step, &options, &m->rule));
    m->rule.scale = 1;
    m->layout = psd_table_layout(own);
    m->origin = psd_origin_of(&spec);
    return 0;
}

static bool fill_in(void *context, uint64_t key, const float *given, float *row)
{
    (void)key;
    const merging *m = context;
    if (psd_row_tail_of(m->layout, row)->flags & PSD_ROW_EXISTS)
        return false;
    memcpy(row, given, psd_row_bytes(m->layout));
    return true;
}

/* Every trainer that creates a vector draws the same one, and it must count once. */
static void settle_ctr(const psd_rule *rule, uint64_t key, const float *given, float *row)
{
    float *state = row + rule->width;
    uint64_t sequence = psd_row_sequence(rule->seed, key);
    row[PSD_CTR_SCALAR] = psd_ctr_clamp(&rule->scalar, row[PSD_CTR_SCALAR]);
    for (uint32_t i = PSD_CTR_VECTOR; i < rule->width && state[PSD_CTR_HAS_VECTOR] != 0; i++) {
        float twice = state[PSD_CTR_HAS_VECTOR] > 1 ? psd_ctr_created(rule, sequence, i) : 0;
        row[i] = psd_ctr_clamp(&rule->vector, row[i] - twice);
    }
    state[PSD_CTR_HAS_VECTOR] = PSD_MIN(state[PSD_CTR_HAS_VECTOR], 1);
    state[PSD_CTR_SLOT] = given[rule->width + PSD_CTR_SLOT];
}

PSD_VECTORISED static bool add(void *context, uint64_t key, const float *given, float *row)
{
    const merging *m = context;
    const psd_row_tail news = *psd_row_tail_of(m->layout, given);
    const size_t floats = psd_row_floats(m->layout);
    psd_row_tail *tail = psd_row_tail_of(m->layout, row);
    if (!tail->flags) {
        psd_row_init(&m->origin, key, row);
        tail->step = news.step;
    }
    for (size_t i = 0; i < floats; i++)
        row[i] += given[i];
    if (m->rule.kind == PSD_CTR && news.flags & PSD_ROW_EXISTS)
        settle_ctr(&m->rule, key, given, row);
    uint32_t seen = (tail->flags & PSD_ROW_SEEN) + (news.flags & PSD_ROW_SEEN);
    bool exists = (tail->flags | news.flags) & PSD_ROW_EXISTS || seen >= m->rule.admit_after;
    tail->flags = exists ? PSD_ROW_EXISTS : seen;
    if ((int32_t)(news.step - tail->step) > 0)
        tail->step = news.step;
    return true;
}

PSD_VECTORISED static bool update(void *context, uint64_t key, const float *given, float *row)
{
    const merging *m = context;
    const psd_row_tail news = *psd_row_tail_of((psd_layout){m->layout.width, 0}, given);
    psd_row_tail *tail = psd_row_tail_of(m->layout, row);
    psd_sums sums = {news.flags & PSD_ROW_SEEN, .slot_id = (int32_t)news.step, .key = key};
    float sum[PSD_MAX_WIDTH];
    memcpy(sum, given, m->layout.width * sizeof *sum);
    if (!tail->flags)
        psd_row_init(&m->origin, key, row);
    if (!psd_rule_apply(&m->rule, &sums, sum, row))
        return false;
    tail->flags &= ~PSD_ROW_DIRTY;
    return true;
}

int psd_stage_add(psd_job *job, const PsdStage *stage)
{
    psd_memory *memory = &job->server->memory;
    if (memory->used + stage->entries.len > memory->limit)
        return psd_fail(PSD_EFULL, "no room for a step's gradients: raise max_memory");
    pthread_mutex_lock(&job->stage_lock);
    int rc = PSD_APPEND(job, stages, stage);
    if (rc == 0) {
        PsdStage **at = &job->stages[job->n_stages - 1];
        PsdStage *added = *at;
        for (; at > job->stages && at[-1]->rank > stage->rank; at--)
            at[0] = at[-1];
        *at = added;
        memory->used += stage->entries.len;
    }
    pthread_mutex_unlock(&job->stage_lock);
    return rc;
}

void psd_stages_clear(psd_job *job)
{
    for (size_t i = 0; i < job->n_stages; i++)
        job->server->memory.used -= job->stages[i]->entries.len;
    PSD_CLEAR(job, stages);
}

int psd_merge(psd_call *call, psd_rowset *set)
{
    static psd_combiner *const combiners[] = {
        [PSD_MERGE__IF_ABSENT] = fill_in, [PSD_MERGE__ADD] = add, [PSD_MERGE__UPDATE] = update};
    const PsdRequest *request = call->request;
    psd_session *session = call->session;
    merging m = {.layout = psd_table_layout(psd_rowset_table(set))};
    if ((unsigned)request->merge > PSD_MERGE__STAGE)
        return psd_fail(PSD_EPROTOCOL, "%u is not a way to merge", (unsigned)request->merge);
    if (request->merge != PSD_MERGE__IF_ABSENT)
        PSD_TRY(merging_of(set, request->table, request->step, &m));
    if (request->merge == PSD_MERGE__STAGE) {
        PsdStage stage = PSD_STAGE__INIT;
        stage.rank = request->rank;
        stage.table = request->table;
        stage.table->id = request->table_id;
        stage.entries = (ProtobufCBinaryData){request->writes * session->order.stride,
                                              (uint8_t *)call->frame->payload};
        return psd_stage_add(session->job, &stage);
    }
    int rc = psd_rowset_combine(set, &session->order, combiners[request->merge], &m);
    session->stream->torn = rc < 0 && request->merge != PSD_MERGE__IF_ABSENT;
    return rc;
}

/* A key keeps the slot id of its first gradient. */
PSD_VECTORISED static void sum_entries(psd_keymap *sums, ProtobufCBinaryData entries,
                                       psd_layout layout)
{
    for (size_t at = 0; at + sums->stride <= entries.len; at += sums->stride) {
        const float *given = (const float *)(entries.data + at + PSD_KEY_BYTES);
        size_t before = sums->entries.size;
        uint32_t place = psd_keymap_place(sums, psd_key_at(entries.data + at));
        float *sum = psd_keymap_record(sums, place);
        if (sums->entries.size != before) {
            memcpy(sum, given, psd_row_bytes(layout));
            continue;
        }
        for (size_t i = 0; i < layout.width; i++)
            sum[i] += given[i];
        uint32_t *uses = &psd_row_tail_of(layout, sum)->flags;
        *uses = PSD_MIN(*uses + psd_row_tail_of(layout, given)->flags, PSD_ROW_SEEN);
    }
}

static int apply_to(psd_call *call, psd_rowset *set, psd_keymap *sums)
{
    psd_session *session = call->session;
    const psd_job *job = session->job;
    const PsdTable *own = psd_rowset_table(set);
    const PsdTable *first = NULL;
    const psd_layout layout = {own->width, 0};
    sums->stride = PSD_KEY_BYTES + psd_row_bytes(layout);
    for (size_t i = 0; i < job->n_stages; i++) {
        const PsdStage *stage = job->stages[i];
        if (!stage->table || stage->table->id != own->id)
            continue;
        first = first ? first : stage->table;
        PSD_TRY(psd_keymap_reserve(sums, stage->entries.len / sums->stride));
        sum_entries(sums, stage->entries, layout);
    }
    if (!first)
        return 0;
    merging m;
    PSD_TRY(merging_of(set, first, call->request->step, &m));
    PSD_TRY(psd_key_order_sort(&session->order, sums->entries.data, sums->stride,
                               sums->entries.size / sums->stride, session->first, session->end));
    return psd_rowset_combine(set, &session->order, update, &m);
}

/* Every rank asks, once all have met; the first does the work. */
static int apply(psd_call *call)
{
    psd_job *job = call->session->job;
    if (call->request->id <= job->applied)
        return 0;
    int rc = 0;
    if (job->n_stages)
        job->pristine = 0;
    for (size_t i = 0; i < job->set_count && rc == 0; i++) {
        psd_keymap sums = {0};
        rc = apply_to(call, job->sets[i], &sums);
        psd_keymap_free(&sums);
    }
    psd_stages_clear(job);
    job->applied = call->request->id;
    if (rc < 0) { /* the rows hold part of a step, so the run ends */
        job->fence = job->epoch + 1;
        job->epoch = 0;
    }
    return rc;
}

int psd_serve_apply(psd_call *call)
{
    return psd_job_exclusively(call, apply);
}
