/* servers.c: the commands about servers, jobs, clients and keys. */
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cli/files.h"
#include "cli/report.h"
#include "core/system.h"

#define TOP_TIMEOUT_MS 2000
#define SERVER_COLUMNS                                                                             \
    "address state version shard uptime_s rows memory_bytes max_memory_bytes connections"
#define JOB_COLUMNS "name step tables checkpoints checkpoint_step checkpoint_time writers readers"
#define CLIENT_COLUMNS "job who mode state rank ranks step age_s silent_s"
#define TOP_COLUMNS                                                                                \
    "address state rows memory_bytes connections fetched_rows written_rows received_bytes "        \
    "sent_bytes failed_requests"

static int add_server(void *servers, const psd_server_status *status)
{
    if (status->code < 0)
        return report_add(servers, json_pack("{s:s, s:s, s:s}", "address", status->address, "state",
                                             "down", "error", status->error));
    json_t *server = json_pack(
        "{s:s, s:s, s:s, s:o, s:o, s:f, s:I}", "address", status->address, "state", "up", "version",
        status->version, "cluster", status->cluster ? json_hash(status->cluster) : json_null(),
        "shard",
        status->cluster ? json_sprintf("%u/%u", status->index + 1, status->count) : json_null(),
        "uptime_s", status->stats.uptime_s, "rows", (json_int_t)status->rows);
    int rc = report_add(servers, server);
#define ADD(name, help)                                                                            \
    rc = rc < 0 ? rc : report_set(server, #name, json_integer((json_int_t)status->stats.name));
    PSD_SERVER_GAUGES(ADD)
    PSD_SERVER_COUNTERS(ADD)
#undef ADD
    return rc;
}

static int add_job(void *jobs, const psd_job_info *job)
{
    bool saved = job->checkpoint_time;
    return report_add(
        jobs, json_pack("{s:s, s:I, s:i, s:i, s:o, s:o, s:i, s:i}", "name", job->name, "step",
                        (json_int_t)job->step, "tables", job->tables, "checkpoints",
                        job->checkpoints, "checkpoint_step",
                        saved ? json_integer((json_int_t)job->checkpoint_step) : json_null(),
                        "checkpoint_time", saved ? json_integer(job->checkpoint_time) : json_null(),
                        "writers", job->writers, "readers", job->readers));
}

static int add_client(void *clients, const psd_client_info *client)
{
    static const char *const modes[] = {"exclusive", "read-only", "shared", "direct",
                                        "synchronous"};
    return report_add(
        clients,
        json_pack("{s:s, s:s, s:s, s:s, s:i, s:i, s:I, s:f, s:f}", "job", client->job, "who",
                  client->who, "mode",
                  client->mode < PSD_COUNT_OF(modes) ? modes[client->mode] : "unknown", "state",
                  client->state, "rank", client->rank, "ranks", client->ranks, "step",
                  (json_int_t)client->step, "age_s", client->age_s, "silent_s", client->silent_s));
}

/* Either array may be NULL, to be left out. */
static int list_cluster(const request *r, json_t *jobs, json_t *clients)
{
    psd_admin *admin;
    PSD_TRY(psd_admin_open(&r->options, &admin));
    int rc = jobs ? psd_admin_jobs(admin, add_job, jobs) : 0;
    if (rc == 0 && clients)
        rc = psd_admin_clients(admin, add_client, clients);
    psd_admin_close(admin);
    return rc;
}

int run_jobs(const request *r)
{
    json_t *jobs = json_array();
    return report_table(r, list_cluster(r, jobs, NULL), jobs, JOB_COLUMNS);
}

int run_clients(const request *r)
{
    json_t *clients = json_array();
    return report_table(r, list_cluster(r, NULL, clients), clients, CLIENT_COLUMNS);
}

static int fail_if_down(const json_t *servers)
{
    for (size_t i = 0; i < json_array_size(servers); i++) {
        const char *error = json_string_value(json_object_get(json_array_get(servers, i), "error"));
        if (error)
            return psd_fail(PSD_ENETWORK, "%s", error);
    }
    return 0;
}

static void print_section(const json_t *rows, const char *columns)
{
    if (!json_array_size(rows))
        return;
    putchar('\n');
    report_print_table(rows, columns);
}

int run_status(const request *r)
{
    json_t *servers = json_array();
    json_t *jobs = json_array();
    json_t *status = json_pack("{s:o, s:o}", "servers", servers, "jobs", jobs);
    int rc = status ? psd_admin_status(&r->options, add_server, servers) : psd_no_memory();
    if (rc < 0)
        return report_json(rc, status);
    rc = fail_if_down(servers);
    /* One shard of a cluster has a status of its own, though it cannot list the jobs. */
    if (rc == 0 && (rc = list_cluster(r, jobs, NULL)) == PSD_EMISMATCH) {
        fprintf(stderr, "psctl: no jobs are shown: %s\n", psd_last_error());
        rc = 0;
    }
    if (r->values[OPT_JSON]) {
        (void)report_json(0, status);
        return rc;
    }
    report_print_table(servers, SERVER_COLUMNS);
    print_section(jobs, JOB_COLUMNS);
    json_decref(status);
    return rc;
}

static double number_in(const json_t *object, const char *name)
{
    return json_number_value(json_object_get(object, name));
}

/* Turns the counters into rates a second. */
static void to_rates(json_t *server, const json_t *before)
{
#define NAME(name, help) #name,
    static const char *const counters[] = {PSD_SERVER_COUNTERS(NAME) NULL};
#undef NAME
    double seconds = number_in(server, "uptime_s") - number_in(before, "uptime_s");
    bool comparable = seconds > 0 && !json_object_get(before, "error");
    for (const char *const *name = counters; *name; name++) {
        double change = number_in(server, *name) - number_in(before, *name);
        if (comparable && change >= 0)
            (void)json_integer_set(json_object_get(server, *name),
                                   (json_int_t)(change / seconds + 0.5));
        else
            (void)json_object_del(server, *name);
    }
}

static int show_update(const request *r, const json_t *servers, const json_t *before)
{
    json_t *rates = json_deep_copy(servers);
    json_t *clients = json_array();
    json_t *update = json_pack("{s:I, s:o, s:o}", "time", (json_int_t)time(NULL), "servers", rates,
                               "clients", clients);
    if (!update)
        return psd_no_memory();
    for (size_t i = 0; i < json_array_size(rates); i++)
        to_rates(json_array_get(rates, i), json_array_get(before, i));
    bool troubled = fail_if_down(servers) < 0 || list_cluster(r, NULL, clients) < 0;
    if (r->values[OPT_JSON])
        return report_json(0, update);
    fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "", stdout);
    puts("Traffic is in rows, bytes and requests a second.");
    print_section(rates, TOP_COLUMNS);
    print_section(clients, CLIENT_COLUMNS);
    printf("\n%s%s", troubled ? psd_last_error() : "", troubled ? "\n" : "");
    json_decref(update);
    return 0;
}

int run_top(const request *asked)
{
    request impatient = *asked; /* so that one frozen server does not freeze the display */
    const request *r = &impatient;
    if (!impatient.options.timeout_ms)
        impatient.options.timeout_ms = TOP_TIMEOUT_MS;
    uint64_t interval_ms = 1000;
    uint64_t count = UINT64_MAX;
    PSD_TRY(option_quantity(r, OPT_INTERVAL, PSD_UNIT_MS, 10, INT32_MAX, &interval_ms));
    PSD_TRY(option_quantity(r, OPT_COUNT, PSD_UNIT_COUNT, 1, UINT32_MAX, &count));
    const struct timespec pause = {(time_t)(interval_ms / 1000),
                                   (long)(interval_ms % 1000 * PSD_NS_PER_MS)};
    json_t *before = NULL;
    int rc = 0;
    for (uint64_t shown = 0; rc == 0 && !interruption_seen(NULL); shown++) {
        json_t *servers = json_array();
        rc = psd_admin_status(&r->options, add_server, servers);
        if (rc == 0 && before)
            rc = show_update(r, servers, before);
        json_decref(before);
        before = servers;
        if (rc < 0 || shown == count || fflush(stdout))
            break;
        (void)nanosleep(&pause, NULL);
    }
    json_decref(before);
    return rc == PSD_EINTERRUPTED ? 0 : rc;
}

int run_keygen(const request *r)
{
    const char *name = r->values[OPT_ROLE] ? r->values[OPT_ROLE] : psd_role_name(PSD_ROLE_WRITE);
    const char *path = r->arguments[0];
    for (psd_role role = PSD_ROLE_READ; role <= PSD_ROLE_ADMIN; role++)
        if (!strcasecmp(name, psd_role_name(role)))
            return report_done(r, psd_admin_keygen(role, path),
                               json_pack("{s:s}", "role", psd_role_name(role)),
                               "wrote a key with the role %s to %s", psd_role_name(role), path);
    return psd_fail(PSD_EINVAL, "--role is read-only, read-write or admin, not \"%.40s\"", name);
}
