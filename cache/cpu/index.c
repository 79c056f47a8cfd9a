/* index.c: the phases that read and change a tier's index, on the CPU. */
#include "cache/cpu/group.h"
#include "cache/cpu/search.h"

typedef struct job {
    const psd_tier *tier;
    const psd_plan *plan;
    const psd_roster *roster;
    const uint8_t *uses;
    uint32_t first;
    uint32_t count, misses; /* results, added atomically */
} job;

typedef struct finder {
    psd_tier tier;
    const uint64_t *keys;
    uint32_t *places;
} finder;

static inline void find_one(void *context, size_t i, psd_search search)
{
    const finder *f = context;
    const uint32_t place = f->places[i] = psd_tier_place(&f->tier, search, f->keys[i]);
    if (place != PSD_NO_PLACE)
        psd_tier_touch(&f->tier, place);
}

PSD_VECTORISED static void find(finder f, size_t count)
{
    psd_cpu_search(&f.tier, f.keys, count, find_one, &f);
}

static void probe(void *context, size_t begin, size_t end)
{
    job *j = context;
    uint32_t *places = j->plan->places;
    find((finder){*j->tier, psd_group_keys(j->plan) + begin, places + begin}, end - begin);
    uint32_t missed[PSD_CPU_BATCH];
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
    psd_pool_run(psd_cpu_pool(backend), report->distinct, PSD_CPU_BATCH, probe, &j);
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

static void unlink_occupants(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const uint32_t *places = j->roster->places + begin;
    psd_entry occupants[PSD_CPU_BATCH];
    for (size_t i = 0; i < end - begin; i++)
        occupants[i] = places[i] == PSD_NO_PLACE ? (psd_entry){0} : j->tier->entries[places[i]];
    psd_cpu_unlink(j->tier, occupants, places, end - begin);
}

static void admit(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const uint32_t *misses = (const uint32_t *)j->plan->temporary + j->first;
    psd_links links;
    links.count = 0;
    for (size_t i = begin; i < end; i++) {
        const uint32_t place = j->roster->places[i];
        if (place == PSD_NO_PLACE)
            continue;
        const psd_entry entry = psd_entry_of(j->roster->keys[i], psd_mark_now(j->tier, j->uses[i]));
        j->tier->entries[place] = entry;
        j->plan->places[misses[i]] = place;
        psd_links_add(&links, entry, place);
    }
    psd_cpu_link(j->tier, &links);
}

int psd_cpu_admit(psd_backend *backend, const psd_tier *tier, const psd_plan *plan, uint32_t first,
                  const psd_roster *roster, const uint8_t *uses)
{
    job j = {.tier = tier, .plan = plan, .roster = roster, .uses = uses, .first = first};
    psd_pool_run(psd_cpu_pool(backend), roster->count, PSD_CPU_BATCH, unlink_occupants, &j);
    psd_pool_run(psd_cpu_pool(backend), roster->count, PSD_CPU_BATCH, admit, &j);
    return 0;
}

static void locate(void *context, size_t begin, size_t end)
{
    const job *j = context;
    finder f = {*j->tier, j->roster->keys + begin, j->roster->places + begin};
    f.tier.touches = false;
    find(f, end - begin);
}

int psd_cpu_locate(psd_backend *backend, const psd_tier *tier, const psd_roster *roster)
{
    job j = {.tier = tier, .roster = roster};
    psd_pool_run(psd_cpu_pool(backend), roster->count, PSD_CPU_BATCH, locate, &j);
    return 0;
}

static void link_entries(void *context, size_t begin, size_t end)
{
    job *j = context;
    psd_links links;
    links.count = 0;
    for (size_t place = begin; place < end; place++)
        psd_links_add(&links, j->tier->entries[place], (uint32_t)place);
    psd_cpu_link(j->tier, &links);
    psd_atomic_add(&j->count, links.count);
}

int psd_cpu_reindex(psd_backend *backend, const psd_tier *tier, uint32_t *rows)
{
    job j = {.tier = tier};
    psd_pool_run(psd_cpu_pool(backend), tier->used, PSD_CPU_BATCH, link_entries, &j);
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
