/* level.c: a tier's clock, and the search for places. */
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

/* For the phases queued on its index stream. */
int psd_level_await(psd_level *level)
{
    return level->which == PSD_DEVICE ? psd_await_index(level->table->cache) : 0;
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
    PSD_TRY(psd_level_map(level, tier->used + unused));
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
    if (unused) {
        level->grown_at = level->clock;
        level->searches = 0;
    }
    return 0;
}
