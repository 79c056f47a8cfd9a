#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "server/job.h"
#include "server/ledger.h"

#define PATIENCE_MS 100

uint64_t psd_server_table_bytes(const psd_table_spec *spec, uint64_t rows, uint32_t partitions)
{
    uint32_t row_bytes = psd_row_bytes(psd_layout_of(spec->optimizer.kind, spec->width));
    return psd_rowset_bytes_for(row_bytes, rows, partitions);
}

uint32_t psd_server_connections(const psd_server *server)
{
    return server->connections;
}

void psd_histogram_add(psd_histogram *histogram, uint64_t started_ns)
{
    uint64_t ns = psd_now_ns() - started_ns;
    size_t bucket = 0;
    while (bucket < PSD_LATENCY_BUCKETS - 1 && ns > PSD_LATENCY_BOUND_NS(bucket))
        bucket++;
    histogram->buckets[bucket]++;
    histogram->sum_ns += ns;
}

static psd_latency read_histogram(psd_histogram *histogram)
{
    psd_latency latency = {.sum_ns = histogram->sum_ns};
    for (size_t i = 0; i < PSD_LATENCY_BUCKETS; i++)
        latency.count += latency.buckets[i] = histogram->buckets[i];
    return latency;
}

/* A job that is loading holds its gate for long, and is left out. */
static int add_tables(psd_job *job, psd_buffer *tables)
{
    struct timespec deadline = psd_deadline(CLOCK_REALTIME, PATIENCE_MS);
    if (pthread_rwlock_timedrdlock(&job->gate, &deadline))
        return 0;
    int rc = 0;
    for (size_t i = 0; i < job->set_count && rc == 0; i++) {
        psd_rowset_totals totals = psd_rowset_count(job->sets[i]);
        psd_table_stats_entry entry = {.rows = totals.rows, .bytes = totals.bytes};
        (void)snprintf(entry.job, sizeof entry.job, "%s", job->name);
        (void)snprintf(entry.table, sizeof entry.table, "%s", psd_rowset_table(job->sets[i])->name);
        rc = psd_buffer_append(tables, &entry, sizeof entry);
    }
    pthread_rwlock_unlock(&job->gate);
    return rc;
}

static int add_job(const PsdLedger *ledger, const PsdJobEntry *job, psd_buffer *jobs)
{
    psd_job_stats_entry entry = {.checkpoints = job->checkpoints,
                                 .step = job->step,
                                 .checkpoint_step = job->checkpoint_step};
    (void)snprintf(entry.job, sizeof entry.job, "%s", job->name);
    uint64_t now = psd_wall_clock_ns();
    uint64_t age =
        job->checkpoint ? now - PSD_MIN(job->checkpoint, now) : psd_now_ns() - ledger->cut_ns;
    entry.checkpoint_age_s = (double)age / 1e9;
    for (size_t i = 0; i < job->n_clients; i++) {
        const PsdClientEntry *client = job->clients[i];
        entry.readers += !client->writer;
        entry.leases += client->writer && !client->expired;
        entry.expired_leases += client->writer && client->expired;
    }
    return psd_buffer_append(jobs, &entry, sizeof entry);
}

static int add_jobs(psd_server *server, psd_buffer *jobs)
{
    int rc = 0;
    pthread_mutex_lock(&server->ledger_lock);
    for (size_t i = 0; i < server->n_ledgers && rc == 0 && !server->first; i++) {
        PsdReply list = PSD_REPLY__INIT;
        rc = psd_ledger_describe(server, server->ledgers[i], &list);
        if (rc == 0 && list.n_jobs)
            rc = add_job(server->ledgers[i], list.jobs[0], jobs);
        PSD_CLEAR(&list, jobs);
    }
    pthread_mutex_unlock(&server->ledger_lock);
    return rc;
}

int psd_server_stats_take(psd_server *server, psd_server_stats *stats)
{
    *stats = (psd_server_stats){
#define COUNTER(name, help) .name = server->counters.name,
        PSD_SERVER_COUNTERS(COUNTER)
#undef COUNTER
#define LATENCY(name) .name##_latency = read_histogram(&server->counters.name),
            PSD_LATENCIES(LATENCY)
#undef LATENCY
    };
    stats->connections = server->connections;
    stats->memory_bytes = server->memory.used + server->memory.rescued;
    stats->max_memory_bytes = server->memory.limit;
    stats->partitions = server->end ? server->end - server->first : 0;
    stats->uptime_s = (double)(psd_now_ns() - server->started_ns) / 1e9;
    psd_buffer tables = {0};
    psd_buffer jobs = {0};
    int rc = add_jobs(server, &jobs);
    for (psd_job *job = psd_jobs_first(server); job && rc == 0; job = job->next)
        rc = add_tables(job, &tables);
    stats->tables = (psd_table_stats_entry *)tables.data;
    stats->table_count = tables.size / sizeof *stats->tables;
    stats->jobs = (psd_job_stats_entry *)jobs.data;
    stats->job_count = jobs.size / sizeof *stats->jobs;
    if (rc < 0)
        psd_server_stats_free(stats);
    return rc;
}

void psd_server_stats_free(psd_server_stats *stats)
{
    free(stats->tables);
    free(stats->jobs);
    stats->tables = NULL;
    stats->jobs = NULL;
    stats->table_count = stats->job_count = 0;
}
