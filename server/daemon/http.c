#include "server/daemon/http.h"

#include <microhttpd.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "proto/address.h"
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
    char *address;
};

static bool is_off(const char *address)
{
    return !strcasecmp(address, "off");
}

int http_check(const char *address)
{
    if (*address && !is_off(address) && (psd_address_path(address) || psd_address_check(address)))
        return psd_fail(PSD_EINVAL, "metrics: \"%.80s\" is neither HOST:PORT nor off", address);
    return 0;
}

/* Without an address, at the first free port of the loopback. */
static int listen_at(const char *address, int *fd, char **bound)
{
    int rc = *address ? psd_address_listen(address, fd, bound) : PSD_ENETWORK;
    for (int port = FIRST_PORT; !*address && rc < 0 && port < FIRST_PORT + PORTS_TO_TRY; port++) {
        char loopback[32];
        (void)snprintf(loopback, sizeof loopback, "127.0.0.1:%d", port);
        rc = psd_address_listen(loopback, fd, bound);
    }
    return rc < 0 ? psd_fail(rc, "metrics: %s", psd_last_error()) : 0;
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
    *endpoint = NULL;
    if (is_off(address))
        return 0;
    int fd;
    char *bound;
    PSD_TRY(listen_at(address, &fd, &bound));
    http_endpoint *e = malloc(sizeof *e);
    if (e) {
        *e = (http_endpoint){.lock = PTHREAD_MUTEX_INITIALIZER, .address = bound};
        e->daemon = MHD_start_daemon(
            MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, on_request, e,
            MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS,
            MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_TIMEOUT_S, MHD_OPTION_END);
    }
    if (!e || !e->daemon) {
        free(bound);
        free(e);
        return psd_fail(PSD_ENOMEM, "metrics: cannot start the HTTP thread");
    }
    *endpoint = e;
    return 0;
}

void http_close(http_endpoint *endpoint)
{
    if (!endpoint)
        return;
    MHD_stop_daemon(endpoint->daemon);
    free(endpoint->address);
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
