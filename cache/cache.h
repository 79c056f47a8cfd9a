/* cache.h: a client's device and host caches, and the pipeline that fills them.
 *
 * Functions mirror those of psd.h, which holds their contracts, and they validate batches,
 * tickets and arrays. All are thread-safe. The caller checks handles, modes and `size` members. */
#ifndef PSD_CACHE_CACHE_H
#define PSD_CACHE_CACHE_H

#include "cache/store.h"
#include "core/pool.h"
#include "psd.h"

typedef struct psd_backend psd_backend;
typedef struct psd_cache psd_cache;
typedef struct psd_cache_table psd_cache_table;

/* The pool outlives the backend. */
int psd_cpu_backend_open(psd_pool *pool, psd_backend **backend);

typedef struct psd_cache_options {
    psd_backend *backend;              /* becomes the cache's, even if opening fails */
    psd_pool *pool;                    /* outlives the cache */
    uint64_t device_bytes, host_bytes; /* 0: the default */
    uint32_t local_ranks;
    uint64_t *store_bytes; /* if given, gets the half of the host budget that the caches leave */
    uint32_t relay_share;  /* for tests: the CPU always trades this many eighths of a trip */
} psd_cache_options;

int psd_cache_open(const psd_cache_options *options, psd_cache **cache);

/* Closes its tables too, and writes nothing. */
void psd_cache_close(psd_cache *cache);

const char *psd_cache_device(const psd_cache *cache);
int psd_cache_device_alloc(psd_cache *cache, size_t bytes, void **memory);
void psd_cache_device_free(psd_cache *cache, void *memory);
int psd_cache_device_copy(psd_cache *cache, void *to, const void *from, size_t bytes,
                          psd_stream stream);
int psd_cache_route(psd_cache *cache, const uint64_t *keys, size_t count, uint32_t ranks,
                    int32_t *owners, psd_stream stream);

/* The spec has passed psd_spec_check. */
int psd_cache_table_open(psd_cache *cache, const psd_table_spec *spec, psd_store store,
                         psd_cache_table **table);

/* Ends its tickets, and writes nothing. */
void psd_cache_table_close(psd_cache_table *table);

int psd_cache_limit(psd_cache_table *table, uint64_t device_rows, uint64_t host_rows);

/* What one push applies. */
typedef struct psd_update {
    const psd_optimizer *optimizer; /* checked, and of the table's kind */
    uint64_t push_number;           /* from 1 */
    uint64_t step;                  /* the job's step in progress */
    psd_push_options options;
    bool sums_only; /* see PSD_SUMS; psd_cache_refresh must follow */
} psd_update;

int psd_cache_prefetch(psd_cache_table *table, const psd_batch *batch, psd_stream stream,
                       psd_ticket *ticket);
int psd_cache_pull(psd_cache_table *table, psd_ticket ticket, const psd_matrix *outputs,
                   psd_stream stream);
int psd_cache_push(psd_cache_table *table, const psd_gradient *gradients, size_t count,
                   const psd_update *update, psd_stream stream);
int psd_cache_release(psd_cache_table *table, psd_ticket ticket);

/* The router only remembers the client. A pass pools the rows, or overwrites them with sums. */
int psd_cache_router_open(psd_cache_table *table, psd_client *client, psd_router **router);
void psd_cache_router_close(psd_router *router);
psd_client *psd_cache_router_client(const psd_router *router);
int psd_cache_router_plan(psd_router *router, const psd_batch *batch, uint32_t ranks,
                          uint64_t *keys, int64_t *counts, psd_stream stream);
int psd_cache_router_pass(psd_router *router, const psd_matrix *rows, const psd_matrix *slots,
                          bool sums, psd_stream stream);

int psd_cache_get(psd_cache_table *table, const uint64_t *keys, size_t count, float *weights,
                  float *state, bool *found);
int psd_cache_set(psd_cache_table *table, const uint64_t *keys, size_t count, const float *weights,
                  const float *state, uint64_t step);

/* Waits for queued pushes, and writes every changed row to the store. The rows stay cached, and
 * the store gets no further write until the next push or set. */
int psd_cache_flush(psd_cache_table *table);

/* Empties both caches, changed rows included. Open tickets fetch their rows again. */
int psd_cache_forget(psd_cache_table *table);

/* Flushes and forgets in one turn, and keeps the memory for the rows to come. */
int psd_cache_refresh(psd_cache_table *table);

/* Updates skipped so far for a non-finite gradient. It does not wait for queued pushes. */
uint64_t psd_cache_skipped(psd_cache_table *table);

int psd_cache_stats(psd_cache_table *table, psd_stats *stats);

#endif
