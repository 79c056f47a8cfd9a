/* Bad input gets an error that names its cause, and leaves everything usable. */
#include "tests/library/harness.h"

CPU_TEST(bad_options_are_refused)
{
    REFUSED(PSD_EINVAL, "", psd_open(NULL, &(psd_client *){NULL}));
    psd_options options = complete_options((psd_options){0});
    REFUSED(PSD_EINVAL, "", psd_open(&options, NULL));
    options.size = 3;
    REFUSED(PSD_EINVAL, "size", psd_open(&options, &(psd_client *){NULL}));
    REFUSED(PSD_EINVAL, "tpu", TRY_OPEN_CLIENT(.device = "tpu"));
    REFUSED(PSD_EINVAL, "cuda:x", TRY_OPEN_CLIENT(.device = "cuda:x"));
    REFUSED(PSD_EDEVICE, "cuda", TRY_OPEN_CLIENT(.device = "cuda:99"));
    REFUSED(PSD_EINVAL, "rank", TRY_OPEN_CLIENT(.rank = 2, .ranks = 2));
    REFUSED(PSD_EINVAL, "mode", TRY_OPEN_CLIENT(.mode = (psd_mode)9));
    REFUSED(PSD_EINVAL, "job", TRY_OPEN_CLIENT(.job = "two\nlines"));
    REFUSED(PSD_EINVAL, "", TRY_OPEN_CLIENT(.servers = "local:"));
    REFUSED(PSD_EINVAL, "", TRY_OPEN_CLIENT(.servers = "unix:"));

    doing("options that would do nothing");
    REFUSED(PSD_EINVAL, "read-only", TRY_OPEN_CLIENT(.live = true));
    REFUSED(PSD_EINVAL, "read-only", TRY_OPEN_CLIENT(.checkpoint = "best"));
    REFUSED(PSD_EINVAL, "live",
            TRY_OPEN_CLIENT(.mode = PSD_MODE_READ_ONLY, .live = true, .checkpoint = "best"));

    doing("servers that are not there");
    support_path address;
    support_format(address, "unix:%s/nobody.sock", work_folder());
    REFUSED(PSD_ENETWORK, "nobody.sock", TRY_OPEN_CLIENT(.servers = address));
    support_format(address, "unix:%s/%0200d", work_folder(), 0);
    REFUSED(PSD_ENETWORK, "too long", TRY_OPEN_CLIENT(.servers = address));
}

CPU_TEST(bad_names_and_descriptions_are_refused)
{
    psd_client *client = OPEN_CLIENT();
    const psd_table_spec good = spec_of(PSD_SGD, 4);
    psd_table *table = NULL;
    char *longest = memset(host_memory(PSD_MAX_NAME + 2), 'n', PSD_MAX_NAME + 1);
    const char *names[] = {NULL, "", "tab\there", "\xff", longest};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        REFUSED(PSD_EINVAL, "name", psd_table_open(client, names[i], &good, &table));
    OK(psd_table_open(client, longest + 1, &good, &table));

    static const char *const words[] = {"size",        "width",   "width", "optimizer", "rate",
                                        "initializer", "padding", "admit", "width"};
    psd_table_spec specs[] = {good, good, good, good, good, good, good, good, spec_of(PSD_CTR, 2)};
    specs[0].size = 1;
    specs[1].width = 0;
    specs[2].width = PSD_MAX_WIDTH + 1;
    specs[3].optimizer.kind = (psd_optimizer_kind)9;
    specs[4].optimizer.rate = NAN;
    specs[5].initializer.b = -2;
    specs[6].padding_key = 1;
    specs[7].admit_after = PSD_MAX_ADMIT_AFTER + 1;
    for (size_t i = 0; i < COUNT_OF(specs); i++)
        REFUSED(PSD_EINVAL, words[i], psd_table_open(client, "t", &specs[i], &table));
    REFUSED(PSD_ENOTFOUND, "", psd_table_open(client, "t", NULL, &table));
}

/* The library may find the fault at once, or when the ticket is pulled. */
static void expect_bad_batch(test_table table, psd_batch batch, const char *words)
{
    psd_ticket ticket = 0;
    int code = psd_prefetch(table.handle, &batch, NULL, &ticket);
    if (code) {
        REFUSED(PSD_EINVAL, words, code);
        return;
    }
    psd_matrix matrix = {.data = to_device(table.client, filled(64, 1), 64 * sizeof(float))};
    REFUSED(PSD_EINVAL, words, psd_pull(table.handle, ticket, &matrix, NULL));
    REFUSED(PSD_EINVAL, words,
            psd_push(table.handle, &(psd_gradient){ticket, &matrix, NULL}, 1, NULL, NULL));
    OK(psd_release(table.handle, ticket));
}

TEST(bad_batches_are_refused)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(2));
    const uint64_t *keys = to_device(client, key_range(1, 6), 6 * 8);
    const float *weights = to_device(client, filled(6, 1), 6 * 4);
#define OFFSETS(...) .bags = 2, .offsets = to_device(client, (int64_t[]){__VA_ARGS__}, 3 * 8)
    const struct {
        const char *words;
        psd_slot slot;
    } cases[] = {
        {"keys", {.count = 6}},
        {"bag", {.keys = keys, .count = 6, .bag_size = 4}},
        {"bag", {.keys = keys, .count = 6, .bags = 5}},
        {"bag", {.keys = keys, .count = 6, .bag_size = 3, OFFSETS(0, 3, 6)}},
        {"pooling", {.keys = keys, .count = 6, .pooling = (psd_pooling)7}},
        {"weights", {.keys = keys, .count = 6, .weights = weights, .pooling = PSD_POOL_MEAN}},
        {"count", {.keys = keys, .count = (size_t)PSD_MAX_BATCH_KEYS + 1}},
        {"count", {.keys = keys, .count = SIZE_MAX}},
        {"offset", {.keys = keys, .count = 6, OFFSETS(0, 7, 6)}},
        {"offset", {.keys = keys, .count = 6, OFFSETS(0, 3, 7)}},
        {"offset", {.keys = keys, .count = 6, OFFSETS(0, 3, 5)}},
        {"offset", {.keys = keys, .count = 6, OFFSETS(1, 3, 6)}},
        {"offset", {.keys = keys, .count = 6, OFFSETS(-1, 3, 5)}},
        {"offset", {.keys = keys, .count = 6, OFFSETS(0, -4, 6)}},
        {"offset", {.keys = keys, .count = 6, OFFSETS(0, (INT64_C(1) << 32) + 3, 6)}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        doing("case %zu", i);
        expect_bad_batch(table, batch_of(&cases[i].slot, 1), cases[i].words);
    }
    doing("the batch itself");
    psd_slot slot = {.keys = keys, .count = 6, OFFSETS(0, 3, 6)};
    psd_batch batch = batch_of(&slot, 1);
    batch.key_count = 4;
    expect_bad_batch(table, batch, "key");
    batch.size = 1;
    expect_bad_batch(table, batch, "size");
    expect_bad_batch(table, batch_of(NULL, 1), "slot");
    expect_bad_batch(table, batch_of(NEW(psd_slot, PSD_MAX_SLOTS + 1), PSD_MAX_SLOTS + 1), "slot");

    EQUAL(stats_of(table).pinned_tickets, 0);
    EQUAL(row_count(table), 0);
    PUSH_KEYS(table, key_range(1, 6), 6, filled(12, 1));
    SAME_FLOATS(pull_keys(table, key_range(1, 6), 6), filled(12, -1), 12);
}

TEST(bad_tickets_and_arrays_are_refused)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(2));
    test_table other = open_table(client, "other", spec_of(PSD_CTR, 3));
    psd_matrix matrix = {.data = to_device(client, filled(16, 1), 16 * sizeof(float))};
    psd_slot slot = {.keys = to_device(client, key_range(1, 3), 3 * 8), .count = 3};
    psd_batch batch = batch_of(&slot, 1);
    psd_ticket open = prefetch(table, batch);
    psd_ticket foreign = prefetch(other, batch);
    psd_ticket ended = prefetch(table, batch);
    OK(psd_release(table.handle, ended));
    const psd_ticket unknown[] = {0, ended, foreign, UINT64_MAX};
    for (size_t i = 0; i < COUNT_OF(unknown); i++) {
        doing("ticket %zu", i);
        psd_gradient gradients[] = {{open, &matrix, NULL}, {unknown[i], &matrix, NULL}};
        REFUSED(PSD_EINVAL, "ticket", psd_pull(table.handle, unknown[i], &matrix, NULL));
        REFUSED(PSD_EINVAL, "ticket", psd_push(table.handle, gradients, 2, NULL, NULL));
        REFUSED(PSD_EINVAL, "ticket", psd_release(table.handle, unknown[i]));
    }
    doing("pushes and pulls of good tickets");
    batch.evaluate = true;
    psd_gradient twice[] = {{open, &matrix, NULL}, {open, &matrix, NULL}};
    psd_gradient evaluation = {prefetch(table, batch), &matrix, NULL};
    REFUSED(PSD_EINVAL, "ticket", psd_push(table.handle, twice, 2, NULL, NULL));
    REFUSED(PSD_EINVAL, "evaluat", psd_push(table.handle, &evaluation, 1, NULL, NULL));
    REFUSED(PSD_EINVAL, "", psd_pull(table.handle, open, NULL, NULL));
    REFUSED(PSD_EINVAL, "", psd_pull(table.handle, open, &(psd_matrix){0}, NULL));
    REFUSED(PSD_EINVAL, "stride",
            psd_pull(table.handle, open, &(psd_matrix){matrix.data, 1}, NULL));
    REFUSED(PSD_EINVAL, "", psd_push(table.handle, &(psd_gradient){.ticket = open}, 1, NULL, NULL));
    psd_push_options options = {.size = sizeof options, .scale = NAN};
    REFUSED(PSD_EINVAL, "scale", psd_push(table.handle, twice, 1, &options, NULL));
    options = (psd_push_options){.size = sizeof options, .batch_size = 4};
    REFUSED(PSD_EINVAL, "batch_size", psd_push(table.handle, twice, 1, &options, NULL));
    psd_gradient ctr = {foreign, &matrix, NULL};
    REFUSED(PSD_EINVAL, "batch_size", psd_push(other.handle, &ctr, 1, NULL, NULL));
    ctr.slot_ids = &(int32_t){PSD_MAX_SLOT_ID + 1};
    REFUSED(PSD_EINVAL, "slot", psd_push(other.handle, &ctr, 1, &options, NULL));

    OK(psd_release(table.handle, evaluation.ticket));
    OK(psd_release(other.handle, foreign));
    EQUAL(psd_table_pushes(table.handle), 0);
    OK(psd_push(table.handle, twice, 1, NULL, NULL));
    SAME_FLOATS(get_rows(table, key_range(1, 3), 3).weights, filled(6, -1), 6);
}

CPU_TEST(open_tickets_have_a_limit)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = open_table(client, "t", counter_spec(1));
    psd_slot slot = {.keys = to_device(client, key_range(1, 1), 8), .count = 1};
    psd_batch batch = batch_of(&slot, 1);
    psd_ticket last = 0;
    for (size_t i = 0; i < PSD_MAX_TICKETS; i++)
        last = prefetch(table, batch);
    EXPECT(psd_prefetch(table.handle, &batch, NULL, &(psd_ticket){0}) < 0);
    EXPECT(strstr(psd_last_error(), "ticket"));
    OK(try_push_ticket(table, last, filled(1, 1), 1));
    NEAR(pull_ticket(table, prefetch(table, batch), 1)[0], -1, 0);
    OK(psd_table_drop(client, "t")); /* ends the others, before their keys are freed */
}

CPU_TEST(null_handles_are_refused)
{
    psd_ticket ticket = 0;
    psd_batch batch = batch_of(NULL, 0);
    REFUSED(PSD_EINVAL, "", psd_table_open(NULL, "t", NULL, &(psd_table *){NULL}));
    REFUSED(PSD_EINVAL, "", psd_prefetch(NULL, &batch, NULL, &ticket));
    REFUSED(PSD_EINVAL, "", psd_pull(NULL, 1, NULL, NULL));
    REFUSED(PSD_EINVAL, "", psd_push(NULL, NULL, 0, NULL, NULL));
    REFUSED(PSD_EINVAL, "", psd_step(NULL, 1, NULL, 0));
    REFUSED(PSD_EINVAL, "", psd_flush(NULL));
    REFUSED(PSD_EINVAL, "", psd_checkpoint(NULL, NULL));
    test_table table = open_table(OPEN_CLIENT(), "t", counter_spec(1));
    REFUSED(PSD_EINVAL, "", psd_prefetch(table.handle, NULL, NULL, &ticket));
    REFUSED(PSD_EINVAL, "", psd_get(table.handle, NULL, 1, filled(1, 0), NULL, NULL));
    REFUSED(PSD_EINVAL, "", psd_set(table.handle, key_range(1, 1), 1, NULL, NULL));
    REFUSED(PSD_EINVAL, "", psd_step(table.client, 1, NULL, 5));
    REFUSED(PSD_EINVAL, "size", psd_table_stats(table.handle, &(psd_stats){.size = 1}));
    EXPECT(strcmp(psd_strerror(PSD_EBUSY), psd_strerror(-1000)) != 0);
}
