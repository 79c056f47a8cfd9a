#include "server/daemon/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/error.h"
#include "server/daemon/metrics.h"

enum {
    FIRST_PORT = 9471,
    PORTS_TO_TRY = 1000,
    MAX_CONNECTIONS = 64,
    IDLE_TIMEOUT_S = 10,
    STALLED_MS = 10000,
};

struct http_endpoint {
    struct MHD_Daemon *daemon;
    pthread_mutex_t lock;
    psd_server *server;
    char address[NI_MAXHOST + 16];
};

typedef struct place {
    bool off;
    char host[NI_MAXHOST];
    unsigned long port, tries;
} place;

static int parse_place(const char *address, place *out)
{
    *out = (place){!strcasecmp(address, "off"), "127.0.0.1", FIRST_PORT, PORTS_TO_TRY};
    if (out->off || !*address)
        return 0;
    const char *colon = strrchr(address, ':');
    char *end = NULL;
    if (colon)
        out->port = strtoul(colon + 1, &end, 10);
    if (!colon || colon == address || end == colon + 1 || *end || out->port > UINT16_MAX)
        return psd_fail(PSD_EINVAL, "metrics: \"%.80s\" is neither HOST:PORT nor off", address);
    bool bracketed = *address == '[' && colon[-1] == ']';
    (void)snprintf(out->host, sizeof out->host, "%.*s", (int)(colon - address) - 2 * bracketed,
                   address + bracketed);
    out->tries = 1;
    return 0;
}

int http_check(const char *address)
{
    place unused;
    return parse_place(address, &unused);
}

/* PSD_EBUSY if the port is taken. */
static int listen_at(const place *at, int *fd)
{
    char port[8];
    (void)snprintf(port, sizeof port, "%hu", (unsigned short)at->port);
    struct addrinfo *found;
    int rc = getaddrinfo(at->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (rc)
        return psd_fail(PSD_ENETWORK, "metrics: cannot resolve %s: %s", at->host, gai_strerror(rc));
    *fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*fd < 0 || setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(*fd, found->ai_addr, found->ai_addrlen) || listen(*fd, MAX_CONNECTIONS)) {
        rc = errno == EADDRINUSE ? PSD_EBUSY : PSD_ENETWORK;
        psd_error_format("metrics: cannot listen on %s:%s: %m", at->host, port);
        if (*fd >= 0)
            close(*fd);
    }
    freeaddrinfo(found);
    return rc;
}

static unsigned respond(psd_server *server, const char *path, FILE *body)
{
    if (!strcmp(path, "/metrics")) {
        psd_server_stats stats;
        if (server && psd_server_stats_take(server, &stats) < 0) {
            fprintf(body, "%s\n", psd_last_error());
            return MHD_HTTP_INTERNAL_SERVER_ERROR;
        }
        metrics_write(body, server ? &stats : NULL);
        if (server)
            psd_server_stats_free(&stats);
        return MHD_HTTP_OK;
    }
    bool readiness = !strcmp(path, "/readyz");
    if (!readiness && strcmp(path, "/healthz")) {
        fputs("the paths are /metrics, /healthz and /readyz\n", body);
        return MHD_HTTP_NOT_FOUND;
    }
    /* A server that loads or saves is healthy: restarting it would only start that over. */
    const char *trouble = NULL;
    if (server && !psd_server_alive(server, STALLED_MS))
        trouble = "an event loop is stalled";
    else if (!server && readiness)
        trouble = "starting or stopping";
    fprintf(body, "%s\n", trouble ? trouble : "ok");
    return trouble ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_OK;
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *upload, size_t *upload_bytes, void **request)
{
    (void)version, (void)upload, (void)upload_bytes, (void)request;
    http_endpoint *endpoint = context;
    char *text = NULL;
    size_t bytes;
    FILE *body = open_memstream(&text, &bytes);
    if (!body)
        return MHD_NO;
    unsigned status = MHD_HTTP_METHOD_NOT_ALLOWED;
    if (!strcmp(method, MHD_HTTP_METHOD_GET) || !strcmp(method, MHD_HTTP_METHOD_HEAD)) {
        pthread_mutex_lock(&endpoint->lock);
        status = respond(endpoint->server, path, body);
        pthread_mutex_unlock(&endpoint->lock);
    }
    struct MHD_Response *response =
        fclose(body) ? NULL : MHD_create_response_from_buffer(bytes, text, MHD_RESPMEM_MUST_COPY);
    free(text);
    if (!response)
        return MHD_NO;
    (void)MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                                  "text/plain; version=0.0.4; charset=utf-8");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

int http_open(const char *address, http_endpoint **endpoint)
{
    place at;
    *endpoint = NULL;
    PSD_TRY(parse_place(address, &at));
    if (at.off)
        return 0;
    int fd;
    int rc;
    while ((rc = listen_at(&at, &fd)) == PSD_EBUSY && --at.tries)
        at.port++;
    PSD_TRY(rc);
    http_endpoint *e = calloc(1, sizeof *e);
    if (e) {
        e->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        e->daemon = MHD_start_daemon(
            MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, on_request, e,
            MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS,
            MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_TIMEOUT_S, MHD_OPTION_END);
    }
    if (!e || !e->daemon) {
        free(e);
        return psd_fail(PSD_ENOMEM, "metrics: cannot start the HTTP thread");
    }
    bool bracketed = strchr(at.host, ':');
    (void)snprintf(e->address, sizeof e->address, bracketed ? "[%s]:%u" : "%s:%u", at.host,
                   MHD_get_daemon_info(e->daemon, MHD_DAEMON_INFO_BIND_PORT)->port);
    *endpoint = e;
    return 0;
}

void http_close(http_endpoint *endpoint)
{
    if (endpoint)
        MHD_stop_daemon(endpoint->daemon);
    free(endpoint);
}

const char *http_address(const http_endpoint *endpoint)
{
    return endpoint ? endpoint->address : "";
}

void http_attach(http_endpoint *endpoint, psd_server *server)
{
    if (!endpoint)
        return;
    pthread_mutex_lock(&endpoint->lock);
    endpoint->server = server;
    pthread_mutex_unlock(&endpoint->lock);
}
