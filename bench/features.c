/* features.c: times what the step benchmark does not, each beside the least that the machine needs.
 *
 * Its keys, bags and width are unlike those of the workloads, on which psd was tuned. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bench/machine.h"
#include "bench/workload.h"

enum { WIDTH = 48, BATCHES = 4, MOST_IN_BAG = 10, DENSE_FLOATS_PER_KEY = 10, MOST_LISTED = 16 };

static const double least_seconds = 0.05; /* of each measurement */

/* What a call cannot avoid. */
typedef struct work {
    double memory_bytes, link_bytes, socket_bytes;
    double round_trips, launches, syncs;
} work;

typedef struct trial trial;

typedef struct feature {
    const char *name;
    void (*time)(trial *);
    bool remote; /* it depends on the servers */
    psd_mode mode;
    psd_optimizer_kind optimizer;
    enum { SUM, UNPOOLED, MEAN, WEIGHTED } pooling;
    size_t tables; /* which divide the keys */
    bool evaluate;
} feature;

struct trial {
    const feature *feature;
    size_t count; /* of keys in a call */
    psd_options options;
    psd_table_spec spec;
    psd_client *client;
    psd_table *tables[PSD_MAX_TABLES];
    support_stream stream;
    uint64_t step;

    uint64_t *keys; /* BATCHES of them, in host memory */
    float *rows;    /* a gradient for each key */
    void *allocations[8];
    size_t allocation_count;
    psd_slot slots[BATCHES];
    psd_matrix output, gradient;
    psd_router *routers[2];
    psd_matrix routed_rows;
    uint64_t *routed_keys;
    int64_t *routed_count;

    double seconds;
    work work;
};

static void *echo(void *socket)
{
    for (char byte; read(*(int *)socket, &byte, 1) == 1 && write(*(int *)socket, &byte, 1) == 1;)
        ;
    return NULL;
}

static double round_trip_seconds(void)
{
    enum { TRIPS = 1000 };
    int ends[2];
    pthread_t thread;
    char byte = 0;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || pthread_create(&thread, NULL, echo, ends + 1))
        die("cannot measure a round trip");
    double start = support_seconds();
    for (int i = 0; i < TRIPS; i++)
        if (write(ends[0], &byte, 1) != 1 || read(ends[0], &byte, 1) != 1)
            die("cannot measure a round trip");
    double seconds = (support_seconds() - start) / TRIPS;
    close(ends[0]);
    pthread_join(thread, NULL);
    close(ends[1]);
    return seconds;
}

static double sync_seconds(const char *folder)
{
    enum { SYNCS = 8 };
    support_path path;
    int file = open(support_format(path, "%s/synced", folder), O_CREAT | O_WRONLY, 0600);
    double start = support_seconds();
    for (int i = 0; i < SYNCS; i++)
        if (write(file, path, sizeof path) < 0 || fsync(file))
            die("cannot write %s", path);
    close(file);
    return (support_seconds() - start) / SYNCS;
}

static double launch_seconds(psd_client *client)
{
    enum { LAUNCHES = 1000 };
    support_stream stream = support_stream_default(psd_device(client));
    void *word = device_copy_of(client, NULL, sizeof(int));
    double start = support_seconds();
    for (int i = 0; i < LAUNCHES; i++)
        support_stream_fill(stream, word, 0, sizeof(int));
    support_stream_wait(stream);
    double seconds = (support_seconds() - start) / LAUNCHES;
    psd_device_free(client, word);
    return seconds;
}

/* The seconds that one of each takes. */
static work measure_prices(const cluster *servers, const char *device)
{
    psd_options options = options_for(servers, device);
    psd_client *client;
    MUST(psd_open(&options, &client));
    work prices = {1 / device_memory_rate(client),
                   1 / device_link_rate(client),
                   1 / loopback_rate(),
                   round_trip_seconds(),
                   launch_seconds(client),
                   sync_seconds(servers->folder)};
    if (!strcmp(psd_device(client), "cpu"))
        prices.link_bytes = 0;
    psd_abandon(client);
    return prices;
}

static double floor_of(work w, work prices)
{
    return w.memory_bytes * prices.memory_bytes + w.link_bytes * prices.link_bytes +
           w.socket_bytes * prices.socket_bytes + w.round_trips * prices.round_trips +
           w.launches * prices.launches + w.syncs * prices.syncs;
}

static void *on_device(trial *t, const void *from, size_t bytes)
{
    return t->allocations[t->allocation_count++] = device_copy_of(t->client, from, bytes);
}

static size_t table_count(const trial *t)
{
    return larger(t->feature->tables, 1);
}

static double row_bytes(const trial *t)
{
    return (double)(t->spec.width + psd_state_width(&t->spec)) * sizeof(float);
}

static void open_tables(trial *t)
{
    support_path name;
    for (size_t i = 0; i < table_count(t); i++)
        MUST(psd_table_open(t->client, support_format(name, "t%zu", i), &t->spec, &t->tables[i]));
}

/* Keeps the best of some timed rounds, after one that is not timed. `prepare` may be NULL. */
static void time_rounds(trial *t, void (*prepare)(trial *), void (*round)(trial *), size_t calls)
{
    double until = 0;
    t->seconds = INFINITY;
    for (size_t number = 0; number < 3 || support_seconds() < until; number++) {
        if (prepare)
            prepare(t);
        support_stream_wait(t->stream);
        double start = support_seconds();
        round(t);
        support_stream_wait(t->stream);
        if (number == 0)
            until = support_seconds() + least_seconds;
        else
            t->seconds = fmin(t->seconds, (support_seconds() - start) / (double)calls);
    }
}

/* Every table takes the same batches. */
static void make_batches(trial *t)
{
    const size_t count = larger(t->count / table_count(t), 1);
    uint64_t random = 1;
    int64_t *offsets = allocate(count + 1, sizeof *offsets);
    size_t bags = 0;
    for (size_t end = 0; end < count; offsets[++bags] = (int64_t)end)
        end = smaller(count, end + support_between(&random, bags == end, MOST_IN_BAG));
    for (size_t i = 0; i < BATCHES * count; i++)
        t->keys[i] = support_mix((uint64_t)((double)count * pow(support_fraction(&random), 3)));
    const uint64_t *keys = on_device(t, t->keys, BATCHES * count * sizeof *keys);
    t->gradient.data = on_device(t, t->rows, count * WIDTH * sizeof(float));
    t->output.data = on_device(t, NULL, count * WIDTH * sizeof(float));
    psd_slot slot = {.count = count};
    if (t->feature->pooling != UNPOOLED) {
        slot.offsets = on_device(t, offsets, (bags + 1) * sizeof *offsets);
        slot.bags = bags;
        slot.pooling = t->feature->pooling == MEAN ? PSD_POOL_MEAN : PSD_POOL_SUM;
        slot.weights = t->feature->pooling == WEIGHTED ? t->gradient.data : NULL;
    }
    for (size_t b = 0; b < BATCHES; b++) {
        t->slots[b] = slot;
        t->slots[b].keys = keys + b * count;
    }
    free(offsets);
}

static void prefetch_all(trial *t, size_t b, bool evaluate, psd_ticket *tickets)
{
    psd_batch batch = {sizeof batch, &t->slots[b], 1, .evaluate = evaluate};
    for (size_t i = 0; i < table_count(t); i++)
        MUST(psd_prefetch(t->tables[i], &batch, t->stream.handle, &tickets[i]));
}

/* A step on each batch, with one of look-ahead. */
static void run_batches(trial *t, bool evaluate)
{
    psd_ticket tickets[2][PSD_MAX_TABLES];
    psd_push_options options = {sizeof options, .batch_size = t->spec.optimizer.kind == PSD_CTR};
    prefetch_all(t, 0, evaluate, tickets[0]);
    for (size_t b = 0; b < BATCHES; b++) {
        if (b + 1 < BATCHES)
            prefetch_all(t, b + 1, evaluate, tickets[(b + 1) % 2]);
        for (size_t i = 0; i < table_count(t); i++)
            MUST(psd_pull(t->tables[i], tickets[b % 2][i], &t->output, t->stream.handle));
        for (size_t i = 0; i < table_count(t); i++) {
            psd_gradient gradient = {.ticket = tickets[b % 2][i], .slots = &t->gradient};
            MUST(evaluate ? psd_release(t->tables[i], gradient.ticket)
                          : psd_push(t->tables[i], &gradient, 1, &options, t->stream.handle));
        }
        if (!evaluate)
            MUST(psd_step(t->client, ++t->step, NULL, 0));
    }
}

static void train(trial *t)
{
    run_batches(t, false);
}

static void evaluate(trial *t)
{
    run_batches(t, true);
}

static psd_stats stats_of(const trial *t)
{
    psd_stats stats = {.size = sizeof stats};
    MUST(psd_table_stats(t->tables[0], &stats));
    return stats;
}

/* Rows that pass between the servers and the device. */
static void add_transfers(trial *t, double bytes, double round_trips)
{
    t->work.socket_bytes += bytes;
    t->work.link_bytes += bytes / 2; /* the link carries both ways at once */
    t->work.round_trips += round_trips;
}

static void time_steps(trial *t)
{
    const feature *f = t->feature;
    psd_client *writer = t->client;
    open_tables(t);
    make_batches(t);
    if (f->evaluate)
        train(t);
    if (f->mode == PSD_MODE_READ_ONLY) {
        MUST(psd_flush(t->tables[0]));
        psd_options options = t->options;
        options.mode = f->mode;
        options.live = true;
        options.max_age_ms = PSD_NEVER;
        options.checkpoint_interval_ms = 0;
        MUST(psd_open(&options, &t->client));
        open_tables(t);
    }
    time_rounds(t, NULL, f->evaluate ? evaluate : train, BATCHES);

    const psd_stats stats = stats_of(t);
    const psd_slot *slot = t->slots;
    const double tables = (double)table_count(t);
    const double distinct = (double)stats.distinct_keys / (double)stats.batches;
    const double passes = f->evaluate ? 1 : 2;
    const double bags = (double)(slot->offsets ? slot->bags : slot->count);
    t->work.memory_bytes = tables * ((double)slot->count * sizeof(uint64_t) +
                                     (passes * bags + distinct) * WIDTH * sizeof(float) +
                                     2 * (passes - 1) * distinct * row_bytes(t));
    t->work.launches = tables * (1 + passes);
    if (f->mode == PSD_MODE_SHARED)
        add_transfers(t, (double)(2 * stats.host_to_server_bytes) / (double)t->step, 1);
    if (f->mode > PSD_MODE_SHARED)
        add_transfers(t, 2 * distinct * WIDTH * sizeof(float), f->mode == PSD_MODE_DIRECT ? 2 : 3);
    if (t->client != writer)
        psd_abandon(t->client);
    t->client = writer;
}

static void plan_route(trial *t, size_t b)
{
    psd_batch batch = {.size = sizeof batch, .slots = &t->slots[b], .slot_count = 1};
    MUST(psd_router_plan(t->routers[b % 2], &batch, t->routed_keys, t->routed_count,
                         t->stream.handle));
}

/* What a rank does for each batch besides the exchange and the owner's step. */
static void route(trial *t)
{
    plan_route(t, 0);
    for (size_t b = 0; b < BATCHES; b++) {
        if (b + 1 < BATCHES)
            plan_route(t, b + 1);
        MUST(psd_router_pool(t->routers[b % 2], &t->routed_rows, &t->output, t->stream.handle));
        MUST(psd_router_sum(t->routers[b % 2], &t->gradient, &t->routed_rows, t->stream.handle));
    }
}

static void time_router(trial *t)
{
    open_tables(t);
    make_batches(t);
    for (size_t i = 0; i < COUNT_OF(t->routers); i++)
        MUST(psd_router_open(t->tables[0], &t->routers[i]));
    t->routed_rows.data = on_device(t, t->rows, t->count * WIDTH * sizeof(float));
    t->routed_keys = on_device(t, NULL, t->count * sizeof *t->routed_keys);
    t->routed_count = on_device(t, NULL, sizeof *t->routed_count);
    time_rounds(t, NULL, route, BATCHES);
    int64_t distinct;
    MUST(psd_device_copy(t->client, &distinct, t->routed_count, sizeof distinct, t->stream.handle));
    t->work.memory_bytes =
        (double)((t->count + (size_t)distinct) * sizeof(uint64_t) +
                 2 * (t->slots->bags + (size_t)distinct) * WIDTH * sizeof(float));
    t->work.launches = 3;
}

static void train_dense(trial *t)
{
    MUST(psd_dense_pull(t->tables[0], t->output.data, t->stream.handle));
    MUST(psd_dense_push(t->tables[0], t->gradient.data, NULL, t->stream.handle));
    MUST(psd_step(t->client, ++t->step, NULL, 0));
}

static void time_dense(trial *t)
{
    psd_dense_spec spec = {sizeof spec, t->count * DENSE_FLOATS_PER_KEY + 1, t->spec.optimizer,
                           .initial = t->rows};
    const size_t bytes = spec.count * sizeof(float);
    MUST(psd_dense_open(t->client, "dense", &spec, t->tables));
    t->gradient.data = on_device(t, t->rows, bytes);
    t->output.data = on_device(t, NULL, bytes);
    time_rounds(t, NULL, train_dense, 1);
    t->work.memory_bytes = (double)bytes * (3 + 2 * row_bytes(t) / (WIDTH * sizeof(float)));
    t->work.launches = 2;
    if (t->feature->mode == PSD_MODE_DIRECT)
        add_transfers(t, 2 * (double)bytes, 2);
}

static void set_rows(trial *t)
{
    MUST(psd_set(t->tables[0], t->keys, t->count, t->rows, NULL));
}

static void get_rows(trial *t)
{
    MUST(psd_get(t->tables[0], t->keys, t->count, t->rows, NULL, NULL));
}

/* Leaves the rows changed, and on the device. */
static void change_rows(trial *t)
{
    psd_gradient gradient = {.slots = &t->gradient};
    prefetch_all(t, 0, false, &gradient.ticket);
    MUST(psd_push(t->tables[0], &gradient, 1, NULL, t->stream.handle));
}

static void flush_rows(trial *t)
{
    MUST(psd_flush(t->tables[0]));
}

/* On distinct keys, whose rows are on the device or else only on the servers. */
static void time_keyed(trial *t, bool cached, void (*prepare)(trial *), void (*round)(trial *))
{
    const double bytes = (double)t->count * WIDTH * sizeof(float);
    open_tables(t);
    for (size_t i = 0; i < t->count; i++)
        t->keys[i] = support_mix(i);
    if (cached) {
        t->slots[0].keys = on_device(t, t->keys, t->count * sizeof *t->keys);
        t->slots[0].count = t->count;
        t->gradient.data = on_device(t, t->rows, (size_t)bytes);
    }
    (cached ? change_rows : set_rows)(t);
    time_rounds(t, prepare, round, 1);
    t->work = cached ? (work){2 * bytes, bytes, .launches = 1} : (work){0};
    t->work.socket_bytes = t->feature->remote ? bytes : 0;
    t->work.round_trips = t->feature->remote;
}

static void time_get(trial *t)
{
    time_keyed(t, !t->feature->remote, NULL, get_rows);
}

static void time_set(trial *t)
{
    time_keyed(t, !t->feature->remote, NULL, set_rows);
}

static void time_flush(trial *t)
{
    time_keyed(t, true, change_rows, flush_rows);
}

static void create_table(trial *t)
{
    MUST(psd_table_create(t->client, "new", &t->spec, t->tables));
}

static void drop_table(trial *t)
{
    if (t->tables[0])
        MUST(psd_table_drop(t->client, "new"));
}

static void time_create(trial *t)
{
    time_rounds(t, drop_table, create_table, 1);
    t->work.round_trips = 2; /* to every server, and then to the catalogue */
}

static void abandon_client(trial *t)
{
    psd_abandon(t->client);
}

static void open_client(trial *t)
{
    MUST(psd_open(&t->options, &t->client));
}

static void time_open(trial *t)
{
    time_rounds(t, abandon_client, open_client, 1);
    t->work.round_trips = 4; /* to connect, greet, take the lease and load */
}

static void open_and_step(trial *t)
{
    if (!t->client)
        open_client(t);
    MUST(psd_step(t->client, ++t->step, NULL, 0));
}

static void close_client(trial *t)
{
    MUST(psd_close(t->client));
    t->client = NULL;
}

static void time_close(trial *t)
{
    time_rounds(t, open_and_step, close_client, 1);
    t->work = (work){.round_trips = 2, .syncs = 4}; /* a part and a record, and their folders */
}

#define ROWWISE .optimizer = PSD_ROWWISE_ADAGRAD

static const feature features[] = {
    {"sum", time_steps, ROWWISE},
    {"unpooled", time_steps, ROWWISE, .pooling = UNPOOLED},
    {"mean", time_steps, ROWWISE, .pooling = MEAN},
    {"weighted", time_steps, ROWWISE, .pooling = WEIGHTED},
    {"sgd", time_steps, .optimizer = PSD_SGD},
    {"adagrad", time_steps, .optimizer = PSD_ADAGRAD},
    {"adam", time_steps, .optimizer = PSD_ADAM},
    {"ctr", time_steps, .optimizer = PSD_CTR},
    {"26-tables", time_steps, ROWWISE, .tables = 26},
    {"500-tables", time_steps, ROWWISE, .tables = 500},
    {"evaluate", time_steps, ROWWISE, .evaluate = true},
    {"read-only", time_steps, ROWWISE, .mode = PSD_MODE_READ_ONLY, .evaluate = true},
    {"router", time_router, ROWWISE},
    {"dense", time_dense, .optimizer = PSD_ADAM},
    {"get-cached", time_get, ROWWISE},
    {"set-cached", time_set, ROWWISE},
    {"shared", time_steps, true, PSD_MODE_SHARED, ROWWISE},
    {"direct", time_steps, true, PSD_MODE_DIRECT, ROWWISE},
    {"synchronous", time_steps, true, PSD_MODE_SYNCHRONOUS, ROWWISE},
    {"dense-direct", time_dense, true, PSD_MODE_DIRECT, .optimizer = PSD_ADAM},
    {"get", time_get, true, ROWWISE},
    {"set", time_set, true, ROWWISE},
    {"flush", time_flush, true, ROWWISE},
    {"create", time_create, true, ROWWISE},
    {"open", time_open, true, ROWWISE},
    {"close", time_close, true, ROWWISE},
};

typedef struct list {
    size_t values[MOST_LISTED], count;
} list;

typedef struct command {
    list keys, servers;
    uint32_t chosen; /* a bit for each feature */
    const char *device;
    bool json;
} command;

static void run_trial(const command *asked, trial *t, const cluster *servers, work prices)
{
    static unsigned jobs;
    support_path job;
    const feature *f = t->feature;
    t->options = options_for(servers, asked->device);
    t->options.job = support_format(job, "job%u", jobs++);
    t->options.mode = f->mode == PSD_MODE_READ_ONLY ? PSD_MODE_EXCLUSIVE : f->mode;
    t->spec = (psd_table_spec){sizeof t->spec, WIDTH, .initializer = {PSD_INIT_NORMAL, 0, 0.1F}};
    MUST(psd_optimizer_defaults(f->optimizer, &t->spec.optimizer));
    open_client(t);
    t->stream = support_stream_open(psd_device(t->client));
    f->time(t);
    support_stream_close(t->stream);
    while (t->allocation_count)
        psd_device_free(t->client, t->allocations[--t->allocation_count]);
    psd_abandon(t->client);

    const double floor = floor_of(t->work, prices);
    if (asked->json)
        print_json(json_pack("{ss sI si sf sf}", "feature", f->name, "keys", (json_int_t)t->count,
                             "servers", (int)servers->count, "ms", t->seconds * 1e3, "floor_ms",
                             floor * 1e3));
    else
        printf("%-12s %9zu %7u %10.3f %9.3f %6.1f\n", f->name, t->count, servers->count,
               t->seconds * 1e3, floor * 1e3, t->seconds / floor);
    fflush(stdout);
}

static void run_size(const command *asked, size_t size, size_t servers_run, const cluster *servers,
                     work prices)
{
    const size_t count = asked->keys.values[size];
    uint64_t *keys = allocate(BATCHES * count, sizeof *keys);
    /* Any optimizer can take a CTR row's gradients. */
    float *rows =
        draw_gradients(&(psd_table_spec){.width = WIDTH, .optimizer.kind = PSD_CTR}, count);
    for (size_t i = 0; i < COUNT_OF(features); i++) {
        const feature *f = &features[i];
        bool sized = f->time != time_create && f->time != time_open && f->time != time_close;
        if (asked->chosen >> i & 1 && (f->remote || !servers_run) && (sized || !size))
            run_trial(asked, &(trial){f, sized ? count : 0, .keys = keys, .rows = rows}, servers,
                      prices);
    }
    free(rows);
    free(keys);
}

static list parse_list(struct argp_state *state, const char *option, char *text, double most)
{
    list numbers = {0};
    while (text) {
        if (numbers.count == MOST_LISTED)
            argp_error(state, "--%s takes at most %d numbers", option, MOST_LISTED);
        numbers.values[numbers.count++] =
            (size_t)parse_number(state, option, strsep(&text, ","), 1, most, false);
    }
    return numbers;
}

enum { OPTION_JSON = 256, OPTION_KEYS, OPTION_SERVERS };

static error_t parse(int key, char *text, struct argp_state *state)
{
    command *asked = state->input;
    const char *names[COUNT_OF(features)];
    for (size_t i = 0; i < COUNT_OF(features); i++)
        names[i] = features[i].name;
    if (key == 'd')
        asked->device = text;
    else if (key == 'f')
        asked->chosen = parse_names(state, "feature", text, names, COUNT_OF(names));
    else if (key == OPTION_KEYS)
        asked->keys = parse_list(state, "keys", text, 1e8);
    else if (key == OPTION_SERVERS)
        asked->servers = parse_list(state, "server-count", text, MAX_SERVERS);
    else if (key == OPTION_JSON)
        asked->json = true;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

int bench_features(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"device", 'd', "DEVICE", 0, "cpu, cuda:N or auto (the default)", 0},
        {"feature", 'f', "NAMES", 0, "A list of those that the output names, or all (the default)",
         0},
        {"keys", OPTION_KEYS, "LIST", 0, "In a call (default 2000,200000)", 0},
        {"server-count", OPTION_SERVERS, "LIST", 0,
         "Daemons on loopback TCP (default 1). What needs none runs only with the first", 0},
        {"json", OPTION_JSON, 0, 0, "Print a line of JSON for each case", 0},
        {0}};
    static const char about[] =
        "Times each pooling, optimizer and mode, many tables, routers, dense arrays, rows by key, "
        "and opening and closing.\v"
        "Rows have 48 floats and bags 0 to 10 keys. Many tables divide the keys, and a dense array "
        "has ten floats for each. A time is that of one step or call, in the best of several "
        "rounds. The floor adds up the bytes, round trips, launches and disk syncs that it cannot "
        "avoid, at the speeds that this run measures.";
    command asked = {{{2000, 200000}, 2}, {{1}, 1}, .chosen = UINT32_MAX};
    argp_parse(&(struct argp){.options = options, .parser = parse, .doc = about}, argc, argv, 0,
               NULL, &asked);
    if (!asked.json)
        printf("feature           keys servers         ms     floor  ratio\n");
    work prices;
    for (size_t i = 0; i < asked.servers.count; i++) {
        const cluster *servers =
            start_cluster((cluster_options){.count = (unsigned)asked.servers.values[i]});
        if (i == 0)
            prices = measure_prices(servers, asked.device);
        for (size_t size = 0; size < asked.keys.count; size++)
            run_size(&asked, size, i, servers, prices);
    }
    stop_cluster();
    return EXIT_SUCCESS;
}
