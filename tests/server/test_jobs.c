/* Clusters, leases, ranks and restarts. */
#include <pthread.h>
#include <string.h>

#include "core/hash.h"
#include "tests/server/harness.h"

static void rows_outlive_clients_and_servers(void **state)
{
    rig *r = rig_start(*state, 3);
    psd_client *client = open_client(options_for(r));
    psd_table *table = open_table(client, "t");
    assert_ok(set_rows(table, 0, 50000, 1));
    assert_ok(psd_step(client, 1, "here", 5));
    uint64_t digest = digest_of(table);
    assert_ok(psd_close(client));
    for (unsigned i = 0; i < r->count; i++) {
        node_crash(&r->nodes[i]);
        node_start(&r->nodes[i]);
        assert_true(node_stats(&r->nodes[i]).memory_bytes > 0);
    }
    assert_int_equal(saved_digest(r, NULL), digest);
    client = open_client(options_for(r));
    const void *saved;
    assert_ok(psd_last_step(client, NULL, &saved, NULL));
    assert_string_equal(saved, "here");
    assert_rows(open_table(client, "t"), 0, 50000, 1);
    assert_absent(open_table(client, "t"), 50000, 50100);
    assert_ok(psd_close(client));
}

static void a_wrong_list_is_put_right_or_refused(void **state)
{
    rig *r = rig_start(*state, 3);
    const node *n = r->nodes;
    support_path list;
    psd_options options = options_for(r);
    psd_client *client;
    options.servers = n[0].address;
    options.mode = PSD_MODE_READ_ONLY; /* a reader must not make a cluster of a partial list */
    assert_code(psd_open(&options, &client), PSD_ENOTFOUND);

    options = options_for(r);
    options.servers = support_format(list, "%s,%s", n[0].address, n[1].address);
    client = open_client(options);
    assert_ok(set_rows(open_table(client, "t"), 0, 1000, 1));
    assert_ok(psd_close(client));
    support_format(list, " %s , %s,", n[1].address, n[0].address);
    client = open_client(options);
    assert_rows(open_table(client, "t"), 0, 1000, 1);
    assert_ok(psd_close(client));

    support_format(list, "%s", n[1].address);
    assert_fails(psd_open(&options, &client), PSD_EMISMATCH, "one of 2");
    support_format(list, "%s,%s", n[0].address, n[2].address);
    assert_fails(psd_open(&options, &client), PSD_EMISMATCH, n[2].address);
    support_format(list, "%s,%s", n[0].address, n[0].address);
    assert_fails(psd_open(&options, &client), PSD_EINVAL, "same server");
}

static void a_folder_has_one_server(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_server *second;
    assert_fails(psd_server_open(&r->nodes[0].options, &second), PSD_EBUSY, r->nodes[0].data);
    assert_true(psd_server_alive(r->nodes[0].server, 10000));
    assert_ok(psd_close(open_client(options_for(r))));
}

static void a_second_writer_is_refused(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_options options = options_for(r);
    psd_client *first = open_client(options);
    psd_client *second;
    assert_fails(psd_open(&options, &second), PSD_EBUSY, "pid");
    options.job = "other";
    assert_ok(psd_close(open_client(options)));
    assert_ok(set_rows(open_table(first, "t"), 0, 10, 1));
    assert_ok(psd_close(first));
}

static void clean_restarts_go_unnoticed(void **state)
{
    rig *r = rig_start(*state, 2);
    psd_client *client = open_client(options_for(r));
    psd_table *table = open_table(client, "t");
    for (int round = 1; round <= 6; round++) {
        assert_ok(set_rows(table, 0, 1000 * (uint64_t)round, round));
        assert_ok(psd_step(client, (uint64_t)round, NULL, 0));
        if (round % 3 == 0)
            assert_ok(psd_checkpoint_begin(client, NULL));
        node_stop(&r->nodes[round % 2]);
        node_start(&r->nodes[round % 2]);
        assert_ok(psd_checkpoint_wait(client));
        assert_rows(table, 0, 1000 * (uint64_t)round, round);
    }
    uint64_t digest = digest_of(table);
    assert_ok(set_rows(table, 0, 10, 9));
    node_stop(&r->nodes[0]);
    node_start(&r->nodes[0]);
    psd_abandon(client);
    client = open_client(options_for(r)); /* a handover image is no restore point */
    assert_int_equal(digest_of(open_table(client, "t")), digest);
    assert_ok(psd_close(client));
}

static psd_client *run_past_a_checkpoint(const rig *r, psd_table **table)
{
    psd_client *client = open_client(options_for(r));
    *table = open_table(client, "t");
    assert_ok(set_rows(*table, 0, 1000, 1));
    assert_ok(psd_step(client, step_of(client) + 1, NULL, 0));
    assert_ok(psd_checkpoint(client, NULL));
    assert_ok(set_rows(*table, 0, 2000, 2));
    return client;
}

static void a_crash_takes_every_server_back(void **state)
{
    rig *r = rig_start(*state, 2);
    for (unsigned victim = 0; victim < 2; victim++) {
        psd_table *table;
        psd_client *client = run_past_a_checkpoint(r, &table);
        psd_ticket ticket;
        psd_slot slot = {.keys = &(uint64_t){1}, .count = 1};
        assert_ok(psd_prefetch(table, &(psd_batch){sizeof(psd_batch), &slot, .slot_count = 1}, NULL,
                               &ticket));
        node_crash(&r->nodes[victim]);
        node_start(&r->nodes[victim]);
        assert_fails(set_rows(table, 0, 1000, 3), PSD_ESTALE, r->nodes[victim].address);
        assert_fails(psd_checkpoint(client, NULL), PSD_ESTALE, victim ? "step 2" : "step 1");
        assert_ok(psd_release(table, ticket));

        psd_client *next = open_client(options_for(r)); /* with no wait for the old lease */
        assert_code(psd_close(client), PSD_ESTALE);
        assert_rows(open_table(next, "t"), 0, 1000, 1);
        assert_absent(open_table(next, "t"), 1000, 2000);
        assert_ok(psd_close(next));
    }
}

static void a_stale_handover_image_is_noticed(void **state)
{
    rig *r = rig_start(*state, 2);
    node *n = &r->nodes[1];
    support_path backup;
    psd_table *table;
    psd_client *client = run_past_a_checkpoint(r, &table);
    node_stop(n);
    copy_folder(n->data, support_format(backup, "%s/backup", r->folder));
    node_start(n);
    assert_ok(set_rows(table, 0, 1000, 3));
    node_stop(n);
    copy_folder(backup, n->data);
    node_start(n);
    assert_fails(psd_checkpoint(client, NULL), PSD_ESTALE, n->address);
    psd_abandon(client);
}

static void a_stale_folder_is_refused(void **state)
{
    rig *r = rig_start(*state, 2);
    for (unsigned victim = 0; victim < 2; victim++) {
        node *n = &r->nodes[victim];
        support_path backup;
        psd_table *table;
        psd_client *client = run_past_a_checkpoint(r, &table);
        assert_ok(psd_checkpoint(client, victim ? "second" : "first"));
        copy_folder(n->data, support_format(backup, "%s/backup", r->folder));
        assert_ok(set_rows(table, 0, 1000, 3));
        assert_ok(psd_close(client));
        node_stop(n);
        copy_folder(backup, n->data);
        node_start(n);
        psd_options options = options_for(r);
        assert_fails(psd_open(&options, &client), victim ? PSD_ECORRUPT : PSD_ESTALE, n->address);
        psd_admin *admin = open_admin(r);
        assert_ok(psd_admin_restore(admin, victim ? "second" : "first"));
        psd_admin_close(admin);
        client = open_client(options);
        assert_rows(open_table(client, "t"), 0, 2000, 2);
        assert_ok(psd_close(client));
    }
}

static void a_local_server_passes_to_the_client_that_stays(void **state)
{
    rig *r = *state;
    support_format(r->servers,
                   "local:%s/a folder with a name long enough for the path of its socket "
                   "to be more than a socket address holds",
                   r->folder);
    psd_options options = options_for(r);
    options.job = "first";
    psd_client *owner = open_client(options);
    psd_client *guest = open_client(options_for(r));
    psd_table *table = open_table(guest, "t");
    assert_ok(set_rows(table, 0, 1000, 1));
    assert_ok(psd_close(owner));
    assert_rows(table, 0, 1000, 1);
    uint64_t digest = digest_of(table);
    assert_ok(psd_close(guest));
    assert_int_equal(saved_digest(r, NULL), digest);
}

static bool always(void *context)
{
    (void)context;
    return true;
}

static void a_wait_ends_at_the_deadline_or_on_request(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_options options = options_for(r);
    options.timeout_ms = 300;
    psd_client *patient = open_client(options);
    psd_table *table = open_table(patient, "t");
    node_stop(&r->nodes[0]);
    assert_fails(set_rows(table, 0, 10, 1), PSD_ENETWORK, r->nodes[0].address);
    node_start(&r->nodes[0]);
    assert_ok(set_rows(table, 0, 10, 2));
    assert_rows(table, 0, 10, 2);
    options.interrupted = always;
    psd_client *second;
    assert_code(psd_open(&options, &second), PSD_EINTERRUPTED);
    assert_ok(psd_close(patient));
}

#define RANKS 3

typedef struct rank_run {
    psd_client *client;
    psd_table *table;
    uint64_t key, steps;
    int code;
} rank_run;

static rank_run open_rank(const rig *r, uint32_t rank, uint32_t interval_ms)
{
    psd_options options = options_for(r);
    options.rank = rank;
    options.ranks = RANKS;
    options.checkpoint_interval_ms = interval_ms;
    rank_run run = {.client = open_client(options)};
    psd_table_spec spec = {.size = sizeof spec, .width = WIDTH, .optimizer = {PSD_SGD, .rate = 1}};
    assert_ok(psd_table_open(run.client, "t", &spec, &run.table));
    while (psd_partition_rank(psd_hash_partition(psd_key_hash(run.key)), RANKS) != rank)
        run.key++;
    return run;
}

/* Its row counts its steps, and its state is its key. */
static void *train_rank(void *context)
{
    rank_run *run = context;
    for (uint64_t step = 1; step <= run->steps && run->code == 0; step++) {
        support_sleep_us(run->key % 3 * 200);
        run->code = push_keys(run->table, &run->key, 1, -1);
        if (run->code == 0)
            run->code = psd_step(run->client, step, &run->key, sizeof run->key);
        if (run->code == 0 && step == run->steps / 2)
            run->code = psd_checkpoint(run->client, "half");
    }
    return NULL;
}

typedef struct audit {
    const rig *r;
    const rank_run *runs;
    unsigned automatic;
} audit;

static int check_rows_match_step(void *context, const psd_checkpoint_info *info)
{
    audit *a = context;
    psd_client *reader = open_reader(a->r, info->id);
    psd_table *table;
    assert_ok(psd_table_open(reader, "t", NULL, &table));
    for (size_t rank = 0; rank < RANKS; rank++) {
        float weights[WIDTH];
        assert_ok(psd_get(table, &a->runs[rank].key, 1, weights, NULL, NULL));
        assert_exactly(weights[0], (float)info->step);
    }
    assert_int_equal(info->ranks, RANKS);
    a->automatic += !*info->name && !info->latest;
    return psd_close(reader);
}

static void ranks_save_at_one_step(void **state)
{
    rig *r = *state;
    rig_plan(r, 2);
    r->nodes[0].options.keep_checkpoints = 100;
    node_start(&r->nodes[0]);
    node_start(&r->nodes[1]);
    rank_run runs[RANKS];
    pthread_t threads[RANKS];
    for (uint32_t rank = 0; rank < RANKS; rank++)
        runs[rank] = open_rank(r, rank, 20);
    assert_fails(set_rows(runs[0].table, runs[1].key, runs[1].key + 1, 1), PSD_EINVAL, "rank 1");
    for (size_t rank = 0; rank < RANKS; rank++) {
        runs[rank].steps = 1500;
        assert_int_equal(pthread_create(&threads[rank], NULL, train_rank, &runs[rank]), 0);
    }
    for (size_t rank = 0; rank < RANKS; rank++)
        pthread_join(threads[rank], NULL);
    for (size_t rank = 0; rank < RANKS; rank++) {
        assert_int_equal(runs[rank].code, 0);
        assert_ok(psd_close(runs[rank].client));
    }
    audit a = {r, runs, 0};
    psd_admin *admin = open_admin(r);
    assert_ok(psd_admin_checkpoints(admin, check_rows_match_step, &a));
    psd_admin_close(admin);
    assert_true(a.automatic > 0);

    rank_run again = open_rank(r, 2, 0);
    const void *saved;
    assert_ok(psd_last_step(again.client, NULL, &saved, NULL));
    assert_memory_equal(saved, &runs[2].key, sizeof runs[2].key);
    assert_int_equal(psd_table_pushes(again.table), 1500);
    assert_ok(psd_close(again.client));
}

static void a_missing_rank_is_named_and_a_lost_one_stops_the_rest(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_options options = options_for(r);
    options.ranks = 2;
    options.timeout_ms = 500;
    psd_client *first = open_client(options);
    psd_table *table = open_table(first, "t");
    assert_fails(psd_checkpoint(first, NULL), PSD_ETIMEDOUT, "rank 1");
    options.rank = 1;
    psd_abandon(open_client(options));
    uint64_t digest;
    assert_code(psd_digest(table, &digest, NULL), PSD_ESTALE);
    assert_code(psd_close(first), PSD_ESTALE);
}

static void a_table_that_one_rank_drops_does_not_stop_the_others(void **state)
{
    rig *r = rig_start(*state, 1);
    rank_run runs[] = {open_rank(r, 0, 0), open_rank(r, 1, 0)};
    assert_ok(push_keys(runs[1].table, &runs[1].key, 1, 1));
    assert_ok(psd_table_drop(runs[0].client, "t"));
    assert_ok(psd_close(runs[0].client));
    assert_ok(psd_close(runs[1].client));
}

static void rows_of_mixed_steps_need_a_warm_start(void **state)
{
    rig *r = rig_start(*state, 1);
    const uint64_t key = 7;
    psd_options options = options_for(r);
    psd_client *client = open_client(options);
    assert_ok(psd_step(client, 1, NULL, 0));
    assert_ok(push_keys(open_table(client, "t"), &key, 1, 1));
    assert_fails(psd_checkpoint(client, NULL), PSD_EINVAL, "psd_step");
    assert_ok(psd_close(client));
    uint64_t digest = saved_digest(r, NULL);

    client = open_client(options);
    assert_ok(push_keys(open_table(client, "t"), &key, 1, 1));
    assert_fails(psd_step(client, 2, NULL, 0), PSD_EMISMATCH, "warm start");
    assert_code(psd_close(client), PSD_EMISMATCH);
    assert_int_equal(saved_digest(r, NULL), digest);

    options.warm_start = true;
    client = open_client(options);
    assert_ok(psd_step(client, 40, NULL, 0));
    assert_code(psd_step(client, 42, NULL, 0), PSD_EMISMATCH);
    assert_ok(psd_close(client));
    client = open_client(options_for(r));
    assert_ok(psd_step(client, 41, NULL, 0));
    assert_ok(psd_close(client));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(rows_outlive_clients_and_servers),
        RIG_TEST(a_wrong_list_is_put_right_or_refused),
        RIG_TEST(a_folder_has_one_server),
        RIG_TEST(a_second_writer_is_refused),
        RIG_TEST(clean_restarts_go_unnoticed),
        RIG_TEST(a_crash_takes_every_server_back),
        RIG_TEST(a_stale_handover_image_is_noticed),
        RIG_TEST(a_stale_folder_is_refused),
        RIG_TEST(a_local_server_passes_to_the_client_that_stays),
        RIG_TEST(a_wait_ends_at_the_deadline_or_on_request),
        RIG_TEST(ranks_save_at_one_step),
        RIG_TEST(a_missing_rank_is_named_and_a_lost_one_stops_the_rest),
        RIG_TEST(a_table_that_one_rank_drops_does_not_stop_the_others),
        RIG_TEST(rows_of_mixed_steps_need_a_warm_start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
