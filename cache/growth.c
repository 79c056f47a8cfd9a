/* growth.c: a level's memory, as it grows and shrinks.
 *
 * Rows and entries grow at their ends, which is cheap, so a level needs few spare places. The index
 * has to be built anew, so it lags behind them. The host cache must have a place ready for every
 * miss, although most trade theirs, so its rows lag too: they are mapped when they are needed.
 * The budget counts both as if they kept up. */
#include "cache/footprint.h"
#include "cache/state.h"

#define LEAST_STEP 64
#define STEP_BYTES ((size_t)8 << 20) /* of a growth, as far as these shares of the level allow: */
#define MOST_STEP_SHARE 16
#define LEAST_STEP_SHARE 4096

/* Shares of the keys that an index was built for, which it takes beyond those. The first slows
 * searches by a tenth, and has each row indexed nine times while its level grows. */
#define GROWING_LAG 8
#define RESTING_LAG 64

/* A level is at rest after so many ticks, and searches for this share of it, with no new place. */
#define REST_TICKS 16
#define REST_SHARE 128

/* An index without buckets is never read, but its searches still form addresses. */
static const psd_tag_bucket no_buckets[1];

static size_t index_bytes(size_t rows)
{
    return rows ? psd_tags_buckets_for(rows) * sizeof(psd_tag_bucket) : 0;
}

static size_t directory_bytes(size_t indexed, size_t capacity)
{
    return index_bytes(indexed) + capacity * sizeof(psd_entry);
}

size_t psd_footprint_rows(psd_layout layout, size_t rows)
{
    return rows * psd_tier_stride(layout) + directory_bytes(rows, rows);
}

/* With `held` bytes of rows that it has already. */
static uint64_t bytes_for(const psd_level *level, size_t held, size_t rows)
{
    return PSD_MAX(held, rows * level->tier.stride) + directory_bytes(rows, rows);
}

static uint32_t rows_within(const psd_level *level, size_t held, uint64_t bytes)
{
    uint32_t rows = 0;
    for (uint32_t bit = PSD_TIER_MAX_ROWS / 2; bit; bit /= 2)
        if (bytes_for(level, held, rows + bit) <= bytes)
            rows += bit;
    return rows;
}

uint64_t psd_level_bytes(const psd_level *level, uint32_t capacity)
{
    return bytes_for(level, level->region.bytes, capacity);
}

uint32_t psd_level_rows_in(const psd_level *level, uint64_t bytes)
{
    return rows_within(level, level->region.bytes, bytes);
}

uint32_t psd_level_rows_cut_to(const psd_level *level, uint64_t bytes)
{
    const size_t stride = level->tier.stride;
    const size_t kept = psd_region_floor(&level->region, rows_within(level, 0, bytes) * stride);
    return (uint32_t)PSD_MIN(kept / stride, level->tier.capacity);
}

void psd_level_init(psd_level *level, psd_cache_table *table, int which)
{
    psd_cache *cache = table->cache;
    psd_layout layout = psd_layout_of(table->spec.optimizer.kind, table->spec.width);
    psd_backend *owner = which == PSD_DEVICE ? cache->backend : cache->host;
    bool pinned = which == PSD_HOST && !cache->backend->is_host;
    const size_t most_bytes = PSD_MIN(cache->budgets[which].limit, owner->total_bytes);
    const size_t most_rows = PSD_MIN(most_bytes / psd_tier_stride(layout), PSD_TIER_MAX_ROWS);
    *level = (psd_level){
        .table = table,
        .which = which,
        .tier = {.layout = layout,
                 .stride = psd_tier_stride(layout),
                 .index.buckets = (psd_tag_bucket *)no_buckets},
        .region = {.owner = owner,
                   .pinner = pinned ? cache->backend : NULL,
                   .pool = cache->pool,
                   .most_bytes = most_bytes},
        .directory = {.owner = owner,
                      .exact = true,
                      .most_bytes = directory_bytes(most_rows, most_rows)},
        .most_rows = PSD_TIER_MAX_ROWS - 1,
    };
}

void psd_level_fini(psd_level *level)
{
    level->table->cache->budgets[level->which].rows_bytes -=
        psd_level_bytes(level, level->tier.capacity);
    psd_region_fini(&level->region);
    psd_region_fini(&level->directory);
}

/* The entries' old and new spans may overlap, so they go by way of the smaller index, in pieces. */
static int move_entries(psd_backend *backend, const psd_tier *from, const psd_tier *to)
{
    const bool grows = to->index.bucket_count > from->index.bucket_count;
    const psd_tags between = (grows ? from : to)->index;
    const size_t room = between.bucket_count * sizeof(psd_tag_bucket) / sizeof(psd_entry);
    for (size_t done = 0; done < to->used; done += room) {
        size_t count = PSD_MIN(room, to->used - done);
        size_t first = grows ? to->used - done - count : done;
        size_t bytes = count * sizeof(psd_entry);
        PSD_TRY(PSD_CALL(backend, copy, between.buckets, from->entries + first, bytes,
                         backend->index_stream));
        PSD_TRY(PSD_CALL(backend, copy, to->entries + first, between.buckets, bytes,
                         backend->index_stream));
    }
    return 0;
}

static int empty_entries(psd_backend *backend, const psd_tier *tier, uint32_t first)
{
    return PSD_CALL(backend, clear, tier->entries + first,
                    (tier->capacity - first) * sizeof(psd_entry), backend->index_stream);
}

static int reindex(psd_level *level, const psd_tier *to)
{
    psd_backend *backend = level->region.owner;
    uint32_t *rows = &level->table->cache->results->count;
    PSD_TRY(move_entries(backend, &level->tier, to));
    PSD_TRY(empty_entries(backend, to, to->used));
    PSD_TRY(PSD_CALL(backend, clear, to->index.buckets, index_bytes(to->capacity),
                     backend->index_stream));
    PSD_TRY(PSD_CALL(backend, reindex, to, rows));
    PSD_TRY(psd_level_await(level));
    level->rows = *rows;
    return 0;
}

/* Grows either region that is too small, or neither. */
static int take_memory(psd_level *level, uint32_t indexed, uint32_t capacity)
{
    const size_t before = level->directory.bytes;
    const size_t rows_bytes = level->which == PSD_HOST ? 0 : (size_t)capacity * level->tier.stride;
    PSD_TRY(
        psd_region_resize(&level->directory, PSD_MAX(before, directory_bytes(indexed, capacity))));
    int rc = psd_region_resize(&level->region, PSD_MAX(level->region.bytes, rows_bytes));
    if (rc < 0)
        psd_region_resize(&level->directory, before);
    return rc;
}

static psd_tier laid_out(const psd_level *level, uint32_t indexed, uint32_t capacity)
{
    psd_tier tier = level->tier;
    tier.capacity = capacity;
    tier.used = PSD_MIN(tier.used, capacity);
    tier.index.bucket_count = (uint32_t)(index_bytes(indexed) / sizeof(psd_tag_bucket));
    tier.index.buckets = (psd_tag_bucket *)(capacity ? level->directory.base : (void *)no_buckets);
    tier.entries = (psd_entry *)(tier.index.buckets + tier.index.bucket_count);
    return tier;
}

static int resize(psd_level *level, uint32_t capacity, bool keeps_index)
{
    psd_cache *cache = level->table->cache;
    const uint64_t before = psd_level_bytes(level, level->tier.capacity);
    const uint32_t indexed = keeps_index ? level->indexed : capacity;
    PSD_TRY(take_memory(level, indexed, capacity));
    const psd_tier to = laid_out(level, indexed, capacity);
    if (keeps_index) {
        PSD_TRY(psd_break(cache, empty_entries(level->region.owner, &to,
                                               PSD_MIN(level->tier.capacity, capacity))));
    } else {
        psd_host_settle(cache);
        level->rows = level->cursor = 0;
        if (capacity)
            PSD_TRY(psd_break(cache, reindex(level, &to)));
    }
    /* A pull may be reading the other members. */
    level->tier.rows = level->region.base;
    level->tier.entries = to.entries;
    level->tier.index = to.index;
    level->tier.capacity = to.capacity;
    level->tier.used = to.used;
    level->indexed = indexed;
    psd_region_resize(&level->region, PSD_MIN(level->region.bytes, (size_t)capacity * to.stride));
    psd_region_resize(&level->directory, directory_bytes(indexed, capacity));
    cache->budgets[level->which].rows_bytes += psd_level_bytes(level, capacity) - before;
    return 0;
}

int psd_level_resize(psd_level *level, uint32_t capacity)
{
    return resize(level, capacity, false);
}

static bool lags_within(const psd_level *level, uint32_t capacity, uint32_t share)
{
    return capacity >= level->indexed && capacity - level->indexed <= level->indexed / share;
}

int psd_level_extend(psd_level *level, uint32_t capacity)
{
    return resize(level, capacity, lags_within(level, capacity, GROWING_LAG));
}

int psd_level_tend(psd_level *level, uint32_t searches)
{
    const uint32_t capacity = level->tier.capacity;
    level->searches += searches;
    if (level->clock - level->grown_at < REST_TICKS || level->searches < capacity / REST_SHARE ||
        lags_within(level, capacity, RESTING_LAG))
        return 0;
    level->searches = 0;
    /* Without the memory, the index serves as it is. */
    return take_memory(level, capacity, capacity) < 0 ? 0 : psd_level_resize(level, capacity);
}

uint32_t psd_level_step(const psd_level *level)
{
    const size_t capacity = level->tier.capacity;
    const size_t step = PSD_MIN(capacity / MOST_STEP_SHARE, STEP_BYTES / level->tier.stride);
    return (uint32_t)PSD_MAX(PSD_MAX(step, capacity / LEAST_STEP_SHARE), LEAST_STEP);
}

int psd_level_map(psd_level *level, uint32_t places)
{
    const size_t stride = level->tier.stride;
    const size_t mapped = level->region.bytes / stride;
    if (places <= mapped)
        return 0;
    const size_t target = PSD_MAX(places, mapped + psd_level_step(level));
    int rc = psd_region_resize(&level->region, PSD_MIN(target, level->tier.capacity) * stride);
    level->tier.rows = level->region.base;
    if (rc != PSD_ENOMEM)
        return rc;
    PSD_TRY(resize(level, (uint32_t)mapped, mapped > 0));
    psd_budget_refused(&level->table->cache->budgets[level->which], (places - mapped) * stride);
    return PSD_ECROWDED;
}
