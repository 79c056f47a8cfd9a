/* choose.c: picks victims on the CPU. A histogram of scores gives the score to cut at. */
#include "cache/cpu/cpu.h"

#define GRAIN 8192

typedef struct job {
    const psd_tier *tier;
    const psd_choice *choice;
    uint32_t histogram[PSD_SCORES];
    uint32_t cut;
    uint32_t next_below, next_at; /* in the output: rows below the cut, then rows at it */
} job;

PSD_VECTORISED static void score(const job *j, size_t begin, size_t end, uint16_t *scores)
{
    const psd_tier tier = *j->tier;
    const uint32_t pinned_age = j->choice->pinned_age;
    while (begin < end) {
        uint32_t first = psd_choice_place(&tier, j->choice, (uint32_t)begin);
        size_t count = PSD_MIN(end - begin, tier.used - first);
        for (size_t i = 0; i < count; i++)
            scores[i] = (uint16_t)psd_mark_score(&tier, tier.entries[first + i].mark, pinned_age);
        scores += count;
        begin += count;
    }
}

static void tally(void *context, size_t begin, size_t end)
{
    job *j = context;
    uint16_t scores[GRAIN];
    uint16_t counts[PSD_SCORE_PINNED + 1] = {0};
    score(j, begin, end, scores);
    for (size_t i = 0; i < end - begin; i++)
        counts[scores[i]]++;
    for (uint32_t s = 0; s < PSD_SCORES; s++)
        if (counts[s])
            psd_atomic_add(&j->histogram[s], counts[s]);
}

static void emit(const job *j, uint32_t *next, size_t begin, const uint16_t *picks, uint32_t count)
{
    uint32_t at = psd_atomic_add(next, count);
    for (uint32_t i = 0; i < count && at < j->choice->wanted; i++, at++) {
        uint32_t place = psd_choice_place(j->tier, j->choice, (uint32_t)begin + picks[i]);
        j->choice->places[at] = place;
        j->choice->victims[at] = j->tier->entries[place];
    }
}

static void pick(void *context, size_t begin, size_t end)
{
    job *j = context;
    uint16_t scores[GRAIN];
    uint16_t below[GRAIN];
    uint16_t at[GRAIN];
    uint32_t below_count = 0;
    uint32_t at_count = 0;
    const uint32_t cut = j->cut;
    score(j, begin, end, scores);
    for (size_t i = 0; i < end - begin; i++) {
        below[below_count] = at[at_count] = (uint16_t)i;
        below_count += scores[i] < cut;
        at_count += scores[i] == cut;
    }
    emit(j, &j->next_below, begin, below, below_count);
    emit(j, &j->next_at, begin, at, at_count);
}

int psd_cpu_choose(psd_backend *backend, const psd_tier *tier, const psd_choice *choice,
                   uint32_t *chosen)
{
    job j = {.tier = tier, .choice = choice};
    psd_pool_run(psd_cpu_pool(backend), choice->window, GRAIN, tally, &j);
    while (j.cut + 1 < PSD_SCORES && j.next_at + j.histogram[j.cut] < choice->wanted)
        j.next_at += j.histogram[j.cut++];
    *chosen = PSD_MIN(j.next_at + j.histogram[j.cut], choice->wanted);
    psd_pool_run(psd_cpu_pool(backend), choice->window, GRAIN, pick, &j);
    return 0;
}
