/* signal.h: tells waiting threads that something changed.
 *
 * A waiter reads the count, checks its condition, and then waits for the count to move. It spins
 * for a moment before it sleeps, because waking a thread costs more than a small step does. */
#ifndef PSD_CORE_SIGNAL_H
#define PSD_CORE_SIGNAL_H

#include <pthread.h>
#include <stdatomic.h>

typedef struct psd_signal {
    atomic_uint count, sleepers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} psd_signal;

void psd_signal_init(psd_signal *signal);
void psd_signal_fini(psd_signal *signal);
void psd_signal_raise(psd_signal *signal);
void psd_signal_await(psd_signal *signal, unsigned seen);

/* Takes a mutex that is only ever held briefly, without sleeping if that can be helped. */
void psd_lock_briefly(pthread_mutex_t *lock);

#endif
