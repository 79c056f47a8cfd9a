/* plan.c: the memory of each tier, from the byte counts that the tiers themselves use. */
#include <stdlib.h>

#include "cache/footprint.h"
#include "cli/spec.h"
#include "core/hash.h"

#define MAX_ROWS UINT64_C(1000000000000)
#define TICKETS_BESIDE_LOOKAHEAD 3
#define DEFAULT_DEVICE_SHARE 0.05
#define DEFAULT_HOST_SHARE 0.25

typedef struct workload {
    psd_table_spec spec;
    psd_layout layout;
    uint64_t rows, batch, slots, keys, lookahead, shards, device_rows, host_rows;
} workload;

/* A count, or a percentage of the table. */
static int cache_rows(const request *r, option_id option, double share, uint64_t total,
                      uint64_t *rows)
{
    const char *text = r->values[option];
    if (text && !strchr(text, '%'))
        return option_quantity(r, option, PSD_UNIT_COUNT, 0, total, rows);
    if (text) {
        char *end;
        share = strtod(text, &end) / 100;
        if (end == text || strcmp(end, "%") || !(share >= 0 && share <= 1))
            return psd_fail(PSD_EINVAL, "--%s is a count, or from 0%% to 100%%",
                            option_flag(option));
    }
    *rows = (uint64_t)(share * (double)total + 0.5);
    return 0;
}

static int read_workload(const request *r, workload *w)
{
    if (!r->values[OPT_ROWS] || !r->values[OPT_WIDTH])
        return psd_fail(PSD_EINVAL, "plan needs --rows and --width");
    psd_table_spec spec = spec_default(PSD_ROWWISE_ADAGRAD);
    PSD_TRY(spec_from_options(r, &spec));
    *w = (workload){spec,           psd_layout_of(spec.optimizer.kind, spec.width),
                    .batch = 8192,  .slots = 1,
                    .lookahead = 2, .shards = 1};
    PSD_TRY(option_quantity(r, OPT_ROWS, PSD_UNIT_COUNT, 1, MAX_ROWS, &w->rows));
    PSD_TRY(option_quantity(r, OPT_SHARDS, PSD_UNIT_COUNT, 1, PSD_PARTITIONS, &w->shards));
    PSD_TRY(option_quantity(r, OPT_LOOKAHEAD, PSD_UNIT_COUNT, 0, PSD_MAX_TICKETS, &w->lookahead));
    PSD_TRY(option_quantity(r, OPT_BATCH, PSD_UNIT_COUNT, 1, PSD_MAX_BATCH_KEYS, &w->batch));
    PSD_TRY(option_quantity(r, OPT_SLOTS, PSD_UNIT_COUNT, 1, PSD_MAX_SLOTS, &w->slots));
    w->keys = w->slots;
    PSD_TRY(option_quantity(r, OPT_SAMPLE_KEYS, PSD_UNIT_COUNT, 1, PSD_MAX_BATCH_KEYS, &w->keys));
    w->keys *= w->batch;
    if (PSD_MAX(w->keys, w->batch * w->slots) > PSD_MAX_BATCH_KEYS)
        return psd_fail(PSD_EINVAL, "a batch has at most %u keys, and as many bags",
                        PSD_MAX_BATCH_KEYS);

    PSD_TRY(cache_rows(r, OPT_DEVICE_ROWS, DEFAULT_DEVICE_SHARE, w->rows, &w->device_rows));
    PSD_TRY(cache_rows(r, OPT_HOST_ROWS, DEFAULT_HOST_SHARE, w->rows, &w->host_rows));
    /* Every key of a batch may be distinct, and a row is in one cache at a time. */
    if (!r->values[OPT_DEVICE_ROWS])
        w->device_rows = PSD_MAX(w->device_rows, PSD_MIN(w->keys, w->rows));
    w->host_rows = PSD_MIN(w->host_rows, w->rows - w->device_rows);
    if (PSD_MAX(w->device_rows, w->host_rows) >= INT32_MAX)
        return psd_fail(PSD_EINVAL, "a cache holds under 2^31 rows of a table; lower --device-rows "
                                    "or --host-rows, or plan for one rank's share");
    return 0;
}

static json_t *tier(const char *name, uint64_t rows, uint64_t table_bytes, uint64_t scratch_bytes,
                    const char *setting)
{
    uint64_t bytes = table_bytes + scratch_bytes;
    return json_pack("{s:s, s:I, s:I, s:I, s:I, s:o}", "tier", name, "rows", (json_int_t)rows,
                     "table_bytes", (json_int_t)table_bytes, "scratch_bytes",
                     (json_int_t)scratch_bytes, "total_bytes", (json_int_t)bytes, "setting",
                     json_sprintf("%s = %zuM", setting, psd_div_up(bytes, 1 << 20)));
}

int run_plan(const request *r)
{
    workload w;
    PSD_TRY(read_workload(r, &w));
    uint64_t ticket = psd_footprint_ticket(w.layout, (uint32_t)w.keys,
                                           (uint32_t)(w.batch * w.slots), (uint32_t)w.slots);
    uint64_t host = psd_footprint_rows(w.layout, w.host_rows);
    uint32_t partitions = (uint32_t)psd_div_up(PSD_PARTITIONS, w.shards);
    uint64_t shard_rows = psd_div_up(w.rows * partitions, PSD_PARTITIONS);
    uint64_t server = psd_server_table_bytes(&w.spec, shard_rows, partitions);
    json_t *tiers = json_pack(
        "[ooo]",
        tier("device", w.device_rows, psd_footprint_rows(w.layout, w.device_rows),
             ticket * (w.lookahead + TICKETS_BESIDE_LOOKAHEAD), "device_cache_bytes"),
        tier("host", w.host_rows, host, psd_footprint_staging(host + host / 3), "host_cache_bytes"),
        tier("server", shard_rows, server, server / 9, "max_memory"));
    return report_table(r, 0, tiers, "tier rows table_bytes scratch_bytes total_bytes setting");
}
