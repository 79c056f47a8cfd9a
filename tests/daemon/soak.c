/* soak.c: trains for a long time while servers restart and processes are killed.
 *
 *   soak SECONDS [STEP_PAUSE_MS [UPSET_PAUSE_MS]]
 *
 * Three servers hold a job of one rank and a job of two, and a reader checks their checkpoints.
 * Steps go round a ring of keys and add 1 to each, so every row is known from the step alone.
 * The run fails on a wrong row or digest, a lost checkpoint, an error that no kill explains, or
 * growth in the memory or descriptors of a process that lived throughout, or in the files. */
#include <dirent.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/hash.h"
#include "proto/message.h"
#include "support/process.h"
#include "tests/rounds.h"

enum { SERVERS = 3, JOBS = 2, KEYS = 50000, BATCH = 512, WIDTH = 16, STEPS_PER_CHECKPOINT = 10 };
enum { SOLO, FIRST_RANK, SECOND_RANK, READER, CLIENTS };
enum { SAMPLES = 400, MIB = 1 << 20 };

/* Sanitizers keep freed memory. */
#define MEMORY_SLACK_MIB (SANITIZED ? 1e6 : 4)

static const char *const job_names[JOBS] = {"solo", "pair"};
static support_path folder, servers;
static support_daemon daemons[SERVERS];
static pid_t clients[CLIENTS];
static uint64_t step_pause_ms;

static struct {
    _Atomic uint64_t kills; /* raised before each, and again after it */
    _Atomic uint64_t durable[JOBS], checkpoints, recoveries, digests;
} * shared;

#define DIE(...) (fprintf(stderr, "soak: " __VA_ARGS__), fputc('\n', stderr), exit(1))

/* ---- The clients ---- */

static float value_after(uint64_t key, uint64_t step)
{
    uint64_t laps = (step * BATCH + KEYS - 1 - key) / KEYS;
    return (float)laps;
}

static uint64_t digest_after(uint64_t step)
{
    uint64_t digest = 0;
    struct {
        uint64_t key;
        float weights[WIDTH];
    } row;
    for (row.key = 0; row.key < PSD_MIN(step * BATCH, KEYS); row.key++) {
        for (size_t i = 0; i < WIDTH; i++)
            row.weights[i] = value_after(row.key, step);
        digest += psd_checksum(&row, sizeof row);
    }
    return digest;
}

static void check_rows(const uint64_t *keys, size_t count, const float *rows, uint64_t step)
{
    for (size_t i = 0; i < count * WIDTH; i++)
        if (rows[i] != value_after(keys[i / WIDTH], step))
            DIE("key %" PRIu64 " is %g after step %" PRIu64, keys[i / WIDTH], rows[i], step);
}

static int open_job(psd_options options, size_t job, psd_client **client, psd_table **table,
                    uint64_t *step)
{
    const psd_table_spec spec = {sizeof spec, WIDTH, .optimizer = {PSD_SGD, .rate = 1}};
    uint64_t durable = shared->durable[job];
    options.size = sizeof options;
    options.servers = servers;
    options.job = job_names[job];
    options.device = "cpu";
    options.threads = 1;
    PSD_TRY(psd_open(&options, client));
    PSD_TRY(psd_last_step(*client, step, NULL, NULL));
    if (*step < durable)
        DIE("%s stands at step %" PRIu64 ", after saving %" PRIu64, options.job, *step, durable);
    return psd_table_open(*client, "t", &spec, table);
}

static int take_step(psd_client *client, psd_table *table, const psd_options *options,
                     uint64_t last)
{
    static uint64_t keys[BATCH];
    static float rows[BATCH * WIDTH];
    psd_slot slot = {.keys = keys};
    for (uint64_t i = last * BATCH; i < (last + 1) * BATCH; i++)
        if (psd_key_rank(i % KEYS, options->ranks) == options->rank)
            keys[slot.count++] = i % KEYS;
    psd_gradient gradient = {.slots = &(psd_matrix){.data = rows}};
    psd_batch batch = {.size = sizeof batch, .slots = &slot, .slot_count = 1};
    PSD_TRY(psd_prefetch(table, &batch, NULL, &gradient.ticket));
    PSD_TRY(psd_pull(table, gradient.ticket, gradient.slots, NULL));
    check_rows(keys, slot.count, rows, last);
    for (size_t i = 0; i < PSD_COUNT_OF(rows); i++)
        rows[i] = -1;
    PSD_TRY(psd_push(table, &gradient, 1, NULL, NULL));
    return psd_step(client, last + 1, NULL, 0);
}

/* Returns only after a failure. A kill may take two checkpoints to show, so that is how long it
 * stays an excuse. */
static int train(size_t job, uint32_t rank, psd_client **client, uint64_t *kills_before)
{
    const psd_options options = {.rank = rank, .ranks = (uint32_t)job + 1};
    psd_table *table;
    uint64_t step;
    uint64_t kills = *kills_before = UINT64_MAX;
    PSD_TRY(open_job(options, job, client, &table, &step));
    PSD_TRY(psd_table_limit_cache(table, 2 * (uint64_t)BATCH, 4 * (uint64_t)BATCH));
    for (;; support_sleep_us(step_pause_ms * 1000)) {
        PSD_TRY(take_step(*client, table, &options, step++));
        if (step % STEPS_PER_CHECKPOINT)
            continue;
        uint64_t kills_now = shared->kills;
        PSD_TRY(psd_checkpoint(*client, NULL));
        *kills_before = kills;
        kills = kills_now;
        shared->durable[job] = step;
        shared->checkpoints += rank == 0;
    }
}

static int read_checkpoint(size_t job, psd_client **client)
{
    psd_table *table;
    uint64_t step;
    uint64_t digest;
    float row[WIDTH];
    PSD_TRY(open_job((psd_options){.mode = PSD_MODE_READ_ONLY}, job, client, &table, &step));
    PSD_TRY(psd_digest(table, &digest, NULL));
    if (digest != digest_after(step))
        DIE("%s has the wrong digest at step %" PRIu64, job_names[job], step);
    uint64_t key = digest % KEYS;
    PSD_TRY(psd_get(table, &key, 1, row, NULL, NULL));
    check_rows(&key, 1, row, step);
    shared->digests++;
    return 0;
}

static void start_client(size_t role)
{
    clients[role] = fork();
    if (clients[role] < 0)
        DIE("cannot fork");
    if (clients[role])
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t turn = 0;; turn++) {
        psd_client *client = NULL;
        uint64_t kills = UINT64_MAX;
        int rc = role == READER ? read_checkpoint(turn % JOBS, &client)
                                : train(role != SOLO, role == SECOND_RANK, &client, &kills);
        bool passing = rc == PSD_ESTALE || rc == PSD_ENETWORK || rc == PSD_EBUSY ||
                       (rc == PSD_ENOTFOUND && role == READER && !shared->durable[turn % JOBS]);
        if (rc < 0 && (!passing || kills == shared->kills))
            DIE("client %zu: %s", role, psd_last_error());
        shared->recoveries += role != READER;
        psd_abandon(client);
        support_sleep_us(1000 * (role == READER ? 100 + 20 * step_pause_ms : 20));
    }
}

/* ---- The watcher ---- */

/* Only the second server and the second rank are upset throughout, and the first server early on:
 * the others must live long to show a leak. */
static void upset(uint64_t turn, bool early)
{
    support_daemon *daemon = &daemons[early && turn % 2 == 0 ? 0 : 1];
    bool clean = turn % 3 == 0;
    shared->kills += !clean;
    if (turn % 3 == 2) {
        support_reap(clients[SECOND_RANK], SIGKILL);
        start_client(SECOND_RANK);
    } else if (support_daemon_stop(daemon, clean ? SIGTERM : SIGKILL) !=
                   (clean ? 0 : 128 + SIGKILL) ||
               !support_daemon_start(daemon)) {
        DIE("a server did not restart; see %s", daemon->log);
    }
    shared->kills += !clean;
}

static double descriptors_of(pid_t pid)
{
    support_path path;
    DIR *list = opendir(support_format(path, "/proc/%d/fd", pid));
    double count = -2;
    while (list && readdir(list))
        count++;
    if (!list || closedir(list))
        DIE("cannot list %s", path);
    return count;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Compares the low points of the run's second quarter and of its last; what comes and goes with
 * saves and readers does not lift those. */
static bool stays_flat(const char *name, const char *what, double *samples, double unit,
                       double slack)
{
    const size_t quarter = SAMPLES / 4;
    qsort(samples + quarter, quarter, sizeof *samples, compare_doubles);
    qsort(samples + 3 * quarter, quarter, sizeof *samples, compare_doubles);
    double early = samples[quarter + quarter / 4];
    double late = samples[3 * quarter + quarter / 4];
    bool flat = late <= early + slack;
    printf("%-13s %-12s %6.1f -> %6.1f%s\n", name, what, early / unit, late / unit,
           flat ? "" : "  grew");
    return flat;
}

static bool watch(double seconds, double upset_pause_s)
{
    const char *const names[] = {"first server", "third server", "solo trainer", "first rank",
                                 "reader"};
    const pid_t *const pids[] = {&daemons[0].pid, &daemons[2].pid, &clients[SOLO],
                                 &clients[FIRST_RANK], &clients[READER]};
    static double memory[PSD_COUNT_OF(pids)][SAMPLES], descriptors[PSD_COUNT_OF(pids)][SAMPLES];
    static double disk[SAMPLES];
    uint64_t upsets = 0;
    uint64_t durable[JOBS] = {0};
    double upset_at = support_seconds();
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        support_sleep_us((uint64_t)(seconds * 1e6 / SAMPLES));
        if (waitpid(-1, NULL, WNOHANG) > 0)
            DIE("a process has ended by itself; the logs are in %s", folder);
        /* Each upset waits until both jobs have got over the last. */
        if (shared->durable[0] > durable[0] && shared->durable[1] > durable[1] &&
            support_seconds() > upset_at + upset_pause_s) {
            upset(upsets++, sample < SAMPLES / 5);
            durable[0] = shared->durable[0];
            durable[1] = shared->durable[1];
            upset_at = support_seconds();
        } else if (support_seconds() > upset_at + upset_pause_s + 30) {
            DIE("training is stuck; the logs are in %s", folder);
        }
        for (size_t i = 0; i < PSD_COUNT_OF(pids); i++) {
            memory[i][sample] = (double)support_resident_bytes(*pids[i]);
            descriptors[i][sample] = descriptors_of(*pids[i]);
        }
        for (size_t i = 0; i < SERVERS; i++)
            disk[sample] += (double)support_folder_bytes(daemons[i].data_dir);
    }
    double memory_slack = MEMORY_SLACK_MIB + (seconds < 60 ? 28 : 0); /* still warming up */
    printf("%" PRIu64 " upsets\n", upsets);
    /* A job's files are a chain that grows to twice its rows, and for a while two such. */
    bool flat = stays_flat("all servers", "MiB on disk", disk, MIB,
                           4.0 * JOBS * KEYS * WIDTH * sizeof(float));
    for (size_t i = 0; i < PSD_COUNT_OF(pids); i++) {
        flat &= stays_flat(names[i], "MiB", memory[i], MIB, memory_slack * MIB);
        flat &= stays_flat(names[i], "descriptors", descriptors[i], 1, 16);
    }
    return flat;
}

int main(int argc, char **argv)
{
    double seconds = argc > 1 ? strtod(argv[1], NULL) : 0;
    if (!(seconds > 0) || argc > 4)
        DIE("usage: soak SECONDS [STEP_PAUSE_MS [UPSET_PAUSE_MS]]");
    step_pause_ms = argc > 2 ? strtoull(argv[2], NULL, 10) : 20;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED || !support_folder_create(folder))
        DIE("cannot begin");
    for (unsigned i = 0; i < SERVERS; i++) {
        support_daemon_init(&daemons[i], folder, i, false);
        if (!support_daemon_start(&daemons[i]))
            DIE("cannot start a server");
    }
    support_server_list(servers, daemons, SERVERS);
    for (size_t role = 0; role < CLIENTS; role++)
        start_client(role);
    bool fine = watch(seconds, argc > 3 ? strtod(argv[3], NULL) / 1000 : 5);
    for (size_t role = 0; role < CLIENTS; role++)
        fine &= support_reap(clients[role], SIGKILL) == 128 + SIGKILL;
    for (size_t job = 0; job < JOBS; job++) {
        psd_client *client = NULL;
        if (read_checkpoint(job, &client) < 0)
            DIE("%s", psd_last_error());
        psd_abandon(client);
    }
    for (size_t i = 0; i < SERVERS; i++)
        fine &= support_daemon_stop(&daemons[i], SIGTERM) == 0;
    printf("%" PRIu64 " steps, %" PRIu64 " checkpoints, %" PRIu64 " reopenings, %" PRIu64
           " right digests\n",
           shared->durable[0] + shared->durable[1], (uint64_t)shared->checkpoints,
           (uint64_t)shared->recoveries, (uint64_t)shared->digests);
    support_folder_remove(folder);
    return !fine;
}
