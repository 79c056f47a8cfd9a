/* sigint.c: lets Ctrl-C end a wait of the library.
 *
 * Python acts on a signal only between bytecodes, so it cannot see Ctrl-C while libpsd waits.
 * A handler in front of Python's notes the signal where the library's threads can read it. */
#include <signal.h>
#include <stdatomic.h>

#include "python/shim.h"

/* Where the main thread is. Python sets it to CALLING before each call, and IDLE after. */
enum { IDLE, CALLING, INTERRUPTED };
PSD_API atomic_int psd_python_state;

static void (*python_handler)(int);

static void on_sigint(int number)
{
    int expected = CALLING;
    atomic_compare_exchange_strong(&psd_python_state, &expected, INTERRUPTED);
    python_handler(number);
}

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
