/* keyed.c: get and set. Each row is read or written where it lies, so a bulk load or a lookup
 * evicts nothing, and needs no room in the caches. */
#include "cache/state.h"
#include "core/compose.h"

#define GRAIN 512
#define AHEAD 16

typedef struct job {
    psd_cache_table *table;
    const uint64_t *keys;
    size_t count;
    float *weights, *state; /* only read by a set */
    bool *found;
    uint32_t step;
    size_t first; /* of the keys in the shuttle */
    psd_shuttle *shuttle;
} job;

static bool is_padding(const psd_cache_table *table, uint64_t key)
{
    return table->spec.has_padding_key && key == table->spec.padding_key;
}

/* Finds the next keys in both levels. */
static int locate(job *j)
{
    psd_cache *cache = j->table->cache;
    PSD_TRY(psd_shuttle_take(j->table, j->count - j->first, UINT32_MAX, &j->shuttle));
    psd_roster device = j->shuttle->device;
    psd_roster host = {device.count, device.keys, j->shuttle->host_places};
    memcpy(device.keys, j->keys + j->first, device.count * sizeof *device.keys);
    PSD_TRY(PSD_CALL(cache->backend, locate, &j->table->levels[PSD_DEVICE].tier, &device));
    PSD_TRY(PSD_CALL(cache->host, locate, &j->table->levels[PSD_HOST].tier, &host));
    return psd_break(cache, psd_await_index(cache));
}

static int ferry(const job *j, bool inward)
{
    psd_cache *cache = j->table->cache;
    psd_shuttle *s = j->shuttle;
    if (!j->table->levels[PSD_DEVICE].rows)
        return 0;
    PSD_TRY(PSD_CALL(cache->backend, ferry, &j->table->levels[PSD_DEVICE].tier, &s->device,
                     s->stage, inward));
    return psd_break(cache, psd_await_swaps(cache));
}

static bool is_cached(const psd_shuttle *s, size_t i)
{
    return (s->device.places[i] & s->host_places[i]) != PSD_NO_PLACE;
}

/* In the host cache, or else in the shuttle. */
static float *row_at(const job *j, size_t i)
{
    const psd_tier *host = &j->table->levels[PSD_HOST].tier;
    uint32_t place = j->shuttle->host_places[i];
    return (float *)(place == PSD_NO_PLACE ? j->shuttle->stage + i * host->stride
                                           : psd_tier_row(host, place));
}

/* The same, in a loop that goes on to `end`. */
static float *visit_row(const job *j, size_t i, size_t end)
{
    if (i + AHEAD < end)
        psd_prefetch_bytes(row_at(j, i + AHEAD), j->table->levels[PSD_HOST].tier.stride);
    return row_at(j, i);
}

static void enlist(psd_roster *roster, uint64_t key, uint32_t place)
{
    roster->keys[roster->count] = key;
    roster->places[roster->count++] = place;
}

static void copy_or_zero(float *to, const float *from, size_t count, bool exists)
{
    if (exists)
        memcpy(to, from, count * sizeof *to);
    else
        memset(to, 0, count * sizeof *to);
}

static void read_rows(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const psd_layout layout = j->table->levels[PSD_HOST].tier.layout;
    for (size_t i = begin; i < end; i++) {
        const float *row = visit_row(j, i, end);
        size_t at = j->first + i;
        bool exists = j->shuttle->uses[i] && psd_row_tail_of(layout, row)->flags & PSD_ROW_EXISTS;
        copy_or_zero(j->weights + at * layout.width, row, layout.width, exists);
        if (j->state)
            copy_or_zero(j->state + at * layout.state_width, row + layout.width, layout.state_width,
                         exists);
        if (j->found)
            j->found[at] = exists;
    }
}

static int get_some(job *j)
{
    psd_shuttle *s = j->shuttle;
    PSD_TRY(ferry(j, false));
    for (uint32_t i = 0; i < s->device.count; i++) {
        s->uses[i] = is_cached(s, i); /* here: whether it has a record */
        if (!s->uses[i] && !is_padding(j->table, s->device.keys[i]))
            enlist(&s->fetched, s->device.keys[i], i);
    }
    PSD_TRY(psd_store_transfer(j->table, NULL, NULL, &s->fetched, s->stage, s->found));
    for (uint32_t nth = 0; nth < s->fetched.count; nth++)
        s->uses[s->fetched.places[nth]] = s->found[nth];
    psd_pool_run(j->table->cache->pool, s->device.count, GRAIN, read_rows, j);
    return 0;
}

static void write_rows(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const psd_table_spec *spec = &j->table->spec;
    const psd_layout layout = j->table->levels[PSD_HOST].tier.layout;
    for (size_t i = begin; i < end; i++) {
        if (!j->shuttle->uses[i])
            continue;
        size_t at = j->first + i;
        float *row = visit_row(j, i, end);
        psd_row_compose(spec, j->weights + at * layout.width,
                        j->state ? j->state + at * layout.state_width : NULL, j->step, row);
        psd_row_tail_of(layout, row)->flags |= PSD_ROW_DIRTY;
    }
}

/* Here `uses` says which positions are their key's last. The room for moves holds a set of the keys
 * so far, each of whose cells is zero or 1 + a position. */
static void find_last_values(const psd_shuttle *s)
{
    const psd_roster all = s->device;
    const uint32_t cell_count = all.count * (uint32_t)(sizeof *s->moves / sizeof(uint32_t));
    uint32_t *cells = memset(s->moves, 0, cell_count * sizeof *cells);
    for (uint32_t i = all.count; i--;) {
        uint32_t cell = psd_hash_bucket(psd_key_hash(all.keys[i]), cell_count);
        while (cells[cell] && all.keys[cells[cell] - 1] != all.keys[i])
            cell = cell + 1 == cell_count ? 0 : cell + 1;
        s->uses[i] = !cells[cell];
        if (cells[cell])
            all.places[i] = PSD_NO_PLACE;
        cells[cell] = i + 1;
    }
}

static int set_some(job *j)
{
    psd_shuttle *s = j->shuttle;
    find_last_values(s);
    for (uint32_t i = 0; i < s->device.count; i++)
        if (s->uses[i] && !is_cached(s, i))
            enlist(&s->written, s->device.keys[i], i);
    psd_pool_run(j->table->cache->pool, s->device.count, GRAIN, write_rows, j);
    PSD_TRY(ferry(j, true));
    return psd_store_transfer(j->table, &s->written, s->stage, NULL, NULL, NULL);
}

static int run(job *j, int (*some)(job *))
{
    PSD_TRY(psd_baton_call_begin(j->table->cache));
    int rc = psd_table_settle(j->table);
    while (rc == 0 && j->first < j->count && (rc = locate(j)) == 0) {
        rc = some(j);
        j->first += j->shuttle->device.count;
    }
    return psd_baton_call_end(j->table->cache, rc);
}

static int check_arrays(const uint64_t *keys, size_t count, const float *weights)
{
    return count && (!keys || !weights) ? psd_fail(PSD_EINVAL, "keys or weights is NULL") : 0;
}

int psd_cache_get(psd_cache_table *table, const uint64_t *keys, size_t count, float *weights,
                  float *state, bool *found)
{
    PSD_TRY(check_arrays(keys, count, weights));
    job j = {.table = table, .keys = keys, .count = count};
    j.weights = weights;
    j.state = state;
    j.found = found;
    return run(&j, get_some);
}

int psd_cache_set(psd_cache_table *table, const uint64_t *keys, size_t count, const float *weights,
                  const float *state, uint64_t step)
{
    PSD_TRY(check_arrays(keys, count, weights));
    PSD_TRY(
        psd_rows_check(table->cache->pool, &table->spec, &(psd_rows){count, keys, weights, state}));
    job j = {table, keys, count, (float *)weights, (float *)state, .step = (uint32_t)step};
    return run(&j, set_some);
}
