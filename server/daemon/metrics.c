#include "server/daemon/metrics.h"

#include <inttypes.h>
#include <uv.h>

/* The label is not "job", which Prometheus keeps for the scrape's own name. */
#define JOB_LABEL "psd_job"

#define TABLE_GAUGES(X)                                                                            \
    X("table_rows", rows, "Rows of a table on this server")                                        \
    X("table_bytes", bytes, "Memory of a table on this server")

#define JOB_GAUGES(X)                                                                              \
    X("job_leases", leases, "Leases that trainers hold")                                           \
    X("job_expired_leases", expired_leases, "Leases whose trainers have fallen silent")            \
    X("job_readers", readers, "Read-only clients")                                                 \
    X("job_checkpoints", checkpoints, "Checkpoints kept")                                          \
    X("job_step", step, "The last step that a trainer reported")                                   \
    X("job_checkpoint_step", checkpoint_step, "The step of the last checkpoint")                   \
    X("job_checkpoint_age_seconds", checkpoint_age_s,                                              \
      "Time since the last checkpoint, or without one since the job was opened")

static void describe(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP psd_%s %s.\n# TYPE psd_%s %s\n", name, help, name, type);
}

static void put_single(FILE *out, const char *name, const char *type, const char *help,
                       double value)
{
    describe(out, name, type, help);
    fprintf(out, "psd_%s %.16g\n", name, value);
}

static void put_label(FILE *out, const char *label, const char *value)
{
    fprintf(out, "%s=\"", label);
    for (; *value; value++) {
        if (*value == '"' || *value == '\\')
            fputc('\\', out);
        fputc(*value, out);
    }
    fputc('"', out);
}

/* `table` may be NULL. */
static void put_labelled(FILE *out, const char *name, const char *job, const char *table,
                         double value)
{
    fprintf(out, "psd_%s", name);
    put_label(out, "{" JOB_LABEL, job);
    if (table)
        put_label(out, ",table", table);
    fprintf(out, "} %.16g\n", value);
}

static void put_histogram(FILE *out, const char *kind, const psd_latency *latency)
{
    uint64_t count = 0;
    for (int i = 0; i < PSD_LATENCY_BUCKETS; i++) {
        char bound[32] = "+Inf";
        if (i + 1 < PSD_LATENCY_BUCKETS)
            (void)snprintf(bound, sizeof bound, "%.9g", (double)PSD_LATENCY_BOUND_NS(i) / 1e9);
        count += latency->buckets[i];
        fprintf(out, "psd_latency_seconds_bucket{kind=\"%s\",le=\"%s\"} %" PRIu64 "\n", kind, bound,
                count);
    }
    fprintf(out, "psd_latency_seconds_sum{kind=\"%s\"} %.9f\n", kind,
            (double)latency->sum_ns / 1e9);
    fprintf(out, "psd_latency_seconds_count{kind=\"%s\"} %" PRIu64 "\n", kind, count);
}

void metrics_write(FILE *out, const psd_server_stats *stats)
{
    describe(out, "build_info", "gauge", "The version of psd");
    fprintf(out, "psd_build_info{version=\"%s\"} 1\n", psd_version());
    put_single(out, "ready", "gauge", "1 while the server takes clients", stats != NULL);
    size_t resident;
    if (!uv_resident_set_memory(&resident))
        put_single(out, "resident_memory_bytes", "gauge", "Memory of the whole process",
                   (double)resident);
    if (!stats)
        return;
    put_single(out, "uptime_seconds", "gauge", "Time since the start", stats->uptime_s);

#define PUT(name, help) put_single(out, #name "_total", "counter", help, (double)stats->name);
    PSD_SERVER_COUNTERS(PUT)
#undef PUT
#define PUT(name, help) put_single(out, #name, "gauge", help, (double)stats->name);
    PSD_SERVER_GAUGES(PUT)
#undef PUT

    describe(out, "latency_seconds", "histogram", "Time taken by requests, and by saves");
#define PUT(kind) put_histogram(out, #kind, &stats->kind##_latency);
    PSD_LATENCIES(PUT)
#undef PUT

#define PUT(name, member, help)                                                                    \
    describe(out, name, "gauge", help);                                                            \
    for (size_t i = 0; i < stats->table_count; i++)                                                \
        put_labelled(out, name, stats->tables[i].job, stats->tables[i].table,                      \
                     (double)stats->tables[i].member);
    TABLE_GAUGES(PUT)
#undef PUT
#define PUT(name, member, help)                                                                    \
    describe(out, name, "gauge", help);                                                            \
    for (size_t i = 0; i < stats->job_count; i++)                                                  \
        put_labelled(out, name, stats->jobs[i].job, NULL, (double)stats->jobs[i].member);
    JOB_GAUGES(PUT)
#undef PUT
}
