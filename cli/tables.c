/* tables.c: the commands that read a table without changing it. */
#include <inttypes.h>

#include "cli/decimal.h"
#include "cli/spec.h"

static int add_table(void *tables, const psd_table_info *info)
{
    json_t *table = table_to_json(info);
    PSD_TRY(report_add(tables, table));
    return report_set(table, "bytes", json_integer((json_int_t)info->bytes));
}

static request live_by_default(const request *r)
{
    request live = *r;
    live.options.live = !r->options.checkpoint;
    return live;
}

int run_tables(const request *r)
{
    request live = live_by_default(r);
    json_t *tables = json_array();
    psd_client *client;
    int rc = open_reader(&live, &client);
    if (rc == 0) {
        rc = psd_table_list(client, add_table, tables);
        psd_abandon(client);
    } else if (rc == PSD_ENOTFOUND && !r->options.job && !r->options.checkpoint) {
        rc = 0; /* a new server */
    }
    return report_table(r, rc, tables, "name width optimizer rows bytes");
}

static int describe(const request *r, psd_client *client, psd_table *table)
{
    psd_table_info info;
    PSD_TRY(table_info(client, r->arguments[0], &info));
    json_t *fields = table_to_json(&info);
    int rc = report_set(fields, "bytes", json_integer((json_int_t)info.bytes));
    return report_fields(r, rc < 0 ? rc : add_history(fields, table), fields);
}

int run_describe(const request *r)
{
    request live = live_by_default(r);
    return with_table(&live, describe);
}

static int digest(const request *r, psd_client *client, psd_table *table)
{
    (void)client;
    uint64_t hash;
    uint64_t rows;
    PSD_TRY(psd_digest(table, &hash, &rows));
    return report_done(r, 0,
                       json_pack("{s:s, s:o, s:I}", "table", r->arguments[0], "digest",
                                 json_hash(hash), "rows", (json_int_t)rows),
                       "%016" PRIx64, hash);
}

int run_digest(const request *r)
{
    return with_table(r, digest);
}

static json_t *json_floats(const float *values, uint32_t count)
{
    json_t *array = json_array();
    for (uint32_t i = 0; i < count; i++) {
        if (report_add(array, json_float(values[i])) < 0) {
            json_decref(array);
            return NULL;
        }
    }
    return array;
}

static int get_one(const request *r, psd_table *table, const char *text, json_t *rows)
{
    static float values[3 * PSD_MAX_WIDTH];
    psd_table_spec spec = {.size = sizeof spec};
    uint64_t key;
    bool found;
    PSD_TRY(psd_table_describe(table, &spec));
    PSD_TRY(parse_key(text, &key));
    PSD_TRY(psd_get(table, &key, 1, values, values + spec.width, &found));
    uint32_t state_width = r->values[OPT_STATE] ? psd_state_width(&spec) : 0;
    if (r->values[OPT_JSON]) {
        json_t *row = json_pack("{s:o, s:b, s:o}", "key", json_key(key), "found", found, "weights",
                                json_floats(values, spec.width));
        PSD_TRY(report_add(rows, row));
        return state_width ? report_set(row, "state", json_floats(values + spec.width, state_width))
                           : 0;
    }
    printf("%" PRIu64 "%s", key, found ? "" : "\tabsent");
    for (uint32_t i = 0; found && i < spec.width + state_width; i++) {
        char digits[DECIMAL_SLACK_BYTES];
        *decimal_put_float(digits, values[i]) = 0;
        printf("%c%s", i ? ' ' : '\t', digits);
    }
    putchar('\n');
    return 0;
}

static int get(const request *r, psd_client *client, psd_table *table)
{
    (void)client;
    json_t *rows = json_array();
    int rc = 0;
    for (int i = 1; rc == 0 && i < r->argument_count; i++)
        rc = get_one(r, table, r->arguments[i], rows);
    if (r->values[OPT_JSON])
        return report_json(rc, rows);
    json_decref(rows);
    return rc;
}

int run_get(const request *r)
{
    return with_table(r, get);
}
