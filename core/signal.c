#include "core/signal.h"

#include "core/system.h"

#define SPIN_NS 500000
#define LOCK_TRIES 16

void psd_signal_init(psd_signal *signal)
{
    atomic_init(&signal->count, 0);
    atomic_init(&signal->sleepers, 0);
    pthread_mutex_init(&signal->lock, NULL);
    pthread_cond_init(&signal->wake, NULL);
}

void psd_signal_fini(psd_signal *signal)
{
    pthread_cond_destroy(&signal->wake);
    pthread_mutex_destroy(&signal->lock);
}

void psd_signal_raise(psd_signal *signal)
{
    signal->count++;
    if (signal->sleepers) {
        pthread_mutex_lock(&signal->lock);
        pthread_cond_broadcast(&signal->wake);
        pthread_mutex_unlock(&signal->lock);
    }
}

void psd_signal_await(psd_signal *signal, unsigned seen)
{
    uint64_t end = psd_now_ns() + SPIN_NS;
    for (unsigned turn = 0; psd_now_ns() < end; psd_relax(turn++))
        if (signal->count != seen)
            return;
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->count == seen)
        pthread_cond_wait(&signal->wake, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

void psd_lock_briefly(pthread_mutex_t *lock)
{
    for (unsigned turn = 0; turn < LOCK_TRIES; psd_relax(turn++))
        if (pthread_mutex_trylock(lock) == 0)
            return;
    pthread_mutex_lock(lock);
}
