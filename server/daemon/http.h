/* http.h: /metrics, /healthz and /readyz, on a thread that answers even if the server is stuck. */
#ifndef PSD_DAEMON_HTTP_H
#define PSD_DAEMON_HTTP_H

#include "server/server.h"

typedef struct http_endpoint http_endpoint;

/* `address` is the setting `metrics`, and is checked before it is opened. With "off", the endpoint
 * is NULL, which every call takes. */
int http_check(const char *address);
int http_open(const char *address, http_endpoint **endpoint);
void http_close(http_endpoint *endpoint);

const char *http_address(const http_endpoint *endpoint);

/* The server to report on, or NULL. On return, the previous one is no longer in use. */
void http_attach(http_endpoint *endpoint, psd_server *server);

#endif
