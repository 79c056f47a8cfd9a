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

#define AHEAD 8
#define WORK_PER_BYTE 4 /* of a gradient, beside that of a copy */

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

/* ---- The end of a synchronous step. A stripe's keys are summed and applied by themselves, so
 * the sums stay in a core's cache, and threads can share the work. ---- */

typedef struct applying {
    psd_rowset *set;
    merging merging;
    psd_key_order *stages; /* of this table, in the job's order */
    size_t count;
} applying;

/* A key keeps the slot id of its first gradient. */
PSD_VECTORISED static void sum_entries(psd_keymap *sums, const psd_key_order *stage,
                                       uint32_t stripe, psd_layout layout)
{
    const psd_probe *probes = (const psd_probe *)stage->probes.data;
    for (size_t at = stage->starts[stripe], end = stage->starts[stripe + 1]; at < end; at++) {
        if (at + AHEAD < end)
            psd_prefetch_bytes(stage->keys + probes[at + AHEAD].position * sums->stride,
                               sums->stride);
        const uint8_t *entry = stage->keys + probes[at].position * sums->stride;
        const float *given = (const float *)(entry + PSD_KEY_BYTES);
        size_t before = sums->entries.size;
        float *sum = psd_keymap_record(sums, psd_keymap_place(sums, probes[at].key));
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

static int apply_stripe(void *context, size_t table, uint32_t first, uint32_t end)
{
    (void)table, (void)end;
    applying *a = context;
    const uint32_t stripe = psd_partition_stripe(first);
    const psd_layout layout = {a->merging.layout.width, 0};
    psd_keymap sums = {.stride = a->stages->stride};
    psd_key_order order = {0};
    size_t entries = 0;
    for (const psd_key_order *s = a->stages; s < a->stages + a->count; s++)
        entries += s->starts[stripe + 1] - s->starts[stripe];
    if (!entries)
        return 0;
    int rc = psd_keymap_reserve(&sums, entries);
    for (size_t i = 0; i < a->count && rc == 0; i++)
        sum_entries(&sums, &a->stages[i], stripe, layout);
    if (rc == 0)
        rc = psd_key_order_sort(&order, sums.entries.data, sums.stride,
                                sums.entries.size / sums.stride, 0, PSD_PARTITIONS);
    if (rc == 0)
        rc = psd_rowset_combine(a->set, &order, update, &a->merging);
    psd_key_order_free(&order);
    psd_keymap_free(&sums);
    return rc;
}

static int apply_to(const psd_call *call, psd_rowset *set, psd_key_order *orders)
{
    const psd_session *session = call->session;
    const psd_job *job = session->job;
    const PsdTable *own = psd_rowset_table(set);
    const size_t stride =
        PSD_KEY_BYTES + psd_written_bytes(PSD_MERGE__STAGE, psd_table_layout(own));
    applying a = {set, .stages = orders};
    psd_runs runs = {apply_stripe,
                     &a,
                     1,
                     0,
                     PSD_STRIPES * PSD_STRIPE_RUN, /* each stripe once */
                     .threads = call->server->options.threads};
    for (size_t i = 0; i < job->n_stages; i++) {
        const PsdStage *stage = job->stages[i];
        if (!stage->table || stage->table->id != own->id)
            continue;
        if (!a.count)
            PSD_TRY(merging_of(set, stage->table, call->request->step, &a.merging));
        PSD_TRY(psd_key_order_sort(&orders[a.count++], stage->entries.data, stride,
                                   stage->entries.len / stride, session->first, session->end));
        runs.bytes += stage->entries.len * WORK_PER_BYTE;
    }
    return a.count ? psd_runs_visit(&runs) : 0;
}

/* Every rank asks, once all have met; the first does the work. */
static int apply(psd_call *call)
{
    psd_job *job = call->session->job;
    if (call->request->id <= job->applied)
        return 0;
    psd_key_order *orders = calloc(job->n_stages + 1, sizeof *orders);
    int rc = orders ? 0 : psd_no_memory();
    if (job->n_stages)
        job->pristine = 0;
    for (size_t i = 0; i < job->set_count && rc == 0; i++)
        rc = apply_to(call, job->sets[i], orders);
    for (size_t i = 0; orders && i < job->n_stages; i++)
        psd_key_order_free(&orders[i]);
    free(orders);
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
