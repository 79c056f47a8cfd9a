/* The catalogue, and rows by key. */
#include "tests/library/harness.h"

enum { KEYS = 300, WIDTH = 6 };

/* Its rows lie in all three tiers, and some have not reached the server. */
static test_table trained_table(psd_client *client, const char *name)
{
    test_table table = open_table(client, name, spec_of(PSD_ADAGRAD, WIDTH));
    OK(psd_table_limit_cache(table.handle, KEYS / 3, KEYS / 3));
    for (uint64_t push = 0; push < 5; push++)
        PUSH_KEYS(table, key_range(push % 3 * KEYS / 3, KEYS / 3), KEYS / 3,
                  random_floats(KEYS * WIDTH, push));
    return table;
}

CPU_TEST(reopening_with_another_description_names_the_difference)
{
    psd_client *client = OPEN_CLIENT();
    const psd_table_spec spec = spec_of(PSD_ADAGRAD, WIDTH);
    psd_table *handle = NULL;
    REFUSED(PSD_ENOTFOUND, "users", psd_table_open(client, "users", NULL, &handle));
    OK(psd_table_create(client, "users", &spec, &handle));
    REFUSED(PSD_EEXIST, "users", psd_table_create(client, "users", &spec, &(psd_table *){NULL}));
    EXPECT(existing_table(client, "users").handle == handle);
    for (int round = 0; round < 2; round++) {
        doing(round ? "after a restart" : "while it is open");
        static const char *const words[] = {"width",       "optimizer", "seed",
                                            "initializer", "padding",   "admit"};
        psd_table_spec others[] = {spec, spec_of(PSD_ADAM, WIDTH), spec, spec, spec, spec};
        others[0].width++;
        others[2].seed++;
        others[3].initializer.b++;
        others[4].has_padding_key = true;
        others[5].admit_after = 2;
        for (size_t i = 0; i < COUNT_OF(others); i++)
            REFUSED(PSD_EMISMATCH, words[i], psd_table_open(client, "users", &others[i], &handle));
        psd_table_spec faster = spec;
        faster.optimizer.rate *= 2;
        OK(psd_table_open(client, "users", &faster, &handle));
        OK(close_client(client));
        client = OPEN_CLIENT();
    }
}

TEST(a_clone_has_the_description_or_the_rows_too)
{
    psd_client *client = OPEN_CLIENT(.servers = server_list(start_daemons(2, NULL), 2));
    test_table source = trained_table(client, "source");
    OK(psd_table_clone(client, "source", "full", true));
    OK(psd_table_clone(client, "source", "empty", false));
    REFUSED(PSD_EEXIST, "full", psd_table_clone(client, "source", "full", false));
    REFUSED(PSD_ENOTFOUND, "missing", psd_table_clone(client, "missing", "other", false));
    uint64_t digest = digest_of(source);
    test_table full = existing_table(client, "full");
    EQUAL(digest_of(full), digest);
    EQUAL(psd_table_pushes(full.handle), psd_table_pushes(source.handle));
    EQUAL(row_count(existing_table(client, "empty")), 0);
    EQUAL(digest_of(trained_table(client, "empty")), digest);
    PUSH_KEYS(full, key_range(0, 1), 1, filled(WIDTH, 1));
    EXPECT(digest_of(full) != digest);
    EQUAL(digest_of(source), digest);
}

TEST(a_renamed_table_keeps_its_handle_and_rows)
{
    psd_client *client = OPEN_CLIENT();
    uint64_t digest = digest_of(trained_table(client, "twin"));
    test_table table = trained_table(client, "old");
    REFUSED(PSD_EEXIST, "twin", psd_table_rename(client, "old", "twin"));
    REFUSED(PSD_ENOTFOUND, "missing", psd_table_rename(client, "missing", "new"));
    OK(psd_table_rename(client, "old", "new"));
    EXPECT(existing_table(client, "new").handle == table.handle);
    REFUSED(PSD_ENOTFOUND, "old", psd_table_open(client, "old", NULL, &(psd_table *){NULL}));
    OK(close_client(client));
    EQUAL(digest_of(existing_table(OPEN_CLIENT(), "new")), digest);
}

TEST(a_dropped_table_leaves_nothing_to_its_successor)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = trained_table(client, "t");
    pull_ticket(table, prefetch_keys(table, key_range(0, 10), 10), 10);
    prefetch_keys(table, key_range(KEYS / 2, 10), 10);
    OK(psd_table_drop(client, "t"));
    REFUSED(PSD_ENOTFOUND, "\"t\"", psd_table_drop(client, "t"));
    table = open_table(client, "t", counter_spec(2));
    EQUAL(row_count(table), 0);
    EQUAL(psd_table_pushes(table.handle), 0);
    SAME_FLOATS(pull_keys(table, key_range(0, KEYS), KEYS), filled(KEYS * 2, 0), KEYS * 2);
}

static int check_listed(void *visits, const psd_table_info *info)
{
    bool trained = !strcmp(info->name, "trained");
    EXPECT(trained || !strcmp(info->name, "caf\xc3\xa9 / 2"));
    EQUAL(info->spec.width, trained ? WIDTH : 1);
    EQUAL(info->rows, trained ? KEYS : 0);
    EXPECT(info->bytes >= info->rows * WIDTH * 2 * sizeof(float));
    return ++*(int *)visits == 3 ? 42 : 0;
}

CPU_TEST(the_list_holds_the_tables_of_one_job)
{
    psd_client *client = OPEN_CLIENT();
    OK(psd_flush(trained_table(client, "trained").handle));
    open_table(client, "caf\xc3\xa9 / 2", counter_spec(1));
    open_table(OPEN_CLIENT(.job = "other"), "trained", counter_spec(99));
    int visits = 0;
    OK(psd_table_list(client, check_listed, &visits));
    EQUAL(visits, 2);
    EQUAL(psd_table_list(client, check_listed, &visits), 42);
    EQUAL(visits, 3);
}

TEST(rows_that_are_set_come_back_by_key_and_by_scan)
{
    psd_table_spec spec = spec_of(PSD_ADAGRAD, WIDTH);
    spec.optimizer.initial_accumulator = 0.25;
    test_table table = open_table(OPEN_CLIENT(), "t", spec);
    const uint64_t *keys = key_range(10, KEYS + 1);
    const float *weights = random_floats(KEYS * WIDTH, 1);
    const float *state = filled(KEYS * WIDTH, 3);
    OK(psd_set(table.handle, keys, KEYS, weights, state));
    test_rows rows = get_rows(table, keys, KEYS + 1);
    SAME_FLOATS(rows.weights, weights, KEYS * WIDTH);
    SAME_FLOATS(rows.state, state, KEYS * WIDTH);
    EXPECT(rows.found[KEYS - 1] && !rows.found[KEYS]);
    test_dump dump = dump_of(table);
    for (size_t i = 0; i < KEYS; i++) {
        SAME_FLOATS(dumped_row(dump, keys[i]), weights + i * WIDTH, WIDTH);
        SAME_FLOATS(dumped_row(dump, keys[i]) + WIDTH, state, WIDTH);
    }

    doing("a repeated key, without state");
    OK(psd_set(table.handle, (uint64_t[]){10, 11, 10}, 3, weights, NULL));
    rows = get_rows(table, (uint64_t[]){10, 10}, 2);
    SAME_FLOATS(rows.weights, weights + 2 * WIDTH, WIDTH);
    SAME_FLOATS(rows.weights + WIDTH, weights + 2 * WIDTH, WIDTH);
    SAME_FLOATS(rows.state, filled(WIDTH, 0.25F), WIDTH);
    OK(psd_set(table.handle, NULL, 0, NULL, NULL));
    OK(psd_get(table.handle, NULL, 0, NULL, NULL, NULL));
}

TEST(a_set_with_one_bad_row_writes_none)
{
    psd_table_spec spec = spec_of(PSD_ADAGRAD, 1);
    spec.has_padding_key = true;
    spec.padding_key = 3;
    test_table table = open_table(OPEN_CLIENT(), "t", spec);
    const float good[] = {1, 1, 1};
    const float bad[] = {1, 1, INFINITY};
    REFUSED(PSD_EINVAL, "padding", psd_set(table.handle, key_range(1, 3), 3, good, NULL));
    REFUSED(PSD_EINVAL, "finite", psd_set(table.handle, key_range(4, 3), 3, bad, NULL));
    REFUSED(PSD_EINVAL, "finite", psd_set(table.handle, key_range(4, 3), 3, good, bad));
    EQUAL(row_count(table), 0);
}

CPU_TEST(the_digest_sees_keys_weights_and_state_but_not_order)
{
    static const struct {
        uint64_t keys[2];
        float weights[2], state[2];
    } tables[] = {{{1, 2}, {5, 6}, {7, 8}}, {{2, 1}, {6, 5}, {8, 7}}, {{1, 3}, {5, 6}, {7, 8}},
                  {{1, 2}, {6, 5}, {8, 7}}, {{1, 2}, {5, 9}, {7, 8}}, {{1, 2}, {5, 6}, {7, 9}}};
    psd_client *client = OPEN_CLIENT();
    uint64_t first = 0;
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        doing("table %zu", i);
        test_table table = open_table(client, "t", spec_of(PSD_ADAGRAD, 1));
        OK(psd_set(table.handle, tables[i].keys, 2, tables[i].weights, tables[i].state));
        first = i ? first : digest_of(table);
        EQUAL(digest_of(table) == first, i < 2);
        OK(psd_table_drop(client, "t"));
    }
}
