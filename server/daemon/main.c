/* main.c: the psd daemon. This thread takes the signals and talks to systemd; the server and the
 * HTTP endpoint have threads of their own. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#ifdef PSD_JEMALLOC
#include <jemalloc/jemalloc.h>
#endif

#include "core/error.h"
#include "core/portable.h"
#include "server/daemon/arguments.h"
#include "server/daemon/http.h"
#include "server/daemon/log.h"

/* What each sign of progress adds to systemd's time-out. It must outlast the sync of a large file.
 */
#define EXTENSION_US "300000000"

typedef struct service {
    daemon_arguments arguments;
    daemon_config config;
    psd_server *server;
    http_endpoint *http;
} service;

typedef char listen_list[2 * CONFIG_TEXT_BYTES + 8];

static void on_log(void *context, psd_log_level level, const char *message)
{
    (void)context;
    log_line(level, "%s", message);
}

static void on_progress(void *context, const char *activity, uint64_t bytes)
{
    (void)context;
    log_line(PSD_LOG_DEBUG, "%s: %s so far", activity,
             psd_quantity_rounded((double)bytes, PSD_UNIT_BYTES).text);
    (void)sd_notify(0, "EXTEND_TIMEOUT_USEC=" EXTENSION_US);
}

static const char *unless_empty(const char *text)
{
    return *text ? text : NULL;
}

static psd_server_options options_of(const daemon_config *config, listen_list listen)
{
    (void)snprintf(listen, sizeof(listen_list), "%s%s%s%s", *config->socket ? "unix:" : "",
                   config->socket, *config->socket && *config->listen ? "," : "", config->listen);
    return (psd_server_options){
        .listen = unless_empty(listen),
        .data_dir = config->data_dir,
        .checkpoint_dir = unless_empty(config->checkpoint_dir),
        .insecure = config->insecure,
        .threads = (uint32_t)config->threads,
        .key_file = unless_empty(config->key_file),
        .max_memory = config->max_memory,
        .max_connections = (uint32_t)config->max_connections,
        .lease_ms = (uint32_t)config->lease_timeout,
        .handshake_ms = (uint32_t)config->handshake_timeout,
        .keep_checkpoints = (uint32_t)config->keep_checkpoints,
        .log = on_log,
        .progress = on_progress,
    };
}

static int configure(service *s)
{
    PSD_TRY(arguments_resolve(&s->arguments, &s->config));
    listen_list listen;
    psd_server_options options = options_of(&s->config, listen);
    if (!*options.data_dir && !s->arguments.check_only)
        return psd_fail(PSD_EINVAL, "no data folder: give --data-dir, or data_dir in the file");
    if (!*options.data_dir)
        options.data_dir = "."; /* the unit will supply one */
    PSD_TRY(http_check(s->config.metrics));
    return psd_server_check(&options);
}

static int reload(service *s)
{
    daemon_config wanted;
    PSD_TRY(arguments_resolve(&s->arguments, &wanted));
    daemon_config next = s->config;
    for (const config_option *o = config_options; o < config_options + CONFIG_OPTIONS; o++) {
        if (o->reloads)
            config_copy(&next, &wanted, o);
        else if (!config_same(&next, &wanted, o))
            log_line(PSD_LOG_WARNING, "the change to %s takes a restart", o->name);
    }
    listen_list listen;
    psd_server_options options = options_of(&next, listen);
    PSD_TRY(psd_server_reload(s->server, &options));
    s->config = next;
    log_set_level((psd_log_level)next.log_level);
    log_line(PSD_LOG_INFO, "reloaded the settings");
    return 0;
}

static void notify_ready(const service *s)
{
    (void)sd_notifyf(0, "READY=1\nSTATUS=Serving on %s", psd_server_address(s->server));
}

static void announce(const service *s)
{
    const char *address = psd_server_address(s->server);
    const char *between = s->http ? " metrics " : "";
    log_line(PSD_LOG_INFO, "psd %s serves %s on %s%s%s", psd_version(), s->config.data_dir, address,
             s->http ? ", with metrics on " : "", http_address(s->http));
    if (s->config.insecure)
        log_line(PSD_LOG_WARNING, "insecure is set: whoever reaches a TCP port has every right");
    printf("ready %s%s%s\n", address, between, http_address(s->http));
    (void)fflush(stdout);
    notify_ready(s);
}

static void serve(service *s, const sigset_t *signals)
{
    uint64_t watchdog_us = 0;
    bool watched = sd_watchdog_enabled(0, &watchdog_us) > 0;
    uint64_t pause_us = watchdog_us / 4;
    const struct timespec pause = {(time_t)(pause_us / 1000000), (long)(pause_us % 1000000 * 1000)};
    for (;;) {
        if (watched && psd_server_alive(s->server, (uint32_t)PSD_MAX(pause_us / 1000, 500)))
            (void)sd_notify(0, "WATCHDOG=1");
        else if (watched)
            log_line(PSD_LOG_ERROR, "an event loop is stalled");
        int received = sigtimedwait(signals, NULL, watched ? &pause : NULL);
        if (received == SIGTERM || received == SIGINT)
            return;
        if (received != SIGHUP)
            continue;
        (void)sd_notify(0, "RELOADING=1");
        if (reload(s) < 0)
            log_line(PSD_LOG_ERROR, "keeping the old settings: %s", psd_last_error());
        notify_ready(s);
    }
}

static int run(service *s, const sigset_t *signals)
{
    (void)sd_notify(0, "STATUS=Loading");
    listen_list listen;
    psd_server_options options = options_of(&s->config, listen);
    PSD_TRY(psd_server_open(&options, &s->server));
    http_attach(s->http, s->server);
    announce(s);
    serve(s, signals);

    (void)sd_notify(0, "STOPPING=1\nSTATUS=Saving");
    log_line(PSD_LOG_INFO, "stopping");
    http_attach(s->http, NULL);
    return psd_server_stop(s->server);
}

static void prepare_process(sigset_t *signals)
{
    sigemptyset(signals);
    sigaddset(signals, SIGTERM);
    sigaddset(signals, SIGINT);
    sigaddset(signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, signals, NULL);
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN);

    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
#ifdef PSD_JEMALLOC
    /* Otherwise an idle server keeps what it has freed. */
    (void)mallctl("background_thread", NULL, NULL, &(bool){true}, sizeof(bool));
#endif
}

int main(int argc, char **argv)
{
    static service s;
    arguments_parse(argc, argv, &s.arguments);
    log_init();
    if (configure(&s) < 0) {
        if (s.arguments.check_only)
            fprintf(stderr, "psd: %s\n", psd_last_error());
        else
            log_line(PSD_LOG_ERROR, "%s", psd_last_error());
        return EXIT_BAD_CONFIG;
    }
    if (s.arguments.check_only) {
        config_print(&s.config);
        return EXIT_SUCCESS;
    }
    log_set_level((psd_log_level)s.config.log_level);
    sigset_t signals;
    prepare_process(&signals);
    int rc = http_open(s.config.metrics, &s.http);
    if (rc == 0)
        rc = run(&s, &signals);
    if (rc < 0)
        log_line(PSD_LOG_ERROR, "%s", psd_last_error());
    http_close(s.http);
    return rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
