#include "server/daemon/log.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static bool to_journal;
static atomic_int least_urgent = PSD_LOG_INFO;

void log_init(void)
{
    /* The variable is inherited, so it counts only if it names the stream that we have. */
    const char *journal = getenv("JOURNAL_STREAM");
    struct stat stream;
    char name[48];
    if (!journal || fstat(STDERR_FILENO, &stream))
        return;
    (void)snprintf(name, sizeof name, "%ju:%ju", (uintmax_t)stream.st_dev,
                   (uintmax_t)stream.st_ino);
    to_journal = !strcmp(journal, name);
}

void log_set_level(psd_log_level level)
{
    least_urgent = level;
}

void log_line(psd_log_level level, const char *format, ...)
{
    static const char *const names[] = {[PSD_LOG_ERROR] = "error",
                                        [PSD_LOG_WARNING] = "warning",
                                        [PSD_LOG_INFO] = "info",
                                        [PSD_LOG_DEBUG] = "debug"};
    if ((int)level > least_urgent)
        return;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    for (char *at = message; *at; at++)
        if (iscntrl((unsigned char)*at))
            *at = '?';
    if (to_journal) {
        (void)fprintf(stderr, "<%d>%s\n", level, message);
        return;
    }
    struct timespec now;
    struct tm utc;
    char stamp[32];
    clock_gettime(CLOCK_REALTIME, &now);
    (void)strftime(stamp, sizeof stamp, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    (void)fprintf(stderr, "%s.%03ldZ %s: %s\n", stamp, now.tv_nsec / 1000000, names[level],
                  message);
}
