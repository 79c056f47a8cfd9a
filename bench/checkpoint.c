/* checkpoint.c: what saving and loading cost, beside the disk's own sequential rates. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "bench/workload.h"

typedef struct command {
    double scale;
    const char *device;
    unsigned servers;
    bool json;
} command;

typedef struct job {
    cluster *servers;
    psd_options options;
    workload load;
    psd_client *client;
    psd_table *table;
    uint64_t step;
} job;

static const double device_share = 0.05;
static const double host_share = 0.25;

/* Makes the next read of a synced file go to the disk. */
static int evict_file(const char *path, const struct stat *status, int kind)
{
    (void)status;
    int file = kind == FTW_F ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file >= 0) {
        posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
        close(file);
    }
    return 0;
}

/* One file of that many bytes: written and synced, then read from the disk. */
static void measure_disk(const char *folder, size_t bytes, double *write_rate, double *read_rate)
{
    const size_t piece = 4 * MIB;
    size_t pieces = bytes / piece + 1;
    uint64_t *buffer = allocate(piece, 1);
    for (size_t i = 0; i < piece / sizeof *buffer; i++)
        buffer[i] = support_mix(i);
    support_path path;
    int file = open(support_format(path, "%s/probe", folder), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    bool fine = file >= 0;
    double start = support_seconds();
    for (size_t i = 0; fine && i < pieces; i++)
        fine = write(file, buffer, piece) == (ssize_t)piece;
    fine = fine && !fsync(file);
    *write_rate = (double)(pieces * piece) / (support_seconds() - start);
    evict_file(path, NULL, FTW_F);
    start = support_seconds();
    for (size_t i = 0; fine && i < pieces; i++)
        fine = pread(file, buffer, piece, (off_t)(i * piece)) == (ssize_t)piece;
    *read_rate = (double)(pieces * piece) / (support_seconds() - start);
    if (!fine || close(file) || unlink(path))
        die("cannot measure the disk with %s: %s", path, strerror(errno));
    free(buffer);
}

static void open_job(job *j)
{
    MUST(psd_open(&j->options, &j->client));
    MUST(psd_table_open(j->client, "bench", &j->load.spec, &j->table));
    MUST(psd_table_limit_cache(j->table, (uint64_t)ceil((double)j->load.rows * device_share),
                               (uint64_t)ceil((double)j->load.rows * host_share)));
}

/* One step that changes this share of each slot's rows. They lie scattered on the servers. */
static void change_rows(job *j, double share)
{
    workload_options options = j->load.options;
    options.scale *= share;
    workload part = make_workload(options);
    create_rows(&part, j->client, j->table, smaller(1 << 17, j->load.rows / 100 + 1));
    MUST(psd_step(j->client, ++j->step, NULL, 0));
}

static int note_latest(void *bytes, const psd_checkpoint_info *info)
{
    if (info->latest)
        *(double *)bytes = (double)info->bytes;
    return 0;
}

/* Saves rows that the servers already hold, so that only their work is timed. */
static double save(job *j, double *bytes)
{
    MUST(psd_flush(j->table));
    double start = support_seconds();
    MUST(psd_checkpoint(j->client, NULL));
    double seconds = support_seconds() - start;
    MUST(psd_checkpoint_list(j->client, note_latest, bytes));
    return seconds;
}

/* From starting the servers on a cold disk until they have answered for rows of every slot. */
static double reload(job *j)
{
    uint64_t digests[2];
    MUST(psd_digest(j->table, &digests[0], &(uint64_t){0}));
    psd_abandon(j->client);
    for (unsigned i = 0; i < j->servers->count; i++)
        support_daemon_stop(&j->servers->daemons[i], SIGKILL);
    ftw(j->servers->folder, evict_file, 16);
    uint64_t keys[MAX_SLOTS];
    for (size_t s = 0; s < j->load.slot_count; s++)
        keys[s] = key_of(s, 0);
    float *weights = allocate(j->load.slot_count * j->load.spec.width, sizeof *weights);

    double start = support_seconds();
    for (unsigned i = 0; i < j->servers->count; i++)
        if (!support_daemon_start(&j->servers->daemons[i]))
            die("cannot start psd again");
    open_job(j);
    MUST(psd_get(j->table, keys, j->load.slot_count, weights, NULL, NULL));
    double seconds = support_seconds() - start;

    free(weights);
    MUST(psd_digest(j->table, &digests[1], &(uint64_t){0}));
    if (digests[0] != digests[1])
        die("the table that was loaded is not the one that was saved");
    return seconds;
}

typedef struct memory_watch {
    const cluster *servers;
    atomic_bool done;
    uint64_t first, peak;
    pthread_t thread;
} memory_watch;

static uint64_t server_bytes(const cluster *servers)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < servers->count; i++)
        bytes += support_resident_bytes(servers->daemons[i].pid);
    return bytes;
}

static void *watch_memory(void *context)
{
    memory_watch *watch = context;
    for (; !watch->done; support_sleep_us(2000))
        watch->peak = larger(watch->peak, server_bytes(watch->servers));
    return NULL;
}

/* The most that the servers' memory grows, as a share, while every row changes during a save. */
static double extra_memory(job *j)
{
    change_rows(j, 1);
    MUST(psd_flush(j->table));
    memory_watch watch = {.servers = j->servers};
    watch.first = watch.peak = server_bytes(j->servers);
    if (pthread_create(&watch.thread, NULL, watch_memory, &watch))
        die("cannot start a thread");
    MUST(psd_checkpoint_begin(j->client, NULL));
    change_rows(j, 1);
    MUST(psd_checkpoint_wait(j->client));
    watch.done = true;
    pthread_join(watch.thread, NULL);
    return (double)watch.peak / (double)watch.first - 1;
}

#define RESULTS(X)                                                                                 \
    X(rows, 0, "rows of width 128, with row-wise Adagrad")                                         \
    X(saved_mb, 0, "MB in a full checkpoint")                                                      \
    X(disk_write_mb_per_s, 0, "MB/s that the disk writes and syncs")                               \
    X(save_mb_per_s, 0, "MB/s of a full save")                                                     \
    X(disk_read_mb_per_s, 0, "MB/s that the disk reads")                                           \
    X(load_mb_per_s, 0, "MB/s of a load, with the servers' start")                                 \
    X(increment_percent, 2, "% of the bytes are written when 1% of the rows changed")              \
    X(pause_ms, 1, "ms that training pauses, with both caches (30% of the rows) changed")          \
    X(durable_ms, 1, "ms until that checkpoint is durable")                                        \
    X(extra_memory_percent, 1, "% more server memory at most, training through a full save")

typedef struct results {
#define FIELD(name, decimals, text) double name;
    RESULTS(FIELD)
} results;

static results measure(const command *asked)
{
    job j = {.servers = start_cluster((cluster_options){.count = asked->servers}),
             .load = make_workload((workload_options){
                 .kind = ONEHOT, .scale = asked->scale, .optimizer = PSD_ROWWISE_ADAGRAD})};
    double table_bytes = (double)(j.load.rows * cached_row_bytes(&j.load.spec));
    j.options = options_for(j.servers, asked->device);
    j.options.device_cache_bytes = (uint64_t)(table_bytes * device_share) + GIB;
    j.options.host_cache_bytes = (uint64_t)(table_bytes * host_share) + GIB;
    open_job(&j);
    results r = {.rows = (double)j.load.rows};
    double full_bytes = 0;
    double increment_bytes = 0;

    change_rows(&j, 1);
    double seconds = save(&j, &full_bytes);
    r.saved_mb = full_bytes * 1e-6;
    r.save_mb_per_s = r.saved_mb / seconds;
    measure_disk(j.servers->folder, (size_t)full_bytes, &r.disk_write_mb_per_s,
                 &r.disk_read_mb_per_s);
    r.disk_write_mb_per_s *= 1e-6;
    r.disk_read_mb_per_s *= 1e-6;
    r.load_mb_per_s = r.saved_mb / reload(&j);

    change_rows(&j, 0.01);
    save(&j, &increment_bytes);
    r.increment_percent = 100 * increment_bytes / full_bytes;

    change_rows(&j, device_share + host_share);
    double start = support_seconds();
    MUST(psd_checkpoint_begin(j.client, NULL));
    r.pause_ms = (support_seconds() - start) * 1e3;
    MUST(psd_checkpoint_wait(j.client));
    r.durable_ms = (support_seconds() - start) * 1e3;

    r.extra_memory_percent = 100 * extra_memory(&j);
    psd_abandon(j.client);
    stop_cluster();
    return r;
}

enum { OPTION_JSON = 256, OPTION_SCALE, OPTION_SERVER_COUNT };

static error_t parse(int key, char *text, struct argp_state *state)
{
    command *asked = state->input;
    if (key == OPTION_SCALE)
        asked->scale = parse_number(state, "scale", text, 1e-4, 50, true);
    else if (key == OPTION_SERVER_COUNT)
        asked->servers = (unsigned)parse_number(state, "server-count", text, 1, MAX_SERVERS, false);
    else if (key == 'd')
        asked->device = text;
    else if (key == OPTION_JSON)
        asked->json = true;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

int bench_checkpoint(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"scale", OPTION_SCALE, "X", 0, "Of the 54 million rows (default 0.05, which is 1.4 GB)",
         0},
        {"device", 'd', "DEVICE", 0, "cpu, cuda:N or auto (default)", 0},
        {"server-count", OPTION_SERVER_COUNT, "N", 0, "Daemons to start (default 1)", 0},
        {"json", OPTION_JSON, 0, 0, "Print one JSON object", 0},
        {0}};
    static const char about[] = "Measures saving and loading checkpoints. The files lie under "
                                "$TMPDIR or /tmp, and take up to four times the table's size.";
    command asked = {.scale = 0.05, .device = "auto", .servers = 1};
    argp_parse(&(struct argp){.options = options, .parser = parse, .doc = about}, argc, argv, 0,
               NULL, &asked);
    results r = measure(&asked);
    if (asked.json) {
        json_t *object = json_object();
#define MEMBER(name, decimals, text) json_object_set_new(object, #name, json_real(r.name));
        RESULTS(MEMBER)
        print_json(object);
    } else {
#define LINE(name, decimals, text) printf("%10.*f %s\n", decimals, r.name, text);
        RESULTS(LINE)
    }
    return EXIT_SUCCESS;
}
