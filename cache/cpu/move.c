/* move.c: the phases that move, create and mark whole rows, on the CPU. */
#include "cache/cpu/cpu.h"

#define GRAIN 512

typedef struct job {
    const psd_tier *tier;
    const psd_exchange *exchange;
    const psd_roster *roster;
    const psd_origin *origin;
    uint8_t *stage;
    bool inward;
} job;

static void move_row(const job *j, psd_move move)
{
    const size_t stride = j->tier->stride;
    uint8_t *row = psd_tier_row(j->tier, move.place);
    uint8_t *out = move.out == PSD_NO_PLACE ? NULL : j->exchange->host_rows + move.out * stride;
    const uint8_t *in = NULL;
    if (move.in < PSD_STAGED)
        in = j->exchange->host_rows + move.in * stride;
    else if (move.in != PSD_NO_PLACE)
        in = j->exchange->stage + (move.in - PSD_STAGED) * stride;
    for (size_t at = 0; at < stride; at += PSD_ROW_ALIGN) {
        uint8_t leaving[PSD_ROW_ALIGN];
        memcpy(leaving, row + at, sizeof leaving);
        if (in)
            memcpy(row + at, in + at, sizeof leaving);
        if (out)
            memcpy(out + at, leaving, sizeof leaving);
    }
}

static void prefetch_move(const job *j, psd_move move)
{
    const size_t stride = j->tier->stride;
    const uint32_t host_place = PSD_MIN(move.in, move.out);
    psd_prefetch_bytes(psd_tier_row(j->tier, move.place), stride);
    if (host_place < PSD_STAGED)
        psd_prefetch_bytes(j->exchange->host_rows + host_place * stride, stride);
}

static void exchange_rows(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const psd_move *moves = j->exchange->moves;
    PSD_STAGGER(i, begin, end, prefetch_move(j, moves[i]), move_row(j, moves[i]))
}

int psd_cpu_exchange(psd_backend *backend, const psd_tier *tier, const psd_exchange *exchange)
{
    job j = {.tier = tier, .exchange = exchange};
    psd_pool_run(psd_cpu_pool(backend), exchange->count, GRAIN, exchange_rows, &j);
    return 0;
}

/* NULL for a position that is left out. */
static uint8_t *row_at(const job *j, size_t i)
{
    uint32_t place = j->roster->places[i];
    return place == PSD_NO_PLACE ? NULL : psd_tier_row(j->tier, place);
}

static void ferry_row(const job *j, size_t i)
{
    uint8_t *row = row_at(j, i);
    uint8_t *staged = j->stage + i * j->tier->stride;
    if (row)
        memcpy(j->inward ? row : staged, j->inward ? staged : row, j->tier->stride);
}

static void ferry(void *context, size_t begin, size_t end)
{
    const job *j = context;
    PSD_STAGGER(i, begin, end,
                row_at(j, i) ? psd_prefetch_bytes(row_at(j, i), j->tier->stride) : (void)0,
                ferry_row(j, i))
}

int psd_cpu_ferry(psd_backend *backend, const psd_tier *tier, const psd_roster *roster,
                  uint8_t *stage, bool inward)
{
    job j = {.tier = tier, .roster = roster, .inward = inward};
    j.stage = stage;
    psd_pool_run(psd_cpu_pool(backend), roster->count, GRAIN, ferry, &j);
    return 0;
}

PSD_VECTORISED static void create(void *context, size_t begin, size_t end)
{
    const job *j = context;
    const psd_origin origin = *j->origin;
    for (size_t i = begin; i < end; i++)
        psd_row_init(&origin, j->roster->keys[i], (float *)row_at(j, i));
}

int psd_cpu_create(psd_backend *backend, const psd_tier *tier, const psd_roster *roster,
                   const psd_origin *origin)
{
    job j = {.tier = tier, .roster = roster, .origin = origin};
    psd_pool_run(psd_cpu_pool(backend), roster->count, GRAIN, create, &j);
    return 0;
}

static void mark_clean(void *context, size_t begin, size_t end)
{
    const job *j = context;
    for (size_t i = begin; i < end; i++)
        *psd_tier_flags(j->tier, j->roster->places[i]) &= ~PSD_ROW_DIRTY;
}

int psd_cpu_mark_clean(psd_backend *backend, const psd_tier *tier, const psd_roster *roster)
{
    job j = {.tier = tier, .roster = roster};
    psd_pool_run(psd_cpu_pool(backend), roster->count, PSD_CPU_GRAIN, mark_clean, &j);
    return 0;
}
