/* Conversations with a bare server: the wire and disk formats against golden files, which it writes
 * if PSD_WRITE_GOLDEN is set, and orders of requests that a client seldom gives. */
#include <glob.h>
#include <stdlib.h>

#include "core/hash.h"
#include "server/job.h"
#include "tests/server/bare.h"
#include "tests/server/harness.h"

#define TABLE_ID 5

typedef struct talk {
    bare_server bare;
    psd_buffer frames;
    uint64_t epoch, arrivals;
} talk;

typedef struct __attribute__((packed)) entry {
    uint64_t key;
    float values[2 * WIDTH];
    psd_row_tail tail;
} entry;

static int ask(talk *t, PsdOp op, PsdRequest request, const void *payload, size_t bytes)
{
    psd_buffer frame = {0};
    request.base.descriptor = &psd_request__descriptor;
    request.job = "default";
    request.client = 1;
    request.epoch = t->epoch;
    request.table_id = op == PSD_OP__DECLARE ? 0 : TABLE_ID;
    request.end = 1024;
    assert_ok(psd_frame_begin(&frame, op, &request, bytes));
    assert_ok(psd_buffer_append(&frame, payload, bytes));
    assert_ok(psd_buffer_append(&t->frames, frame.data, frame.size));
    bare_feed(&t->bare, frame.data, frame.size);
    psd_buffer_free(&frame);
    return t->bare.reply->code;
}

#define SAY(t, op, ...) assert_ok(ask(t, PSD_OP__##op, (PsdRequest){__VA_ARGS__}, NULL, 0))

static int write_entry(talk *t, uint64_t sequence, uint64_t key, float value, uint32_t flags)
{
    entry e = {key, {value, 2, 3, 4, 5, 6, 7, 8}, {1, flags}};
    PsdRequest request = {.sequence = sequence, .writes = 1, .row_bytes = sizeof e - sizeof key};
    return ask(t, PSD_OP__EXCHANGE, request, &e, sizeof e);
}

static void save(talk *t, char *name)
{
    PsdLease news = PSD_LEASE__INIT;
    news.name = name;
    news.stepped = true;
    news.step = ++t->arrivals;
    news.state_sizes = &(uint64_t){6};
    news.n_state_sizes = 1;
    assert_ok(
        ask(t, PSD_OP__ARRIVE, (PsdRequest){.lease = &news, .sequence = news.step}, "state", 6));
    uint64_t id = t->bare.reply->id;
    SAY(t, CUT, .id = id);
    SAY(t, REPORT, .id = id, .phase = PSD_PHASE__SAVING);
    SAY(t, SAVED, .id = id);
    PsdCommit parts = PSD_COMMIT__INIT;
    parts.parts = &t->bare.reply->part;
    parts.n_parts = 1;
    SAY(t, COMMIT, .id = id, .commit = &parts);
}

static void begin(talk *t)
{
    *t = (talk){0};
    bare_open(&t->bare);
    PsdLease lease = PSD_LEASE__INIT;
    lease.who = "golden";
    lease.writer = lease.ranks = 1;
    SAY(t, HELLO, .id = 0);
    SAY(t, JOIN, .lease = &lease);
    t->epoch = t->bare.reply->epoch;
    SAY(t, LOAD, .commit = t->bare.reply->commit);
    SAY(t, BIND, .id = 9);
    psd_table_message table = {.table = PSD_TABLE__INIT};
    psd_table_spec spec = small_spec();
    table.table.id = TABLE_ID;
    table.table.name = "t";
    psd_table_put_spec(&table, &spec);
    SAY(t, DECLARE, .table = &table.table);
    SAY(t, CREATE, .table = &table.table);
    SAY(t, BEAT, .lease = &lease);
}

static void end(talk *t)
{
    bare_close(&t->bare);
    psd_buffer_free(&t->frames);
}

static void compare(const char *name, const psd_buffer *made)
{
    support_path path;
    psd_buffer golden = {0};
    support_format(path, GOLDEN "/%s", name);
    if (getenv("PSD_WRITE_GOLDEN"))
        write_whole(path, made->data, made->size);
    read_whole(path, &golden);
    assert_int_equal(made->size, golden.size);
    assert_memory_equal(made->data, golden.data, golden.size);
    psd_buffer_free(&golden);
}

static void compare_files(const char *folder)
{
    support_path pattern;
    psd_buffer bundle = {0};
    glob_t files;
    assert_int_equal(glob(support_format(pattern, "%s/checkpoints/*t", folder), 0, NULL, &files),
                     0);
    assert_int_equal(files.gl_pathc, 4);
    for (size_t i = 0; i < files.gl_pathc; i++)
        bundle_add(&bundle, files.gl_pathv[i]);
    globfree(&files);
    compare("checkpoint.bin", &bundle);
    psd_buffer_free(&bundle);
}

static void a_whole_conversation_gives_the_golden_bytes(void **state)
{
    (void)state;
    talk t;
    begin(&t);
    for (uint64_t key = 0; key < 5; key++)
        assert_ok(write_entry(&t, key + 1, key - 1, 1, key == 4 ? 2 : PSD_ROW_EXISTS));
    save(&t, "base");
    assert_ok(write_entry(&t, 6, 0, 0, 0));
    assert_ok(write_entry(&t, 7, 1, -1.5F, PSD_ROW_EXISTS));
    save(&t, "next");
    compare_files(t.bare.folder);
    PsdCommit *head;
    assert_ok(psd_message_copy(t.bare.reply->commit, &head));
    SAY(&t, SETTLE, .commit = head);
    SAY(&t, SCAN, .commit = head, .digest = true);
    PsdShrink rule = PSD_SHRINK__INIT;
    SAY(&t, SHRINK, .shrink = &rule, .sequence = 8);
    SAY(&t, RENAME, .name = "u");
    SAY(&t, JOBS, .id = 0);
    SAY(&t, BIND, .commit = head);
    assert_ok(
        ask(&t, PSD_OP__EXCHANGE, (PsdRequest){.fetches = 1, .row_bytes = 40}, &(uint64_t){1}, 8));
    SAY(&t, SCAN, .id = 0);
    SAY(&t, DROP_CHECKPOINT, .name = "next");
    SAY(&t, RESTORE, .name = "base");
    compare("frames.bin", &t.frames);
    psd_message_free(head);
    end(&t);
}

static void the_golden_checkpoint_loads(void **state)
{
    rig *r = rig_start(*state, 2);
    support_path folder;
    psd_buffer bundle = {0};
    assert_true(support_folder_create(folder));
    read_whole(GOLDEN "/checkpoint.bin", &bundle);
    bundle_unpack(bundle.data, bundle.size, false, folder);
    psd_buffer_free(&bundle);
    psd_options options = options_for(r);
    assert_ok(psd_admin_import(&options, folder, NULL, NULL));
    support_folder_remove(folder);

    psd_client *reader = open_reader(r, "next");
    const uint64_t keys[] = {UINT64_MAX, 0, 1, 2, 3};
    float weights[5 * WIDTH];
    float sums[5 * WIDTH];
    bool found[5];
    assert_ok(psd_get(open_table(reader, "t"), keys, 5, weights, sums, found));
    assert_memory_equal(found, ((bool[]){true, false, true, true, false}), sizeof found);
    assert_memory_equal(weights + 2 * WIDTH, ((float[]){-1.5F, 2, 3, 4}), WIDTH * sizeof(float));
    assert_memory_equal(sums, ((float[]){5, 6, 7, 8}), WIDTH * sizeof(float));
    assert_int_equal(step_of(reader), 2);
    assert_ok(psd_close(reader));
}

static void a_write_applies_once_and_in_order(void **state)
{
    (void)state;
    talk t;
    begin(&t);
    assert_ok(write_entry(&t, 1, 7, 1, PSD_ROW_EXISTS));
    assert_ok(write_entry(&t, 2, 7, 2, PSD_ROW_EXISTS));
    assert_ok(write_entry(&t, 1, 7, 1, PSD_ROW_EXISTS));
    assert_code(write_entry(&t, 4, 7, 4, PSD_ROW_EXISTS), PSD_EPROTOCOL);
    t.bare.session.connection++; /* as if the stream had moved on to another connection */
    assert_code(write_entry(&t, 3, 7, 3, PSD_ROW_EXISTS), PSD_ENETWORK);
    SAY(&t, BIND, .id = 9);
    assert_int_equal(t.bare.reply->sequence, 2);
    SAY(&t, SCAN, .id = 0);
    assert_int_equal(t.bare.session.payload.size, sizeof(entry));
    assert_exactly(((const entry *)t.bare.session.payload.data)->values[0], 2);
    end(&t);
}

static uint32_t saved_rows(const talk *t, const PsdCommit *commit)
{
    psd_image *image;
    uint32_t rows = 0;
    assert_ok(psd_image_open(&t->bare.server->checkpoints, commit, 0, PSD_PARTITIONS, &image));
    for (uint32_t partition = 0; partition < PSD_PARTITIONS; partition++)
        rows += psd_image_tally(image, commit->tables[0], partition).rows;
    psd_image_close(image);
    return rows;
}

/* A trainer declares a table, with its rows if it is a clone, before the catalogue lists it.
 * Another trainer's checkpoint can come between. */
static void a_merge_keeps_the_rows_of_a_table_that_is_not_yet_listed(void **state)
{
    (void)state;
    talk t;
    PsdTable *table;
    begin(&t);
    SAY(&t, CATALOGUE, .name = "t");
    assert_ok(psd_message_copy(t.bare.reply->tables[0], &table));
    SAY(&t, DROP, .id = 0);
    assert_ok(write_entry(&t, 1, 7, 1, PSD_ROW_EXISTS));
    for (int depth = 1; depth <= 10; depth++) {
        save(&t, "");
        SAY(&t, SETTLE, .commit = t.bare.reply->commit);
        psd_merger_join(t.bare.server);
    }
    SAY(&t, CREATE, .table = table);
    save(&t, "");
    assert_int_equal(saved_rows(&t, t.bare.reply->commit), 1);
    assert_true(psd_jobs_first(t.bare.server)->shape.depth < 9);
    psd_message_free(table);
    end(&t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_whole_conversation_gives_the_golden_bytes),
        RIG_TEST(the_golden_checkpoint_loads),
        cmocka_unit_test(a_write_applies_once_and_in_order),
        cmocka_unit_test(a_merge_keeps_the_rows_of_a_table_that_is_not_yet_listed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
