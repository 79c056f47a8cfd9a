/* host.c: the host cache's side of a swap. Each missing row trades places with a device victim.
 *
 * These loops are bound by visits to memory, so each does all it can with a line that it has.
 * The index takes erasures and insertions in separate passes. The insertions come last, and run in
 * the background while the device works on the next ticket. */
#include "cache/cpu/cpu.h"
#include "cache/cpu/search.h"
#include "cache/state.h"
#include "core/system.h"

#define LEAST_GRAIN 96

/* Even a small trip is worth sharing: each of its visits takes as long as a hand-over. */
static psd_loop *begin(psd_cache_table *table, psd_shuttle *s, size_t count, psd_loop_body *body)
{
    psd_pool *pool = table->cache->pool;
    size_t share = psd_div_up(count, psd_pool_threads(pool));
    s->host = table->levels[PSD_HOST].tier;
    s->device_fade = table->levels[PSD_DEVICE].tier.fade;
    return psd_pool_begin(pool, count, PSD_MIN(PSD_MAX(share, LEAST_GRAIN), PSD_CPU_BATCH), body,
                          s);
}

static void run(psd_cache_table *table, psd_shuttle *s, size_t count, psd_loop_body *body)
{
    psd_pool_end(begin(table, s, count, body));
}

/* The stamp also keeps an emptied place from being chosen while its row is being read. */
PSD_INLINE void lodge(const psd_shuttle *s, size_t i, uint32_t place)
{
    const psd_entry victim = s->evicted[i];
    psd_entry *entry = &s->host.entries[place];
    __atomic_store_n(&entry->key_low, victim.key_low, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->key_high, victim.key_high, __ATOMIC_RELEASE);
    entry->mark = psd_mark_now(&s->host, psd_mark_uses(victim.mark));
    s->moves[i].out = psd_mark_uses(victim.mark) ? place : PSD_NO_PLACE;
}

/* Another thread may be lodging a victim in a stranger's entry, whose halves could then spell this
 * key. That thread has erased the tag first. */
PSD_INLINE uint32_t unlink_key(const psd_tier *tier, psd_search search, uint64_t key)
{
    while (psd_search_next(tier->index, &search)) {
        const psd_entry *entry = &tier->entries[psd_search_place(&search)];
        if (__atomic_load_n(&entry->key_low, __ATOMIC_ACQUIRE) == (uint32_t)key &&
            __atomic_load_n(&entry->key_high, __ATOMIC_ACQUIRE) == key >> 32 &&
            __atomic_load_n(psd_search_tag(&search), __ATOMIC_RELAXED) != PSD_VACANT_TAG) {
            psd_search_erase(tier->index, &search);
            return psd_search_place(&search);
        }
    }
    return PSD_NO_PLACE;
}

typedef struct taker {
    const psd_shuttle *shuttle;
    size_t first;
    uint32_t *absent, absent_count;
} taker;

static inline void take_one(void *context, size_t nth, psd_search search)
{
    taker *t = context;
    const psd_shuttle *s = t->shuttle;
    const size_t i = t->first + nth;
    uint32_t place = unlink_key(&s->host, search, s->device.keys[i]);
    uint32_t mark = place == PSD_NO_PLACE ? 0 : s->host.entries[place].mark;
    s->moves[i] =
        (psd_move){i < s->relayed ? (uint32_t)i : s->device.places[i], place, PSD_NO_PLACE};
    s->uses[i] = (uint8_t)psd_uses_after(mark, psd_mark_age(&s->host, mark), s->device_fade);
    if (place == PSD_NO_PLACE)
        t->absent[t->absent_count++] = (uint32_t)i;
    else
        lodge(s, i, place);
}

static void take(void *context, size_t begin, size_t end)
{
    psd_shuttle *s = context;
    uint32_t absent[PSD_CPU_BATCH];
    taker t = {s, begin, absent, 0};
    psd_cpu_search(&s->host, s->device.keys + begin, end - begin, take_one, &t);
    const uint32_t count = t.absent_count;
    if (!count)
        return;
    const uint32_t first = psd_atomic_add(&s->fetched.count, count);
    uint32_t homeless = 0;
    for (uint32_t nth = 0; nth < count; nth++) {
        const uint32_t i = absent[homeless] = s->fetched_for[first + nth] = absent[nth];
        s->fetched.keys[first + nth] = s->device.keys[i];
        s->fetched.places[first + nth] = first + nth;
        homeless += psd_mark_uses(s->evicted[i].mark) != 0;
    }
    memcpy(s->homeless + psd_atomic_add(&s->homeless_count, homeless), absent,
           homeless * sizeof *absent);
}

/* Writes a move for each miss. One that the host cache has gives its place there to its victim.
 * The others are listed in `fetched`. */
void psd_host_take(psd_cache_table *table, psd_shuttle *s)
{
    psd_host_settle(table->cache);
    psd_level_tick(&table->levels[PSD_HOST]);
    s->homeless_count = 0;
    run(table, s, s->device.count, take);
}

static void list_changed(void *context, size_t begin, size_t end)
{
    psd_shuttle *s = context;
    uint32_t changed[PSD_CPU_BATCH];
    uint32_t count = 0;
    PSD_STAGGER(i, begin, end, psd_prefetch_line(psd_tier_flags(&s->host, s->host_places[i])),
                (changed[count] = (uint32_t)i,
                 count += psd_mark_uses(s->host_evicted[i].mark) &&
                          *psd_tier_flags(&s->host, s->host_places[i]) & PSD_ROW_DIRTY))
    const uint32_t first = psd_atomic_add(&s->written.count, count);
    for (uint32_t nth = 0; nth < count; nth++) {
        s->written.keys[first + nth] = psd_entry_key(s->host_evicted[changed[nth]]);
        s->written.places[first + nth] = s->host_places[changed[nth]];
    }
}

/* Finds host places for the homeless victims, and lists the occupants that must be saved. */
static int find_places(psd_cache_table *table, psd_shuttle *s, uint32_t *evictions)
{
    psd_level *level = &table->levels[PSD_HOST];
    /* The rows of the last trips may not have arrived yet. */
    psd_choice choice = {.wanted = s->homeless_count,
                         .pinned_age = PSD_SHUTTLES - 1,
                         .places = s->host_places,
                         .victims = s->host_evicted};
    int rc = psd_level_choose(level, choice, evictions);
    if (rc == PSD_ECROWDED) {
        PSD_TRY(psd_await_swaps(table->cache));
        choice.pinned_age = 0;
        rc = psd_level_choose(level, choice, evictions);
    }
    if (rc == 0 && *evictions)
        run(table, s, s->homeless_count, list_changed);
    return rc;
}

static void rehouse(void *context, size_t begin, size_t end)
{
    const psd_shuttle *s = context;
    psd_cpu_unlink(&s->host, s->host_evicted + begin, s->host_places + begin, end - begin);
    for (size_t i = begin; i < end; i++)
        lodge(s, s->homeless[i], s->host_places[i]);
}

/* Completes the moves of the keys that were found, and lists the others. */
static void list_new(void *context, size_t begin, size_t end)
{
    psd_shuttle *s = context;
    uint32_t count = 0;
    for (size_t nth = begin; nth < end; nth++)
        count += !s->found[nth];
    uint32_t next = psd_atomic_add(&s->absent.count, count);
    for (size_t nth = begin; nth < end; nth++) {
        const uint32_t i = s->fetched_for[nth];
        if (s->found[nth]) {
            s->moves[i].in = PSD_STAGED + (uint32_t)nth;
        } else {
            s->absent.keys[next] = s->fetched.keys[nth];
            s->absent.places[next++] = s->device.places[i];
        }
    }
}

/* Asks the store for the other misses, while it takes the rows whose host places their victims
 * need. Then `absent` lists the keys to create, with their device places. A failure changes no
 * row, and leaves those misses' moves empty. */
int psd_host_fetch(psd_cache_table *table, psd_shuttle *s)
{
    psd_level *level = &table->levels[PSD_HOST];
    uint64_t start = psd_now_ns();
    uint32_t evictions;
    PSD_TRY(find_places(table, s, &evictions));
    table->stats.host_index_ns += psd_now_ns() - start;
    PSD_TRY(
        psd_store_transfer(table, &s->written, level->tier.rows, &s->fetched, s->stage, s->found));

    start = psd_now_ns();
    run(table, s, s->homeless_count, rehouse);
    run(table, s, s->fetched.count, list_new);
    level->rows -= evictions;
    table->stats.host_evictions += evictions;
    table->stats.host_index_ns += psd_now_ns() - start;
    return 0;
}

static void put(void *context, size_t begin, size_t end)
{
    const psd_shuttle *s = context;
    psd_links links;
    links.count = 0;
    for (size_t i = begin; i < end; i++)
        psd_links_add(&links, s->evicted[i], s->moves[i].out);
    psd_cpu_link(&s->host, &links);
}

/* Starts to enter the victims into the index. */
void psd_host_put(psd_cache_table *table, psd_shuttle *s)
{
    table->cache->putting = s;
    table->cache->put = begin(table, s, s->device.count, put);
}

/* Comes before any other use of a host index, or of that shuttle. */
void psd_host_settle(psd_cache *cache)
{
    psd_pool_end(cache->put);
    cache->put = NULL;
    cache->putting = NULL;
}
