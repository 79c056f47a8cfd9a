/* level.c: a tier's memory, its clock, and the search for places. */
#include "cache/carve.h"
#include "cache/footprint.h"
#include "cache/state.h"

/* A row's count of uses halves in the time that the cache takes to turn over this many times. */
#define TURNOVERS_PER_HALF_LIFE 8
#define EVICTION_RATE_TICKS 16

/* Until a level is full, a sample of the later ticks is enough to learn its hot rows. */
#define FIRST_TICKS 16
#define TICKS_PER_SAMPLE 8

/* Victims are the worst of a sample, this many times their number. The CPU's is smaller. */
#define DEVICE_SAMPLE 16
#define HOST_SAMPLE 8
#define LEAST_SAMPLE 4096

/* An index without buckets is never read, but its searches still form addresses. */
static const psd_tag_bucket no_buckets[1];

static size_t lay_out(psd_tier *tier, uint8_t *memory, size_t capacity)
{
    psd_carver carver = {.align = sizeof(psd_tag_bucket)};
    carver.memory = memory;
    tier->capacity = (uint32_t)capacity;
    tier->used = PSD_MIN(tier->used, tier->capacity);
    tier->index.bucket_count = capacity ? psd_tags_buckets_for(capacity) : 0;
    tier->rows = psd_carve(&carver, capacity, tier->stride);
    PSD_CARVE(&carver, tier->entries, capacity);
    PSD_CARVE(&carver, tier->index.buckets, tier->index.bucket_count);
    if (!capacity)
        tier->index.buckets = (psd_tag_bucket *)no_buckets;
    return carver.bytes;
}

size_t psd_footprint_rows(psd_layout layout, size_t rows)
{
    return lay_out(&(psd_tier){.stride = psd_tier_stride(layout)}, NULL, rows);
}

uint32_t psd_level_rows_in(const psd_level *level, uint64_t bytes)
{
    uint32_t rows = 0;
    for (uint32_t bit = PSD_TIER_MAX_ROWS / 2; bit; bit /= 2)
        if (psd_footprint_rows(level->tier.layout, rows + bit) <= bytes)
            rows += bit;
    return rows;
}

void psd_level_init(psd_level *level, psd_cache_table *table, int which)
{
    psd_cache *cache = table->cache;
    psd_layout layout = psd_layout_of(table->spec.optimizer.kind, table->spec.width);
    psd_backend *owner = which == PSD_DEVICE ? cache->backend : cache->host;
    bool pinned = which == PSD_HOST && !cache->backend->is_host;
    *level = (psd_level){
        .table = table,
        .which = which,
        .tier = {.layout = layout, .stride = psd_tier_stride(layout)},
        .region = {.owner = owner,
                   .pinner = pinned ? cache->backend : NULL,
                   .pool = cache->pool,
                   .most_bytes = PSD_MIN(cache->budgets[which].limit, owner->total_bytes)},
        .most_rows = PSD_TIER_MAX_ROWS - 1,
    };
    lay_out(&level->tier, NULL, 0);
}

/* For the phases queued on its index stream. */
int psd_level_await(psd_level *level)
{
    return level->which == PSD_DEVICE ? psd_await_index(level->table->cache) : 0;
}

/* The entries' old and new spans may overlap, so they go by way of the larger index, in pieces. */
static int move_entries(psd_backend *backend, const psd_tier *from, const psd_tier *to)
{
    const bool grows = to->capacity > from->capacity;
    const psd_tags between = (grows ? to : from)->index;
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

static int reindex(psd_level *level, const psd_tier *to)
{
    psd_backend *backend = level->region.owner;
    uint32_t *rows = &level->table->cache->results->count;
    PSD_TRY(move_entries(backend, &level->tier, to));
    PSD_TRY(PSD_CALL(backend, reindex, to, rows));
    PSD_TRY(psd_level_await(level));
    level->rows = *rows;
    return 0;
}

int psd_level_resize(psd_level *level, uint32_t capacity)
{
    psd_cache *cache = level->table->cache;
    psd_region *region = &level->region;
    size_t before = region->bytes;
    psd_host_settle(cache);
    size_t bytes = psd_footprint_rows(level->tier.layout, capacity);
    if (bytes > before)
        PSD_TRY(psd_region_resize(region, bytes));
    psd_tier to = level->tier;
    lay_out(&to, region->base, capacity);
    level->rows = level->cursor = 0;
    if (capacity)
        PSD_TRY(psd_break(cache, reindex(level, &to)));
    level->tier.rows = to.rows;
    level->tier.entries = to.entries;
    level->tier.index = to.index;
    level->tier.capacity = to.capacity;
    level->tier.used = to.used;
    psd_region_resize(region, bytes);
    cache->budgets[level->which].rows_bytes += region->bytes - before;
    return 0;
}

void psd_level_tick(psd_level *level)
{
    float turnover = (float)PSD_MAX(level->tier.capacity, 1);
    level->tier.now = (uint32_t)++level->clock;
    level->tier.touches = level->has_filled || level->clock <= FIRST_TICKS ||
                          psd_key_hash(level->clock) % TICKS_PER_SAMPLE == 0;
    level->tier.fade = PSD_MIN(level->evictions_per_tick / turnover, 1) / TURNOVERS_PER_HALF_LIFE;
    level->evictions_per_tick -= level->evictions_per_tick / EVICTION_RATE_TICKS;
    if (level->evictions_per_tick < 1e-6F)
        level->evictions_per_tick = 0; /* before it turns subnormal, and slow */
}

/* Finds `wanted` places, unused ones first, and says what they hold. Moves nothing. Afterwards,
 * all that was queued on the level's index stream is done. */
int psd_level_choose(psd_level *level, psd_choice choice, uint32_t *evictions)
{
    psd_cache *cache = level->table->cache;
    psd_tier *tier = &level->tier;
    uint32_t unused = PSD_MIN(choice.wanted, tier->capacity - tier->used);
    for (uint32_t i = 0; i < unused; i++) {
        *choice.places++ = tier->used + i;
        *choice.victims++ = (psd_entry){0};
    }
    choice.wanted -= unused;
    uint64_t sample = level->region.owner->is_host ? HOST_SAMPLE : DEVICE_SAMPLE;
    choice.start = level->cursor;
    choice.window = (uint32_t)PSD_MIN(PSD_MAX(sample * choice.wanted, LEAST_SAMPLE), tier->used);
    uint32_t *chosen = &cache->results->count;
    for (;; choice.window = tier->used) {
        *chosen = 0;
        if (choice.wanted && choice.window)
            PSD_TRY(PSD_CALL(level->region.owner, choose, tier, &choice, chosen));
        PSD_TRY(psd_break(cache, psd_level_await(level)));
        if (*chosen == choice.wanted)
            break;
        if (choice.window == tier->used)
            return PSD_ECROWDED;
    }
    *evictions = choice.wanted;
    if (level->rows < tier->used)
        for (uint32_t i = 0; i < choice.wanted; i++)
            *evictions -= !psd_mark_uses(choice.victims[i].mark);
    if (choice.wanted)
        level->cursor = psd_choice_place(tier, &choice, choice.window);
    level->evictions_per_tick += (float)*evictions / EVICTION_RATE_TICKS;
    tier->used += unused;
    return 0;
}
