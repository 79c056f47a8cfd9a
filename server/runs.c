/* runs.c: long work on whole tables, shared among threads. A run is the partitions in a row that
 * have one stripe, so threads seldom meet at a lock. */
#include "core/pool.h"
#include "server/job.h"

#define BYTES_PER_THREAD (4U << 20)

typedef struct walk {
    const psd_runs *runs;
    size_t per_table;
    atomic_bool failed;
    psd_error error;
} walk;

static void take_run(void *context, size_t number, size_t next)
{
    (void)next;
    walk *w = context;
    const psd_runs *runs = w->runs;
    uint32_t first = (runs->first / PSD_STRIPE_RUN + number % w->per_table) * PSD_STRIPE_RUN;
    int rc = w->failed
                 ? 0
                 : runs->visit(runs->context, number / w->per_table, PSD_MAX(first, runs->first),
                               PSD_MIN(first + PSD_STRIPE_RUN, runs->end));
    if (rc < 0 && !atomic_exchange(&w->failed, true))
        psd_error_save(&w->error, rc);
}

int psd_runs_visit(const psd_runs *runs)
{
    walk w = {runs,
              .per_table = psd_div_up(runs->end, PSD_STRIPE_RUN) - runs->first / PSD_STRIPE_RUN};
    psd_pool *pool;
    PSD_TRY(psd_pool_open(PSD_MIN(runs->bytes / BYTES_PER_THREAD + 1, runs->threads), &pool));
    psd_pool_run(pool, runs->tables * w.per_table, 1, take_run, &w);
    psd_pool_close(pool);
    return psd_error_raise(&w.error);
}
