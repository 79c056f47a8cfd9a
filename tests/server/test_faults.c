/* Each allocation and file operation of a job's life fails in turn. Afterwards the job must stand,
 * whole, at the last step that was acknowledged or at a later one. The suite takes a sample of
 * them, and PSD_TEST_STRIDE=1 takes all. */
#include <stdlib.h>

#include "server/state.h"
#include "tests/server/faults.h"
#include "tests/server/harness.h"

#define ROWS 12
#define BASE_STEPS 7 /* so that the chain is merged on the way */

/* Step s gives row s % ROWS version s. */
static int train_step(psd_client *client, psd_table *table, uint64_t step)
{
    PSD_TRY(set_rows(table, step % ROWS, step % ROWS + 1, (int)step));
    return psd_step(client, step, &step, sizeof step);
}

static void assert_job_at(const rig *r, const char *checkpoint, uint64_t least)
{
    psd_client *reader = open_reader(r, checkpoint);
    psd_table *table = open_table(reader, "t");
    const void *state;
    uint64_t step;
    assert_ok(psd_last_step(reader, &step, &state, NULL));
    assert_true(step >= least);
    assert_memory_equal(state, &step, sizeof step);
    for (uint64_t key = 0; key < ROWS; key++)
        assert_rows(table, key, key + 1, key <= step ? (int)key : 0);
    assert_ok(psd_close(reader));
}

static void make_base(rig *r)
{
    node *n = rig_start(r, 1)->nodes;
    psd_client *client = open_client(options_for(r));
    psd_table *table = open_table(client, "t");
    assert_ok(set_rows(table, 0, ROWS, 0));
    assert_ok(set_rows(open_table(client, "ballast"), 0, 30, 0));
    for (uint64_t step = 1; step <= BASE_STEPS; step++) {
        assert_ok(train_step(client, table, step));
        assert_ok(psd_checkpoint(client, step == 2 ? "kept" : NULL));
    }
    assert_ok(psd_close(client));
    node_stop(n);
}

static int restart(node *n)
{
    psd_server *server = n->server;
    n->server = NULL;
    PSD_TRY(psd_server_stop(server));
    return psd_server_open(&n->options, &n->server);
}

static void await_merge(psd_server *server)
{
    for (bool merging = true; merging; support_sleep_us(merging ? 200 : 0)) {
        pthread_mutex_lock(&server->files_lock);
        merging = server->merging;
        pthread_mutex_unlock(&server->files_lock);
    }
}

static int live(rig *r, psd_client **client, uint64_t *durable)
{
    node *n = r->nodes;
    psd_options options = options_for(r);
    psd_table *table;
    options.threads = 1;
    options.timeout_ms = n->options.handshake_ms;
    PSD_TRY(psd_server_open(&n->options, &n->server));
    PSD_TRY(psd_open(&options, client));
    PSD_TRY(psd_table_open(*client, "t", NULL, &table));
    for (uint64_t step = BASE_STEPS + 1; step <= BASE_STEPS + 2; step++) {
        /* One failed checkpoint must not spoil the next. */
        PSD_TRY(train_step(*client, table, step));
        *durable = psd_checkpoint(*client, NULL) == 0 ? step : *durable;
    }
    await_merge(n->server);
    PSD_TRY(train_step(*client, table, BASE_STEPS + 3));
    PSD_TRY(restart(n));
    psd_client *closing = *client;
    *client = NULL;
    PSD_TRY(psd_close(closing));
    *durable = BASE_STEPS + 3;
    return 0;
}

typedef enum aftermath { RESTART, CUT_ALL, CUT_CONTENTS } aftermath;

static void fail_each(rig *r, fault_kind kind, bool lasting, aftermath after, unsigned stride)
{
    node *n = r->nodes;
    support_path base;
    make_base(r);
    copy_folder(n->data, support_format(base, "%s/base", r->folder));
    n->options.threads = 1;
    /* With no memory, a server can only hang up, and a client only wait. */
    n->options.handshake_ms = lasting && kind == FAULT_MEMORY ? 100 : 20000;
    unsigned failures = 0;
    unsigned spurious = 0; /* runs that ended before their fault, as the short deadline may cause */
    bool more = true;
    unsigned nth = 1;
    for (; more; nth += stride) {
        psd_client *client = NULL;
        uint64_t durable = BASE_STEPS;
        copy_folder(base, n->data);
        power_reset();
        power_trust(n->data);
        power_trust(n->checkpoints);
        fault_arm(kind, nth, lasting);
        int rc = live(r, &client, &durable);
        psd_abandon(client);
        if (n->server)
            psd_server_stop(n->server);
        n->server = NULL;
        more = fault_disarm() || (rc < 0 && ++spurious < 100);
        failures += rc < 0;
        if (after != RESTART) {
            power_cut(n->data, after == CUT_CONTENTS);
            power_cut(n->checkpoints, after == CUT_CONTENTS);
        }
        node_start(n);
        assert_job_at(r, NULL, durable);
        assert_job_at(r, "kept", 2);
        node_stop(n);
    }
    power_reset();
    print_message("%u points were tried, and %u ended the job early\n", nth / stride, failures);
    assert_true(failures > 2);
}

static unsigned stride_or(unsigned fallback)
{
    const char *text = getenv("PSD_TEST_STRIDE");
    return text ? (unsigned)strtoul(text, NULL, 10) : fallback;
}

static void one_failed_file_operation_loses_nothing(void **state)
{
    fail_each(*state, FAULT_FILE, false, CUT_ALL, stride_or(7));
}

static void a_power_cut_that_undoes_renames_loses_nothing(void **state)
{
    fail_each(*state, FAULT_FILE, true, CUT_ALL, stride_or(11));
}

static void a_power_cut_that_keeps_renames_loses_nothing(void **state)
{
    fail_each(*state, FAULT_FILE, true, CUT_CONTENTS, stride_or(13));
}

static void one_failed_allocation_loses_nothing(void **state)
{
    fail_each(*state, FAULT_MEMORY, false, RESTART, stride_or(41));
}

static void running_out_of_memory_loses_nothing(void **state)
{
    fail_each(*state, FAULT_MEMORY, true, RESTART, stride_or(211));
}

typedef struct overwrite {
    psd_table *table;
    atomic_int code;
} overwrite;

#define MANY 100000

static void *overwrite_all(void *context)
{
    overwrite *o = context;
    o->code = set_rows(o->table, 0, MANY + 100, 2);
    return NULL;
}

static void writers_go_on_during_a_save_until_its_buffer_is_full(void **state)
{
    rig *r = rig_start(*state, 1);
    psd_client *client = open_client(options_for(r));
    overwrite o = {open_table(client, "t"), 1};
    for (int version = 0; version < 2; version++) { /* a full save, and an increment */
        assert_ok(set_rows(o.table, 0, version ? MANY / 3 : MANY, version));
        uint64_t digest = digest_of(o.table);
        uint64_t before = node_stats(r->nodes).memory_bytes;
        fault_hold_writes(true);
        assert_ok(psd_checkpoint_begin(client, NULL));
        assert_ok(psd_admin_delete(o.table, (uint64_t[]){1, 2, MANY - 1}, 3));
        assert_ok(set_rows(o.table, 2, 100, 5));
        pthread_t thread;
        o.code = 1;
        assert_int_equal(pthread_create(&thread, NULL, overwrite_all, &o), 0);
        support_sleep_us(200000);
        bool waited = o.code == 1;
        uint64_t during = node_stats(r->nodes).memory_bytes;
        fault_hold_writes(false);
        pthread_join(thread, NULL);
        assert_true(waited || version);
        assert_true(during < before + before / 10);
        assert_int_equal(o.code, 0);
        assert_ok(psd_checkpoint_wait(client));
        assert_int_equal(saved_digest(r, NULL), digest);
        assert_ok(psd_checkpoint(client, NULL));
    }
    assert_ok(psd_close(client));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(writers_go_on_during_a_save_until_its_buffer_is_full),
        RIG_TEST(one_failed_file_operation_loses_nothing),
        RIG_TEST(a_power_cut_that_undoes_renames_loses_nothing),
        RIG_TEST(a_power_cut_that_keeps_renames_loses_nothing),
        RIG_TEST(one_failed_allocation_loses_nothing),
        RIG_TEST(running_out_of_memory_loses_nothing),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
