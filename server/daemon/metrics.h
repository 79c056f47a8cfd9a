/* metrics.h: a server's statistics in Prometheus's text format. */
#ifndef PSD_DAEMON_METRICS_H
#define PSD_DAEMON_METRICS_H

#include <stdio.h>

#include "server/server.h"

/* `stats` is NULL while the server starts or stops. */
void metrics_write(FILE *out, const psd_server_stats *stats);

#endif
