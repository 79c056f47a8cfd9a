/* error.h: failures carry a code, and a message that stays with the thread. */
#ifndef PSD_CORE_ERROR_H
#define PSD_CORE_ERROR_H

#include "psd.h"

#define PSD_ERROR_BYTES 512

/* A failure on its way to another thread. */
typedef struct psd_error {
    int code;
    char message[PSD_ERROR_BYTES];
} psd_error;

/* Sets this thread's message, and is the code. psd_last_error() may be among the arguments. */
#define psd_fail(code, ...) (psd_error_format(__VA_ARGS__), (code))

/* Returns from the calling function if the expression fails. */
#define PSD_TRY(expression)                                                                        \
    do {                                                                                           \
        int psd_try_rc = (expression);                                                             \
        if (psd_try_rc < 0)                                                                        \
            return psd_try_rc;                                                                     \
    } while (0)

#ifdef __cplusplus
extern "C" {
#endif

__attribute__((format(printf, 1, 2))) void psd_error_format(const char *format, ...);

/* Keeps `code` with this thread's message. */
void psd_error_save(psd_error *error, int code);

/* Makes a saved failure this thread's, and returns its code; zero if there is none. */
int psd_error_raise(const psd_error *error);

#ifdef __cplusplus
}
#endif

#endif
