/* host.c: the host cache's side of a swap. Each missing row trades places with a device victim.
 *
 * These loops are bound by visits to memory, so each does all it can with a line that it has.
 * The index takes erasures and insertions in separate passes. */
#include "cache/cpu/cpu.h"
#include "cache/state.h"
#include "core/system.h"

#define LEAST_GRAIN 96
#define MOST_GRAIN 1024

typedef struct job {
    psd_tier tier;
    psd_shuttle shuttle;
    float device_fade;
    uint32_t *hits;
} job;

static job job_of(const psd_cache_table *table, const psd_shuttle *shuttle)
{
    return (job){table->levels[PSD_HOST].tier, *shuttle, table->levels[PSD_DEVICE].tier.fade, NULL};
}

/* Even a small trip is worth sharing: each of its visits takes as long as a hand-over. */
static void run(psd_cache_table *table, size_t count, psd_loop_body *body, job *j)
{
    size_t share = psd_div_up(count, psd_pool_threads(table->cache->pool));
    psd_pool_run(table->cache->pool, count, PSD_MIN(PSD_MAX(share, LEAST_GRAIN), MOST_GRAIN), body,
                 j);
}

/* The stamp also keeps an emptied place from being chosen while its row is being read. */
static void lodge(const job *j, size_t i, uint32_t place)
{
    psd_entry victim = j->shuttle.evicted[i];
    victim.mark = psd_mark_now(&j->tier, psd_mark_uses(victim.mark));
    j->tier.entries[place] = victim;
    j->shuttle.moves[i].out = psd_mark_uses(victim.mark) ? place : PSD_NO_PLACE;
}

static void unlink_key(const job *j, size_t i)
{
    uint64_t key = j->shuttle.device.keys[i];
    uint32_t place = psd_index_erase(j->tier.index, key, psd_key_hash(key), true);
    j->shuttle.moves[i] = (psd_move){j->shuttle.device.places[i], place, PSD_NO_PLACE};
    if (place != PSD_NO_PLACE)
        psd_prefetch_bytes(&j->tier.entries[place], sizeof(psd_entry));
}

static void take(void *context, size_t begin, size_t end)
{
    const job j = *(const job *)context;
    PSD_STAGGER(i, begin, end, psd_prefetch_key(&j.tier, j.shuttle.device.keys[i]),
                unlink_key(&j, i))
    uint32_t hits = 0;
    for (size_t i = begin; i < end; i++) {
        uint32_t place = j.shuttle.moves[i].in;
        uint32_t mark = place == PSD_NO_PLACE ? 0 : j.tier.entries[place].mark;
        j.shuttle.uses[i] =
            (uint8_t)psd_uses_after(mark, psd_mark_age(&j.tier, mark), j.device_fade);
        if (place != PSD_NO_PLACE) {
            lodge(&j, i, place);
            hits++;
        }
    }
    psd_atomic_add(j.hits, hits);
}

/* Writes a move for each miss. One that the host cache has gives its place there to its victim.
 * Returns their number. */
uint32_t psd_host_take(psd_cache_table *table, psd_shuttle *shuttle)
{
    psd_level_tick(&table->levels[PSD_HOST]);
    uint32_t hits = 0;
    job j = job_of(table, shuttle);
    j.hits = &hits;
    run(table, shuttle->device.count, take, &j);
    return hits;
}

static void note_changed(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const uint32_t *places = j->shuttle.host_places;
    PSD_STAGGER(i, begin, end, psd_prefetch_line(psd_tier_flags(&j->tier, places[i])),
                j->shuttle.found[i] = psd_tier_changed(&j->tier, places[i]))
}

static void rehouse(void *context, size_t begin, size_t end)
{
    const job j = *(const job *)context;
    const psd_entry *occupants = j.shuttle.host_evicted;
    PSD_STAGGER(i, begin, end,
                (psd_prefetch_key(&j.tier, psd_entry_key(occupants[i])),
                 psd_prefetch_line(&j.tier.entries[j.shuttle.host_places[i]])),
                (psd_tier_unlink(&j.tier, occupants[i]),
                 lodge(&j, j.shuttle.homeless[i], j.shuttle.host_places[i])))
}

/* Finds host places for `count` device victims, and lists the occupants that must be saved. */
static int find_places(psd_cache_table *table, psd_shuttle *s, uint32_t count, uint32_t *evictions)
{
    psd_level *level = &table->levels[PSD_HOST];
    /* The rows of the last trips may not have arrived yet. */
    psd_choice choice = {.wanted = count,
                         .pinned_age = PSD_SHUTTLES - 1,
                         .places = s->host_places,
                         .victims = s->host_evicted};
    int rc = psd_level_choose(level, choice, evictions);
    if (rc == PSD_ECROWDED) {
        PSD_TRY(psd_await_swaps(table->cache));
        choice.pinned_age = 0;
        rc = psd_level_choose(level, choice, evictions);
    }
    if (rc < 0 || !*evictions)
        return rc;
    job j = job_of(table, s);
    run(table, count, note_changed, &j);
    psd_roster written = s->written;
    for (uint32_t i = 0; i < count; i++) {
        written.keys[written.count] = psd_entry_key(j.shuttle.host_evicted[i]);
        written.places[written.count] = j.shuttle.host_places[i];
        written.count += j.shuttle.found[i];
    }
    s->written = written;
    return 0;
}

/* Lists the misses that the host cache lacks, and those of them that have a victim. */
static uint32_t list_absent(const psd_shuttle s, psd_roster *absent)
{
    uint32_t count = 0;
    uint32_t homeless = 0;
    for (uint32_t i = 0; i < s.device.count; i++) {
        bool is_absent = s.moves[i].in == PSD_NO_PLACE;
        s.absent.keys[count] = s.device.keys[i];
        s.absent.places[count] = s.homeless[homeless] = i;
        count += is_absent;
        homeless += is_absent & (psd_mark_uses(s.evicted[i].mark) != 0);
    }
    *absent = (psd_roster){count, s.absent.keys, s.absent.places};
    return homeless;
}

/* Completes the moves of the keys that were found, and keeps the others on the list. */
static uint32_t keep_new(const psd_shuttle s, psd_roster absent)
{
    uint32_t count = 0;
    for (uint32_t nth = 0; nth < absent.count; nth++) {
        uint32_t i = absent.places[nth];
        if (s.found[nth]) {
            s.moves[i].in = PSD_STAGED + i;
        } else {
            absent.keys[count] = absent.keys[nth];
            absent.places[count++] = s.device.places[i];
        }
    }
    return count;
}

/* Asks the store for the other misses, while it takes the rows whose host places their victims
 * need. Then `absent` lists the keys to create, with their device places. A failure changes no
 * row, and leaves those misses' moves empty. */
int psd_host_fetch(psd_cache_table *table, psd_shuttle *s)
{
    psd_level *level = &table->levels[PSD_HOST];
    uint64_t start = psd_now_ns();
    psd_roster absent;
    uint32_t homeless = list_absent(*s, &absent);
    uint32_t evictions;
    PSD_TRY(find_places(table, s, homeless, &evictions));
    table->stats.host_index_ns += psd_now_ns() - start;
    PSD_TRY(psd_store_transfer(table, &s->written, level->tier.rows, &absent, s->stage, s->found));

    start = psd_now_ns();
    job j = job_of(table, s);
    run(table, homeless, rehouse, &j);
    level->rows -= evictions;
    table->stats.host_evictions += evictions;
    s->absent.count = keep_new(*s, absent);
    table->stats.host_index_ns += psd_now_ns() - start;
    return 0;
}

static void link_victim(const job *j, size_t i)
{
    if (j->shuttle.moves[i].out != PSD_NO_PLACE)
        psd_tier_link(&j->tier, j->shuttle.evicted[i], j->shuttle.moves[i].out);
}

static void put(void *context, size_t begin, size_t end)
{
    const job j = *(const job *)context;
    PSD_STAGGER(i, begin, end, psd_prefetch_key(&j.tier, psd_entry_key(j.shuttle.evicted[i])),
                link_victim(&j, i))
}

/* Enters the victims into the index. */
void psd_host_put(psd_cache_table *table, const psd_shuttle *shuttle)
{
    job j = job_of(table, shuttle);
    run(table, shuttle->device.count, put, &j);
}
