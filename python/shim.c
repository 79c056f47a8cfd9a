/* shim.c: the part of the Python binding that ctypes cannot express. It does not use Python's API.
 *
 * Python acts on a signal only between bytecodes, so it cannot see Ctrl-C while libpsd waits.
 * A handler in front of Python's notes the signal where the library's threads can read it. */
#include <signal.h>
#include <stdatomic.h>

#include "psd.h"

PSD_API bool psd_python_enter(void);
PSD_API void psd_python_watch(void);
PSD_API bool psd_python_interrupted(void *context);

#define ERROR_NAME(name, code, text) #name " " #code "\n"
#define STAT_NAME(name, help) #name "\n"
PSD_API const char *const psd_python_errors = PSD_ERRORS(ERROR_NAME);
PSD_API const char *const psd_python_stats = PSD_STATS(STAT_NAME);

/* Where the main thread is. Python sets it back to IDLE after each call. */
enum { IDLE, CALLING, INTERRUPTED };
PSD_API atomic_int psd_python_state;

static void (*python_handler)(int);

static void on_sigint(int number)
{
    int expected = CALLING;
    atomic_compare_exchange_strong(&psd_python_state, &expected, INTERRUPTED);
    python_handler(number);
}

/* Starts a call of the main thread. False if signal.signal() has displaced the handler. */
bool psd_python_enter(void)
{
    struct sigaction action;
    psd_python_state = CALLING;
    return sigaction(SIGINT, NULL, &action) == 0 && action.sa_handler == on_sigint;
}

/* Goes in front of the current handler, unless that is another library's, which may call ours. */
void psd_python_watch(void)
{
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) != 0 || action.sa_flags & SA_SIGINFO ||
        action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
        (python_handler && action.sa_handler != python_handler))
        return;
    python_handler = action.sa_handler;
    action.sa_handler = on_sigint;
    sigaction(SIGINT, &action, NULL);
}

bool psd_python_interrupted(void *context)
{
    (void)context;
    return psd_python_state == INTERRUPTED;
}
