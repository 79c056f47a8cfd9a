#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_message[PSD_ERROR_BYTES];

void psd_error_format(const char *format, ...)
{
    char message[PSD_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_message, message, strlen(message) + 1);
}

void psd_error_save(psd_error *error, int code)
{
    error->code = code;
    memcpy(error->message, last_message, sizeof last_message);
}

int psd_error_raise(const psd_error *error)
{
    if (error->code < 0)
        memcpy(last_message, error->message, sizeof last_message);
    return error->code;
}

const char *psd_last_error(void)
{
    return last_message;
}

const char *psd_strerror(int code)
{
    switch (code) {
#define DESCRIBE(name, value, text)                                                                \
    case value:                                                                                    \
        return text;
        PSD_ERRORS(DESCRIBE)
    default:
        return code ? "unknown error" : "success";
    }
}

const char *psd_version(void)
{
    return PSD_VERSION;
}
