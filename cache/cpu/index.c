/* index.c: the phases that read and change a tier's index, on the CPU. */
#include "cache/cpu/group.h"

#define SCAN_GRAIN 8192
#define FIND_GRAIN 1024

typedef struct job {
    const psd_tier *tier;
    const psd_plan *plan;
    const psd_roster *roster;
    const uint8_t *uses;
    uint32_t first;
    uint32_t count, misses; /* results, added atomically */
} job;

/* The place of the first tag that matches, which is nearly always the key's. */
PSD_INLINE uint32_t guess_place(const psd_tier *tier, uint64_t hash)
{
    psd_search search = psd_search_start(tier->index, hash);
    if (!psd_search_next(tier->index, &search))
        return PSD_NO_PLACE;
    psd_prefetch_bytes(&tier->entries[psd_search_place(&search)], sizeof(psd_entry));
    return psd_search_place(&search);
}

/* Fills in the places of up to FIND_GRAIN keys. A key's bucket is asked for first, and its entry
 * some turns later. */
PSD_INLINE void find(const psd_tier *tier, const uint64_t *keys, size_t count, uint32_t *places,
                     bool touch)
{
    uint64_t hashes[FIND_GRAIN];
    for (size_t i = 0; i < count; i++)
        hashes[i] = psd_key_hash(keys[i]);
    for (size_t turn = 0; turn < count + 2 * (size_t)PSD_CPU_AHEAD; turn++) {
        size_t i = turn;
        if (i < count)
            psd_prefetch_line(psd_tags_home(tier->index, hashes[i]));
        if ((i -= PSD_CPU_AHEAD) < count)
            places[i] = guess_place(tier, hashes[i]);
        if ((i -= PSD_CPU_AHEAD) >= count || places[i] == PSD_NO_PLACE)
            continue;
        if (psd_entry_key(tier->entries[places[i]]) != keys[i])
            places[i] = psd_tier_find(tier, keys[i]);
        if (touch && places[i] != PSD_NO_PLACE)
            psd_tier_touch(tier, places[i]);
    }
}

PSD_VECTORISED static void probe(void *context, size_t begin, size_t end)
{
    job *j = context;
    const psd_tier tier = *j->tier;
    uint32_t *places = j->plan->places;
    find(&tier, psd_group_keys(j->plan) + begin, end - begin, places + begin, true);
    uint32_t missed[FIND_GRAIN];
    uint32_t misses = 0;
    for (size_t i = begin; i < end; i++) {
        missed[misses] = (uint32_t)i;
        misses += places[i] == PSD_NO_PLACE;
    }
    memcpy((uint32_t *)j->plan->temporary + psd_atomic_add(&j->misses, misses), missed,
           misses * sizeof *missed);
}

int psd_cpu_probe(psd_backend *backend, const psd_tier *tier, const psd_plan *plan,
                  psd_plan_report *report)
{
    job j = {.tier = tier, .plan = plan};
    *report = plan->head->report;
    psd_pool_run(psd_cpu_pool(backend), report->distinct, FIND_GRAIN, probe, &j);
    report->misses = j.misses;
    return 0;
}

int psd_cpu_list_misses(psd_backend *backend, const psd_plan *plan, uint32_t first,
                        const psd_roster *roster)
{
    (void)backend;
    const uint32_t *misses = (const uint32_t *)plan->temporary + first;
    const uint64_t *keys = psd_group_keys(plan);
    for (uint32_t i = 0; i < roster->count; i++)
        roster->keys[i] = keys[misses[i]];
    return 0;
}

static psd_entry occupant(const job *j, size_t i)
{
    uint32_t place = j->roster->places[i];
    return place == PSD_NO_PLACE ? (psd_entry){0} : j->tier->entries[place];
}

static void unlink_occupants(void *context, size_t begin, size_t end)
{
    const job *j = context;
    PSD_STAGGER(i, begin, end, psd_prefetch_key(j->tier, psd_entry_key(occupant(j, i))),
                psd_tier_unlink(j->tier, occupant(j, i), j->roster->places[i]))
}

static void admit_one(const job *j, size_t i)
{
    uint32_t place = j->roster->places[i];
    if (place == PSD_NO_PLACE)
        return;
    psd_entry entry = psd_entry_of(j->roster->keys[i], psd_mark_now(j->tier, j->uses[i]));
    j->tier->entries[place] = entry;
    j->plan->places[((const uint32_t *)j->plan->temporary)[j->first + i]] = place;
    psd_tier_link(j->tier, entry, place);
}

static void admit(void *context, size_t begin, size_t end)
{
    const job *j = context;
    PSD_STAGGER(i, begin, end, psd_prefetch_key(j->tier, j->roster->keys[i]), admit_one(j, i))
}

int psd_cpu_admit(psd_backend *backend, const psd_tier *tier, const psd_plan *plan, uint32_t first,
                  const psd_roster *roster, const uint8_t *uses)
{
    job j = {.tier = tier, .plan = plan, .roster = roster, .uses = uses, .first = first};
    psd_pool_run(psd_cpu_pool(backend), roster->count, PSD_CPU_GRAIN, unlink_occupants, &j);
    psd_pool_run(psd_cpu_pool(backend), roster->count, PSD_CPU_GRAIN, admit, &j);
    return 0;
}

static void locate(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const psd_tier tier = *j->tier;
    find(&tier, j->roster->keys + begin, end - begin, j->roster->places + begin, false);
}

int psd_cpu_locate(psd_backend *backend, const psd_tier *tier, const psd_roster *roster)
{
    job j = {.tier = tier, .roster = roster};
    psd_pool_run(psd_cpu_pool(backend), roster->count, FIND_GRAIN, locate, &j);
    return 0;
}

static void clear_buckets(void *context, size_t begin, size_t end)
{
    const job *j = context;
    memset(j->tier->index.buckets + begin, 0, (end - begin) * sizeof(psd_tag_bucket));
}

static void link_entries(void *context, size_t begin, size_t end)
{
    job *j = context;
    const psd_entry *entries = j->tier->entries;
    uint32_t rows = 0;
    PSD_STAGGER(place, begin, end, psd_prefetch_key(j->tier, psd_entry_key(entries[place])),
                (psd_tier_link(j->tier, entries[place], (uint32_t)place),
                 rows += psd_mark_uses(entries[place].mark) != 0))
    psd_atomic_add(&j->count, rows);
}

int psd_cpu_reindex(psd_backend *backend, const psd_tier *tier, uint32_t *rows)
{
    job j = {.tier = tier};
    memset(tier->entries + tier->used, 0, (tier->capacity - tier->used) * sizeof(psd_entry));
    psd_pool_run(psd_cpu_pool(backend), tier->index.bucket_count, 4 * (size_t)SCAN_GRAIN,
                 clear_buckets, &j);
    psd_pool_run(psd_cpu_pool(backend), tier->used, SCAN_GRAIN, link_entries, &j);
    *rows = j.count;
    return 0;
}

static void list_changed(void *context, size_t begin, size_t end)
{
    job *j = context;
    uint32_t places[PSD_CPU_GRAIN];
    uint32_t count = 0;
    PSD_STAGGER(
        place, j->first + begin, j->first + end,
        psd_prefetch_line(psd_tier_flags(j->tier, (uint32_t)place)),
        (places[count] = (uint32_t)place, count += psd_tier_changed(j->tier, (uint32_t)place)))
    uint32_t at = psd_atomic_add(&j->count, count);
    for (uint32_t i = 0; i < count; i++) {
        j->roster->places[at + i] = places[i];
        j->roster->keys[at + i] = psd_entry_key(j->tier->entries[places[i]]);
    }
}

int psd_cpu_list_changed(psd_backend *backend, const psd_tier *tier, uint32_t first,
                         const psd_roster *roster, uint32_t *changed)
{
    job j = {.tier = tier, .roster = roster, .first = first};
    psd_pool_run(psd_cpu_pool(backend), roster->count, PSD_CPU_GRAIN, list_changed, &j);
    *changed = j.count;
    return 0;
}
