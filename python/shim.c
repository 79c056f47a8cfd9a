#include "python/shim.h"

#include <stdlib.h>

#define ERROR_NAME(name, code, text) #name " " #code "\n"
#define STAT_NAME(name, help) #name "\n"
PSD_API const char *const psd_python_errors = PSD_ERRORS(ERROR_NAME);
PSD_API const char *const psd_python_stats = PSD_STATS(STAT_NAME);

/* The caller frees its slots. */
static int describe(const psd_python_layout *layout, const psd_python_bags *bags, psd_batch *batch)
{
    psd_slot *slots = malloc(layout->slot_count * sizeof *slots);
    if (!slots)
        return PSD_PYTHON_ENOMEM;
    const size_t feature_bytes = bags->bags * (bags->offsets_32 ? 4 : 8);
    for (size_t s = 0; s < layout->slot_count; s++) {
        const psd_python_slot *slot = &layout->slots[s];
        slots[s] = (psd_slot){.keys = bags->keys,
                              .count = bags->count,
                              .weights = bags->weights,
                              .key_add = slot->key_add,
                              .pooling = slot->mean ? PSD_POOL_MEAN : PSD_POOL_SUM};
        if (bags->offsets) {
            slots[s].offsets = (const char *)bags->offsets + slot->feature * feature_bytes;
            slots[s].bags = bags->bags;
        } else if (bags->bags) {
            slots[s].bag_size = bags->count / bags->bags;
        }
    }
    *batch = (psd_batch){.size = sizeof *batch,
                         .slots = slots,
                         .slot_count = layout->slot_count,
                         .key_count = bags->count * layout->key_uses,
                         .keys_32 = bags->keys_32,
                         .offsets_32 = bags->offsets_32,
                         .no_last_offset = bags->no_last_offset,
                         .evaluate = bags->evaluate};
    return 0;
}

int psd_python_prefetch(psd_table *table, const psd_python_layout *layout,
                        const psd_python_bags *bags, psd_stream stream, psd_ticket *ticket)
{
    psd_batch batch;
    if (describe(layout, bags, &batch) < 0)
        return PSD_PYTHON_ENOMEM;
    int rc = psd_prefetch(table, &batch, stream, ticket);
    free((void *)batch.slots);
    return rc;
}

int psd_python_router_plan(psd_router *router, const psd_python_layout *layout,
                           const psd_python_bags *bags, uint64_t *keys, int64_t *counts,
                           psd_stream stream)
{
    psd_batch batch;
    if (describe(layout, bags, &batch) < 0)
        return PSD_PYTHON_ENOMEM;
    int rc = psd_router_plan(router, &batch, keys, counts, stream);
    free((void *)batch.slots);
    return rc;
}

static void fill_matrices(const psd_python_layout *layout, float *data, size_t stride,
                          psd_matrix *matrices)
{
    for (size_t s = 0; s < layout->slot_count; s++) {
        matrices[s].data = data ? data + layout->slots[s].column : NULL;
        matrices[s].stride = stride;
    }
}

int psd_python_pull(psd_table *table, psd_ticket ticket, const psd_python_layout *layout,
                    float *data, size_t stride, psd_stream stream)
{
    psd_matrix *matrices = malloc(layout->slot_count * sizeof *matrices);
    if (!matrices)
        return PSD_PYTHON_ENOMEM;
    fill_matrices(layout, data, stride, matrices);
    int rc = psd_pull(table, ticket, matrices, stream);
    free(matrices);
    return rc;
}

int psd_python_router_pass(psd_router *router, const psd_python_layout *layout, float *rows,
                           size_t row_stride, float *data, size_t stride, bool sum,
                           psd_stream stream)
{
    psd_matrix *matrices = malloc(layout->slot_count * sizeof *matrices);
    if (!matrices)
        return PSD_PYTHON_ENOMEM;
    fill_matrices(layout, data, stride, matrices);
    psd_matrix distinct = {.stride = row_stride};
    distinct.data = rows;
    int rc = sum ? psd_router_sum(router, matrices, &distinct, stream)
                 : psd_router_pool(router, &distinct, matrices, stream);
    free(matrices);
    return rc;
}

int psd_python_push(psd_table *table, const psd_optimizer *optimizer,
                    const psd_python_gradient *parts, size_t count, float scale, psd_stream stream)
{
    size_t slots = 0;
    for (size_t i = 0; i < count; i++)
        slots += parts[i].layout->slot_count;
    psd_gradient *gradients = malloc((count + 1) * sizeof *gradients + slots * sizeof(psd_matrix));
    if (!gradients)
        return PSD_PYTHON_ENOMEM;
    psd_matrix *matrices = (psd_matrix *)(gradients + count);
    for (size_t i = 0; i < count; i++) {
        gradients[i] = (psd_gradient){.ticket = parts[i].ticket, .slots = matrices};
        fill_matrices(parts[i].layout, parts[i].data, parts[i].stride, matrices);
        matrices += parts[i].layout->slot_count;
    }
    psd_push_options options = {.size = sizeof options, .scale = scale};
    int rc = psd_table_set_optimizer(table, optimizer);
    if (rc == 0)
        rc = psd_push(table, gradients, count, &options, stream);
    free(gradients);
    return rc;
}
