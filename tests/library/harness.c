#include "tests/library/harness.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_CLIENTS = 16 };

typedef struct block {
    struct block *next;
    void *memory;
} block;

/* A device buffer that whole-step helpers reuse, because allocating one takes longer than a step.
 */
typedef struct scratch {
    void *memory;
    size_t bytes;
} scratch;

typedef struct client_record {
    psd_client *client;
    block *blocks;
    scratch keys, floats;
} client_record;

static struct {
    const char *device;
    support_path folder, local;
    support_daemon daemons[MAX_DAEMONS];
    unsigned daemon_count;
    client_record clients[MAX_CLIENTS];
    block *blocks;
    size_t block_count;
    pid_t child;
    void *shared;
} fixture;

support_path activity;

void fixture_begin(const char *device, const char *folder)
{
    memset(&fixture, 0, sizeof fixture);
    fixture.device = device;
    activity[0] = 0;
    if (folder)
        support_format(fixture.folder, "%s", folder);
    else
        EXPECT(support_folder_create(fixture.folder));
    support_format(fixture.local, "local:%s/local", fixture.folder);
}

void fixture_end(void)
{
    reap_child(SIGKILL);
    if (fixture.shared)
        munmap(fixture.shared, SHARED_BYTES);
    for (unsigned i = 0; i < fixture.daemon_count; i++)
        if (fixture.daemons[i].pid)
            kill(fixture.daemons[i].pid, SIGCONT);
    /* The first client may own a local server, and so closes last. */
    for (size_t i = MAX_CLIENTS; i-- > 0;)
        if (fixture.clients[i].client)
            abandon_client(fixture.clients[i].client);
    for (unsigned i = 0; i < fixture.daemon_count; i++)
        support_daemon_stop(&fixture.daemons[i], SIGKILL);
    release_memory_since(0);
    support_folder_remove(fixture.folder);
}

const char *device_name(void)
{
    return fixture.device;
}

bool on_gpu(void)
{
    return strcmp(fixture.device, "cpu") != 0;
}

const char *work_folder(void)
{
    return fixture.folder;
}

/* ---- Checking ---- */

void doing(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(activity, sizeof activity, format, arguments);
    va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, "\n  on %s: %s\n", fixture.device, activity);
    for (unsigned i = 0; i < fixture.daemon_count; i++)
        if (getenv("PSD_TEST_LOGS"))
            support_print_file(fixture.daemons[i].log);
    _fail(file, line);
    abort();
}

void expect_code(const char *file, int line, const char *call, int code, int wanted,
                 const char *words)
{
    if (code != wanted)
        fail_at(file, line, "%s gave %d, not %d: %s", call, code, wanted,
                code ? psd_last_error() : "it succeeded");
    if (code && !strcasestr(psd_last_error(), words))
        fail_at(file, line, "the message of %s lacks \"%s\": %s", call, words, psd_last_error());
}

void expect_equal(const char *file, int line, const char *what, uint64_t value, uint64_t wanted)
{
    if (value != wanted)
        fail_at(file, line, "%s is %" PRIu64 ", not %" PRIu64, what, value, wanted);
}

void expect_near(const char *file, int line, const char *what, double value, double wanted,
                 double tolerance)
{
    if (!(fabs(value - wanted) <= tolerance))
        fail_at(file, line, "%s is %.9g, not %.9g within %.2g", what, value, wanted, tolerance);
}

void expect_floats(const char *file, int line, const char *what, const float *values,
                   const float *wanted, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (values[i] != wanted[i])
            fail_at(file, line, "(%s)[%zu] is %.9g, not %.9g", what, i, values[i], wanted[i]);
}

/* ---- Servers and clients ---- */

support_daemon *start_daemons(unsigned count, const char *const *arguments)
{
    EXPECT(fixture.daemon_count + count <= MAX_DAEMONS);
    support_daemon *first = &fixture.daemons[fixture.daemon_count];
    for (support_daemon *daemon = first; daemon < first + count; daemon++) {
        support_daemon_init(daemon, fixture.folder, fixture.daemon_count++, false);
        daemon->arguments = arguments;
        EXPECT(support_daemon_start(daemon));
    }
    return first;
}

const char *server_list(const support_daemon *daemons, unsigned count)
{
    return support_server_list(host_memory(sizeof(support_path)), daemons, count);
}

void restart_daemon(support_daemon *daemon, int signal)
{
    EQUAL(support_daemon_stop(daemon, signal), signal == SIGKILL ? 128 + SIGKILL : 0);
    EXPECT(support_daemon_start(daemon));
}

pid_t start_child(const char *name)
{
    support_path self;
    EXPECT(!fixture.child);
    fixture.child = support_spawn((const char *[]){support_program(self, "test-library"), name,
                                                   fixture.device, fixture.folder, NULL},
                                  NULL);
    EXPECT(fixture.child > 0);
    return fixture.child;
}

int reap_child(int signal)
{
    int status = support_reap(fixture.child, signal);
    fixture.child = 0;
    return status;
}

void *shared_memory(void)
{
    if (fixture.shared)
        return fixture.shared;
    support_path path;
    int file = open(support_format(path, "%s/shared", fixture.folder), O_RDWR | O_CREAT, 0600);
    EXPECT(file >= 0 && !ftruncate(file, SHARED_BYTES));
    fixture.shared = mmap(NULL, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    EXPECT(fixture.shared != MAP_FAILED);
    return fixture.shared;
}

static client_record *record_of(const psd_client *client)
{
    for (size_t i = 0; i < MAX_CLIENTS; i++)
        if (fixture.clients[i].client == client)
            return &fixture.clients[i];
    FAIL("too many clients, or one that the harness did not open");
}

psd_options complete_options(psd_options options)
{
    options.size = sizeof options;
    options.servers = options.servers ? options.servers : fixture.local;
    options.device = options.device ? options.device : fixture.device;
    options.device_cache_bytes = options.device_cache_bytes ? options.device_cache_bytes : GIB;
    options.host_cache_bytes = options.host_cache_bytes ? options.host_cache_bytes : GIB;
    return options;
}

int try_open_client(psd_options options, psd_client **client)
{
    client_record *vacant = record_of(NULL);
    options = complete_options(options);
    int code = psd_open(&options, client);
    if (!code)
        vacant->client = *client;
    return code;
}

psd_client *open_client(psd_options options)
{
    psd_client *client = NULL;
    OK(try_open_client(options, &client));
    return client;
}

static void forget_client(psd_client *client)
{
    client_record *record = record_of(client);
    while (record->blocks) {
        block *first = record->blocks;
        record->blocks = first->next;
        psd_device_free(client, first->memory);
        free(first);
    }
    *record = (client_record){0};
}

int close_client(psd_client *client)
{
    forget_client(client);
    return psd_close(client);
}

void abandon_client(psd_client *client)
{
    forget_client(client);
    psd_abandon(client);
}

/* ---- Memory ---- */

static void *prepend(block **list, void *memory)
{
    block *added = malloc(sizeof *added);
    if (!added || !memory)
        abort();
    *added = (block){*list, memory};
    *list = added;
    return memory;
}

void *host_memory(size_t bytes)
{
    void *memory = prepend(&fixture.blocks, calloc(1, bytes + 1));
    fixture.block_count++;
    return memory;
}

size_t memory_mark(void)
{
    return fixture.block_count;
}

void release_memory_since(size_t mark)
{
    for (; fixture.block_count > mark; fixture.block_count--) {
        block *first = fixture.blocks;
        fixture.blocks = first->next;
        free(first->memory);
        free(first);
    }
}

void *device_memory(psd_client *client, size_t bytes)
{
    client_record *record = record_of(client);
    void *memory = NULL;
    OK(psd_device_alloc(client, bytes ? bytes : 1, &memory));
    return prepend(&record->blocks, memory);
}

static void *copy(psd_client *client, void *to, const void *from, size_t bytes)
{
    if (bytes && from)
        OK(psd_device_copy(client, to, from, bytes, NULL));
    return to;
}

void *to_device(psd_client *client, const void *from, size_t bytes)
{
    return copy(client, device_memory(client, bytes), from, bytes);
}

void *to_host(psd_client *client, const void *from, size_t bytes)
{
    return copy(client, host_memory(bytes), from, bytes);
}

static void *to_scratch(psd_client *client, scratch *buffer, const void *from, size_t bytes)
{
    if (buffer->bytes <= bytes)
        *buffer = (scratch){device_memory(client, 2 * bytes + 1), 2 * bytes + 1};
    return copy(client, buffer->memory, from, bytes);
}

/* ---- Tables ---- */

psd_table_spec spec_of(psd_optimizer_kind kind, uint32_t width)
{
    psd_table_spec spec = {
        .size = sizeof spec, .width = width, .initializer = {PSD_INIT_UNIFORM, -1, 1}, .seed = 7};
    OK(psd_optimizer_defaults(kind, &spec.optimizer));
    return spec;
}

psd_table_spec counter_spec(uint32_t width)
{
    psd_table_spec spec = spec_of(PSD_SGD, width);
    spec.optimizer.rate = 1;
    spec.initializer = (psd_initializer){PSD_INIT_CONSTANT, 0, 0};
    return spec;
}

test_table open_table(psd_client *client, const char *name, psd_table_spec spec)
{
    test_table table = {client, NULL, spec.width, psd_state_width(&spec)};
    OK(psd_table_open(client, name, &spec, &table.handle));
    return table;
}

test_table existing_table(psd_client *client, const char *name)
{
    psd_table *handle = NULL;
    psd_table_spec spec = {.size = sizeof spec};
    OK(psd_table_open(client, name, NULL, &handle));
    OK(psd_table_describe(handle, &spec));
    return (test_table){client, handle, spec.width, psd_state_width(&spec)};
}

uint64_t *key_range(uint64_t first, size_t count)
{
    uint64_t *keys = NEW(uint64_t, count);
    for (size_t i = 0; i < count; i++)
        keys[i] = first + i;
    return keys;
}

uint64_t *keys_of_rank(psd_client *client, size_t end, uint32_t rank, uint32_t ranks, size_t *count)
{
    uint64_t *keys = key_range(0, end);
    int32_t *owners = device_memory(client, end * sizeof *owners);
    OK(psd_route(client, to_device(client, keys, end * sizeof *keys), end, ranks, owners, NULL));
    owners = to_host(client, owners, end * sizeof *owners);
    *count = 0;
    for (size_t key = 0; key < end; key++)
        if (owners[key] == (int32_t)rank)
            keys[(*count)++] = key;
    return keys;
}

float *filled(size_t count, float value)
{
    float *values = NEW(float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = value;
    return values;
}

float *random_floats(size_t count, uint64_t seed)
{
    float *values = NEW(float, count);
    seed = support_mix(seed);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(2 * support_fraction(&seed) - 1);
    return values;
}

psd_batch batch_of(const psd_slot *slots, size_t count)
{
    return (psd_batch){.size = sizeof(psd_batch), .slots = slots, .slot_count = count};
}

psd_ticket prefetch(test_table table, psd_batch batch)
{
    psd_ticket ticket = 0;
    OK(psd_prefetch(table.handle, &batch, NULL, &ticket));
    return ticket;
}

psd_ticket prefetch_keys(test_table table, const uint64_t *keys, size_t count)
{
    psd_slot slot = {.keys = to_device(table.client, keys, count * sizeof *keys), .count = count};
    return prefetch(table, batch_of(&slot, 1));
}

static psd_matrix scratch_matrix(test_table table, const float *values, size_t bags)
{
    return (psd_matrix){.data = to_scratch(table.client, &record_of(table.client)->floats, values,
                                           bags * table.width * sizeof(float))};
}

static psd_slot scratch_slot(test_table table, const uint64_t *keys, size_t count)
{
    scratch *buffer = &record_of(table.client)->keys;
    return (psd_slot){.keys = to_scratch(table.client, buffer, keys, count * sizeof *keys),
                      .count = count};
}

float *pull_ticket(test_table table, psd_ticket ticket, size_t bags)
{
    psd_matrix output = scratch_matrix(table, filled(bags * table.width, NAN), bags);
    OK(psd_pull(table.handle, ticket, &output, NULL));
    return to_host(table.client, output.data, bags * table.width * sizeof(float));
}

int try_push_ticket(test_table table, psd_ticket ticket, const float *gradients, size_t bags)
{
    psd_table_spec spec = {.size = sizeof spec};
    int code = psd_table_describe(table.handle, &spec);
    psd_push_options options = {.size = sizeof options,
                                .batch_size = spec.optimizer.kind == PSD_CTR};
    psd_matrix matrix = scratch_matrix(table, gradients, bags);
    psd_gradient gradient = {.ticket = ticket, .slots = &matrix};
    return code ? code : psd_push(table.handle, &gradient, 1, &options, NULL);
}

static float *read_keys(test_table table, const uint64_t *keys, size_t count, bool evaluate)
{
    psd_slot slot = scratch_slot(table, keys, count);
    psd_batch batch = batch_of(&slot, 1);
    batch.evaluate = evaluate;
    psd_ticket ticket = prefetch(table, batch);
    float *rows = pull_ticket(table, ticket, count);
    OK(psd_release(table.handle, ticket));
    return rows;
}

float *pull_keys(test_table table, const uint64_t *keys, size_t count)
{
    return read_keys(table, keys, count, false);
}

float *evaluate_keys(test_table table, const uint64_t *keys, size_t count)
{
    return read_keys(table, keys, count, true);
}

int try_push_keys(test_table table, const uint64_t *keys, size_t count, const float *gradients)
{
    psd_slot slot = scratch_slot(table, keys, count);
    psd_batch batch = batch_of(&slot, 1);
    psd_ticket ticket = 0;
    int code = psd_prefetch(table.handle, &batch, NULL, &ticket);
    if (code)
        return code;
    code = try_push_ticket(table, ticket, gradients, count);
    if (code)
        psd_release(table.handle, ticket);
    return code;
}

test_rows get_rows(test_table table, const uint64_t *keys, size_t count)
{
    test_rows rows = {filled(count * table.width, NAN), filled(count * table.state_width, NAN),
                      NEW(bool, count)};
    OK(psd_get(table.handle, keys, count, rows.weights, rows.state, rows.found));
    return rows;
}

uint64_t digest_of(test_table table)
{
    uint64_t digest = 0;
    OK(psd_digest(table.handle, &digest, &(uint64_t){0}));
    return digest;
}

uint64_t row_count(test_table table)
{
    uint64_t rows = 0;
    OK(psd_digest(table.handle, &(uint64_t){0}, &rows));
    return rows;
}

psd_stats stats_of(test_table table)
{
    psd_stats stats = {.size = sizeof stats};
    OK(psd_table_stats(table.handle, &stats));
    return stats;
}

test_dump dump_of(test_table table)
{
    size_t count = row_count(table);
    test_dump dump = {0, table.width + table.state_width, NEW(uint64_t, count), NULL};
    dump.rows = NEW(float, count *dump.row_floats);
    psd_scan *scan = NULL;
    psd_rows rows;
    OK(psd_scan_open(table.handle, &scan));
    do {
        OK(psd_scan_next(scan, &rows));
        EXPECT(dump.count + rows.count <= count);
        for (size_t i = 0; i < rows.count; i++, dump.count++) {
            float *row = dump.rows + dump.count * dump.row_floats;
            dump.keys[dump.count] = rows.keys[i];
            memcpy(row, rows.weights + i * table.width, table.width * sizeof *row);
            for (size_t j = 0; j < table.state_width; j++)
                row[table.width + j] = rows.state[i * table.state_width + j];
        }
    } while (rows.count);
    psd_scan_close(scan);
    EQUAL(dump.count, count);
    return dump;
}

const float *dumped_row(test_dump dump, uint64_t key)
{
    for (size_t i = 0; i < dump.count; i++)
        if (dump.keys[i] == key)
            return dump.rows + i * dump.row_floats;
    FAIL("the scan lacks key %" PRIu64, key);
}
