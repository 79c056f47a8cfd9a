/* Increments, chains, history, damage, and what an operator does to rows. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/hash.h"
#include "support/random.h"
#include "tests/server/harness.h"

typedef struct listed {
    size_t count, named, damaged;
    uint64_t latest_bytes, latest_rows;
} listed;

static int note(void *context, const psd_checkpoint_info *info)
{
    listed *list = context;
    list->count++;
    list->named += *info->name != 0;
    list->damaged += info->damaged;
    if (info->latest) {
        list->latest_bytes = info->bytes;
        list->latest_rows = info->rows;
    }
    return 0;
}

static listed list_of(const rig *r)
{
    listed list = {0};
    psd_admin *admin = open_admin(r);
    assert_ok(psd_admin_checkpoints(admin, note, &list));
    psd_admin_close(admin);
    return list;
}

static void increments_are_small_and_chains_are_merged(void **state)
{
    enum { ROWS = 200000 };
    rig *r = rig_start(*state, 2);
    psd_client *client = open_client(options_for(r));
    psd_table *table = open_table(client, "t");
    assert_ok(set_rows(table, 0, ROWS, 0));
    assert_ok(psd_checkpoint(client, NULL));
    uint64_t full = list_of(r).latest_bytes;
    for (int round = 1; round <= 10; round++) {
        uint64_t first = (uint64_t)round * 1500;
        assert_ok(set_rows(table, first, first + ROWS / 100, round));
        assert_ok(psd_admin_delete(table, &(uint64_t){ROWS - (uint64_t)round}, 1));
        assert_ok(psd_checkpoint(client, NULL));
        listed list = list_of(r);
        assert_true(list.latest_bytes < full * 3 / 100);
        assert_int_equal(list.latest_rows, ROWS - round);
        assert_int_equal(list.count, 2);
    }
    assert_soon(node_stats(&r->nodes[0]).merges && node_stats(&r->nodes[1]).merges);
    assert_ok(psd_checkpoint(client, NULL));
    assert_true(find_files(r->nodes[0].checkpoints, ".part", NULL) <= 4);
    uint64_t digest = digest_of(table);
    assert_ok(set_rows(table, 0, 1, 99)); /* so that the reader goes to the disk */
    assert_int_equal(saved_digest(r, NULL), digest);
    psd_abandon(client);
}

/* Random sets, deletions, checkpoints, restores and restarts, against an array of versions. */
static void every_checkpoint_holds_what_the_table_held(void **state)
{
    enum { KEYS = 3000, ROUNDS = 40 };
    static int versions[ROUNDS + 1][KEYS];
    static uint64_t digests[ROUNDS];
    int *now = versions[ROUNDS];
    uint64_t random = 7;
    support_path name;
    rig *r = rig_start(*state, 2);
    psd_client *client = open_client(options_for(r));
    psd_table *table = open_table(client, "t");
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t first = support_between(&random, 0, KEYS - 1);
        uint64_t end = support_between(&random, first, round % 4 ? (first * 7 + KEYS) / 8 : KEYS);
        assert_ok(set_rows(table, first, end, round + 1));
        while (first < end)
            now[first++] = round + 1;
        for (int i = 0; i < 20; i++) {
            uint64_t key = support_between(&random, 0, KEYS - 1);
            assert_ok(psd_admin_delete(table, &key, 1));
            now[key] = 0;
        }
        memcpy(versions[round], now, sizeof versions[round]);
        digests[round] = digest_of(table);
        assert_ok(psd_checkpoint_begin(client, support_format(name, "c%d", round)));
        if (support_one_in(&random, 5)) {
            node_stop(&r->nodes[round % 2]);
            node_start(&r->nodes[round % 2]);
        } else if (support_one_in(&random, 5)) {
            uint64_t back = support_between(&random, 0, (uint64_t)round);
            assert_ok(psd_checkpoint_restore(client, support_format(name, "c%d", (int)back)));
            memcpy(now, versions[back], sizeof versions[back]);
        }
    }
    for (uint64_t key = 0; key < KEYS; key++)
        now[key] ? assert_rows(table, key, key + 1, now[key]) : assert_absent(table, key, key + 1);
    assert_ok(psd_close(client));
    for (int round = 0; round < ROUNDS; round += 3)
        assert_int_equal(saved_digest(r, support_format(name, "c%d", round)), digests[round]);
}

/* Checkpoints "one" and "two" of table "t". Returns the digest of the first. */
static uint64_t save_twice(const rig *r)
{
    psd_client *client = open_client(options_for(r));
    psd_table *table = open_table(client, "t");
    assert_ok(set_rows(table, 0, 5000, 1));
    assert_ok(push_keys(table, (uint64_t[]){4999}, 1, 0));
    assert_ok(psd_step(client, 1, "one", 4));
    assert_ok(psd_checkpoint(client, "one"));
    uint64_t digest = digest_of(table);
    assert_ok(set_rows(table, 0, 500, 2));
    assert_ok(psd_step(client, 2, "two", 4));
    assert_code(psd_checkpoint(client, "one"), PSD_EEXIST);
    assert_ok(psd_checkpoint(client, "two"));
    assert_ok(psd_close(client));
    return digest;
}

static void a_reader_keeps_its_checkpoint_and_a_live_one_follows(void **state)
{
    rig *r = rig_start(*state, 2);
    save_twice(r);
    psd_options options = options_for(r);
    options.mode = PSD_MODE_READ_ONLY;
    psd_client *fixed = open_client(options);
    options.live = true;
    psd_client *live = open_client(options);
    assert_rows(open_table(live, "t"), 0, 500, 2);
    psd_client *client = open_client(options_for(r));
    for (int version = 3; version < 7; version++) {
        assert_ok(set_rows(open_table(client, "t"), 0, 5000, version));
        assert_ok(psd_checkpoint(client, NULL));
    }
    assert_ok(psd_checkpoint_drop(client, "two"));
    assert_rows(open_table(live, "t"), 0, 5000, 6);
    assert_rows(open_table(fixed, "t"), 0, 500, 2);
    assert_code(set_rows(open_table(fixed, "t"), 0, 1, 1), PSD_EREADONLY);
    assert_ok(psd_close(fixed));
    assert_ok(psd_close(live));
    assert_ok(psd_close(client));
}

static void a_fork_may_change_the_optimizer(void **state)
{
    rig *r = rig_start(*state, 2);
    uint64_t digest = save_twice(r);
    psd_admin *admin = open_admin(r);
    psd_fork_change change = {.table = "t"};
    psd_optimizer_defaults(PSD_ROWWISE_ADAGRAD, &change.optimizer);
    change.optimizer.initial_accumulator = 0.5;
    assert_ok(psd_admin_fork(admin, "two", "branch", &change, 1));
    assert_code(psd_admin_fork(admin, "one", "branch", NULL, 0), PSD_EEXIST);
    assert_int_equal(saved_digest(r, "one"), digest);
    assert_ok(psd_admin_drop_job(admin));
    psd_admin_close(admin);
    assert_int_equal(list_of(r).count, 0);

    psd_options options = options_for(r);
    options.job = "branch";
    for (int round = 0; round < 2; round++) {
        psd_client *client = open_client(options);
        psd_table *table;
        float weights[WIDTH];
        float sum;
        assert_ok(psd_table_open(client, "t", NULL, &table));
        assert_rows(table, 0, 500, 2);
        assert_ok(psd_get(table, &(uint64_t){4999}, 1, weights, &sum, NULL));
        assert_exactly(sum, round ? 4.5 : 0.5);
        assert_ok(push_keys(table, (uint64_t[]){4999}, 1, 2));
        assert_ok(psd_step(client, step_of(client) + 1, NULL, 0));
        assert_ok(psd_close(client));
        node_crash(&r->nodes[round]);
        node_start(&r->nodes[round]);
    }
}

static void an_export_loads_on_any_number_of_servers(void **state)
{
    rig *r = rig_start(*state, 4);
    uint64_t digest = save_twice(r);
    support_path folder;
    for (unsigned count = 3; count <= 8; count += 5) {
        psd_options options = options_for(r);
        options.checkpoint = "one";
        support_format(folder, "%s/export%u", r->folder, count);
        assert_ok(psd_admin_export(&options, folder, NULL, NULL));
        assert_code(psd_admin_export(&options, folder, NULL, NULL), PSD_EEXIST);
        assert_ok(psd_admin_verify_folder(folder, NULL, NULL));
        options = options_for(rig_start(r, count));
        assert_ok(psd_admin_import(&options, folder, NULL, NULL));
        assert_code(psd_admin_import(&options, folder, NULL, NULL), PSD_EEXIST);
        assert_int_equal(saved_digest(r, NULL), digest);
    }
    psd_client *client = open_client(options_for(r));
    const void *saved;
    assert_ok(psd_last_step(client, NULL, &saved, NULL));
    assert_string_equal(saved, "one");
    assert_int_equal(psd_table_pushes(open_table(client, "t")), 1);
    assert_ok(psd_close(client));
}

static void a_fresh_cluster_starts_from_a_shared_folder(void **state)
{
    rig *r = *state;
    support_path shared;
    uint64_t digest = 0;
    support_format(shared, "%s/shared", r->folder);
    for (unsigned count = 3; count >= 1; count--) {
        rig_plan(r, count);
        for (unsigned i = 0; i < count; i++) {
            r->nodes[i].options.checkpoint_dir = shared;
            node_start(&r->nodes[i]);
        }
        assert_true(!digest || saved_digest(r, NULL) == digest);
        psd_client *client = open_client(options_for(r));
        psd_table *table = open_table(client, "t");
        assert_true(!digest || digest_of(table) == digest);
        for (int round = 0; round < 2; round++) {
            assert_ok(set_rows(table, 0, digest ? 100 : 5000, (int)count + round));
            assert_ok(psd_checkpoint(client, NULL));
            digest = digest_of(table);
        }
        assert_ok(psd_close(client));
        assert_int_equal(find_files(shared, ".part", NULL), 2 * count);
    }
}

static void damage_is_named_and_an_earlier_checkpoint_stays_whole(void **state)
{
    for (int harm = 0; harm < 7; harm++) {
        rig *r = rig_start(*state, 1);
        node *n = r->nodes;
        support_path path;
        struct stat status;
        uint64_t digest = save_twice(r);
        node_crash(n);
        find_files(n->checkpoints, harm < 5 ? ".part" : ".commit", path);
        assert_int_equal(stat(path, &status), 0);
        if (harm == 0)
            assert_int_equal(unlink(path), 0);
        else if (harm == 1 || harm == 5)
            assert_int_equal(truncate(path, status.st_size - 48), 0);
        else
            flip_bit(path, harm == 2 ? 20 : harm == 3 ? 1000 : -1);
        node_start(n);
        psd_options options = options_for(r);
        psd_client *client;
        psd_admin *admin = open_admin(r);
        assert_fails(psd_open(&options, &client), PSD_ECORRUPT, path);
        assert_fails(psd_admin_verify(admin, NULL, NULL), PSD_ECORRUPT, path);
        assert_int_equal(list_of(r).damaged, harm >= 5);
        assert_ok(psd_admin_restore(admin, "one"));
        psd_admin_close(admin);
        assert_int_equal(saved_digest(r, NULL), digest);
    }
}

static void a_full_server_refuses_new_rows_and_still_saves(void **state)
{
    rig *r = *state;
    node *n = r->nodes;
    rig_plan(r, 1);
    n->options.max_memory = PSD_MIN_MEMORY;
    node_start(n);
    psd_client *client = open_client(options_for(r));
    psd_table *table = open_table(client, "t");
    assert_ok(set_rows(table, 0, 50000, 1));
    assert_fails(set_rows(table, 50000, 500000, 1), PSD_EFULL, "max_memory");
    assert_true(node_stats(n).memory_bytes <= PSD_MIN_MEMORY);
    assert_ok(set_rows(table, 0, 50000, 2));
    assert_ok(psd_checkpoint(client, NULL));
    n->options.max_memory *= 8;
    assert_ok(psd_server_reload(n->server, &n->options));
    assert_ok(set_rows(table, 50000, 300000, 2));
    assert_rows(table, 0, 300000, 2);
    assert_ok(psd_close(client));
}

static void shrinking_reuses_memory_and_shows_among_the_changes(void **state)
{
    enum { ROWS = 40000 };
    rig *r = rig_start(*state, 1);
    psd_options options = options_for(r);
    psd_client *client = open_client(options);
    psd_client *editor;
    assert_ok(set_rows(open_table(client, "t"), 0, ROWS, 1));
    for (uint64_t step = 1; step <= 4; step++)
        assert_ok(psd_step(client, step, NULL, 0));
    assert_ok(psd_checkpoint(client, "old"));
    assert_ok(set_rows(open_table(client, "t"), 0, 100, 2));
    assert_ok(psd_step(client, 5, "kept", 5));
    assert_fails(psd_admin_edit(&options, &editor), PSD_EBUSY, "rank 0");
    assert_ok(psd_close(client));
    uint64_t memory = node_stats(r->nodes).memory_bytes;

    assert_ok(psd_admin_edit(&options, &editor));
    psd_table *table = open_table(editor, "t");
    uint64_t deleted;
    uint64_t kept;
    assert_ok(psd_admin_shrink(table, &(psd_shrink_rule){.expire = true, .max_unseen = 4}, &deleted,
                               &kept));
    assert_int_equal(deleted, 0);
    assert_ok(psd_admin_shrink(table, &(psd_shrink_rule){.expire = true, .max_unseen = 3}, &deleted,
                               &kept));
    assert_int_equal(deleted, ROWS - 100);
    assert_int_equal(kept, 100);
    assert_ok(set_rows(table, ROWS, ROWS + 30000, 3));
    assert_ok(psd_close(editor));
    assert_true(node_stats(r->nodes).memory_bytes < memory + memory / 20);

    psd_client *reader = open_reader(r, NULL);
    psd_scan *scan;
    psd_changes changes;
    assert_int_equal(step_of(reader), 5);
    assert_ok(psd_admin_scan_since(open_table(reader, "t"), "old", &scan));
    deleted = kept = 0;
    do {
        assert_ok(psd_admin_scan_next(scan, &changes));
        deleted += changes.deleted_count;
        kept += changes.rows.count;
    } while (changes.rows.count || changes.deleted_count);
    psd_scan_close(scan);
    assert_int_equal(deleted, ROWS - 100);
    assert_int_equal(kept, 30100);
    assert_ok(psd_close(reader));
}

/* Wide rows make each partition several pieces of a scan, and several sections of a part. */
static void a_large_partition_is_scanned_and_saved_in_pieces(void **state)
{
    enum { ROWS = 400 };
    rig *r = rig_start(*state, 1);
    psd_client *client = open_client(options_for(r));
    psd_table_spec spec = small_spec();
    psd_table *table;
    spec.width = PSD_MAX_WIDTH;
    assert_ok(psd_table_create(client, "t", &spec, &table));
    float *weights = calloc(ROWS, PSD_MAX_WIDTH * sizeof(float));
    uint64_t keys[ROWS];
    uint64_t sum = 0;
    for (uint64_t key = 0, count = 0; count < ROWS; key++)
        if (psd_hash_partition(psd_key_hash(key)) == 3)
            sum += keys[count++] = key;
    assert_ok(psd_admin_load(table, &(psd_rows){ROWS, keys, weights, NULL}, NULL));
    free(weights);
    uint64_t digest = digest_of(table);
    psd_scan *scan;
    size_t pieces = 0;
    assert_ok(psd_scan_open(table, &scan));
    for (psd_rows rows = {.count = 1}; rows.count; pieces++) {
        assert_ok(psd_scan_next(scan, &rows));
        for (size_t i = 0; i < rows.count; i++)
            sum -= rows.keys[i];
    }
    psd_scan_close(scan);
    assert_true(sum == 0 && pieces > 3);
    assert_ok(psd_close(client));
    node_crash(r->nodes);
    node_start(r->nodes);
    assert_int_equal(saved_digest(r, NULL), digest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(increments_are_small_and_chains_are_merged),
        RIG_TEST(every_checkpoint_holds_what_the_table_held),
        RIG_TEST(a_reader_keeps_its_checkpoint_and_a_live_one_follows),
        RIG_TEST(a_fork_may_change_the_optimizer),
        RIG_TEST(an_export_loads_on_any_number_of_servers),
        RIG_TEST(a_fresh_cluster_starts_from_a_shared_folder),
        RIG_TEST(damage_is_named_and_an_earlier_checkpoint_stays_whole),
        RIG_TEST(a_full_server_refuses_new_rows_and_still_saves),
        RIG_TEST(shrinking_reuses_memory_and_shows_among_the_changes),
        RIG_TEST(a_large_partition_is_scanned_and_saved_in_pieces),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
