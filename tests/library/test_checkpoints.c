/* Checkpoints while nothing fails. */
#include <pthread.h>

#include "tests/library/counting.h"
#include "tests/library/scenario.h"

enum { MAX_LISTED = 16 };

static void expect_saved_step(const char *name, uint64_t step)
{
    psd_client *reader = OPEN_CLIENT(.mode = PSD_MODE_READ_ONLY, .checkpoint = name);
    expect_step(existing_table(reader, "t"), step);
    OK(close_client(reader));
}

typedef struct listing {
    size_t count;
    psd_checkpoint_info items[MAX_LISTED];
} listing;

static const char *kept(const char *text)
{
    return support_format(host_memory(sizeof(support_path)), "%s", text);
}

static int add_to_listing(void *context, const psd_checkpoint_info *info)
{
    listing *list = context;
    if (list->count == MAX_LISTED)
        return 1;
    list->items[list->count] = *info;
    list->items[list->count].id = kept(info->id);
    list->items[list->count++].name = kept(info->name);
    return 0;
}

static listing list_checkpoints(psd_client *client)
{
    listing list = {0};
    OK(psd_checkpoint_list(client, add_to_listing, &list));
    return list;
}

TEST(a_resumed_run_equals_an_unbroken_one_bit_for_bit)
{
    support_daemon *daemons = start_daemons(2, NULL);
    for (uint64_t seed = first_seed(); seed < first_seed() + scaled(5); seed++) {
        size_t mark = memory_mark();
        size_t steps = seed == first_seed() ? 2 * scaled(100) : 12;
        const scenario *job = make_scenario(seed + 2000, steps < 200 ? steps : 200);
        run_result reference = run_reference(job);
        support_path name;
        psd_options options = {.servers = server_list(daemons, 2),
                               .job = support_format(name, "job %" PRIu64, seed)};
        run_plan plan = {.seed = seed,
                         .lookahead = 2,
                         .small_device_cache = true,
                         .small_host_cache = seed % 2,
                         .stop_at = job->steps / 2};
        doing("%s: the first half", job->description);
        psd_client *client = open_client(options);
        finish_scenario(job, client, plan);
        OK(close_client(client));
        restart_daemon(&daemons[0], seed % 2 ? SIGTERM : SIGKILL);
        restart_daemon(&daemons[1], SIGKILL);

        doing("%s: the second half", job->description);
        plan.stop_at = 0;
        client = open_client(options);
        run_result resumed = finish_scenario(job, client, plan);
        expect_same_digests(job, &resumed, &reference);
        abandon_client(client);
        release_memory_since(mark);
    }
}

TEST(a_checkpoint_under_load_is_the_table_at_its_step)
{
    test_table table = counting_table(OPEN_CLIENT());
    support_path name;
    for (uint64_t step = 1; step <= 6; step++) {
        count_step(table, step);
        if (step % 2)
            OK(psd_checkpoint_begin(table.client, support_format(name, "step %" PRIu64, step)));
    }
    OK(psd_checkpoint_wait(table.client));
    for (uint64_t step = 1; step <= 6; step += 2)
        expect_saved_step(support_format(name, "step %" PRIu64, step), step);
    expect_step(table, 6);
}

TEST(no_cached_row_survives_a_restore)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = counting_table(client);
    count_step(table, 1);
    OK(psd_checkpoint(client, "one"));
    uint64_t pushes = psd_table_pushes(table.handle);
    open_table(client, "later", counter_spec(1));
    count_step(table, 2);
    OK(psd_checkpoint(client, "two"));
    PUSH_KEYS(table, key_range(KEYS, PART), PART, filled(PART, 1));
    count_step(table, 3);
    psd_ticket early = prefetch_keys(table, key_range(KEYS - PART, PART), PART);
    NEAR(pull_ticket(table, early, PART)[0], 3, 0);

    REFUSED(PSD_ENOTFOUND, "three", psd_checkpoint_restore(client, "three"));
    OK(psd_checkpoint_restore(client, "one"));
    SAME_FLOATS(pull_ticket(table, early, PART), filled(PART, 1), PART);
    OK(psd_release(table.handle, early));
    expect_step(table, 1);
    EQUAL(psd_table_pushes(table.handle), pushes);
    REFUSED(PSD_ENOTFOUND, "later", psd_table_open(client, "later", NULL, &(psd_table *){NULL}));
    expect_saved_step("two", 2);

    doing("training on from there");
    count_step(table, 2);
    count_step(table, 3);
    OK(close_client(client));
    expect_step(counting_table(OPEN_CLIENT()), 3);
}

CPU_TEST(going_back_to_the_latest_checkpoint_adds_none)
{
    test_table table = counting_table(OPEN_CLIENT());
    count_step(table, 1);
    OK(psd_checkpoint(table.client, "one"));
    count_step(table, 2);
    OK(psd_flush(table.handle));
    OK(psd_checkpoint_restore(table.client, NULL));
    expect_step(table, 1);
    EQUAL(list_checkpoints(table.client).count, 1);
}

TEST(abandoning_goes_back_to_the_last_checkpoint)
{
    const char *server = start_daemons(1, NULL)->address;
    test_table table = counting_table(OPEN_CLIENT(.servers = server));
    count_step(table, 1);
    OK(psd_checkpoint(table.client, NULL));
    count_step(table, 2);
    OK(psd_flush(table.handle));
    OK(psd_table_rename(table.client, "t", "renamed"));
    abandon_client(table.client);
    expect_step(existing_table(OPEN_CLIENT(.servers = server), "t"), 1);
}

CPU_TEST(a_chain_of_increments_equals_a_full_save)
{
    enum { ROWS = 20000, WIDTH = 16, CHANGED = ROWS / 100, INCREMENTS = 40 };
    support_daemon *daemon = start_daemons(1, NULL);
    psd_client *client = OPEN_CLIENT(.servers = daemon->address);
    test_table table = open_table(client, "t", spec_of(PSD_ADAGRAD, WIDTH));
    PUSH_KEYS(table, key_range(0, ROWS), ROWS, random_floats(ROWS * WIDTH, 0));
    PUSH_KEYS(open_table(client, "brief", counter_spec(1)), key_range(0, 9), 9, filled(9, 1));
    OK(psd_step(client, 1, NULL, 0));
    OK(psd_checkpoint(client, "base"));
    uint64_t base_digest = digest_of(table);
    for (uint64_t step = 2; step < 2 + INCREMENTS; step++) {
        PUSH_KEYS(table, key_range(step * step * 13, CHANGED), CHANGED,
                  random_floats(CHANGED * WIDTH, step));
        if (step == 10) {
            OK(psd_table_drop(client, "brief"));
            open_table(client, "brief", counter_spec(2));
        }
        OK(psd_step(client, step, NULL, 0));
        OK(psd_checkpoint(client, NULL));
        listing list = list_checkpoints(client);
        EXPECT(step > 2 || list.items[1].bytes <= list.items[0].bytes * 3 / 100);
    }
    uint64_t digest = digest_of(table);
    abandon_client(client);
    restart_daemon(daemon, SIGKILL);
    client = OPEN_CLIENT(.servers = daemon->address);
    EQUAL(digest_of(existing_table(client, "t")), digest);
    EQUAL(row_count(open_table(client, "brief", counter_spec(2))), 0);
    OK(psd_checkpoint_restore(client, "base"));
    EQUAL(digest_of(existing_table(client, "t")), base_digest);
    EQUAL(row_count(existing_table(client, "brief")), 9);
}

CPU_TEST(named_checkpoints_stay_and_two_others_are_kept)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = counting_table(client);
    for (uint64_t step = 1; step <= 6; step++) {
        count_step(table, step);
        OK(psd_checkpoint(client, step == 2 ? "best" : NULL));
    }
    listing list = list_checkpoints(client);
    EQUAL(list.count, 3);
    assert_string_equal(list.items[0].name, "best");
    for (size_t i = 0; i < list.count; i++) {
        EQUAL(list.items[i].step, i ? 4 + i : 2);
        EQUAL(list.items[i].rows, KEYS);
        EQUAL(list.items[i].latest, i == 2);
        expect_saved_step(list.items[i].id, list.items[i].step);
    }
    REFUSED(PSD_EEXIST, "best", psd_checkpoint(client, "best"));
    OK(psd_checkpoint_drop(client, "best"));
    REFUSED(PSD_ENOTFOUND, "best", psd_checkpoint_drop(client, "best"));
    EQUAL(list_checkpoints(client).count, 2);
    expect_saved_step(NULL, 6);
}

CPU_TEST(automatic_checkpoints_are_cut_at_steps_when_due)
{
    psd_client *client = OPEN_CLIENT(.checkpoint_interval_ms = 20);
    test_table table = counting_table(client);
    test_table never =
        counting_table(OPEN_CLIENT(.job = "never", .checkpoint_interval_ms = PSD_NEVER));
    uint64_t step = 0;
    uint64_t last_due = 0;
    while (!list_checkpoints(client).count) {
        EXPECT(step < 2000);
        bool due = false;
        support_sleep_us(10000);
        OK(psd_checkpoint_due(client, &due));
        count_step(table, ++step);
        count_step(never, step);
        OK(psd_checkpoint_wait(client));
        last_due = due ? step : last_due;
    }
    expect_saved_step(NULL, last_due);
    EQUAL(list_checkpoints(never.client).count, 0);
}

TEST(a_fork_leaves_its_source_alone_and_may_change_the_optimizer)
{
    psd_client *client = OPEN_CLIENT();
    test_table source = open_table(client, "t", spec_of(PSD_ADAM, 2));
    const uint64_t *keys = key_range(0, KEYS);
    PUSH_KEYS(source, keys, KEYS, random_floats(2 * KEYS, 1));
    OK(psd_checkpoint(client, "start"));
    test_rows saved = get_rows(source, keys, KEYS);
    uint64_t digest = digest_of(source);
    PUSH_KEYS(source, keys, KEYS, random_floats(2 * KEYS, 2));

    psd_fork_change change = {"t", spec_of(PSD_ROWWISE_ADAGRAD, 2).optimizer};
    change.optimizer.initial_accumulator = 0.5;
    OK(psd_checkpoint_fork(client, "start", "same", NULL, 0));
    OK(psd_checkpoint_fork(client, "start", "changed", &change, 1));
    REFUSED(PSD_EEXIST, "same", psd_checkpoint_fork(client, "start", "same", NULL, 0));
    change.table = "missing";
    REFUSED(PSD_ENOTFOUND, "missing", psd_checkpoint_fork(client, "start", "third", &change, 1));
    OK(psd_checkpoint_drop(client, "start"));

    test_table same = existing_table(OPEN_CLIENT(.job = "same"), "t");
    EQUAL(digest_of(same), digest);
    PUSH_KEYS(same, keys, KEYS, random_floats(2 * KEYS, 2));
    EQUAL(digest_of(same), digest_of(source));
    test_table changed = existing_table(OPEN_CLIENT(.job = "changed"), "t");
    test_rows rows = get_rows(changed, keys, KEYS);
    EQUAL(changed.state_width, 1);
    EQUAL(psd_table_pushes(changed.handle), 0);
    SAME_FLOATS(rows.weights, saved.weights, 2 * KEYS);
    SAME_FLOATS(rows.state, filled(KEYS, 0.5F), KEYS);
}

CPU_TEST(a_step_that_does_not_continue_the_job_needs_a_warm_start)
{
    psd_client *client = OPEN_CLIENT();
    test_table table = counting_table(client);
    REFUSED(PSD_EMISMATCH, "step", psd_step(client, 7, NULL, 0));
    count_step(table, 1);
    count_step(table, 2);
    OK(close_client(client));

    client = OPEN_CLIENT();
    PUSH_KEYS(counting_table(client), key_range(0, 1), 1, filled(1, 1));
    REFUSED(PSD_EMISMATCH, "2", psd_step(client, 1, NULL, 0));
    REFUSED(PSD_EMISMATCH, "2", psd_step(client, 4, NULL, 0));
    REFUSED(PSD_EMISMATCH, "nothing was saved", close_client(client));

    client = OPEN_CLIENT();
    expect_step(counting_table(client), 2);
    PUSH_KEYS(counting_table(client), key_range(0, 1), 1, filled(1, 1));
    REFUSED(PSD_EINVAL, "step", psd_checkpoint(client, NULL));
    OK(close_client(client));

    doing("after a close in the middle of a step");
    client = OPEN_CLIENT();
    REFUSED(PSD_EMISMATCH, "warm", psd_step(client, 3, NULL, 0));
    abandon_client(client);
    client = OPEN_CLIENT(.warm_start = true);
    OK(psd_step(client, 100, NULL, 0));
    REFUSED(PSD_EMISMATCH, "100", psd_step(client, 102, NULL, 0));
}

typedef struct rank {
    psd_client *client;
    int code;
} rank;

static void *save_rank(void *context)
{
    rank *self = context;
    self->code = psd_checkpoint(self->client, "both");
    return NULL;
}

TEST(a_checkpoint_covers_the_caches_and_state_of_every_rank)
{
    enum { RANKS = 2 };
    const char *servers = server_list(start_daemons(3, NULL), 3);
    rank ranks[RANKS];
    for (uint32_t r = 0; r < RANKS; r++)
        ranks[r].client = OPEN_CLIENT(.servers = servers, .rank = r, .ranks = RANKS);
    for (uint32_t r = 0; r < RANKS; r++) {
        test_table table = open_table(ranks[r].client, "t", counter_spec(1));
        size_t count;
        const uint64_t *own = keys_of_rank(table.client, KEYS, r, RANKS, &count);
        PUSH_KEYS(table, own, count, filled(count, -1));
        OK(psd_step(table.client, 1, &(uint64_t){r + 1}, sizeof(uint64_t)));
    }
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, save_rank, &ranks[0]), 0);
    save_rank(&ranks[1]);
    pthread_join(thread, NULL);
    for (uint32_t r = 0; r < RANKS; r++) {
        EQUAL(ranks[r].code, 0);
        abandon_client(ranks[r].client);
    }
    psd_client *second = OPEN_CLIENT(.servers = servers, .rank = 1, .ranks = RANKS);
    const void *state = NULL;
    OK(psd_last_step(second, NULL, &state, NULL));
    EXPECT(!memcmp(state, &(uint64_t){2}, sizeof(uint64_t)));
    abandon_client(second);
    expect_step(existing_table(OPEN_CLIENT(.servers = servers), "t"), 1);
}
