/* Devices, modes, ranks and server lists. */
#include <glob.h>

#include "tests/library/harness.h"

enum { KEYS = 400 };

typedef struct defaults {
    psd_stats stats;
    bool on_gpu;
    size_t process_threads;
} defaults;

/* What a client chooses when it is given no budgets. */
static defaults open_with_defaults(psd_options options)
{
    options = complete_options(options);
    options.device_cache_bytes = options.host_cache_bytes = 0;
    options.device = on_gpu() ? NULL : "cpu";
    psd_client *client = NULL;
    OK(psd_open(&options, &client));
    defaults chosen = {{.size = sizeof chosen.stats}, strcmp(psd_device(client), "cpu") != 0, 0};
    psd_table *table = NULL;
    psd_table_spec spec = counter_spec(1);
    int code = psd_table_open(client, "t", &spec, &table);
    code = code ? code : psd_table_stats(table, &chosen.stats);
    glob_t threads;
    if (!glob("/proc/self/task/*", 0, NULL, &threads))
        chosen.process_threads = threads.gl_pathc;
    globfree(&threads);
    psd_abandon(client);
    OK(code);
    return chosen;
}

TEST(a_client_takes_the_device_threads_and_share_of_memory_that_it_asks_for)
{
    assert_string_equal(psd_device(OPEN_CLIENT(.job = "named device")), device_name());
    defaults one = open_with_defaults((psd_options){.threads = 1});
    defaults many = open_with_defaults((psd_options){.threads = 8, .local_ranks = 8});
    EQUAL(one.on_gpu, on_gpu());
    EXPECT(one.stats.device_budget_bytes >= MIB && one.stats.host_budget_bytes >= MIB);
    EXPECT(one.stats.client_host_bytes < one.stats.host_budget_bytes / 4);
    EXPECT(many.stats.host_budget_bytes < one.stats.host_budget_bytes);
    EXPECT(many.process_threads > one.process_threads);
}

CPU_TEST(a_second_writer_of_a_slice_is_refused)
{
    const char *server = start_daemons(1, NULL)->address;
    psd_client *first = OPEN_CLIENT(.servers = server);
    test_table table = open_table(first, "t", counter_spec(1));
    REFUSED(PSD_EBUSY, "", TRY_OPEN_CLIENT(.servers = server));
    REFUSED(PSD_EBUSY, "", TRY_OPEN_CLIENT(.servers = server, .rank = 1, .ranks = 2));
    OPEN_CLIENT(.servers = server, .job = "other");
    PUSH_KEYS(table, key_range(0, KEYS), KEYS, filled(KEYS, 1));
    OK(close_client(first));
    EQUAL(row_count(existing_table(OPEN_CLIENT(.servers = server), "t")), KEYS);
}

TEST(ranks_write_their_own_slices_and_no_other)
{
    enum { RANKS = 3 };
    const char *servers = server_list(start_daemons(2, NULL), 2);
    const uint64_t *keys = key_range(0, KEYS);
    test_table whole = open_table(OPEN_CLIENT(.job = "whole"), "t", spec_of(PSD_ADAGRAD, 4));
    PUSH_KEYS(whole, keys, KEYS, filled(KEYS * 4, 1));

    test_table slices[RANKS];
    for (uint32_t rank = 0; rank < RANKS; rank++)
        slices[rank] = open_table(OPEN_CLIENT(.servers = servers, .rank = rank, .ranks = RANKS),
                                  "t", spec_of(PSD_ADAGRAD, 4));
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        doing("rank %u", rank);
        size_t count;
        const uint64_t *own = keys_of_rank(whole.client, KEYS, rank, RANKS, &count);
        EXPECT(count > KEYS / RANKS / 2);
        REFUSED(PSD_EINVAL, "rank", try_push_keys(slices[rank], keys, KEYS, filled(KEYS * 4, 1)));
        REFUSED(PSD_EINVAL, "rank",
                psd_set(slices[rank].handle, keys, KEYS, filled(KEYS * 4, 1), NULL));
        PUSH_KEYS(slices[rank], own, count, filled(KEYS * 4, 1));
    }
    for (size_t rank = 0; rank < RANKS; rank++)
        OK(close_client(slices[rank].client));
    EQUAL(digest_of(existing_table(OPEN_CLIENT(.servers = servers), "t")), digest_of(whole));
}

TEST(a_reader_sees_the_checkpoint_unless_it_asks_for_live_rows)
{
    const uint64_t *keys = key_range(0, KEYS);
    psd_client *writer = OPEN_CLIENT();
    test_table table = open_table(writer, "t", counter_spec(1));
    REFUSED(PSD_ENOTFOUND, "checkpoint", TRY_OPEN_CLIENT(.mode = PSD_MODE_READ_ONLY));
    for (uint64_t step = 1; step <= 3; step++) {
        PUSH_KEYS(table, keys, KEYS, filled(KEYS, -1));
        OK(psd_step(writer, step, NULL, 0));
        OK(step < 3 ? psd_checkpoint(writer, step == 1 ? "first" : NULL) : psd_flush(table.handle));
    }
    const psd_options readers[] = {{.checkpoint = "first"}, {.checkpoint = NULL}, {.live = true}};
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        doing("reader %zu", i);
        psd_options options = readers[i];
        options.mode = PSD_MODE_READ_ONLY;
        test_table read = existing_table(open_client(options), "t");
        OK(psd_table_limit_cache(read.handle, KEYS / 4, KEYS / 4));
        for (size_t part = 0; part < 8; part++)
            SAME_FLOATS(pull_keys(read, keys + part % 4 * KEYS / 4, KEYS / 4),
                        filled(KEYS, (float)i + 1), KEYS / 4);
        EQUAL(row_count(read), KEYS);
    }
}

TEST(a_reader_cannot_write)
{
    psd_client *writer = OPEN_CLIENT();
    psd_table_spec spec = spec_of(PSD_SGD, 1);
    PUSH_KEYS(open_table(writer, "t", spec), key_range(0, 1), 1, filled(1, 1));
    OK(close_client(writer));
    psd_client *reader = OPEN_CLIENT(.mode = PSD_MODE_READ_ONLY);
    test_table table = open_table(reader, "t", spec);
    uint64_t digest = digest_of(table);
    NEAR(pull_keys(table, key_range(1, 1), 1)[0], 0, 0);
    REFUSED(PSD_EREADONLY, "", try_push_keys(table, key_range(0, 1), 1, filled(1, 1)));
    REFUSED(PSD_EREADONLY, "", psd_set(table.handle, key_range(0, 1), 1, filled(1, 1), NULL));
    REFUSED(PSD_ENOTFOUND, "new", psd_table_open(reader, "new", &spec, &(psd_table *){NULL}));
    REFUSED(PSD_EREADONLY, "", psd_table_create(reader, "new", &spec, &(psd_table *){NULL}));
    REFUSED(PSD_EREADONLY, "", psd_table_clone(reader, "t", "new", true));
    REFUSED(PSD_EREADONLY, "", psd_table_rename(reader, "t", "new"));
    REFUSED(PSD_EREADONLY, "", psd_table_drop(reader, "t"));
    REFUSED(PSD_EREADONLY, "", psd_checkpoint(reader, NULL));
    OK(close_client(reader));
    EQUAL(digest_of(existing_table(OPEN_CLIENT(), "t")), digest);
}

CPU_TEST(a_wrong_server_list_is_put_right_or_refused)
{
    support_daemon *d = start_daemons(5, NULL);
    psd_client *client = OPEN_CLIENT(.servers = server_list(d, 3));
    test_table table = open_table(client, "t", counter_spec(1));
    PUSH_KEYS(table, key_range(0, KEYS), KEYS, filled(KEYS, 1));
    OK(close_client(client));
    OK(close_client(OPEN_CLIENT(.servers = d[3].address)));

    const struct {
        const char *what;
        support_daemon list[4];
        unsigned count;
    } lists[] = {{"reordered", {d[2], d[0], d[1]}, 3}, {"shortened", {d[0], d[1]}, 2},
                 {"repeated", {d[0], d[1], d[1]}, 3},  {"foreign", {d[0], d[1], d[3]}, 3},
                 {"empty", {d[0], d[1], d[4]}, 3},     {"longer", {d[0], d[1], d[2], d[4]}, 4},
                 {"right", {d[0], d[1], d[2]}, 3}};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        doing("the %s list", lists[i].what);
        int code = try_open_client(
            (psd_options){.servers = server_list(lists[i].list, lists[i].count)}, &client);
        if (i == 0 || i == COUNT_OF(lists) - 1)
            OK(code);
        if (code)
            continue;
        SAME_FLOATS(pull_keys(existing_table(client, "t"), key_range(0, KEYS), KEYS),
                    filled(KEYS, -1), KEYS);
        OK(close_client(client));
    }
}
