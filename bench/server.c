/* server.c: rows fetched and written per CPU-second of a psd server, and of Redis.
 *
 * Both hold the same 8-byte keys, serve one client on loopback TCP, and get the same uniformly
 * random requests in batches that suit them. Only the server process's CPU time counts.
 * psd_get and psd_set go straight to the server for rows that no cache holds, and here none does.
 */
#include <hiredis/hiredis.h>
#include <signal.h>

#include "bench/common.h"

enum { PSD_BATCH = 16384, REDIS_BATCH = 512, MAX_READERS = 16 };

typedef struct command {
    size_t rows; /* 0: each size's own */
    unsigned threads;
    bool json, scaling;
} command;

typedef struct row_size {
    uint32_t width;
    psd_optimizer_kind optimizer;
    size_t bytes, rows;
} row_size;

/* Enough rows to leave the processor's caches far behind. */
static const row_size sizes[] = {{16, PSD_SGD, 64, 6000000},
                                 {128, PSD_ROWWISE_ADAGRAD, 516, 2000000}};

/* A server, and a client's two calls. Each row's first float is its key's stamp. */
typedef struct store {
    pid_t pid;
    row_size size;
    size_t batch;
    void (*write)(struct store *, size_t count);
    void (*fetch)(struct store *, size_t count);
    void *connection;
    uint64_t *keys;
    float *floats; /* room for a batch of rows */
} store;

typedef struct rates {
    double fetch, write, bytes_per_row;
} rates;

static float stamp_of(uint64_t key)
{
    return (float)(key >> 44);
}

static void expect_stamp(uint64_t key, const void *row)
{
    float stamp;
    memcpy(&stamp, row, sizeof stamp);
    if (stamp != stamp_of(key))
        die("the row of key %" PRIu64 " came back wrong", key);
}

static void write_psd(store *s, size_t count)
{
    for (size_t i = 0; i < count; i++)
        s->floats[i * s->size.width] = stamp_of(s->keys[i]);
    MUST(psd_set(s->connection, s->keys, count, s->floats, NULL));
}

static void fetch_psd(store *s, size_t count)
{
    MUST(psd_get(s->connection, s->keys, count, s->floats, NULL, NULL));
    for (size_t i = 0; i < count; i++)
        expect_stamp(s->keys[i], s->floats + i * s->size.width);
}

static redisReply *ask_redis(store *s, const char *verb, size_t count, bool with_rows)
{
    const char *words[2 * REDIS_BATCH + 1] = {verb};
    size_t lengths[2 * REDIS_BATCH + 1] = {strlen(verb)};
    int used = 1;
    for (size_t i = 0; i < count; i++) {
        words[used] = (const char *)&s->keys[i];
        lengths[used++] = sizeof *s->keys;
        if (with_rows) {
            float *row = s->floats + i * s->size.bytes / sizeof *row;
            *row = stamp_of(s->keys[i]);
            words[used] = (const char *)row;
            lengths[used++] = s->size.bytes;
        }
    }
    redisContext *redis = s->connection;
    redisReply *reply = redisCommandArgv(redis, used, words, lengths);
    if (!reply || reply->type == REDIS_REPLY_ERROR)
        die("Redis failed: %s", reply ? reply->str : redis->errstr);
    return reply;
}

static void write_redis(store *s, size_t count)
{
    freeReplyObject(ask_redis(s, "MSET", count, true));
}

static void fetch_redis(store *s, size_t count)
{
    redisReply *reply = ask_redis(s, "MGET", count, false);
    for (size_t i = 0; i < count; i++) {
        if (i >= reply->elements || (size_t)reply->element[i]->len != s->size.bytes)
            die("Redis lost a row");
        expect_stamp(s->keys[i], reply->element[i]->str);
    }
    freeReplyObject(reply);
}

/* Visits every row once, so no batch repeats a key.
 * Each pass has another order: its stride is a prime above any number of rows. */
static void visit_rows(store *s, void (*call)(store *, size_t), size_t pass)
{
    static const uint64_t strides[] = {2654435761, 3266489917, 2246822519};
    s->keys = allocate(s->batch, sizeof *s->keys);
    s->floats = allocate(s->batch, s->size.bytes);
    for (size_t first = 0; first < s->size.rows; first += s->batch) {
        size_t count = smaller(s->batch, s->size.rows - first);
        for (size_t i = 0; i < count; i++)
            s->keys[i] = support_mix((first + i) * strides[pass] % s->size.rows);
        call(s, count);
    }
    free(s->floats);
    free(s->keys);
}

static double rows_per_cpu_second(store *s, void (*call)(store *, size_t), size_t pass)
{
    double before = support_cpu_seconds(s->pid);
    visit_rows(s, call, pass);
    return (double)s->size.rows / (support_cpu_seconds(s->pid) - before);
}

static rates measure(store *s)
{
    rates result;
    double empty = (double)support_resident_bytes(s->pid);
    visit_rows(s, s->write, 0);
    result.bytes_per_row = ((double)support_resident_bytes(s->pid) - empty) / (double)s->size.rows;
    result.fetch = rows_per_cpu_second(s, s->fetch, 1);
    result.write = rows_per_cpu_second(s, s->write, 2);
    return result;
}

static store open_psd(const cluster *servers, row_size size, bool reader, psd_client **client)
{
    psd_options options = options_for(servers, "cpu");
    options.mode = reader ? PSD_MODE_READ_ONLY : PSD_MODE_EXCLUSIVE;
    options.live = reader;
    options.checkpoint_interval_ms = reader ? 0 : PSD_NEVER;
    options.threads = 1;
    psd_table_spec spec = {.size = sizeof spec, .width = size.width};
    psd_table *table = NULL;
    MUST(psd_optimizer_defaults(size.optimizer, &spec.optimizer));
    MUST(psd_open(&options, client));
    MUST(psd_table_open(*client, "bench", &spec, &table));
    return (store){
        servers->daemons[0].pid, size, PSD_BATCH, write_psd, fetch_psd, table, NULL, NULL};
}

static rates measure_psd(row_size size, unsigned threads)
{
    psd_client *client = NULL;
    store psd = open_psd(start_cluster((cluster_options){.count = 1, .threads = threads}), size,
                         false, &client);
    rates result = measure(&psd);
    psd_abandon(client);
    return result;
}

static rates measure_redis(row_size size)
{
    const char *folder = start_cluster((cluster_options){0})->folder;
    support_path port, address, log;
    int number = support_free_port();
    pid_t pid = support_spawn((const char *[]){"redis-server", "--bind", "127.0.0.1", "--port",
                                               support_format(port, "%d", number), "--dir", folder,
                                               "--save", "", "--disable-thp", "no", NULL},
                              support_format(log, "%s/redis.log", folder));
    if (!support_await_listener(pid, support_format(address, "127.0.0.1:%d", number), log))
        die("cannot start redis-server; is the package redis-server installed?");
    redisContext *connection = redisConnect("127.0.0.1", number);
    if (!connection || connection->err)
        die("cannot connect to Redis");
    store redis = {pid, size, REDIS_BATCH, write_redis, fetch_redis, connection, NULL, NULL};
    rates result = measure(&redis);
    redisFree(connection);
    support_reap(pid, SIGKILL);
    return result;
}

static void read_all(void *readers, size_t reader)
{
    visit_rows((store *)readers + reader, fetch_psd, 1 + reader % 2);
}

/* Rows a second of wall time, with two readers for each of the server's threads. */
static double fetch_throughput(row_size size, unsigned threads)
{
    const cluster *servers = start_cluster((cluster_options){.count = 1, .threads = threads});
    psd_client *clients[MAX_READERS + 1];
    store stores[MAX_READERS + 1];
    size_t readers = 2 * (size_t)threads;
    for (size_t i = 0; i <= readers; i++)
        stores[i] = open_psd(servers, size, i > 0, &clients[i]);
    visit_rows(&stores[0], write_psd, 0);
    double start = support_seconds();
    parallel_for(readers, read_all, stores + 1);
    double rate = (double)(readers * size.rows) / (support_seconds() - start);
    for (size_t i = 0; i <= readers; i++)
        psd_abandon(clients[i]);
    return rate;
}

static json_t *measure_size(const command *asked, row_size size)
{
    rates psd = measure_psd(size, asked->threads);
    rates redis = measure_redis(size);
    json_t *scaling = json_array();
    if (!asked->json) {
        printf("%4zu B  psd   %10.2f %10.2f %10.1f\n", size.bytes, psd.fetch * 1e-6,
               psd.write * 1e-6, psd.bytes_per_row);
        printf("        Redis %10.2f %10.2f %10.1f\n", redis.fetch * 1e-6, redis.write * 1e-6,
               redis.bytes_per_row);
        printf("        ratio %9.1fx %9.1fx\n", psd.fetch / redis.fetch, psd.write / redis.write);
    }
    size_t most_threads = larger(1, smaller(MAX_READERS / 2, core_count() / 2));
    for (unsigned threads = 1; asked->scaling && threads <= most_threads; threads *= 2) {
        double rate = fetch_throughput(size, threads);
        json_array_append_new(
            scaling, json_pack("{si sf}", "threads", (int)threads, "fetched_rows_per_s", rate));
        if (!asked->json)
            printf("        psd on %u of its threads fetches %.1f million rows a second\n", threads,
                   rate * 1e-6);
    }
    fflush(stdout);
    return json_pack("{sI sf sf sf sI sf sf s{sf sf sf} so}", "row_bytes", (json_int_t)size.bytes,
                     "fetch_vs_redis", psd.fetch / redis.fetch, "write_vs_redis",
                     psd.write / redis.write, "bytes_per_row", psd.bytes_per_row, "rows",
                     (json_int_t)size.rows, "fetches_per_cpu_s", psd.fetch, "writes_per_cpu_s",
                     psd.write, "redis", "fetches_per_cpu_s", redis.fetch, "writes_per_cpu_s",
                     redis.write, "bytes_per_row", redis.bytes_per_row, "scaling", scaling);
}

enum { OPTION_JSON = 256, OPTION_ROWS, OPTION_THREADS, OPTION_SCALING };

static error_t parse(int key, char *text, struct argp_state *state)
{
    command *asked = state->input;
    if (key == OPTION_ROWS)
        asked->rows = (size_t)parse_number(state, "rows", text, 1000, 1e9, false);
    else if (key == OPTION_THREADS)
        asked->threads = (unsigned)parse_number(state, "threads", text, 1, 256, false);
    else if (key == OPTION_JSON)
        asked->json = true;
    else if (key == OPTION_SCALING)
        asked->scaling = true;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

int bench_server(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"rows", OPTION_ROWS, "N", 0, "Rows to store (default 6 million small, 2 million large)",
         0},
        {"threads", OPTION_THREADS, "N", 0, "Of the psd server", 0},
        {"scaling", OPTION_SCALING, 0, 0,
         "Also fetch with 1, 2, 4 and 8 server threads, as the cores allow", 0},
        {"json", OPTION_JSON, 0, 0, "Print a list with an object for each size of row", 0},
        {0}};
    static const char about[] =
        "Measures rows fetched and overwritten per CPU-second of the server, and its memory per "
        "row, for psd and for redis-server. It starts both on loopback TCP.";
    command asked = {0};
    argp_parse(&(struct argp){.options = options, .parser = parse, .doc = about}, argc, argv, 0,
               NULL, &asked);
    signal(SIGPIPE, SIG_IGN);
    if (!asked.json)
        printf("Millions of rows per server CPU-second, and the server's bytes per row.\n"
               "%-14s%10s %10s %10s\n",
               "row", "fetch", "write", "bytes");
    json_t *results = json_array();
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        row_size size = sizes[i];
        size.rows = asked.rows ? asked.rows : size.rows;
        json_array_append_new(results, measure_size(&asked, size));
    }
    stop_cluster();
    if (asked.json)
        print_json(results);
    else
        json_decref(results);
    return EXIT_SUCCESS;
}
