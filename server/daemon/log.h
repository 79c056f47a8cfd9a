/* log.h: one line to an event on standard error, from any thread. */
#ifndef PSD_DAEMON_LOG_H
#define PSD_DAEMON_LOG_H

#include "server/server.h"

/* Before any other thread starts. */
void log_init(void);
void log_set_level(psd_log_level level);
__attribute__((format(printf, 2, 3))) void log_line(psd_log_level level, const char *format, ...);

#endif
