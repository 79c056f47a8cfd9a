/* psd-bench measures what it says, on tiny tables. Nothing here judges a time. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "bench/check.h"

#define TINY                                                                                       \
    "--device", "cpu", "--scale", "0.002", "--batch", "32", "--steps", "6", "--warmup", "10"
#define BENCH(status, ...) output_of(status, (const char *[]){bench, __VA_ARGS__, NULL})

static support_path bench;

/* What a program wrote to stdout, or to stderr if it is to fail. It lasts until the next call. */
static char *output_of(int status, const char *const argv[])
{
    static support_output last;
    free(last.out);
    free(last.err);
    last = support_run(argv);
    if (last.status != status)
        fail_msg("the status is %d: %s%s", last.status, last.out, last.err);
    return status ? last.err : last.out;
}

static json_t *parse_lines(char *text)
{
    json_t *lines = json_array();
    for (char *line; (line = strsep(&text, "\n")) && *line;)
        assert_int_equal(json_array_append_new(lines, json_loads(line, 0, NULL)), 0);
    return lines;
}

/* A member of an object, or of the object that `group` names in it. */
static double number(const json_t *object, const char *group, const char *name)
{
    const json_t *value = json_object_get(group ? json_object_get(object, group) : object, name);
    if (!json_is_number(value))
        fail_msg("%s is not a number", name);
    return json_number_value(value);
}

static int compare_keys(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(uint64_t));
}

static void workloads_have_their_published_sizes(void **state)
{
    (void)state;
    static const double distinct_keys[WORKLOADS] = {474000, 94000, 380000, 10500};
    for (workload_kind kind = 0; kind < WORKLOADS; kind++) {
        workload load = make_workload((workload_options){.kind = kind, .skew = 1.05, .scale = 1});
        assert_int_equal(load.rows, kind == NARROW ? 50000000 : 54184588);
        uint8_t *batch = allocate(load.batch_bytes, 1);
        draw_batches(&load, 0, 1, batch);
        double distinct = 0;
        for (size_t s = 0; s < load.slot_count; s++) {
            psd_slot slot = slot_of(&load, batch, batch, s);
            uint64_t *keys = (uint64_t *)slot.keys;
            qsort(keys, slot.count, sizeof *keys, compare_keys);
            for (size_t i = 0; i < slot.count; i++)
                distinct += i == 0 || keys[i] != keys[i - 1];
        }
        free(batch);
        assert_true(fabs(distinct / distinct_keys[kind] - 1) < 0.02);
    }
}

static void the_check_finds_rows_that_missed_their_updates(void **state)
{
    (void)state;
    workload load = make_workload((workload_options){
        .kind = SMALL, .batch = 16, .scale = 1e-4, .optimizer = PSD_ROWWISE_ADAGRAD});
    psd_options options = options_for(start_cluster((cluster_options){0}), "cpu");
    psd_client *client = NULL;
    uint8_t *batch = allocate(load.batch_bytes, 1);
    sample rows = {.load = &load,
                   .batches = batch,
                   .batch_count = 1,
                   .gradients = draw_gradients(&load.spec, load.output_rows)};
    MUST(psd_open(&options, &client));
    MUST(psd_table_create(client, "t", &load.spec, &rows.table));
    create_rows(&load, client, rows.table, 1000);
    uint64_t created = 0;
    MUST(psd_digest(rows.table, &(uint64_t){0}, &created));
    assert_int_equal(created, load.rows);
    draw_batches(&load, 0, 1, batch);

    sample_begin(&rows, client);
    assert_int_equal(sample_end(&rows), SAMPLES);
    assert_int_equal(check_output(&load, client, rows.table, batch, rows.gradients),
                     load.slot_count);
    psd_abandon(client);
    stop_cluster();
    free(rows.gradients);
    free(batch);
}

static void each_regime_misses_the_tiers_that_it_should(void **state)
{
    (void)state;
    json_t *cases = parse_lines(BENCH(0, TINY, "--width", "8", "--json", "-w", "all", "-r", "all"));
    assert_int_equal(json_array_size(cases), 3 * WORKLOADS);
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *result = json_array_get(cases, i);
        size_t regime = i / WORKLOADS;
        assert_true(json_is_true(json_object_get(result, "correct")));
        assert_true(number(result, NULL, "ms_per_step") > 0 &&
                    number(result, NULL, "floor_ms") > 0);
        assert_int_equal(number(result, "misses", "device") > 0, regime > 0);
        assert_int_equal(number(result, "misses", "host") > 0, regime > 1);
        assert_true(number(result, "misses", "server") == 0);
        double share = number(json_object_get(result, "memory"), "device", "rows") /
                       number(result, "settings", "rows");
        assert_true(fabs(share / number(result, "settings", "cache_share") - 1) < 0.1);
    }
    json_decref(cases);
}

static void overrides_change_the_work(void **state)
{
    (void)state;
    enum { PLAIN, UNIFORM, DRIFT, COLD, SHARE, CASES = SHARE + 7 };
    json_t *cases = parse_lines(BENCH(
        0, TINY, "--width", "5", "--json", "-r", "host", "--case", "--case", "--skew", "0",
        "--case", "--drift", "1000", "--case", "--cold", "--case", "--cache-share", "0.5", "--case",
        "--optimizer", "ctr", "--case", "--optimizer", "adam", "--lookahead", "0", "--case",
        "--optimizer", "adagrad", "--unpooled", "--case", "-w", "narrow", "--unpooled", "--skew",
        "1", "--case", "--cold", "-r", "resident", "--case", "-r", "remote", "--tls"));
    assert_int_equal(json_array_size(cases), CASES);
    double misses[CASES];
    for (size_t i = 0; i < CASES; i++)
        misses[i] = number(json_array_get(cases, i), "misses", "device");
    assert_true(misses[UNIFORM] > misses[PLAIN] && misses[DRIFT] > misses[PLAIN]);
    assert_true(misses[SHARE] < misses[PLAIN]);
    const json_t *cold = json_array_get(cases, COLD);
    assert_true(number(cold, "misses", "server") > 0.99 * number(cold, NULL, "distinct_keys"));
    json_decref(cases);
}

static void bad_options_are_named(void **state)
{
    (void)state;
    assert_non_null(strstr(BENCH(2, "--workload", "onehot,huge"), "huge"));
    assert_non_null(strstr(BENCH(2, "--width", "0"), "--width"));
    assert_non_null(strstr(BENCH(2, "--tls"), "remote"));
    assert_non_null(strstr(BENCH(2, "server", "--rows", "many"), "many"));
    assert_non_null(strstr(BENCH(1, TINY, "--cache-share", "0.0001"), "cache"));
}

static void the_server_is_compared_with_redis(void **state)
{
    (void)state;
    json_t *sizes =
        json_loads(BENCH(0, "server", "--rows", "20000", "--scaling", "--json"), 0, NULL);
    assert_int_equal(json_array_size(sizes), 2);
    for (size_t i = 0; i < 2; i++) {
        const json_t *size = json_array_get(sizes, i);
        double row_bytes = number(size, NULL, "row_bytes");
        assert_int_equal(row_bytes, i ? 516 : 64);
        assert_true(number(size, NULL, "fetch_vs_redis") > 0 &&
                    number(size, NULL, "write_vs_redis") > 0);
        assert_true(number(size, NULL, "bytes_per_row") > row_bytes / 2);
        assert_true(number(size, "redis", "bytes_per_row") > row_bytes);
    }
    json_decref(sizes);
}

static void checkpoints_are_measured(void **state)
{
    (void)state;
    json_t *result =
        json_loads(BENCH(0, "checkpoint", "-d", "cpu", "--scale", "0.0005", "--json"), 0, NULL);
    assert_true(number(result, NULL, "saved_mb") > number(result, NULL, "rows") * 516e-6);
    assert_true(number(result, NULL, "increment_percent") > 0.9);
    assert_true(number(result, NULL, "increment_percent") < 3);
    assert_true(number(result, NULL, "durable_ms") >= number(result, NULL, "pause_ms"));
    json_decref(result);
}

static void staler_rows_take_less_traffic(void **state)
{
    (void)state;
    json_t *cases =
        parse_lines(BENCH(0, "sharing", "-d", "cpu", "--batch", "32", "--steps", "4", "--json"));
    assert_int_equal(json_array_size(cases), 4);
    assert_float_equal(number(json_array_get(cases, 1), NULL, "of_direct"), 1, 0.01);
    assert_true(number(json_array_get(cases, 3), NULL, "of_direct") < 0.9);
    json_decref(cases);
}

static void features_run_at_each_size_and_on_each_cluster(void **state)
{
    (void)state;
    enum { LOCAL = 16, REMOTE = 7, SIZELESS = 3 };
    json_t *cases = parse_lines(BENCH(0, "features", "-d", "cpu", "--keys", "1", "--json"));
    assert_int_equal(json_array_size(cases), LOCAL + REMOTE + SIZELESS);
    json_decref(cases);
    cases = parse_lines(BENCH(0, "features", "-d", "cpu", "-f", "mean,get", "--keys", "50,500",
                              "--server-count", "1,2", "--json"));
    assert_int_equal(json_array_size(cases), 2 + 4);
    const json_t *last = json_array_get(cases, 5);
    assert_true(number(last, NULL, "keys") == 500 && number(last, NULL, "servers") == 2);
    assert_true(number(last, NULL, "floor_ms") >
                number(json_array_get(cases, 4), NULL, "floor_ms"));
    json_decref(cases);
}

static void the_chart_marks_older_figures_and_leaves_out_overrides(void **state)
{
    (void)state;
    support_path folder, results;
    assert_true(support_folder_create(folder));
    FILE *file = fopen(support_format(results, "%s/psd.jsonl", folder), "we");
    assert_non_null(file);
    fputs(BENCH(0, TINY, "--json", "-w", "small"), file);
    fputs("{\"system\": \"a<b\", \"workload\": \"small\", \"regime\": \"host\", \"ms_per_step\": "
          "7.25}\n",
          file);
    fclose(file);
    const char *svg =
        output_of(0, (const char *[]){"python3", BENCH_FOLDER "/chart.py",
                                      BENCH_FOLDER "/h100-peers.jsonl", results, NULL});
    support_folder_remove(folder);
    assert_non_null(strstr(svg, ">a&lt;b<"));
    assert_non_null(strstr(svg, ">7.25<"));
    assert_non_null(strstr(svg, ">8.56*<"));
    assert_null(strstr(svg, ">psd<")); /* its case had overrides */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workloads_have_their_published_sizes),
        cmocka_unit_test(the_check_finds_rows_that_missed_their_updates),
        cmocka_unit_test(each_regime_misses_the_tiers_that_it_should),
        cmocka_unit_test(overrides_change_the_work),
        cmocka_unit_test(bad_options_are_named),
        cmocka_unit_test(the_server_is_compared_with_redis),
        cmocka_unit_test(checkpoints_are_measured),
        cmocka_unit_test(staler_rows_take_less_traffic),
        cmocka_unit_test(features_run_at_each_size_and_on_each_cluster),
        cmocka_unit_test(the_chart_marks_older_figures_and_leaves_out_overrides),
    };
    support_program(bench, "psd-bench");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
