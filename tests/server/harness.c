#include "tests/server/harness.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void check_code(int got, int wanted, const char *words, const char *file, int line)
{
    if (got == wanted && (!got || strstr(psd_last_error(), words)))
        return;
    print_error("%s:%d: got %d (%s), wanted %d with \"%s\"\n", file, line, got,
                got < 0 ? psd_last_error() : "success", wanted, words);
    _fail(file, line);
}

void check_number(double got, double wanted, const char *file, int line)
{
    if (got == wanted)
        return;
    print_error("%s:%d: got %.9g, wanted %.9g\n", file, line, got, wanted);
    _fail(file, line);
}

int rig_setup(void **state)
{
    rig *r = *state = calloc(1, sizeof *r);
    return r && support_folder_create(r->folder) ? 0 : -1;
}

int rig_teardown(void **state)
{
    rig *r = *state;
    rig_plan(r, 0);
    support_folder_remove(r->folder);
    free(r);
    return 0;
}

static void log_line(void *context, psd_log_level level, const char *message)
{
    (void)context;
    if (getenv("PSD_TEST_LOGS"))
        fprintf(stderr, "<%d> %s\n", (int)level, message);
}

void rig_plan(rig *r, unsigned count)
{
    for (unsigned i = 0; i < r->count; i++)
        node_stop(&r->nodes[i]);
    r->count = count;
    for (unsigned i = 0; i < count; i++) {
        node *n = &r->nodes[i];
        support_path before;
        support_format(n->data, "%s/%u", r->folder, r->made++);
        n->options = (psd_server_options){
            .data_dir = n->data,
            .checkpoint_dir = support_format(n->checkpoints, "%s/checkpoints", n->data),
            .listen = support_format(n->address, "unix:%s.sock", n->data),
            .threads = 2,
            .log = log_line,
        };
        support_format(before, "%s", i ? r->servers : "");
        support_format(r->servers, "%s%s%s", before, i ? "," : "", n->address);
    }
}

rig *rig_start(rig *r, unsigned count)
{
    rig_plan(r, count);
    for (unsigned i = 0; i < count; i++)
        node_start(&r->nodes[i]);
    return r;
}

void node_start(node *n)
{
    assert_ok(psd_server_open(&n->options, &n->server));
}

void node_stop(node *n)
{
    psd_server *server = n->server;
    n->server = NULL;
    if (server)
        assert_ok(psd_server_stop(server));
}

void node_crash(node *n)
{
    support_path handover;
    node_stop(n);
    assert_int_equal(unlink(support_format(handover, "%s/handover", n->data)), 0);
}

psd_server_stats node_stats(const node *n)
{
    psd_server_stats stats;
    assert_ok(psd_server_stats_take(n->server, &stats));
    psd_server_stats_free(&stats);
    return stats;
}

psd_options options_for(const rig *r)
{
    return (psd_options){.size = sizeof(psd_options),
                         .servers = r->servers,
                         .device = "cpu",
                         .device_cache_bytes = 32 << 20,
                         .host_cache_bytes = 32 << 20,
                         .threads = 2,
                         .timeout_ms = 20000};
}

psd_client *open_client(psd_options options)
{
    psd_client *client;
    assert_ok(psd_open(&options, &client));
    return client;
}

psd_client *open_reader(const rig *r, const char *checkpoint)
{
    psd_options options = options_for(r);
    options.mode = PSD_MODE_READ_ONLY;
    options.checkpoint = checkpoint;
    return open_client(options);
}

psd_admin *open_admin(const rig *r)
{
    psd_options options = options_for(r);
    psd_admin *admin;
    assert_ok(psd_admin_open(&options, &admin));
    return admin;
}

psd_table_spec small_spec(void)
{
    psd_table_spec spec = {.size = sizeof spec, .width = WIDTH};
    psd_optimizer_defaults(PSD_ADAGRAD, &spec.optimizer);
    return spec;
}

psd_table *open_table(psd_client *client, const char *name)
{
    psd_table_spec spec = small_spec();
    psd_table *table;
    assert_ok(psd_table_open(client, name, &spec, &table));
    return table;
}

static float value_of(uint64_t key, size_t column, int version)
{
    return (float)(key % 1000) + (float)column / 8 + 1000 * (float)version;
}

#define CHUNK 4096

int set_rows(psd_table *table, uint64_t first, uint64_t end, int version)
{
    uint64_t keys[CHUNK];
    float weights[CHUNK * WIDTH];
    int rc = 0;
    while (first < end && rc == 0) {
        size_t count = 0;
        for (; count < CHUNK && first < end; count++) {
            keys[count] = first++;
            for (size_t column = 0; column < WIDTH; column++)
                weights[count * WIDTH + column] = value_of(keys[count], column, version);
        }
        rc = psd_set(table, keys, count, weights, NULL);
    }
    return rc;
}

static void compare_rows(psd_table *table, uint64_t first, uint64_t end, int version, bool exist)
{
    uint64_t keys[CHUNK];
    float weights[CHUNK * WIDTH];
    bool found[CHUNK];
    while (first < end) {
        size_t count = 0;
        while (count < CHUNK && first < end)
            keys[count++] = first++;
        assert_ok(psd_get(table, keys, count, weights, NULL, found));
        for (size_t i = 0; i < count * WIDTH; i++) {
            assert_int_equal(found[i / WIDTH], exist);
            assert_exactly(weights[i], exist ? value_of(keys[i / WIDTH], i % WIDTH, version) : 0);
        }
    }
}

void assert_rows(psd_table *table, uint64_t first, uint64_t end, int version)
{
    compare_rows(table, first, end, version, true);
}

void assert_absent(psd_table *table, uint64_t first, uint64_t end)
{
    compare_rows(table, first, end, 0, false);
}

int push_keys(psd_table *table, const uint64_t *keys, size_t count, float gradient)
{
    float values[CHUNK * WIDTH];
    for (size_t i = 0; i < count * WIDTH; i++)
        values[i] = gradient;
    psd_slot slot = {.keys = keys, .count = count};
    psd_batch batch = {.size = sizeof batch, .slots = &slot, .slot_count = 1};
    psd_gradient push = {.slots = &(psd_matrix){.data = values}};
    int rc = psd_prefetch(table, &batch, NULL, &push.ticket);
    return rc < 0 ? rc : psd_push(table, &push, 1, NULL, NULL);
}

uint64_t digest_of(psd_table *table)
{
    uint64_t digest;
    assert_ok(psd_digest(table, &digest, NULL));
    return digest;
}

uint64_t step_of(psd_client *client)
{
    uint64_t step;
    assert_ok(psd_last_step(client, &step, NULL, NULL));
    return step;
}

uint64_t saved_digest(const rig *r, const char *checkpoint)
{
    psd_client *reader = open_reader(r, checkpoint);
    psd_table *table;
    assert_ok(psd_table_open(reader, "t", NULL, &table));
    uint64_t digest = digest_of(table);
    assert_ok(psd_close(reader));
    return digest;
}

size_t find_files(const char *folder, const char *suffix, support_path last)
{
    support_path pattern;
    glob_t found;
    if (glob(support_format(pattern, "%s/*%s", folder, suffix), 0, NULL, &found))
        return 0;
    size_t count = found.gl_pathc;
    if (last)
        support_format(last, "%s", found.gl_pathv[count - 1]);
    globfree(&found);
    return count;
}

void flip_bit(const char *path, long offset)
{
    FILE *file = fopen(path, "r+");
    assert_non_null(file);
    assert_int_equal(fseek(file, offset, offset < 0 ? SEEK_END : SEEK_SET), 0);
    int byte = fgetc(file);
    assert_int_equal(fseek(file, -1, SEEK_CUR), 0);
    fputc(byte ^ 4, file);
    assert_int_equal(fclose(file), 0);
}

void copy_folder(const char *from, const char *to)
{
    support_folder_remove(to);
    pid_t pid = support_spawn((const char *const[]){"cp", "-r", from, to, NULL}, NULL);
    assert_int_equal(support_reap(pid, 0), 0);
}
