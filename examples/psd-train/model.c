/* model.c: everything runs on the device's default stream, so calls take effect in their order. */
#include "model.h"

#include <stdlib.h>
#include <string.h>

#include "sums.h"

/* A pulled CTR row: show, click, the scalar weight, the vector. */
enum { CTR_WEIGHT = 2, CTR_VECTOR = 3 };
enum { BIAS }; /* the first table */

typedef struct device_buffer {
    char *memory;
    size_t capacity;
} device_buffer;

typedef struct table {
    const char *name;
    psd_table *handle;
    size_t width;
    device_buffer rows; /* a step's pulled values, and then their gradients */
} table;

/* A queued batch. On the device, its block is followed by room for the logits. */
typedef struct queued_batch {
    batch shape; /* without a block */
    bool training;
    device_buffer block;
    psd_ticket tickets[MAX_TABLES];
} queued_batch;

struct model {
    psd_client *client;
    model_settings settings;
    int gpu; /* -1 on the CPU */
    uint32_t table_count;
    table tables[MAX_TABLES];
    device_buffer bias_key, scratch;
    ARRAY(float) results;
    psd_slot slots[MAX_FIELDS];
    psd_matrix matrices[MAX_TABLES][MAX_FIELDS];
    uint32_t queue_size;
    uint64_t queued, stepped;
    queued_batch *queue;
};

/* Nothing on the device uses a buffer when it is replaced: each step ends with a copy that waits.
 */
static int reserve(model *m, device_buffer *buffer, size_t bytes, failure *why)
{
    if (bytes <= buffer->capacity)
        return 0;
    void *memory;
    bytes += bytes / 8;
    TRY(from_psd(psd_device_alloc(m->client, bytes, &memory), why));
    psd_device_free(m->client, buffer->memory);
    *buffer = (device_buffer){memory, bytes};
    return 0;
}

static int open_table(model *m, const char *name, psd_optimizer_kind kind, uint32_t width,
                      float initial_range, failure *why)
{
    psd_table_spec spec = {.size = sizeof spec, .width = width, .seed = m->settings.seed};
    TRY(from_psd(psd_optimizer_defaults(kind, &spec.optimizer), why));
    if (kind == PSD_CTR) {
        spec.optimizer.ctr.scalar.rate = spec.optimizer.ctr.vector.rate = m->settings.rate;
    } else {
        spec.optimizer.rate = m->settings.rate;
        spec.optimizer.epsilon = 1e-8;
    }
    if (initial_range > 0)
        spec.initializer = (psd_initializer){PSD_INIT_UNIFORM, -initial_range, initial_range};
    table *t = &m->tables[m->table_count++];
    *t = (table){.name = name, .width = width};
    return from_psd(psd_table_open(m->client, name, &spec, &t->handle), why);
}

static int open_tables(model *m, failure *why)
{
    const uint64_t key = 0;
    TRY(reserve(m, &m->bias_key, sizeof key, why));
    TRY(from_psd(psd_device_copy(m->client, m->bias_key.memory, &key, sizeof key, NULL), why));
    TRY(open_table(m, "bias", PSD_ADAGRAD, 1, 0, why));
    if (m->settings.kind == MODEL_CTR)
        return open_table(m, "ctr", PSD_CTR, CTR_VECTOR + m->settings.width, 0, why);
    TRY(open_table(m, "linear", PSD_ADAGRAD, 1, 0, why));
    if (m->settings.kind == MODEL_FM)
        return open_table(m, "factors", PSD_ROWWISE_ADAGRAD, m->settings.width, 0.01F, why);
    return 0;
}

int model_open(psd_client *client, const model_settings *settings, uint32_t lookahead, model **out,
               failure *why)
{
    model *m = allocate(1, sizeof *m);
    const char *number = strchr(psd_device(client), ':');
    m->gpu = number ? (int)strtol(number + 1, NULL, 10) : -1;
    m->client = client;
    m->settings = *settings;
    m->queue_size = lookahead + 1;
    m->queue = allocate(m->queue_size, sizeof *m->queue);
    if (open_tables(m, why) < 0) {
        model_close(m);
        return -1;
    }
    *out = m;
    return 0;
}

void model_close(model *m)
{
    /* The library may read a batch's keys until its tickets end. After a failed step some have
     * ended already, and releasing those is refused. */
    for (; m->stepped < m->queued; m->stepped++) {
        for (uint32_t t = 0; t < m->table_count; t++)
            psd_release(m->tables[t].handle, m->queue[m->stepped % m->queue_size].tickets[t]);
    }
    for (uint32_t i = 0; i < m->queue_size; i++)
        psd_device_free(m->client, m->queue[i].block.memory);
    for (uint32_t t = 0; t < m->table_count; t++)
        psd_device_free(m->client, m->tables[t].rows.memory);
    psd_device_free(m->client, m->bias_key.memory);
    psd_device_free(m->client, m->scratch.memory);
    free(m->results.items);
    free(m->queue);
    free(m);
}

uint32_t model_queued(const model *m)
{
    return (uint32_t)(m->queued - m->stepped);
}

int model_queue(model *m, const batch *b, bool training, failure *why)
{
    queued_batch *q = &m->queue[m->queued++ % m->queue_size];
    q->shape = *b;
    q->shape.block.items = NULL;
    q->training = training;
    TRY(reserve(m, &q->block, b->block.count + b->examples * sizeof(float), why));
    char *block = q->block.memory;
    TRY(from_psd(psd_device_copy(m->client, block, b->block.items, b->block.count, NULL), why));

    const psd_slot bias_slot = {.keys = m->bias_key.memory, .count = 1};
    const psd_batch bias = {
        .size = sizeof bias, .slots = &bias_slot, .slot_count = 1, .evaluate = !training};
    const int32_t *offsets = (const int32_t *)(block + batch_offsets_at(b));
    for (size_t f = 0; f < b->fields; f++)
        m->slots[f] = (psd_slot){.keys = block,
                                 .count = b->keys,
                                 .offsets = offsets + f * b->examples,
                                 .bags = b->examples};
    const psd_batch fields = {.size = sizeof fields,
                              .slots = m->slots,
                              .slot_count = b->fields,
                              .key_count = b->keys,
                              .offsets_32 = true,
                              .evaluate = !training};
    for (uint32_t t = 0; t < m->table_count; t++) {
        const psd_batch *keys = t == BIAS ? &bias : &fields;
        TRY(from_psd(psd_prefetch(m->tables[t].handle, keys, NULL, &q->tickets[t]), why));
    }
    return 0;
}

static int pull(model *m, const queued_batch *q, uint32_t t, failure *why)
{
    table *from = &m->tables[t];
    const size_t fields = t == BIAS ? 1 : q->shape.fields;
    const size_t examples = t == BIAS ? 1 : q->shape.examples;
    TRY(reserve(m, &from->rows, examples * fields * from->width * sizeof(float), why));
    for (size_t f = 0; f < fields; f++)
        m->matrices[t][f] =
            (psd_matrix){(float *)from->rows.memory + f * from->width, fields * from->width};
    return from_psd(psd_pull(from->handle, q->tickets[t], m->matrices[t], NULL), why);
}

int model_pull(model *m, failure *why)
{
    for (uint32_t t = 0; t < m->table_count; t++)
        TRY(pull(m, &m->queue[m->stepped % m->queue_size], t, why));
    return 0;
}

static int compute(model *m, const queued_batch *q, float *labels, failure *why)
{
    const table *first = &m->tables[BIAS + 1], *last = &m->tables[m->table_count - 1];
    sums s = {.examples = q->shape.examples,
              .fields = q->shape.fields,
              .width = m->settings.kind == MODEL_LR ? 0 : m->settings.width,
              .labels = labels,
              .logits = labels + q->shape.examples,
              .bias = (float *)m->tables[BIAS].rows.memory,
              .weights = (float *)first->rows.memory,
              .weight_stride = first->width,
              .vectors = (float *)last->rows.memory,
              .vector_stride = last->width};
    if (m->settings.kind == MODEL_CTR) {
        s.counts = s.weights;
        s.weights += CTR_WEIGHT;
        s.vectors += CTR_VECTOR;
    }
    TRY(reserve(m, &m->scratch, s.examples * (2 * s.width + 1) * sizeof(float), why));
    s.errors = (float *)m->scratch.memory;
    s.totals = s.errors + s.examples;
    s.pairs = s.totals + s.examples * s.width;
    if (m->gpu < 0) {
        sums_on_cpu(&s, q->training);
        return 0;
    }
    const char *problem = sums_on_gpu(&s, q->training, m->gpu);
    return problem ? fail(why, "cannot run the model on GPU %d: %s", m->gpu, problem) : 0;
}

static int push(model *m, const queued_batch *q, uint32_t t)
{
    psd_gradient gradient = {.ticket = q->tickets[t], .slots = m->matrices[t]};
    psd_push_options options = {.size = sizeof options};
    if (m->settings.kind == MODEL_CTR && t != BIAS) {
        gradient.slot_ids = q->shape.field_ids;
        options.batch_size = q->shape.examples;
    }
    return psd_push(m->tables[t].handle, &gradient, 1, &options, NULL);
}

int model_step(model *m, predictions *out, failure *why)
{
    const queued_batch *q = &m->queue[m->stepped % m->queue_size];
    float *labels = (float *)(q->block.memory + batch_labels_at(&q->shape));
    TRY(compute(m, q, labels, why));
    for (uint32_t t = 0; t < m->table_count; t++)
        TRY(from_psd(q->training ? push(m, q, t) : psd_release(m->tables[t].handle, q->tickets[t]),
                     why));
    m->stepped++;

    const size_t examples = q->shape.examples;
    RESERVE(m->results, 2 * examples);
    float *results = m->results.items;
    *out = (predictions){q->shape.examples, q->shape.checksum, results, results + examples};
    return from_psd(psd_device_copy(m->client, results, labels, 2 * examples * sizeof(float), NULL),
                    why);
}

int model_read_stats(model *m, model_stats *out, failure *why)
{
    out->count = m->table_count;
    for (uint32_t t = 0; t < m->table_count; t++) {
        out->tables[t] = (table_stats){m->tables[t].name, {.size = sizeof(psd_stats)}};
        TRY(from_psd(psd_table_stats(m->tables[t].handle, &out->tables[t].stats), why));
    }
    return 0;
}
