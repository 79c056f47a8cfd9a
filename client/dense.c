/* dense.c: an array of floats as a table whose key n is its nth chunk. The table's seed is the
 * array's length. Whole chunks move straight to and from the caller's memory; a last, shorter one
 * goes by way of a chunk of our own. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/client.h"
#include "core/spec.h"

#define MOST_FLOATS (UINT64_C(1) << 32)

typedef struct pieces {
    size_t width, whole, rest; /* floats in a chunk, whole chunks, and floats after them */
    uint64_t *keys;
    float *last_values, *last_gradient; /* the second stays zero past the array's end */
} pieces;

static size_t key_bytes(size_t chunks)
{
    return psd_round_up(chunks * sizeof(uint64_t), 16);
}

static pieces pieces_of(const psd_table *table)
{
    size_t width = table->spec.width;
    size_t count = table->dense_count;
    float *last = (float *)((char *)table->dense_memory + key_bytes(psd_div_up(count, width)));
    return (pieces){width, count / width, count % width, table->dense_memory, last, last + width};
}

static int check_spec(const psd_client *client, const psd_dense_spec *spec)
{
    psd_mode mode = client->sharing.mode;
    PSD_TRY(psd_check_size(spec));
    if (spec->count < 1 || spec->count > MOST_FLOATS)
        return psd_fail(PSD_EINVAL, "a dense array has %zu floats, and must have 1 to %" PRIu64,
                        spec->count, MOST_FLOATS);
    if (spec->optimizer.kind == PSD_ROWWISE_ADAGRAD || spec->optimizer.kind == PSD_CTR)
        return psd_fail(PSD_EINVAL, "a dense array takes sgd, adagrad or adam, not %s",
                        psd_optimizer_name(spec->optimizer.kind));
    if (spec->send_every && mode != PSD_MODE_SHARED && mode != PSD_MODE_DIRECT)
        return psd_fail(PSD_EINVAL, "`send_every` is for shared and direct clients");
    if (client->ranks > 1)
        return psd_fail(PSD_EINVAL, "a rank owns only a slice of a dense array: share the job in "
                                    "synchronous mode instead");
    for (size_t i = 0; spec->initial && i < spec->count; i++)
        if (!__builtin_isfinite(spec->initial[i]))
            return psd_fail(PSD_EINVAL, "initial value %zu of a dense array is not finite", i);
    return 0;
}

/* `image` is what the device memory starts as: the keys, and two chunks of zeros. */
static int set_up(psd_table *table, const psd_dense_spec *spec, void *image, size_t bytes)
{
    psd_client *client = table->client;
    const size_t width = table->spec.width;
    const size_t whole = spec->count / width;
    const size_t rest = spec->count % width;
    uint64_t *keys = image;
    for (size_t i = 0; i < whole + (rest > 0); i++)
        keys[i] = i;
    if (!table->dense_memory)
        PSD_TRY(psd_cache_device_alloc(client->cache, bytes, &table->dense_memory));
    PSD_TRY(psd_cache_device_copy(client->cache, table->dense_memory, image, bytes, NULL));
    if (spec->initial && client->cluster.writer) {
        float *last = (float *)((char *)image + bytes) - width;
        memcpy(last, spec->initial + whole * width, rest * sizeof *last);
        PSD_TRY(psd_store_rows(table, &(psd_rows){whole, keys, spec->initial, NULL},
                               PSD_MERGE__IF_ABSENT));
        PSD_TRY(psd_store_rows(table, &(psd_rows){rest > 0, keys + whole, last, NULL},
                               PSD_MERGE__IF_ABSENT));
    }
    table->dense_count = spec->count;
    return 0;
}

static int open_dense(psd_client *client, const char *name, const psd_dense_spec *spec,
                      psd_table **out)
{
    PSD_TRY(psd_require(out));
    PSD_TRY(check_spec(client, spec));
    psd_sharing sharing = {client->sharing.mode, spec->send_every};
    if (sharing.mode == PSD_MODE_SHARED || sharing.mode == PSD_MODE_DIRECT)
        sharing.mode = spec->send_every ? PSD_MODE_SHARED : PSD_MODE_DIRECT;
    psd_table_spec rows = {sizeof rows, (uint32_t)PSD_MIN(spec->count, PSD_DENSE_CHUNK),
                           spec->optimizer, .seed = spec->count};
    psd_table *table;
    int rc = psd_table_open_as(client, name, &rows, sharing, &table);
    if (rc == PSD_EMISMATCH)
        return psd_fail(rc, "%s; a dense array's seed is its length", psd_last_error());
    PSD_TRY(rc);
    if (table->sharing.mode != sharing.mode || table->sharing.staleness != sharing.staleness)
        return psd_fail(PSD_EINVAL, "\"%s\" is open already, as a table or with another send_every",
                        name);
    if (!table->dense_count) {
        size_t bytes =
            key_bytes(psd_div_up(spec->count, rows.width)) + 2 * sizeof(float) * rows.width;
        void *image = calloc(1, bytes);
        rc = image ? set_up(table, spec, image, bytes) : psd_no_memory();
        free(image);
    }
    if (rc == 0)
        *out = table;
    return rc;
}

int psd_dense_open(psd_client *client, const char *name, const psd_dense_spec *spec,
                   psd_table **table)
{
    PSD_CLIENT_CALL(client, open_dense(client, name, spec, table));
}

static int check_dense(const psd_table *table, const float *array)
{
    PSD_TRY(psd_require(array));
    return table->dense_count
               ? 0
               : psd_fail(PSD_EINVAL, "table \"%s\" was not opened as a dense array", table->name);
}

/* The keys never change, so one ticket serves every pull up to the next push, and that too. */
static int ensure_ticket(psd_table *table, pieces p, psd_stream stream)
{
    if (table->dense_ticket)
        return 0;
    psd_slot slots[] = {{.keys = p.keys, .count = p.whole}, {.keys = p.keys + p.whole, .count = 1}};
    psd_batch batch = {sizeof batch, slots, p.rest ? 2 : 1,
                       .evaluate = !table->client->cluster.writer};
    return psd_cache_prefetch(table->cache, &batch, stream, &table->dense_ticket);
}

static int pull(psd_table *table, float *values, psd_stream stream)
{
    PSD_TRY(check_dense(table, values));
    pieces p = pieces_of(table);
    psd_matrix outputs[] = {{.data = values}, {.data = p.last_values}};
    PSD_TRY(ensure_ticket(table, p, stream));
    PSD_TRY(psd_table_pull(table, table->dense_ticket, outputs, stream));
    return p.rest ? psd_cache_device_copy(table->client->cache, values + p.whole * p.width,
                                          p.last_values, p.rest * sizeof(float), stream)
                  : 0;
}

int psd_dense_pull(psd_table *table, float *values, psd_stream stream)
{
    PSD_TABLE_CALL(table, pull(table, values, stream));
}

static int push(psd_table *table, const float *gradient, const psd_push_options *options,
                psd_stream stream)
{
    PSD_TRY(check_dense(table, gradient));
    PSD_TRY(psd_check_writer(table->client));
    pieces p = pieces_of(table);
    psd_matrix slots[] = {{.data = (float *)gradient}, {.data = p.last_gradient}};
    if (p.rest)
        PSD_TRY(psd_cache_device_copy(table->client->cache, p.last_gradient,
                                      gradient + p.whole * p.width, p.rest * sizeof(float),
                                      stream));
    PSD_TRY(ensure_ticket(table, p, stream));
    psd_gradient whole = {table->dense_ticket, slots, NULL};
    PSD_TRY(psd_table_push(table, &whole, 1, options, stream));
    table->dense_ticket = 0;
    return 0;
}

int psd_dense_push(psd_table *table, const float *gradient, const psd_push_options *options,
                   psd_stream stream)
{
    PSD_TABLE_CALL(table, push(table, gradient, options, stream));
}
